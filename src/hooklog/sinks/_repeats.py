"""Telling from a sink's records that a run has gone back, and which rows it then repeats."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from hooklog import Record


class Row(NamedTuple):
    """A record as a file holds it."""

    level: str
    stage: str
    step: int
    epoch: int
    values: Mapping[str, Any]


def goes_back(record: Record, last: Record) -> bool:
    """Return whether the run was rolled back, or begun anew, since the last record of this kind.

    The step alone cannot tell, since the user may set any step. The logbook's own counts can.
    """
    counts, last_counts = (record.epoch, record.stage_step), (last.epoch, last.stage_step)
    if record.step > last.step or counts > last_counts:
        return False
    if record.step < last.step or counts < last_counts:
        return True
    return record.level == "step" and not record.values.keys().isdisjoint(last.values)


def without_repeats(rows: Iterable[Row], record: Record, is_training: bool) -> Iterator[Row]:
    """Yield the rows of an earlier attempt that still stand beside `record`.

    Rows are in the order of time, while their steps may be of several counters. So once training
    has taken up an old row again, the rows below that one go too, whatever their steps. An
    evaluation shows no such thing: it may be of an old checkpoint, after the training's end.
    """
    is_new_run = record[:-1] == ("step", "train", 0, 0, 0)
    # A step that lags behind the logbook's count may be one that starts again in each epoch.
    first_epoch = record.epoch if record.step < record.stage_step else 0
    cut = None
    for row in rows:
        if is_new_run:
            continue
        if row.level == record.level and row.stage == record.stage and row.epoch >= first_epoch:
            is_repeat = row.step == record.step and not row.values.keys().isdisjoint(record.values)
            if is_repeat or (is_training and row.step > record.step):
                if is_training and cut is None:
                    cut = row
                continue
        # A row can be below the cut and yet earlier, if a spreadsheet has sorted the file.
        if cut is None or (row.epoch < cut.epoch and row.step < record.step):
            yield row
