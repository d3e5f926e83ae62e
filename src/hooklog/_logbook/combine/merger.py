"""The first rank's part: it holds each step until all ranks have passed it, and keeps the order.

The first rank's own posts and records make a queue. An entry is done once every rank has reached
its step, or has been silent for too long. Silence is measured on a clock that runs only while the
first rank trains, so that a rank is not given up for waiting while the first rank evaluates.
"""

import heapq
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from hooklog._core.text import printable
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.posts import (
    BEFORE_ALL,
    PostedStep,
    Received,
    StepId,
    Table,
    merge_rows,
)
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.errors import KeyConflictError, listed
from hooklog._logbook.hold.keys import KeyTable, Spec
from hooklog._logbook.record import Record

# A pause of the first rank's own, as for a checkpoint, counts as this many seconds at most. The
# others may have stood still with it.
_LONGEST_PAUSE = 2.0


class _Stage:
    """The steps of one stage that have come, and are not delivered yet."""

    def __init__(self, name: str, size: int) -> None:
        self.keys = KeyTable(name)
        self.reached = [BEFORE_ALL] * size  # by each rank
        self.given_up: set[int] = set()  # the ranks that have been silent for too long
        self.rows: dict[StepId, list[PostedStep]] = {}
        self.ids: list[StepId] = []  # those of `rows`, as a heap
        self.delivered = BEFORE_ALL  # the last step that had values
        self.passed = BEFORE_ALL  # by all ranks
        # For `_check_numbering`: the ranks and keys of the last step that some ranks lacked.
        self.last_ranks: set[int] = set()
        self.last_keys: list[str] = []
        self.alternations = 0


class _Entry(NamedTuple):
    """What the first rank has done: the steps of a stage `up_to` one, or a `record` of its own."""

    stage: str
    up_to: StepId
    record: Record | None
    is_muted: bool
    since: float  # on the merger's clock


class Merger:
    """Merges the ranks' steps, and delivers them in the order of the first rank's own."""

    def __init__(self, size: int, delivery: Delivery, is_window: bool) -> None:
        self._size = size
        self._delivery = delivery
        self._is_window = is_window
        self._stages: dict[str, _Stage] = {}
        self._queue: deque[_Entry] = deque()
        self._open_tables: dict[bytes, Table] = {}  # by header
        self._clock = 0.0
        self._looked_at = time.monotonic()
        self._heard = [0.0] * size  # when each rank's last post came, on that clock
        self._owing: set[int] = set()  # the ranks whose last post said that they owe steps
        self._is_delivering = False

    def is_behind(self) -> bool:
        return bool(self._queue)

    def first_undelivered_step(self) -> int | None:
        """Return the lowest step number that still waits for another rank, if any does."""
        firsts = [stage.rows[stage.ids[0]][0] for stage in self._stages.values() if stage.ids]
        if not firsts or not self._queue:
            return None
        step, _, _ = min(row.counters for row in firsts)
        return step

    def passed(self) -> dict[str, StepId]:
        return {name: stage.passed for name, stage in self._stages.items()}

    def receive(self, posts: Iterable[Received]) -> None:
        """File the steps of `posts`, and note how far their ranks have come."""
        without_steps: dict[bytes, Table] = {}
        for post in posts:
            tables = self._open_tables if post.values else without_steps
            table = tables.get(post.header)
            if table is None:
                table = tables[post.header] = Table(post.header)
                self._file(table, post.rank)
            table.posts.append(post)
            self._heard[post.rank] = self._clock
            if table.reached or post.arrival:
                self._owing.discard(post.rank)
            else:
                self._owing.add(post.rank)
            for name, step_id in table.reached:
                stage = self._stage(name)
                stage.reached[post.rank] = step_id
                stage.given_up.discard(post.rank)
                if post.rank == 0:
                    self.enqueue(name, step_id)

    def enqueue(self, stage: str, up_to: StepId, record: Record | None = None) -> None:
        """Queue the steps of `stage` `up_to` one, or a `record` that is complete already."""
        self._queue.append(_Entry(stage, up_to, record, self._delivery.muted, self._clock))

    def deliver(self, *, patiently: bool, waits_for_ranks: bool = True) -> None:
        """Deliver what all ranks have passed. With `patiently`, the clock has stood still."""
        now = time.monotonic()
        if not patiently:
            self._clock += min(now - self._looked_at, _LONGEST_PAUSE)
        self._looked_at = now
        if self._is_delivering:  # a sink has called the logbook
            return
        self._is_delivering = True
        try:
            while self._queue:
                entry = self._queue[0]
                if entry.record is not None:
                    self._delivery.to_sinks(entry.record, entry.is_muted)
                else:
                    stage = self._stage(entry.stage)
                    up_to = self._passed_by_all(stage, entry) if waits_for_ranks else entry.up_to
                    self._deliver_up_to(stage, up_to, entry.is_muted)
                    if up_to != entry.up_to:
                        return
                self._queue.popleft()
        finally:
            self._is_delivering = False

    def deliver_all(self) -> None:
        """Deliver all that has come, and wait for no rank."""
        for name, stage in self._stages.items():
            self.enqueue(name, max(stage.reached))
        self.deliver(patiently=True, waits_for_ranks=False)

    def missing(self) -> list[int]:
        """Return the ranks that have sent steps, but not all that the first rank has values for."""
        ranks: set[int] = set()
        for stage in self._stages.values():
            due = [step_id for step_id in stage.ids if step_id <= stage.reached[0]]
            behind = self._behind(stage, max(due, default=BEFORE_ALL))
            ranks.update(rank for rank in behind if stage.reached[rank] != BEFORE_ALL)
        return sorted(ranks)

    def _passed_by_all(self, stage: _Stage, entry: _Entry) -> StepId:
        """Return up to which step of `entry` all ranks have come. Give up on the silent ones."""
        passed = entry.up_to
        for rank in self._behind(stage, entry.up_to):
            limit = waits.OWED if rank in self._owing else waits.SILENCE
            if self._clock - max(self._heard[rank], entry.since) >= limit:
                stage.given_up.add(rank)
            else:
                passed = min(passed, stage.reached[rank])
        return passed

    def _stage(self, name: str) -> _Stage:
        if name not in self._stages:
            self._stages[name] = _Stage(name, self._size)
        return self._stages[name]

    def _behind(self, stage: _Stage, step_id: StepId) -> list[int]:
        ranks = [rank for rank, reached in enumerate(stage.reached) if reached < step_id]
        return [rank for rank in ranks if rank not in stage.given_up]

    def _file(self, table: Table, rank: int) -> None:
        """Put the rows of a new table under their stages and ids."""
        is_used = False
        for row in table.rows(partial(self._is_sound, rank)):
            stage = self._stage(row.stage)
            if row.id <= stage.delivered:
                specs = [*row.specs, *(spec for spec, _ in row.parts)]
                names = listed(spec.name for spec in specs if spec is not None)
                step, _, _ = row.counters
                self._delivery.postpone_warning(
                    f"The values of {names} from rank {rank} came after step {step} had been "
                    "delivered without them, and are left out.\nThe first rank waits about ten "
                    "seconds for a rank that sends nothing. Keep the ranks in step, and give them "
                    "the same step numbers.",
                    f"late from {rank} in {printable(row.stage)}",
                )
                continue
            if row.id not in stage.rows:
                heapq.heappush(stage.ids, row.id)
            stage.rows.setdefault(row.id, []).append(row)
            is_used = True
        if not is_used:
            self._open_tables.pop(table.header, None)

    def _deliver_up_to(self, stage: _Stage, step_id: StepId, is_muted: bool) -> None:
        stage.passed = max(stage.passed, step_id)
        while stage.ids and stage.ids[0] <= step_id:
            stage.delivered = heapq.heappop(stage.ids)
            rows = stage.rows.pop(stage.delivered)
            for row in rows:
                if not row.table.ranks:
                    self._open_tables.pop(row.table.header, None)
            record = merge_rows(rows, self._is_window)
            self._check_numbering(stage, rows, record)
            if record.values:
                self._delivery.send_merged(record, is_muted)

    def _check_numbering(self, stage: _Stage, rows: list[PostedStep], record: Record) -> None:
        """Warn if the ranks log the same keys, but never at the same step."""
        if sum(len(row.table.ranks) for row in rows) == self._size:
            stage.alternations = 0
            return
        ranks = {rank for row in rows for rank in row.table.ranks}
        keys = list(record.values)
        if keys == stage.last_keys and ranks.isdisjoint(stage.last_ranks):
            stage.alternations += 1
        stage.last_ranks = ranks
        stage.last_keys = keys
        if stage.alternations == 3:
            self._delivery.postpone_warning(
                f"The ranks log the same keys of stage `{printable(record.stage)}` at different "
                "steps, so each record has the values of only some.\nGive end_step() the same "
                "number on every rank, such as the tokens of all ranks, and load a saved state on "
                "every rank."
            )

    def _is_sound(self, rank: int, stage: str, spec: Spec) -> bool:
        """Return whether `rank` logs the key as the others do. If not, report that."""
        try:
            self._stage(stage).keys.add(spec, f"rank {rank}")
        except KeyConflictError as error:
            self._delivery.postpone_error(error, "The second one's step values are left out.")
            return False
        self._delivery.announce_rate(stage, spec)
        return True
