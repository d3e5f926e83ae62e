"""Ending steps and epochs where the stages say that they end.

`StageTracker` works out where that is. This subclass lets the aggregator act there.
"""

import sys
from collections.abc import Callable
from typing import Any, cast

from hooklog._core.scope import HookScope
from hooklog._core.text import printable
from hooklog._core.tracker import OpenEpoch, StageTracker
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.values import is_compiling


class LogbookTracker(StageTracker):
    """Follows the hooks for a logbook. `end_step` stands in for the aggregator's own."""

    def __init__(self, aggregator: Aggregator, end_step: Callable[[], None] | None) -> None:
        super().__init__(aggregator.timeline.loop, aggregator.reporter)
        self._aggregator = aggregator
        self._end_step = end_step

    def open_epochs(self) -> Any:
        return self._aggregator.timeline.open

    def begin_epoch(self, stage: str, *, counts: bool) -> OpenEpoch:
        return self._aggregator.begin_epoch(stage, counts=counts)

    def end_step(self, epoch: Any) -> None:
        if self._end_step is not None and epoch is self._aggregator.timeline.current:
            self._end_step()
        else:
            self._aggregator.end_step(epoch)

    def reduce_epoch(self, epoch: Any) -> None:
        self._aggregator.deliver_epoch(epoch)

    def end_epoch(self, epoch: Any) -> None:
        self._aggregator.end_epoch(epoch)

    def enter(self, hook: str, stage: str | None) -> OpenEpoch | None:
        if is_compiling() and self._changes_nothing(hook, stage):
            return self.find(self.stage_of(hook, stage)) if hook in self.loop.places else None
        aggregator = self._aggregator
        with aggregator.lock:
            if (aggregator.closed or aggregator.origin.is_copy) and aggregator.refusal():
                return None
            # An `after` hook in a `finally` may be this rank's alone: close() delivers the rest.
            if hook in self.loop.after and sys.exc_info()[1] is not None:
                return None
            return super().enter(hook, stage)

    def leave(self, hook: str, epoch: OpenEpoch | None, failed: bool) -> None:
        if is_compiling() and (epoch is None or self._changes_nothing(hook, epoch.stage)):
            return
        with self._aggregator.lock:
            if failed:
                self._aggregator.stop_quick_path()
            if not self._aggregator.closed:
                super().leave(hook, epoch, failed)

    def note_manual_step(self) -> None:
        """Let a call of `end_step()` inside the hook that ends the step stand in for that hook."""
        epoch = self._aggregator.timeline.current
        hook = self.loop.step_ends.get(epoch.stage)
        if hook is None:
            return
        if hook in epoch.running:
            epoch.running = [other for other in epoch.running if other != hook]
        elif self._thread.just_left == (hook, epoch.stage):
            self._reporter.warn_once(
                f"end_step() follows `{printable(hook)}`, which has ended the step already, so "
                "each step counts twice.\nRemove the call, move it into that hook, or give the "
                "Stage ends_step=False."
            )

    def epoch_of(self, hook: str | None, scope: HookScope) -> Epoch | None:
        """Return the epoch of a value that is logged in `hook`, if that hook has a place.

        `scope` is the hook that is running. If it is another one, `log(hook=...)` named this one,
        which then opens its stage as entering it would.
        """
        self.catch_up(scope.name)
        if hook not in self.loop.places:
            return None
        is_running = scope.name == hook
        given_stage = scope.stage if is_running else None
        epoch = self.find(self.stage_of(hook, given_stage))
        if epoch is None or not (is_running or epoch is self.open_epochs()[-1]):
            self.start_over()  # naming a hook is not firing it again
            epoch = cast(Epoch, self.enter(hook, given_stage))
            epoch.running.remove(hook)
            if hook in self.loop.stages[epoch.stage].end:
                epoch.interrupted.append(hook)
        return cast(Epoch, epoch)

    def _changes_nothing(self, hook: str, stage: str | None) -> bool:
        """Whether compiled code, which cannot deliver, can run `hook` without a graph break."""
        if hook not in self.loop.places:
            return True
        stage = self.stage_of(hook, stage)
        if self.loop.places[hook][stage] != "step" or self.loop.ends_step(hook, stage):
            return False
        return self.find(stage) is self._aggregator.timeline.current
