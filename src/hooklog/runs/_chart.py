"""The curves of one key, thinned out and drawn as SVG."""

import math
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from hooklog.runs._columns import Column
from hooklog.runs._difference import Difference
from hooklog.runs._format import Array

_LEFT, _RIGHT = 70, 508
_TOP, _BOTTOM = 18, 168  # the two curves
_GAP_TOP, _GAP_BOTTOM = 184, 216  # their distance


def points_for(keys: int) -> int:
    """Return how many points a curve keeps, so that a page with many keys stays small."""
    return max(40, min(600, 200_000 // keys))


class Curve(NamedTuple):
    steps: Array
    values: Array

    @classmethod
    def thinned(cls, steps: Array, values: Array, points: int) -> Self:
        """Keep the ends, and of each stretch the lowest, the highest and a NaN: spikes stay."""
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

    column: Column
    arrays: bool
    differences: list[Difference]
    a: Curve
    b: Curve
    gap: Curve

    def divergence(self) -> int | None:
        """Return the step of the first unequal value, or else of the first that one run lacks."""
        return self.differences[0].step if self.differences else None

    def priority(self, first: Difference | None) -> tuple[bool, bool, int]:
        """A sort key: the chart of the `first` divergence, then the others that differ, by step."""
        step = self.divergence()
        return first not in self.differences, step is None, step or 0

    def svg(self) -> str:
        """Return the drawing. It holds only numbers, so nothing in it needs escaping."""
        x = _Scale.of(np.concatenate([self.a.steps, self.b.steps]), _LEFT, _RIGHT)
        y = _Scale.of(np.concatenate([self.a.values, self.b.values]), _BOTTOM, _TOP)
        gap = _Scale.of(np.append(self.gap.values, 0), _GAP_BOTTOM, _GAP_TOP)
        parts = [_text(_LEFT - 6, y(tick) + 4, text) + _grid(y(tick)) for tick, text in y.ticks()]
        parts += [_text(_LEFT, 234, f"step {x.low:,}", "start"), _text(_RIGHT, 234, f"{x.high:,}")]
        parts += [_text(_LEFT - 6, _GAP_BOTTOM, "|A-B|"), _grid(_GAP_BOTTOM)]
        parts += [_line("a", self.a, x, y), _line("b", self.b, x, y)]
        if gap.high:
            parts.append(_line("gap", self.gap, x, gap))
            parts.append(_text(_LEFT - 6, _GAP_TOP + 8, f"{gap.high:.2g}"))
        if (step := self.divergence()) is not None:
            parts.append(f'<path class="mark" d="M{x(step):.1f} {_TOP - 4}V{_GAP_BOTTOM}"/>')
            anchor = "start" if x(step) < (_LEFT + _RIGHT) / 2 else "end"
            parts.append(_text(x(step), _TOP - 7, f"step {step:,}", f"{anchor} marked"))
        return f'<svg viewBox="0 0 520 240" aria-hidden="true">{"".join(parts)}</svg>'


class _Scale(NamedTuple):
    """Maps the values from `low` to `high` to the pixels from `start` to `end`."""

    low: float
    high: float
    start: int
    end: int

    @classmethod
    def of(cls, values: Array, start: int, end: int) -> Self:
        finite = values[np.isfinite(values)].tolist()
        return cls(min(finite, default=0), max(finite, default=0), start, end)

    def __call__(self, value: float) -> float:
        # Halved, since the range of two large floats can overflow.
        span = self.high / 2 - self.low / 2
        share = (value / 2 - self.low / 2) / span if span else 0.5
        return self.start + share * (self.end - self.start)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the lowest, middle and highest value, with enough digits to tell them apart."""
        values = sorted({self.low, self.low / 2 + self.high / 2, self.high})
        for digits in (3, 4, 5, 6):
            texts = [f"{value:.{digits}g}" for value in values]
            if len(set(texts)) == len(texts):
                break
        return list(zip(values, texts, strict=True))


def _line(name: str, curve: Curve, x: _Scale, y: _Scale) -> str:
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


def _grid(y: float) -> str:
    return f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>'


def _text(x: float, y: float, text: str, style: str = "end") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{text}</text>'
