"""The running value of a key, before it is delivered."""

import math
from dataclasses import dataclass

from hooklog._core.text import printable
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.deliver.readings import only_stage
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.hold.metrics import gathers_ranks
from hooklog._logbook.hold.parts import results
from hooklog._logbook.hold.timeline import Timeline
from hooklog._logbook.values import check_value


@dataclass
class Peek:
    """Looks at this rank's values in `stage`, or in whichever stage has the key."""

    timeline: Timeline
    delivery: Delivery
    stage: str | None
    has_other_ranks: bool

    def value(self, key: str, before: float = math.inf) -> float:
        """Return the running value of `key`; if there is none, the last delivered one.

        It may be a derived key whose position is lower than `before`.
        """
        derived, sources = self.delivery.derived.find(key)
        if derived is not None and derived.position < before:
            return derived.compute([self.value(source, derived.position) for source in sources])
        if (found := self._find(key)) is None:  # not logged since a resume, or never
            return self._delivered(key, self.stage)
        epoch, spec = found
        if spec.name in epoch.metrics.logged:
            return self._computed(epoch, spec.name)
        level = "epoch" if spec.on_epoch and key != spec.key("step") else "step"
        key = spec.keys()[level]
        parts = epoch.parts(level, only=spec.name)
        running = results(parts, level, self.timeline.seconds(epoch, level))
        return running[key] if running else self._delivered(key, epoch.stage)

    def _find(self, key: str) -> tuple[Epoch, Spec] | None:
        """Return the epoch that is meant, and how `key` is logged in it."""
        specs = {
            name: spec
            for name, stage in self.timeline.stages.items()
            if self.stage in (None, name) and (spec := stage.keys.find(key))
        }
        for epoch in [self.timeline.current, *reversed(self.timeline.open)]:
            if epoch.stage in specs:
                return epoch, specs[epoch.stage]
        owner = only_stage(key, list(specs))
        return None if owner is None else (self.timeline.stages[owner].epoch(0), specs[owner])

    def _computed(self, epoch: Epoch, name: str) -> float:
        _, metric = epoch.metrics.logged[name]
        if self.has_other_ranks and gathers_ranks(metric):
            raise LogbookStateError(
                f"peek({printable(name)!r}) would wait for the other ranks in compute().\n"
                "Peek at another key, or call compute() yourself on every rank."
            )
        return float(check_value(name, metric.compute()))

    def _delivered(self, key: str, stage: str | None) -> float:
        readings = self.delivery.readings
        likeliest = stage or self.timeline.current.stage
        reading = readings.find(key, likeliest) or readings.find(f"{key}_epoch", likeliest)
        if reading is None:
            reading = readings.read(key, stage, self.timeline.stages, stale_ok=True)
        return reading.value
