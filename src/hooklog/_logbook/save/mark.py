"""Takes the values of a batch back out of a saved state."""

from typing import Any

from hooklog._logbook.hold.keys import LEVELS
from hooklog._logbook.hold.parts import encode_parts, parts_of
from hooklog._logbook.hold.timeline import Timeline


class Mark:
    """What the open epoch held at one moment. One is made for each batch, so it reads no device."""

    def __init__(self, timeline: Timeline) -> None:
        self._epoch = epoch = timeline.current
        self._stage = timeline.stages[epoch.stage]
        self._counts = epoch.steps, epoch.window_steps
        self._axes = timeline.steps.save(), self._stage.steps.save()
        self._held = {level: epoch.held(level) for level in LEVELS}

    def restore(self, state: dict[str, Any]) -> None:
        """Turn a plain `state` of this rank back to the mark."""
        stage = state["stages"][self._epoch.stage]
        state["steps"], stage["steps"] = self._axes
        epoch = stage["epochs"][self._stage.epochs.index(self._epoch)]
        epoch["steps"], epoch["window_steps"] = self._counts
        epoch["weightless"] = {}
        if epoch["hooks"]:
            epoch["hooks"]["interrupted"] = []
        for level, tallies in self._held.items():
            epoch[level] = encode_parts(parts_of(tallies))
