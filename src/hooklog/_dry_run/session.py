"""What one of the user's processes observes, and where it may write."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._core.text import did_you_mean

_START = os.getcwd()  # Hydra may change it later
_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers", "keras", "torch")
_CODES = {
    "LoggingForbiddenError": "HL001",
    "NoActiveHookError": "HL001",
    "UnknownHookError": "HL001",
    "LevelNotAllowedError": "HL002",
    "KeyConflictError": "HL005",
    "MonitorError": "HL006",
}


@dataclass(frozen=True)
class Key:
    """A name under which values were logged."""

    key: str
    hook: str
    stage: str
    level: str


@dataclass(frozen=True)
class Monitor:
    """A callback or setting that decides on `key`. `fed_by` is None if it did not get a value."""

    watcher: str
    key: str
    fed_by: Key | None


@dataclass(frozen=True)
class Fault:
    """An error spoils the real run; a warning may. `place` is `file:line` in the user's code."""

    code: str
    message: str
    fix: str
    severity: str = "error"
    place: str | None = None


@dataclass
class Run:
    """One call of a framework's `fit`, `test` or the like."""

    framework: str
    call: str
    model: str
    finished: bool = False
    epochs: int = 0
    steps: int = 0
    keys: list[Key] = field(default_factory=list)
    monitors: list[Monitor] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._keys_by_name: dict[str, list[Key]] = {}

    def add_keys(self, names: Iterable[str], hook: str, stage: str, level: str) -> None:
        for name in names:
            key = Key(str(name), hook, stage, level)
            namesakes = self._keys_by_name.setdefault(key.key, [])
            if key not in namesakes:
                namesakes.append(key)
                self.keys.append(key)

    def add_fault(self, fault: Fault) -> None:
        """Keep the first fault of a kind at one place: its text may show a changing value."""
        identity = (fault.code, fault.place or fault.message)
        if all((old.code, old.place or old.message) != identity for old in self.faults):
            self.faults.append(fault)

    def add_error(self, error: HookLogError) -> None:
        """Keep one of hooklog's errors, raised by the line that the user's code is at."""
        message, _, fix = str(error).partition("\n")
        code = _CODES.get(type(error).__name__, "HL010")
        self.add_fault(Fault(code, message, fix, place=call_site()))

    def find(self, name: str) -> Key | None:
        """The key of this name that was added last."""
        return self._keys_by_name[name][-1] if name in self._keys_by_name else None

    def not_seen(self, subject: str, key: str, known: Iterable[str]) -> Fault:
        """The fault of a monitor whose key did not come in this short run."""
        hint = did_you_mean(key, known)
        return Fault(
            "HL006",
            f"{subject} `{key}`, which was not seen in the dry run.{hint}",
            "Name a key of the table, or log this one. If it is only logged later in the run, "
            "check that with more --epochs or --batches.",
        )


def call_site() -> str:
    """The `file:line` of the user's code that is running."""
    return relative(Reporter(packages=_FRAMEWORKS).call_site()[0])


def relative(path: str) -> str:
    """`path`, from the folder in which the command was started if it lies there."""
    return path.removeprefix(f"{_START}{os.sep}")


@dataclass
class Session:
    """The dry run, as one process of the user's command sees it."""

    folder: Path
    batches: int
    epochs: int
    run: Run | None = None
    has_run: bool = False

    @contextmanager
    def observe(self, framework: str, call: str, model: object) -> Iterator[Run]:
        """A context for one run. Its file tells of it even if the process is killed."""
        run, outer = Run(framework, call, type(model).__name__), self.run
        file = self.folder / f"run-{time.time_ns()}-{os.getpid()}.json"
        file.write_text(json.dumps(asdict(run)), encoding="utf-8")
        self.run, self.has_run = run, True
        try:
            yield run
            run.finished = True
        finally:
            self.run = outer
            file.write_text(json.dumps(asdict(run)), encoding="utf-8")

    def to_write(self, path: Any) -> Any:
        """The place in the temporary folder that stands for `path`."""
        if not isinstance(path, str | os.PathLike):
            return path
        copy = self._copy_of(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return str(copy)

    def to_read(self, path: Any) -> Any:
        """What the dry run wrote in place of `path`, or else `path`."""
        if not isinstance(path, str | os.PathLike):
            return path
        copy = self._copy_of(path)
        was_written = copy.is_file() or any(file.is_file() for file in copy.glob("*"))
        return str(copy) if was_written else path

    def _copy_of(self, path: "str | os.PathLike[str]") -> Path:
        real = Path(os.path.abspath(os.path.expanduser(path)))
        if real.is_relative_to(self.folder):
            return real
        return self.folder / "files" / real.relative_to(real.anchor)
