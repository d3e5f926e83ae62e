"""Windows and steps that any rank can read at once, reduced, without help from the first rank."""

import json
from collections import deque
from typing import Any, NamedTuple

from hooklog._logbook.combine import waits
from hooklog._logbook.combine.meetings import EPOCH, Meetings, listed_ranks
from hooklog._logbook.combine.posts import Mark
from hooklog._logbook.hold.exact import Part, part_of
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.hold.parts import decode_parts, encode_parts, merge_alike, results
from hooklog._logbook.hold.tally import Step, Tally, read_tallies
from hooklog._logbook.record import Record


class _Item(NamedTuple):
    """One key in a share, as JSON carries it."""

    number: int  # of the share in which the key had its latest value
    place: tuple[int, int, int]
    seconds: float
    spec: Any
    numbers: Any  # an encoded part, or the only value with its weight and its step


class Shares:
    """One rank's shares in one epoch. Each holds the latest values of every key so far.

    Args:
        stage: The epoch's stage.
        meetings: The way to the other ranks, or None for an epoch that has none.

    Attributes:
        count: How many this rank has made. The n-th goes with the n-th of the other ranks.
    """

    def __init__(self, stage: str, meetings: Meetings | None) -> None:
        self._stage, self._meetings = stage, meetings
        self._ended = meetings.ended[stage] if meetings else 0
        self.count = 0
        self._items: dict[str, _Item] = {}
        self._new: dict[str, tuple[int, Step, Tally]] = {}  # not yet made into items
        # Each share in the store, with the mark of the last step that had ended before it.
        self._stored: deque[tuple[int, Mark]] = deque()
        self._finished: dict[int, int] = {}  # the ranks that make no more, with their counts
        self._given_up: set[int] = set()
        self._read: tuple[int, dict[int, Record]] = 0, {}

    def add(self, step: Step) -> None:
        """Make a share of the tallies of `step`."""
        self.count += 1
        for tally in step.tallies:
            self._new[tally.spec.name] = self.count, step, tally
        if self._meetings is not None:
            mailbox = self._meetings.mailbox
            mailbox.put(self._key(self.count, mailbox.rank), self.own())
            self._stored.append((self.count, self._meetings.marks.get(self._stage, ())))

    def own(self) -> list[_Item]:
        """Return this rank's latest share."""
        read_tallies([tally for _, _, tally in self._new.values()])
        for name, (number, step, tally) in self._new.items():
            if numbers := _encode(tally):
                place = step.record.step, step.record.stage_step, step.record.epoch
                self._items[name] = _Item(number, place, step.seconds, tally.spec, numbers)
        self._new = {}
        return list(self._items.values())

    def read(self) -> dict[int, Record]:
        """Return each key's latest values, reduced over the ranks, by the number of their share."""
        if self._read[0] != self.count:
            everyone = self._collect(self._meetings) if self._meetings else [self.own()]
            self._read = self.count, merge_shares(self._stage, everyone)
        return self._read[1]

    def go_on_from(self, merged: dict[int, Record]) -> None:
        """Take the shares that a meeting has `merged`, and count on from the highest."""
        self.count = max([self.count, *merged])
        self._read = self.count, merged

    def last_stored(self) -> int:
        return self._stored[-1][0] if self._stored else 0

    def delete(self, passed: Mark | None) -> None:
        """Delete those of which all ranks have made a later one; with None, all of them."""
        assert self._meetings is not None
        stored, mailbox = self._stored, self._meetings.mailbox
        while stored and (passed is None or (len(stored) > 1 and stored[1][1] < passed)):
            mailbox.delete(self._key(stored.popleft()[0], mailbox.rank))

    def _collect(self, meetings: Meetings) -> list[Any]:
        """Wait for the other ranks' shares, and return all, the lowest rank's first."""
        mailbox = meetings.mailbox
        found, ranks = {mailbox.rank: self.own()}, set(range(mailbox.size))
        for waited in waits.pauses(mailbox.size):
            for rank in ranks - found.keys():
                number = min(self.count, self._finished.get(rank, self.count))
                if (share := mailbox.get(self._key(number, rank)) if number else []) is not None:
                    found[rank] = share
                    self._given_up.discard(rank)
            if not (missing := ranks - found.keys() - self._given_up):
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
        return [found[rank] for rank in sorted(found)]

    def _note_finished(self, ranks: set[int], meetings: Meetings) -> None:
        """See from their statuses which of `ranks` will make no more shares."""
        for rank in ranks:
            if (status := meetings.status_of(rank)) is None:
                continue
            meeting = status["meeting"] or []
            if meeting[:3] == [EPOCH, self._stage, self._ended] and status["is_end"]:
                self._finished[rank] = status["shares"]
            elif status["is_closed"] or status["ended"].get(self._stage, 0) > self._ended:
                self._given_up.add(rank)

    def _key(self, number: int, rank: int) -> str:
        return f"share/{json.dumps([self._stage, self._ended, number, rank])}"


def merge_shares(stage: str, of_each_rank: list[list[Any]]) -> dict[int, Record]:
    """Return a record for each share that is the latest of some key, oldest first."""
    items = [_Item(*item) for share in of_each_rank for item in share]
    items.sort(key=lambda item: item.number)
    latest = {item.spec[0]: item.number for item in items}
    by_number: dict[int, list[_Item]] = {}
    for item in items:
        if item.number == latest[item.spec[0]]:
            by_number.setdefault(item.number, []).append(item)
    records = {}
    for number, found in by_number.items():
        step, stage_step, epoch = max(tuple(item.place) for item in found)
        parts = merge_alike([_decode(item) for item in found])
        values = results(parts, "step", max(item.seconds for item in found))
        records[number] = Record("step", stage, step, stage_step, epoch, values)
    return records


def _encode(tally: Tally) -> Any:
    if len(tally.entries) == 1 and (numbers := tally.as_doubles()):
        return numbers[0][0], numbers[1][0], tally.at  # most are never read, so spare the part
    part = tally.part()
    return part and encode_parts([(tally.spec, part)])[0][1]


def _decode(item: _Item) -> tuple[Spec, Part]:
    if len(item.numbers) == len(Part._fields):
        return decode_parts([(item.spec, item.numbers)])[0]
    spec, (value, weight, at) = Spec(*item.spec), item.numbers
    return spec, part_of(spec.reduce, [value], [weight], at)
