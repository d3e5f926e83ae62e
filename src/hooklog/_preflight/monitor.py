"""A monitor of any framework, and the findings for one that does not get its key."""

from collections.abc import Iterable
from dataclasses import dataclass

from hooklog._check.finding import NO_PLACE, Finding
from hooklog._core.text import did_you_mean


@dataclass(frozen=True)
class LiveMonitor:
    """A part of a run, called `watcher` in messages, that needs the value of `key`."""

    watcher: str
    key: str
    strict: bool = True  # without its key it raises, or never saves
    verb: str = "monitors"

    def fault(self, why: str, fix: str, *, certain: bool = True, code: str = "HL006") -> Finding:
        """The finding whose message goes on with `why` after the key."""
        message = f"{self.watcher} {self.verb} `{self.key}`, {why}"
        return Finding(code, NO_PLACE, message, fix, certain=certain and self.strict)

    def not_seen(self, names: Iterable[str]) -> Finding:
        """The finding for a key that is not among the `names` that a dry run saw."""
        return self.fault(
            f"which was not seen in the dry run.{did_you_mean(self.key, names)}",
            "Use one of the keys above, or log this one. If it is only logged later in the run, "
            "try more --epochs or --batches.",
        )
