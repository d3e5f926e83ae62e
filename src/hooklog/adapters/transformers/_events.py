"""Fires an event on a Trainer's callbacks."""

import inspect
from copy import copy
from functools import lru_cache
from typing import Any

from transformers import DefaultFlowCallback, ProgressCallback, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from hooklog import Logbook

# The events of each batch, with those of Transformers' own methods for them that log nothing.
SILENT_METHODS = {
    event: {getattr(cls, event) for cls in (TrainerCallback, DefaultFlowCallback, ProgressCallback)}
    for event in (
        "on_step_begin",
        "on_substep_end",
        "on_pre_optimizer_step",
        "on_optimizer_step",
        "on_step_end",
        "on_prediction_step",
    )
}
_EMPTY_METHODS = {event: getattr(TrainerCallback, event) for event in SILENT_METHODS}
_CALL_EVENT = CallbackHandler.call_event


def fire_in_batch(
    trainer: Any, book: Logbook, event: str, args: Any, state: Any, keywords: dict[str, Any]
) -> None:
    """Fire an event of each batch, which needs its hook only if a callback may log in it."""
    handler, empty = trainer.callback_handler, _EMPTY_METHODS[event]
    call_event = type(handler).call_event
    has_work = call_event is not _CALL_EVENT
    for callback in handler.callbacks:
        method = getattr(getattr(callback, event), "__func__", None)
        if method is empty:
            continue
        if method not in SILENT_METHODS[event]:
            with book.hook(event):
                fire(trainer, book, event, args, state, keywords)
            return
        has_work = True
    if has_work:
        trainer.control = call_event(handler, event, args, state, trainer.control, **keywords)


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
