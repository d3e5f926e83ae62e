"""Writes a logbook's records as rows of the Trainer's log, and into an evaluation's metrics."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from hooklog import Record
from hooklog.adapters.transformers._events import fire
from hooklog.integration import AdapterLogbook, SeriesNames, printable

# What the Trainer adds to the metrics of an evaluation or a run, after the prefix.
_RATES = ("samples_per_second", "steps_per_second", "tokens_per_second")
_OWN_METRICS = ("loss", "runtime", "model_preparation_time", *_RATES)
_COUNTS = ("epoch", "step", "total_flos", "num_input_tokens_seen")
_OWN_KEYS = ("loss", "grad_norm", "learning_rate", *_COUNTS)
_MARKER = "hooklog_"
_TERMINAL = (PrinterCallback, ProgressCallback)
# The logbook's "train" is the training itself, not an evaluation under that prefix.
_TRAINING_SET = "train_set"


class Rows:
    """Our rows stand beside the Trainer's own, and do not pass through `Trainer.log`.

    That would clear `control.should_log`, and make an override that averages between two rows
    of the Trainer's start again.

    Attributes:
        added: The keys that an evaluation's metrics have only because they were logged.
    """

    def __init__(self, trainer: Any, book: AdapterLogbook) -> None:
        self._trainer, self._book = trainer, book
        self._held: list[Record] | None = []
        self._is_writing = False
        own = [*_OWN_KEYS, *(f"{part}_{key}" for part in ("train", "eval") for key in _OWN_METRICS)]
        self._names = SeriesNames("_", own, marker=_MARKER, prefix_of=_prefix_of)
        self._last_written: dict[str, float] = {}
        self._for_metrics: dict[str, float] = {}
        self._training_epoch: tuple[int, dict[str, float]] = (-1, {})
        self.added: set[str] = set()

    def hold(self) -> None:
        """Keep records back until the loggers are set up for a new run."""
        self._held = self._held or []
        self._training_epoch = (-1, {})

    def release(self) -> None:
        held, self._held = self._held, None
        for record in held or ():
            self.publish(record)
            self._for_metrics = {}  # its evaluation was over before the checkpoint was resumed

    def begin_evaluation(self, prefix: str) -> str:
        """Prepare for an evaluation whose keys begin with `prefix`, and return its stage."""
        self.release()
        self._names.reserve(f"{prefix}_{key}" for key in _OWN_METRICS)
        return _TRAINING_SET if prefix == "train" else prefix

    def note_trainers_values(self, values: Mapping[str, object]) -> None:
        """Keep our keys clear of these, or warn where it is too late for that."""
        self._names.reserve(values)
        for key, value in values.items():
            # The very same object is our own value, which came back in an evaluation's metrics.
            if self._last_written.get(key, value) is not value:
                self._book.warn(
                    f"Both the Trainer and the logbook log `{printable(key)}`, so their values "
                    "are mixed in one series.\nGive one of them another name."
                )

    def add_to(self, metrics: dict[str, float]) -> None:
        """Put in the evaluation's values that no `metrics` has received yet."""
        new = {key: value for key, value in self._for_metrics.items() if key not in metrics}
        metrics.update(new)
        self.added.update(new)
        self._for_metrics = {}

    def of_training_epoch(self) -> dict[str, float]:
        """Return the epoch values of the training that were delivered at the current step."""
        step, values = self._training_epoch
        return values if step == self._trainer.state.global_step else {}

    def publish(self, record: Record) -> None:
        if self._held is not None:
            self._held.append(record)
            return
        values = self._names.of(record)
        is_new = not values.keys() <= self._last_written.keys()
        self._last_written |= values
        if record.level == "epoch" and record.stage == "train":
            self._training_epoch = (record.step, self.of_training_epoch() | values)
        elif record.level == "epoch":
            self._for_metrics |= values
        self._write(record, values)
        for key, name in zip(record.values, values, strict=True) if is_new else ():
            if name.count(_MARKER) > key.count(_MARKER):
                self._book.warn(
                    printable(f"The Trainer's log has a key `{name.replace(_MARKER, '', 1)}` ")
                    + printable(f"already, so your `{key}` is written as `{name}`.")
                    + "\nGive it another name."
                )

    def _write(self, record: Record, values: dict[str, float]) -> None:
        trainer, callbacks = self._trainer, None
        state = trainer.state
        step = state.global_step if record.level == "summary" else record.step
        logs = values if state.epoch is None else {**values, "epoch": state.epoch}
        state.log_history.append({**logs, "step": step})
        if self._is_writing:  # a summary from on_log would otherwise fire on_log without end
            return
        if step != state.global_step:  # the Trainer has not counted a step that was cut short
            state = copy(state)
            state.global_step = step
        if record.level == "step" and not trainer.control.should_log:
            callbacks = [c for c in trainer.callback_handler.callbacks if type(c) not in _TERMINAL]
        self._is_writing = True
        try:
            fire(trainer, self._book, "on_log", trainer.args, state, {"logs": logs}, callbacks)
        finally:
            self._is_writing = False


def _prefix_of(stage: str) -> str:
    return {"train": "", _TRAINING_SET: "train_"}.get(stage, f"{stage}_")
