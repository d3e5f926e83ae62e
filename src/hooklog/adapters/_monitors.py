"""The error for a monitored key that never comes."""

from collections.abc import Iterable

from hooklog._core.errors import HookLogError
from hooklog._core.text import did_you_mean, nearest, printable


class MonitorError(HookLogError):
    """`watcher`, a callback or a setting, decides on a key that the run does not log."""

    def __init__(self, watcher: str, key: str, known: Iterable[str], why: str) -> None:
        keys = sorted(known)
        self.key, self.near = key, nearest(key, keys)
        listed = printable(f" The keys are {', '.join(keys[:20])}.") if keys else ""
        super().__init__(
            printable(f"{watcher} monitors `{key}`, {why}.")
            + f"{did_you_mean(key, keys) or listed}\nMonitor a key that is logged, or log this one."
        )
