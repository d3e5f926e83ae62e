"""Ignite's handlers: calling them, and telling them apart."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from hooklog import Logbook

Handler = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def call(handler: Handler, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] = {}) -> None:
    """As an engine does: the engine if it was asked for, the event's arguments, then its own."""
    function, own, own_kwargs = handler
    if own and isinstance(own[0], weakref.ref):
        function(own[0](), *args, *own[1:], **{**own_kwargs, **kwargs})
    else:
        function(*args, *own, **{**own_kwargs, **kwargs})


def target_of(handler: Handler) -> Any:
    """Return what was attached, without the wrapper of an event's filter."""
    function = handler[0]
    is_wrapped = inspect.isfunction(function) and hasattr(function, "__wrapped__")
    return inspect.unwrap(function, stop=inspect.ismethod) if is_wrapped else function


def only_logs_constants(handler: Handler, book: Logbook) -> bool:
    """Whether it is like `lambda: book.log("rare", 1)`, whose place can matter to nothing else.

    Such a lambda has no argument, and names nothing but `log` and this logbook.
    """
    function = target_of(handler)
    if not (inspect.isfunction(function) and function.__name__ == "<lambda>"):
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
