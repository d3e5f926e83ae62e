"""The events in which values arrive in `state.metrics`, and Ignite's handlers that read them."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from types import MethodType
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, EarlyStopping, ProgressBar, ReduceLROnPlateauScheduler
from ignite.handlers.base_logger import BaseLogger, BaseOutputHandler

from hooklog.adapters._event import Event, Level
from hooklog.adapters.ignite._checkpoints import EngineLogbook, has_part
from hooklog.adapters.ignite._internals import Handler, call, target_of


class Completed(Event[Handler]):
    """ITERATION_COMPLETED, or EPOCH_COMPLETED and COMPLETED, of one engine.

    Attributes:
        epoch_start: The iteration after which the epoch began, or None before a run's first.
    """

    book: EngineLogbook
    place = "`engine.state.metrics`"

    def __init__(
        self, book: EngineLogbook, level: Level, delivered: dict[str, float], engine: Engine
    ) -> None:
        super().__init__(book, level, delivered)
        self._engine = engine
        self.epoch_start: int | None = None
        # Monitors that have had to wait always do: in their place, the value that Ignite keeps
        # from the last event would pass for the new one.
        self._late: dict[int, Any] = {}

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
        return _is_ignites(target, BaseOutputHandler)

    def must_wait(self, handler: Handler) -> bool:
        target = target_of(handler)
        if self.waiting and _is_ignites(target, Checkpoint):
            monitors = [target_of(it) for it in self.waiting]
            optimizers = [it.optimizer for it in monitors if hasattr(it, "optimizer")]
            if any(has_part(handler, part) for part in monitors + optimizers):
                return True
        return id(target) in self._late

    def begin_epoch(self) -> None:
        """Count as Ignite does: only a run's first epoch can go on from the middle."""
        state = self._engine.state
        is_first = self.epoch_start is None
        done = state.iteration % state.epoch_length if is_first and state.epoch_length else 0
        self.epoch_start = state.iteration - done

    def ends_epoch(self) -> bool:
        engine = self._engine
        is_last = engine.state.iteration - (self.epoch_start or 0) == engine.state.epoch_length
        return is_last or bool(engine.should_terminate or engine.should_terminate_single_epoch)

    def call(self, handler: Handler) -> None:
        target = target_of(handler)
        if _is_ignites(target, (Checkpoint, EarlyStopping)) and target.score_function is not None:
            score = partial(self._patiently, handler, target.score_function)
            with _replaced(target, score_function=score):
                call(handler)
        elif _is_ignites(target, ReduceLROnPlateauScheduler):
            self._patiently(handler, lambda _: call(handler), self._engine)
        else:
            self.book.call(handler)

    def _patiently(self, monitor: Handler, read: Callable[[Engine], Any], engine: Engine) -> Any:
        """Call `read` for a monitor. A look-up of a missing key waits for the other handlers.

        Only the look-up shows the key of a score function, and that no filter keeps a monitor out.
        """
        state, metrics, target = engine.state, engine.state.metrics, target_of(monitor)
        failures: list[BaseException] = []

        def wait() -> None:
            state.metrics = metrics
            self._late[id(target)] = target
            if self.book.event is not self:
                return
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


def only_writes(handler: Handler) -> bool:
    """Return whether it is one of Ignite's loggers, with no transform that may log."""
    output = target_of(handler)
    return _is_ignites(output, BaseOutputHandler) and output.output_transform is None


def wanted_by(handlers: Iterable[Handler], keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that a logger among `handlers` writes. A progress bar is none."""
    lists = [
        output.metric_names or ()
        for handler in handlers
        if _is_ignites(output := target_of(handler), BaseOutputHandler)
        and not any(isinstance(argument, ProgressBar) for argument in handler[1])
    ]
    return [key for key in keys if any(names == "all" or key in names for names in lists)]


def write_alone(engine: Engine, handlers: Iterable[Handler], values: Mapping[str, float]) -> None:
    """Have the loggers among `handlers`, whose event never came, write `values` and no more."""
    for handler in handlers:
        if names := wanted_by([handler], values):
            output = target_of(handler)
            only = {"metric_names": names, "output_transform": None, "state_attributes": None}
            with _replaced(output, **only), _replaced(engine.state, metrics=dict(values)):
                call((output, *handler[1:]))


def _is_ignites(target: Any, kind: type | tuple[type, ...]) -> bool:
    """Return whether `target` is of `kind`, and no subclass that runs a user's code instead."""
    return _is_ignites_class(type(target), kind)  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _is_ignites_class(cls: type, kind: type | tuple[type, ...]) -> bool:
    return issubclass(cls, kind) and cls.__call__.__module__.startswith("ignite.")


@contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
