"""A fault, where it is, and how the hook gets there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hooklog._check.source import Located, Source

CODES = tuple(f"HL00{number}" for number in range(9))


class Step(NamedTuple):
    """One link from a hook to a log call: the hook's `def`, or a call of `name`."""

    name: str
    source: Source
    node: Located


@dataclass(frozen=True)
class Finding:
    """The last step of `path` is at fault. A `certain` one raises whenever its hook runs."""

    code: str
    message: str
    fix: str
    hook: str | None
    path: Sequence[Step]
    certain: bool = False

    @property
    def silenced(self) -> bool:
        return any(step.source.ignores(self.code, step.node) for step in self.path)
