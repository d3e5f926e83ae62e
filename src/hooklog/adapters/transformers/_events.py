"""Fires an event on a Trainer's callbacks."""

import inspect
from functools import lru_cache
from typing import Any, NamedTuple

from hooklog import Logbook

# The events of a step that fire before the Trainer counts it, in their order.
IN_STEP = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")


class Event(NamedTuple):
    """An event of `TrainerCallback`, with the arguments that the Trainer gave it."""

    name: str
    args: Any
    state: Any
    keywords: dict[str, Any]

    def fire(self, trainer: Any, book: Logbook, callbacks: list[Any] | None = None) -> None:
        """Run `callbacks`, or all of the Trainer's, inside the event's hook."""
        with book.hook(self.name):
            self.run_callbacks(trainer, book, callbacks)

    def run_callbacks(self, trainer: Any, book: Logbook, callbacks: list[Any] | None) -> None:
        chosen = trainer.callback_handler.callbacks if callbacks is None else callbacks
        if all(_takes_logbook(callback.__class__, self.name) for callback in chosen):
            self._call(trainer, chosen, logbook=book)
            return
        for callback in chosen:
            extra = {"logbook": book} if _takes_logbook(callback.__class__, self.name) else {}
            self._call(trainer, [callback], **extra)

    def _call(self, trainer: Any, callbacks: list[Any], **extra: Logbook) -> None:
        handler = trainer.callback_handler
        if callbacks is not handler.callbacks:
            whole, handler = handler, object.__new__(type(handler))  # a cheaper copy()
            vars(handler).update(vars(whole), callbacks=callbacks)
        trainer.control = type(handler).call_event(
            handler, self.name, self.args, self.state, trainer.control, **self.keywords, **extra
        )


@lru_cache(maxsize=1024)
def _takes_logbook(cls: type, event: str) -> bool:
    """A callback that lists the Trainer's keywords one by one would fail on a further one."""
    method = getattr(cls, event, None)
    if not inspect.isfunction(method):
        return True
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == "logbook" or each.kind is each.VAR_KEYWORD for each in parameters)
