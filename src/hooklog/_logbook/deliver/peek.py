"""The running value of a key, before it is delivered."""

import math

from hooklog._core.text import printable
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.deliver.readings import only_stage
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.parts import results
from hooklog._logbook.hold.timeline import Timeline
from hooklog._logbook.values import check_value


def peek(aggregator: Aggregator, key: str, stage: str | None, before: float = math.inf) -> float:
    """Return this rank's running value of `key`; if there is none, the last delivered one.

    It may be a derived key whose position is lower than `before`.
    """
    timeline = aggregator.timeline
    derived, sources = aggregator.delivery.derived.find(key)
    if derived is not None and derived.position < before:
        return derived.compute(
            [peek(aggregator, name, stage, derived.position) for name in sources]
        )
    epoch = _epoch_with(timeline, key, stage)
    if epoch is None or (spec := epoch.keys.find(key)) is None:  # not logged since a resume
        return _delivered(aggregator, key, stage)
    if spec.name in epoch.metrics.logged:
        _, metric = epoch.metrics.logged[spec.name]
        if aggregator.ranks.are_needed_by(metric):
            raise LogbookStateError(
                f"peek({printable(spec.name)!r}) would wait for the other ranks in compute().\n"
                "Peek at another key, or call compute() yourself on every rank."
            )
        return float(check_value(spec.name, metric.compute()))
    level = "epoch" if spec.on_epoch and key != spec.key("step") else "step"
    key = spec.keys()[level]
    running = results(epoch.parts(level, only=spec.name), level, timeline.seconds(epoch, level))
    return running[key] if running else _delivered(aggregator, key, epoch.stage)


def _epoch_with(timeline: Timeline, key: str, stage: str | None) -> Epoch | None:
    """Return the epoch that is meant: of `stage`, or of whichever stage has `key`."""
    stages = timeline.stages
    owners = [name for name in stages if stage in (None, name) and stages[name].keys.find(key)]
    for epoch in [timeline.current, *reversed(timeline.open)]:
        if epoch.stage in owners:
            return epoch
    owner = only_stage(key, owners)
    return None if owner is None else stages[owner].epoch(0)


def _delivered(aggregator: Aggregator, key: str, stage: str | None) -> float:
    readings, timeline = aggregator.delivery.readings, aggregator.timeline
    likeliest = stage or timeline.current.stage
    reading = readings.find(key, likeliest) or readings.find(f"{key}_epoch", likeliest)
    return (reading or readings.read(key, stage, timeline.stages, stale_ok=True)).value
