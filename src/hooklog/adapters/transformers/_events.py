"""Fires an event on a Trainer's callbacks, and gives them the logbook."""

import inspect
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from transformers import (
    DefaultFlowCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_callback import CallbackHandler

from hooklog import Logbook

BATCH_EVENTS = {
    "on_step_begin",
    "on_substep_end",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_step_end",
    "on_prediction_step",
}
# Transformers' own methods for those events: the one that does nothing, and those that log nothing.
_EMPTY_METHOD = {name: getattr(TrainerCallback, name) for name in BATCH_EVENTS}
_SILENT_METHODS = {
    name: {getattr(DefaultFlowCallback, name), getattr(ProgressCallback, name)}
    for name in BATCH_EVENTS
}
_STOCK_CALL_EVENT = CallbackHandler.call_event


@dataclass(slots=True)
class Event:
    """One event, with the arguments for its callbacks. Firing it updates `trainer.control`."""

    trainer: Any
    book: Logbook
    name: str
    args: TrainingArguments
    state: TrainerState
    keywords: dict[str, Any]

    def fire(self, callbacks: list[TrainerCallback] | None = None) -> None:
        """Call `callbacks`, or all of the Trainer's. Those that accept it get the logbook."""
        handler = self.trainer.callback_handler
        if callbacks is not None:
            handler = copy(handler)
            handler.callbacks = callbacks
        if _all_accept_logbook(self.name, tuple(map(type, handler.callbacks))):
            self._call_event(handler, self.keywords | {"logbook": self.book})
        elif len(handler.callbacks) == 1:
            self._call_event(handler, self.keywords)
        else:
            for callback in handler.callbacks:
                self.fire([callback])

    def fire_in_hook(self, callbacks: list[TrainerCallback] | None = None) -> None:
        """Like `fire`, inside the event's hook."""
        with self.book.hook(self.name):
            self.fire(callbacks)

    def fire_in_batch(self) -> None:
        """Like `fire_in_hook`, for one of `BATCH_EVENTS`. It skips what no callback needs."""
        handler = self.trainer.callback_handler
        empty_method = _EMPTY_METHOD[self.name]
        has_work = type(handler).call_event is not _STOCK_CALL_EVENT
        for callback in handler.callbacks:
            method = getattr(getattr(callback, self.name), "__func__", None)
            if method is empty_method:
                continue
            if method not in _SILENT_METHODS[self.name]:
                self.fire_in_hook()
                return
            has_work = True
        if has_work:
            self._call_event(handler, self.keywords)

    def _call_event(self, handler: Any, keywords: dict[str, Any]) -> None:
        call_event = type(handler).call_event  # the instance has the bridge's in its place
        self.trainer.control = call_event(
            handler, self.name, self.args, self.state, self.trainer.control, **keywords
        )


@lru_cache(maxsize=1024)
def _all_accept_logbook(event: str, classes: tuple[type, ...]) -> bool:
    """Return False if a callback lists the Trainer's keywords one by one, and takes no other."""
    for callback_class in classes:
        method = getattr(callback_class, event, None)
        if inspect.isfunction(method):
            parameters = inspect.signature(method).parameters
            kinds = [parameter.kind for parameter in parameters.values()]
            if "logbook" not in parameters and inspect.Parameter.VAR_KEYWORD not in kinds:
                return False
    return True
