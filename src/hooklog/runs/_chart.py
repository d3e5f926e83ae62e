"""The curves of one key, thinned out and drawn as SVG."""

import math
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from hooklog.runs._difference import Difference
from hooklog.runs._values import Array

_LEFT, _RIGHT = 70, 508
_TOP, _BOTTOM = 18, 168  # the two curves
_GAP_TOP, _GAP_BOTTOM = 184, 216  # their distance
_PAGE_POINTS = 200_000


class Curve(NamedTuple):
    steps: Array
    values: Array

    @staticmethod
    def points_for(keys: int) -> int:
        """How many points a curve keeps, so that a page with many keys stays light."""
        return max(40, min(600, _PAGE_POINTS // max(keys, 1)))

    @classmethod
    def thinned(cls, steps: Array, values: Array, points: int) -> Self:
        """Keeps the ends, and of each stretch the lowest, the highest and a NaN: spikes stay."""
        keep = np.arange(len(steps))
        if len(steps) > points:
            width = math.ceil(2 * len(steps) / points)
            grid = np.pad(values, (0, -len(steps) % width), mode="edge").reshape(-1, width)
            finite = np.isfinite(grid)
            picks = (
                np.where(finite, grid, np.inf).argmin(1),
                np.where(finite, grid, -np.inf).argmax(1),
                np.where(finite.all(1), grid.argmin(1), finite.argmin(1)),
            )
            inner = (np.stack(picks) + keep[::width]).ravel()
            keep = np.unique(np.concatenate([keep[[0, -1]], inner]))
        return cls(steps[keep], values[keep])


class Chart(NamedTuple):
    """`arrays` says that the curves are root mean squares. `gap` is the distance of each pair."""

    rank: int
    section: str
    key: str
    arrays: bool
    differences: list[Difference]
    a: Curve
    b: Curve
    gap: Curve

    def divergence(self) -> int | None:
        """Where the curves part; if they never do, where one of them is first alone."""
        return self.differences[0].step if self.differences else None

    def priority(self, first: Difference | None) -> tuple[bool, bool, int]:
        """A sort key: the chart of the `first` divergence, then the others that differ, by step."""
        step = self.divergence()
        return first not in self.differences, step is None, step or 0

    def svg(self) -> str:
        """The drawing. It holds only numbers, so nothing in it needs escaping."""
        steps = np.concatenate([self.a.steps, self.b.steps])
        x = _Axis(steps, _LEFT, _RIGHT)
        y = _Axis(np.concatenate([self.a.values, self.b.values]), _BOTTOM, _TOP)
        parts = []
        for tick, text in y.ticks():
            parts.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
            parts.append(_text(_LEFT - 6, y(tick) + 4, text, "end"))
        parts.append(_text(_LEFT, 234, f"step {steps.min():,}", "start"))
        parts.append(_text(_RIGHT, 234, f"{steps.max():,}", "end"))
        parts.append(f'<path class="grid" d="M{_LEFT} {_GAP_BOTTOM}H{_RIGHT}"/>')
        parts += [_line("a", self.a, x, y), _line("b", self.b, x, y)]
        gaps = self.gap.values[np.isfinite(self.gap.values)]
        if gaps.any():
            gap_axis = _Axis(np.array([0, gaps.max()]), _GAP_BOTTOM, _GAP_TOP)
            parts.append(_line("gap", self.gap, x, gap_axis))
            parts.append(_text(_LEFT - 6, _GAP_TOP + 8, f"{gaps.max():.2g}", "end"))
        parts.append(_text(_LEFT - 6, _GAP_BOTTOM, "|A-B|", "end"))
        if (step := self.divergence()) is not None:
            at = x(step)
            parts.append(f'<path class="mark" d="M{at:.1f} {_TOP - 4}V{_GAP_BOTTOM}"/>')
            anchor = "start" if at < (_LEFT + _RIGHT) / 2 else "end"
            parts.append(_text(at, _TOP - 7, f"step {step:,}", f"{anchor} marked"))
        return f'<svg viewBox="0 0 520 240" aria-hidden="true">{"".join(parts)}</svg>'


class _Axis:
    """Maps the range of some values to the pixels from `start` to `end`."""

    def __init__(self, values: Array, start: int, end: int) -> None:
        finite = values[np.isfinite(values)]
        self.low = float(finite.min()) if finite.size else 0.0
        self.high = float(finite.max()) if finite.size else 0.0
        self.start, self.end = start, end

    def __call__(self, value: float) -> float:
        # Halved, since the range of two large floats can overflow.
        span = self.high / 2 - self.low / 2
        share = (value / 2 - self.low / 2) / span if span else 0.5
        return self.start + share * (self.end - self.start)

    def ticks(self) -> list[tuple[float, str]]:
        """The lowest, middle and highest value, each with enough digits to tell them apart."""
        values = sorted({self.low, self.low / 2 + self.high / 2, self.high})
        for digits in (3, 4, 5, 6):
            texts = [f"{value:.{digits}g}" for value in values]
            if len(set(texts)) == len(texts):
                break
        return list(zip(values, texts, strict=True))


def _line(name: str, curve: Curve, x: _Axis, y: _Axis) -> str:
    """A line that breaks at each value that is not finite, with a cross on top for each."""
    line, crosses, drawing = [], [], False
    for step, value in zip(curve.steps.tolist(), curve.values.tolist(), strict=True):
        if math.isfinite(value):
            point = f"{x(step):.1f} {y(value):.1f}"
            line.append(f" {point}" if drawing else f"M{point}L{point}")  # a lone point is a dot
        elif name != "gap":
            crosses.append(f"M{x(step) - 3:.1f} {_TOP - 3}l6 6m0 -6l-6 6")
        drawing = math.isfinite(value)
    style = " few" if len(curve.steps) == 1 else ""
    return f'<path class="{name}{style}" d="{"".join(line + crosses)}"/>'


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{text}</text>'
