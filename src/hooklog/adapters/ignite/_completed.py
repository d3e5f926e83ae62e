"""The events in which values arrive in `state.metrics`, and Ignite's handlers that read them.

A monitor whose key is missing has to run after the other handlers. But a score function does not
declare its key, and a filter may skip the monitor altogether. So the monitor starts in its turn,
with a view in place of `state.metrics`. If it looks up a key that is missing, the view calls the
remaining handlers, and only then answers. In later events that monitor is postponed at once.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, EarlyStopping, ProgressBar, ReduceLROnPlateauScheduler
from ignite.handlers.base_logger import BaseLogger, BaseOutputHandler

from hooklog.adapters._event import EndEvent
from hooklog.adapters.ignite._internals import Function, Handler, call, target_of

_STOCK_CLASSES = {BaseOutputHandler, Checkpoint, EarlyStopping, ReduceLROnPlateauScheduler}


@dataclass
class CompletedEvent(EndEvent[Handler]):
    """One firing of ITERATION_COMPLETED, EPOCH_COMPLETED or COMPLETED.

    The `late_monitors` are always postponed: in their turn, a value that Ignite keeps from an
    earlier firing would pass for the new one.
    """

    engine: Engine
    call_handler: Function  # calls any handler that is no monitor

    def name_of(self, handler: Handler) -> str:
        target = target_of(handler)
        return str(getattr(target, "__qualname__", type(target).__name__))

    def is_logger(self, handler: Handler) -> bool:
        target = target_of(handler)
        if isinstance(target, MethodType):
            return isinstance(target.__self__, BaseLogger) and target.__name__ == "close"
        return _stock_class(target) is BaseOutputHandler

    def must_postpone(self, handler: Handler) -> bool:
        target = target_of(handler)
        if self.postponed and _stock_class(target) is Checkpoint:
            # It stays behind a monitor whose work it saves.
            for monitor in map(target_of, self.postponed):
                optimizer = getattr(monitor, "optimizer", monitor)
                if saves(handler, monitor) or saves(handler, optimizer):
                    return True
        return target in self.late_monitors

    def call(self, handler: Handler) -> None:
        target = target_of(handler)
        stock_class = _stock_class(target)
        if stock_class in (Checkpoint, EarlyStopping) and target.score_function is not None:
            score = partial(self._read_through_view, handler, target.score_function)
            with _replaced(target, score_function=score):
                call(handler)
        elif stock_class is ReduceLROnPlateauScheduler:
            self._read_through_view(handler, lambda _: call(handler), self.engine)
        else:
            self.call_handler(handler)

    def _read_through_view(self, monitor: Handler, read: Function, engine: Engine) -> Any:
        """Return `read(engine)`. If it looks up a missing key, the remaining handlers run first."""
        state = engine.state
        metrics = state.metrics
        target = target_of(monitor)
        others_errors: list[BaseException] = []

        def call_the_others() -> None:
            state.metrics = metrics
            if self.has_delivered:
                return
            self.late_monitors.append(target)
            self.postponed.append(monitor)  # only meanwhile, for a Checkpoint that saves it
            try:
                self.call_remaining_and_deliver()
            except BaseException as error:
                others_errors.append(error)
                raise
            finally:
                self.postponed.remove(monitor)

        view: Any = _MetricsView(metrics)
        view.on_missing = call_the_others
        view.monitored_key = getattr(target, "metric_name", None)
        state.metrics = view
        try:
            return read(engine)
        finally:
            if state.metrics is view:
                state.metrics = metrics
            if others_errors:  # a score function may have caught it
                raise others_errors[0]


class _MetricsView(ChainMap[str, Any]):
    """A view of `state.metrics` that calls `on_missing` before it gives up on a key.

    A test with `in` does so only for `monitored_key`, which a plateau scheduler tests for first.
    """

    on_missing: Callable[[], None] | None = None  # a copy of the view has none
    monitored_key: str | None = None

    def __missing__(self, key: str) -> Any:
        if self.on_missing is not None:
            self.on_missing()
        return self.maps[0][key]

    def __contains__(self, key: object) -> bool:
        if key == self.monitored_key and key not in self.maps[0] and self.on_missing is not None:
            self.on_missing()
        return super().__contains__(key)


def saves(checkpoint: Handler, part: object) -> bool:
    """Return whether `part` is in the `to_save` of a Checkpoint. A ModelCheckpoint is passed it."""
    _, args, kwargs = checkpoint
    unsearched = [target_of(checkpoint).to_save, *args, kwargs]
    while unsearched:
        item = unsearched.pop()
        if item is part:
            return True
        if isinstance(item, Mapping):
            unsearched.extend(item.values())
        elif isinstance(item, list):
            unsearched.extend(item)
    return False


def is_plain_logger(handler: Handler) -> bool:
    """Return whether `handler` is one of Ignite's loggers, with no transform that may log."""
    target = target_of(handler)
    return _stock_class(target) is BaseOutputHandler and target.output_transform is None


def keys_written_by(handler: Handler, keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that `handler` writes, if it is a logger. A progress bar is none."""
    _, args, _ = handler
    target = target_of(handler)
    is_bar = any(isinstance(argument, ProgressBar) for argument in args)
    if is_bar or _stock_class(target) is not BaseOutputHandler:
        return []
    names = target.metric_names or ()
    return [key for key in keys if names == "all" or key in names]


def write_without_event(
    engine: Engine, handlers: Iterable[Handler], values: Mapping[str, float]
) -> None:
    """Have the loggers among `handlers` write `values` and nothing else, past their filters."""
    for handler in handlers:
        if names := keys_written_by(handler, values):
            _, args, kwargs = handler
            logger = target_of(handler)
            with (
                _replaced(logger, metric_names=names, output_transform=None, state_attributes=None),
                _replaced(engine.state, metrics=dict(values)),
            ):
                call((logger, args, kwargs))


def _stock_class(target: Any) -> type | None:
    """Return which of Ignite's loggers and monitors `target` is, unless it runs a user's code."""
    for base in type(target).__mro__:
        if base in _STOCK_CLASSES and target.__call__.__module__.startswith("ignite."):
            return base
    return None


@contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
