"""A logbook for Keras 3, whose values arrive in the `logs` of every callback."""

from collections.abc import Iterable
from typing import Any, final

from hooklog._core.extras import require

require("keras", "keras", "3.11")

from keras.callbacks import Callback  # noqa: E402

from hooklog._core.registry import Registry  # noqa: E402
from hooklog._core.validator import OnViolation  # noqa: E402
from hooklog._logbook.errors import LogbookStateError  # noqa: E402
from hooklog._logbook.record import Sink  # noqa: E402
from hooklog.adapters._monitors import MonitorError  # noqa: E402
from hooklog.adapters._shared import open_logbook  # noqa: E402
from hooklog.adapters.keras import _internals  # noqa: E402
from hooklog.adapters.keras._dispatcher import Dispatcher, Inbox  # noqa: E402

__all__ = ["HookLog", "MonitorError"]


@final
class HookLog(Callback):  # type: ignore[misc]
    """Runs `callbacks`, and any that are listed beside it, as hooks of `logbook`."""

    def __init__(
        self,
        callbacks: Iterable[Callback] | Callback | None = (),
        *,
        registry: Registry | None = None,
        on_violation: OnViolation = "raise",
        sinks: Iterable[Sink] = (),
    ) -> None:
        super().__init__()
        self.callbacks: list[Callback] = _internals.flatten(callbacks)
        self._inbox = Inbox()
        self.logbook = open_logbook(
            "keras", registry, on_violation, sinks, publish=self._inbox.hear, packages=["keras"]
        )

    def set_model(self, model: Any) -> None:
        """Keras calls this from its list of callbacks, which a dispatcher then takes over."""
        outer = _internals.calling_list()
        if outer is None or self not in outer.callbacks:
            self._refuse_to_run()
        at = outer.callbacks.index(self)
        everyone = [*outer.callbacks[:at], *self.callbacks, *outer.callbacks[at + 1 :]]
        if any(isinstance(callback, HookLog) for callback in everyone):
            raise LogbookStateError("A run takes one HookLog.\nGive all callbacks to the same one.")
        # The list goes on to give the model to the callbacks that it had.
        for callback in self.callbacks:
            callback.set_model(model)
        everyone = _internals.without_doubles(outer, everyone, model)
        _internals.hand_over(outer, Dispatcher(self.logbook, self._inbox, everyone, model))

    def _refuse_to_run(self, logs: object = None) -> None:
        raise LogbookStateError(
            "HookLog runs in a list of callbacks that has a model.\nPass it to fit(), evaluate() "
            "or predict(), or in a loop of your own to CallbackList([hooks], model=model)."
        )

    on_train_begin = on_test_begin = on_predict_begin = _refuse_to_run
