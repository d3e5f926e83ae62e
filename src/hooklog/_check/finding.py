"""What judging gives: a fault, or the reason why something could not be judged."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hooklog._check.place import Link, Place
from hooklog._core.errors import message_and_fix
from hooklog._core.monitors import MonitorError

CODES = tuple(f"HL{number:03}" for number in range(14))
NO_PLACE = Place("", 0)  # for a fault that stands in no line of source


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
