"""A step or a window that has ended, on its way from the epoch to a record."""

from dataclasses import dataclass

from hooklog._logbook.hold.keys import KeyTable
from hooklog._logbook.hold.tally import Tally, step_values
from hooklog._logbook.record import Record, new_record


@dataclass(slots=True)
class Step:
    """This rank's values of one step or window.

    Attributes:
        record: Its place, and the keys that had a single float.
        weights: The weights of those floats.
        tallies: What the other keys had, which may still be on a device.
        is_shared: Whether it is reduced over the ranks.
        is_numbered: Whether the ranks pair it by its number. If not, they do by its count.
        is_afterthought: Whether it is no step, but values that were logged after the last one.
    """

    record: Record
    weights: list[float]
    tallies: list[Tally]
    keys: KeyTable
    seconds: float
    is_shared: bool
    is_window: bool = False
    is_numbered: bool = False
    is_afterthought: bool = False

    def own_record(self) -> Record:
        """Return the record that this rank alone would give."""
        values = dict(self.record.values)
        if self.tallies:
            values |= step_values(self.tallies, self.seconds, self.is_window)
            values = {key: values[key] for key in sorted(values, key=self.keys.order.__getitem__)}
        return new_record((*self.record[:-1], values))
