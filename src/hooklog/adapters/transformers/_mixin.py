"""The mixin for a Trainer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hooklog import Logbook, Registry, Sink
from hooklog.adapters.transformers._bridge import Bridge
from hooklog.integration import OnViolation


class _ConnectOnAssignment:
    """Connects the bridge when Trainer.__init__ sets its callback handler, before any event.

    Unlike an __init__ of ours, this works wherever the mixin stands among the bases. Without a
    __get__, reading the attribute costs nothing.
    """

    def __set__(self, trainer: "HookLogMixin", handler: Any) -> None:
        vars(trainer)["callback_handler"] = handler
        bridge = _bridge_of(trainer)
        bridge.read_settings()
        handler.call_event = bridge.call_event


class HookLogMixin:
    """Gives a Trainer a `logbook`: `class MyTrainer(HookLogMixin, Trainer)`.

    Callbacks receive it as the keyword argument `logbook`. The attributes may be set on the class
    or on an instance. `train()` raises `MonitorError` if `metric_for_best_model` never comes.

    Attributes:
        hooklog_registry: The rules, by default the preset `transformers`.
        hooklog_on_violation: `"raise"`, or `"warn"` to go on after a fault.
        hooklog_sinks: Callables that get each record, besides the Trainer's own loggers.
        hooklog_group: The torch.distributed process group to reduce over, by default all ranks.
    """

    hooklog_registry: Registry | None = None
    hooklog_on_violation: OnViolation = "raise"
    hooklog_sinks: Sequence[Sink] = ()
    hooklog_group: Any = None

    @property
    def logbook(self) -> Logbook:
        """The logbook, for any method or callback. The Trainer marks its steps and epochs."""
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
