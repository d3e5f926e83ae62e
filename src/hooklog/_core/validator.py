"""The verdict on one call to `log()`."""

import threading
from contextlib import AbstractContextManager
from typing import Any

from hooklog._core.errors import (
    HookLogError,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    RuleError,
    UnknownHookError,
)
from hooklog._core.levels import NOWHERE, Levels
from hooklog._core.registry import Registry
from hooklog._core.reporter import OnViolation as OnViolation
from hooklog._core.reporter import Reporter
from hooklog._core.rule import Hook, hook_name


class Validator:
    """Fills in and checks `on_step` and `on_epoch`, and knows which hook is running.

    With `on_violation="warn"`, a fault is one warning for each call site. It points at the
    validator's caller, or with `stacklevel=2` at the caller of the trainer's `log`.
    """

    def __init__(
        self, registry: Registry, *, on_violation: OnViolation = "raise", stacklevel: int = 1
    ) -> None:
        if not isinstance(registry, Registry):
            raise RuleError(
                f"{registry!r:.80} is no Registry. Pass Registry(rules), Registry.preset(name) "
                "or Registry.load(path)."
            )
        if on_violation not in ("raise", "warn"):
            raise RuleError(f'on_violation is "raise" or "warn", not {on_violation!r}.')
        self.registry = registry
        self.on_violation = on_violation
        self._verdicts = registry._verdicts
        self._warn = self.reporter = Reporter(on_violation, stacklevel=stacklevel)
        self._thread = _Thread()

    def resolve(
        self, hook: Hook, on_step: bool | None = None, on_epoch: bool | None = None
    ) -> Levels:
        """Fill each None with the hook's default, and check both options."""
        try:
            return self._verdicts[hook][on_step][on_epoch]
        except (KeyError, TypeError):
            pass
        return self._resolve_slowly(hook, on_step, on_epoch)

    def resolve_current(self, on_step: bool | None = None, on_epoch: bool | None = None) -> Levels:
        """`resolve` for the current hook."""
        try:
            return self._verdicts[self._thread.hooks[-1]][on_step][on_epoch]
        except (KeyError, TypeError):
            pass
        return self._resolve_slowly(self.current, on_step, on_epoch)

    def hook(self, name: Hook) -> AbstractContextManager[None, None]:
        """A context in which `name` is the current hook. Entering it never raises."""
        return _Scope(self._thread, name if type(name) is str else hook_name(name))

    @property
    def current(self) -> str | None:
        """The name of the hook that this thread is in."""
        return self._thread.hooks[-1]

    def can_log(self, hook: Hook | None = None) -> bool:
        """Whether `hook`, or the current hook, may log at all. False for an unknown one."""
        return bool(self._verdicts.get(self.current if hook is None else hook_name(hook)))

    def _resolve_slowly(self, hook: Hook | None, on_step: object, on_epoch: object) -> Levels:
        levels, error = self.judge(hook, on_step, on_epoch)
        if error is not None:
            self._report(error, f"Going on with on_step={levels[0]}, on_epoch={levels[1]}.")
        return levels

    def judge(
        self, hook: Hook | None, on_step: object = None, on_epoch: object = None
    ) -> tuple[Levels, HookLogError | None]:
        """The levels to go on with, and the call's first fault if it has one."""
        if hook is None:
            return NOWHERE, NoActiveHookError()
        name = hook_name(hook)
        if not isinstance(name, str) or name not in self._verdicts:
            return NOWHERE, UnknownHookError(name, self.registry)
        rule = self.registry[name]
        if not rule.allowed_on_step:
            return NOWHERE, LoggingForbiddenError(name, rule.reason, rule.instead)
        error: HookLogError | None = None
        chosen: list[bool | None] = []
        for option, given, allowed in (
            ("on_step", _as_bool(on_step), rule.allowed_on_step),
            ("on_epoch", _as_bool(on_epoch), rule.allowed_on_epoch),
        ):
            if given is not None and not (isinstance(given, bool) and given in allowed):
                error = error or LevelNotAllowedError(name, option, given, allowed)
                given = None
            chosen.append(given)
        return self._verdicts[name][chosen[0]][chosen[1]], error

    def _report(self, error: HookLogError, outcome: str) -> None:
        self.reporter.on_violation = self.on_violation
        self.reporter.report(error, outcome)

    _judge = judge

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_verdicts", "_thread")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _verdicts=state["registry"]._verdicts, _thread=_Thread())


def _as_bool(value: object) -> Any:
    """The bool that `value` equals, else `value`."""
    if value is None or isinstance(value, bool):
        return value
    try:
        return next((choice for choice in (True, False) if value == choice), value)
    except (TypeError, ValueError, RuntimeError):  # an array has no one truth value
        return value


class _Thread(threading.local):
    """The open hooks, innermost last. Not a ContextVar, which torch.compile cannot trace."""

    def __init__(self) -> None:
        self.hooks: list[str | None] = [None]


class _Scope:
    __slots__ = ("_name", "_thread")

    def __init__(self, thread: _Thread, name: str) -> None:
        self._thread = thread
        self._name = name

    def __enter__(self) -> None:
        self._thread.hooks.append(self._name)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._thread.hooks.pop()
