"""The running value of a key, before it is delivered."""

import math

from hooklog._core.text import printable
from hooklog._logbook.combine.ranks import Ranks
from hooklog._logbook.deliver.derived import DerivedKeys
from hooklog._logbook.deliver.readings import Readings, only_stage
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.hold.epoch import Epoch, results
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.hold.metrics import waits_for_ranks
from hooklog._logbook.hold.timeline import Timeline
from hooklog._logbook.take_in.values import check_value


class Peek:
    """Looks at this rank's values in one stage, or in whichever stage has the key."""

    def __init__(
        self, timeline: Timeline, readings: Readings, ranks: Ranks, stage: str | None
    ) -> None:
        self._timeline, self._readings, self._ranks, self._stage = timeline, readings, ranks, stage

    def value(self, key: str, derived: DerivedKeys, before: float = math.inf) -> float:
        """Return the running value of `key`; if there is none, the last delivered one."""
        formula, sources = derived.find(key) or (None, [])
        if formula is not None and formula.position < before:
            return formula.compute([self.value(it, derived, formula.position) for it in sources])
        epoch, spec = self._find(key) or (None, None)
        if epoch is None or spec is None:  # not logged since a resume, or never
            return self._delivered(key, self._stage)
        level = "epoch" if spec.on_epoch and key != spec.key("step") else "step"
        running = self._running(epoch, spec, level)
        return self._delivered(str(spec.key(level)), epoch.stage) if running is None else running

    def _delivered(self, key: str, stage: str | None) -> float:
        place = stage or self._timeline.current.stage
        reading = self._readings.find(key, place) or self._readings.find(f"{key}_epoch", place)
        return (reading or self._readings.read(key, stage, True, self._timeline.stages)).value

    def _find(self, key: str) -> tuple[Epoch, Spec] | None:
        timeline = self._timeline
        stages = [it for it in timeline.stages.values() if self._stage in (None, it.name)]
        specs = {it.name: spec for it in stages if (spec := it.keys.find(key))}
        for epoch in [timeline.current, *reversed(timeline.open)]:
            if epoch.stage in specs:
                return epoch, specs[epoch.stage]
        owner = only_stage(key, list(specs))
        return None if owner is None else (timeline.stages[owner].epoch(0), specs[owner])

    def _running(self, epoch: Epoch, spec: Spec, level: str) -> float | None:
        if spec.name in epoch.metrics.logged:
            _, metric = epoch.metrics.logged[spec.name]
            if waits_for_ranks(metric, self._ranks):
                raise LogbookStateError(
                    f"peek({printable(spec.name)!r}) would wait for the other ranks in "
                    "compute().\nPeek at another key, or call compute() yourself on every rank."
                )
            return float(check_value(spec.name, metric.compute()))
        epoch.drain_buffers()
        series = [epoch.series[spec.name]] if spec.name in epoch.series else []
        values = results(epoch.parts(level, series), level, self._timeline.seconds(epoch, level))
        return next(iter(values.values()), None)
