"""Calling Ignite's handlers, and telling them apart."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from ignite.handlers.base_logger import BaseOutputHandler

from hooklog import Logbook

# As an engine lists it: the function, its arguments and its keywords.
Handler = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def call(handler: Handler, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] = {}) -> None:
    """Call `handler` as an engine does: with the engine, the event's arguments, then its own."""
    function, own, own_kwargs = handler
    if own and isinstance(own[0], weakref.ref):
        function(own[0](), *args, *own[1:], **{**own_kwargs, **kwargs})
    else:
        function(*args, *own, **{**own_kwargs, **kwargs})


def target_of(handler: Handler) -> Any:
    """Return what was attached, without the wrapper of an event's filter."""
    function = handler[0]
    while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def is_logger(handler: Handler) -> bool:
    """Return whether it is one of Ignite's own output handlers, or a progress bar's."""
    target = target_of(handler)
    return isinstance(target, BaseOutputHandler) and target.__module__.startswith("ignite.")


def only_logs_constants(handler: Handler, book: Logbook) -> bool:
    """Return whether it is like `lambda: book.log("rare", 1)`, and so can do nothing but log.

    Programs of release 0.1.0 count on such a lambda's value being there for all handlers. Only
    its code tells it from a lambda that changes the training, and so must keep its place.
    """
    function = target_of(handler)
    if not isinstance(function, FunctionType) or function.__name__ != "<lambda>":
        return False
    code = function.__code__
    if code.co_varnames or any(map(inspect.iscode, code.co_consts)):
        return False
    # `log` is the logbook's method, unless a global has that name.
    variables = {"log": book} | function.__globals__
    named = [variables.get(name) for name in code.co_names]
    try:
        named += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is not assigned yet
        return False
    return all(value is book for value in named)
