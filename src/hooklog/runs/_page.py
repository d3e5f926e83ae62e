"""A comparison as one HTML page, with the curves of each key drawn as SVG."""

import base64
import hashlib
import html
import math
import re
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hooklog._core.text import printable
from hooklog.runs._format import Array
from hooklog.runs._reader import Column

if TYPE_CHECKING:
    from hooklog.runs._result import Comparison, Difference

_OPEN_ROWS = 300  # a longer table starts folded
_MAX_ITEMS = 1000  # charts on the page, and rows in a table; a browser is slow with many more

_LEFT, _RIGHT = 70, 508
_TOP, _BOTTOM = 18, 168  # the two curves
_GAP_TOP, _GAP_BOTTOM = 184, 216  # their distance


class Curve(NamedTuple):
    steps: Array
    values: Array


class Chart(NamedTuple):
    """`arrays` says that the curves are root mean squares. `gap` is the distance of each pair."""

    column: Column
    arrays: bool
    differences: list["Difference"]
    a: Curve
    b: Curve
    gap: Curve


def thinned(steps: Array, values: Array, points: int) -> Curve:
    """Keep the ends, and of each stretch the lowest, the highest and a NaN, so that spikes stay."""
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
    return Curve(steps[keep], values[keep])


def render(result: "Comparison") -> str:
    """Return the page. Of long lists of charts and differences, it shows the first."""
    verdict, *notes = result._headlines()
    if first := result.first_divergence:
        verdict = f"First divergence at {first._place}: {first._subject}"
        notes.insert(0, first.detail)
    differing = [chart for chart in result._charts if chart.differences]
    differing.sort(key=lambda chart: (first not in chart.differences, chart.differences[0].step))
    charts = differing + [chart for chart in result._charts if not chart.differences]
    if len(charts) > _MAX_ITEMS:
        notes.append(
            f"Only {_MAX_ITEMS:,} of {len(charts):,} keys are drawn, those that differ first. "
            "To see others, leave keys out with `--ignore`."
        )
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    script = template.partition("<script>")[2].partition("</script>")[0]
    return Template(template).substitute(
        state="ok" if result.ok else "bad",
        verdict=_marked_up(verdict),
        notes="".join(f"<p>{_marked_up(note)}</p>" for note in notes),
        a=_escape(result.a),
        b=_escape(result.b),
        tally=result._tally(),
        charts="\n".join(map(_figure, charts[:_MAX_ITEMS])),
        tables="\n".join(_table(title, found) for title, found in result._listings().items()),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _escape(text: object) -> str:
    return html.escape(printable(text))


def _marked_up(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", _escape(text))


def _table(title: str, differences: list["Difference"]) -> str:
    rows = "\n".join(
        f'<tr data-key="{_escape(f"{each.section}:{each.key}")}"><td>{_marked_up(each._place)}'
        f"<td>{_marked_up(each._subject)}"
        f"<td>{'' if each.size is None else f'{each.size:.3g}'}<td>{_escape(each.detail)}"
        for each in differences[:_MAX_ITEMS]
    )
    count = f"{len(differences):,}"
    if len(differences) > _MAX_ITEMS:
        count = f"the first {_MAX_ITEMS:,} of {count}; the text report lists all"
    tag = "details open" if len(differences) <= _OPEN_ROWS else "details"
    return (
        f"<{tag}><summary>{title} <small>{count}</small></summary><table>"
        f"<tr><th>First at<th>Key<th>Largest distance<th>Detail\n{rows}</table></details>"
    )


def _figure(chart: Chart) -> str:
    about = chart.column.section
    if chart.arrays:
        about += ", root mean square"
    if chart.column.rank:
        about += f", rank {chart.column.rank}"
    notes = "".join(f"<p>{_escape(f'{it._place}: {it.detail}')}</p>" for it in chart.differences)
    state = "differs" if chart.differences else "same"
    key = _escape(chart.column.key)
    return (
        f'<figure class="{state}" data-key="{key}"><figcaption>'
        f"<code>{key}</code><small>{about}</small><b>{state}</b>"
        f"</figcaption>{_svg(chart)}{notes}</figure>"
    )


class _Scale:
    """Maps the range of the finite `values` to the pixels from `start` to `end`."""

    def __init__(self, values: Array, start: int, end: int) -> None:
        finite = values[np.isfinite(values)].tolist()
        self.low, self.high = min(finite, default=0), max(finite, default=0)
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        # Halved, since the range of two large floats can overflow.
        span = self.high / 2 - self.low / 2
        share = (value / 2 - self.low / 2) / span if span else 0.5
        return float(self._start + share * (self._end - self._start))


def _svg(chart: Chart) -> str:
    """Return the drawing. It holds only numbers, so nothing in it needs escaping."""
    x = _Scale(np.concatenate([chart.a.steps, chart.b.steps]), _LEFT, _RIGHT)
    y = _Scale(np.concatenate([chart.a.values, chart.b.values]), _BOTTOM, _TOP)
    gap = _Scale(np.append(chart.gap.values, 0), _GAP_BOTTOM, _GAP_TOP)
    ticks = sorted({y.low, y.low / 2 + y.high / 2, y.high})
    digits = 3
    while digits < 6 and len({f"{tick:.{digits}g}" for tick in ticks}) < len(ticks):
        digits += 1
    parts = [
        *(_text(_LEFT - 6, y(tick) + 4, f"{tick:.{digits}g}") + _grid(y(tick)) for tick in ticks),
        _text(_LEFT, 234, f"step {x.low:,}", "start") + _text(_RIGHT, 234, f"{x.high:,}"),
        _text(_LEFT - 6, _GAP_BOTTOM, "|A-B|") + _grid(_GAP_BOTTOM),
        _line("a", chart.a, x, y) + _line("b", chart.b, x, y),
    ]
    if gap.high:
        parts.append(_line("gap", chart.gap, x, gap))
        parts.append(_text(_LEFT - 6, _GAP_TOP + 8, f"{gap.high:.2g}"))
    # The mark is at the first unequal value, or else at the first that one run lacks.
    if chart.differences and (step := chart.differences[0].step) is not None:
        parts.append(f'<path class="mark" d="M{x(step):.1f} {_TOP - 4}V{_GAP_BOTTOM}"/>')
        anchor = "start" if x(step) < (_LEFT + _RIGHT) / 2 else "end"
        parts.append(_text(x(step), _TOP - 7, f"step {step:,}", f"{anchor} marked"))
    return f'<svg viewBox="0 0 520 240" aria-hidden="true">{"".join(parts)}</svg>'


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
