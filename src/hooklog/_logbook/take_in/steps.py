"""The loop over batches that `Logbook.steps` returns."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from hooklog._core.text import printable
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.take_in import samplers
from hooklog._logbook.take_in.driver import StepDriver

if TYPE_CHECKING:
    from hooklog._logbook.book import Logbook

Batch = TypeVar("Batch")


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
        aggregator.loops.end_left()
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
        from hooklog._logbook.take_in.progress import Bar

        is_next = timeline.stage(self._stage).is_training and timeline.is_between_epochs()
        epoch = timeline.epochs.following if is_next else timeline.epochs.now
        return Bar(aggregator.delivery, self._stage, epoch, length)
