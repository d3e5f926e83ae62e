"""Cuts and observes a loop that the user has written around a logbook."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from multiprocessing.util import Finalize
from typing import Any, cast

from hooklog._core.monitors import Level, Logged, Obstacle, Watch
from hooklog._core.text import did_you_mean
from hooklog._dry_run.observer import NOT_SEEN, Observer, Stop, call_site
from hooklog._dry_run.patching import FirstBatches, Function, intercept, rewrite
from hooklog._dry_run.results import SeenKey
from hooklog._dry_run.session import MAX_UNCUT_STEPS, Session
from hooklog._logbook import closing
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.book import Logbook
from hooklog._logbook.deliver.monitor import Monitor
from hooklog._logbook.hold.epoch import Epoch

_LEVELS: tuple[Level, ...] = ("step", "epoch")


def patch(session: Session, _: object) -> None:
    """Follow the logbooks that are made outside a framework's run."""

    session.begin_loop = lambda: LoopObserver(session).__enter__()

    @intercept(Logbook, "__init__")
    def init(original: Function, book: Logbook, *args: Any, **kwargs: Any) -> None:
        original(book, *args, **kwargs)
        if session.observer is None or session.is_in_own_loop():
            session.books.append(book)

    @intercept(Logbook, "__setstate__")
    def arrive(original: Function, book: Logbook, state: Any) -> None:
        """A spawned rank gets its logbook this way."""
        original(book, state)
        if session.observer is None:
            session.books.append(book)

    def follow(owner: object, name: str) -> None:
        """Send the calls of a function through the observer's method of the same name."""

        @intercept(owner, name)
        def call(original: Function, aggregator: Aggregator, *args: Any, **kwargs: Any) -> Any:
            if session.is_in_own_loop():
                return getattr(session.current(), name)(original, aggregator, *args, **kwargs)
            return original(aggregator, *args, **kwargs)

    for name in ("begin_epoch", "end_step", "end_epoch", "summarise"):
        follow(Aggregator, name)
    follow(closing, "close")

    def cut(batches: Any) -> Any:
        is_ours = session.is_in_own_loop() and hasattr(batches, "__iter__")
        return FirstBatches(batches, session.batches) if is_ours else batches

    rewrite(Logbook, "steps", batches=cut)

    def should_stop(monitor: Monitor, real: Any = Monitor.should_stop) -> bool:
        """A loop that asks then ends by itself, and the code after it runs too."""
        loop = session.observer
        return bool(real.fget(monitor) or (isinstance(loop, LoopObserver) and loop.is_over()))

    Monitor.should_stop = property(should_stop)  # type: ignore[assignment, method-assign]


class LoopObserver(Observer):
    """Follows all open logbooks as one run, until they are closed or the process ends.

    Its public methods stand in for those of a logbook's aggregator.
    """

    def __init__(self, session: Session) -> None:
        script = sys.modules["__main__"].__dict__.get("__file__") or "the script"
        super().__init__(session, "Logbook", "loop", os.path.basename(script))
        self._steps = Counter[str]()  # of each stage's open epoch
        self._epochs = Counter[str]()  # that each stage has ended
        self._training: set[str] = set()
        self._reached: set[str] = set()
        self._optimizer_steps = 0
        self._crash: Exception | None = None
        # Unlike `atexit`, this also runs in a forked rank.
        self._finish = Finalize(None, self._judge_and_end, exitpriority=0)

    def is_over(self) -> bool:
        """Whether a training stage has had its epochs."""
        return any(self._epochs[stage] >= self.session.epochs for stage in self._training)

    def begin_epoch(
        self, original: Function, aggregator: Aggregator, stage: str, **options: Any
    ) -> Any:
        is_training = aggregator.timeline.stage(stage).is_training
        if is_training and options.get("counts", True):
            if self._epochs[stage] >= self.session.epochs:
                self._stop()
            self._training.add(stage)
        self._steps[stage] = 0
        self._reached.add(stage)
        return original(aggregator, stage, **options)

    def end_step(
        self, original: Function, aggregator: Aggregator, epoch: Epoch, *args: Any
    ) -> None:
        original(aggregator, epoch, *args)
        if aggregator.timeline.is_training(epoch):
            self.run.steps += 1
        self._reached.add(epoch.stage)
        self._optimizer_steps = 0
        self._steps[epoch.stage] += 1
        if self._steps[epoch.stage] >= max(MAX_UNCUT_STEPS, self.session.batches + 1):
            self._stop()

    def end_epoch(
        self, original: Function, aggregator: Aggregator, epoch: Epoch, **options: Any
    ) -> None:
        counts = epoch.counts and not epoch.is_aside
        original(aggregator, epoch, **options)
        if counts:
            self._epochs[epoch.stage] += 1
            if epoch.stage in self._training:
                self.session.draws.clear()
        self._optimizer_steps = 0

    def summarise(
        self, original: Function, aggregator: Aggregator, values: dict[str, float]
    ) -> None:
        if not self._faults:  # the value of a refused call goes there too
            self.add_keys(values, "summary()", aggregator.timeline.current.stage, "summary")
        original(aggregator, values)

    def close(self, original: Function, aggregator: Aggregator, error: Any, **options: Any) -> None:
        original(aggregator, error, **options)
        if all(book._aggregator.closed for book in self.session.books):
            self._crash = error if isinstance(error, Exception) else None
            self._finish()

    def count_optimizer_step(self) -> None:
        """A loop may log and never end a step."""
        self._optimizer_steps += 1
        if self._optimizer_steps > MAX_UNCUT_STEPS:
            self.run.steps = self.run.steps or MAX_UNCUT_STEPS
            self._stop()

    def _stop(self) -> None:
        self.run.stopped_at = self.run.stopped_at or self.shown(call_site())
        raise Stop

    def _judge_and_end(self) -> None:
        books, self.session.books = self.session.books, []
        self.run.epochs = sum(self._epochs[stage] for stage in self._training)
        summaries, self.run.keys = self.run.keys, []
        for book in books:
            self._judge(book)
        self.run.keys += summaries
        self.run.unreached = [*dict.fromkeys(self.run.unreached)]
        self.__exit__(None, self._crash)

    def _judge(self, book: Logbook) -> None:
        keys = {(seen.stage, seen.key): seen for seen in _keys_of(book)}
        self.run.keys += keys.values()
        # A monitor takes the epoch's value of a key that is logged at both levels.
        for stage, key in list(keys):
            name = key.removesuffix("_epoch")
            if (stage, f"{name}_step") in keys:
                keys[stage, name] = keys[stage, key]
        logged = [
            Logged(key, stage, cast(Level, seen.level)) for (stage, key), seen in keys.items()
        ]

        strict = book._aggregator.reporter.on_violation == "raise"
        watches = []
        for monitor in book.monitors:
            who = f"The monitor in `{monitor.stage}`"
            watches.append(
                Watch(who, monitor.key, monitor.mode, monitor.stage, "epoch", strict=strict)
            )
        for watch in watches:
            stage = str(watch.stage)
            if self._epochs[stage]:
                seen = keys.get((stage, watch.key))
                fed_by = seen if seen and seen.level == "epoch" else None
                self.add_monitor(watch, logged, watches, fed_by)
            else:
                in_stage = [other for other in logged if other.stage == stage]
                self.add_monitor(watch, in_stage, watches, None, self._why_unknown(stage))

        loop = book._aggregator.timeline.loop
        stages = [*loop.stages, *(monitor.stage for monitor in book.monitors)]
        self.run.unreached += [stage for stage in stages if stage not in self._reached]
        if self.run.stopped_at:
            self.run.unreached += loop.after

    def _why_unknown(self, stage: str) -> Obstacle:
        if stage in self._reached:
            return NOT_SEEN._replace(certain=False)
        hint = did_you_mean(stage, self._reached).strip()
        fix = f"{hint} Check the stage's name, or try more --epochs or --batches.".strip()
        return Obstacle("but the dry run never reached that stage", fix, certain=False)


def _keys_of(book: Logbook) -> Iterator[SeenKey]:
    """The keys of the accepted calls, and those that come of them, such as derived ones."""
    aggregator = book._aggregator
    for name, stage in aggregator.timeline.stages.items():
        for level in _LEVELS:
            specs = stage.keys.by_key.values()
            hooks = {spec.key(level): spec.hook for spec in specs if not spec.is_metric}
            for key in aggregator.delivery.readings.keys_of(name, level):
                spec = stage.keys.find(key)
                hooks.setdefault(key, spec.hook if spec else "derived")
            yield from (SeenKey(key, hook, name, level) for key, hook in hooks.items() if key)
