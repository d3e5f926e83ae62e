"""Watching an epoch value, for checkpoints and early stopping."""

import math
from dataclasses import dataclass
from typing import Literal

from hooklog._logbook.record import Record

Mode = Literal["min", "max"]
Target = tuple[str, str, Mode]  # a monitor's stage, key and mode


@dataclass
class Progress:
    """What is saved of a monitor."""

    best: float | None = None
    improved: bool = False
    waited: int = 0  # epoch values in a row with no improvement
    seen: bool = False  # in the epoch under way

    def update(self, value: float, mode: Mode) -> None:
        if self.best is None:
            self.improved = not math.isnan(value)
        else:
            self.improved = value < self.best if mode == "min" else value > self.best
        self.best = value if self.improved else self.best
        self.waited = 0 if self.improved else self.waited + 1
        self.seen = True


class Monitor:
    """Follows the epoch values of one key. `Logbook.monitor` makes it.

    Attributes:
        key: The key.
        stage: The stage whose epoch values it follows.
    """

    def __init__(self, monitors: "Monitors", target: Target, patience: int | None) -> None:
        self.stage, self.key, _ = target
        self._monitors, self._target, self._patience = monitors, target, patience

    @property
    def _progress(self) -> Progress:
        return self._monitors.progress[self._target]

    @property
    def best(self) -> float | None:
        """The best value so far, or None before the first. NaN is never the best."""
        return self._progress.best

    @property
    def improved(self) -> bool:
        """Whether the latest value was better than all before it."""
        return self._progress.improved

    @property
    def should_stop(self) -> bool:
        """Whether the last `patience` values have all brought no improvement."""
        return self._patience is not None and self._progress.waited >= max(self._patience, 1)

    def __repr__(self) -> str:
        return f"<Monitor of {self.key!r} in {self.stage!r}: best={self.best}>"


class Monitors:
    """A logbook's monitors. Those with the same target share their progress."""

    def __init__(self) -> None:
        self.all: list[Monitor] = []
        self._targets: dict[Target, None] = {}
        # It also has those of a loaded state, which `add` may be asked for later.
        self.progress: dict[Target, Progress] = {}

    def add(self, target: Target, patience: int | None) -> Monitor:
        self._targets[target] = None
        self.progress.setdefault(target, Progress())
        self.all.append(Monitor(self, target, patience))
        return self.all[-1]

    def load(self, progress: dict[Target, Progress]) -> None:
        self.progress = {target: Progress() for target in self._targets} | progress

    def update(self, record: Record) -> None:
        """Take in the values of an epoch record."""
        for stage, key, mode in self._targets:
            value = record.values.get(key, record.values.get(f"{key}_epoch"))
            if stage == record.stage and value is not None:
                self.progress[stage, key, mode].update(value, mode)

    def end_epoch(self, stage: str) -> list[str]:
        """Return the monitored keys of `stage` that had no value in the epoch that has ended."""
        missing = []
        for target in self._targets:
            if target[0] == stage:
                progress = self.progress[target]
                if not progress.seen:
                    missing.append(target[1])
                    progress.improved = False
                progress.seen = False
        return missing
