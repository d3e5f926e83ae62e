"""`metric_for_best_model`, on which the best checkpoint, early stopping and schedulers decide."""

from collections.abc import Iterable
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_utils import default_compute_objective

from hooklog.adapters.transformers._rows import Rows
from hooklog.integration import AdapterLogbook, MonitorError

_SETTING = "metric_for_best_model"


class BestMetric:
    """Brings the monitored value to those who decide on it, or says why there is none.

    Attributes:
        stoppers_saw_key: Whether this evaluation had the key when early stopping decided.
    """

    def __init__(self, trainer: Any, book: AdapterLogbook, rows: Rows) -> None:
        self._trainer = trainer
        self._book = book
        self._rows = rows
        self._last_keys: list[str] = []  # of the last evaluation, for a hint
        self.stoppers_saw_key = False

    @property
    def key(self) -> str | None:
        """The key in an evaluation's metrics."""
        name = self._trainer.args.metric_for_best_model
        return None if name is None else _with_prefix("eval", name)

    def check_before_training(self) -> None:
        """Report the faults that the settings alone show."""
        trainer = self._trainer
        scheduler = type(trainer.lr_scheduler).__name__
        if trainer.args.eval_strategy == "no":
            return
        if self.key is None and scheduler in ("ReduceLROnPlateau", "GreedyLR"):
            fix = 'Set it in TrainingArguments, for example to "loss".'
            error = MonitorError(scheduler, _SETTING, (), "which is not set", fix)
            self._book.report(error, "The Trainer will fail at its first evaluation.")
        # The usual slip, and the default. Any other key may be one that the user's code adds.
        elif self.key == "eval_loss" and isinstance(trainer.eval_dataset, dict):
            likely = [f"eval_{name}_loss" for name in trainer.eval_dataset]
            self._book.warn(str(self._missing_key_error(self.key, likely, "")))

    def objective(self, metrics: dict[str, float]) -> float:
        """Return a search's default objective, which sums all metrics, without logged values."""
        logged = self._rows.added.keys() - {self.key}
        return default_compute_objective(
            {key: metrics[key] for key in metrics if key not in logged}
        )

    def take_from_training(self, metrics: dict[str, float], prefix: str) -> None:
        """If `metrics` lacks the key, add it from the training epoch that has just ended."""
        key = self.key
        if key is not None and key not in metrics and key.startswith(f"{prefix}_"):
            values = self._rows.training_values()
            for name in (key, key.removeprefix(f"{prefix}_")):
                if name in values:
                    metrics.setdefault(key, values[name])

    def end_evaluation(self, metrics: dict[str, float], prefix: str) -> None:
        """Complete what `evaluate` returns, and report a key that is missing or came too late."""
        trainer = self._trainer
        key = self.key
        trainers_keys = metrics.keys() - self._rows.added.keys()
        if not isinstance(trainer.eval_dataset, dict):
            self.take_from_training(metrics, prefix)
        self._last_keys = [*metrics, *self._rows.training_values()]
        if key is None or not trainer.is_in_train or prefix != "eval":
            return
        if key not in metrics:
            if trainer.args.eval_on_start and trainer.state.global_step == 0:
                # The Trainer decides nothing on this evaluation, and later ones may have the key.
                self._book.warn(str(self._missing_key_error(key, metrics, "before training")))
        elif not self.stoppers_saw_key and any(map(is_stopper, trainer.callback_handler.callbacks)):
            why = "which reaches the metrics only after `on_evaluate`, where it decides"
            fix = "Log it in that hook or earlier."
            error = MonitorError("EarlyStoppingCallback", key, (), why, fix)
            outcome = "It will never stop the training."
            if key in trainers_keys:  # this run would go on without hooklog, so it must with it
                self._book.warn(f"{error}\n{outcome}")
            else:
                self._book.report(error, outcome)

    def explain_missing_key(self, error: KeyError) -> None:
        """If `error` is the Trainer's complaint that the key is missing, raise a clearer one."""
        key = self.key
        cause = error.__cause__
        if key is not None and isinstance(cause, KeyError) and cause.args == (key,):
            when = f"at step {self._trainer.state.global_step}"
            raise self._missing_key_error(key, set(self._last_keys) - {key}, when) from error

    def explain_early_read(self, error: KeyError, callback: TrainerCallback, prefix: str) -> None:
        """Raise in place of a callback's error, if its key is still waiting for the other ranks."""
        if not self._book.distributed:
            return
        for name in self._book.pending("epoch"):
            key = _with_prefix(prefix, name)
            if error.args == (key,):
                why = "which is reduced over the ranks only when this event ends"
                fix = "Log it in compute_metrics, or call logbook.flush() after it on all ranks."
                reader = type(callback).__name__
                raise MonitorError(reader, key, (), why, fix, verb="reads") from error

    def _missing_key_error(self, key: str, known: Iterable[str], when: str) -> MonitorError:
        why = f"which is missing from the evaluation {when}"
        if isinstance(self._trainer.eval_dataset, dict):
            prefixes = tuple(f"eval_{name}_" for name in self._trainer.eval_dataset)
            if prefixes and not key.startswith(prefixes):
                why = f"but named evaluation sets begin every key with {' or '.join(prefixes)}"
        return MonitorError(_SETTING, key, known, why)


def _with_prefix(prefix: str, key: str) -> str:
    return key if key.startswith(f"{prefix}_") else f"{prefix}_{key}"


def is_stopper(callback: TrainerCallback) -> bool:
    """Return whether `callback` decides as Transformers' own early stopping does."""
    return getattr(type(callback), "on_evaluate", None) is EarlyStoppingCallback.on_evaluate
