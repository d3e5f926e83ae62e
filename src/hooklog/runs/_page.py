"""A comparison as one HTML page."""

import base64
import hashlib
import html
import re
from importlib.resources import files
from string import Template

from hooklog._core.text import printable
from hooklog.runs._chart import Chart
from hooklog.runs._difference import Difference, place, subject

_OPEN_ROWS = 300  # a longer table starts folded
_MAX_ITEMS = 1000  # charts on the page, and rows in a table; a browser is slow with many more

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


def render(
    folders: tuple[str, str],
    ok: bool,
    headlines: list[str],
    tally: str,
    charts: list[Chart],
    tables: dict[str, list[Difference]],
) -> str:
    """Return the page. Of long lists of charts and differences, it shows the first."""
    verdict, *notes = headlines
    if len(charts) > _MAX_ITEMS:
        notes.append(
            f"Only {_MAX_ITEMS:,} of {len(charts):,} keys are drawn, those that differ first. "
            "To see others, leave keys out with `--ignore`."
        )
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        state="ok" if ok else "bad",
        verdict=_marked_up(verdict),
        notes="".join(f"<p>{_marked_up(note)}</p>" for note in notes),
        a=_escape(folders[0]),
        b=_escape(folders[1]),
        tally=tally,
        charts="\n".join(map(_figure, charts[:_MAX_ITEMS])),
        tables="\n".join(_table(title, found) for title, found in tables.items()),
        script=_SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
    )


def _escape(text: object) -> str:
    return html.escape(printable(text))


def _marked_up(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", _escape(text))


def _figure(chart: Chart) -> str:
    about = [chart.column.section, *["root mean square"] * chart.arrays]
    about += [f"rank {chart.column.rank}"] if chart.column.rank else []
    notes = "".join(f"<p>{_escape(f'{place(d)}: {d.detail}')}</p>" for d in chart.differences)
    state, key = "differs" if chart.differences else "same", _escape(chart.column.key)
    return (
        f'<figure class="{state}" data-key="{key}"><figcaption>'
        f"<code>{key}</code><small>{', '.join(about)}</small><b>{state}</b>"
        f"</figcaption>{chart.svg()}{notes}</figure>"
    )


def _table(title: str, differences: list[Difference]) -> str:
    rows = "\n".join(
        f'<tr data-key="{_escape(f"{each.section}:{each.key}")}"><td>{_marked_up(place(each))}'
        f"<td>{_marked_up(subject(each))}"
        f"<td>{'' if each.size is None else f'{each.size:.3g}'}<td>{_escape(each.detail)}"
        for each in differences[:_MAX_ITEMS]
    )
    count = f"{len(differences):,}"
    if len(differences) > _MAX_ITEMS:
        count = f"the first {_MAX_ITEMS:,} of {count}; the text report lists all"
    return (
        f"<details{' open' * (len(differences) <= _OPEN_ROWS)}>"
        f"<summary>{title} <small>{count}</small></summary><table>"
        f"<tr><th>First at<th>Key<th>Largest distance<th>Detail\n{rows}</table></details>"
    )
