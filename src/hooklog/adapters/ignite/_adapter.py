"""Ignite's events, translated. The engine's private names are touched here alone."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from ignite.engine import Engine, Events, State

from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.rule import hook_name
from hooklog._core.validator import OnViolation
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.record import Level, Record, Sink
from hooklog.adapters._handover import Guest, Order
from hooklog.adapters._shared import abandon, follow, open_logbook, undelivered, warn
from hooklog.adapters.ignite._handlers import Handler, call, keys_read, order_of, write_to_loggers

_BEFORE_EACH_STEP = {"get_batch_started", "get_batch_completed", "iteration_started"}


class Adapter:
    """One epoch of the logbook stays open for a whole run, and is flushed at each of Ignite's."""

    def __init__(
        self,
        engine: Engine,
        trainer: Engine,
        stage: str,
        registry: Registry | None,
        on_violation: OnViolation,
        sinks: Iterable[Sink],
    ) -> None:
        for given in (engine, trainer):
            if not isinstance(given, Engine):
                raise LogbookStateError(f"attach() takes an Engine, not a {type(given).__name__}.")
        if "_fire_event" in vars(engine):
            raise LogbookStateError(
                "This engine has a logbook already.\nUse the one that the first attach() returned."
            )
        preset = "ignite" if stage == "train" else "ignite-evaluator"
        self.book = open_logbook(
            preset, registry, on_violation, sinks, publish=self._hear, packages=["ignite"]
        )
        self._engine, self._trainer, self._stage = engine, trainer, stage
        self._guest = Guest(self.book, "`engine.state.metrics`")
        self._fresh: dict[str, float] = {}  # delivered by the logbook, and not yet to a logger
        self._summaries: dict[str, float] = {}
        self._hooks: dict[Any, str] = {}
        self._orders: dict[str, tuple[list[Handler], Order[Handler]]] = {}
        self._running = self._interrupted = False

        # A handler of our own could not enclose the others, nor see what a run ended with.
        self._ignite_run, self._process = engine.run, engine._process_function
        vars(engine).update(run=self._run, _fire_event=self._fire, _process_function=self._step)

    def _run(self, *args: Any, **kwargs: Any) -> State:
        self._interrupted = False
        try:
            state = self._ignite_run(*args, **kwargs)
            if self._running and not self._interrupted:
                self._finish(self.book.end_epoch)
            return state
        finally:
            if self._running and not self._interrupted:
                self._finish(partial(abandon, self.book))

    def _step(self, engine: Engine, batch: Any) -> Any:
        with self.book.hook("process_function"):
            return self._process(engine, batch)

    def _fire(self, event: Any, *args: Any, **kwargs: Any) -> None:
        """In place of the engine's own, which cannot pause between two handlers."""
        engine = self._engine
        engine.last_event_name = event
        hook = self._hooks.get(event) or self._name(event)
        listed = engine._event_handlers[event]
        if not listed and hook in _BEFORE_EACH_STEP:
            return
        engine.logger.debug("Firing handlers for event %s", event)
        with self.book.hook(hook):
            match hook:
                case "iteration_completed":
                    self._iteration_completed(listed)
                    return
                case "epoch_completed":
                    self._epoch_completed(listed)
                    return
                case "completed":
                    self._completed(listed)
                    return
                case "started":
                    self._start()
                case "epoch_started":
                    self._guest.withdraw(engine.state.metrics)
                    self._follow()
                case "interrupt":
                    self._interrupted = True
            for handler in listed:
                call(handler, args, kwargs)
        if hook == "exception_raised" and isinstance(args[0], HookLogError):
            warn(self.book, f"An EXCEPTION_RAISED handler swallowed this error: {args[0]}")
        skips = engine.should_terminate_single_epoch == "skip_epoch_completed"
        if hook == "terminate_single_epoch" and skips:
            self._deliver_the_rest(self.book.flush)

    def _name(self, event: Any) -> str:
        """To Ignite, a filtered event and the string of its name are the registered event."""
        registered = next(
            (known for known in self._engine._allowed_events if known == event), event
        )
        return self._hooks.setdefault(event, hook_name(registered))

    def _start(self) -> None:
        if self._running:  # an interrupted run that was not resumed
            self._finish(partial(abandon, self.book))
        self._guest.withdraw(self._engine.state.metrics)
        self.book.begin_epoch(self._stage)
        self._running = True
        self._follow()

    def _follow(self) -> None:
        state = self._trainer.state
        follow(self.book, step=state.iteration, epoch=max(state.epoch - 1, 0))

    def _iteration_completed(self, listed: list[Handler]) -> None:
        try:
            self._call_in_order("iteration_completed", listed, "step", self._end_step)
        finally:
            self._fresh.clear()
            self._guest.withdraw(self._engine.state.metrics)
        self._deliver_stranded_step()

    def _end_step(self) -> None:
        self.book.end_step(self._trainer.state.iteration)
        self._guest.show(self._engine.state.metrics, self._fresh)

    def _epoch_completed(self, listed: list[Handler]) -> None:
        self._flush()
        try:
            self._call_in_order("epoch_completed", listed, "epoch", self._flush)
        finally:
            self._fresh.clear()
        self._deliver_the_rest(self.book.flush)

    def _completed(self, listed: list[Handler]) -> None:
        def deliver() -> None:
            self._flush()
            self._show_summaries()

        self._flush()
        try:
            self._call_in_order("completed", listed, "epoch", deliver)
        finally:
            for key in keys_read(listed, self._fresh):
                del self._fresh[key]

    def _flush(self) -> None:
        self._deliver_stranded_step()
        self.book.flush()
        self._guest.show(self._engine.state.metrics, self._fresh)

    def _show_summaries(self) -> None:
        self._guest.show_summaries(self._engine.state.metrics, self._summaries)
        self._summaries.clear()

    def _finish(self, end_epoch: Callable[[], None]) -> None:
        self._running = False
        try:
            self._deliver_the_rest(end_epoch)
        finally:
            abandon(self.book)
        self._show_summaries()

    def _deliver_stranded_step(self) -> None:
        """Step values that no ITERATION_COMPLETED is left to carry."""
        if undelivered(self.book, "step"):
            waiting, self._fresh = self._fresh, {}
            self.book.end_step(self._trainer.state.iteration)
            late, self._fresh = self._fresh, waiting
            handlers = self._engine._event_handlers[Events.ITERATION_COMPLETED]
            write_to_loggers(self._engine, handlers, late)

    def _deliver_the_rest(self, reduce: Callable[[], None]) -> None:
        """Those, and epoch values that no EPOCH_COMPLETED is left to carry."""
        self._deliver_stranded_step()
        reduce()
        late, self._fresh = self._fresh, {}
        self._guest.show(self._engine.state.metrics, late)
        write_to_loggers(self._engine, self._engine._event_handlers[Events.EPOCH_COMPLETED], late)

    def _call_in_order(
        self, hook: str, listed: list[Handler], level: Level, deliver: Callable[[], None]
    ) -> None:
        known, order = self._orders.get(hook, ([], None))
        if order is None or len(known) != len(listed) or any(map(operator.is_not, known, listed)):
            known, order = self._orders[hook] = list(listed), order_of(listed)

        def peek() -> None:
            self._guest.show(self._engine.state.metrics, self._fresh | pending())

        def again() -> None:
            if level == "epoch" or pending():
                before = dict(self._fresh)
                deliver()
                new = {key: it for key, it in self._fresh.items() if it is not before.get(key)}
                write_to_loggers(self._engine, called, new)

        pending = partial(undelivered, self.book, level)
        called: list[Handler] = []
        try:
            for handler in order.walk(peek, deliver, again, pending):
                called.append(handler)
                call(handler)
        except BaseException:
            skipped = [handler for handler in known if id(handler) not in map(id, called)]
            write_to_loggers(self._engine, skipped, self._fresh)
            raise
        for handler in islice(listed, len(known), None):  # added by one of the others
            call(handler)

    def _hear(self, record: Record) -> None:
        (self._summaries if record.level == "summary" else self._fresh).update(record.values)
