"""Writes a logbook's records as rows of the Trainer's log."""

from collections.abc import Collection, Iterable
from copy import copy
from typing import Any

from transformers import PrinterCallback, ProgressCallback

from hooklog._core.text import printable
from hooklog._logbook.book import Logbook
from hooklog._logbook.record import Record
from hooklog._logbook.timeline import TRAIN
from hooklog.adapters import _shared

# What the Trainer adds to the metrics of an evaluation or a run, after the prefix.
_RATES = ("samples_per_second", "steps_per_second", "tokens_per_second")
OWN_METRICS = ("loss", "runtime", "model_preparation_time", *_RATES)
_COUNTS = ("epoch", "step", "total_flos", "num_input_tokens_seen")
_OWN_KEYS = ("loss", "grad_norm", "learning_rate", *_COUNTS)

# The logbook's "train" is the training itself, not an evaluation under that prefix.
_TRAINING_SET = "train_set"


def stage_for(prefix: str) -> str:
    return _TRAINING_SET if prefix == TRAIN else prefix


def dispatch(
    trainer: Any,
    book: Logbook,
    event: str,
    args: Any,
    state: Any,
    kwargs: dict[str, Any],
    callbacks: list[Any] | None = None,
) -> None:
    """Fire `event` as a hook, with the handler's own dispatcher, on `callbacks` or on all."""
    handler = trainer.callback_handler
    if callbacks is not None:
        whole, handler = handler, object.__new__(type(handler))  # copy(), less its cost
        vars(handler).update(vars(whole), callbacks=callbacks)
    with book.hook(event):
        trainer.control = type(handler).call_event(
            handler, event, args, state, trainer.control, **kwargs, logbook=book
        )


class Rows:
    """Our rows stand beside the Trainer's own, and do not pass through `Trainer.log`.

    That would clear `control.should_log`, and make an override that averages between two rows
    of the Trainer's start again.
    """

    def __init__(self, trainer: Any, book: Logbook) -> None:
        self._trainer, self._book = trainer, book
        self._held: list[Record] | None = []
        self._writing = False
        self._names: dict[tuple[str | None, str], str] = {}
        self._taken = {*_OWN_KEYS, *(f"{p}_{key}" for p in (TRAIN, "eval") for key in OWN_METRICS)}
        self._for_metrics: dict[str, float] = {}
        self._training_epoch: tuple[int, dict[str, float]] = (-1, {})

    def hold(self) -> None:
        """Keep records back while the loggers are not set up, as before the first run."""
        self._held = self._held or []
        self._training_epoch = (-1, {})

    def release(self) -> None:
        held, self._held = self._held, None
        for record in held or ():
            self.publish(record)

    def reserve(self, keys: Iterable[str]) -> None:
        self._taken.update(keys)

    def note_trainers_row(self, keys: Collection[str]) -> None:
        self.reserve(keys)
        for key in keys:
            if self._names.get((TRAIN, key)) == key:
                problem = f"`{printable(key)}` is in the Trainer's own rows and in the logbook's"
                _shared.warn(self._book, f"{problem}, so one series has both.\nRename one.")

    def add_to(self, metrics: dict[str, float]) -> None:
        """Put in the evaluation's values that no `metrics` has received yet."""
        for name, value in self._for_metrics.items():
            metrics.setdefault(name, value)
        self._for_metrics = {}

    def of_training_epoch(self) -> dict[str, float]:
        """The epoch values of the training that were delivered at the current step."""
        step, values = self._training_epoch
        return values if step == self._trainer.state.global_step else {}

    def publish(self, record: Record) -> None:
        if self._held is not None:
            self._held.append(record)
            return
        stage = None if record.level == "summary" else record.stage
        renamed: list[str] = []
        values = {
            self._names.get((stage, key)) or self._claim(stage, key, renamed): value
            for key, value in record.values.items()
        }
        if record.level == "epoch" and stage == TRAIN:
            self._training_epoch = (record.step, self.of_training_epoch() | values)
        elif record.level == "epoch":
            self._for_metrics |= values
        self._write(record, values)
        for message in renamed:
            _shared.warn(self._book, message)

    def _claim(self, stage: str | None, key: str, renamed: list[str]) -> str:
        prefix = (
            "" if stage in (None, TRAIN) else "train_" if stage == _TRAINING_SET else f"{stage}_"
        )
        if prefix:
            self.reserve(prefix + own for own in OWN_METRICS)
        wanted = name = prefix + key.removeprefix(prefix)
        while name in self._taken:
            name = f"{prefix}hooklog_{name.removeprefix(prefix)}"
        if name != wanted:
            renamed.append(
                printable(f"The Trainer's log has a key `{wanted}` already, so your `{key}` ")
                + printable(f"is written as `{name}`.")
                + "\nGive it another name."
            )
        self._taken.add(name)
        self._names[stage, key] = name
        return name

    def _write(self, record: Record, values: dict[str, float]) -> None:
        trainer, callbacks = self._trainer, None
        state = trainer.state
        step = state.global_step if record.level == "summary" else record.step
        logs = values if state.epoch is None else {**values, "epoch": state.epoch}
        state.log_history.append({**logs, "step": step})
        if self._writing:  # a summary from on_log, which would otherwise never end
            return
        if step != state.global_step:  # a step that was cut short
            state = copy(state)
            state.global_step = step
        if record.level == "step" and not trainer.control.should_log:
            terminal = (PrinterCallback, ProgressCallback)
            callbacks = [c for c in trainer.callback_handler.callbacks if type(c) not in terminal]
        self._writing = True
        try:
            dispatch(trainer, self._book, "on_log", trainer.args, state, {"logs": logs}, callbacks)
        finally:
            self._writing = False
