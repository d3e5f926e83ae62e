"""A comparison as one HTML page."""

import base64
import hashlib
import html
import re
from importlib.resources import files
from string import Template

from hooklog._core.text import printable
from hooklog.runs._chart import Chart
from hooklog.runs._result import Comparison, Difference, headlines, listings, place, subject, tally

_OPEN_ROWS = 300  # a longer table starts folded

_SCRIPT = """
const search = document.getElementById("search"), differing = document.getElementById("differing");
function filter() {
  const words = search.value.toLowerCase();
  for (const item of document.querySelectorAll("[data-key]"))
    item.hidden = !item.dataset.key.toLowerCase().includes(words)
      || (differing.checked && item.classList.contains("same"));
}
search.oninput = differing.oninput = filter;
"""


def render(result: Comparison) -> str:
    verdict, *notes = headlines(result)
    first = result.first_divergence
    if first:
        verdict, notes = (
            f"First divergence at {place(first)}: {subject(first)}",
            [first.detail, *notes],
        )

    def order(chart: Chart) -> tuple[bool, bool, int]:
        step = chart.divergence()
        return first not in chart.differences, step is None, step or 0

    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        state="ok" if result.ok else "bad",
        verdict=_marked_up(verdict),
        notes="".join(f"<p>{_marked_up(note)}</p>" for note in notes),
        a=_escape(result.a),
        b=_escape(result.b),
        tally=tally(result),
        charts="\n".join(map(_figure, sorted(result._charts, key=order))),
        tables="\n".join(_table(title, found) for title, found in listings(result)),
        script=_SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
    )


def _escape(text: object) -> str:
    return html.escape(printable(text))


def _marked_up(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", _escape(text))


def _figure(chart: Chart) -> str:
    about = [chart.section, *["root mean square"] * chart.arrays]
    about += [f"rank {chart.rank}"] if chart.rank else []
    notes = "".join(f"<p>{_escape(f'{place(d)}: {d.detail}')}</p>" for d in chart.differences)
    state = "differs" if chart.differences else "same"
    return (
        f'<figure class="{state}" data-key="{_escape(chart.key)}"><figcaption>'
        f"<code>{_escape(chart.key)}</code><small>{', '.join(about)}</small><b>{state}</b>"
        f"</figcaption>{chart.svg()}{notes}</figure>"
    )


def _table(title: str, differences: list[Difference]) -> str:
    rows = "\n".join(
        f'<tr data-key="{_escape(f"{each.section}:{each.key}")}"><td>{_marked_up(place(each))}'
        f"<td>{_marked_up(subject(each))}"
        f"<td>{'' if each.size is None else f'{each.size:.3g}'}<td>{_escape(each.detail)}"
        for each in differences
    )
    return (
        f"<details{' open' * (len(differences) <= _OPEN_ROWS)}>"
        f"<summary>{title} <small>{len(differences)}</small></summary><table>"
        f"<tr><th>First at<th>Key<th>Largest distance<th>Detail\n{rows}</table></details>"
    )
