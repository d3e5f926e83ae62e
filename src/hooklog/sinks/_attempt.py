"""Telling that a run has gone back, and which of a file's rows it then repeats."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from hooklog import Reading, Record


class Row(NamedTuple):
    """A record as a file holds it."""

    level: str
    stage: str
    step: int
    epoch: int
    values: Mapping[str, Any]


class Attempt:
    """A run from its start or a resume, until it ends or goes back.

    Attributes:
        readings: If it has loaded a state: what had been delivered last when that was saved.
        old_rows: How many of the file's rows are earlier attempts'. None: all.
        old_steps: The highest step in the file, for each level and stage that may repeat rows.
        has_copy: Whether what the file held before has been kept.
    """

    def __init__(self, readings: list[Reading] | None = None) -> None:
        self.readings = readings
        self.old_rows: int | None = None
        self.old_steps: dict[tuple[str, str], int] = {}
        self.has_copy = False
        self._last: dict[tuple[str, str], Record] = {}  # by level and stage
        self._training_stages = {"train"}  # and each stage whose step has been seen to rise
        self._looked_for: set[tuple[object, ...]] = set()

    def takes(self, record: Record) -> bool:
        """Note `record`, and return False if the run has been rolled back or begun anew.

        The step alone cannot tell, since the user may set any step. The logbook's own counts can.
        """
        kind = record.level, record.stage
        last, self._last[kind] = self._last.get(kind), record
        if last is None:
            return True
        if record.step > last.step:
            self._training_stages.add(record.stage)
            return True
        counts, last_counts = (record.epoch, record.stage_step), (last.epoch, last.stage_step)
        if counts != last_counts or record.step < last.step:
            return counts > last_counts
        return record.level != "step" or record.values.keys().isdisjoint(last.values)

    def may_repeat(self, record: Record) -> bool:
        """Return whether the file has to be read for `record`. Once for each series is enough."""
        kind = record.level, record.stage
        if self._first_unsaved_step(record) > self.old_steps.get(kind, -1):
            self.old_steps.pop(kind, None)
            return False
        series = {(kind, key, self._is_training(record)) for key in record.values}
        is_new = not series <= self._looked_for
        self._looked_for |= series
        return is_new

    def without_repeats(self, rows: Iterator[Row], record: Record) -> Iterator[Row]:
        """Yield the rows of the file that still stand beside `record`.

        Rows are in the order of time, while their steps may be of several counters. So once
        training has taken up an old row again, the old rows below it go too, whatever their steps.
        An evaluation shows no such thing: it may be of an old checkpoint, after the training's end.
        """
        is_new_run = record[:-1] == ("step", "train", 0, 0, 0)
        is_training, unsaved = self._is_training(record), self._first_unsaved_step(record)
        # A step that lags behind the logbook's count may be one that starts again in each epoch.
        first_epoch = record.epoch if record.step < record.stage_step else 0
        cut = None
        for row in islice(rows, self.old_rows):
            if row[:2] != record[:2] or row.epoch < first_epoch:
                is_repeat = False
            elif row.step == record.step:
                is_repeat = not row.values.keys().isdisjoint(record.values)
            else:
                is_cut_short = row.epoch == record.epoch and row.step >= unsaved
                is_repeat = is_training and (row.step > record.step or is_cut_short)
            if is_repeat and is_training and cut is None:
                cut = row
            # A row can be below the cut and yet earlier, if a spreadsheet has sorted the file.
            is_earlier = cut is None or (row.epoch < cut.epoch and row.step < record.step)
            if is_earlier and not is_repeat and not is_new_run:
                yield row
        yield from rows

    def _is_training(self, record: Record) -> bool:
        return record.level != "summary" and record.stage in self._training_stages

    def _first_unsaved_step(self, record: Record) -> int:
        """Return the step from which old rows of this kind may be from after the checkpoint.

        An epoch that was cut short has its row at an earlier step than the whole epoch's record.
        """
        if record.level != "epoch" or self.readings is None:
            return record.step
        saved = [it.step for it in self.readings if (it.level, it.stage) == record[:2]]
        if not saved and record.stage != "train":  # another logbook may share the sink
            return record.step
        return min(record.step, max(saved, default=-1) + 1)
