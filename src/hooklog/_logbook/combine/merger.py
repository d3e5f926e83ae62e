"""The first rank's part: it holds each step until all ranks have passed it, and keeps the order."""

import heapq
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from hooklog._core.text import printable
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.posts import Mark, PostedStep, Received, Table, merge_rows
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
        self.reached: list[Mark] = [()] * size
        self.given_up: set[int] = set()  # the ranks that have been silent for too long
        self.rows: dict[Mark, list[PostedStep]] = {}
        self.marks: list[Mark] = []  # those of `rows`, as a heap
        self.delivered: Mark = ()  # the last step that had values
        self.passed: Mark = ()  # by all ranks
        self.last_alone: tuple[set[int], list[str]] = (set(), [])
        self.taking_turns = 0


class _Next(NamedTuple):
    """What the first rank has done: steps of a stage up to a mark, or a record of its own."""

    stage: str
    mark: Mark
    record: Record | None
    is_muted: bool
    since: float


class Merger:
    """Merges the ranks' steps, and delivers them in the order of the first rank's own."""

    def __init__(self, size: int, delivery: Delivery, is_window: bool) -> None:
        self._size, self._delivery, self._is_window = size, delivery, is_window
        self._stages: dict[str, _Stage] = {}
        self._queue: deque[_Next] = deque()
        self._open_tables: dict[bytes, Table] = {}
        self._clock, self._looked_at = 0.0, time.monotonic()
        self._heard = [0.0] * size
        self._is_delivering = self._waits_for_none = False

    def is_behind(self) -> bool:
        return bool(self._queue)

    def first_undelivered_step(self) -> int | None:
        firsts = [it.rows[it.marks[0]][0].place[0] for it in self._stages.values() if it.marks]
        return min(firsts) if firsts and self._queue else None

    def passed(self) -> dict[str, Mark]:
        return {name: stage.passed for name, stage in self._stages.items()}

    def receive(self, posts: Iterable[Received]) -> None:
        without_steps: dict[bytes, Table] = {}
        for post in posts:
            tables = self._open_tables if post.values else without_steps
            table = tables.get(post.header)
            if table is None:
                table = tables[post.header] = Table(post.header)
                self._file(table, post.rank)
            table.posts.append(post)
            self._heard[post.rank] = self._clock
            for name, mark in table.runs:
                stage = self._stage(name)
                stage.reached[post.rank] = mark
                stage.given_up.discard(post.rank)
                if post.rank == 0:
                    self._queue.append(_Next(name, mark, None, self._delivery.muted, self._clock))

    def add_record(self, record: Record) -> None:
        """Give the sinks a record that is complete, after the steps before it."""
        self._queue.append(_Next(record.stage, (), record, self._delivery.muted, self._clock))

    def deliver(self, *, patiently: bool = False) -> None:
        """Deliver what all ranks have passed. Unless `patiently`, give up on silent ones."""
        now = time.monotonic()
        if not patiently:
            self._clock += min(now - self._looked_at, _LONGEST_PAUSE)
        self._looked_at = now
        if self._is_delivering:  # a sink has called the logbook
            return
        self._is_delivering = True
        try:
            while self._queue and self._deliver_entry(self._queue[0]):
                self._queue.popleft()
        finally:
            self._is_delivering = False

    def _deliver_entry(self, entry: _Next) -> bool:
        """Deliver as much of `entry` as all ranks have passed. Return whether that is all."""
        if entry.record is not None:
            self._delivery.to_sinks(entry.record, entry.is_muted)
            return True
        stage = self._stage(entry.stage)
        reached = []
        for rank in [] if self._waits_for_none else self._behind(stage, entry.mark):
            if self._clock - max(self._heard[rank], entry.since) >= waits.SILENCE:
                stage.given_up.add(rank)
            else:
                reached.append(stage.reached[rank])
        self._deliver_up_to(stage, min(reached, default=entry.mark), entry.is_muted)
        return not reached

    def deliver_all(self) -> None:
        """Deliver all that has come, and wait for no rank."""
        for name, stage in self._stages.items():
            self._queue.append(_Next(name, max(stage.reached), None, self._delivery.muted, 0.0))
        self._waits_for_none = True
        try:
            self.deliver(patiently=True)
        finally:
            self._waits_for_none = False

    def missing(self) -> list[int]:
        """Return the ranks that have sent steps, but not all that the first rank has values for."""
        ranks: set[int] = set()
        for stage in self._stages.values():
            own = [mark for mark in stage.marks if mark <= stage.reached[0]]
            behind = self._behind(stage, max(own, default=()))
            ranks.update(rank for rank in behind if stage.reached[rank])
        return sorted(ranks)

    def _stage(self, name: str) -> _Stage:
        if name not in self._stages:
            self._stages[name] = _Stage(name, self._size)
        return self._stages[name]

    def _behind(self, stage: _Stage, mark: Mark) -> list[int]:
        ranks = [rank for rank, reached in enumerate(stage.reached) if reached < mark]
        return [rank for rank in ranks if rank not in stage.given_up]

    def _file(self, table: Table, rank: int) -> None:
        is_used = False
        for row in table.rows(partial(self._is_sound, rank)):
            stage = self._stage(row.stage)
            if row.mark <= stage.delivered:
                self._tell_of_late(row, rank)
                continue
            if row.mark not in stage.rows:
                heapq.heappush(stage.marks, row.mark)
            stage.rows.setdefault(row.mark, []).append(row)
            is_used = True
        if not is_used:
            self._open_tables.pop(table.header, None)

    def _deliver_up_to(self, stage: _Stage, mark: Mark, is_muted: bool) -> None:
        stage.passed = max(stage.passed, mark)
        while stage.marks and stage.marks[0] <= mark:
            stage.delivered = heapq.heappop(stage.marks)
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
            stage.taking_turns = 0
            return
        ranks, keys = {rank for row in rows for rank in row.table.ranks}, list(record.values)
        last_ranks, last_keys = stage.last_alone
        stage.last_alone = ranks, keys
        stage.taking_turns += keys == last_keys and ranks.isdisjoint(last_ranks)
        if stage.taking_turns == 3:
            self._delivery.postpone_warning(
                f"The ranks log the same keys of stage `{printable(record.stage)}` at different "
                "steps, so each record has the values of only some.\nGive end_step() the same "
                "number on every rank, such as the tokens of all ranks, and load a saved state on "
                "every rank."
            )

    def _tell_of_late(self, row: PostedStep, rank: int) -> None:
        specs = [*row.specs, *(spec for spec, _ in row.parts)]
        names = [spec.name for spec in specs if spec is not None]
        self._delivery.postpone_warning(
            f"The values of {listed(names)} from rank {rank} came after step {row.place[0]} had "
            "been delivered without them, and are left out.\nThe first rank waits about ten "
            "seconds for a rank that sends nothing. Keep the ranks in step, and give them the same "
            "step numbers.",
            f"late from {rank} in {printable(row.stage)}",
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
