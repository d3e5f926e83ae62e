"""The mixin for a Trainer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hooklog._core.registry import Registry
from hooklog._core.validator import OnViolation
from hooklog._logbook.book import Logbook
from hooklog._logbook.record import Sink
from hooklog.adapters.transformers._bridge import Bridge


class _ConnectOnAssignment:
    """Hears Trainer.__init__ set its callback handler, just before the first event.

    Unlike an __init__ of ours, this works wherever the mixin stands among the bases. Without a
    __get__, reading the attribute costs nothing.
    """

    def __set__(self, trainer: "HookLogMixin", handler: object) -> None:
        vars(trainer)["callback_handler"] = handler
        _bridge_of(trainer).connect(handler)


class HookLogMixin:
    """Gives a Trainer a `logbook`: `class MyTrainer(HookLogMixin, Trainer)`.

    Callbacks receive it as the keyword argument `logbook`. The three attributes may be set on
    the class or on an instance. Without a registry, the rules are the `transformers` preset.
    """

    hooklog_registry: Registry | None = None
    hooklog_on_violation: OnViolation = "raise"
    hooklog_sinks: Sequence[Sink] = ()

    @property
    def logbook(self) -> Logbook:
        """Takes values in any method or callback. The Trainer marks its steps and epochs."""
        bridge = _bridge_of(self)
        if bridge.book.validator.current is None:
            bridge.read_settings()
        return bridge.book

    if not TYPE_CHECKING:
        callback_handler = _ConnectOnAssignment()


def _bridge_of(trainer: HookLogMixin) -> Bridge:
    bridge: Bridge | None = vars(trainer).get("_hooklog")
    if bridge is None:
        bridge = vars(trainer)["_hooklog"] = Bridge(trainer)
    return bridge
