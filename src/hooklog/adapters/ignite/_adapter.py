"""Running an engine's events as the hooks of a logbook."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from ignite.engine import Engine, Events, State
from ignite.handlers import FastaiLRFinder

from hooklog import HookLogError, Record, Registry, Stage
from hooklog.adapters._event import summary_keys
from hooklog.adapters.ignite import _internals
from hooklog.adapters.ignite._checkpoints import EngineLogbook
from hooklog.adapters.ignite._completed import Completed, only_writes, wanted_by, write_alone
from hooklog.adapters.ignite._internals import Handler, handlers_of, target_of
from hooklog.integration import hook_name

_FIRST = (Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED)
_BEFORE_A_STEP = set(map(id, _FIRST))  # hashing or comparing an event is slow
_ITERATION_COMPLETED = Events.ITERATION_COMPLETED
_STEP = (*map(hook_name, _FIRST), "process_function", "iteration_completed")
# A step ends inside its last hook, so that the loggers can still run there.
_TRAINING = Stage("epoch_started", _STEP, "epoch_completed", ends_step=False)
_EVALUATION = Stage("started", _STEP, "completed", training=False, ends_step=False)
# One handler is often attached to several of these: `EPOCH_COMPLETED(every=5) | COMPLETED`.
_SAME_HOOK = dict.fromkeys(("started", "terminate", "completed"), "epoch_completed")


class Adapter:
    """Runs the events of one engine inside the hooks of its logbook."""

    def __init__(
        self, engine: Engine, trainer: Engine, stage: str, rules: Registry, **options: Any
    ) -> None:
        self.book = EngineLogbook(
            rules,
            publish=self._keep,
            packages=["ignite"],
            stages={stage: _TRAINING if stage == "train" else _EVALUATION},
            same_hook=_SAME_HOOK,
            **options,
        )
        self._engine, self._trainer, self._stage = engine, trainer, stage
        self._unwritten: dict[str, float] = {}  # epoch values that no logger has been given
        self._summaries: dict[str, float] = {}
        self._summary_keys: set[str] = set()  # under which `state.metrics` has them
        self._hooks: dict[Any, str] = {}
        self._step_end = Completed(self.book, "step", self._unwritten, engine)
        self._epoch_end = Completed(self.book, "epoch", self._unwritten, engine)
        self._running = self._interrupted = self._completing = False
        self._ignite_fire, self._process = _internals.take_over(engine, self._fire, self._step)
        vars(engine)["run"] = partial(self._run, engine.run)  # no event tells how a run ended

    def _keep(self, record: Record) -> None:
        if record.level == "epoch":
            self._unwritten.update(record.values)
        elif record.level == "summary":
            self._summaries.update(record.values)
            if self._completing:
                self._show_summaries()

    def _show_summaries(self) -> None:
        taken = self._engine.state.metrics.keys() | self._unwritten.keys()
        summaries = summary_keys(self._summaries, taken - self._summary_keys)
        self._summary_keys = set(summaries)
        self._epoch_end.show(summaries)

    def _run(self, run: Callable[..., State], *args: Any, **kwargs: Any) -> State:
        starters = map(target_of, handlers_of(self._trainer)[Events.STARTED])
        is_trial = any(isinstance(getattr(it, "__self__", None), FastaiLRFinder) for it in starters)
        self._interrupted = False
        with self.book.muted() if is_trial else nullcontext():
            try:
                if not is_trial:
                    self._resume()
                state = run(*args, **kwargs)
                self._finish(self.book.flush)
                return state
            finally:
                self._finish(self._abandon)

    def _step(self, engine: Engine, batch: Any) -> Any:
        with self.book.hook("process_function"):
            return self._process(engine, batch)

    def _fire(self, event: Any, *args: Any, **kwargs: Any) -> None:
        """Fire the event through the engine's own method, with one handler that calls all."""
        lists = handlers_of(self._engine)
        listed = lists[event]
        if not listed and id(event) in _BEFORE_A_STEP:
            self._ignite_fire(event, *args, **kwargs)
            return
        if event is _ITERATION_COMPLETED and all(map(only_writes, listed)):
            self._end_step_for_loggers(listed)
            return
        if (hook := self._hooks.get(event)) is None:
            hook = self._hooks[event] = hook_name(_internals.registered_event(self._engine, event))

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

    def _dispatch(self, hook: str, listed: list[Handler], *event_arguments: Any) -> None:
        match hook:
            case "iteration_completed":
                self._iteration_completed(listed)
            case "epoch_completed" | "completed":
                self._epoch_completed(hook, listed)
            case "started":
                self._started(listed)
            case "exception_raised":
                self._exception_raised(listed, *event_arguments[0])
            case _:
                self._interrupted |= hook == "interrupt"
                with self.book.hook(hook):
                    if hook == "epoch_started":
                        self._epoch_end.hide()
                        self._step_end.begin_epoch()
                        self._follow_trainer()
                    for handler in listed:
                        self.book.call(handler, *event_arguments)
        skips = self._engine.should_terminate_single_epoch == "skip_epoch_completed"
        if skips and hook == "terminate_single_epoch":
            self._deliver_the_rest(self.book.flush)
            if self._stage == "train":
                self.book.abandon()

    def _follow_trainer(self) -> None:
        state = self._trainer.state
        self.book.move_to(state.iteration, max(state.epoch - 1, 0))

    def _started(self, listed: list[Handler]) -> None:
        self._finish(self._abandon)  # an interrupted run that was not resumed
        self._epoch_end.hide()
        self._running = True
        self._step_end.epoch_start = None
        if self._stage != "train":
            self.book.tell_of_repeats(self._engine.state.dataloader)
        rest = iter(listed)
        with self.book.hook("started"):
            self._follow_trainer()
            self._call_starters(rest)
        if self._engine is self._trainer:
            self.book.compare_ranks(handlers_of(self._engine))

    def _call_starters(self, rest: Iterator[Handler]) -> None:
        """One of them may load a checkpoint, after which the others log as in a resumed run."""
        with self.book.carrier.counted_once("started"):
            for handler in rest:
                self.book.call(handler)
                if self.book.carrier.is_loaded:
                    self._resume()
                    self._call_starters(rest)

    def _resume(self) -> None:
        """Resumed from an epoch's last iteration, Ignite goes on without EPOCH_COMPLETED."""
        state, book = self._engine.state, self.book
        if not book.carrier.is_loaded:
            return
        is_between_epochs = state.iteration == state.epoch * (state.epoch_length or 0)
        is_over = is_between_epochs and book.epoch_number < state.epoch
        if is_over:
            self._follow_trainer()
            with book.without_sinks():  # the run that saved ended it with its last iteration
                book.end_window()
        book.carrier.resume(
            epoch_is_over=is_over,
            skipped=["epoch_completed"] if is_over else [],
            repeated=["started", "epoch_started"] if self._stage == "train" else [],
        )
        self._write_unwritten()

    def _iteration_completed(self, listed: list[Handler]) -> None:
        event = self._step_end
        with self.book.hook("iteration_completed"):
            self._follow_trainer()
            try:
                event.run(listed)
            except BaseException:
                write_alone(self._engine, event.rest, event.shown)
                raise
            finally:
                self._unwritten.clear()
                event.hide()
        if not self.book.has_window and self.book.pending("step"):
            self.book.end_step(self.book.step_number)  # a logger's `output_transform` has logged

    def _end_step_for_loggers(self, listed: list[Handler]) -> None:
        """With no handler that can log, it is quicker to end the step and let Ignite call them."""
        self.book.end_step(self._trainer.state.iteration)
        try:
            if listed or self.book.has_window:  # or else the values can stay on their device
                self._step_end.show_ended_step()
            self._ignite_fire(_ITERATION_COMPLETED)
        finally:
            self._unwritten.clear()
            self._step_end.hide()

    def _epoch_completed(self, hook: str, listed: list[Handler]) -> None:
        event = self._epoch_end
        self._deliver_unfinished_step()
        try:
            with self.book.hook(hook):
                if (hook == "completed") == (self._stage == "train"):
                    self.book.flush()  # only the hook that ends the stage does so itself
                if hook == "completed":
                    self._completing = True
                    self._show_summaries()
                event.run(listed)
                written = wanted_by(listed, self._unwritten)
        except BaseException:
            write_alone(self._engine, event.rest, self._unwritten)
            self._unwritten.clear()
            # At once, or an EXCEPTION_RAISED handler would make this rank wait for the others.
            self._deliver_the_rest(self._abandon)
            raise
        finally:
            self._completing = False
        # What no logger of COMPLETED has written goes to those of EPOCH_COMPLETED.
        for key in written if hook == "completed" else list(self._unwritten):
            del self._unwritten[key]

    def _exception_raised(self, listed: list[Handler], error: BaseException) -> None:
        with self.book.hook("exception_raised"):
            for handler in listed:
                _internals.call(handler, (error,))  # a save here must not wait for other ranks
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

    def _deliver_the_rest(self, reduce: Callable[[], None]) -> None:
        """Deliver the step and epoch values that no event is left to carry."""
        self._deliver_unfinished_step()
        reduce()
        self._write_unwritten()

    def _deliver_unfinished_step(self) -> None:
        if values := self.book.pending("step"):
            if self.book.has_window:
                self.book.end_window()
            else:
                self.book.end_step(self._trainer.state.iteration)
            write_alone(self._engine, handlers_of(self._engine)[Events.ITERATION_COMPLETED], values)

    def _write_unwritten(self) -> None:
        values = dict(self._unwritten)
        self._unwritten.clear()
        self._epoch_end.show(values)
        write_alone(self._engine, handlers_of(self._engine)[Events.EPOCH_COMPLETED], values)
