"""Compares two runs, one key at a time.

The rows of a key are paired by their steps. Its unequal pairs give one `Difference`, and so do the
values that only one run has.
"""

import math
import os
from collections.abc import Callable, Iterable
from numbers import Integral
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from hooklog.runs._closeness import Tolerance, compare_leaves, measure, show
from hooklog.runs._errors import RunError
from hooklog.runs._format import LEVELS, STEPPED, Array, key_of
from hooklog.runs._page import Chart, thinned
from hooklog.runs._patterns import ByPattern, by_pattern, find_pattern
from hooklog.runs._reader import FLOAT, Column, Run, Snapshot
from hooklog.runs._result import Comparison, Difference, in_run_order

ATOL = 1e-6
RTOL = 1e-5
Compare = Callable[[str, str, Any, Any], bool | None]
_Index = int | np.intp
_Pair = tuple["_Rows", "_Rows"]

_AT_A_STEP = (*STEPPED, "summary")  # the values of the other sections are in a snapshot
_SETTINGS = ("config", "optimizers", "schedulers")
# The slots in which the optimizers of torch and Keras sum up squares.
_SECOND_MOMENTS = {"exp_avg_sq", "max_exp_avg_sq", "square_avg", "acc_delta", "sum", "variance"}
_SECOND_MOMENTS |= {"row_var", "col_var", "velocity", "velocity_hat", "accumulator", "_r", "_c"}
_SECOND_MOMENTS |= {"accumulated_grad", "accumulated_delta_var"}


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
    A logbook's `time/` keys and its rates are left out, since they depend on the clock.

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
    atols = by_pattern("atol", atol, RunError)
    rtols = by_pattern("rtol", rtol, RunError)
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    for name, given in (("step", step), ("since", since)):
        if not isinstance(given, Integral | None):
            raise RunError(f"{name} must be an integer, got {given!r:.100}.")
    if step is not None and since is not None:
        raise RunError("`step` and `since` cannot be used together. Pass one of them.")

    snapshots: dict[str, Snapshot] = {}
    times = set()
    with SpooledTemporaryFile(2**20) as scratch:
        run_a = Run(Path(a), scratch, snapshots)
        run_b = Run(Path(b), scratch, snapshots)
        result = Comparison(os.fspath(a), os.fspath(b), run_a.load("A") + run_b.load("B"))
        columns = list(run_a.columns | run_b.columns)
        points = max(40, min(600, 200_000 // (len(columns) or 1)))  # so that the page stays small
        chosen_rows = _chooser(run_a, run_b, step, since)
        for column in columns:
            names = column.key, f"{column.section}:{column.key}"
            if find_pattern(ignore, *names) is not None:
                continue
            if column.section in LEVELS and key_of(column.path).startswith("time/"):
                times.add(column.key)
                continue
            # An `atol` that suits a loss would equate lr=1e-5 and lr=5e-5, so settings get none.
            own_atols = atols | {"*": 0} if column.section in _SETTINGS else atols
            tolerance = Tolerance(
                own_atols.get(find_pattern(own_atols, *names) or "*", ATOL),
                rtols.get(find_pattern(rtols, *names) or "*", RTOL),
                column.section == "state" and not _SECOND_MOMENTS.isdisjoint(column.path[-1:]),
            )
            _compare_column(result, chosen_rows(column), tolerance, compare, points)
    result.left_out = sorted(times)
    if result.ok and not result.compared:
        where = "" if step is None else f" at step {step}"
        result.problems.append(f"Nothing was compared: the runs have no value to compare{where}.")
    for differences in (result.mismatched, result.only_in_a, result.only_in_b):
        differences.sort(key=in_run_order)
    return result


class _Rows:
    """One run's rows of a column, in the order of their steps."""

    def __init__(self, run: Run, column: Column, rows: Array) -> None:
        if (rows["at"][1:] <= rows["at"][:-1]).any():
            rows = rows[np.lexsort((rows["order"], rows["at"]))]
        self._run = run
        self.column = column
        self.at = rows["at"]
        self.numbers = rows["number"]  # for a value that is no float, NaN until it is read
        self._offsets = rows["offset"]
        self.is_float = self._offsets == FLOAT
        self.has_arrays = False

    def read(self, index: _Index) -> Any:
        """Return one value. What the chart needs is noted now, so that no array is read twice."""
        if self.is_float[index]:
            return self.numbers.item(index)
        value = self._run.leaf(self._offsets.item(index))
        if isinstance(value, np.ndarray) and self.column.section in STEPPED:
            self.has_arrays = True
            if value.size:  # it is drawn as its root mean square
                flat, wide = value.reshape(-1), np.result_type(value, np.float64)
                squares = np.einsum("i,i", flat, flat.conj(), dtype=wide)
                self.numbers[index] = math.sqrt(abs(squares) / flat.size)
        elif isinstance(value, int) and abs(value) < 2**1023:
            self.numbers[index] = value
        return value

    def difference(self, index: _Index, count: int, size: float | None, detail: str) -> Difference:
        """Return a difference whose first value is that of the row `index`."""
        column = self.column
        step = self.at.item(index)
        label = None
        if column.section not in _AT_A_STEP:
            _, label, steps = self._run.taken[column.rank, step]
            step = steps[0] if steps else None
        elif earlier := int(index - np.searchsorted(self.at, step)):
            detail = f"value {earlier + 1} of that step: {detail}"
        return Difference(column.section, column.key, step, label, column.rank, count, size, detail)


def _chooser(a: Run, b: Run, step: int | None, since: int | None) -> Callable[[Column], _Pair]:
    """Return a function that takes a column out of both runs, and gives the rows asked for."""
    first = next((given for given in (step, since) if given is not None), -math.inf)
    last = math.inf if step is None else step
    # The latest step, up to `last`, at which either run took each snapshot.
    latest = {
        key: max(steps)
        for key, snapshot in (a.taken | b.taken).items()
        if (steps := [at for at in snapshot.steps or (-math.inf,) if at <= last])
    }
    in_any = {key for key in latest if latest[key] >= first}
    # The snapshot that a resumed run starts from counts too, if both have it.
    start = first if since is None else since - 1
    in_both = {key for key in latest if latest[key] >= start}.intersection(a.taken, b.taken)

    def chosen_rows(column: Column) -> _Pair:
        both = [a.pop_rows(column), b.pop_rows(column)]
        if column.section == "summary":  # only the last value counts, at whatever step
            both = [rows[-1:] for rows in both]
            both[0]["at"] = both[1]["at"] = np.concatenate(both)["at"].max()
        if column.section in _AT_A_STEP:
            both = [rows[(rows["at"] >= first) & (rows["at"] <= last)] for rows in both]
        else:  # A snapshot that one run lacks is one difference, not one for each of its values.
            chosen = in_any if column.section == "snapshot" else in_both
            both = [it[[(column.rank, at) in chosen for at in it["at"].tolist()]] for it in both]
        return _Rows(a, column, both[0]), _Rows(b, column, both[1])

    return chosen_rows


def _compare_column(
    result: Comparison, rows: _Pair, tolerance: Tolerance, compare: Compare | None, points: int
) -> None:
    """Add one column's differences to `result`, and its chart, with curves of `points` points."""
    a, b = rows
    column = a.column
    in_a, in_b = _pair(a.at, b.at)
    result.compared += len(in_a)

    # Floats are compared all at once, and other values one by one.
    differs, sizes = measure(a.numbers[in_a], b.numbers[in_b], tolerance)
    floats = a.is_float[in_a] & b.is_float[in_b]
    for pair in np.arange(len(floats)) if compare else np.flatnonzero(~floats):
        x, y = a.read(in_a[pair]), b.read(in_b[pair])
        if not floats[pair]:
            sizes[pair], detail = compare_leaves(x, y, tolerance)
            differs[pair] = bool(detail)
        if (same := _ask(compare, column, x, y)) is not None:
            differs[pair] = not same

    mismatched = []
    if differs.any():
        first = differs.argmax()
        _, detail = compare_leaves(a.read(in_a[first]), b.read(in_b[first]), tolerance)
        mismatched = [_mismatch(a, in_a[first], detail, sizes[differs], len(in_a))]
    elif len(in_a):
        result.matched.append(column.key)
    only_in_a = _unpaired("A", a, in_a, compare)
    only_in_b = _unpaired("B", b, in_b, compare)
    result.mismatched += mismatched
    result.only_in_a += only_in_a
    result.only_in_b += only_in_b

    has_numbers = any((each.is_float | ~np.isnan(each.numbers)).any() for each in rows)
    if column.section in STEPPED and has_numbers:
        curves = thinned(a.at, a.numbers, points), thinned(b.at, b.numbers, points)
        gap = thinned(a.at[in_a], sizes, points)
        about = column.section
        if a.has_arrays or b.has_arrays:
            about += ", root mean square"
        if column.rank:
            about += f", rank {column.rank}"
        differences = mismatched + only_in_a + only_in_b
        result._charts.append(Chart(column.key, about, differences, *curves, gap))


def _pair(a: Array, b: Array) -> tuple[Array, Array]:
    """Return indices that pair two sorted lists of steps: a step's nth value with the other's."""
    partner = np.arange(len(a))
    if np.array_equal(a, b):
        return partner, partner
    partner += np.searchsorted(b, a) - np.searchsorted(a, a)
    paired = np.flatnonzero(partner < np.searchsorted(b, a, "right"))
    return paired, partner[paired]


def _mismatch(a: _Rows, first: _Index, detail: str, sizes: Array, pairs: int) -> Difference:
    """Return one difference for the unequal pairs, whose distances are `sizes`."""
    count = len(sizes)
    size = float(np.fmax.reduce(sizes))
    if not detail:
        detail = "refused by `compare`"
    elif a.column.section == "random":
        detail = "the states differ (was the generator seeded, and restored?)"
        size = math.nan
    if pairs > 1:
        detail += f"; {count} of {pairs} values differ"
    if count > 1 and size > 0:
        detail += f", by up to {size:.3g}"
    return a.difference(first, count, None if math.isnan(size) else size, detail)


def _unpaired(name: str, rows: _Rows, paired: Array, compare: Compare | None) -> list[Difference]:
    """Return one difference for the values that only the run `name` has, if there are any."""
    alone = np.ones(len(rows.at), bool)
    alone[paired] = False
    for index in np.flatnonzero(alone if compare else alone & ~rows.is_float):
        value = rows.read(index)
        x, y = (value, None) if name == "A" else (None, value)
        alone[index] = not _ask(compare, rows.column, x, y)
    if not (count := int(alone.sum())):
        return []
    first = alone.argmax()
    detail = f"only in {name}"
    if rows.column.section != "snapshot":
        detail += f": {show(rows.read(first))}"
    if count > 1:
        detail += f"; {count} such values"
        if rows.column.section in STEPPED:
            detail += f", up to step {rows.at[alone][-1]}"
    return [rows.difference(first, count, None, detail)]


def _ask(compare: Compare | None, column: Column, a: Any, b: Any) -> bool | None:
    """Return what the user's `compare` says of two values, or None if it leaves them to us."""
    answer = compare(column.section, column.key, a, b) if compare else None
    if answer is None or isinstance(answer, bool | np.bool_):
        return answer
    problem = f"`compare` returned {type(answer).__name__} for `{column.key}`."
    raise RunError(f"{problem} Return True, False or None.")
