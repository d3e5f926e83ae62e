"""Watching an epoch value, for checkpoints and early stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from hooklog._core.text import printable
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.record import Record

Mode = Literal["min", "max"]
StepAndEpoch = tuple[int, int]


class Target(NamedTuple):
    """What a monitor follows, and what it takes for an improvement."""

    stage: str
    key: str
    mode: Mode
    min_delta: float


@dataclass
class Progress:
    """What is saved of a monitor."""

    best: float | None = None
    improved: bool = False
    waited: int = 0  # epoch values in a row with no improvement
    seen: bool = False  # in the epoch under way
    best_at: StepAndEpoch | None = None
    last_at: StepAndEpoch | None = None
    last: float | None = None

    def update(self, value: float, place: StepAndEpoch, mode: Mode, min_delta: float) -> None:
        if self.best is None:
            self.improved = not math.isnan(value)
        else:
            gain = self.best - value if mode == "min" else value - self.best
            self.improved = gain > min_delta
        if self.improved:
            self.best = value
            self.best_at = place
        self.waited = 0 if self.improved else self.waited + 1
        # A loop that counts no steps stays at the start, so there only a first value can repeat.
        stands_still = place == (0, 0) and self.last is not None
        self.last = value
        self.last_at = None if stands_still else place


class Monitor:
    """Follows the epoch values of one key. `Logbook.monitor` makes it.

    Attributes:
        key: The key.
        stage: The stage whose epoch values it follows.
        mode: Whether less (`"min"`) or more (`"max"`) is better.
    """

    def __init__(self, monitors: "Monitors", target: Target, patience: int | None) -> None:
        self.stage, self.key, self.mode, _ = target
        self._monitors = monitors
        self._target = target
        self._patience = patience

    @property
    def _progress(self) -> Progress:
        if self._monitors.before_read is not None:
            self._monitors.before_read()
        return self._monitors.progress[self._target]

    @property
    def best(self) -> float | None:
        """The best value so far, or None before the first. NaN is never the best."""
        return self._progress.best

    @property
    def best_step(self) -> int | None:
        """The step of the record that had the best value, or None."""
        place = self._progress.best_at
        return None if place is None else place[0]

    @property
    def best_epoch(self) -> int | None:
        """The training epoch of the record that had the best value, or None."""
        place = self._progress.best_at
        return None if place is None else place[1]

    @property
    def improved(self) -> bool:
        """Whether the latest value beat the best before it, by more than `min_delta`."""
        return self._progress.improved

    @property
    def should_stop(self) -> bool:
        """Whether the last `patience` values have all brought no improvement.

        Raises:
            LogbookStateError: The other ranks have not had this rank's values, and would go on.
        """
        waited = self._progress.waited
        if self._patience is None:
            return False
        if self._target in self._monitors.of_this_rank:
            raise LogbookStateError(
                f"The monitor of `{printable(self.key)}` has values that other ranks lack, so "
                "`should_stop` would stop only some, and the rest would hang.\nRun stage "
                f"`{printable(self.stage)}` on every rank of the group without sync=False. A rank "
                "may log nothing in it."
            )
        return waited >= max(self._patience, 1)

    def __repr__(self) -> str:
        best = self._monitors.progress[self._target].best
        return f"<Monitor of {self.key!r} in {self.stage!r}: best={best}>"


class Monitors:
    """A logbook's monitors. Those with the same target share their progress.

    Attributes:
        progress: It also has the targets of a loaded state, which `add` may be asked for later.
        of_this_rank: The targets that have had a value that the other ranks have not.
        before_read: It brings them up to date, by ending the loops that have been left.
    """

    def __init__(self) -> None:
        self.all: list[Monitor] = []
        self._targets: dict[Target, None] = {}
        self.progress: dict[Target, Progress] = {}
        self.of_this_rank: set[Target] = set()
        self.before_read: Callable[[], object] | None = None
        self._just_loaded: set[Target] = set()

    def add(self, target: Target, patience: int | None) -> Monitor:
        self._targets[target] = None
        self._start(target)
        self.all.append(Monitor(self, target, patience))
        return self.all[-1]

    def load(self, progress: dict[Target, Progress]) -> None:
        self.progress = progress
        self._just_loaded = set(progress)
        for target in self._targets:
            self._start(target)

    def _start(self, target: Target) -> None:
        """Give `target` its progress: that of a saved one with another min_delta, or a new one."""
        if target not in self.progress:
            self.progress[target] = Progress()
            for saved in self._just_loaded:
                if saved._replace(min_delta=target.min_delta) == target:
                    self.progress[target] = replace(self.progress[saved])
                    self._just_loaded.add(target)
                    return

    def update(self, record: Record, is_of_this_rank: bool) -> None:
        """Take in the values of an epoch record."""
        place = record.step, record.epoch
        for target in self._targets:
            stage, key, mode, min_delta = target
            value = record.values.get(key, record.values.get(f"{key}_epoch"))
            if stage != record.stage or value is None:
                continue
            progress = self.progress[target]
            # After a resume, the last evaluation may run again with no training in between.
            is_same = place == progress.last_at and (place != (0, 0) or value == progress.last)
            if not (target in self._just_loaded and is_same):
                progress.update(value, place, mode, min_delta)
            progress.seen = True
            self._just_loaded.discard(target)
            if is_of_this_rank:
                self.of_this_rank.add(target)

    def end_epoch(self, stage: str) -> list[str]:
        """Return the monitored keys of `stage` that had no value in the epoch that has ended."""
        missing = []
        for target in self._targets:
            if target.stage == stage:
                progress = self.progress[target]
                if not progress.seen:
                    missing.append(target.key)
                    progress.improved = False
                progress.seen = False
        return missing
