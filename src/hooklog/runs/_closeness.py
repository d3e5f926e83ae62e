"""Whether two values are the same, and how far apart they are if not."""

import math
from typing import Any, NamedTuple

import numpy as np

from hooklog.runs._format import Array

_BLOCK = 2**18


class Tolerance(NamedTuple):
    atol: float
    rtol: float


class LeafDiff(NamedTuple):
    """`size` is the largest distance, or NaN if there is none. `detail` shows both values."""

    differs: bool
    size: float = math.nan
    detail: str = ""


def measure(a: Array, b: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Return which elements differ, and each pair's distance: infinite from NaN to a number."""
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


def compare_leaves(a: Any, b: Any, tolerance: Tolerance) -> LeafDiff:
    """Compare two leaves. The width of a type is no difference: float32 may equal float64."""
    if _identical(a, b):
        return LeafDiff(False, 0.0)
    x, y = np.asarray(a), np.asarray(b)
    kinds = {x.dtype.kind, y.dtype.kind}
    if not (kinds <= set("iufc") or kinds == {"b"}):
        return LeafDiff(True, detail=_both(a, b))
    if x.shape != y.shape:
        return LeafDiff(True, detail=f"shape {x.shape} in A, {y.shape} in B")
    if kinds & set("iu"):
        tolerance = Tolerance(0, 0)  # an integer is exact beside a float too
    count, size, index = _worst_element(x.reshape(-1), y.reshape(-1), tolerance)
    if not count:
        return LeafDiff(False, size)
    both = _both(x.item(index), y.item(index))
    if not x.ndim:
        return LeafDiff(True, size, both if kinds == {"b"} else f"{both}, off by {size:.3g}")
    where = list(map(int, np.unravel_index(index, x.shape)))
    detail = f"{count} of {x.size} elements, most by {size:.3g} at {where}: {both}"
    return LeafDiff(True, size, detail)


def _worst_element(x: Array, y: Array, tolerance: Tolerance) -> tuple[int, float, int]:
    """Return how many elements differ, and the distance and index of the farthest of them."""
    count, worst, index = 0, (False, 0.0), 0
    for start in range(0, x.size, _BLOCK):  # in blocks, since each step makes a float64 copy
        differs, distance = measure(x[start : start + _BLOCK], y[start : start + _BLOCK], tolerance)
        count += int(differs.sum())
        at = int((np.where(differs, distance, -1) if differs.any() else distance).argmax())
        if (found := (bool(differs[at]), float(distance[at]))) > worst:
            worst, index = found, start + at
    return count, worst[1], index


def _identical(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    return bool(a.dtype == b.dtype and np.array_equal(a, b) if type(a) is np.ndarray else a == b)


def _both(a: Any, b: Any) -> str:
    """Show both values, with all their digits if it takes them to tell the two apart."""
    x, y = show(a), show(b)
    return f"A {a!r}, B {b!r}" if x == y and isinstance(a, float) else f"A {x}, B {y}"


def show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array of shape {value.shape}" if value.ndim else str(value)
    text = repr(float(f"{value:.7g}") if isinstance(value, float) else value)
    return text if len(text) <= 120 else f"{text[:80]}...{text[-37:]}"


def magnitude(value: Any) -> float:
    """Return one number to draw for a value: itself, an array's root mean square, or NaN."""
    if isinstance(value, np.ndarray) and value.size:
        flat, wide = value.reshape(-1), np.result_type(value, np.float64)
        return math.sqrt(abs(np.einsum("i,i", flat, flat.conj(), dtype=wide)) / flat.size)
    return float(value) if isinstance(value, int) and abs(value) < 2**1023 else math.nan
