"""Windows and steps that any rank can read at once, reduced, without help from the first rank."""

import json
from collections import deque
from typing import Any

from hooklog._core.reporter import Reporter
from hooklog._logbook import slips
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.mailbox import Mailbox
from hooklog._logbook.combine.meetings import EPOCH, Meetings
from hooklog._logbook.combine.parts import decode_parts, encode_parts, merge_alike
from hooklog._logbook.combine.posts import Mark
from hooklog._logbook.hold.accumulator import Held
from hooklog._logbook.hold.epoch import parts_of, results
from hooklog._logbook.hold.exact import Part, part_of
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.record import Record


class Shares:
    """One rank's shares in one epoch. Each holds the latest part of every key so far.

    Attributes:
        count: How many this rank has made. The n-th goes with the n-th of the other ranks.
        latest: For each name: the number of its share, the place, the seconds, and the part or
            the only value.
    """

    def __init__(self, mailbox: Mailbox, stage: str, ended: int) -> None:
        self._mailbox, self._stage, self._ended = mailbox, stage, ended
        self.count = 0
        self.latest: dict[str, Any] = {}
        # Each share in the store, with the mark of the last step that had ended before it.
        self._stored: deque[tuple[int, Mark]] = deque()
        self._finished: dict[int, int] = {}  # the ranks that make no more, with their counts
        self._given_up: set[int] = set()
        self._read: tuple[int, dict[int, Record]] = 0, {}

    def add(
        self, held: list[tuple[Spec, Held]], place: Record, seconds: float, after: Mark
    ) -> None:
        self.count += 1
        start, others = (self.count, place[2:5], seconds), []
        for spec, it in held:
            if it.only_entry() and not it.unread:  # most shares are never read, so spare the part
                self.latest[spec.name] = *start, (spec, (*it.entries[0], it.at))
            else:
                others.append((spec, it))
        for encoded in encode_parts(parts_of(others)) if others else ():
            self.latest[encoded[0][0]] = *start, encoded
        self._mailbox.put(self._key(self.count, self._mailbox.rank), list(self.latest.values()))
        self._stored.append((self.count, after))

    def delete(self, passed: Mark | None) -> None:
        """Delete those of which all ranks have made a later one; with None, all of them."""
        stored = self._stored
        while stored and (passed is None or (len(stored) > 1 and stored[1][1] < passed)):
            self._mailbox.delete(self._key(stored.popleft()[0], self._mailbox.rank))

    def read(self, meetings: Meetings, reporter: Reporter) -> dict[int, Record]:
        """Return each key's latest values, reduced over the ranks, by the number of their share."""
        if self._read[0] == self.count:
            return self._read[1]
        found = {self._mailbox.rank: list(self.latest.values())}
        for waited in waits.pauses(self._mailbox.size):
            for rank in range(self._mailbox.size):
                if rank not in found and (share := self._share_of(rank)) is not None:
                    found[rank] = share
                    self._given_up.discard(rank)
            missing = set(range(self._mailbox.size)) - found.keys() - self._given_up
            if not missing:
                break
            if waited >= waits.SILENCE:
                self._given_up |= missing
                reporter.warn(slips.read_without(sorted(missing)), "read without")
            elif waited > 0.01:
                self._note_finished(missing, meetings)
        self._read = self.count, merge_shares(self._stage, [found[it] for it in sorted(found)])
        return self._read[1]

    def go_on_from(self, merged: dict[int, Record]) -> None:
        """After a meeting, which has `merged` the ranks' shares, however many each had made."""
        self.count = max([self.count, *merged])
        self._read = self.count, merged

    def _share_of(self, rank: int) -> Any:
        number = min(self.count, self._finished.get(rank, self.count))
        return self._mailbox.get(self._key(number, rank)) if number else []

    def last_number(self) -> int:
        return self._stored[-1][0] if self._stored else 0

    def _note_finished(self, ranks: set[int], meetings: Meetings) -> None:
        for rank in ranks:
            status = meetings.status_of(rank)
            if status is None:
                continue
            at = status["meeting"] or []
            if at[:3] == [EPOCH, self._stage, self._ended] and status["is_end"]:
                self._finished[rank] = status["shares"]
            elif status["is_closed"] or status["ended"].get(self._stage, 0) > self._ended:
                self._given_up.add(rank)

    def _key(self, number: int, rank: int) -> str:
        return f"share/{json.dumps([self._stage, self._ended, number, rank])}"


def merge_shares(stage: str, of_each_rank: list[list[Any]]) -> dict[int, Record]:
    """Return a record for each share that is the latest of some key, oldest first."""
    items = [item for share in of_each_rank for item in share]
    latest: dict[str, int] = {}
    for number, _, _, (spec, _) in items:
        latest[spec[0]] = max(number, latest.get(spec[0], 0))
    by_number: dict[int, list[Any]] = {}
    for item in items:
        if item[0] == latest[item[3][0][0]]:
            by_number.setdefault(item[0], []).append(item)
    records = {}
    for number in sorted(by_number):
        _, places, seconds, encoded = zip(*by_number[number], strict=True)
        parts = merge_alike([_decode(*it) for it in encoded])
        step, stage_step, epoch = max(map(tuple, places))
        values = results(parts, "step", max(seconds))
        records[number] = Record("step", stage, step, stage_step, epoch, values)
    return records


def _decode(fields: list[Any], numbers: list[Any]) -> tuple[Spec, Part]:
    if len(numbers) == len(Part._fields):
        return decode_parts([(fields, numbers)])[0]
    spec, (value, weight, at) = Spec(*fields), numbers
    return spec, part_of(spec.reduce, [value], [weight], at)
