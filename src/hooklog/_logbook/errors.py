"""The logbook's errors."""

from collections.abc import Iterable

from hooklog._core.errors import HookLogError
from hooklog._core.text import did_you_mean, nearest, printable


class InvalidLogError(HookLogError, ValueError):
    """An argument cannot be logged. `option` names the argument."""

    def __init__(self, key: object, option: str, problem: str) -> None:
        self.key = key
        self.option = option
        super().__init__(problem if key is None else f"Cannot log `{printable(key)}`: {problem}")


class KeyConflictError(HookLogError):
    """Two calls in one stage would write to one `key`.

    `option` names what differs, and `places` has the hook and the line of each.
    """

    def __init__(self, key: str, option: str, places: tuple[str, str], message: str) -> None:
        self.key = key
        self.option = option
        self.places = places
        super().__init__(message)


class LogbookStateError(HookLogError, RuntimeError):
    """The call is sound, but not now: the logbook is closed, say, or the ranks are out of step."""


class UnknownKeyError(HookLogError, KeyError):
    """No value has been delivered under `key`. `near` has the keys that look like it."""

    def __init__(
        self, key: str, known: Iterable[str], stage: str | None = None, *, monitored: bool = False
    ) -> None:
        self.key = key
        self.near = nearest(str(key), known)
        where = f" in stage `{printable(stage)}`" if stage else ""
        if monitored:
            problem = (
                f"An epoch{where} ended without a value of `{printable(key)}` for its monitor."
            )
            fix = "Log it in each epoch, with on_epoch=True, or monitor another key."
        else:
            problem = f"No value of `{printable(key)}` has been delivered{where}."
            fix = (
                "A value arrives when its step, window or epoch ends, and an epoch value also at "
                "flush(). Until then, peek() has a key that has been logged."
            )
        others = [other for other in self.near if other != key]
        super().__init__(f"{problem}{did_you_mean(str(key), others)}\n{fix}")

    __str__ = Exception.__str__  # KeyError's own would put the message in quotes


def listed(names: Iterable[str]) -> str:
    """Return up to ten of `names`, quoted for a message."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - 10} more" if len(unique) > 10 else ""
    return ", ".join(f"`{printable(name)}`" for name in unique[:10]) + more
