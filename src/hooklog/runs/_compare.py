"""Compares two runs, one key at a time."""

import math
import os
from collections.abc import Iterable
from contextlib import closing
from numbers import Integral

import numpy as np

from hooklog.runs._chart import points_for
from hooklog.runs._closeness import Tolerance
from hooklog.runs._column_diff import ColumnDiff, ColumnRows, Compare
from hooklog.runs._columns import Column, Columns, Snapshots
from hooklog.runs._errors import RunError
from hooklog.runs._format import SNAPSHOT_SECTIONS, Array
from hooklog.runs._patterns import ByPattern, by_pattern, find_pattern
from hooklog.runs._result import Comparison, in_run_order

ATOL = 1e-6
RTOL = 1e-5


def compare_runs(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    atol: ByPattern = ATOL,
    rtol: ByPattern = RTOL,
    step: int | None = None,
    compare: Compare | None = None,
    since: int | None = None,
    ignore: Iterable[str] = (),
) -> Comparison:
    """Compare two recorded runs, and find the first step and key at which they differ.

    Floats are equal if |a - b| <= atol + rtol * max(|a|, |b|). All else must be the same.
    A logbook's keys that start with `time/` are left out.

    Args:
        a: The folder of one run.
        b: The folder of the other.
        atol: The absolute tolerance: a number, or a dict of them by key pattern.
        rtol: The relative tolerance, likewise.
        step: Compare only this step.
        compare: Called as `compare(section, key, a, b)` for each pair of values, with None for
            one that a run lacks. It returns True, False, or None for the usual comparison.
        since: Compare only this step and the later ones.
        ignore: Patterns of keys to leave out.

    Returns:
        The result, which prints as a report. Its `ok` says whether the runs match.

    Raises:
        RunError: If an argument is wrong, or a run is missing or damaged.
    """
    atols, rtols = by_pattern("atol", atol, RunError), by_pattern("rtol", rtol, RunError)
    span, snapshots = _span(step, since), Snapshots()
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    with closing(Columns(a, snapshots)) as run_a, closing(Columns(b, snapshots)) as run_b:
        result = Comparison(os.fspath(a), os.fspath(b), run_a.load("A") + run_b.load("B"))
        selection = _Selection(run_a, run_b, snapshots, *span)
        result._lacks_attributes = bool(selection.not_recorded)
        for column in selection.columns:
            names = column.key, f"{column.section}:{column.key}"
            if find_pattern(ignore, *names) is not None:
                continue
            if column.is_time:
                result.left_out = sorted({*result.left_out, column.key})
            else:
                tolerance = _tolerance(atols, rtols, column.section, names)
                diff = ColumnDiff(column, *selection.series(column), tolerance, compare, snapshots)
                diff.add_to(result, points_for(len(selection.columns)))
                del diff  # frees its rows before the next column is read
    if result.ok and not result.compared:
        where = "" if step is None else f" at step {step}"
        result.problems.append(f"Nothing was compared: the runs have no value to compare{where}.")
    for differences in (result.mismatched, result.only_in_a, result.only_in_b):
        differences.sort(key=in_run_order)
    return result


def _span(step: int | None, since: int | None) -> tuple[float, float]:
    """Return the first and the last step to compare."""
    for name, given in (("step", step), ("since", since)):
        if given is not None and not isinstance(given, Integral):
            raise RunError(f"{name} must be an integer, got {given!r:.100}.")
    if step is None:
        return -math.inf if since is None else since, math.inf
    if since is not None:
        raise RunError("`step` and `since` cannot be used together. Pass one of them.")
    return step, step


def _tolerance(
    atols: dict[str, float], rtols: dict[str, float], section: str, names: tuple[str, str]
) -> Tolerance:
    # An `atol` that suits a loss would equate lr=1e-5 and lr=5e-5, so settings do not get it.
    if section in ("config", "optimizers", "schedulers"):
        atols = atols | {"*": 0}
    atol, rtol = find_pattern(atols, *names), find_pattern(rtols, *names)
    return Tolerance(atols[atol] if atol else ATOL, rtols[rtol] if rtol else RTOL)


class _Selection:
    """Picks the columns and rows of two runs that are to be compared."""

    def __init__(self, a: Columns, b: Columns, snapshots: Snapshots, first: float, last: float):
        self._runs, self._snapshots, self._first, self._last = (a, b), snapshots, first, last
        # A baseline from before attributes were stored must not fail for lacking them.
        self.not_recorded: set[Column] = set()
        for run, other in ((a, b), (b, a)):
            if not other.has_attributes:
                self.not_recorded |= run.attributes.difference(other.buffers)
        self.columns = [each for each in a.buffers | b.buffers if each not in self.not_recorded]
        # A snapshot that one run lacks is one difference, and not one for each of its values.
        # With `since`, the snapshot that a resumed run starts from counts too, if both have it.
        start = first - 1 if last == math.inf else first
        self._in_both = {taken for taken in a.taken & b.taken if self._taken_since(start, taken[1])}

    def series(self, column: Column) -> tuple[ColumnRows, ColumnRows]:
        """Remove a column from both runs, and return its rows in each."""
        run_a, run_b = self._runs
        a, b = run_a.pop_rows(column), run_b.pop_rows(column)
        if column.section == "summary":  # only the last value counts, at whatever step
            a, b = a[-1:], b[-1:]
            a["at"] = b["at"] = np.concatenate([a, b])["at"].max()
        a, b = self._wanted(column, a), self._wanted(column, b)
        return ColumnRows(run_a, column, a), ColumnRows(run_b, column, b)

    def _wanted(self, column: Column, rows: Array) -> Array:
        at = rows["at"]
        if column.section in SNAPSHOT_SECTIONS:
            return rows[[(column.rank, number) in self._in_both for number in at.tolist()]]
        if column.section == "snapshot":
            return rows[[self._taken_since(self._first, number) for number in at.tolist()]]
        return rows if self._first == -math.inf else rows[(at >= self._first) & (at <= self._last)]

    def _taken_since(self, start: float, snapshot: int) -> bool:
        steps: Iterable[float] = self._snapshots.steps[snapshot] or [-math.inf]
        return any(start <= step <= self._last for step in steps)
