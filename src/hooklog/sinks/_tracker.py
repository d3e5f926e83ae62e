"""The bridge to anything that takes values and a step."""

from collections.abc import Callable

from hooklog._core.warn import Warner
from hooklog._logbook.record import Record
from hooklog._logbook.series_names import SeriesNames


class TrackerSink:
    """Calls `log(values, step=step)`: `mlflow.log_metrics`, `wandb.log`, `accelerator.log`...

    Each series has a name of its own, and the step never goes backwards.
    """

    def __init__(self, log: Callable[..., object]) -> None:
        self._log = log
        self._names = SeriesNames()
        self._step = 0
        self._warn = Warner()

    def __call__(self, record: Record) -> None:
        went_back = record.step < self._step
        self._step = max(self._step, record.step)
        self._log(self._names.of(record), step=self._step)
        if went_back:
            self._warn(
                f"The step went back from {self._step} to {record.step}. Trackers drop such "
                f"values, so they are written at step {self._step} until the run is past it.",
                "step went back",
            )
