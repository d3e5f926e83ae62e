"""The undelivered values of one key at one level."""

import math

from hooklog._logbook.exact import Part, Reduce, merge, part_of, result
from hooklog._logbook.running import Running
from hooklog._logbook.values import Number

# How many values are held before they are folded into one part. Folding reads them, so where
# that means asking a device, it waits until the older half has long been computed.
HELD = 64
HELD_UNREAD = 2048
ON_DEVICE = -1


class Tally:
    def __init__(self, reduce: Reduce) -> None:
        self.reduce = reduce
        self.values: list[Number] = []
        self.weights: list[Number] = []
        self.held = HELD
        self.folded: Part | None = None
        self.running: Running | None = None
        self.at = 0  # the epoch's step of the newest value; ON_DEVICE if `running` has that
        # From a synced state. Every rank holds it and the first one counts it, so it does not
        # matter whether the process group was started before the state was loaded, or after.
        self.shared: Part | None = None

    def add(self, value: Number, weight: Number, at: int) -> None:
        values = self.values
        values.append(value)
        self.weights.append(weight)
        self.at = at
        if len(values) >= self.held:
            count = HELD if self.held == HELD else HELD_UNREAD // 2
            self.folded = self._with_values(count)
            del values[:count], self.weights[:count]

    def add_on_device(self, value: Number, weight: Number) -> None:
        if self.running is None:
            self.running = Running(self.reduce, value)
        self.running.add(value, weight)
        self.at = ON_DEVICE

    def __bool__(self) -> bool:
        return bool(self.values) or self._has_parts()

    def _has_parts(self) -> bool:
        return bool(self.folded or self.shared or (self.running and self.running.filled))

    def part(self, first_rank: bool, now: int) -> Part | None:
        """All that this rank has to add. `now` is the epoch's step under way."""
        parts = [self._with_values(len(self.values)), self.shared if first_rank else None]
        if self.running is not None and self.running.filled:
            at = now if self.running.at is None else self.running.at
            parts.insert(0, self.running.part(at if self.at == ON_DEVICE else -1))
        return merge(self.reduce, parts)

    def step_value(self, first_rank: bool, now: int) -> float | None:
        """A step's only value is delivered as it is, whatever its weight."""
        if len(self.values) == 1 and not self._has_parts():
            return float(self.values[0])
        part = self.part(first_rank, now)
        return None if part is None else result(self.reduce, part)

    def clear(self) -> None:
        self.values.clear()
        self.weights.clear()
        self.folded = self.shared = None
        if self.running is not None and self.running.filled:
            self.running.reset()

    def _with_values(self, count: int) -> Part | None:
        if not count:
            return self.folded
        values, weights = self.values[:count], self.weights[:count]
        if self.held == HELD_UNREAD:
            values, weights = list(map(float, values)), list(map(_read_weight, weights))
        return merge(self.reduce, [part_of(self.reduce, values, weights, self.at), self.folded])


def _read_weight(weight: Number) -> float:
    number = float(weight)
    return number if 0 <= number < math.inf else math.nan
