"""The undelivered values of one key at one level."""

import math

from hooklog._logbook.exact import Part, Reduce, merge, part_of, result
from hooklog._logbook.running import Running
from hooklog._logbook.values import Number

# How many values are held before they are folded into one part. Folding reads them, so where
# that means asking a device, it waits until the older half has long been computed.
HELD = 32
HELD_UNREAD = 2048


class Tally:
    def __init__(self, reduce: Reduce) -> None:
        self.reduce = reduce
        self.entries: list[tuple[Number, Number]] = []
        self.folded: Part | None = None
        self.running: Running | None = None
        self.running_is_newest = False
        self.at = 0
        # From a synced state. Every rank holds it and the first one counts it, so it does not
        # matter whether the process group was started before the state was loaded, or after.
        self.shared: Part | None = None

    def add(self, entry: tuple[Number, Number], at: int, held: int) -> None:
        self.entries.append(entry)
        self.at = at
        self.running_is_newest = False
        if len(self.entries) >= held:
            count = len(self.entries) if held == HELD else held // 2
            self.folded = self._with_entries(count)
            del self.entries[:count]

    def add_on_device(self, value: Number, weight: Number) -> None:
        if self.running is None:
            self.running = Running(self.reduce, value)
        self.running.add(value, weight)
        self.running_is_newest = True

    def __bool__(self) -> bool:
        on_device = self.running is not None and self.running.filled
        return bool(self.entries or self.folded or self.shared or on_device)

    def part(self, first_rank: bool, now: int) -> Part | None:
        """All that this rank has to add. `now` is the stage's newest step."""
        parts = [self._with_entries(len(self.entries)), self.shared if first_rank else None]
        if self.running is not None and self.running.filled:
            newest = self.running_is_newest
            parts.insert(0, self.running.part(max(now, self.at) if newest else -1))
        return merge(self.reduce, parts)

    def step_value(self, first_rank: bool) -> float | None:
        """A step's only value is delivered as it is, whatever its weight."""
        if len(self.entries) == 1 and not (self.folded or self.shared or self.running):
            return float(self.entries[0][0])
        part = self.part(first_rank, self.at)
        return None if part is None else result(self.reduce, part)

    def clear(self) -> None:
        self.entries = []
        self.folded = self.shared = None
        if self.running is not None and self.running.filled:
            self.running.reset()

    def _with_entries(self, count: int) -> Part | None:
        if not count:
            return self.folded
        entries = [
            (float(value), weight if type(weight) is int else _read_weight(weight))
            for value, weight in self.entries[:count]
        ]
        return merge(self.reduce, [part_of(self.reduce, entries, self.at), self.folded])


def _read_weight(weight: Number) -> float:
    number = float(weight)
    return number if 0 <= number < math.inf else math.nan
