"""Weights & Biases.

A run is a list of rows. W&B drops a row whose `step=` is below its own count of rows, and keeps one
value of a key in each. So the sink passes no `step=`, and gives the step as a column.
"""

import sys
from fnmatch import fnmatchcase
from typing import Any

from hooklog import Record
from hooklog.integration import SeriesNames
from hooklog.sinks._arguments import bad_argument

_STEP = "hooklog/step"
_RESERVED = (_STEP, "_step", "_runtime", "_timestamp", "_wandb")


class WandbSink:
    """Logs to a W&B run and keeps every value, also when others log to the same run.

    A series is plotted over the column `hooklog/step`. If its step values do not move on that
    axis, as in a validation, it is plotted over its stage's own count, `hooklog/step/STAGE`.
    For another axis, call `run.define_metric(..., step_metric=...)` after making the sink.

    Args:
        run: What `wandb.init()` returned.

    Raises:
        InvalidLogError: `run` is not a W&B run.
    """

    def __init__(self, run: Any) -> None:
        if not _is_run(run):
            fix = 'Pass what wandb.init() returns; on other ranks, wandb.init(mode="disabled").'
            raise bad_argument("run", "a W&B run", run, fix)
        self._run = run
        _rows_of(run)

    def __call__(self, record: Record) -> None:
        """Log the values of `record`. An error of W&B passes through."""
        _rows_of(self._run).add(record)


class _Rows:
    """Fills the rows of one run, and tells W&B the axis of each series.

    W&B has no way to ask for definitions. So this stands in for the run's private
    `_metric_callback`, through which each one passes. All sinks of the run find it there.
    """

    def __init__(self, run: Any) -> None:
        self._run = run
        self._counts_rows = counts_rows(run)
        self._send_definition = run._metric_callback
        self._names = SeriesNames(reserved=_RESERVED, clean=_without_wildcards)
        self._with_own_axis: set[str] = set()  # the names and patterns that the script gave one
        self._columns: set[str] = set()
        self._axes: dict[str, str] = {}
        self._untold: set[str] = set()  # the series that are new in the open row
        self._last_records: dict[str, Record] = {}  # of each step series
        self._row: dict[str, float] = {}
        self._row_number = 0

    def __call__(self, definition: Any) -> None:
        if definition.step_metric and definition.step_metric not in self._columns:
            self._with_own_axis.add(definition.name or definition.glob_name)
        self._send_definition(definition)

    def add(self, record: Record) -> None:
        values = self._names.of(record)
        stage_axis = f"{_STEP}/{_without_wildcards(record.stage)}"
        columns = {_STEP: record.step}
        if record.level == "step":
            columns[stage_axis] = record.stage_step
        for column in columns.keys() - self._columns:
            self._run.define_metric(column, hidden=True)
            self._columns.add(column)
        self._make_room(values, columns)
        for name in values:
            if name not in self._axes:
                self._add_series(name, record)
            if record.level == "step" and self._axes[name] == _STEP:
                last = self._last_records.get(name, record)
                self._last_records[name] = record
                if last.step == record.step and last.stage_step < record.stage_step:
                    self._axes[name] = stage_axis
                    self._tell_axis(name)
        self._run.log(values | columns, commit=False)
        self._row |= values | columns

    def _add_series(self, name: str, record: Record) -> None:
        """Give a new series its axis, as a rule once its first row has ended.

        W&B applies the script's `define_metric("val/*")` at that moment, and only to a name that
        has no definition yet. A summary cannot wait, since it is mostly in the last row.
        """
        self._axes[name] = _STEP
        if record.level == "summary":
            self._tell_axis(name)
        else:
            self._untold.add(name)

    def _tell_axis(self, name: str) -> None:
        if not any(name == it or fnmatchcase(name, it) for it in self._with_own_axis):
            self._run.define_metric(name, step_metric=self._axes[name])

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
        while self._untold:
            self._tell_axis(self._untold.pop())


def _rows_of(run: Any) -> _Rows:
    """A run has one open row, so all its sinks write through one object."""
    if not isinstance(run._metric_callback, _Rows):
        run._metric_callback = _Rows(run)
    rows: _Rows = run._metric_callback
    return rows


def _is_run(run: object) -> bool:
    # Whoever has a run has imported W&B.
    module = sys.modules.get("wandb.sdk.wandb_run")
    return module is not None and isinstance(run, module.Run)


def counts_rows(run: Any) -> bool:
    """Return whether `run.step` is the number of the open row. In shared mode it is an error."""
    return _is_run(run) and run.settings.mode != "shared"


def _without_wildcards(name: str) -> str:
    """Return `name` in a form that `define_metric` does not take for a pattern."""
    return name.replace("*", "_")
