"""Steps that any rank can read at once, reduced, without help from the first rank.

Every window is such a shared step, and so is a step that an adapter shares for a monitor. For each
one, a rank puts the latest values of all its keys into the store. A rank that wants to read fetches
those of the others, and merges them itself. The n-th of one rank goes with the n-th of the others.
"""

import json
from collections import deque
from typing import Any, NamedTuple

from hooklog._logbook.combine import waits
from hooklog._logbook.combine.meetings import EPOCH, Meeting, Meetings, listed_ranks
from hooklog._logbook.combine.posts import BEFORE_ALL, StepId
from hooklog._logbook.hold.exact import Part, part_of
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.hold.parts import decode_part, encode_part, merge_alike, results
from hooklog._logbook.hold.tally import Step, Tally, read_tallies
from hooklog._logbook.record import Record


class _Latest(NamedTuple):
    """One key's latest values on one rank, as JSON carries them."""

    number: int  # of the shared step that had them
    counters: tuple[int, int, int]  # that step's `step`, `stage_step` and `epoch`
    seconds: float
    spec: Spec
    numbers: Any  # an encoded part, or the only value with its weight and its step


class _Stored(NamedTuple):
    """A shared step that this rank has in the store."""

    number: int
    after: StepId  # the last step that had been posted before it


class SharedSteps:
    """One rank's shared steps in one epoch.

    Args:
        stage: The epoch's stage.
        meetings: The way to the other ranks, or None for an epoch that has none.

    Attributes:
        count: How many steps this rank has shared.
    """

    def __init__(self, stage: str, meetings: Meetings | None) -> None:
        self.count = 0
        self._stage = stage
        self._meetings = meetings
        self._ended = meetings.ended[stage] if meetings else 0
        self._latest: dict[str, _Latest] = {}  # by name
        self._unencoded: dict[str, tuple[int, Step, Tally]] = {}  # what is newer than those
        self._stored: deque[_Stored] = deque()
        self._finished: dict[int, int] = {}  # the ranks that share no more, with their counts
        self._given_up: set[int] = set()
        self._merged: dict[int, Record] = {}  # what `read` has last returned
        self._merged_at = 0  # and `count` at that time

    def add(self, step: Step, after: StepId = BEFORE_ALL) -> None:
        """Share the tallies of `step`, which comes `after` that posted one."""
        self.count += 1
        for tally in step.tallies:
            self._unencoded[tally.spec.name] = self.count, step, tally
        if self._meetings is not None:
            mailbox = self._meetings.mailbox
            mailbox.put(self._key(self.count, mailbox.rank), self.latest())
            self._stored.append(_Stored(self.count, after))

    def latest(self) -> list[_Latest]:
        """Return the latest values of each key on this rank."""
        read_tallies([tally for _, _, tally in self._unencoded.values()])
        for name, (number, step, tally) in self._unencoded.items():
            if numbers := _encode(tally):
                counters = step.record.step, step.record.stage_step, step.record.epoch
                self._latest[name] = _Latest(number, counters, step.seconds, tally.spec, numbers)
        self._unencoded = {}
        return list(self._latest.values())

    def read(self) -> dict[int, Record]:
        """Return each key's latest values, reduced over the ranks, by the number of their step."""
        if self._merged_at != self.count:
            of_each_rank = self._collect(self._meetings) if self._meetings else [self.latest()]
            self._merged = merge_latest(self._stage, of_each_rank)
            self._merged_at = self.count
        return self._merged

    def go_on_from(self, merged: dict[int, Record]) -> None:
        """Take the values that a meeting has `merged`, and count on from their highest number."""
        self.count = self._merged_at = max([self.count, *merged])
        self._merged = merged

    def last_stored(self) -> int:
        return self._stored[-1].number if self._stored else 0

    def delete(self, passed: StepId | None = None) -> None:
        """Delete from the store each step whose successor all ranks have `passed`, or else all."""
        while self._stored and self._meetings is not None:
            if passed is not None and (len(self._stored) == 1 or self._stored[1].after >= passed):
                return
            mailbox = self._meetings.mailbox
            mailbox.delete(self._key(self._stored.popleft().number, mailbox.rank))

    def _collect(self, meetings: Meetings) -> list[list[_Latest]]:
        """Wait for the other ranks' latest values, and return all, the lowest rank's first."""
        mailbox = meetings.mailbox
        ranks = set(range(mailbox.size))
        by_rank = {mailbox.rank: self.latest()}
        for waited in waits.pauses(mailbox.size):
            for rank in ranks - by_rank.keys():
                number = min(self.count, self._finished.get(rank, self.count))
                latest = mailbox.get(self._key(number, rank)) if number else []
                if latest is not None:
                    by_rank[rank] = latest
                    self._given_up.discard(rank)
            missing = ranks - by_rank.keys() - self._given_up
            if not missing:
                break
            if waited >= waits.SILENCE:
                self._given_up |= missing
                meetings.reporter.warn(
                    f"A reduced step value is read without {listed_ranks(missing)}, after ten "
                    "seconds of waiting.\nRead it only at steps that every rank takes.",
                    "read without",
                )
            elif waited > 0.01:
                self._note_finished(missing, meetings)
        return [by_rank[rank] for rank in sorted(by_rank)]

    def _note_finished(self, ranks: set[int], meetings: Meetings) -> None:
        """See from their statuses which of `ranks` will share no more steps."""
        this_epoch = Meeting(EPOCH, self._stage, self._ended, number=0)
        for rank in ranks:
            status = meetings.status_of(rank)
            if status is None:
                continue
            if status.meeting and status.meeting.is_in_same_epoch(this_epoch) and status.ends_epoch:
                self._finished[rank] = status.last_shared
            elif status.is_closed or status.ended.get(self._stage, 0) > self._ended:
                self._given_up.add(rank)

    def _key(self, number: int, rank: int) -> str:
        return f"shared/{json.dumps([self._stage, self._ended, number, rank])}"


def merge_latest(stage: str, of_each_rank: list[list[Any]]) -> dict[int, Record]:
    """Return a record for each shared step that is the latest of some key, oldest first."""
    items = [
        _Latest(number, tuple(counters), seconds, Spec(*spec), numbers)
        for latest in of_each_rank
        for number, counters, seconds, spec, numbers in latest
    ]
    items.sort(key=lambda item: item.number)
    highest = {item.spec.name: item.number for item in items}
    by_number: dict[int, list[_Latest]] = {}
    for item in items:
        if item.number == highest[item.spec.name]:
            by_number.setdefault(item.number, []).append(item)
    records = {}
    for number, of_step in by_number.items():
        parts = merge_alike([(item.spec, _decode(item)) for item in of_step])
        values = results(parts, "step", max(item.seconds for item in of_step))
        records[number] = Record("step", stage, *max(item.counters for item in of_step), values)
    return records


def _encode(tally: Tally) -> Any:
    """Return the `numbers` of a `_Latest`, or None if `tally` is empty."""
    if len(tally.entries) == 1 and (doubles := tally.as_doubles()):
        (value,), (weight,) = doubles
        return value, weight, tally.at  # most are never read, so spare the work for a part
    part = tally.part()
    return None if part is None else encode_part(part)


def _decode(item: _Latest) -> Part:
    if len(item.numbers) == len(Part._fields):
        return decode_part(item.numbers)
    value, weight, at = item.numbers
    return part_of(item.spec.reduce, [value], [weight], at)
