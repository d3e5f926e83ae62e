"""Running an engine's events as the hooks of a logbook."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from ignite.engine import Engine, Events, State
from ignite.handlers import Checkpoint, FastaiLRFinder

from hooklog import HookLogError, Record, Registry, Stage
from hooklog.adapters._event import EventLogbook, summary_keys
from hooklog.adapters.ignite import _internals
from hooklog.adapters.ignite._completed import Completed, only_writes, saves, wanted_by, write_alone
from hooklog.adapters.ignite._internals import Handler, handlers_of, has_users_filter, target_of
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
        self.book = book = EventLogbook(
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
        # The checkpoints that all ranks save together, by the id of their keywords: Ignite makes
        # its entries anew when it removes one, but each keeps that dictionary.
        self._on_all_ranks: dict[int, Handler] = {}
        self._step_end = Completed(book, "step", self._unwritten, engine, self._call)
        self._epoch_end = Completed(book, "epoch", self._unwritten, engine, self._call)
        self._run_end = Completed(book, "epoch", self._unwritten, engine, self._call)
        self._run_end.shown = self._epoch_end.shown
        self._running = self._interrupted = False
        self._ignite_fire, self._process = _internals.take_over(engine, self._fire, self._step)
        vars(engine)["run"] = partial(self._run, engine.run)  # no event tells how a run ended

    # What stands in for the engine's methods

    def _run(self, run: Callable[..., State], *args: Any, **kwargs: Any) -> State:
        starters = map(target_of, handlers_of(self._trainer)[Events.STARTED])
        is_trial = any(isinstance(getattr(it, "__self__", None), FastaiLRFinder) for it in starters)
        self._interrupted = False
        with self.book.muted() if is_trial else nullcontext():
            try:
                if not is_trial:
                    self._resume()
                state = run(*args, **kwargs)
                self._finish(alone=False)
                return state
            finally:
                self._finish(alone=True)

    def _step(self, engine: Engine, batch: Any) -> Any:
        with self.book.hook("process_function"):
            return self._process(engine, batch)

    def _fire(self, event: Any, /, *args: Any, **kwargs: Any) -> None:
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
            match hook:
                case "started":
                    self._started(listed)
                case "iteration_completed":
                    self._iteration_completed(listed)
                case "epoch_completed" | "completed":
                    self._epoch_completed(hook, listed)
                case _:
                    self._other_event(hook, listed, *args, **kwargs)

        stand_in: list[Handler] = [(call_all, (), {})]
        lists[event] = stand_in
        try:
            self._ignite_fire(event, *args, **kwargs)
        finally:
            if lists[event] is stand_in:
                lists[event] = listed

    # The events

    def _started(self, listed: list[Handler]) -> None:
        self._finish(alone=True)  # an interrupted run that was not resumed
        self._epoch_end.hide()
        self._running = True
        if self._stage != "train":
            self.book.tell_of_repeats(self._engine.state.dataloader)
        with self.book.hook("started"), ExitStack() as resumed:
            self._follow_trainer()
            for handler in listed:  # one may load a checkpoint, and the others then log again
                resumed.enter_context(self.book.carrier.counted_once("started"))
                self._call(handler)
                self._resume()
            resumed.enter_context(self.book.carrier.counted_once("started"))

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
            if listed:  # or else the values can stay on their device
                self._step_end.show(self._unwritten | self.book.last_step())
            self._ignite_fire(_ITERATION_COMPLETED)
        finally:
            self._unwritten.clear()
            self._step_end.hide()

    def _epoch_completed(self, hook: str, listed: list[Handler]) -> None:
        is_last = hook == "completed"
        event = self._run_end if is_last else self._epoch_end
        self._end_steps(alone=False)
        try:
            with self.book.hook(hook):
                if is_last == (self._stage == "train"):
                    self.book.flush()  # only the hook that ends the stage does so itself
                if is_last:
                    self._show_summaries()
                event.run(listed)
                written = {key for it in listed for key in wanted_by(it, self._unwritten)}
        except BaseException:
            write_alone(self._engine, event.rest, self._unwritten)
            self._unwritten.clear()
            # At once, or an EXCEPTION_RAISED handler would make this rank wait for the others.
            self._deliver_the_rest(alone=True)
            raise
        # What no logger of COMPLETED has written goes to those of EPOCH_COMPLETED.
        for key in written if is_last else list(self._unwritten):
            del self._unwritten[key]

    def _other_event(self, hook: str, listed: list[Handler], /, *args: Any, **kwargs: Any) -> None:
        self._interrupted |= hook == "interrupt"
        with self.book.hook(hook):
            if hook == "epoch_started":
                self._epoch_end.hide()
                self._follow_trainer()
                self._compare_checkpoints()
            for handler in listed:
                self._call(handler, *args, **kwargs)
        if hook == "exception_raised" and isinstance(args[0], HookLogError):
            self.book.warn(f"An EXCEPTION_RAISED handler swallowed this error: {args[0]}")
        skips = self._engine.should_terminate_single_epoch == "skip_epoch_completed"
        if skips and hook == "terminate_single_epoch":
            self._deliver_the_rest(alone=False)
            if self._stage == "train":
                self.book.abandon()

    def _follow_trainer(self) -> None:
        state = self._trainer.state
        self.book.move_to(state.iteration, max(state.epoch - 1, 0))

    # Checkpoints

    def _call(self, handler: Handler, /, *args: Any, **kwargs: Any) -> None:
        """Call `handler`, which may be a `Checkpoint`."""
        book, outer = self.book, self.book.all_ranks_save
        book.all_ranks_save = id(handler[2]) in self._on_all_ranks
        try:
            _internals.call(handler, *args, **kwargs)
        finally:
            book.all_ranks_save = outer

    def _compare_checkpoints(self) -> None:
        """Find out whether saving may wait for all ranks. Some attach a Checkpoint on one only."""
        self._on_all_ranks = {}
        if self._engine is not self._trainer or not self.book.distributed:
            return
        events, checkpoints = [], {}
        for event, handlers in handlers_of(self._engine).items():
            for handler in handlers if event != Events.EXCEPTION_RAISED else ():
                if self._saves_on_any_rank(handler):
                    events.append(str(getattr(event, "name", event)))
                    checkpoints[id(handler[2])] = handler
        if all(sorted(theirs) == sorted(events) for theirs in self.book.gather(events)):
            self._on_all_ranks = checkpoints

    def _saves_on_any_rank(self, handler: Handler) -> bool:
        """Return whether `handler` saves the logbook, at points that no rank decides alone."""
        target = target_of(handler)
        if not isinstance(target, Checkpoint) or target.score_function or has_users_filter(handler):
            return False
        return saves(handler, self.book)

    def _resume(self) -> None:
        """Resumed from an epoch's last iteration, Ignite goes on without EPOCH_COMPLETED."""
        state, book = self._engine.state, self.book
        if not book.carrier.is_loaded:
            return
        is_between_epochs = state.iteration == state.epoch * (state.epoch_length or 0)
        is_over = is_between_epochs and book.epoch_number < state.epoch
        if is_over:
            self._follow_trainer()
            with book.without_sinks():  # the run that saved has delivered its last steps
                book.end_window()
        book.carrier.resume(
            epoch_is_over=is_over,
            skipped=["epoch_completed"] if is_over else [],
            repeated=["started", "epoch_started"] if self._stage == "train" else [],
        )
        self._write_unwritten()

    # Values that no event is left to carry. A rank that is `alone` waits for no other.

    def _finish(self, *, alone: bool) -> None:
        if not self._running or self._interrupted:
            return
        self._running = False
        try:
            self._deliver_the_rest(alone=alone)
        finally:
            self.book.abandon()
        self._show_summaries()
        self._summaries, self._summary_keys = {}, set()

    def _deliver_the_rest(self, *, alone: bool) -> None:
        book = self.book
        self._end_steps(alone=alone)
        if not alone:
            book.flush()
        else:
            if not book.depth and book.pending("epoch"):  # from before or after the epochs
                self._follow_trainer()
                book.begin_epoch(self._stage)
            book.abandon()
        self._write_unwritten()

    def _end_steps(self, *, alone: bool) -> None:
        """End the step and the window that are under way."""
        book, values = self.book, self.book.pending("step")
        # Unless the last step has ended the window, other ranks may have values in it.
        is_shared = book.has_window and not alone and bool(values or not book.last_step())
        if book.step_has_values():
            book.end_step(self._trainer.state.iteration)
        book.end_window()
        if is_shared:
            values = book.shared_values()
        write_alone(self._engine, handlers_of(self._engine)[_ITERATION_COMPLETED], values)

    def _write_unwritten(self) -> None:
        values = dict(self._unwritten)
        self._unwritten.clear()
        self._epoch_end.show(values)
        write_alone(self._engine, handlers_of(self._engine)[Events.EPOCH_COMPLETED], values)

    def _keep(self, record: Record) -> None:
        if record.level == "epoch":
            self._unwritten.update(record.values)
        elif record.level == "summary":
            self._summaries.update(record.values)
            if self.book.event is self._run_end:
                self._show_summaries()

    def _show_summaries(self) -> None:
        taken = self._engine.state.metrics.keys() | self._unwritten.keys()
        summaries = summary_keys(self._summaries, taken - self._summary_keys)
        self._summary_keys = set(summaries)
        self._run_end.show(summaries)
