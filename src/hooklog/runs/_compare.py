"""Compares two runs, one key at a time."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from numbers import Integral
from tempfile import gettempdir
from typing import Any, NamedTuple

import numpy as np

from hooklog.runs._chart import Chart, Curve
from hooklog.runs._closeness import (
    ATOL,
    RTOL,
    Tolerance,
    ToleranceOption,
    Tolerances,
    compare_leaves,
    find_pattern,
    magnitude,
    measure,
    show,
)
from hooklog.runs._columns import FLOAT, Column, Columns, Snapshots
from hooklog.runs._difference import Difference
from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import SNAPSHOT_SECTIONS, STEPPED
from hooklog.runs._reader import RunReader
from hooklog.runs._result import Comparison, in_run_order
from hooklog.runs._values import Array

Compare = Callable[[str, str, Any, Any], bool | None]


def compare_runs(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    atol: ToleranceOption = ATOL,
    rtol: ToleranceOption = RTOL,
    step: int | None = None,
    compare: Compare | None = None,
    since: int | None = None,
    ignore: Iterable[str] = (),
) -> Comparison:
    """Compare two recorded runs, and find the first step and key at which they differ.

    Floats are equal if |a - b| <= atol + rtol * max(|a|, |b|). All else must be the same.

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
    tolerances, span = Tolerances(atol, rtol), _span(step, since)
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    snapshots = Snapshots()
    with (
        closing(Columns(RunReader(a), snapshots)) as run_a,
        closing(Columns(RunReader(b), snapshots)) as run_b,
    ):
        result = Comparison(os.fspath(a), os.fspath(b), _load(run_a, "A") + _load(run_b, "B"))
        columns = dict.fromkeys(run_a.keys() + run_b.keys())
        comparer = _ColumnComparer(run_a, run_b, snapshots, span, compare, result, len(columns))
        for column in columns:
            key = column.key
            if find_pattern(ignore, key, f"{column.section}:{key}") is None:
                comparer.add(column, tolerances.of(column.section, key))
    if result.ok and not result.compared:
        where = "" if step is None else f" at step {step}"
        result.problems.append(f"Nothing was compared: the runs have no value to compare{where}.")
    for differences in (result.mismatched, result.only_in_a, result.only_in_b):
        differences.sort(key=in_run_order)
    return result


def _load(run: Columns, name: str) -> list[str]:
    """Read a run, and return the reasons why it cannot pass."""
    try:
        run.load()
    except OSError as error:
        problem = f"scratch files cannot be written ({reason(error)}). Set TMPDIR to another disk."
        raise RunError(problem, gettempdir()) from error
    problems = [f"{name} is unfinished: {why}." for why in run.reader.problems]
    return problems if run.keys() else [*problems, f"{name} is empty: it holds no value."]


def _span(step: int | None, since: int | None) -> tuple[float, float] | None:
    """The first and last step to compare, or None for all."""
    for name, given in (("step", step), ("since", since)):
        if given is not None and not isinstance(given, Integral):
            raise RunError(f"{name} must be an integer, got {given!r:.100}.")
    if step is not None and since is not None:
        raise RunError("`step` and `since` cannot be used together. Pass one of them.")
    if step is not None:
        return step, step
    return None if since is None else (since, math.inf)


class _Side(NamedTuple):
    """One run's part of a column. `paired` indexes the rows that the other run has too."""

    name: str
    rows: Array
    paired: Array
    value: Callable[[Any], Any]

    def has_numbers(self) -> bool:
        return bool(((self.rows["offset"] == FLOAT) | ~np.isnan(self.rows["value"])).any())


class _ColumnComparer:
    """Adds each column's outcome to the result."""

    def __init__(
        self,
        run_a: Columns,
        run_b: Columns,
        snapshots: Snapshots,
        span: tuple[float, float] | None,
        compare: Compare | None,
        result: Comparison,
        columns: int,
    ) -> None:
        self.runs, self.snapshots, self.span = (run_a, run_b), snapshots, span
        self.compare, self.result = compare, result
        self.points = Curve.points_for(columns)
        first, last = span or (0, 0)

        def taken_after(low: float) -> Array:
            found = [not span or any(low <= s <= last for s in steps) for steps in snapshots.steps]
            return np.array(found, bool)

        self.in_span = taken_after(first)
        # With `since`, the snapshot that a resumed run starts from counts too, if both have it.
        wanted = taken_after(first - 1) if last == math.inf else self.in_span
        # A snapshot that one run lacks is one difference, and not one for each of its values.
        self.in_both = {rank: np.zeros_like(self.in_span) for rank, _ in run_a.taken | run_b.taken}
        for rank, number in run_a.taken & run_b.taken:
            self.in_both[rank][number] = wanted[number]

    def add(self, column: Column, tolerance: Tolerance) -> None:
        rows_a, rows_b = self._rows(column)
        in_a, in_b = _pair(rows_a["at"], rows_b["at"])
        a = _Side("A", rows_a, in_a, self.runs[0].values(rows_a))
        b = _Side("B", rows_b, in_b, self.runs[1].values(rows_b))
        differs, sizes = self._compare_pairs(column, a, b, tolerance)
        mismatched = self._mismatch(column, a, b, tolerance, differs, sizes)
        only_in_a, only_in_b = self._unpaired(column, a), self._unpaired(column, b)

        result = self.result
        result.compared += len(in_a)
        result.matched += [column.key] if len(in_a) and not mismatched else []
        result.mismatched += mismatched
        result.only_in_a += only_in_a
        result.only_in_b += only_in_b
        if column.section in STEPPED and (a.has_numbers() or b.has_numbers()):
            curves = [(side.rows["at"], side.rows["value"]) for side in (a, b)]
            curves.append((rows_a["at"][in_a], sizes))
            thinned = [Curve.thinned(steps, values, self.points) for steps, values in curves]
            arrays = any(len(side.rows) and np.ndim(side.value(0)) for side in (a, b))
            found = mismatched + only_in_a + only_in_b
            chart = Chart(column.rank, column.section, column.key, arrays, found, *thinned)
            result._charts.append(chart)

    def _compare_pairs(
        self, column: Column, a: _Side, b: _Side, tolerance: Tolerance
    ) -> tuple[Array, Array]:
        """Whether each pair differs, and by how much. Floats are compared all at once."""
        differs, sizes = measure(a.rows["value"][a.paired], b.rows["value"][b.paired], tolerance)
        other = (a.rows["offset"][a.paired] != FLOAT) | (b.rows["offset"][b.paired] != FLOAT)
        key, drawn = column.key, column.section in STEPPED
        for pair in range(len(other)) if self.compare else np.flatnonzero(other):
            x, y = a.value(a.paired[pair]), b.value(b.paired[pair])
            if other[pair]:
                differs[pair], sizes[pair], _ = compare_leaves(x, y, tolerance)
                if drawn:
                    a.rows["value"][a.paired[pair]] = magnitude(x)
                    b.rows["value"][b.paired[pair]] = magnitude(y)
            if (same := self._ask_user(column.section, key, x, y)) is not None:
                differs[pair] = not same
        return differs, sizes

    def _mismatch(
        self, column: Column, a: _Side, b: _Side, tolerance: Tolerance, differs: Array, sizes: Array
    ) -> list[Difference]:
        if not (count := int(differs.sum())):
            return []
        first = differs.argmax()
        outcome = compare_leaves(a.value(a.paired[first]), b.value(b.paired[first]), tolerance)
        detail = outcome.detail or "refused by `compare`"
        size = float(np.fmax.reduce(sizes[differs]))
        if column.section == "random" and outcome.differs:
            detail, size = "another random state (is it seeded, and restored?)", math.nan
        if len(differs) > 1:
            most = f", by up to {size:.3g}" if count > 1 and size > 0 else ""
            detail += f"; {count} of {len(differs)} values differ{most}"
        return [self._difference(column, a.rows["at"], a.paired[first], count, size, detail)]

    def _unpaired(self, column: Column, side: _Side) -> list[Difference]:
        rows, key = side.rows, column.key
        if len(side.paired) == len(rows):
            return []
        alone = np.ones(len(rows), bool)
        alone[side.paired] = False
        for index in np.flatnonzero(alone if self.compare else alone & (rows["offset"] != FLOAT)):
            value = side.value(index)
            rows["value"][index] = magnitude(value)
            pair = (value, None) if side.name == "A" else (None, value)
            alone[index] = not self._ask_user(column.section, key, *pair)
        if not (count := int(alone.sum())):
            return []
        first = alone.argmax()
        detail = f"only in {side.name}"
        if column.section != "snapshot":
            detail += f": {show(side.value(first))}"
        if count > 1:
            last = f", up to step {rows['at'][alone][-1]}" if column.section in STEPPED else ""
            detail += f"; {count} such values{last}"
        return [self._difference(column, rows["at"], first, count, math.nan, detail)]

    def _rows(self, column: Column) -> list[Array]:
        """The rows of both runs that are to be compared, in the order of their steps."""
        both = [run.pop_rows(column) for run in self.runs]
        if column.section == "summary":  # only the last value counts, at whatever step
            both = [rows[-1:] for rows in both]
            both[0]["at"] = both[1]["at"] = np.concatenate(both)["at"].max()
        for side, rows in enumerate(both):
            if column.section in SNAPSHOT_SECTIONS:
                rows = rows[self.in_both[column.rank][rows["at"]]]
            elif column.section == "snapshot":
                rows = rows[self.in_span[rows["at"]]]
            elif self.span:
                rows = rows[(rows["at"] >= self.span[0]) & (rows["at"] <= self.span[1])]
            if not (rows["at"][1:] > rows["at"][:-1]).all():
                rows = rows[np.lexsort((rows["order"], rows["at"]))]
            both[side] = rows
        return both

    def _ask_user(self, section: str, key: str, a: Any, b: Any) -> bool | None:
        answer = self.compare(section, key, a, b) if self.compare else None
        if answer is None or isinstance(answer, bool | np.bool_):
            return answer
        problem = f"`compare` returned {type(answer).__name__} for `{key}`."
        raise RunError(f"{problem} Return True, False or None.")

    def _difference(
        self, column: Column, ats: Array, index: Any, count: int, size: float, detail: str
    ) -> Difference:
        at = int(ats[index])
        step: int | None = at
        label = None
        if column.section not in (*STEPPED, "summary"):
            step, label = next(iter(self.snapshots.steps[at]), None), self.snapshots.labels[at]
        elif earlier := int(index - np.searchsorted(ats, at)):
            detail = f"value {earlier + 1} of that step: {detail}"
        known_size = None if math.isnan(size) else size
        return Difference(
            column.section, column.key, step, label, column.rank, count, known_size, detail
        )


def _pair(a: Array, b: Array) -> tuple[Array, Array]:
    """Indices that pair two sorted lists of steps: the nth value of a step with the other's nth."""
    partner = np.arange(len(a)) - np.searchsorted(a, a) + np.searchsorted(b, a)
    paired = np.flatnonzero(partner < np.searchsorted(b, a, "right"))
    return paired, partner[paired]
