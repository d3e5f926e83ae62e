"""Ending the steps and the epoch of one loop over `Logbook.steps`.

In a plain loop the iterator calls `begin`, then `begin_batch` and `end_batch` around each batch,
and `end_in_time` after the last. The rest is for three other ways:

- After a `break` or an exception it calls `leave`. That ends the last step and *parks* the epoch,
  and the logbook's next call ends it (see `loops`).
- A state is saved in a batch. `save` notes what the loop would do next, and in the resumed run
  `resume_loops` does that.
- A state is loaded in a batch, which `roll_back` follows.
"""

import math
import sys
import threading
from functools import partial
from typing import TYPE_CHECKING

from hooklog._core.text import printable
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.meetings import StillWaiting
from hooklog._logbook.errors import KeyConflictError, LogbookStateError
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.keys import STEPS_TIMING, Spec
from hooklog._logbook.save.state_format import SavedLoop
from hooklog._logbook.take_in.loops import LeftLoop

if TYPE_CHECKING:
    from hooklog._logbook.book import Logbook


class StepDriver:
    """Follows one loop. It ends steps and epochs by the logbook's methods, which adapters override.

    Attributes:
        depth: How many epochs are open in its batches.
        in_batch: Whether the user's code has a batch, and has not ended its step.
        is_last_batch: Whether that is the last, as far as a length tells.
        is_over: Whether the loop has ended, or been dropped.
    """

    def __init__(self, book: "Logbook", stage: str, *, accumulate: int, timing: bool) -> None:
        self.stage = stage
        self.thread = threading.get_ident()
        self.depth = 0
        self.in_batch = False
        self.is_last_batch = False
        self.is_over = False
        self._book = book
        self._aggregator = book._aggregator
        self._loops = self._aggregator.loops
        self._accumulate = accumulate
        self._timing = timing
        self._handling = sys.exc_info()[1]
        self._ends_steps = not self._aggregator.timeline.loop.stages  # or else the hooks do
        self._owns_epoch = False  # it has opened the epoch, and so has to end it
        self._was_rolled_back = False  # in this batch
        self._parked: Epoch | None = None
        # Of the step under way: the batches that are over, and the seconds spent waiting for
        # batches, of which some came before the epoch's clock began.
        self._batches = 0
        self._wait = 0.0
        self._wait_before_epoch = 0.0

    def begin(self) -> None:
        """Open an epoch of the stage, unless one is open or the hooks will."""
        aggregator = self._aggregator
        with aggregator.lock:
            timeline = aggregator.timeline
            stage = timeline.stage(self.stage)
            self._end_forgotten_loops(stage.is_training)
            is_open = bool(timeline.open) and timeline.current.stage == self.stage
            if self._ends_steps and not is_open:
                if stage.is_training and timeline.open and timeline.current.by_hand:
                    outer = timeline.current.stage
                    aggregator.reporter.warn_once(
                        f"This loop is of stage `{printable(self.stage)}`, inside an epoch of "
                        f"`{printable(outer)}`.\nIf it belongs to that epoch, pass its stage: "
                        f"steps(batches, {outer!r})."
                    )
                self._book.begin_epoch(self.stage)
                self._owns_epoch = True
            elif is_open and not timeline.current.tallies_at("step"):
                timeline.current.clock.restart("step")
            self._batches = stage.resumed_batches
            stage.resumed_batches = 0
            self.depth = len(timeline.open)
            self._loops.running[self.thread, self.stage] = self

    def _end_forgotten_loops(self, is_training: bool) -> None:
        """End those that must have been left, while a variable keeps their iterators alive."""
        for other in reversed(self._loops.deeper_than()):
            is_evaluation = not self._aggregator.timeline.stage(other.stage).is_training
            if other.stage == self.stage or (is_training and is_evaluation):
                self._loops.end(other.depth - 1)
                self._aggregator.reporter.warn_once(
                    f"A loop over stage `{printable(other.stage)}` was left, but ends only now, so "
                    "its results and monitors were out of date until here.\nKeep no variable that "
                    "holds its iterator, such as an enumerate() or a tqdm(), or put `with "
                    "book.epoch(...):` around the loop."
                )

    def begin_batch(self, wait: float) -> None:
        """Note that the user's code gets a batch, which took `wait` seconds to load."""
        self._wait += wait
        self.in_batch = True
        timeline = self._aggregator.timeline
        if self._ends_steps:
            timeline.current.forget_logged(self._aggregator.lock)
        elif timeline.current.stage != self.stage or not timeline.open:
            self._wait_before_epoch += wait  # a hook has yet to start the epoch's clock

    def end_batch(self) -> None:
        """Count the batch, and end the step if it has had enough."""
        if self._was_rolled_back:  # the batch's values have gone, unless it has logged since
            self._loops.end_left()
            self.in_batch = self.batch_has_run()
            self._was_rolled_back = False
        if self.in_batch and self._ends_steps:
            self._batches += 1
            if self._batches >= self._accumulate:
                self._end_step()
        self.in_batch = False

    def roll_back(self, saved: SavedLoop | None) -> None:
        """Go back to where the loop stood in a state that is loaded in a batch."""
        self._batches = saved["batches"] if saved and not saved["step_is_over"] else 0
        self._wait = 0.0
        self._was_rolled_back = True

    def on_step_end(self, epoch: Epoch, seconds: float) -> None:
        """Log the times of a step that ends, whoever ends it."""
        if self._timing:
            seconds += self._wait_before_epoch
            _log_step_times(self._aggregator, epoch, seconds, self._wait)
        self.in_batch = False
        self._batches = 0
        self._wait = self._wait_before_epoch = 0.0

    def batch_has_run(self) -> bool:
        """Return whether the batch has logged: a `break` may stand above its work or below."""
        epochs = self._aggregator.timeline.open
        is_open = self.in_batch and self._ends_steps and 0 < self.depth <= len(epochs)
        return is_open and epochs[self.depth - 1].has_logged()

    def leave(self) -> None:
        """After a `break` or an exception: end the last step. The next call ends the epoch."""
        aggregator = self._aggregator
        if self.is_over:
            return
        # The garbage collector may close an iterator anywhere, also in the midst of our own work.
        is_in_our_work = aggregator.lock._is_owned()  # type: ignore[attr-defined]
        if is_in_our_work or threading.get_ident() != self.thread:
            self._await_next_call()
            return
        with aggregator.lock, self._loops.paused():
            try:
                self._end_last_step()
            except Exception as error:  # Python ignores what a closing generator raises
                aggregator.delivery.postpone_error(error, "The loop has ended.")
            if self._owns_epoch:
                self.park()
            else:
                self.drop()

    def park(self) -> None:
        """Set the epoch aside until the next call, so that the outer one goes on."""
        aggregator = self._aggregator
        timeline = aggregator.timeline
        self._await_next_call()
        if timeline.open is timeline.main and len(timeline.open) == self.depth:
            epoch = timeline.current
            try:
                aggregator.announce_end(epoch)
            except Exception as error:
                aggregator.delivery.postpone_error(error, "The loop has ended.")
            timeline.park(epoch)
            self._parked = epoch

    def end_in_time(self) -> None:
        """End after the last batch, or park if that takes long: `Join` may need this rank."""
        aggregator = self._aggregator
        with aggregator.lock:
            self._loops.end_left()
            is_training = aggregator.timeline.stage(self.stage).is_training
            aggregator.wait_limit = waits.HELD if is_training else math.inf
            try:
                self.end()
            except StillWaiting:
                self.is_last_batch = True
                self.park()
            finally:
                aggregator.wait_limit = math.inf

    def end(self) -> None:
        """End the last step, and the epoch."""
        aggregator = self._aggregator
        with aggregator.lock, self._loops.paused():
            if self.is_over:
                return
            # A parked outer epoch comes back later, so this one may stand lower than it did.
            depth = len(aggregator.timeline.open) + 1 if self._parked else self.depth
            self._unpark()
            try:
                self._end_last_step()
                while self._owns_epoch and len(aggregator.timeline.open) >= depth > 0:
                    self._book.end_epoch()
            except StillWaiting:
                raise
            except BaseException:
                self.drop()
                if self._owns_epoch:
                    aggregator.abandon(aggregator.timeline.open[depth - 1 :])
                raise
            self.drop()

    def drop(self) -> None:
        """Take no more part. The epoch, if it is still open, is someone else's to end."""
        self._unpark()
        self.is_over = True
        if self._loops.running.get((self.thread, self.stage)) is self:
            del self._loops.running[self.thread, self.stage]

    def save(self) -> SavedLoop | None:
        """Return where the loop stands. A batch that has run counts as over, as a hook does."""
        if not self._ends_steps:
            return None
        has_run = self.batch_has_run()
        batches = self._batches + 1 if has_run else self._batches
        is_done = self.is_last_batch and (has_run or not self.in_batch)
        return SavedLoop(
            batches=batches,
            wait=self._wait if self._timing else None,
            step_is_over=has_run and (is_done or batches >= self._accumulate),
            epoch_is_over=is_done and self._owns_epoch,
        )

    def _await_next_call(self) -> None:
        left = LeftLoop(self.thread, self.end, ends_epoch=True, handling=self._handling)
        self._loops.left.append(left)
        self._aggregator.stop_quick_path()

    def _unpark(self) -> None:
        timeline = self._aggregator.timeline
        if self._parked in timeline.parked:  # not if a state has been loaded since
            timeline.parked.remove(self._parked)
            timeline.main.append(self._parked)
        self._parked = None

    def _end_last_step(self) -> None:
        """End the step under way, if any of its batches has run."""
        has_run = self.batch_has_run()
        if self.in_batch and not has_run:
            self.is_last_batch = False
        self.in_batch = False
        if has_run or self._batches:
            self._end_step()

    def _end_step(self) -> None:
        """End the loops that were left in this step, and then the step."""
        timeline = self._aggregator.timeline
        if len(self._loops.running) > 1 or self._loops.left:
            self._loops.end_left()
            if len(timeline.open) > self.depth:
                self._loops.end(self.depth)
        if len(timeline.open) > self.depth:
            raise LogbookStateError(
                f"A step of stage `{printable(self.stage)}` ends while an epoch of stage "
                f"`{printable(timeline.current.stage)}` is open in it.\nEnd that epoch first."
            )
        self._book.end_step()
        self._batches = 0  # under an adapter, the step may go on


def resume_loops(book: "Logbook", saved: dict[str, SavedLoop]) -> None:
    """Go on from where each stage's loop stood in a state that has been loaded."""
    loops = book._aggregator.loops
    for driver in loops.running.values():
        driver.roll_back(saved.get(driver.stage))
    for stage in reversed(saved):
        finish = partial(_finish_saved_batch, book, stage, saved[stage])
        loops.left.append(LeftLoop(threading.get_ident(), finish, ends_epoch=False))
    # Without a process group this waits for the next call, since one may yet start.
    if book._aggregator.ranks.are_several():
        loops.before_read(epochs_too=False)


def _finish_saved_batch(book: "Logbook", name: str, saved: SavedLoop) -> None:
    """Do what the loop would have done next."""
    aggregator = book._aggregator
    stage = aggregator.timeline.stage(name)
    open_now = aggregator.timeline.open
    epoch = next((epoch for epoch in stage.epochs if epoch.resumed or epoch in open_now), None)
    with aggregator.lock:
        if not saved["step_is_over"]:
            stage.resumed_batches = 0 if aggregator.loops.of(name) else saved["batches"]
        elif epoch is not None:
            _end_saved_step(aggregator, epoch, saved["wait"])
        if epoch is not None and epoch.resumed:
            epoch.clock.pause()
            if saved["epoch_is_over"]:
                # Park it like a loop that has been left, so that the next call ends it.
                driver = StepDriver(book, name, accumulate=1, timing=False)
                driver.begin()
                driver.is_last_batch = True
                stage.may_repeat_epoch = True
                driver.park()


def _end_saved_step(aggregator: Aggregator, epoch: Epoch, wait: float | None) -> None:
    """End the step that a state was saved in. `wait` is None if the loop logs no times."""
    if wait is not None:
        _log_step_times(aggregator, epoch, epoch.clock.seconds("step"), wait)
    loops = aggregator.loops
    running, loops.running = loops.running, {}  # they took no part in this step
    try:
        aggregator.end_step(epoch)
    finally:
        loops.running = running
        epoch.forget_logged(aggregator.lock)


def _log_step_times(aggregator: Aggregator, epoch: Epoch, seconds: float, wait: float) -> None:
    log_time(aggregator, epoch, "time/step", seconds, STEPS_TIMING)
    log_time(aggregator, epoch, "time/data", wait, STEPS_TIMING)


def log_time(aggregator: Aggregator, epoch: Epoch, key: str, seconds: float, source: str) -> None:
    """Log seconds at the stage's default level. `source` stands for a hook, and no rule applies."""
    series = epoch.series.get(key)
    if series is None or series.spec.hook != source:
        is_training = aggregator.timeline.is_training(epoch)
        spec = Spec(key, source, on_step=is_training, on_epoch=not is_training, reduce="mean")
        try:
            series = epoch.declare(spec, site=aggregator.reporter.call_site()[0])
        except KeyConflictError as error:
            aggregator.delivery.postpone_error(error, "The time is not logged.")
            return
        aggregator.was_given_values = True
    if not series.append(seconds, 1):
        epoch.add(series, seconds, 1)
