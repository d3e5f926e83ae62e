"""What judging gives, and where: a fault, or the reason why something could not be judged."""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hooklog._core.errors import message_and_fix
from hooklog._core.monitors import MonitorError

CODES = tuple(f"HL{number:03}" for number in range(14))


class Place(NamedTuple):
    """A position, with the text of its line. Counts start at 1; in a notebook, within `cell`."""

    path: str
    line: int = 1
    column: int = 1
    cell: int | None = None
    text: str = ""

    def order(self) -> tuple[str, int, int, int]:
        """A key that sorts places as they are read."""
        return self.path, self.cell or 0, self.line, self.column


NO_PLACE = Place("", 0)  # for a fault that stands in no line of source


class Link(NamedTuple):
    """One link of the path from a hook to a log call: the hook's `def`, or a call of `name`."""

    name: str
    place: Place
    last_line: int


@dataclass(frozen=True)
class CheckFinding:
    """A fault at `place`. A `certain` one raises whenever its hook runs."""

    code: str
    place: Place
    message: str
    fix: str
    hook: str | None = None
    path: tuple[Link, ...] = field(default=(), compare=False)  # from the hook to the fault
    certain: bool = field(default=False, compare=False)

    @classmethod
    def of_monitor(
        cls, fault: MonitorError, path: tuple[Link, ...] = (), hook: str | None = None
    ) -> "CheckFinding":
        """The finding for what the judge of monitors says. It stands where `path` ends."""
        place = path[-1].place if path else NO_PLACE
        return cls(fault.code, place, *message_and_fix(fault), hook, path, fault.certain)


class Skip(NamedTuple):
    """Something that could not be judged. `reason` is a clause without a full stop."""

    what: Literal["class", "call", "monitor", "file"]
    place: Place
    reason: str


class Result(NamedTuple):
    """The outcome of a check."""

    findings: list[CheckFinding]
    skips: list[Skip]
    judged: set[tuple[str, Place]]  # each class, call and monitor that was looked at
    notes: list[str]  # which rules were used, and what kind of project it is
    files: int


def display_path(path: str) -> str:
    """`path`, made relative if it lies under the current folder."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))
