"""A step or a window that has ended, on its way from the epoch to a record."""

import math
from collections.abc import Sequence

from hooklog._logbook.hold.accumulator import Held
from hooklog._logbook.hold.exact import Reduce, result
from hooklog._logbook.hold.keys import KeyTable, Spec
from hooklog._logbook.record import Record, new_record
from hooklog._logbook.take_in.values import LazyScalar


class Step:
    """This rank's values of one step or window.

    Attributes:
        record: Its place, and the keys that had a single float.
        weights: The weights of those floats, if there are other ranks.
        others: What the other keys had, which may still be on a device.
        is_shared: Whether it is reduced over the ranks.
        is_numbered: Whether the ranks pair it by its number. If not, they do by its count.
        is_afterthought: Whether it is no step, but values that were logged after the last one.
    """

    is_shared = is_numbered = True
    is_window = is_afterthought = False

    def __init__(
        self,
        record: Record,
        weights: list[float],
        others: list[tuple[Spec, Held]],
        keys: KeyTable,
        seconds: float,
    ) -> None:
        self.record, self.weights, self.others = record, weights, others
        self.keys, self.seconds = keys, seconds

    def unread(self) -> list[LazyScalar]:
        return [number for _, held in self.others for number in held.unread]

    def own_record(self) -> Record:
        """Return the record that this rank alone would give."""
        values = dict(self.record.values)
        if self.others:
            values |= reduce_alone(self.others, self.seconds, self.is_window)
            values = {key: values[key] for key in sorted(values, key=self.keys.order.__getitem__)}
        return new_record((*self.record[:-1], values))


def reduce_alone(
    others: list[tuple[Spec, Held]], seconds: float, is_window: bool
) -> dict[str, float]:
    """Return the step value of each of `others`."""
    values = {}
    for spec, held in others:
        if not is_window and held.only_entry() and stands_as_it_is(spec.reduce, held.numbers()[1]):
            values[str(spec.key("step"))] = float(held.entries[0][0])
        elif (part := held.part()) is not None:
            values[str(spec.key("step"))] = result(spec.reduce, part, seconds)
    return values


def stands_as_it_is(reduce: Reduce, weights: Sequence[float]) -> bool:
    """A step's only value is delivered as it is, even with no weight, unless that is a bad one."""
    return len(weights) == 1 and reduce not in ("rate", "finitemean") and not math.isnan(weights[0])
