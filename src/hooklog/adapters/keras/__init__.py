"""A logbook for Keras 3, whose values arrive in the `logs` of the callbacks."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any, final

from hooklog import Logbook, LogbookStateError, Registry, Sink
from hooklog.integration import MonitorError, OnViolation, require

require("keras", "keras", "3.11")

import keras  # noqa: E402
from keras.callbacks import Callback, CallbackList  # noqa: E402

from hooklog.adapters.keras._dispatcher import Dispatcher, Runs  # noqa: E402

__all__ = ["HookLog", "MonitorError"]


@final
class HookLog(Callback):  # type: ignore[misc]
    """A callback that runs `callbacks`, and any that are listed beside it, as hooks of a logbook.

    Pass it to `fit`, `evaluate` or `predict`. A fit raises `MonitorError` if one of Keras's
    monitors never gets its key.

    Args:
        callbacks: The callbacks to run in its place.
        registry: The rules. By default, the preset `keras`.
        on_violation: "raise", or "warn" to go on after a call that breaks a rule.
        sinks: Further receivers of each record.
        group: The torch.distributed process group to reduce over. By default, all ranks.
        window: Reduce step values over this many batches, for the sinks and the loggers.

    Attributes:
        logbook: The logbook to log to.
        callbacks: The callbacks that it was given, as a flat list.
    """

    def __init__(
        self,
        callbacks: Iterable[Callback] | Callback | None = (),
        *,
        registry: Registry | None = None,
        on_violation: OnViolation = "raise",
        sinks: Iterable[Sink] = (),
        group: Any = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.callbacks: list[Callback] = _flatten(callbacks)
        rules = Registry.preset("keras") if registry is None else registry
        self._runs = Runs(rules, on_violation=on_violation, sinks=sinks, group=group, window=window)
        self.logbook: Logbook = self._runs.book

    def _refuse_to_run(self, *args: object, **kwargs: object) -> None:
        raise LogbookStateError(
            "HookLog runs in a list of callbacks that has a model.\nPass it to fit(), evaluate() "
            "or predict(), or in a loop of your own to CallbackList([hooks], model=model)."
        )

    on_train_begin = on_test_begin = on_predict_begin = _refuse_to_run
    # Seeing these, Keras does not end batches on a pool thread while the next ones run.
    on_train_batch_end = on_test_batch_end = on_predict_batch_end = _refuse_to_run


def _flatten(callbacks: Any) -> list[Callback]:
    """Make one list of whatever Keras accepts as `callbacks`."""
    if callbacks is None:
        return []
    if isinstance(callbacks, CallbackList):
        callbacks = callbacks.callbacks
    if isinstance(callbacks, Callback) or not hasattr(callbacks, "__iter__"):
        return [callbacks]
    return [callback for item in callbacks for callback in _flatten(item)]


# Keras shows a callback neither the others in its list, nor a run's arguments, nor an exception.
# These wrappers see them. For a call without a HookLog they only pass the arguments on.


def _wrap_callback_list() -> None:
    """Make a list that has a HookLog hand all its callbacks to one `Dispatcher`."""
    original = CallbackList.__init__

    @functools.wraps(original)
    def init(
        self: Any,
        callbacks: Any = None,
        add_history: bool = False,
        add_progbar: bool = False,
        model: Any = None,
        **params: Any,
    ) -> None:
        listed = keras.tree.flatten(callbacks)
        hooklogs = [callback for callback in listed if isinstance(callback, HookLog)]
        if not hooklogs or model is None:
            original(self, callbacks, add_history, add_progbar, model, **params)
            return
        hooks = hooklogs[0]
        listed = [callback for callback in listed if callback not in hooks.callbacks]
        position = listed.index(hooks)
        listed[position:position] = hooks.callbacks
        original(self, listed, add_history, add_progbar, model, **params)  # which adds its own
        self.callbacks.remove(hooks)
        if any(isinstance(callback, HookLog) for callback in self.callbacks):
            raise LogbookStateError("A run takes one HookLog.\nGive all callbacks to the same one.")
        self.callbacks = [Dispatcher(hooks._runs, self.callbacks, model, params)]

    CallbackList.__init__ = init


def _wrap_model_method(name: str) -> None:
    """Make a call that is given a HookLog run inside `Runs.enclose`."""
    original = getattr(keras.Model, name)
    parameters = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(parameters, args, strict=False)) | kwargs
        callbacks = arguments.get("callbacks")
        if isinstance(callbacks, CallbackList):
            callbacks = callbacks.callbacks
        for callback in keras.tree.flatten(callbacks):
            if isinstance(callback, HookLog | Dispatcher):
                with callback._runs.enclose(name, arguments):
                    return original(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(keras.Model, name, method)


_wrap_callback_list()
for _name in ("fit", "evaluate", "predict"):
    _wrap_model_method(_name)
