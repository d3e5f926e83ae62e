"""Whether two values are the same, and how far apart they are if not."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hooklog.runs._errors import RunError
from hooklog.runs._values import Array

ATOL, RTOL = 1e-6, 1e-5
ToleranceOption = float | Mapping[str, float]

# An `atol` that suits a loss would equate lr=1e-5 and lr=5e-5, so the general one skips these.
_SETTINGS = ("config", "optimizers", "schedulers")
_BLOCK = 2**18


def find_pattern(patterns: Iterable[str], *names: str) -> str | None:
    """The first pattern that is one of the names, or matches one as a shell would."""
    for pattern in patterns:
        if any(name == pattern or fnmatchcase(name, pattern) for name in names):
            return pattern
    return None


class Tolerance(NamedTuple):
    atol: float
    rtol: float


class Tolerances:
    """`atol` and `rtol`, each one number or numbers by key pattern."""

    def __init__(self, atol: ToleranceOption, rtol: ToleranceOption) -> None:
        self._atol = _by_pattern("atol", atol)
        self._rtol = _by_pattern("rtol", rtol)

    def of(self, section: str, key: str) -> Tolerance:
        def pick(table: dict[str, float], default: float) -> float:
            pattern = find_pattern(table, key, f"{section}:{key}")
            return default if pattern is None else table[pattern]

        atol = self._atol | {"*": 0} if section in _SETTINGS else self._atol
        return Tolerance(pick(atol, ATOL), pick(self._rtol, RTOL))


def _by_pattern(name: str, given: Any) -> dict[str, float]:
    table = given if isinstance(given, Mapping) else {"*": given}
    for pattern, value in table.items():
        if not (isinstance(pattern, str) and isinstance(value, Real) and float(value) >= 0):
            wanted = "a number that is 0 or more, or a dict of them by key pattern"
            raise RunError(f"{name} must be {wanted}, got {given!r:.100}.")
    return {pattern: float(value) for pattern, value in table.items()}


def measure(a: Array, b: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Which elements differ, and the distance of each pair: infinite from NaN to a number."""
    if a.dtype.kind in "biu" and b.dtype.kind in "biu":
        differs = a != b
        distance = np.zeros(a.shape)
        # As Python integers: float64 would round the distance of large neighbours to nothing.
        distance[differs] = abs(a[differs].astype(object) - b[differs].astype(object))
        return differs, distance
    wide = np.result_type(a, b, np.float64)
    with np.errstate(all="ignore"):
        a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        finite = np.isfinite(a) & np.isfinite(b)
        distance = np.where(same, 0.0, np.where(finite, abs(a - b), np.inf))
        close = distance <= tolerance.atol + tolerance.rtol * np.maximum(abs(a), abs(b))
    return ~(same | (finite & close)), distance


class Outcome(NamedTuple):
    """`size` is the largest distance, NaN where there is none. `detail` words the difference."""

    differs: bool
    size: float = math.nan
    detail: str = ""


def compare_leaves(a: Any, b: Any, tolerance: Tolerance) -> Outcome:
    """Compare two leaves. The width of a type is no difference: float32 may equal float64."""
    if _identical(a, b):
        return Outcome(False, 0.0)
    sides = _sides(a, b)
    if type(a) is type(b) is int:
        return Outcome(True, _float(abs(a - b)), f"{sides}, off by {_float(abs(a - b)):.3g}")
    x, y = _numbers(a), _numbers(b)
    if x is None or y is None or (x.dtype == bool) != (y.dtype == bool):
        return Outcome(True, detail=sides)
    if x.shape != y.shape:
        return Outcome(True, detail=f"shape {x.shape} in A, {y.shape} in B")
    if {np.asarray(a).dtype.kind, np.asarray(b).dtype.kind} & set("iuO"):
        tolerance = Tolerance(0, 0)  # an integer is exact beside a float too
    return _compare_elements(x, y, tolerance, sides)


def _compare_elements(x: Array, y: Array, tolerance: Tolerance, sides: str) -> Outcome:
    count, size, worst, worst_size = 0, 0.0, 0, -1.0
    flat_x, flat_y = x.reshape(-1), y.reshape(-1)
    for start in range(0, x.size, _BLOCK):  # in blocks, since each step makes a float64 copy
        block = slice(start, start + _BLOCK)
        differs, distance = measure(flat_x[block], flat_y[block], tolerance)
        count += int(differs.sum())
        size = max(size, float(distance.max()))
        index = int(np.where(differs, distance, -1).argmax())
        if differs[index] and distance[index] > worst_size:
            worst, worst_size = start + index, float(distance[index])
    if not count:
        return Outcome(False, size)
    if not x.ndim:
        return Outcome(True, size, sides if x.dtype == bool else f"{sides}, off by {size:.3g}")
    where = list(map(int, np.unravel_index(worst, x.shape)))
    sides = _sides(flat_x[worst].item(), flat_y[worst].item())
    detail = f"{count} of {x.size} elements, most by {worst_size:.3g} at {where}: {sides}"
    return Outcome(True, worst_size, detail)


def _identical(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    return bool(a.dtype == b.dtype and np.array_equal(a, b) if type(a) is np.ndarray else a == b)


def _sides(a: Any, b: Any) -> str:
    """Both values, with all their digits if it takes them to tell the two apart."""
    x, y = show(a), show(b)
    if x == y and isinstance(a, float):
        x, y = repr(a), repr(b)
    return f"A {x}, B {y}"


def show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array of shape {value.shape}" if value.ndim else str(value)
    text = repr(float(f"{value:.7g}") if isinstance(value, float) else value)
    return text if len(text) <= 120 else f"{text[:80]}...{text[-37:]}"


def magnitude(value: Any) -> float:
    """One number to draw for a value: itself, or an array's root mean square."""
    if not isinstance(value, np.ndarray):
        return _float(value) if isinstance(value, int | float) else math.nan
    flat = value.reshape(-1)
    with np.errstate(all="ignore"):
        blocks = (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))
        total = sum(
            float(np.square(abs(block * np.float64(1)), dtype=float).sum()) for block in blocks
        )
    return math.sqrt(total / flat.size) if flat.size else math.nan


def _numbers(value: Any) -> Array | None:
    if type(value) is int:
        return None if math.isnan(_float(value)) else np.asarray(float(value))
    return np.asarray(value) if isinstance(value, np.ndarray | bool | float) else None


def _float(number: float) -> float:
    return float(number) if abs(number) < 2**1023 or isinstance(number, float) else math.nan
