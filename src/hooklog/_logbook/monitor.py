"""Watching an epoch value, for checkpoints and early stopping."""

import math
from dataclasses import dataclass
from typing import Literal

Mode = Literal["min", "max"]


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

    def __init__(self, key: str, stage: str, patience: int | None, progress: Progress) -> None:
        self.key, self.stage = key, stage
        self._patience = patience
        self._progress = progress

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
