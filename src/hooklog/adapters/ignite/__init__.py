"""A logbook for an Ignite engine, whose values arrive in `engine.state.metrics`."""

from collections.abc import Iterable
from typing import Any

from hooklog import Logbook, LogbookStateError, Registry, Sink
from hooklog.integration import OnViolation, require

require("ignite", "ignite", "0.5.3")

from ignite.engine import Engine  # noqa: E402

from hooklog.adapters.ignite._adapter import Adapter  # noqa: E402
from hooklog.adapters.ignite._internals import is_taken_over  # noqa: E402

__all__ = ["attach"]


def attach(
    engine: Engine,
    *,
    trainer: Engine | None = None,
    stage: str | None = None,
    registry: Registry | None = None,
    on_violation: OnViolation = "raise",
    sinks: Iterable[Sink] = (),
    group: Any = None,
    window: int | None = None,
) -> Logbook:
    """Run each event of `engine` as a hook of a new logbook.

    Args:
        engine: A trainer or an evaluator.
        trainer: For an evaluator, the engine at whose iteration its records stand.
        stage: The stage of the records. By default "train", or "val" if `trainer` is given.
        registry: The rules. By default the preset `ignite` in the stage "train", and in any
            other `ignite-evaluator`, where batches default to the epoch.
        on_violation: "raise", or "warn" to go on after a call that breaks a rule.
        sinks: Further receivers of each record.
        group: The torch.distributed process group to reduce over. By default, all ranks.
        window: Reduce step values over this many iterations, for the sinks and the loggers.

    Returns:
        The logbook to log to.

    Raises:
        LogbookStateError: `engine` or `trainer` is no Engine, or `engine` has a logbook already.
    """
    if stage is None:
        stage = "train" if trainer is None else "val"
    trainer = engine if trainer is None else trainer
    for given in (engine, trainer):
        if not isinstance(given, Engine):
            kind = "Logbook" if isinstance(given, Logbook) else type(given).__name__
            raise LogbookStateError(f"attach() takes an Engine, not a {kind}.")
    if is_taken_over(engine):
        raise LogbookStateError(
            "This engine has a logbook already.\nUse the one that the first attach() returned."
        )
    if registry is None:
        registry = Registry.preset("ignite" if stage == "train" else "ignite-evaluator")
    options = {"on_violation": on_violation, "sinks": sinks, "group": group, "window": window}
    return Adapter(engine, trainer, stage, registry, **options).book
