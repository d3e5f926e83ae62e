"""Weights & Biases.

A run is a list of rows. W&B drops a row whose `step=` is below its own count of rows, and keeps one
value of a key in each. So the sink passes no `step=`, and gives the step as a column.
"""

import sys
import weakref
from fnmatch import fnmatchcase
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
        _rows_of(run)  # which begins to watch the script's definitions

    def __call__(self, record: Record) -> None:
        """Log the values of `record`. An error of W&B passes through."""
        _rows_of(self._run).add(record)


class _Rows:
    """Fills the rows of one run, and tells W&B the axis of each series."""

    def __init__(self, run: Any) -> None:
        self._run = weakref.proxy(run)
        self._counts_rows = counts_rows(run)
        self._users_patterns = _watch_definitions(run)
        self._names = SeriesNames(reserved=_RESERVED, clean=_without_wildcards)
        self._defined_columns: set[str] = set()
        self._axes: dict[str, str] = {}  # by series
        self._new_series: set[str] = set()  # in the open row; W&B has yet to be told their axes
        self._last_records: dict[str, Record] = {}  # of each step series
        self._row: dict[str, float] = {}
        self._row_number = 0

    def add(self, record: Record) -> None:
        values = self._names.of(record)
        stage_axis = f"{_STEP}/{_without_wildcards(record.stage)}"
        columns = {_STEP: record.step}
        if record.level == "step":
            columns[stage_axis] = record.stage_step
        for column in columns.keys() - self._defined_columns:
            self._run.define_metric(column, hidden=True)
            self._defined_columns.add(column)
        self._make_room(values, columns)
        for name in values:
            if name not in self._axes:
                self._axes[name] = _STEP
                # W&B applies the script's `define_metric("val/*")` when a series' first row ends,
                # and only to a name with no definition. So ours waits until then. A summary
                # cannot wait, since it is mostly in the last row.
                if record.level == "summary":
                    self._define_axis(name)
                else:
                    self._new_series.add(name)
            if record.level == "step" and self._axes[name] == _STEP:
                last = self._last_records.get(name, record)
                self._last_records[name] = record
                if last.step == record.step and last.stage_step < record.stage_step:
                    self._axes[name] = stage_axis
                    self._define_axis(name)
        self._run.log(values | columns, commit=False)
        self._row |= values | columns

    def _define_axis(self, name: str) -> None:
        patterns = self._users_patterns
        if name not in patterns and not any(fnmatchcase(name, pattern) for pattern in patterns):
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
        self._row = {}
        self._row_number = row_number
        while self._new_series:
            self._define_axis(self._new_series.pop())


def _rows_of(run: Any) -> _Rows:
    if run not in _ROWS:
        _ROWS[run] = _Rows(run)
    return _ROWS[run]


def _watch_definitions(run: Any) -> set[str]:
    """Return a set that gains each name or pattern to which the script gives an axis from now on.

    W&B has no way to ask for definitions, but each one passes through a private method of the run.
    On a W&B without that method the set stays empty, and all series get the sink's axes.
    """
    patterns: set[str] = set()
    send: Any = getattr(run, "_metric_callback", None)

    def note_and_send(definition: Any) -> None:
        if definition.step_metric and not definition.step_metric.startswith(_STEP):
            patterns.add(definition.name or definition.glob_name)
        send(definition)

    if send is not None:
        run._metric_callback = note_and_send
    return patterns


def _is_run(run: object) -> bool:
    # Whoever has a run has imported W&B.
    return isinstance(run, getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", ()))


def counts_rows(run: Any) -> bool:
    """Return whether `run.step` is the number of the open row. In shared mode it is an error."""
    return _is_run(run) and run.settings.mode != "shared"


def _without_wildcards(name: str) -> str:
    """Return `name` in a form that `define_metric` does not take for a pattern."""
    return name.replace("*", "_")
