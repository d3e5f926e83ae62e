"""The undelivered values of one key at one level."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hooklog._logbook.hold.device import DeviceAccumulator, part_of_totals
from hooklog._logbook.hold.exact import Part, Reduce, merge, part_of
from hooklog._logbook.take_in.values import LazyScalar, Number

BUFFER_SIZE = 256  # how many values are held before they are folded into one part

Entry = tuple[Number, Number]  # a value and its weight


class Held(NamedTuple):
    """What an accumulator held at one moment. Some of it may still be on a device."""

    reduce: Reduce
    entries: list[Entry]
    parts: list[Part]
    totals: list[LazyScalar]  # of the reduction on a device
    at: int
    newest_is_on_device: bool
    unread: list[LazyScalar]

    def numbers(self) -> tuple[Sequence[float], Sequence[float]]:
        """Return the entries' values and their weights."""
        return _numbers(self.entries, bool(self.unread))

    def part(self) -> Part | None:
        parts = list(self.parts)
        if self.entries:
            parts.insert(0, part_of(self.reduce, *self.numbers(), self.at))
        if self.totals:
            on_device = part_of_totals(self.reduce, self.totals, self.at)
            parts.insert(0 if self.newest_is_on_device else 1, on_device)
        return merge(self.reduce, parts)

    def only_entry(self) -> Entry | None:
        """Return the value and its weight, if exactly one was added."""
        is_alone = len(self.entries) == 1 and not self.parts and not self.totals
        return self.entries[0] if is_alone else None


class Accumulator:
    """Keeps recent values as they came, and older ones folded into one exact part."""

    def __init__(self, reduce: Reduce) -> None:
        self.reduce = reduce
        self.entries: list[Entry] = []
        self.has_lazy_entries = False
        self.count = 0  # of the values that `add` and `add_part` were given
        self.folded: Part | None = None
        self.device: DeviceAccumulator | None = None
        # From a saved state. Every rank that loads it holds it, and one of them counts it. So it
        # does not matter whether the process group was started before the loading, or after.
        self.restored: Part | None = None
        # For `last`: the step of the newest value. None stands for the step under way.
        self.at: int | None = 0
        self.newest_is_on_device = False

    def __bool__(self) -> bool:
        is_on_device = self.device is not None and self.device.filled
        return bool(self.entries or self.folded or self.restored or is_on_device)

    def add(self, entries: Sequence[Entry], at: int, *, newest: bool = True) -> None:
        if len(self.entries) >= BUFFER_SIZE:
            self.fold()
        self.entries += entries
        self.count += len(entries)
        if newest:
            self.at, self.newest_is_on_device = at, False

    def add_part(self, part: Part, count: int, at: int) -> None:
        if self.reduce == "last":
            self.entries = []
        self.folded = merge(self.reduce, [part._replace(at=at), self.folded])
        self.count += count
        self.at, self.newest_is_on_device = at, False

    def add_on_device(self, value: Number, weight: Number, at: int | None) -> None:
        if self.device is None:
            self.device = DeviceAccumulator(self.reduce, value)
        self.device.add(value, weight)
        self.at, self.newest_is_on_device = at, True

    def fold(self) -> None:
        """Reduce the entries to one part, up to the first that is still on a device."""
        count = len(self.entries)
        if self.has_lazy_entries:
            unread = (place for place, entry in enumerate(self.entries) if _is_unread(entry))
            count = next(unread, count)
        if count:
            values, weights = _numbers(self.entries[:count], self.has_lazy_entries)
            part = part_of(self.reduce, values, weights, self.at or 0)
            self.folded = merge(self.reduce, [part, self.folded])
            self.entries = self.entries[count:]

    def lazy_scalars(self) -> list[LazyScalar]:
        entries = self.entries if self.has_lazy_entries else ()
        return [number for entry in entries for number in entry if isinstance(number, LazyScalar)]

    def held(self, now: int, with_restored: bool) -> Held:
        """Return what it holds, without waiting for a device. `now` is the step under way."""
        parts = [self.folded, self.restored if with_restored else None]
        totals = self.device.totals() if self.device else []
        return Held(
            self.reduce,
            self.entries.copy(),
            [part for part in parts if part is not None],
            totals,
            now if self.at is None else self.at,
            self.newest_is_on_device,
            self.lazy_scalars() + totals,
        )

    def clear(self) -> None:
        self.entries, self.has_lazy_entries, self.count = [], False, 0
        self.folded = self.restored = None
        if self.device is not None and self.device.filled:
            self.device.reset()


def _is_unread(entry: Entry) -> bool:
    return any(isinstance(number, LazyScalar) and number.number is None for number in entry)


def _numbers(entries: list[Entry], are_lazy: bool) -> tuple[Sequence[float], Sequence[float]]:
    values, weights = [entry[0] for entry in entries], [entry[1] for entry in entries]
    if not are_lazy:
        return values, weights
    # A weight on a device could not be checked when it was logged.
    return (
        [value.read() if isinstance(value, LazyScalar) else value for value in values],
        [weight if 0 <= weight < math.inf else math.nan for weight in map(float, weights)],
    )
