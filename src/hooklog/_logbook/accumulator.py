"""The undelivered values of one key at one level."""

import math
from collections.abc import Sequence

from hooklog._logbook.device import DeviceAccumulator
from hooklog._logbook.exact import Part, Reduce, merge, part_of
from hooklog._logbook.values import LazyScalar, Number, read_all

# How many values are held before they are folded into one part. Folding reads them, so where
# that means asking a device, it waits until the older half has long been computed.
BUFFER_SIZE = 256
LAZY_BUFFER_SIZE = 2048

Entry = tuple[Number, Number]  # a value and its weight


class Accumulator:
    """Keeps recent values as they came, and older ones folded into one exact part."""

    def __init__(self, reduce: Reduce) -> None:
        self.reduce = reduce
        self.entries: list[Entry] = []
        self.limit = BUFFER_SIZE
        self.folded: Part | None = None
        self.device: DeviceAccumulator | None = None
        # From a synced state. Every rank holds it and the first one counts it, so it does not
        # matter whether the process group was started before the state was loaded, or after.
        self.shared: Part | None = None
        # For `last`: the step of the newest value. None stands for the step under way.
        self.at: int | None = 0
        self.newest_is_on_device = False

    def __bool__(self) -> bool:
        return bool(self.entries) or self._has_parts()

    def add(self, entries: Sequence[Entry], at: int, *, newest: bool = True) -> None:
        self.entries += entries
        if newest:
            self.at, self.newest_is_on_device = at, False
        if len(self.entries) >= self.limit:
            self.fold()

    def add_part(self, part: Part, at: int) -> None:
        if self.reduce == "last":
            self.entries.clear()
        self.folded = merge(self.reduce, [part._replace(at=at), self.folded])
        self.at, self.newest_is_on_device = at, False

    def add_on_device(self, value: Number, weight: Number, at: int | None) -> None:
        if self.device is None:
            self.device = DeviceAccumulator(self.reduce, value)
        self.device.add(value, weight)
        self.at, self.newest_is_on_device = at, True

    def fold(self) -> None:
        """Reduce the oldest entries to one part, so that memory stays flat."""
        count = len(self.entries) if self.limit == BUFFER_SIZE else LAZY_BUFFER_SIZE // 2
        read_all(self._lazy_scalars(count))
        self.folded = self._with_entries(count, self.at or 0)
        del self.entries[:count]

    def only_entry(self) -> Entry | None:
        """Return the value and its weight, if exactly one was added."""
        return self.entries[0] if len(self.entries) == 1 and not self._has_parts() else None

    def clear(self) -> None:
        self.entries.clear()
        self.folded = self.shared = None
        if self.device is not None and self.device.filled:
            self.device.reset()

    def _has_parts(self) -> bool:
        return bool(self.folded or self.shared or (self.device and self.device.filled))

    def _lazy_scalars(self, count: int) -> list[LazyScalar]:
        entries = self.entries[:count] if self.limit == LAZY_BUFFER_SIZE else ()
        return [number for entry in entries for number in entry if isinstance(number, LazyScalar)]

    def _part(self, first_rank: bool, now: int, totals: list[LazyScalar]) -> Part | None:
        at = now if self.at is None else self.at
        parts = [self._with_entries(len(self.entries), at), self.shared if first_rank else None]
        if self.device is not None and totals:
            parts.insert(0 if self.newest_is_on_device else 1, self.device.part(totals, at))
        return merge(self.reduce, parts)

    def _with_entries(self, count: int, at: int) -> Part | None:
        if not count:
            return self.folded
        values, weights = zip(*self.entries[:count], strict=True)
        if self.limit == LAZY_BUFFER_SIZE:
            values = tuple(it.read() if isinstance(it, LazyScalar) else it for it in values)
            weights = tuple(map(_read_weight, weights))
        return merge(self.reduce, [part_of(self.reduce, values, weights, at), self.folded])


def parts_of(accumulators: Sequence[Accumulator], first_rank: bool, now: int) -> list[Part | None]:
    """Return all that this rank has to add to each accumulator, after one wait for the device.

    `now` is the step under way.
    """
    totals = [it.device.totals() if it.device else [] for it in accumulators]
    lazy = [number for it in accumulators for number in it._lazy_scalars(len(it.entries))]
    read_all(lazy + [total for pair in totals for total in pair])
    return [it._part(first_rank, now, pair) for it, pair in zip(accumulators, totals, strict=True)]


def _read_weight(weight: Number) -> float:
    number = float(weight)
    return number if 0 <= number < math.inf else math.nan
