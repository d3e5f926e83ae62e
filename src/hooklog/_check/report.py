"""Findings as they are shown: text, JSON and GitHub annotations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from hooklog._check.finding import Finding
from hooklog._check.source import Place, SourceError, shown
from hooklog._core.text import printable

_MAX_LINE = 200


@dataclass(frozen=True)
class Report:
    """A finding without its syntax trees. `route` has the steps from the hook to the call."""

    code: str
    place: Place
    message: str
    fix: str
    hook: str | None = None
    route: tuple[tuple[str, Place], ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, finding: Finding, at: int = -1) -> "Report":
        route = tuple((step.name, step.source.place(step.node)) for step in finding.path)
        return cls(finding.code, route[at][1], finding.message, finding.fix, finding.hook, route)

    @classmethod
    def of_failure(cls, path: str, error: SourceError) -> "Report":
        place = Place(path, error.line, cell=error.cell)
        return cls("HL000", place, f"This file is not checked: {error.problem}.", error.fix)

    def order(self) -> tuple[object, ...]:
        path, line, column, cell, _ = self.place
        return path, cell or 0, line, column, self.code, self.message

    @property
    def full_message(self) -> str:
        """For the formats that have no other place for the cell and the route."""
        cell = f"In cell {self.place.cell}: " if self.place.cell else ""
        route = " -> ".join(name for name, _ in self.route)
        return cell + self.message + (f" Path: {route}." if len(self.route) > 2 else "")

    def text(self) -> str:
        lines = [f"{_where(self.place)}:{self.place.column}: {self.code} {self.message}"]
        if self.place.text:
            lines.append(f"  {self.place.line} | {self.place.text.strip()[:_MAX_LINE]}")
        if len(self.route) > 1:
            steps = [f"{name} ({_where(place, self.place.path)})" for name, place in self.route]
            lines.append(f"  path: {' -> '.join(steps)}")
        lines.append(f"  fix: {self.fix}")
        return "\n".join(map(inert, lines))


def _where(place: Place, here: str | None = None) -> str:
    cell = f"cell {place.cell}:" if place.cell else ""
    if place.path == here:
        return f"{cell or 'line '}{place.line}"
    return f"{shown(place.path)}:{cell}{place.line}"


def inert(line: str) -> str:
    """GitHub's runner obeys a line of any output that starts with `::`, or has `##[` in it."""
    line = printable(line.replace("\t", " ")).replace("##[", "##\\[")
    return f"./{line}" if line.lstrip().startswith("::") else line


def as_text(reports: Sequence[Report]) -> str:
    return "\n\n".join(report.text() for report in reports)


def as_json(reports: Sequence[Report]) -> str:
    rows = [
        {
            "code": report.code,
            "path": shown(report.place.path),
            "line": report.place.line,
            "column": report.place.column,
            "message": report.full_message,
            "hook": report.hook,
            "fix": report.fix,
        }
        for report in reports
    ]
    return json.dumps(rows, indent=2).replace("##[", "##\\u005b")


def as_github(reports: Sequence[Report]) -> str:
    def data(text: str) -> str:
        text = text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
        return printable(text).replace("##[", "##\\[")

    lines = []
    for report in reports:
        path, line, column, cell, _ = report.place
        file = data(shown(path)).replace(":", "%3A").replace(",", "%2C")
        at = "" if cell else f",line={line},col={column}"  # GitHub counts the lines of the JSON
        text = data(f"{report.code} {report.full_message}\n{report.fix}")
        lines.append(f"::error file={file}{at},title=hooklog {report.code}::{text}")
    return "\n".join(lines)


FORMATS = {"text": as_text, "json": as_json, "github": as_github}
