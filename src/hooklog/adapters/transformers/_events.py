"""Fires an event on a Trainer's callbacks."""

import inspect
from copy import copy
from functools import lru_cache
from typing import Any

from transformers import TrainerCallback

from hooklog import Logbook

_EMPTY_METHODS = dict(vars(TrainerCallback))


def nobody_listens(trainer: Any, event: str) -> bool:
    """Return whether all callbacks have the base class's method for `event`, which does nothing."""
    empty = _EMPTY_METHODS[event]
    for callback in trainer.callback_handler.callbacks:
        if getattr(getattr(callback, event), "__func__", None) is not empty:
            return False
    return True


def fire(
    trainer: Any,
    book: Logbook,
    event: str,
    args: Any,
    state: Any,
    keywords: dict[str, Any],
    callbacks: list[Any] | None = None,
) -> None:
    """Call `callbacks`, or all of the Trainer's, and give the logbook to those that take it."""
    whole = trainer.callback_handler
    if callbacks is None:
        callbacks = whole.callbacks
    if _take_logbook(event, tuple(map(type, callbacks))):
        keywords = {**keywords, "logbook": book}
    elif len(callbacks) > 1:
        for callback in callbacks:
            fire(trainer, book, event, args, state, keywords, [callback])
        return
    handler = whole
    if callbacks is not whole.callbacks:
        handler = copy(whole)
        handler.callbacks = callbacks
    call_event = type(handler).call_event
    trainer.control = call_event(handler, event, args, state, trainer.control, **keywords)


@lru_cache(maxsize=1024)
def _take_logbook(event: str, classes: tuple[type, ...]) -> bool:
    """A callback that lists the Trainer's keywords one by one would fail on a further one."""
    methods = filter(inspect.isfunction, (getattr(cls, event, None) for cls in classes))
    return all(
        any(it.name == "logbook" or it.kind is it.VAR_KEYWORD for it in parameters.values())
        for parameters in (inspect.signature(method).parameters for method in methods)
    )
