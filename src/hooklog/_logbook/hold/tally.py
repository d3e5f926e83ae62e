"""The undelivered values of one key at one level, and a step that has ended with its values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hooklog._logbook.hold.exact import Part, merge, part_of, result, result_of
from hooklog._logbook.hold.keys import KeyTable, Spec
from hooklog._logbook.record import Record, new_record
from hooklog._logbook.values import LazyScalar, Number, read_all

BUFFER_SIZE = 256  # how many values are held before they are folded into one part

Entry = tuple[Number, Number]  # a value and its weight


class Totals(NamedTuple):
    """An entry that stands for several values of a mean, which a device has added up."""

    weighted_sum: LazyScalar
    weight: LazyScalar

    def part(self) -> Part:
        total = part_of("sum", [float(self.weighted_sum)], [1], at=0)
        weight = part_of("sum", [float(self.weight)], [1], at=0)
        return Part(total.total, weight.total, total.other)


class Tally:
    """Keeps recent values as they came, and older ones folded into one exact part.

    Attributes:
        key: The key under which they will be delivered.
        has_lazy_entries: Whether a number in `entries` may be on a device.
        restored: The values from a saved state. Every rank that loads it holds them, and one rank
            counts them. So the process group may start before the loading or after.
        count: How many values have been added, to tell that steps never end.
        at: The step of the newest value, for `last`.
    """

    def __init__(self, spec: Spec, key: str, entries: list[Entry], at: int = 0) -> None:
        self.spec = spec
        self.key = key
        self.entries = entries
        self.at = at
        self.folded: Part | None = None
        self.restored: Part | None = None
        self.has_lazy_entries = False
        self.count = 0

    def add(self, entries: list[Entry], at: int) -> None:
        if len(self.entries) >= BUFFER_SIZE:
            self.fold()
        self.entries += entries
        self.count += len(entries)
        self.at = at

    def add_part(self, part: Part, count: int, at: int) -> None:
        """Add `count` values that are folded already."""
        if self.spec.reduce == "last":
            self.entries = []
        self.folded = merge(self.spec.reduce, [part._replace(at=at), self.folded])
        self.count += count
        self.at = at

    def fold(self) -> None:
        """Reduce the entries to one part, up to the first that is still on a device."""
        count = len(self.entries)
        if self.has_lazy_entries:
            places = (place for place, entry in enumerate(self.entries) if _unread_in([entry]))
            count = next(places, count)
        if count:
            self.folded = self._merged(self.entries[:count], self.folded)
            self.entries = self.entries[count:]

    def copy(self) -> "Tally":
        copied = Tally(self.spec, self.key, self.entries.copy(), self.at)
        copied.folded = self.folded
        copied.restored = self.restored
        copied.has_lazy_entries = self.has_lazy_entries
        return copied

    def unread(self) -> list[LazyScalar]:
        """Return the numbers that are still on a device."""
        return _unread_in(self.entries) if self.has_lazy_entries else []

    def part(self) -> Part | None:
        """Return all of it as one part, or None if it is empty."""
        return self._merged(self.entries, self.folded, self.restored)

    def as_doubles(self) -> tuple[list[float], list[float]] | None:
        """Return each value as it was logged, and its weight; or None if only `part` can tell."""
        entries = self.entries
        if self.folded or self.restored or not entries or Totals in map(type, entries):
            return None
        values, weights = self._numbers(entries)
        return None if int in map(type, values) else (values, weights)

    def _numbers(self, entries: list[Entry]) -> tuple[list[float], list[float]]:
        """Return the values and the weights of `entries`, as Python numbers."""
        values = [value for value, _ in entries]
        weights = [weight for _, weight in entries]
        if self.has_lazy_entries:
            values = [value.read() if isinstance(value, LazyScalar) else value for value in values]
            # A weight on a device could not be checked when it was logged.
            weights = [
                weight if 0 <= weight < math.inf else math.nan for weight in map(float, weights)
            ]
        return values, weights

    def _merged(self, entries: list[Entry], *older: Part | None) -> Part | None:
        parts = []
        if self.has_lazy_entries:
            parts = [entry.part() for entry in entries if isinstance(entry, Totals)]
            entries = [entry for entry in entries if not isinstance(entry, Totals)]
        if entries:
            parts.append(part_of(self.spec.reduce, *self._numbers(entries), self.at))
        return merge(self.spec.reduce, [*parts, *older])


def read_tallies(tallies: Sequence[Tally]) -> None:
    """Copy the numbers of all `tallies` from their devices together."""
    if unread := [number for tally in tallies for number in tally.unread()]:
        read_all(unread)


def step_values(tallies: Sequence[Tally], seconds: float, is_window: bool) -> dict[str, float]:
    """Return the value of each of a step's or a window's `tallies`, on this rank alone."""
    read_tallies(tallies)
    values = {}
    for tally in tallies:
        reduce = tally.spec.reduce
        if numbers := tally.as_doubles():
            values[tally.key] = result_of(reduce, *numbers, seconds, is_window)
        elif part := tally.part():
            values[tally.key] = result(reduce, part, seconds)
    return values


def _unread_in(entries: list[Entry]) -> list[LazyScalar]:
    return [
        number
        for entry in entries
        for number in entry
        if isinstance(number, LazyScalar) and number.number is None
    ]


@dataclass(slots=True)
class Step:
    """This rank's values of one step or window.

    Attributes:
        record: Its counters, and the keys that had a single float.
        weights: The weights of those floats.
        tallies: What the other keys had, which may still be on a device.
        sync: Whether it is reduced over the ranks.
        is_numbered: Whether the ranks pair it by its number. If not, they do by its count.
        is_after_last_step: Whether it is no step, but values that were logged after the last one.
    """

    record: Record
    weights: list[float]
    tallies: list[Tally]
    keys: KeyTable
    seconds: float
    sync: bool
    is_window: bool = False
    is_numbered: bool = False
    is_after_last_step: bool = False

    def is_on_device(self) -> bool:
        """Return whether reading its values would wait for an accelerator."""
        return not all(number.is_on_host() for tally in self.tallies for number in tally.unread())

    def local_record(self) -> Record:
        """Return the record that this rank alone would give."""
        values = dict(self.record.values)
        if self.tallies:
            values |= step_values(self.tallies, self.seconds, self.is_window)
            values = {key: values[key] for key in sorted(values, key=self.keys.order.__getitem__)}
        return new_record((*self.record[:-1], values))
