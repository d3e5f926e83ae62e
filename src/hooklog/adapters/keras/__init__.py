"""A logbook for Keras 3, whose values arrive in the `logs` of the callbacks."""

from collections.abc import Iterable
from typing import Any, final

from hooklog import Logbook, LogbookStateError, Registry, Sink
from hooklog.integration import MonitorError, OnViolation, require

require("keras", "keras", "3.11")

from keras.callbacks import Callback  # noqa: E402

from hooklog.adapters._event import EventLogbook  # noqa: E402
from hooklog.adapters.keras import _internals  # noqa: E402
from hooklog.adapters.keras._dispatcher import STAGES, Delivered, Dispatcher  # noqa: E402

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
    ) -> None:
        super().__init__()
        self.callbacks: list[Callback] = _internals.flatten(callbacks)
        self._delivered = Delivered()
        self._book = EventLogbook(
            Registry.preset("keras") if registry is None else registry,
            publish=self._delivered.add,
            packages=["keras"],
            stages=STAGES,
            sinks=sinks,
            on_violation=on_violation,
            group=group,
        )
        self.logbook: Logbook = self._book

    def set_model(self, model: Any) -> None:
        """Take over the list of callbacks that is calling. Keras calls this before each run.

        Raises:
            LogbookStateError: No `CallbackList` is calling, or it has a second `HookLog`.
        """
        outer = _internals.calling_list()
        if outer is None or self not in outer.callbacks:
            self._refuse_to_run()
        at, inner = outer.callbacks.index(self), set(map(id, self.callbacks))
        before, after = (
            [callback for callback in part if id(callback) not in inner]
            for part in (outer.callbacks[:at], outer.callbacks[at + 1 :])
        )
        everyone = [*before, *self.callbacks, *after]
        if any(isinstance(callback, HookLog) for callback in everyone):
            raise LogbookStateError("A run takes one HookLog.\nGive all callbacks to the same one.")
        # The list goes on to give the model to the callbacks that it had.
        for callback in self.callbacks:
            callback.set_model(model)
        everyone = _internals.without_defaults(outer, everyone, self.callbacks, model)
        _internals.take_over(outer, Dispatcher(self._book, self._delivered, everyone, model))

    def _refuse_to_run(self, logs: object = None) -> None:
        raise LogbookStateError(
            "HookLog runs in a list of callbacks that has a model.\nPass it to fit(), evaluate() "
            "or predict(), or in a loop of your own to CallbackList([hooks], model=model)."
        )

    on_train_begin = on_test_begin = on_predict_begin = _refuse_to_run
