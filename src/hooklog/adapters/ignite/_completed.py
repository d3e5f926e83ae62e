"""The events in which values arrive in `state.metrics`, and Ignite's handlers that read them."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, EarlyStopping, ProgressBar, ReduceLROnPlateauScheduler
from ignite.handlers.base_logger import BaseLogger, BaseOutputHandler

from hooklog.adapters._event import Event, EventLogbook, Level
from hooklog.adapters.ignite._internals import Function, Handler, call, target_of

_KINDS = {BaseOutputHandler, Checkpoint, EarlyStopping, ReduceLROnPlateauScheduler}


class Completed(Event[Handler]):
    """ITERATION_COMPLETED, EPOCH_COMPLETED or COMPLETED of one engine."""

    place = "`engine.state.metrics`"

    def __init__(
        self,
        book: EventLogbook,
        level: Level,
        delivered: dict[str, float],
        engine: Engine,
        call_handler: Function,
    ) -> None:
        super().__init__(book, level, delivered)
        self._engine, self._call_handler = engine, call_handler
        # Monitors that have had to wait always do: in their place, the value that Ignite keeps
        # from the last event would pass for the new one.
        self._late: list[Any] = []

    @property
    def shared(self) -> dict[str, Any]:  # type: ignore[override]
        return self._engine.state.metrics

    def name_of(self, handler: Handler) -> str:
        target = target_of(handler)
        return str(getattr(target, "__qualname__", type(target).__name__))

    def is_logger(self, handler: Handler) -> bool:
        target = target_of(handler)
        if isinstance(target, MethodType):
            return isinstance(target.__self__, BaseLogger) and target.__name__ == "close"
        return _kind_of(target) is BaseOutputHandler

    def must_wait(self, handler: Handler) -> bool:
        target = target_of(handler)
        if self.waiting and _kind_of(target) is Checkpoint:
            # It stays behind a monitor whose work it saves.
            monitors = [target_of(it) for it in self.waiting]
            optimizers = [it.optimizer for it in monitors if hasattr(it, "optimizer")]
            if any(saves(handler, part) for part in monitors + optimizers):
                return True
        return target in self._late

    def call(self, handler: Handler) -> None:
        target = target_of(handler)
        kind = _kind_of(target)
        if kind in (Checkpoint, EarlyStopping) and target.score_function is not None:
            score = partial(self._read_or_wait, handler, target.score_function)
            with _replaced(target, score_function=score):
                call(handler)
        elif kind is ReduceLROnPlateauScheduler:
            self._read_or_wait(handler, lambda _: call(handler), self._engine)
        else:
            self._call_handler(handler)

    def _read_or_wait(self, monitor: Handler, read: Function, engine: Engine) -> Any:
        """Call `read` for a monitor. If it looks up a missing key, the other handlers run first.

        Only the look-up shows the key of a score function, and that no filter keeps a monitor out.
        """
        state, metrics, target = engine.state, engine.state.metrics, target_of(monitor)
        failures: list[BaseException] = []

        def wait() -> None:
            state.metrics = metrics
            if self.has_delivered:
                return
            self._late.append(target)
            self.waiting.append(monitor)
            try:
                self.call_the_rest()
            except BaseException as error:
                failures.append(error)
                raise
            finally:
                self.waiting.remove(monitor)

        view: Any = _Awaited(metrics)
        view.wait, view.required = wait, getattr(target, "metric_name", None)
        state.metrics = view
        try:
            return read(engine)
        finally:
            if state.metrics is view:
                state.metrics = metrics
            if failures:  # another handler's, which is not a score function's to catch
                raise failures[0]


class _Awaited(ChainMap[str, Any]):
    """A view of `state.metrics` that calls `wait` before it gives up on a key.

    A mere test for a key waits only for the `required` one.
    """

    wait: Callable[[], None] | None = None  # a copy has none
    required: str | None = None

    def __missing__(self, key: str) -> Any:
        if self.wait is not None:
            self.wait()
        return self.maps[0][key]

    def __contains__(self, key: object) -> bool:
        if key == self.required and key not in self.maps[0] and self.wait is not None:
            self.wait()
        return super().__contains__(key)


def saves(checkpoint: Handler, part: object) -> bool:
    """Return whether `part` is in the `to_save` of a Checkpoint. A ModelCheckpoint is passed it."""
    _, args, kwargs = checkpoint
    found = [target_of(checkpoint).to_save, *args, kwargs]
    for item in found:
        if isinstance(item, Mapping | list):
            found += item.values() if isinstance(item, Mapping) else item
    return any(item is part for item in found)


def only_writes(handler: Handler) -> bool:
    """Return whether it is one of Ignite's loggers, with no transform that may log."""
    output = target_of(handler)
    return _kind_of(output) is BaseOutputHandler and output.output_transform is None


def wanted_by(handler: Handler, keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that `handler` writes, if it is a logger. A progress bar is none."""
    output = target_of(handler)
    is_bar = any(isinstance(argument, ProgressBar) for argument in handler[1])
    if is_bar or _kind_of(output) is not BaseOutputHandler:
        return []
    names = output.metric_names or ()
    return [key for key in keys if names == "all" or key in names]


def write_alone(engine: Engine, handlers: Iterable[Handler], values: Mapping[str, float]) -> None:
    """Have the loggers among `handlers`, whose event never came, write `values` and no more."""
    for handler in handlers:
        if names := wanted_by(handler, values):
            output = target_of(handler)
            only = {"metric_names": names, "output_transform": None, "state_attributes": None}
            with _replaced(output, **only), _replaced(engine.state, metrics=dict(values)):
                call((output, *handler[1:]))


def _kind_of(target: Any) -> type | None:
    """Return which of Ignite's loggers and monitors `target` is, unless it runs a user's code."""
    for kind in type(target).__mro__:
        if kind in _KINDS and target.__call__.__module__.startswith("ignite."):
            return kind
    return None


@contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
