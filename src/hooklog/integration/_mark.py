"""Takes the values of a batch back out of a saved state."""

from copy import copy
from typing import Any

from hooklog._logbook.combine.parts import encode_parts
from hooklog._logbook.hold.epoch import parts_of
from hooklog._logbook.hold.timeline import Timeline


class Mark:
    """What the open epoch held at one moment.

    One is made for each batch, so it reads no device and copies no values: an accumulator only
    appends to its list of entries, and replaces all else.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._epoch = epoch = timeline.current
        self._stage = stage = timeline.stages[epoch.stage]
        self._counts = epoch.steps, epoch.window_steps
        run, own = timeline.steps, stage.steps
        self._axes = [run.now, run.following], [own.now, own.following]
        if epoch.buffered:
            epoch.drain_buffers()
        self._held: dict[str, list[tuple[Any, ...]]] = {}
        for level, waiting in epoch.waiting.items():
            self._held[level] = held = []
            for series in (waiting | epoch.compiled).values():
                it = series.step if level == "step" else series.epoch
                device = it.device and copy(it.device)
                held.append((series, it.entries, len(it.entries), it.folded, it.restored, device))

    def restore(self, state: dict[str, Any]) -> None:
        """Turn a plain `state` of this rank back to the mark."""
        stage = state["stages"][self._epoch.stage]
        state["steps"], stage["steps"] = self._axes
        epoch = stage["epochs"][self._stage.epochs.index(self._epoch)]
        epoch["steps"], epoch["window_steps"] = self._counts
        epoch["weightless"] = {}
        if epoch["hooks"]:
            epoch["hooks"]["interrupted"] = []
        for level, marked in self._held.items():
            held = []
            for series, entries, count, folded, restored, device in marked:
                then = copy(series.accumulator(level))
                then.entries, then.has_lazy_entries = entries[:count], True
                then.folded, then.restored, then.device = folded, restored, device
                then.at = -1  # for `last`: older than what the repeated batch logs
                held.append((series.spec, then.held(-1, self._epoch.counts_restored())))
            epoch[level] = encode_parts(parts_of(held))
