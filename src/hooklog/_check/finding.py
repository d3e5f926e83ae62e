"""What judging gives: a fault, or the reason why something could not be judged."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hooklog._check.place import Place, Step

CODES = tuple(f"HL{number:03}" for number in range(12))


@dataclass(frozen=True)
class Finding:
    """A fault at `place`. A `certain` one raises whenever its hook runs."""

    code: str
    place: Place
    message: str
    fix: str
    hook: str | None = None
    path: tuple[Step, ...] = field(default=(), compare=False)  # from the hook to the fault
    certain: bool = field(default=False, compare=False)

    def order(self) -> tuple[object, ...]:
        """A key that sorts findings as the files are read."""
        return *self.place.order(), self.code, self.message


class Skip(NamedTuple):
    """Something that could not be judged. `reason` is a clause without a full stop."""

    what: Literal["class", "call", "monitor", "file"]
    place: Place
    reason: str


class Result(NamedTuple):
    """The outcome of a check."""

    findings: list[Finding]
    skips: list[Skip]
    judged: set[tuple[str, Place]]  # each class, call and monitor that was looked at
    notes: list[str]  # which rules were used, and what kind of project it is
    files: int
