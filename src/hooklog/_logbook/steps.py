"""The loop over batches that `Logbook.steps` returns."""

import itertools
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from hooklog._core.text import printable
from hooklog._logbook import samplers, waits
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.epoch import Epoch
from hooklog._logbook.errors import KeyConflictError, LogbookStateError
from hooklog._logbook.keys import Spec
from hooklog._logbook.meetings import PutOff

if TYPE_CHECKING:
    from hooklog._logbook.book import Logbook

Batch = TypeVar("Batch")
_TIMER = "timer() or steps(timing=True)"  # it stands for the hook of their keys


class StepDriver:
    """Ends the steps and the epoch of one pass over batches, through the logbook's own methods.

    Attributes:
        depth: How many epochs are open in its batches.
        batches: Those of the step under way that are over.
        wait: The seconds for which the step under way has waited for batches.
        in_batch: Whether the user's code has a batch, and has not ended its step.
        is_last_batch: Whether that is the last, as far as a length tells.
    """

    def __init__(
        self, book: "Logbook", aggregator: Aggregator, stage: str, accumulate: int, timing: bool
    ) -> None:
        self._book, self._aggregator = book, aggregator
        self.stage, self._accumulate, self._timing = stage, accumulate, timing
        self._key = threading.get_ident(), stage
        self._drives = not aggregator.timeline.loop.stages  # or the hooks do
        self._owns_epoch = self._was_rolled_back = False
        self.depth = self.batches = 0
        self.wait = self._wait_before_epoch = 0.0
        self.in_batch = self.is_last_batch = self.is_over = False

    def begin(self) -> None:
        aggregator = self._aggregator
        with aggregator.lock:
            if (earlier := aggregator.drivers.get(self._key)) is not None:
                earlier.end()  # it was left, but its iterator is still referred to
            timeline = aggregator.timeline
            is_open = bool(timeline.open) and timeline.current.stage == self.stage
            self._owns_epoch = self._drives and not is_open
            if self._owns_epoch:
                self._book.begin_epoch(self.stage)
            elif is_open and not timeline.current.holding("step"):
                timeline.current.clock.restart("step")
            stage = timeline.stage(self.stage)
            self.batches, stage.batches = stage.batches, 0
            self.depth = len(timeline.open)
            aggregator.drivers[self._key] = self

    def begin_batch(self, wait: float) -> None:
        self.wait += wait
        self.in_batch = True
        epoch = self._aggregator.timeline.current
        if not self._drives:
            if epoch.stage != self.stage or not self._aggregator.timeline.open:
                self._wait_before_epoch += wait  # a hook has yet to start the epoch's clock
        elif epoch.buffered:
            with self._aggregator.lock:
                epoch.drain_buffers()
        epoch.has_news = False

    def end_batch(self) -> None:
        if self._was_rolled_back:  # the batch's values have gone, unless it has logged since
            self._aggregator.left_loops.end()
            self.in_batch, self._was_rolled_back = self.batch_has_run(), False
        if self.in_batch and self._drives:
            self.batches += 1
            if self.batches >= self._accumulate:
                self._end_step()
        self.in_batch = False

    def roll_back(self, saved: Any) -> None:
        """A state has been loaded in a batch. `saved` is where its loop stood, or None."""
        self.batches = saved["batches"] if saved and not saved["step_is_over"] else 0
        self.wait, self._was_rolled_back = 0.0, True

    def on_step_end(self, epoch: Epoch, seconds: float) -> None:
        """A step ends, whoever ends it."""
        if self._timing:
            log_time(self._aggregator, epoch, "time/step", seconds + self._wait_before_epoch)
            log_time(self._aggregator, epoch, "time/data", self.wait)
        self.batches, self.in_batch = 0, False
        self.wait = self._wait_before_epoch = 0.0

    def batch_has_run(self) -> bool:
        """A `break` or a checkpoint may stand above the batch's work or below. Its values tell."""
        epochs = self._aggregator.timeline.open
        if not (self.in_batch and self._drives and 0 < self.depth <= len(epochs)):
            return False
        epoch = epochs[self.depth - 1]
        return bool(epoch.has_news or epoch.buffered or epoch.compiled)

    def leave(self) -> None:
        """Note a `break` or an exception."""
        if not self.is_over:
            self._aggregator.left_loops.add(self._key[0], self.end)
            self._aggregator.stop_quick_path()

    def end_in_time(self) -> None:
        """After the last batch. Under `Join`, other ranks need this one's help to finish theirs."""
        aggregator = self._aggregator
        with aggregator.lock:
            aggregator.left_loops.end()
            is_training = aggregator.timeline.stage(self.stage).is_training
            aggregator.reducer.put_off_after = waits.HELD if is_training else None
            try:
                self.end()
            except PutOff:
                self.leave()
            finally:
                aggregator.reducer.put_off_after = None

    def end(self) -> None:
        """End the last step, and the epoch."""
        aggregator = self._aggregator
        with aggregator.lock:
            if self.is_over:
                return
            is_put_off = False
            try:
                if self.batch_has_run() or self.batches:
                    self._end_step()
                self.in_batch = False
                while self._owns_epoch and len(aggregator.timeline.open) >= self.depth > 0:
                    self._book.end_epoch()
            except PutOff:
                is_put_off = True
                raise
            except BaseException:
                if self._owns_epoch:
                    aggregator.abandon(aggregator.timeline.open[self.depth - 1 :])
                raise
            finally:
                if not is_put_off:
                    self.drop()

    def drop(self) -> None:
        self.is_over = True
        if self._aggregator.drivers.get(self._key) is self:
            del self._aggregator.drivers[self._key]

    def save(self) -> dict[str, Any] | None:
        """Return where the pass stands. A batch that has run counts as over, as a hook does."""
        if not self._drives:
            return None
        has_run = self.batch_has_run()
        batches, is_last = self.batches + has_run, has_run and self.is_last_batch
        return {
            "batches": batches,
            "wait": self.wait if self._timing else None,
            "step_is_over": batches >= self._accumulate or is_last,
            "epoch_is_over": self.is_last_batch
            and self._owns_epoch
            and (has_run or not self.in_batch),
        }

    def _end_step(self) -> None:
        timeline = self._aggregator.timeline
        self._aggregator.left_loops.end()
        if len(timeline.open) > self.depth:
            raise LogbookStateError(
                f"A step of stage `{printable(self.stage)}` ends while an epoch of stage "
                f"`{printable(timeline.current.stage)}` is open in it.\nEnd that epoch, or finish "
                "its loop, before the next batch."
            )
        self._book.end_step()
        self.batches = 0  # under an adapter, the step may go on


def resume_loops(book: "Logbook", aggregator: Aggregator, saved: dict[str, Any]) -> None:
    """Go on from where each stage's loop stood in a state that has been loaded."""
    for driver in aggregator.drivers.values():
        driver.roll_back(saved.get(driver.stage))
    # The process group may yet have to start, so this waits for the logbook's next call.
    for stage in reversed(saved):
        finish = partial(_finish_saved_batch, book, aggregator, stage, saved[stage])
        aggregator.left_loops.add(threading.get_ident(), finish)


def _finish_saved_batch(book: "Logbook", aggregator: Aggregator, name: str, saved: Any) -> None:
    """Do what the loop would have done next."""
    timeline, stage = aggregator.timeline, aggregator.timeline.stage(name)
    epoch = next((it for it in stage.epochs if it.resumed or it in timeline.open), None)
    is_running = (threading.get_ident(), name) in aggregator.drivers
    if not saved["step_is_over"] and not is_running:
        stage.batches = saved["batches"]
    if epoch is None:
        return
    with aggregator.lock:
        if saved["step_is_over"]:
            if saved["wait"] is not None:
                log_time(aggregator, epoch, "time/step", epoch.clock.seconds("step"))
                log_time(aggregator, epoch, "time/data", saved["wait"])
            running, aggregator.drivers = aggregator.drivers, {}  # they took no part in this step
            try:
                aggregator.end_step(epoch)
            finally:
                aggregator.drivers, epoch.has_news = running, False
        if epoch.resumed:
            epoch.clock.pause()
            if saved["epoch_is_over"]:
                book.begin_epoch(name)
                book.end_epoch()
                stage.may_repeat_epoch = True


def log_time(aggregator: Aggregator, epoch: Epoch, key: str, seconds: float) -> None:
    """Log seconds at the stage's default level. No hook's rule applies."""
    series = epoch.series.get(key)
    if series is None or series.spec.hook != _TIMER:
        is_training = aggregator.timeline.is_training(epoch)
        spec = Spec(key, _TIMER, is_training, not is_training, "mean")
        site = aggregator.reporter.call_site()[0]
        try:
            epoch.keys.check(spec, site)
        except KeyConflictError as error:
            aggregator.delivery.postpone_error(error, "The time is not logged.")
            return
        series = epoch.declare(spec, site)
        aggregator.has_own_values = True
    if len(series.buffer) < series.capacity:
        series.buffer.append((seconds, 1))
        epoch.buffered[key] = series
    else:
        epoch.add(series, seconds, 1)


class Steps(Generic[Batch]):
    """The batches of one epoch, as an iterator. Each `for` loop over it is a pass of its own."""

    def __init__(
        self,
        book: "Logbook",
        aggregator: Aggregator,
        batches: Iterable[Batch],
        stage: str,
        accumulate: int,
        progress: bool | None,
        timing: bool,
    ) -> None:
        self._book, self._aggregator, self._batches = book, aggregator, batches
        self._stage, self._accumulate = stage, accumulate
        self._progress, self._timing = progress, timing
        self._held: Iterator[Batch] | None = None

    def __iter__(self) -> Iterator[Batch]:
        # Only the loop refers to the generator, so that leaving the loop closes it.
        return self._pass() if self._held is None else self._held

    def __next__(self) -> Batch:
        if self._held is None:
            self._held = self._pass()
        return next(self._held)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def _pass(self) -> Iterator[Batch]:
        aggregator, batches = self._aggregator, self._batches
        length = samplers.length_of(batches)
        aggregator.left_loops.end()
        if not aggregator.accepts_calls():
            yield from batches
            return
        stage = aggregator.timeline.stage(self._stage)
        if stage.may_repeat_epoch:
            # The resume has ended an epoch that the loop may enter again, to skip all its batches.
            stage.may_repeat_epoch, rest = False, iter(batches)
            batches = itertools.chain(first := list(itertools.islice(rest, 1)), rest)
            if not first:
                return
        if not stage.is_training and aggregator.timeline.current.sync:
            samplers.tell_of_repeats(aggregator.reporter, self._batches)
        driver = StepDriver(self._book, aggregator, self._stage, self._accumulate, self._timing)
        bar = self._open_bar(length)
        try:
            driver.begin()
            asked_at = perf_counter()
            for count, batch in enumerate(batches, 1):
                driver.is_last_batch = count == length
                driver.begin_batch(perf_counter() - asked_at)
                yield batch
                del batch  # it may be large, and the next is being loaded
                if driver.is_over:
                    raise LogbookStateError(
                        f"The epoch of this loop over stage `{printable(self._stage)}` is over.\n"
                        "Run one loop of a stage at a time: steps(zip(first, second))."
                    )
                driver.end_batch()
                if bar is not None:
                    bar.update()
                asked_at = perf_counter()
        except BaseException:
            driver.leave()
            raise
        finally:
            if bar is not None:
                bar.close()
        driver.end_in_time()

    def _open_bar(self, length: int | None) -> Any:
        """Return a bar or None. By default the rank that writes has one, on a terminal."""
        aggregator, timeline = self._aggregator, self._aggregator.timeline
        is_shown = self._progress
        if is_shown is None:
            is_terminal = sys.stderr is not None and sys.stderr.isatty()
            is_shown = is_terminal and aggregator.ranks.writes(timeline.current.sync)
        if not is_shown:
            return None
        from hooklog._logbook.progress import Bar

        is_next = timeline.stage(self._stage).is_training and timeline.is_between_epochs()
        epoch = timeline.epochs.following if is_next else timeline.epochs.now
        return Bar(aggregator.delivery, self._stage, epoch, length)
