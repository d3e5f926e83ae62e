"""Puts a logbook's values into the Trainer's log, and into an evaluation's metrics.

A row is one entry of `state.log_history`, which the `on_log` callbacks get too. Where the Trainer
is about to write one, our records are held and then added to it. Any other gets a row of its own.

No record passes through `Trainer.log`. That would clear `control.should_log`, and make an override
that averages between two rows of the Trainer's start again.
"""

from collections.abc import Iterable
from copy import copy
from typing import Any

from hooklog import Record
from hooklog.adapters.transformers._events import Event
from hooklog.integration import AdapterLogbook, SeriesNames, printable

# What the Trainer adds to the metrics of an evaluation or a run, after the prefix.
_RATES = ("samples_per_second", "steps_per_second", "tokens_per_second")
_TRAINERS_METRICS = ("loss", "runtime", "model_preparation_time", *_RATES)
_COUNTS = ("epoch", "step", "total_flos", "num_input_tokens_seen")
_TRAINERS_KEYS = (
    *("loss", "grad_norm", "learning_rate", *_COUNTS),
    *(f"{prefix}_{key}" for prefix in ("train", "eval") for key in _TRAINERS_METRICS),
)
_MARKER = "hooklog_"  # before a key of ours that the Trainer has too
# The logbook's "train" is the training itself, not an evaluation under that prefix.
_TRAINING_SET = "train_set"


class Rows:
    """Writes the records of one Trainer's logbook.

    Attributes:
        added: The values that the Trainer's rows and metrics have only because they were logged.
    """

    def __init__(self, trainer: Any, book: AdapterLogbook) -> None:
        self._trainer = trainer
        self._book = book
        self._names = SeriesNames("_", _TRAINERS_KEYS, marker=_MARKER, prefix_of=_prefix_of)
        self._is_holding = True
        self._held: list[Record] = []
        self._is_writing = False
        self._window_end = 0  # the step at which the last window ended
        self._written: dict[str, float] = {}  # the last value under each of our names
        self._for_metrics: dict[str, float] = {}  # an evaluation's values, until `add_to_metrics`
        self._training_values: dict[str, float] = {}  # the last epoch values of the training
        self._training_step: int | None = None  # at which they were delivered
        self.added: dict[str, float] = {}

    def begin_run(self) -> None:
        """Hold records until the loggers are set up."""
        self.hold()
        self._window_end = self._trainer.state.global_step
        self._training_step = None

    def begin_evaluation(self, prefix: str) -> str:
        """Prepare for an evaluation whose keys begin with `prefix`, and return its stage."""
        self.release()
        self._names.reserve(f"{prefix}_{key}" for key in _TRAINERS_METRICS)
        return _TRAINING_SET if prefix == "train" else prefix

    def hold(self) -> None:
        """Keep the records to come for the Trainer's next row, or until `release`."""
        self._is_holding = True

    def release(self) -> None:
        """Write what is held in rows of its own, and later records at once."""
        for record in self._stop_holding():
            self._write(record)

    def end_window(self) -> None:
        """Reduce the step values since the last row, for the row that is due."""
        step = self._trainer.state.global_step
        if step <= self._window_end:
            return
        self._window_end = step
        if self._trainer.control.should_log:
            self.hold()
        self._book.end_window()
        if values := self._book.shared_values():
            self._take(Record("step", "train", step, step, self._book.epoch_number, values))

    def publish(self, record: Record) -> None:
        """Take a record that the logbook delivers."""
        # A window's record comes late, and to one rank. `end_window` has had its values.
        is_window = record.level == "step" and record.stage == "train"
        if not is_window or record.step > self._window_end:
            self._take(record)

    def add_to_row(self, logs: dict[str, Any]) -> None:
        """Add what is held to the row that the Trainer has just appended, and hands to `on_log`."""
        self.note_trainers_values(logs)
        state = self._trainer.state
        for record in self._stop_holding():
            named = self._name_and_note(record)
            values = {key: value for key, value in named.items() if key not in logs}
            logs.update(values)
            self.added.update(values)  # an evaluation's row is its metrics
            if not state.log_history or state.log_history[-1].get("step") != state.global_step:
                state.log_history.append({"step": state.global_step})
            state.log_history[-1].update(values)

    def note_trainers_values(self, values: dict[str, Any]) -> None:
        """Keep our keys clear of these, or warn where it is too late for that."""
        self._names.reserve(values)
        for key in values.keys() & self._written.keys():
            # The very same object is our own value, which came back in an evaluation's metrics.
            if self._written[key] is not values[key]:
                self._book.warn(
                    f"Both the Trainer and the logbook log `{printable(key)}`, so their values "
                    "are mixed in one series.\nGive one of them another name."
                )

    def add_to_metrics(
        self, metrics: dict[str, float], pending: dict[str, float] | None = None
    ) -> None:
        """Put in the evaluation's values that no `metrics` has received yet, and `pending` ones."""
        self.note_trainers_values({key: metrics[key] for key in metrics if key not in self.added})
        self.release()
        values = self._for_metrics
        self._for_metrics = {}
        if pending:
            values |= self._names.of(Record("epoch", self._book.stage, 0, 0, 0, pending))
        for key, value in values.items():
            if key not in metrics or metrics[key] is self.added.get(key):
                metrics[key] = self.added[key] = value

    def training_values(self) -> dict[str, float]:
        """Return the epoch values of the training that were delivered at the current step."""
        if self._training_step == self._trainer.state.global_step:
            return self._training_values
        return {}

    def restore(self, records: Iterable[Record]) -> None:
        """Write the records that a checkpoint held. Their evaluations are over."""
        for record in records:
            self._write(record)
        self._for_metrics = {}

    def _write(self, record: Record) -> None:
        """Write a row that has only the values of `record`."""
        values = self._name_and_note(record)
        trainer = self._trainer
        state = trainer.state
        step = state.global_step if record.level == "summary" else record.step
        logs = values if state.epoch is None else {**values, "epoch": state.epoch}
        state.log_history.append({**logs, "step": step})
        if self._is_writing:  # a summary from on_log would otherwise fire on_log without end
            return
        if step != state.global_step:  # the Trainer has not counted a step that was cut short
            state = copy(state)
            state.global_step = step
        self._is_writing = True
        try:
            Event(trainer, self._book, "on_log", trainer.args, state, {"logs": logs}).fire_in_hook()
        finally:
            self._is_writing = False

    def _take(self, record: Record) -> None:
        if self._is_holding:
            self._held.append(record)
        else:
            self._write(record)

    def _stop_holding(self) -> list[Record]:
        records = self._held
        self._held = []
        self._is_holding = False
        return records

    def _name_and_note(self, record: Record) -> dict[str, float]:
        """Return the values under their names in the log, and keep those that metrics may need."""
        values = self._names.of(record)
        for key, name in zip(record.values, values, strict=True):
            is_renamed = name.count(_MARKER) > key.count(_MARKER)
            if is_renamed and name not in self._written:
                taken = name.replace(_MARKER, "", 1)
                self._book.warn(
                    f"The Trainer's log has a key `{printable(taken)}` already, so your "
                    f"`{printable(key)}` is written as `{printable(name)}`.\nGive it another name."
                )
        self._written |= values
        if record.level == "epoch" and record.stage == "train":
            self._training_values = self.training_values() | values
            self._training_step = record.step
        elif record.level == "epoch":
            self._for_metrics |= values
        return values


def is_row_due(trainer: Any) -> bool:
    """Return whether a window ends here, though a callback's own row may clear `should_log`."""
    state = trainer.state
    if trainer.args.logging_strategy == "steps" and state.global_step % state.logging_steps == 0:
        return True
    return bool(trainer.control.should_log)


def _prefix_of(stage: str) -> str:
    return {"train": "", _TRAINING_SET: "train_"}.get(stage, f"{stage}_")
