"""Compares the values that two runs have for one key."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hooklog.runs._chart import Chart, Curve
from hooklog.runs._closeness import Tolerance, compare_leaves, magnitude, measure, show
from hooklog.runs._columns import FLOAT, Column, Columns, Snapshots
from hooklog.runs._difference import Difference
from hooklog.runs._errors import RunError
from hooklog.runs._format import STEPPED, Array
from hooklog.runs._result import Comparison

Compare = Callable[[str, str, Any, Any], bool | None]


class ColumnRows:
    """One run's rows of a column, in the order of their steps."""

    def __init__(self, run: Columns, column: Column, rows: Array) -> None:
        if not (rows["at"][1:] > rows["at"][:-1]).all():
            rows = rows[np.lexsort((rows["order"], rows["at"]))]
        self.at, self.numbers, self._offsets = rows["at"], rows["number"], rows["offset"]
        self.is_float = self._offsets == FLOAT
        self.has_arrays = False
        self._run, self._drawn = run, column.section in STEPPED

    def read(self, index: Any) -> Any:
        """Return one value. What the chart needs is noted now, so that no array is read twice."""
        if self.is_float[index]:
            return self.numbers.item(index)
        value = self._run.leaf(self._offsets.item(index))
        if self._drawn:
            self.numbers[index] = magnitude(value)
            self.has_arrays |= isinstance(value, np.ndarray)
        return value

    def has_numbers(self) -> bool:
        return self._drawn and bool((self.is_float | ~np.isnan(self.numbers)).any())


@dataclass
class ColumnDiff:
    """The comparison of one column."""

    column: Column
    a: ColumnRows
    b: ColumnRows
    tolerance: Tolerance
    compare: Compare | None
    snapshots: Snapshots

    def add_to(self, result: Comparison, chart_points: int) -> None:
        column, a, b = self.column, self.a, self.b
        in_a, in_b = _pair(a.at, b.at)
        differs, sizes = self._compare_pairs(in_a, in_b)
        mismatched = self._mismatch(in_a, in_b, differs, sizes)
        only_in_a, only_in_b = self._unpaired("A", a, in_a), self._unpaired("B", b, in_b)
        result.compared += len(in_a)
        result.matched += [column.key] if len(in_a) and not mismatched else []
        result.mismatched += mismatched
        result.only_in_a += only_in_a
        result.only_in_b += only_in_b
        if a.has_numbers() or b.has_numbers():
            whole = (a.at, a.numbers), (b.at, b.numbers), (a.at[in_a], sizes)
            curves = [Curve.thinned(steps, values, chart_points) for steps, values in whole]
            found = mismatched + only_in_a + only_in_b
            result._charts.append(Chart(column, a.has_arrays or b.has_arrays, found, *curves))

    def _compare_pairs(self, in_a: Array, in_b: Array) -> tuple[Array, Array]:
        """Return whether each pair differs, and by how much. Floats are compared all at once."""
        differs, sizes = measure(self.a.numbers[in_a], self.b.numbers[in_b], self.tolerance)
        floats = self.a.is_float[in_a] & self.b.is_float[in_b]
        for pair in range(len(floats)) if self.compare else np.flatnonzero(~floats):
            x, y = self.a.read(in_a[pair]), self.b.read(in_b[pair])
            if not floats[pair]:
                differs[pair], sizes[pair], _ = compare_leaves(x, y, self.tolerance)
            if (same := self._ask_user(x, y)) is not None:
                differs[pair] = not same
        return differs, sizes

    def _mismatch(self, in_a: Array, in_b: Array, differs: Array, sizes: Array) -> list[Difference]:
        if not (count := int(differs.sum())):
            return []
        first = differs.argmax()
        outcome = compare_leaves(self.a.read(in_a[first]), self.b.read(in_b[first]), self.tolerance)
        detail = outcome.detail or "refused by `compare`"
        size = float(np.fmax.reduce(sizes[differs]))
        if self.column.section == "random" and outcome.differs:
            detail, size = "the states differ (was the generator seeded, and restored?)", math.nan
        if len(differs) > 1:
            most = f", by up to {size:.3g}" if count > 1 and size > 0 else ""
            detail += f"; {count} of {len(differs)} values differ{most}"
        return [self._difference(self.a, in_a[first], count, size, detail)]

    def _unpaired(self, name: str, series: ColumnRows, paired: Array) -> list[Difference]:
        alone = np.ones(len(series.at), bool)
        alone[paired] = False
        for index in np.flatnonzero(alone if self.compare else alone & ~series.is_float):
            value = series.read(index)
            alone[index] = not self._ask_user(*((value, None) if name == "A" else (None, value)))
        if not (count := np.count_nonzero(alone)):
            return []
        first, detail = alone.argmax(), f"only in {name}"
        if self.column.section != "snapshot":
            detail += f": {show(series.read(first))}"
        if count > 1:
            last = f", up to step {series.at[alone][-1]}" if self.column.section in STEPPED else ""
            detail += f"; {count} such values{last}"
        return [self._difference(series, first, int(count), math.nan, detail)]

    def _ask_user(self, a: Any, b: Any) -> bool | None:
        answer = self.compare(self.column.section, self.column.key, a, b) if self.compare else None
        if answer is None or isinstance(answer, bool | np.bool_):
            return answer
        problem = f"`compare` returned {type(answer).__name__} for `{self.column.key}`."
        raise RunError(f"{problem} Return True, False or None.")

    def _difference(
        self, series: ColumnRows, index: Any, count: int, size: float, detail: str
    ) -> Difference:
        rank, section, key = self.column.rank, self.column.section, self.column.key
        at = series.at.item(index)
        step: int | None = at
        label = None
        if section not in (*STEPPED, "summary"):
            step, label = next(iter(self.snapshots.steps[at]), None), self.snapshots.labels[at]
        elif earlier := int(index - np.searchsorted(series.at, at)):
            detail = f"value {earlier + 1} of that step: {detail}"
        known_size = None if math.isnan(size) else size
        return Difference(section, key, step, label, rank, count, known_size, detail)


def _pair(a: Array, b: Array) -> tuple[Array, Array]:
    """Return indices that pair two sorted lists of steps: a step's nth value with the other's."""
    partner = np.arange(len(a))
    if np.array_equal(a, b):
        return partner, partner
    partner += np.searchsorted(b, a) - np.searchsorted(a, a)
    paired = np.flatnonzero(partner < np.searchsorted(b, a, "right"))
    return paired, partner[paired]
