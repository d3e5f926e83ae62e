"""All that the adapter takes from the private names of an Ignite engine."""

import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ignite.engine import Engine

Function = Callable[..., Any]
# As an engine lists it: the function, its arguments and its keywords.
Handler = tuple[Function, tuple[Any, ...], dict[str, Any]]


def is_taken_over(engine: Engine) -> bool:
    """Return whether `engine` has a logbook."""
    return "_fire_event" in vars(engine)


def take_over(engine: Engine, fire: Function, process: Function) -> tuple[Function, Function]:
    """Replace how `engine` fires an event and processes a batch, and return how it did both.

    A handler of our own could not enclose the others.
    """
    originals = engine._fire_event, engine._process_function
    vars(engine).update(_fire_event=fire, _process_function=process)
    return originals


def handlers_of(engine: Engine) -> dict[Any, list[Handler]]:
    """Return the engine's own list of handlers for each event."""
    return engine._event_handlers


def registered_event(engine: Engine, event: Any) -> Any:
    """Return the registered event for which a filtered event, or the string of a name, stands."""
    return next((known for known in engine._allowed_events if known == event), event)


def call(handler: Handler, /, *event_args: Any, **event_kwargs: Any) -> None:
    """Call `handler` as an engine does: with the engine, the event's arguments, then its own."""
    function, args, kwargs = handler
    if args and isinstance(args[0], weakref.ref):
        engine = args[0]()
        function(engine, *event_args, *args[1:], **kwargs | event_kwargs)
    else:
        function(*event_args, *args, **kwargs | event_kwargs)


def id_of(handler: Handler) -> int:
    """Identify `handler`. Ignite makes all tuples anew when it removes one, but not their dicts."""
    _, _, kwargs = handler
    return id(kwargs)


def target_of(handler: Handler) -> Any:
    """Return what was attached, without the wrappers of Ignite's filters and profiler."""
    function: Any = handler[0]
    while _is_ignites_wrapper(function):
        function = function.__wrapped__
    return function


def has_users_filter(handler: Handler) -> bool:
    """Return whether an `event_filter` decides when it runs, and not `every`, `once` or such."""
    function, _, _ = handler
    function = getattr(function, "_profiler_original", function)
    if not _is_ignites_wrapper(function):
        return False
    event_filter = inspect.getclosurevars(function).nonlocals["event_filter"]
    return not str(getattr(event_filter, "__module__", "")).startswith("ignite.")


def _is_ignites_wrapper(function: object) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return "_parent" in vars(function) or "_profiler_original" in vars(function)
