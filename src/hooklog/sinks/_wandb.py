"""Weights & Biases.

A run is a list of rows. W&B drops a row whose `step=` is below its own count of rows, and keeps one
value of a key in each. So the sink passes no `step=`, and gives the step as a column.
"""

import sys
import weakref
from typing import Any

from hooklog import Record
from hooklog.integration import SeriesNames
from hooklog.sinks._arguments import bad_argument

_STEP = "hooklog/step"
_RESERVED = (_STEP, "_step", "_runtime", "_timestamp", "_wandb")
# A run has one open row, so all its sinks write through one object. A run takes no new attribute.
_ROWS: "weakref.WeakKeyDictionary[Any, _Rows]" = weakref.WeakKeyDictionary()


class WandbSink:
    """Logs to a W&B run and keeps every value, also when others log to the same run.

    A series is plotted over the column `hooklog/step`. If its step values do not move on that
    axis, as in a validation, it is plotted over its stage's own count, `hooklog/step/STAGE`.

    Args:
        run: What `wandb.init()` returned.

    Raises:
        InvalidLogError: `run` is not a W&B run.
    """

    def __init__(self, run: Any) -> None:
        if not is_wandb_run(run):
            fix = 'Pass what wandb.init() returns; on other ranks, wandb.init(mode="disabled").'
            raise bad_argument("run", "a W&B run", run, fix)
        self._run = run

    def __call__(self, record: Record) -> None:
        """Log the values of `record`. An error of W&B passes through."""
        if self._run not in _ROWS:
            _ROWS[self._run] = _Rows(weakref.proxy(self._run))
        _ROWS[self._run].add(record)


class _Rows:
    """Fills the rows of one run, and tells W&B the axis of each series."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._counts_rows = counts_rows(run)
        self._names = SeriesNames(reserved=_RESERVED, clean=_without_wildcards)
        self._columns: set[str] = set()
        self._axes: dict[str, str] = {}
        self._untold: set[str] = set()  # the series that are new in the open row
        self._last_steps: dict[str, tuple[int, int]] = {}
        self._row: dict[str, float] = {}
        self._row_number = 0

    def add(self, record: Record) -> None:
        values = self._names.of(record)
        columns = {_STEP: record.step}
        if record.level == "step":
            columns[f"{_STEP}/{_without_wildcards(record.stage)}"] = record.stage_step
        for column in columns.keys() - self._columns:
            self._run.define_metric(column, hidden=True)
            self._columns.add(column)
        self._make_room(values, columns)
        for name in values:
            axis = self._axis_of(name, record)
            if name not in self._axes and record.level != "summary":
                self._untold.add(name)
            elif axis != self._axes.get(name):
                self._run.define_metric(name, step_metric=axis)
            self._axes[name] = axis
        self._run.log(values | columns, commit=False)
        self._row |= values | columns

    def _axis_of(self, name: str, record: Record) -> str:
        if record.level == "step":
            step, stage_step = self._last_steps.get(name, (record.step, record.stage_step))
            self._last_steps[name] = record.step, record.stage_step
            if step == record.step and stage_step < record.stage_step:
                return f"{_STEP}/{_without_wildcards(record.stage)}"
        return self._axes.get(name) or _STEP

    def _tell_axes(self) -> None:
        """Give W&B the axes of the series in the rows that have ended.

        W&B applies the script's `define_metric("val/*")` to a name when its first row ends, and
        only if the name has no definition by then. So ours has to come afterwards. A summary
        cannot wait for that, since it is mostly in the last row.
        """
        for name in self._untold:
            self._run.define_metric(name, step_metric=self._axes[name])
        self._untold.clear()

    def _make_room(self, values: dict[str, float], columns: dict[str, int]) -> None:
        """End the open row only if something in it would be overwritten.

        With more rows than steps, W&B would drop what the script logs with `step=`.
        """
        row_number = self._run.step if self._counts_rows else self._row_number
        moved = any(self._row.get(column, step) != step for column, step in columns.items())
        if row_number == self._row_number:  # Otherwise the script has ended the row.
            if not moved and self._row.keys().isdisjoint(values):
                return
            self._run.log({}, commit=True)
            row_number += 1
        self._row, self._row_number = {}, row_number
        self._tell_axes()


def is_wandb_run(run: object) -> bool:
    # Whoever has a run has imported W&B.
    module = sys.modules.get("wandb.sdk.wandb_run")
    return module is not None and isinstance(run, module.Run)


def counts_rows(run: Any) -> bool:
    """Return whether `run.step` is the number of the open row. In shared mode it is an error."""
    return is_wandb_run(run) and run.settings.mode != "shared"


def _without_wildcards(name: str) -> str:
    """Return `name` in a form that `define_metric` does not take for a pattern."""
    return name.replace("*", "_")
