"""The bridge to anything that takes values and a step."""

import inspect
from collections.abc import Callable
from typing import Any

from hooklog import Record
from hooklog.integration import Reporter, SeriesNames, printable
from hooklog.sinks._arguments import bad_argument
from hooklog.sinks._mlflow import MlflowNames
from hooklog.sinks._wandb import counts_rows


class TrackerSink:
    """Calls `log(values, step=step)` for each record.

    Each series has a name of its own, and the step never goes backwards. The sink warns once if
    the step does go back, and once if a series gets a second value at one step.

    Args:
        log: A function such as `logger.log_metrics` or `accelerator.log`.

    Raises:
        InvalidLogError: `log` cannot be called in that way.
    """

    def __init__(self, log: Callable[..., object]) -> None:
        try:
            inspect.signature(log, follow_wrapped=False).bind({}, step=0)
        except ValueError:
            pass  # A function that is written in C may have no signature to check.
        except TypeError as error:
            fix = "Pass a function such as logger.log_metrics, or `lambda values, step: ...`."
            raise bad_argument("log", "callable as log(values, step=step)", log, fix) from error
        is_mlflow = getattr(log, "__module__", None) == "mlflow.tracking.fluent"
        owner: Any = getattr(log, "__self__", None)
        self._log = log
        self._wandb_run = owner if counts_rows(owner) else None
        self._names = MlflowNames() if is_mlflow else SeriesNames()
        self._highest_steps: dict[str | None, int] = {}  # by axis
        self._last_points: dict[str, tuple[int, float]] = {}  # by series
        self._reporter = Reporter()

    def __call__(self, record: Record) -> None:
        """Log the values of `record`. An error of the tracker passes through."""
        values = self._names.of(record)
        axis = self._axis_of(record)
        step = self._highest_steps[axis] = max(self._highest_steps.get(axis, 0), record.step)
        self._log(values, step=step)
        overwritten = None
        for name, value in values.items():
            last_step, last_value = self._last_points.get(name, (None, value))
            self._last_points[name] = step, value
            if last_step == step and last_value != value:
                overwritten = overwritten or name
        # The warnings come last, since a filter may turn them into errors.
        if step > record.step:
            self._reporter.warn(
                f"The step went back from {step} to {record.step}. Trackers drop such values, so "
                f"they are written at step {step} until the run is past it.\nGive end_step() one "
                "counter that only grows, or use WandbSink or MlflowSink, which take any step.",
                "step went back",
            )
        elif overwritten and record.level != "summary":
            self._reporter.warn(
                f"`{printable(overwritten)}` has a second value at step {step}, and W&B and "
                "TensorBoard show only the last.\nLog it with on_step=False, pass end_step() "
                "a new step for each value, or use WandbSink or MlflowSink, which keep all.",
                "overwritten",
            )
        if self._wandb_run is not None and self._wandb_run.step > step:
            self._reporter.warn(
                f"W&B drops the values of step {step}, because other calls of run.log() have moved "
                "its own step past that.\nUse WandbSink(run) in place of TrackerSink(run.log).",
                "dropped",
            )

    def _axis_of(self, record: Record) -> str | None:
        """Return the name of the axis on which steps may not go back. Most trackers have one."""
        return None
