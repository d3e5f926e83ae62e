"""Whether two values are the same, and how far apart they are if not."""

import math
from typing import Any, NamedTuple

import numpy as np

from hooklog.runs._format import Array

_BLOCK = 2**18


class Tolerance(NamedTuple):
    """How far apart two floats may be."""

    atol: float
    rtol: float
    squares: bool = False  # whether the values are squares, so that `atol` is for their roots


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


def compare_leaves(a: Any, b: Any, tolerance: Tolerance) -> tuple[float, str]:
    """Return the largest distance or NaN, and a text that shows both leaves if they differ.

    The width of a type is no difference: float32 may equal float64.
    """
    is_array = isinstance(a, np.ndarray)
    if type(a) is type(b) and (a.dtype == b.dtype and np.array_equal(a, b) if is_array else a == b):
        return 0.0, ""
    x, y = np.asarray(a), np.asarray(b)
    kinds = {x.dtype.kind, y.dtype.kind}
    if not (kinds <= set("iufc") or kinds == {"b"}):
        return math.nan, _both(a, b)
    if x.shape != y.shape:
        return math.nan, f"shape {x.shape} in A, {y.shape} in B"
    if kinds & set("iu"):
        tolerance = Tolerance(atol=0, rtol=0)  # an integer is exact beside a float too

    # Find the farthest of the elements that differ or, if none does, the farthest of all.
    count = 0
    farthest = [(False, 0.0, 0)]
    for start in range(0, x.size, _BLOCK):  # in blocks, since each step makes a float64 copy
        block = slice(start, start + _BLOCK)
        differs, distance = measure(x.ravel()[block], y.ravel()[block], tolerance)
        count += int(differs.sum())
        at = int(np.argmax(np.where(differs, distance, -1) if count else distance))
        farthest.append((differs.item(at), distance.item(at), start + at))
    _, size, index = max(farthest, key=lambda element: element[:2])
    if not count:
        return size, ""
    detail = _both(x.item(index), y.item(index))
    if x.ndim:
        where = list(map(int, np.unravel_index(index, x.shape)))
        detail = f"{count} of {x.size} elements, most by {size:.3g} at {where}: {detail}"
    elif kinds != {"b"}:
        detail += f", off by {size:.3g}"
    return size, detail


def _both(a: Any, b: Any) -> str:
    """Show both values, with all their digits if it takes them to tell the two apart."""
    x, y = show(a), show(b)
    return f"A {a!r}, B {b!r}" if x == y and isinstance(a, float) else f"A {x}, B {y}"


def show(value: Any) -> str:
    """Return a leaf as a short text for the report."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array of shape {value.shape}" if value.ndim else str(value)
    if isinstance(value, float):
        return repr(float(f"{value:.7g}"))
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:80]}...{text[-37:]}"
