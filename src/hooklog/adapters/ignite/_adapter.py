"""Runs an engine's events as the hooks of a logbook.

The adapter stands in for three methods of one engine: `run`, the one that fires an event, and the
process function. It calls each event's handlers itself, inside that event's hook.

Values reach Ignite's loggers through `state.metrics`, at ITERATION_COMPLETED, EPOCH_COMPLETED and
COMPLETED. Often no such event is left to carry a value: after an exception, `terminate()` or a
resume, and for an epoch's short last window. Then the adapter calls that event's loggers directly.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ignite.engine import Engine, Events, State
from ignite.handlers import Checkpoint, FastaiLRFinder

from hooklog import HookLogError, Record, Registry, Stage
from hooklog.adapters._event import EventLogbook, Level, SharedLogs, rename_summaries
from hooklog.adapters.ignite import _internals
from hooklog.adapters.ignite._completed import (
    CompletedEvent,
    is_plain_logger,
    keys_written_by,
    saves,
    write_without_event,
)
from hooklog.adapters.ignite._internals import Handler, handlers_of, id_of, target_of
from hooklog.integration import hook_name

_BEFORE_A_STEP = (Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED)
# Looking an event up in `Events`, hashing it and comparing it are all slow.
_IDS_BEFORE_A_STEP = set(map(id, _BEFORE_A_STEP))
_ITERATION_COMPLETED = Events.ITERATION_COMPLETED

_STEP_HOOKS = (*map(hook_name, _BEFORE_A_STEP), "process_function", "iteration_completed")
# A step ends inside its last hook, so that the loggers can still run there.
_TRAINING = Stage("epoch_started", _STEP_HOOKS, "epoch_completed", ends_step=False)
_EVALUATION = Stage("started", _STEP_HOOKS, "completed", training=False, ends_step=False)
# One handler is often attached to several of these: `EPOCH_COMPLETED(every=5) | COMPLETED`.
_SAME_HOOK = dict.fromkeys(("started", "terminate", "completed"), "epoch_completed")


class Adapter:
    """Runs the events of one engine inside the hooks of its logbook.

    A method that is called with `alone=True` waits for no other rank, as after an exception.
    """

    def __init__(
        self, engine: Engine, trainer: Engine, stage: str, rules: Registry, **options: Any
    ) -> None:
        self._engine = engine
        self._trainer = trainer
        self._stage = stage
        self._stage_hooks = _TRAINING if stage == "train" else _EVALUATION
        self.book = EventLogbook(
            rules,
            publish=self._collect,
            packages=["ignite"],
            stages={stage: self._stage_hooks},
            same_hook=_SAME_HOOK,
            **options,
        )
        # Step values stay in `state.metrics` for one event, and the others until the next epoch.
        self._step_logs = SharedLogs(self.book, "`engine.state.metrics`", self._metrics)
        self._epoch_logs = SharedLogs(self.book, "`engine.state.metrics`", self._metrics)
        self._unwritten: dict[str, float] = {}  # epoch values that no logger has been given
        self._summaries: dict[str, float] = {}
        self._summary_keys: set[str] = set()  # under which `state.metrics` has them
        self._hook_of_event: dict[Any, str] = {}
        self._late_monitors: dict[str, list[object]] = defaultdict(list)  # by hook
        self._checkpoints_on_all_ranks: dict[int, Handler] = {}  # by `id_of`
        self._is_running = False
        self._is_interrupted = False
        self._ignite_fire, self._ignite_process = _internals.take_over(
            engine, self._fire, self._process
        )
        vars(engine)["run"] = partial(self._run, engine.run)  # no event tells how a run ended

    # What stands in for the engine's methods

    def _run(self, run: Callable[..., State], *args: Any, **kwargs: Any) -> State:
        self._is_interrupted = False
        starters = map(target_of, handlers_of(self._trainer)[Events.STARTED])
        owners = (getattr(starter, "__self__", None) for starter in starters)
        is_trial = any(isinstance(owner, FastaiLRFinder) for owner in owners)
        with ExitStack() as stack:
            if is_trial:
                stack.enter_context(self.book.muted())
            stack.callback(self._finish_run, alone=True)
            if not is_trial:
                self._resume()
            state = run(*args, **kwargs)
            self._finish_run(alone=False)
        return state

    def _process(self, engine: Engine, batch: Any) -> Any:
        with self.book.hook("process_function"):
            return self._ignite_process(engine, batch)

    def _fire(self, event: Any, /, *args: Any, **kwargs: Any) -> None:
        """Fire the event through the engine's own method, with one handler that calls all."""
        handlers_by_event = handlers_of(self._engine)
        handlers = handlers_by_event[event]
        # Two short cuts for the events of each iteration, where no handler can log.
        if not handlers and id(event) in _IDS_BEFORE_A_STEP:
            self._ignite_fire(event, *args, **kwargs)
            return
        if event is _ITERATION_COMPLETED and all(map(is_plain_logger, handlers)):
            self._iteration_completed_for_loggers(handlers)
            return

        hook = self._hook_of_event.get(event)
        if hook is None:
            hook = hook_name(_internals.registered_event(self._engine, event))
            self._hook_of_event[event] = hook

        def call_all(*args: Any, **kwargs: Any) -> None:
            handlers_by_event[event] = handlers  # a handler may add or remove others
            match hook:
                case "started":
                    self._started(handlers)
                case "iteration_completed":
                    self._iteration_completed(handlers)
                case "epoch_completed" | "completed":
                    self._epoch_or_run_completed(hook, handlers)
                case _:
                    self._other_event(hook, handlers, *args, **kwargs)

        stand_in: list[Handler] = [(call_all, (), {})]
        handlers_by_event[event] = stand_in
        try:
            self._ignite_fire(event, *args, **kwargs)
        finally:
            if handlers_by_event[event] is stand_in:
                handlers_by_event[event] = handlers

    # The events

    def _started(self, handlers: list[Handler]) -> None:
        book = self.book
        self._finish_run(alone=True)  # an interrupted run that was not resumed
        self._epoch_logs.remove_added()
        self._is_running = True
        if self._stage != "train":
            book.tell_of_repeats(self._engine.state.dataloader)
        with book.hook("started"), ExitStack() as stack:
            self._follow_trainer()
            stack.enter_context(book.carrier.counted_once("started"))
            for handler in handlers:
                self._call(handler)
                if book.carrier.is_loaded:  # by this handler, so the later ones log in a resume
                    self._resume()
                    stack.enter_context(book.carrier.counted_once("started"))

    def _iteration_completed(self, handlers: list[Handler]) -> None:
        book = self.book
        event = self._new_event("iteration_completed", "step", handlers, self._step_logs)
        with book.hook("iteration_completed"):
            self._follow_trainer()
            try:
                event.run()
            except BaseException:
                write_without_event(self._engine, event.remaining, self._step_logs.added)
                raise
            finally:
                self._unwritten.clear()
                self._step_logs.remove_added()
        if not book.has_window and book.pending("step"):
            book.end_step(book.step_number)  # a logger's `output_transform` has logged

    def _iteration_completed_for_loggers(self, loggers: list[Handler]) -> None:
        """End the step first, and let Ignite call the loggers itself."""
        self.book.end_step(self._trainer.state.iteration)
        try:
            if loggers:  # or else the values can stay on their device
                self._step_logs.add(self._unwritten | self.book.last_step())
            self._ignite_fire(_ITERATION_COMPLETED)
        finally:
            self._unwritten.clear()
            self._step_logs.remove_added()

    def _epoch_or_run_completed(self, hook: str, handlers: list[Handler]) -> None:
        event = self._new_event(hook, "epoch", handlers, self._epoch_logs)
        self._end_step_and_window(alone=False)
        try:
            with self.book.hook(hook):
                if hook not in self._stage_hooks.end:  # the logbook flushes on entering that one
                    self.book.flush()
                if hook == "completed":
                    self._add_summaries()
                event.run()
        except BaseException:
            write_without_event(self._engine, event.remaining, self._unwritten)
            self._unwritten.clear()
            # At once, or an EXCEPTION_RAISED handler would make this rank wait for the others.
            self._deliver_all(alone=True)
            raise
        if hook == "epoch_completed":
            self._unwritten.clear()
            return
        # What no logger of COMPLETED has written goes to those of EPOCH_COMPLETED, after the run.
        for handler in handlers:
            for key in keys_written_by(handler, self._unwritten):
                del self._unwritten[key]

    def _other_event(
        self, hook: str, handlers: list[Handler], /, *args: Any, **kwargs: Any
    ) -> None:
        if hook == "interrupt":
            self._is_interrupted = True
        with self.book.hook(hook):
            if hook == "epoch_started":
                self._epoch_logs.remove_added()
                self._follow_trainer()
                self._compare_checkpoints()
            for handler in handlers:
                self._call(handler, *args, **kwargs)
        if hook == "exception_raised" and isinstance(args[0], HookLogError):
            self.book.warn(f"An EXCEPTION_RAISED handler swallowed this error: {args[0]}")
        skips_epoch_completed = self._engine.should_terminate_single_epoch == "skip_epoch_completed"
        if hook == "terminate_single_epoch" and skips_epoch_completed:
            self._deliver_all(alone=False)
            if self._stage == "train":
                self.book.abandon()

    def _new_event(
        self, hook: str, level: Level, handlers: list[Handler], logs: SharedLogs
    ) -> CompletedEvent:
        late = self._late_monitors[hook]
        return CompletedEvent(
            self.book, level, iter(handlers), logs, self._unwritten, late, self._engine, self._call
        )

    def _metrics(self) -> dict[str, Any]:
        return self._engine.state.metrics

    def _follow_trainer(self) -> None:
        state = self._trainer.state
        self.book.move_to(step=state.iteration, epoch=max(state.epoch - 1, 0))

    # Checkpoints

    def _call(self, handler: Handler, /, *args: Any, **kwargs: Any) -> None:
        """Call `handler`. If it is a Checkpoint of all ranks, it saves the values of all."""
        before = self.book.all_ranks_save
        self.book.all_ranks_save = id_of(handler) in self._checkpoints_on_all_ranks
        try:
            _internals.call(handler, *args, **kwargs)
        finally:
            self.book.all_ranks_save = before

    def _compare_checkpoints(self) -> None:
        """Find out whether saving may wait for all ranks. Some attach a Checkpoint on one only."""
        self._checkpoints_on_all_ranks = {}
        if self._engine is not self._trainer or not self.book.distributed:
            return
        event_names = []
        checkpoints = {}
        for event, handlers in handlers_of(self._engine).items():
            if event == Events.EXCEPTION_RAISED:  # which one rank may fire alone
                continue
            for handler in handlers:
                target = target_of(handler)
                if not isinstance(target, Checkpoint) or target.score_function is not None:
                    continue
                # With a score or a filter of the user's, the ranks may save at different times.
                if not _internals.has_users_filter(handler) and saves(handler, self.book):
                    event_names.append(str(getattr(event, "name", event)))
                    checkpoints[id_of(handler)] = handler
        event_names.sort()
        if all(names == event_names for names in self.book.gather(event_names)):
            self._checkpoints_on_all_ranks = checkpoints

    def _resume(self) -> None:
        """Go on from the state that the logbook has loaded, if there is one."""
        book = self.book
        if not book.carrier.is_loaded:
            return
        state = self._engine.state
        repeated = ["started", "epoch_started"] if self._stage == "train" else []
        is_between_epochs = state.iteration == state.epoch * (state.epoch_length or 0)
        if is_between_epochs and book.epoch_number < state.epoch:
            # Resumed from an epoch's last iteration, Ignite goes on without EPOCH_COMPLETED.
            self._follow_trainer()
            with book.without_sinks():  # the run that saved has delivered its last steps
                book.end_window()
            book.carrier.resume(epoch_is_over=True, skipped=["epoch_completed"], repeated=repeated)
        else:
            book.carrier.resume(repeated=repeated)
        self._write_epoch_values()

    # Values that no event is left to carry

    def _finish_run(self, *, alone: bool) -> None:
        if not self._is_running or self._is_interrupted:
            return
        self._is_running = False
        try:
            self._deliver_all(alone=alone)
        finally:
            self.book.abandon()
        self._add_summaries()
        self._summaries = {}
        self._summary_keys = set()

    def _deliver_all(self, *, alone: bool) -> None:
        book = self.book
        self._end_step_and_window(alone=alone)
        if alone:
            if not book.depth and book.pending("epoch"):  # from before or after the epochs
                self._follow_trainer()
                book.begin_epoch(self._stage)
            book.abandon()
        else:
            book.flush()
        self._write_epoch_values()

    def _end_step_and_window(self, *, alone: bool) -> None:
        """End those that are under way, and have the loggers of ITERATION_COMPLETED write them."""
        book = self.book
        values = book.pending("step")
        # A window may be open though this rank has no values in it, since other ranks may have.
        reduces_window = book.has_window and not alone and bool(values or not book.last_step())
        if book.step_has_values():
            book.end_step(self._trainer.state.iteration)
        book.end_window()
        if reduces_window:
            values = book.shared_values()
        write_without_event(self._engine, handlers_of(self._engine)[_ITERATION_COMPLETED], values)

    def _write_epoch_values(self) -> None:
        values = dict(self._unwritten)
        self._unwritten.clear()
        self._epoch_logs.add(values)
        write_without_event(self._engine, handlers_of(self._engine)[Events.EPOCH_COMPLETED], values)

    # What the logbook delivers

    def _collect(self, record: Record) -> None:
        if record.level == "epoch":
            self._unwritten.update(record.values)
        elif record.level == "summary":
            self._summaries.update(record.values)
            if self.book.validator.current == "completed":
                self._add_summaries()

    def _add_summaries(self) -> None:
        taken = self._metrics().keys() | self._unwritten.keys()
        summaries = rename_summaries(self._summaries, taken - self._summary_keys)
        self._summary_keys = set(summaries)
        self._epoch_logs.add(summaries)
