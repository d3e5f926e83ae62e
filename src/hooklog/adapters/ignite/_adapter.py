"""Running an engine's events as the hooks of a logbook."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any

from ignite.engine import Engine, Events, State
from ignite.handlers import FastaiLRFinder, ReduceLROnPlateauScheduler
from ignite.handlers.base_logger import BaseOutputHandler

from hooklog import HookLogError, Record, Registry, Stage
from hooklog.adapters._event import Event, Level, Overlay, summary_keys
from hooklog.adapters.ignite._checkpoints import EngineLogbook
from hooklog.adapters.ignite._handlers import (
    Handler,
    call,
    is_logger,
    only_logs_constants,
    target_of,
)
from hooklog.adapters.ignite._loggers import Loggers
from hooklog.integration import hook_name

_BEFORE_A_STEP = ("get_batch_started", "get_batch_completed", "iteration_started")
_STEP = (*_BEFORE_A_STEP, "process_function", "iteration_completed")
# A step ends inside its last hook, so that the handlers which wait for it can still run there.
_TRAINING = Stage("epoch_started", _STEP, "epoch_completed", ends_step=False)
_EVALUATION = Stage("started", _STEP, "completed", training=False, ends_step=False)
# One handler is often attached to several of these: `EPOCH_COMPLETED(every=5) | COMPLETED`.
_SAME_HOOK = dict.fromkeys(("started", "terminate", "completed"), "epoch_completed")


class Adapter:
    """Runs the events of one engine inside the hooks of its logbook."""

    def __init__(
        self, engine: Engine, trainer: Engine, stage: str, rules: Registry, options: dict[str, Any]
    ) -> None:
        self.book = EngineLogbook(
            rules,
            publish=self._keep,
            packages=["ignite"],
            stages={stage: _TRAINING if stage == "train" else _EVALUATION},
            same_hook=_SAME_HOOK,
            **options,
        )
        self.engine, self.trainer, self._stage = engine, trainer, stage
        self.loggers = Loggers(engine)
        self._overlay = Overlay(self.book, "`engine.state.metrics`")
        self._delivered: dict[str, float] = {}  # by the logbook, and not yet to a logger
        self._summaries: dict[str, float] = {}
        self._summary_keys: set[str] = set()  # under which `state.metrics` has them
        self._hooks: dict[Any, str] = {}
        self._step_end, self._epoch_end = (
            CompletedEvent(self, "step"),
            CompletedEvent(self, "epoch"),
        )
        self._running = self._interrupted = self._completing = self._resumes = False

        # A handler of our own could not enclose the others, nor see what a run ended with.
        self._ignite_run, self._ignite_fire = engine.run, engine._fire_event
        self._process = engine._process_function
        vars(engine).update(run=self._run, _fire_event=self._fire, _process_function=self._step)

    def show(self, pending: dict[str, float]) -> None:
        """Put what is delivered, and then `pending`, into `engine.state.metrics`."""
        self._overlay.write(self.engine.state.metrics, self._delivered | pending)
        if self._completing:
            self._show_summaries()

    def call(self, handler: Handler, *event_arguments: Any) -> None:
        """Call a handler that is no logger."""
        outer, self.book.running = self.book.running, target_of(handler)
        try:
            call(handler, *event_arguments)
        finally:
            self.book.running = outer

    def _show_summaries(self) -> None:
        metrics = self.engine.state.metrics
        summaries = summary_keys(self._summaries, metrics.keys() - self._summary_keys)
        self._summary_keys = set(summaries)
        self._overlay.write(metrics, summaries)

    def _keep(self, record: Record) -> None:
        (self._summaries if record.level == "summary" else self._delivered).update(record.values)

    def _run(self, *args: Any, **kwargs: Any) -> State:
        starters = map(target_of, self.trainer._event_handlers[Events.STARTED])
        is_trial = any(isinstance(getattr(it, "__self__", None), FastaiLRFinder) for it in starters)
        self._interrupted = False
        with self.book.muted() if is_trial else nullcontext():
            try:
                if not is_trial:
                    self._take_up_loaded_state()
                state = self._ignite_run(*args, **kwargs)
                self._finish(self.book.flush)
                return state
            finally:
                self._finish(self._abandon)

    def _step(self, engine: Engine, batch: Any) -> Any:
        with self.book.hook("process_function"):
            return self._process(engine, batch)

    def _fire(self, event: Any, *args: Any, **kwargs: Any) -> None:
        """Fire the event through the engine's own method, with one handler that calls all."""
        lists = self.engine._event_handlers
        listed = lists[event]
        hook = self._hooks.get(event) or self._name(event)
        if not listed and hook in _BEFORE_A_STEP:
            return self._ignite_fire(event, *args, **kwargs)
        if hook == "iteration_completed" and all(map(is_logger, listed)):
            return self._end_step_for_loggers(event)

        def call_all(*args: Any, **kwargs: Any) -> None:
            lists[event] = listed
            self._dispatch(hook, listed, args, kwargs)

        stand_in: list[Handler] = [(call_all, (), {})]
        lists[event] = stand_in
        try:
            self._ignite_fire(event, *args, **kwargs)
        finally:
            if lists[event] is stand_in:
                lists[event] = listed

    def _name(self, event: Any) -> str:
        """To Ignite, a filtered event and the string of its name are the registered event."""
        registered = next((known for known in self.engine._allowed_events if known == event), event)
        return self._hooks.setdefault(event, hook_name(registered))

    def _dispatch(self, hook: str, listed: list[Handler], *event_arguments: Any) -> None:
        match hook:
            case "started":
                self._started(listed)
            case "epoch_started":
                self._overlay.remove(self.engine.state.metrics)
                with self.book.hook(hook):
                    self._follow_trainer()
                    for handler in listed:
                        self.call(handler)
            case "iteration_completed":
                self._iteration_completed(listed)
            case "epoch_completed" | "completed":
                self._epoch_completed(hook, listed)
            case "exception_raised":
                self._exception_raised(listed, *event_arguments[0])
            case _:
                self._interrupted |= hook == "interrupt"
                with self.book.hook(hook):
                    for handler in listed:
                        self.call(handler, *event_arguments)
        skips = self.engine.should_terminate_single_epoch == "skip_epoch_completed"
        if hook == "terminate_single_epoch" and skips:
            self._end_epoch_without_event()

    def _follow_trainer(self) -> None:
        self.book.move_to(self.trainer.state.iteration, max(self.trainer.state.epoch - 1, 0))

    def _started(self, listed: list[Handler]) -> None:
        self._finish(self._abandon)  # an interrupted run that was not resumed
        self._overlay.remove(self.engine.state.metrics)
        self._running = True
        with self.book.hook("started"):
            self._follow_trainer()
            for handler in listed:
                with self.book.forget_repeats("started") if self._resumes else nullcontext():
                    self.call(handler)
                self._take_up_loaded_state()
        self._resumes = False
        if self.engine is self.trainer:
            self.book.compare_ranks(chain(*self.engine._event_handlers.values()))

    def _take_up_loaded_state(self) -> None:
        """Resumed from an epoch's last iteration, Ignite goes on without EPOCH_COMPLETED."""
        state, book = self.engine.state, self.book
        if not book.was_loaded:
            return
        book.was_loaded, self._resumes = False, self._stage == "train"
        is_between_epochs = state.iteration == state.epoch * (state.epoch_length or 0)
        if is_between_epochs and book.epoch_number < state.epoch:
            self._follow_trainer()
            self._end_epoch_without_event()

    def _end_step_for_loggers(self, event: Any) -> None:
        """Loggers only read, so the step can end before them. That is much quicker."""
        metrics = self.engine.state.metrics
        try:
            self.book.end_step(self.trainer.state.iteration)
            self._overlay.write(metrics, self._delivered)
            with self.book.hook("iteration_completed"):
                self._ignite_fire(event)
        finally:
            self._delivered.clear()
            self._overlay.remove(metrics)
        self._deliver_unfinished_step()  # what a logger's `output_transform` has logged

    def _iteration_completed(self, listed: list[Handler]) -> None:
        def then_update_checkpoints() -> Iterator[Handler]:
            yield from listed
            self.book.update_checkpoints(self.engine)

        self.book.saved = ()
        with self.book.hook("iteration_completed"):
            self._follow_trainer()
            try:
                self._step_end.run(then_update_checkpoints())
            except BaseException:
                if self.book.pending("step"):
                    self.book.end_step(self.book.step_number)
                raise
            finally:
                self.loggers.complete(listed, self._delivered | self._overlay.values)
                self._delivered.clear()
                self._overlay.remove(self.engine.state.metrics)

    def _epoch_completed(self, hook: str, listed: list[Handler]) -> None:
        self._deliver_unfinished_step()
        first = {id(it): it for it in listed if only_logs_constants(it, self.book)}
        self._completing = hook == "completed"
        try:
            with self.book.hook(hook):
                self.book.flush()  # only one of the two hooks ends the stage, and does so itself
                rest = (handler for handler in listed if id(handler) not in first)
                self._epoch_end.run(chain(first.values(), rest))
                written = self.loggers.complete(listed, self._overlay.values)
        except BaseException:
            # At once, or an EXCEPTION_RAISED handler would make this rank wait for the others.
            self._deliver_the_rest(self._abandon)
            raise
        finally:
            self._completing = False
        # What no logger of COMPLETED has written goes to those of EPOCH_COMPLETED.
        for key in written if hook == "completed" else list(self._delivered):
            self._delivered.pop(key, None)

    def _exception_raised(self, listed: list[Handler], error: BaseException) -> None:
        with self.book.hook("exception_raised"):
            for handler in listed:
                call(handler, (error,))  # never a collective: the other ranks may be elsewhere
        if isinstance(error, HookLogError):
            self.book.warn(f"An EXCEPTION_RAISED handler swallowed this error: {error}")

    def _finish(self, reduce: Callable[[], None]) -> None:
        if not self._running or self._interrupted:
            return
        self._running = False
        try:
            self._deliver_the_rest(reduce)
        finally:
            self.book.abandon()
        self._show_summaries()
        self._summaries, self._summary_keys = {}, set()

    def _abandon(self) -> None:
        """Deliver what this rank holds, without waiting for the others."""
        if not self.book.depth and self.book.pending("epoch"):  # from before or after the epochs
            self._follow_trainer()
            self.book.begin_epoch(self._stage)
        self.book.abandon()

    def _end_epoch_without_event(self) -> None:
        self._deliver_the_rest(self.book.flush)
        if self._stage == "train":
            self.book.abandon()

    def _deliver_unfinished_step(self) -> None:
        """Deliver the step values that no ITERATION_COMPLETED is left to carry."""
        if self.book.pending("step"):
            waiting, self._delivered = self._delivered, {}
            self.book.end_step(self.trainer.state.iteration)
            late, self._delivered = self._delivered, waiting
            self.loggers.complete(self.engine._event_handlers[Events.ITERATION_COMPLETED], late)

    def _deliver_the_rest(self, reduce: Callable[[], None]) -> None:
        """Deliver the step and epoch values that no event is left to carry."""
        self._deliver_unfinished_step()
        reduce()
        late, self._delivered = self._delivered, {}
        self._overlay.write(self.engine.state.metrics, late)
        self.loggers.complete(self.engine._event_handlers[Events.EPOCH_COMPLETED], late)


class CompletedEvent(Event[Handler]):
    """ITERATION_COMPLETED, or EPOCH_COMPLETED and COMPLETED."""

    def __init__(self, adapter: Adapter, level: Level) -> None:
        super().__init__(adapter.book, level)
        self._adapter = adapter

    @property
    def shared(self) -> dict[str, Any]:  # type: ignore[override]
        return self._adapter.engine.state.metrics

    def show(self, pending: dict[str, float]) -> None:
        self._adapter.show(pending)

    def call(self, handler: Handler, *, may_wait: bool) -> str | None:
        target = target_of(handler)
        if isinstance(target, BaseOutputHandler):
            self._adapter.loggers.call(handler, target)
            return None
        try:
            self._adapter.call(handler)
        except ValueError:
            # A plateau scheduler raises this for a missing metric, before it does anything else.
            key = target.metric_name if isinstance(target, ReduceLROnPlateauScheduler) else None
            if key is None or key in self.shared or not (may_wait and self.may_hold_error(key)):
                raise
            self.expect_late(handler, key)
            return key
        return None

    def may_hold_error(self, key: str) -> bool:
        """Not in a run that catches errors and goes on, which would see the other order."""
        engines = self._adapter.engine, self._adapter.trainer
        is_caught = any(Events.EXCEPTION_RAISED in engine._event_handlers for engine in engines)
        return not is_caught or key in self.book.declared(self.book.stage, self.level).values()
