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

if TYPE_CHECKING:
    from hooklog.runs._result import Comparison, Difference

_MAX_ITEMS = 1000  # charts on the page, and lines in a list; a browser is slow with many more

# The pixels of a drawing, in which the two curves lie above their distance.
_LEFT, _RIGHT = 70, 508
_TOP, _BOTTOM = 18, 168
_GAP_TOP, _GAP_BOTTOM = 184, 216

Curve = tuple[Array, Array]  # the steps and the values


class Chart(NamedTuple):
    """The curves of one key, with a few words `about` them. `gap` is the distance of each pair."""

    key: str
    about: str
    differences: list["Difference"]
    a: Curve
    b: Curve
    gap: Curve


def thinned(steps: Array, values: Array, points: int) -> Curve:
    """Return a curve of about `points` points, in which spikes stay.

    It has both ends, and of each stretch the lowest value, the highest and one that is not finite.
    """
    keep = np.arange(len(steps))
    if len(steps) > points:
        width = math.ceil(2 * len(steps) / points)
        grid = np.pad(values, (0, -len(steps) % width), mode="edge").reshape(-1, width)
        finite = np.isfinite(grid)
        lowest = np.where(finite, grid, np.inf).argmin(1)
        highest = np.where(finite, grid, -np.inf).argmax(1)
        not_finite = np.where(finite.all(1), lowest, finite.argmin(1))
        keep = np.union1d(keep[[0, -1]], keep[::width] + np.stack([lowest, highest, not_finite]))
    return steps[keep], values[keep]


def render(result: "Comparison") -> str:
    """Return the page. Of long lists of charts and differences, it shows the first."""
    verdict, *notes = result._headlines()
    first = result.first_divergence
    charts = [chart for chart in result._charts if chart.differences]
    charts.sort(key=lambda chart: (first not in chart.differences, chart.differences[0].step))
    charts += [chart for chart in result._charts if not chart.differences]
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
        lists="\n".join(_listing(*listing) for listing in result._listings().items()),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _escape(text: object) -> str:
    return html.escape(printable(text))


def _marked_up(text: object) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", _escape(text))


def _listing(title: str, differences: list["Difference"]) -> str:
    lines = "\n".join(
        f'<li data-key="{each.section}:{_escape(each.key)}">{_marked_up(each)}'
        for each in differences[:_MAX_ITEMS]
    )
    count = f"{len(differences):,}"
    if len(differences) > _MAX_ITEMS:
        count = f"the first {_MAX_ITEMS:,} of {count}; the text report lists all"
    summary = f"<summary>{title} <small>{count}</small></summary>"
    return f"<details open>{summary}<ul>{lines}</ul></details>"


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
        return round(self._start + share * (self._end - self._start), 1)


def _figure(chart: Chart) -> str:
    """Return a drawing with its caption. The drawing has only numbers, which need no escaping."""
    steps, values = map(np.concatenate, zip(chart.a, chart.b, strict=True))
    x, y = _Scale(steps, _LEFT, _RIGHT), _Scale(values, _BOTTOM, _TOP)
    gap = _Scale(np.append(chart.gap[1], 0), _GAP_BOTTOM, _GAP_TOP)
    parts = [
        *(_grid_line(y(value), f"{value:.4g}") for value in {y.low, y.high}),
        _grid_line(_GAP_BOTTOM, "|A-B|"),
        f'<text x="{_LEFT}" y="234">step {x.low:,}</text>',
        f'<text class="end" x="{_RIGHT}" y="234">{x.high:,}</text>',
        _line("a", chart.a, x, y),
        _line("b", chart.b, x, y),
    ]
    if gap.high:
        parts += [_grid_line(_GAP_TOP, f"{gap.high:.2g}"), _line("gap", chart.gap, x, gap)]
    # The mark is at the first unequal value, or else at the first that one run lacks.
    if chart.differences and (step := chart.differences[0].step) is not None:
        parts.append(f'<path class="mark" d="M{x(step)} {_TOP - 4}V{_GAP_BOTTOM}"/>')
    key = _escape(chart.key)
    state = "differs" if chart.differences else "same"
    notes = "".join(f"<p>step {it.step}: {_escape(it.detail)}</p>" for it in chart.differences)
    return (
        f'<figure class="{state}" data-key="{key}"><figcaption>'
        f"<code>{key}</code><small>{chart.about}</small><b>{state}</b></figcaption>"
        f'<svg viewBox="0 0 520 240" aria-hidden="true">{"".join(parts)}</svg>{notes}</figure>'
    )


def _grid_line(y: float, label: str) -> str:
    text = f'<text class="end" x="{_LEFT - 6}" y="{y}" dy="4">{label}</text>'
    return f'{text}<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'


def _line(name: str, curve: Curve, x: _Scale, y: _Scale) -> str:
    """Return a line that breaks at each value that is not finite, with a cross on top for each."""
    steps, values = curve
    line = crosses = ""
    drawing = False
    for step, value in zip(steps.tolist(), values.tolist(), strict=True):
        if math.isfinite(value):
            point = f"{x(step)} {y(value)}"
            line += f" {point}" if drawing else f"M{point}L{point}"  # a lone point is a dot
        elif name != "gap":
            crosses += f"M{x(step)} {_TOP}m-3 -3l6 6m0 -6l-6 6"
        drawing = math.isfinite(value)
    style = " few" if len(steps) == 1 else ""
    return f'<path class="{name}{style}" d="{line}{crosses}"/>'
