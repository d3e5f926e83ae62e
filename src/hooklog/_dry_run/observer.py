"""Collects the keys, monitors and faults of one run, for any framework."""

import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any
from unittest import mock

from typing_extensions import Self

from hooklog._check.finding import Finding
from hooklog._core.errors import HookLogError, message_and_fix
from hooklog._core.reporter import Reporter
from hooklog._dry_run.patching import Function, wrap
from hooklog._dry_run.results import Fault, Feed, Run, SeenKey
from hooklog._dry_run.session import Session
from hooklog._preflight.monitor import LiveMonitor

_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers", "keras", "torch")
_CODES = {
    "LoggingForbiddenError": "HL001",
    "NoActiveHookError": "HL001",
    "UnknownHookError": "HL001",
    "LevelNotAllowedError": "HL002",
    "KeyConflictError": "HL005",
    "MonitorError": "HL006",
}


class Observer:
    """A context for one run. It leaves a file that tells of the run, even if that is killed."""

    def __init__(self, session: Session, framework: str, call: str, model: object) -> None:
        self.session, self.run = session, Run(framework, call, type(model).__name__)
        self.keys: dict[str, SeenKey] = {}  # the latest of each name
        self._file = session.folder / f"run-{time.time_ns()}-{os.getpid()}.json"
        self._faults: dict[tuple[str, ...], Fault] = {}
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self.session.has_run = True
        self.override(self.session, observer=self)
        self._save()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.run.finished |= error is None
        self._undo.close()
        self._save()

    @classmethod
    def intercept(cls, session: Session, owner: object, name: str) -> None:
        """During a run of this class, hand calls of `owner.name` to its method of that name."""

        @wrap(owner, name)
        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(session.observer, cls):
                return getattr(session.observer, name)(original, *args, **kwargs)
            return original(*args, **kwargs)

    def override(self, owner: object, **values: Any) -> None:
        """Give `owner` these attributes until the run ends."""
        self._undo.enter_context(mock.patch.multiple(owner, create=True, **values))

    def add_keys(self, names: Iterable[object], hook: str, stage: str, level: str) -> None:
        """Note that values were logged under these names."""
        for name in map(str, names):
            self.keys[name] = SeenKey(name, hook, stage, level)
            self.run.keys.append(self.keys[name])

    def add_monitor(
        self, monitor: LiveMonitor, fed_by: SeenKey | None, finding: Finding | None
    ) -> None:
        """Note a monitor, the key that it got, and its fault."""
        self.run.monitors.append(Feed(monitor.watcher, monitor.key, fed_by))
        if finding:
            self.add_fault(finding.code, finding.message, finding.fix, finding.certain)

    def add_fault(
        self, code: str, message: str, fix: str, certain: bool = True, place: str | None = None
    ) -> None:
        """Keep the first fault of a kind, place and key: its text may show a changing value."""
        shown = place and place.removeprefix(f"{self.session.start}{os.sep}")
        fault = Fault(code, message, fix, "error" if certain else "warning", shown)
        self._faults.setdefault((code, place or message, *re.findall("`.*?`", message)[:1]), fault)

    def add_warnings(self, findings: Iterable[Finding]) -> None:
        """Note what the source shows, unless the run has shown that kind of fault on that line."""
        shown = {identity[:2] for identity in self._faults}
        for it in findings:
            place = f"{it.place.path}:{it.place.line}" if it.place.path else None
            if (it.code, place) not in shown:
                self.add_fault(it.code, it.message, it.fix, False, place)

    def add_error(self, error: HookLogError) -> None:
        """Note one of hooklog's errors, raised by the line that the user's code is at."""
        message, fix = message_and_fix(error)
        self.add_fault(_CODES.get(type(error).__name__, "HL010"), message, fix, place=call_site())

    def _save(self) -> None:
        self.run.keys, self.run.faults = [*dict.fromkeys(self.run.keys)], [*self._faults.values()]
        self._file.write_text(json.dumps(asdict(self.run)), encoding="utf-8")


def call_site() -> str:
    """The `file:line` of the user's code that is running."""
    return Reporter(packages=_FRAMEWORKS).call_site()[0]
