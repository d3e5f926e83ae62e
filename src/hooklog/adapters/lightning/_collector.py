"""The values that one stage has logged in its open epoch, held by logbooks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from hooklog import Record, Reduce
from hooklog.adapters.lightning._rows import new_logbook
from hooklog.adapters.lightning._series import Series

Values = dict[Series, Any]


class Entry(NamedTuple):
    """One logged number, and the batch that logged it."""

    series: Series
    value: Any
    weight: Any
    batch: int | None

    def to_json(self) -> list[Any]:
        return [self.series, float(self.value), float(self.weight), self.batch]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Entry":
        return cls(Series.from_json(fields[0]), *fields[1:])


class Collector:
    """Holds a step's entries apart until it ends, since a resumed run may repeat its last batch.

    Attributes:
        entries: What the step under way has logged.
        metrics: The logged torchmetrics objects, which are reset when the epoch ends.
        changed_metrics: Those of them whose epoch value has yet to be computed.
        results: The epoch values as they were last reduced.
    """

    def __init__(self, stage: str) -> None:
        self._records: list[Record] = []
        self._steps = new_logbook(self._records.append)
        self._steps.begin_epoch(stage, sync=False)
        self.metrics: Values = {}
        self.clear()

    def clear(self) -> None:
        self.entries: list[Entry] = []
        self.changed_metrics: set[Series] = set()
        self.results: Values = {}
        self._epoch = new_logbook()
        self._series: dict[str, Series] = {}

    def step_values(self, entries: Iterable[Entry], step: int) -> Values:
        """Reduce `entries`, which may come from several batches and ranks, as one step."""
        by_key = {}
        for series, value, weight, _ in entries:
            if key := series.step_key:
                by_key[key] = series
                # Lightning takes the key `step` as the position on the loggers' axis.
                reduce: Reduce = "last" if key == "step" else series.settings.reduce_fx
                self._steps.log(key, value, hook="step", reduce=reduce, weight=weight)
        if not by_key:
            return {}
        self._steps.end_step(step)
        return {by_key[key]: value for key, value in self._records.pop().values.items()}

    def end_step(self) -> None:
        """Add the step's entries to the epoch."""
        for series, value, weight, _ in self.entries:
            if series.epoch_key and not series.settings.metric_attribute:
                self._series[series.epoch_key] = series
                reduce = series.settings.reduce_fx
                self._epoch.log(series.epoch_key, value, hook="epoch", reduce=reduce, weight=weight)
        self.entries = []

    def epoch_values(self) -> Values:
        """This rank's epoch values so far."""
        return {self._series[key]: value for key, value in self._epoch.pending("epoch").items()}

    def sums(self) -> dict[str, Any]:
        """What `load_sums` needs to go on with this rank's epoch, as JSON-safe data."""
        return {"logbook": self._epoch.state_dict(), "series": list(self._series.values())}

    def load_sums(self, ranks: list[dict[str, Any]], *, is_own: bool = False) -> None:
        """Go on from the `sums` of some ranks, or from those that this very rank saved."""
        states = [sums["logbook"] for sums in ranks]
        self._epoch.load_state_dict(states[0] if is_own else self._epoch.merge_states(states))
        everyone = (Series.from_json(fields) for sums in ranks for fields in sums["series"])
        self._series = {str(series.epoch_key): series for series in everyone}
