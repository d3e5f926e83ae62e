"""A logbook for an Ignite engine, whose values arrive in `engine.state.metrics`."""

from collections.abc import Iterable

from hooklog._core.extras import require

require("ignite", "ignite", "0.5.3")

from ignite.engine import Engine  # noqa: E402

from hooklog._core.registry import Registry  # noqa: E402
from hooklog._core.validator import OnViolation  # noqa: E402
from hooklog._logbook.book import Logbook  # noqa: E402
from hooklog._logbook.record import Sink  # noqa: E402
from hooklog.adapters.ignite._adapter import Adapter  # noqa: E402

__all__ = ["attach"]


def attach(
    engine: Engine,
    *,
    trainer: Engine | None = None,
    stage: str | None = None,
    registry: Registry | None = None,
    on_violation: OnViolation = "raise",
    sinks: Iterable[Sink] = (),
) -> Logbook:
    """Run each event of `engine` as a hook, and return the logbook to log to.

    For an evaluator, pass the `trainer` at whose iteration its records stand. `stage` is then
    "val" unless given, and in any stage but "train" batches default to the epoch.
    """
    if stage is None:
        stage = "train" if trainer is None else "val"
    return Adapter(engine, trainer or engine, stage, registry, on_violation, sinks).book
