"""Whether two values are the same, and how far apart they are if not."""

import math
from typing import Any, NamedTuple

import numpy as np

from hooklog.runs._format import Array

_BLOCK = 2**18


class Tolerance(NamedTuple):
    atol: float
    rtol: float
    squares: bool = False  # whether the values are squares, so that `atol` is for their roots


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
        atol: Any = tolerance.atol
        if tolerance.squares:  # a - b is (root a - root b) * (root a + root b)
            atol = atol * np.minimum(np.sqrt(abs(a)) + np.sqrt(abs(b)), 1)
        close = distance <= atol + tolerance.rtol * np.maximum(abs(a), abs(b))
    return ~(same | (finite & close)), distance


def compare_leaves(a: Any, b: Any, tolerance: Tolerance) -> LeafDiff:
    """Compare two leaves. The width of a type is no difference: float32 may equal float64."""
    if type(a) is type(b):
        is_array = type(a) is np.ndarray
        if (a.dtype == b.dtype and np.array_equal(a, b)) if is_array else a == b:
            return LeafDiff(False, 0.0)
    x, y = np.asarray(a), np.asarray(b)
    kinds = {x.dtype.kind, y.dtype.kind}
    if not (kinds <= set("iufc") or kinds == {"b"}):
        return LeafDiff(True, detail=_both(a, b))
    if x.shape != y.shape:
        return LeafDiff(True, detail=f"shape {x.shape} in A, {y.shape} in B")
    if kinds & set("iu"):
        tolerance = Tolerance(0, 0)  # an integer is exact beside a float too

    # Find the farthest of the elements that differ or, if none does, the farthest of all.
    count, index = 0, 0
    worst = (False, 0.0)
    for start in range(0, x.size, _BLOCK):  # in blocks, since each step makes a float64 copy
        block = slice(start, start + _BLOCK)
        differs, distance = measure(x.ravel()[block], y.ravel()[block], tolerance)
        count += int(differs.sum())
        at = int(np.where(differs | ~differs.any(), distance, -1).argmax())
        found = bool(differs[at]), float(distance[at])
        if found > worst:
            worst, index = found, start + at
    size = worst[1]
    if not count:
        return LeafDiff(False, size)
    detail = _both(x.item(index), y.item(index))
    if x.ndim:
        where = list(map(int, np.unravel_index(index, x.shape)))
        detail = f"{count} of {x.size} elements, most by {size:.3g} at {where}: {detail}"
    elif kinds != {"b"}:
        detail += f", off by {size:.3g}"
    return LeafDiff(True, size, detail)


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
