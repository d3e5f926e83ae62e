"""A monitor of any framework, and the findings for one that does not get its key."""

from collections.abc import Iterable
from dataclasses import dataclass

from hooklog._check.codes import hl006_missing_key
from hooklog._check.finding import Finding
from hooklog._check.readers.live_run import NO_PLACE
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

    def not_logged(self, names: Iterable[str], *, certain: bool = True) -> Finding:
        """The finding for a key that is not among the `names` that the source logs."""
        subject = f"{self.watcher} {self.verb}"
        message, fix = hl006_missing_key.text(subject, self.key, names, certain)
        fix = fix if self.verb == "monitors" else "Use a key that is logged, or log this one."
        return Finding("HL006", NO_PLACE, message, fix, certain=certain and self.strict)

    def not_seen(self, names: Iterable[str]) -> Finding:
        """The finding for a key that is not among the `names` that a dry run saw."""
        return self.fault(
            f"which was not seen in the dry run.{did_you_mean(self.key, names)}",
            "Use one of the keys above, or log this one. If it is only logged later in the run, "
            "try more --epochs or --batches.",
        )
