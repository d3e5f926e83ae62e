"""Findings as they are shown: text, JSON and GitHub annotations."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from hooklog._check.finding import CheckFinding, Place, Result, display_path
from hooklog._core.text import printable

_MAX_LINE = 200


def finding_text(finding: CheckFinding) -> str:
    """A finding for a terminal: its place and message, the line, the path and the fix."""
    place = finding.place
    lines = [f"{_where(place)}:{place.column}: {finding.code} {finding.message}"]
    if place.text:
        lines.append(f"  {place.line} | {place.text.strip()[:_MAX_LINE]}")
    if len(finding.path) > 1:
        links = [f"{link.name} ({_where(link.place, place.path)})" for link in finding.path]
        lines.append(f"  path: {' -> '.join(links)}")
    lines.append(f"  fix: {finding.fix}")
    return "\n".join(map(inert, lines))


def notes(result: Result, with_skips: bool) -> Iterator[str]:
    """The lines that come before the findings."""
    yield from result.notes
    if with_skips:
        for skip in result.skips:
            yield f"{_where(skip.place)}: skipped this {skip.what}: {skip.reason}"
    if all(what == "monitor" for what, _ in result.judged):
        yield (
            "recognised no class or logbook to check. For a trainer of your own, list its base "
            "class as `bases` under [check] in hooklog.toml"
        )


def summary(result: Result) -> str:
    """The last line, which counts what was found, judged and skipped."""
    judged = Counter[str](what for what, _ in result.judged)
    skipped = Counter[str](skip.what for skip in result.skips)
    done = ", ".join(count(judged[what], what) for what in ("class", "call", "monitor"))
    kinds = [what for what in ("class", "call", "monitor", "file") if skipped[what]]
    left = ", ".join(count(skipped[what], what) for what in kinds) or "nothing"
    found = count(len(result.findings), "finding") if result.findings else "no findings"
    return f"{found} in {count(result.files, 'file')}; judged {done}; skipped {left}"


def count(number: int, noun: str) -> str:
    """A number with its noun, as in "1 class" and "2 classes"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}es" if noun.endswith("s") else f"{number} {noun}s"


def _full_message(finding: CheckFinding) -> str:
    """For the formats that have no other place for the cell and the path."""
    cell = f"In cell {finding.place.cell}: " if finding.place.cell else ""
    path = " -> ".join(link.name for link in finding.path)
    return cell + finding.message + (f" Path: {path}." if len(finding.path) > 2 else "")


def _where(place: Place, here: str | None = None) -> str:
    cell = f"cell {place.cell}:" if place.cell else ""
    if place.path == here:
        return f"{cell or 'line '}{place.line}"
    return f"{display_path(place.path)}:{cell}{place.line}"


def inert(line: str) -> str:
    """`line` made harmless for a terminal, and for GitHub's runner, which obeys `::` and `##[`."""
    line = printable(line.replace("\t", " ")).replace("##[", "##\\[")
    return f"./{line}" if line.lstrip().startswith("::") else line


def _as_text(findings: Sequence[CheckFinding]) -> str:
    return "\n\n".join(finding_text(finding) for finding in findings)


def _as_json(findings: Sequence[CheckFinding]) -> str:
    rows = [
        {
            "code": finding.code,
            "path": display_path(finding.place.path),
            "line": finding.place.line,
            "column": finding.place.column,
            "message": _full_message(finding),
            "hook": finding.hook,
            "fix": finding.fix,
        }
        for finding in findings
    ]
    return json.dumps(rows, indent=2).replace("##[", "##\\u005b")


def _as_github(findings: Sequence[CheckFinding]) -> str:
    def data(text: str) -> str:
        text = text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
        return printable(text).replace("##[", "##\\[")

    lines = []
    for finding in findings:
        path, line, column, cell, _ = finding.place
        file = data(display_path(path)).replace(":", "%3A").replace(",", "%2C")
        at = "" if cell else f",line={line},col={column}"  # GitHub counts the lines of the JSON
        text = data(f"{finding.code} {_full_message(finding)}\n{finding.fix}")
        lines.append(f"::error file={file}{at},title=hooklog {finding.code}::{text}")
    return "\n".join(lines)


FORMATS = {"text": _as_text, "json": _as_json, "github": _as_github}
