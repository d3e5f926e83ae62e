"""What Ignite's own handlers do with `engine.state.metrics`."""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, EarlyStopping, ProgressBar, ReduceLROnPlateauScheduler
from ignite.handlers.base_logger import BaseOutputHandler
from ignite.handlers.fbresearch_logger import FBResearchLogger
from ignite.metrics import Metric

from hooklog._logbook.book import Logbook
from hooklog.adapters._handover import Order, Role, role_without_writes
from hooklog.adapters._source import Source

Handler = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_LOGGERS = (BaseOutputHandler, FBResearchLogger)
_MONITORS = (Checkpoint, EarlyStopping, ReduceLROnPlateauScheduler)


def call(handler: Handler, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] = {}) -> None:
    """As an engine does: the engine if it was asked for, the event's arguments, then its own."""
    function, own, own_kwargs = handler
    if own and isinstance(own[0], weakref.ref):
        function(own[0](), *args, *own[1:], **{**own_kwargs, **kwargs})
    else:
        function(*args, *own, **{**own_kwargs, **kwargs})


def order_of(handlers: list[Handler]) -> Order[Handler]:
    source = Source("ignite", [_unwrapped(handler[0]) for handler in handlers])

    def role(handler: Handler) -> Role:
        function, args, kwargs = handler
        function = _unwrapped(function)
        owner = getattr(function, "__self__", function)
        if isinstance(owner, Metric):
            return Role.WRITES if function == owner.completed else Role.NEITHER
        if type(owner) is Checkpoint and owner.score_function is None:
            saves_book = any(isinstance(part, Logbook) for part in owner.to_save.values())
            return Role.READS if saves_book else Role.FOLLOWS
        if isinstance(owner, _LOGGERS + _MONITORS):
            return Role.LOGS if isinstance(owner, _LOGGERS) else Role.READS
        usage = source.usage(function, *args, *kwargs.values())
        reads = usage.names & {"metrics", "read"}
        # Running an evaluator, or firing an event, gives other handlers their turn to write.
        runs = "run" in usage.names and any(issubclass(kind, Engine) for kind in usage.kinds)
        if usage.writes or runs or usage.names & {"summary", "fire_event"}:
            return Role.WRITES_AND_PEEKS if reads else Role.WRITES
        # A package that is given the metrics, and no logbook, is taken for a tracker.
        unsure = usage.unsure and (Logbook in usage.kinds or not reads)
        return role_without_writes(usage, reads, unsure)

    return Order(handlers, role)


def keys_read(handlers: Iterable[Handler], keys: Iterable[str]) -> set[str]:
    """Those of `keys` that a logger among `handlers` writes."""
    return {key for output, _ in _loggers(handlers) for key in _selected(output, keys)}


def write_to_loggers(engine: Engine, handlers: list[Handler], values: Mapping[str, float]) -> None:
    """Have the loggers among `handlers` write `values` alone, though their event does not fire."""
    for output, (_, args, kwargs) in _loggers(handlers if values else ()):
        if keys := _selected(output, values):
            alone = copy.copy(output)
            alone.metric_names, alone.output_transform, alone.state_attributes = keys, None, None
            metrics, engine.state.metrics = engine.state.metrics, dict(values)
            try:
                alone(engine, *args, **kwargs)
            finally:
                engine.state.metrics = metrics


def _loggers(handlers: Iterable[Handler]) -> Iterator[tuple[BaseOutputHandler, Handler]]:
    for function, args, kwargs in handlers:
        args = tuple(arg for arg in args if not isinstance(arg, weakref.ref))
        output = _unwrapped(function)
        if isinstance(output, BaseOutputHandler) and args and not isinstance(args[0], ProgressBar):
            yield output, (function, args, kwargs)


def _selected(output: BaseOutputHandler, keys: Iterable[str]) -> list[str]:
    wanted = output.metric_names or ()
    return [key for key in keys if wanted == "all" or key in wanted]


def _unwrapped(function: Callable[..., Any]) -> Any:
    """Without the wrapper of an event's filter. A bound method keeps its object."""
    return inspect.unwrap(function, stop=inspect.ismethod)
