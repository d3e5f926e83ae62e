"""Collects the keys, monitors and faults of one run, for any framework."""

import json
import os
import re
import time
import traceback
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any
from unittest import mock

from packaging.version import Version
from typing_extensions import Self

from hooklog._core.errors import HookLogError, message_and_fix
from hooklog._core.monitors import Logged, MonitorError, Obstacle, Watch, judge_monitor
from hooklog._core.reporter import Reporter
from hooklog._dry_run.patching import Function, intercept
from hooklog._dry_run.results import Fault, Feed, ObservedRun, SeenKey
from hooklog._dry_run.session import Session
from hooklog._logbook.errors import UnknownKeyError

_FRAMEWORKS = ["lightning", "pytorch_lightning", "transformers", "keras", "torch"]
_FRAMEWORKS += ["lightning_fabric", "ignite", "accelerate"]
_CODES = {
    "LoggingForbiddenError": "HL001",
    "NoActiveHookError": "HL001",
    "UnknownHookError": "HL001",
    "LevelNotAllowedError": "HL002",
    "KeyConflictError": "HL005",
    "UnknownKeyError": "HL006",
}
# Each framework raises plain errors, so its module or its words have to tell what one is about.
_OF_A_MONITOR = re.compile(
    r"\bmonitor|early_?stopping|(?<!\w)model_?checkpoint|plateau|(for|load)_best_model", re.I
)

NOT_SEEN = Obstacle(
    "which was not seen in the dry run",
    "Use one of the keys above, or log this one. If it is only logged later in the run, "
    "try more --epochs or --batches.",
)


class Observer:
    """A context for one run. It saves the run at both ends, so a killed run is reported too."""

    def __init__(self, session: Session, framework: str, call: str, model: str) -> None:
        self.session = session
        self.run = ObservedRun(framework, call, model)
        self.keys: dict[str, SeenKey] = {}  # the latest of each name
        self.steps_in_epoch = 0
        self._file = session.folder / f"run-{time.time_ns()}-{os.getpid()}.json"
        self._faults: dict[tuple[str, ...], Fault] = {}
        self._missed: dict[str, Fault] = {}  # missing keys that no judged monitor has reported
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self.session.has_run = True
        self.override(self.session, observer=self)
        self._save()
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        was_refused = error is not None and self.add_refusal(error)
        if error is None or was_refused or isinstance(error, Stop):
            self.run.finished = True
        self._undo.close()
        self._save()
        if was_refused:
            raise Stop from None

    @classmethod
    def intercept(cls, session: Session, owner: object, name: str) -> None:
        """During a run of this class, hand calls of `owner.name` to its method of that name."""

        @intercept(owner, name)
        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(session.observer, cls):
                return getattr(session.observer, name)(original, *args, **kwargs)
            return original(*args, **kwargs)

    def override(self, owner: object, **values: Any) -> None:
        """Give `owner` these attributes until the run ends."""
        self._undo.enter_context(mock.patch.multiple(owner, create=True, **values))

    def start_epoch(self, *_: object, **__: object) -> None:
        """Note that a training epoch begins. It counts from its first step."""
        self.steps_in_epoch = 0

    def count_step(self, *_: object, **__: object) -> None:
        """Note a training step."""
        if self.steps_in_epoch == 0:
            self.run.epochs += 1
        self.run.steps += 1
        self.steps_in_epoch += 1

    def add_keys(self, names: Iterable[object], hook: str, stage: str, level: str) -> None:
        """Note that values were logged under these names."""
        for name in map(str, names):
            self.keys[name] = SeenKey(name, hook, stage, level)
            self.run.keys.append(self.keys[name])

    def add_monitor(
        self,
        watch: Watch,
        logged: Iterable[Logged],
        others: Sequence[Watch],
        seen: SeenKey | None,
        absent: Obstacle = NOT_SEEN,
    ) -> None:
        """Have a monitor judged. `seen` is the key that gave it a value, if one did."""
        self.run.monitors.append(Feed(watch.watcher, watch.key, seen))
        for fault in judge_monitor(watch, logged, others, absent).faults:
            self.add_fault(fault.code, *message_and_fix(fault), certain=fault.certain)
            if fault.code == "HL006":
                self._missed.pop(watch.key, None)

    def add_fault(
        self, code: str, message: str, fix: str, *, certain: bool = True, place: str | None = None
    ) -> None:
        """Keep the first fault of a kind, place and key: its text may show a changing value."""
        severity = "error" if certain else "warning"
        fault = Fault(code, message, fix, severity, place and self.shown(place))
        first_quoted = re.findall("`.*?`", message)[:1]
        self._faults.setdefault((code, place or message, *first_quoted), fault)

    def add_error(self, error: HookLogError, certain: bool = True) -> None:
        """Note one of hooklog's errors, raised by the line that the user's code is at."""
        code = getattr(error, "code", None) or _CODES.get(type(error).__name__, "HL010")
        message, fix = message_and_fix(error)
        if isinstance(error, MonitorError | UnknownKeyError) and code == "HL006":
            severity = "error" if certain else "warning"
            self._missed.setdefault(error.key, Fault(code, message, fix, severity))
        else:
            self.add_fault(code, message, fix, certain=certain, place=call_site())

    def add_refusal(self, error: BaseException) -> bool:
        """Note `error` and return True, if it is the framework refusing a monitor's settings."""
        if not _is_refusal(error):
            return False
        text = " ".join(str(error).split())
        message = f"{self.run.framework} refuses a monitor's settings: {text}"
        fix = "Change them as it says: the real run would stop here."
        self.add_fault("HL006", message, fix, place=call_site())
        return True

    def shown(self, place: str) -> str:
        """A `file:line` as the report gives it."""
        return place.removeprefix(f"{self.session.start}{os.sep}")

    def _save(self) -> None:
        self.run.faults = [*self._faults.values(), *self._missed.values()]
        self.run.keys = [*dict.fromkeys(self.run.keys)]
        draft = self._file.with_suffix(".draft")  # a rank may be killed at any time
        draft.write_text(json.dumps(asdict(self.run)), encoding="utf-8")
        draft.replace(self._file)


class Stop(SystemExit):
    """Ends the script without a failure, once the dry run has seen all that it can."""


def _is_refusal(error: BaseException) -> bool:
    """Whether a framework's own `raise` or `assert` objects to a monitor's settings."""
    if type(error).__name__ not in ("ValueError", "AssertionError", "MisconfigurationException"):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = str(frame.f_globals.get("__name__"))
    return module.split(".")[0] in _FRAMEWORKS and bool(_OF_A_MONITOR.search(f"{module} {error}"))


def catch_refusals(session: Session, framework: str, owner: type, name: str = "__init__") -> None:
    """Make a fault of what `owner.name` refuses, also before any run has begun."""

    @intercept(owner, name)
    def call(original: Function, made: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(made, *args, **kwargs)
        except Exception as error:
            if not _is_refusal(error):
                raise
            with Observer(session, framework, "setup", type(made).__name__):
                raise


def refuse_if_older(package: Any, oldest: str, owner: object) -> bool:
    """Whether `package` is too old to be cut short. Then `owner.fit` stops the script."""
    if Version(package.__version__) >= Version(oldest):
        return False

    @intercept(owner, "fit")
    def fit(*_: object, **__: object) -> None:
        needed = f"{package.__name__} {oldest} or newer"
        raise SystemExit(f"hooklog: the dry run needs {needed}, but found {package.__version__}.")

    return True


def call_site() -> str:
    """The `file:line` of the user's code that is running."""
    return Reporter(packages=_FRAMEWORKS).call_site()[0]
