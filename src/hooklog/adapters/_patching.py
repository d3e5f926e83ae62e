"""Wraps the methods of one object of a framework, and leaves its class alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hooklog import Logbook

Method = Callable[..., Any]


def wrap(owner: object, name: str, wrapper: Method) -> None:
    """Send the calls of a method to `wrapper`, which gets that method as its first argument.

    An earlier patch on the instance stays in force. There is no closure, so `owner` still pickles.
    """
    method = vars(owner).get(name) or partial(_call_on_class, owner, name)
    setattr(owner, name, partial(wrapper, method))


def in_hook(book: Logbook, hook: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Call `method` inside `hook`."""
    with book.hook(hook):
        return method(*args, **kwargs)


def _call_on_class(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(owner), name)(owner, *args, **kwargs)
