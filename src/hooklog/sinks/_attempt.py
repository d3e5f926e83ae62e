"""Tells when a run has gone back, and which of a file's rows it then repeats.

A run consists of attempts: each start, resume and rollback begins one. A file sink drops the rows
that earlier attempts wrote after the point from which the present one goes on.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from hooklog import Reading, Record

Kind = tuple[str, str]  # the level and the stage of a record


class Row(NamedTuple):
    """A record as a file holds it."""

    level: str
    stage: str
    step: int
    epoch: int
    values: Mapping[str, Any]


class Attempt:
    """A run from its start or a resume, until it ends or goes back.

    Args:
        readings: If it has loaded a state: the last values that were delivered before the save.

    Attributes:
        old_rows: How many of the file's rows are earlier attempts'. None: all.
        old_steps: The highest step in the file, for each kind that may still repeat rows.
        has_backup: Whether what the file held before has been kept in another file.
    """

    def __init__(self, readings: list[Reading] | None = None) -> None:
        self.old_rows: int | None = None
        self.old_steps: dict[Kind, int] = {}
        self.has_backup = False
        self._readings = readings
        self._last_records: dict[Kind, Record] = {}
        self._training_stages = {"train"}  # and each stage whose step has been seen to rise
        self._checked_series: set[tuple[Kind, str, bool]] = set()

    def goes_on_with(self, record: Record) -> bool:
        """Note `record`, and return False if it shows that the run was rolled back or begun anew.

        The step alone cannot tell, since the user may set any step. The logbook's own counts can.
        """
        kind = record.level, record.stage
        last = self._last_records.get(kind)
        self._last_records[kind] = record
        if last is None:
            return True
        if record.step > last.step:
            self._training_stages.add(record.stage)
            return True
        counts = record.epoch, record.stage_step
        last_counts = last.epoch, last.stage_step
        if counts != last_counts or record.step < last.step:
            return counts > last_counts
        # No counter has moved. Only a step's values cannot come twice like that.
        return record.level != "step" or record.values.keys().isdisjoint(last.values)

    def may_repeat(self, record: Record) -> bool:
        """Return whether the file has to be read for `record`. Once for each series is enough."""
        kind = record.level, record.stage
        if self._first_unsaved_step(record) > self.old_steps.get(kind, -1):
            self.old_steps.pop(kind, None)
            return False
        series = {(kind, key, self._is_training(record)) for key in record.values}
        is_new = not series <= self._checked_series
        self._checked_series |= series
        return is_new

    def without_repeats(self, rows: Iterator[Row], record: Record) -> Iterator[Row]:
        """Yield the rows of the file that stay, now that `record` has come.

        Rows are in the order of time, while their steps may be of several counters. So once
        training repeats an old row, the old rows below that one go too, whatever their steps.
        An evaluation shows no such thing: it may be of an old checkpoint, after the training's end.
        """
        is_first_step = record.step == record.stage_step == record.epoch == 0
        is_new_run = is_first_step and (record.level, record.stage) == ("step", "train")
        first_repeat: Row | None = None
        for row in islice(rows, self.old_rows):
            if is_new_run:
                continue
            if self._repeats(record, row):
                if first_repeat is None and self._is_training(record):
                    first_repeat = row
                continue
            # A row can be further down and yet earlier, if a spreadsheet has sorted the file.
            if first_repeat is None or (row.epoch < first_repeat.epoch and row.step < record.step):
                yield row
        yield from rows  # this attempt's own

    def _repeats(self, record: Record, row: Row) -> bool:
        """Return whether `record` takes the place of an old `row`, or goes back behind it."""
        if row.level != record.level or row.stage != record.stage:
            return False
        # A step that lags behind the logbook's count may be one that starts again in each epoch.
        if record.step < record.stage_step and row.epoch < record.epoch:
            return False
        if row.step == record.step:
            return not row.values.keys().isdisjoint(record.values)
        is_cut_short = row.epoch == record.epoch and row.step >= self._first_unsaved_step(record)
        return (row.step > record.step or is_cut_short) and self._is_training(record)

    def _is_training(self, record: Record) -> bool:
        return record.level != "summary" and record.stage in self._training_stages

    def _first_unsaved_step(self, record: Record) -> int:
        """Return the step from which old rows of this kind may be from after the checkpoint.

        An epoch that was cut short has its row at an earlier step than the whole epoch's record.
        """
        if record.level != "epoch" or self._readings is None:
            return record.step
        saved = [
            reading.step
            for reading in self._readings
            if reading.level == "epoch" and reading.stage == record.stage
        ]
        if not saved and record.stage != "train":  # another logbook may share the sink
            return record.step
        return min(record.step, max(saved, default=-1) + 1)
