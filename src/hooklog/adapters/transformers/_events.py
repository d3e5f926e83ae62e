"""Fires an event on a Trainer's callbacks."""

import inspect
from copy import copy
from functools import lru_cache
from typing import Any

from hooklog import Logbook


def fire(
    trainer: Any,
    book: Logbook,
    event: str,
    args: Any,
    state: Any,
    keywords: dict[str, Any],
    callbacks: list[Any] | None = None,
) -> None:
    """Run `callbacks`, or all of the Trainer's, inside the event's hook."""
    whole = trainer.callback_handler
    if callbacks is None:
        callbacks = whole.callbacks
    together = _take_logbook(event, tuple(map(type, callbacks)))
    with book.hook(event):
        for group in [callbacks] if together else [[callback] for callback in callbacks]:
            handler = whole
            if len(group) != len(whole.callbacks):
                handler = copy(whole)
                handler.callbacks = group
            takes_logbook = together or _take_logbook(event, tuple(map(type, group)))
            extra = {"logbook": book} if takes_logbook else {}
            trainer.control = type(handler).call_event(
                handler, event, args, state, trainer.control, **keywords, **extra
            )


@lru_cache(maxsize=1024)
def _take_logbook(event: str, classes: tuple[type, ...]) -> bool:
    """A callback that lists the Trainer's keywords one by one would fail on a further one."""
    methods = filter(inspect.isfunction, (getattr(cls, event, None) for cls in classes))
    return all(
        any(it.name == "logbook" or it.kind is it.VAR_KEYWORD for it in parameters.values())
        for parameters in (inspect.signature(method).parameters for method in methods)
    )
