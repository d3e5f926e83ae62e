"""What the user's processes hand to the report. These fields are those of the JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SeenKey:
    """A name under which values were logged."""

    key: str
    hook: str
    stage: str
    level: str


@dataclass(frozen=True)
class Feed:
    """A monitor, and the key that gave it a value, if any did."""

    watcher: str
    key: str
    fed_by: SeenKey | None


@dataclass(frozen=True)
class Fault:
    """An error is certain to hit the real run. `place` is `file:line` in the user's code."""

    code: str
    message: str
    fix: str
    severity: str = "error"
    place: str | None = None


@dataclass
class ObservedRun:
    """One call of a framework's `fit`, `test` or the like, or the loop of some logbooks."""

    framework: str
    call: str
    model: str
    finished: bool = False
    epochs: int = 0
    steps: int = 0
    keys: list[SeenKey] = field(default_factory=list)
    monitors: list[Feed] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)  # stages, and hooks that follow the loop
    stopped_at: str | None = None
