"""The loop over batches that `Logbook.steps` returns."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from hooklog._core.reporter import Reporter
from hooklog._core.text import printable
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.take_in.driver import StepDriver

if TYPE_CHECKING:
    from hooklog._logbook.book import Logbook

Batch = TypeVar("Batch")


@dataclass(eq=False, repr=False)
class Steps(Generic[Batch]):
    """The batches of one epoch, as an iterator. Each `for` loop over it is a pass of its own."""

    _book: "Logbook"
    _batches: Iterable[Batch]
    _stage: str
    _accumulate: int
    _progress: bool | None
    _timing: bool
    _held: Iterator[Batch] | None = None  # the pass that `next` has begun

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
        length = length_of(self._batches)
        self._book._aggregator.loops.end_left()
        if not self._book._aggregator.accepts_calls():
            yield from self._batches
            return
        if (batches := self._batches_to_run()) is None:
            return
        driver = StepDriver(
            self._book, self._stage, accumulate=self._accumulate, timing=self._timing
        )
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

    def _batches_to_run(self) -> Iterable[Batch] | None:
        """Return the batches, or None if this pass is no epoch of the run."""
        aggregator = self._book._aggregator
        batches = self._batches
        stage = aggregator.timeline.stage(self._stage)
        if stage.may_repeat_epoch:
            # The resume has ended an epoch that the loop may enter again, to skip all its batches.
            stage.may_repeat_epoch = False
            rest = iter(batches)
            if not (first := list(itertools.islice(rest, 1))):
                return None
            batches = itertools.chain(first, rest)
        if not stage.is_training and aggregator.timeline.current.sync:
            tell_of_repeats(aggregator.reporter, self._batches)
        return batches

    def _open_bar(self, length: int | None) -> Any:
        """Return a bar or None. By default the rank that writes has one, on a terminal."""
        aggregator = self._book._aggregator
        timeline = aggregator.timeline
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


def length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # a stream has none
        return None


def tell_of_repeats(reporter: Reporter, loader: Any, count: int | None = None) -> None:
    """Warn if an evaluation's sampler repeats samples, so that all ranks have equally many."""
    count = _repeats(loader) if count is None else count
    if count > 0:
        samples = "1 sample" if count == 1 else f"{count} samples"
        reporter.warn_once(
            f"This evaluation's sampler repeats {samples} to even out the ranks, which biases its "
            "means.\nSplit the data without repeats, such as with "
            "sampler=range(rank, len(dataset), world_size), and call the model without DDP."
        )


def _repeats(loader: Any) -> int:
    """Return how many samples a DistributedSampler, or one modelled on it, adds as padding."""
    sampler = getattr(loader, "sampler", None)
    inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    for candidate in (inner, sampler, getattr(sampler, "sampler", None)):
        padded = getattr(candidate, "total_size", None)
        size = length_of(getattr(candidate, "dataset", None)) if isinstance(padded, int) else None
        if padded is not None and size is not None:
            return int(padded - size)
    return 0
