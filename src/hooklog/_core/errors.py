"""The errors. Each message says what happened, why, and what to write instead."""

from collections.abc import Iterable
from typing import Any

from hooklog._core.text import did_you_mean, printable


class HookLogError(Exception):
    """The base of every error that hooklog raises."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would call a subclass's __init__ with the finished message.
        return _rebuild, (type(self), self.args), self.__dict__


def _rebuild(cls: type[HookLogError], args: tuple[object, ...]) -> HookLogError:
    error = cls.__new__(cls)
    error.args = args
    return error


def message_and_fix(error: HookLogError) -> tuple[str, str]:
    """Return the two parts of an error: its first line says what is wrong, the rest what to do."""
    message, _, fix = str(error).partition("\n")
    return message, fix


class HookLogWarning(UserWarning):
    """A fault that did not stop the run."""


class RuleError(HookLogError, ValueError):
    """A bad rule, stage, registration, preset name or rule file. `path` and `key` say where."""

    def __init__(self, problem: str, path: object = None, key: str | None = None) -> None:
        self.path = None if path is None else str(path)
        self.key, self.problem = key, problem
        super().__init__(": ".join(printable(part) for part in (path, key, problem) if part))


class UnknownHookError(HookLogError, RuntimeError):
    """`hook` is not registered."""

    def __init__(self, hook: str, known: Iterable[str] = ()) -> None:
        self.hook = hook
        super().__init__(
            f"log() was called in `{printable(hook)}`, which has no rule."
            f"{did_you_mean(str(hook), known)}\n"
            f"If it is a hook of your own, add it: registry.register({hook!r}, Rule.epoch_only())."
        )


class LoggingForbiddenError(HookLogError):
    """`hook` may not log, because of `reason`. `instead` names a hook that may, or is None."""

    def __init__(self, hook: str, reason: str = "", instead: str | None = None) -> None:
        self.hook, self.reason, self.instead = hook, reason, instead
        why = printable(reason).rstrip(".") or "its rule forbids it"
        fix = (
            f"Log it in `{printable(instead)}` instead."
            if instead
            else "Move the call to a hook that may log, or write to your logger directly."
        )
        super().__init__(f"log() is not allowed in `{printable(hook)}`: {why}.\n{fix}")


class LevelNotAllowedError(HookLogError):
    """`option`, which is `on_step` or `on_epoch`, has a `value` that is not `allowed` in `hook`."""

    def __init__(self, hook: str, option: str, value: object, allowed: tuple[bool, ...]) -> None:
        self.hook, self.option, self.value, self.allowed = hook, option, value, allowed
        level = option.removeprefix("on_")
        if not isinstance(value, bool):
            why = "it must be True, False or None"
        elif value:
            why = f"this hook has no {level} values"
        else:
            why = f"this hook always logs for the {level}"
        choices = " or ".join(f"{option}={choice}" for choice in allowed)
        super().__init__(
            f"log({option}={printable(repr(value))}) is not allowed in `{printable(hook)}`: {why}."
            f"\nPass {choices}, or leave it out."
        )


class NoActiveHookError(HookLogError):
    """No hook is running."""

    def __init__(self) -> None:
        super().__init__(
            "log() was called outside any hook, so no rule applies.\n"
            "Move the call into a hook, or open one: `with validator.hook(name):`."
        )
