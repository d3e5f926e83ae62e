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
            return derived.compute([self.value(it, derived.position) for it in sources])
        if (found := self._find(key)) is None:  # not logged since a resume, or never
            return self._delivered(key, self.stage)
        epoch, spec = found
        if spec.name in epoch.metrics.logged:
            return self._computed(epoch, spec.name)
        level = "epoch" if spec.on_epoch and key != spec.key("step") else "step"
        key, parts = str(spec.key(level)), epoch.parts(level, only=spec.name)
        running = results(parts, level, self.timeline.seconds(epoch, level))
        return running[key] if running else self._delivered(key, epoch.stage)

    def _find(self, key: str) -> tuple[Epoch, Spec] | None:
        stages = [it for it in self.timeline.stages.values() if self.stage in (None, it.name)]
        specs = {it.name: spec for it in stages if (spec := it.keys.find(key))}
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
        readings, place = self.delivery.readings, stage or self.timeline.current.stage
        reading = readings.find(key, place) or readings.find(f"{key}_epoch", place)
        return (reading or readings.read(key, stage, True, self.timeline.stages)).value
