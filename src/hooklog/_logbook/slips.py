"""Warnings about slips that would give a wrong or a missing value in silence."""

from collections.abc import Iterator

from hooklog._core.text import printable
from hooklog._logbook.delivery import Delivery
from hooklog._logbook.timeline import StageState, Timeline

# Stages whose names say that they are not meant to train. It only spares them a warning.
_EVALUATIONS = ("val", "eval", "test", "dev", "sanity", "predict")


def stuck_at_step_zero(timeline: Timeline, stage: StageState) -> str | None:
    """Return a warning if `stage` takes steps, and no stage advances the step axis."""
    is_meant = stage.is_declared or stage.name.lower().startswith(_EVALUATIONS)
    if is_meant or not stage.steps.now or timeline.loop.training_stages():
        return None
    return (
        f"The values of stage `{printable(stage.name)}` all carry step 0, since only a training "
        "stage advances the step.\nIf it trains, pass training=True to its Stage or its epoch. "
        "If not, pass training=False."
    )


def monitor_on_one_rank(stage: str) -> str:
    return (
        f"Stage `{printable(stage)}` has a monitor and runs with sync=False, so the ranks may "
        "decide differently, and hang.\nRun it on every rank with sync=True, or broadcast "
        "`should_stop`."
    )


def never_closed(names: list[str]) -> str:
    return (
        f"A logbook was never closed, so its last values of {_listed(names)} were not delivered.\n"
        "Use it in a `with` block, or call close()."
    )


def unreduced_at_close(timeline: Timeline, rank: int, has_window: bool) -> Iterator[str]:
    """Yield a warning if values are left that should have been reduced over the ranks."""
    names: list[str] = []
    for epoch in timeline.all_epochs():
        if epoch.sync:
            holding = epoch.holding("epoch") + (epoch.holding("step") if has_window else [])
            names += [series.name for series in holding if series.spec.sync]
            names += epoch.metrics.logged
    if names:
        yield (
            f"close() delivers only the share of rank {rank} of {_listed(names)}, since it does "
            "not wait for the other ranks.\nBefore it, end the epoch or call flush() on every "
            "rank, while the process group still exists."
        )


def never_used(timeline: Timeline, delivery: Delivery) -> Iterator[str]:
    """Yield a warning for each derived value and each monitor that never had a value."""
    delivered = dict(delivery.readings.all()) if delivery.derived else {}
    for derived in delivery.derived:
        if why := derived.why_missing(delivered):
            yield why
    ran = [name for name, stage in timeline.stages.items() if not stage.is_training]
    for monitor in delivery.monitors.all:
        if ran and monitor.stage not in {*timeline.stages, *timeline.loop.stages}:
            yield printable(
                f"The monitor of `{monitor.key}` never had a value: no stage `{monitor.stage}` "
                f"ran. Pass the stage that logs the key, such as `{ran[0]}`."
            )


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(f"`{printable(name)}`" for name in names[:10]) + more
