"""The `# hooklog: ignore` comments, and which findings they silence."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hooklog._check.finding import CheckFinding, Place
from hooklog._check.source import SourceFile

_ATTEMPT = re.compile(r"#\s*hooklog\s*:\s*((?:ig\w+|disable|noqa|skip)\b[^#]*)", re.IGNORECASE)
# Words may follow as a reason, unless they look like a list of codes that lacks its brackets.
_WELL_FORMED = re.compile(
    r"ignore\b(?:\s*\[\s*(\w+(?:[\s,]+\w+)*)[\s,]*\].*|(?!\s*\[|.*\bHL\d).*)", re.IGNORECASE
)


@dataclass
class Ignore:
    """One comment. `codes` is empty if it is for all codes, and None if it is malformed."""

    place: Place
    codes: list[str] | None
    used: set[str] = field(default_factory=set)


class Ignores:
    """The comments of some files. It records which of them have silenced something."""

    def __init__(self, sources: Iterable[SourceFile] = ()) -> None:
        self._by_line: dict[tuple[str, int | None, int], Ignore] = {}
        for source in sources:
            self.add(source.comments() if _ATTEMPT.search(source.text) else ())

    def __iter__(self) -> Iterator[Ignore]:
        return iter(self._by_line.values())

    def add(self, comments: Iterable[tuple[Place, str]]) -> None:
        """Take note of those comments that are addressed to hooklog."""
        for place, comment in comments:
            if attempt := _ATTEMPT.search(comment):
                match = _WELL_FORMED.fullmatch(attempt[1])
                codes = re.findall(r"\w+", (match[1] or "").upper()) if match else None
                self._by_line[place.path, place.cell, place.line] = Ignore(place, codes)

    def silences(self, finding: CheckFinding) -> bool:
        """Whether a comment on any link of the finding's path is for its code."""
        is_silenced = False
        for _, place, last_line in finding.path:
            for line in range(place.line, last_line + 1):
                comment = self._by_line.get((place.path, place.cell, line))
                if comment and (comment.codes == [] or finding.code in (comment.codes or ())):
                    comment.used.add(finding.code)
                    is_silenced = True
        return is_silenced
