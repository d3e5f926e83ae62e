"""`metric_for_best_model`, on which the best checkpoint, early stopping and schedulers decide."""

from collections.abc import Iterable
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_utils import default_compute_objective

from hooklog.adapters.transformers._rows import Rows
from hooklog.integration import AdapterLogbook, Logged, MonitorError, Obstacle, Watch, judge_monitor

_SETTING = "metric_for_best_model"
_LOG_IT = "Monitor a key that is logged, or log this one."


class BestMetric:
    """Brings the monitored value to those who decide on it, or says why there is none."""

    def __init__(self, trainer: Any, book: AdapterLogbook, rows: Rows) -> None:
        self._trainer, self._book, self._rows = trainer, book, rows
        self._last_keys: list[str] = []
        self.stoppers_saw_key = False

    @property
    def key(self) -> str | None:
        """The key in an evaluation's metrics."""
        name = self._trainer.args.metric_for_best_model
        return name if name is None or name.startswith("eval_") else f"eval_{name}"

    def check_before_training(self) -> None:
        """Report the faults that the settings alone show."""
        trainer = self._trainer
        scheduler = type(trainer.lr_scheduler).__name__
        if trainer.args.eval_strategy == "no":
            return
        if self.key is None and scheduler in ("ReduceLROnPlateau", "GreedyLR"):
            fix = 'Set it in TrainingArguments, for example to "loss".'
            error = _fault(scheduler, _SETTING, (), Obstacle("which is not set", fix))
            self._book.report(error, "The Trainer will fail at its first evaluation.")
        # The usual slip, and the default. Any other key may be one that the user's code adds.
        elif self.key == "eval_loss" and isinstance(trainer.eval_dataset, dict):
            likely = [f"eval_{name}_loss" for name in trainer.eval_dataset]
            self._book.warn(str(self._missing(self.key, likely, "")))

    def objective(self, metrics: dict[str, float]) -> float:
        """The default objective of a search sums all metrics, so it must not see diagnostics."""
        diagnostics = self._rows.added.keys() - {self.key}
        return default_compute_objective({k: v for k, v in metrics.items() if k not in diagnostics})

    def offer(self, metrics: dict[str, float], prefix: str) -> None:
        """Where an evaluation lacks the key, the training epoch that has just ended may have it."""
        key = self.key
        if key is not None and key not in metrics and key.startswith(f"{prefix}_"):
            values = self._rows.of_training_epoch()
            for name in (key, key.removeprefix(f"{prefix}_")):
                if name in values:
                    metrics.setdefault(key, values[name])

    def must_wait(self, callback: Any, metrics: dict[str, float]) -> bool:
        """Return whether this is early stopping, whose key a later callback may still log."""
        return _is_stopper(callback) and self.key not in metrics

    def end_evaluation(self, metrics: dict[str, float], prefix: str) -> None:
        """Complete what `evaluate` returns, and report a key that is missing or came too late."""
        trainer, key = self._trainer, self.key
        own_keys = metrics.keys() - self._rows.added.keys()
        if not isinstance(trainer.eval_dataset, dict):
            self.offer(metrics, prefix)
        self._last_keys = [*metrics, *self._rows.of_training_epoch()]
        if key is None or not trainer.is_in_train or prefix != "eval":
            return
        if key in metrics:
            self._check_stopper(key, is_logged=key not in own_keys)
        elif trainer.args.eval_on_start and trainer.state.global_step == 0:
            # The Trainer decides nothing on this evaluation, and later ones may have the key.
            self._book.warn(str(self._missing(key, metrics, "before training")))

    def explain(self, error: KeyError) -> None:
        """Raise in place of the Trainer's own complaint, which comes at its first decision."""
        key, cause = self.key, error.__cause__
        if key is not None and isinstance(cause, KeyError) and cause.args == (key,):
            when = f"at step {self._trainer.state.global_step}"
            raise self._missing(key, set(self._last_keys) - {key}, when) from error

    def explain_early_read(self, error: KeyError, callback: Any, prefix: str) -> None:
        """Raise in place of a callback's error, if its key is still waiting for the other ranks."""
        pending = self._book.pending("epoch") if self._book.distributed else {}
        for key in (f"{prefix}_{name.removeprefix(f'{prefix}_')}" for name in pending):
            if error.args == (key,):
                why = "which is reduced over the ranks only when this event ends"
                fix = "Log it in compute_metrics, or call logbook.flush() after it on all ranks."
                raise MonitorError(
                    type(callback).__name__, key, (), why, fix, verb="reads"
                ) from error

    def _missing(self, key: str, known: Iterable[str], when: str) -> MonitorError:
        why, sets = f"which is missing from the evaluation {when}", self._trainer.eval_dataset
        prefixes = tuple(f"eval_{name}_" for name in sets) if isinstance(sets, dict) else ()
        if prefixes and not key.startswith(prefixes):
            why = f"but named evaluation sets begin every key with {' or '.join(prefixes)}"
        return _fault(_SETTING, key, known, Obstacle(why, _LOG_IT))

    def _check_stopper(self, key: str, is_logged: bool) -> None:
        callbacks = self._trainer.callback_handler.callbacks
        if self.stoppers_saw_key or not any(map(_is_stopper, callbacks)):
            return
        why = "which reaches the metrics only after `on_evaluate`, where it decides"
        error = _fault(
            "EarlyStoppingCallback", key, (), Obstacle(why, "Log it in that hook or earlier.")
        )
        outcome = "It will never stop the training."
        if is_logged:
            self._book.report(error, outcome)
        else:  # this run would go on without hooklog, so it must go on with it
            self._book.warn(f"{error}\n{outcome}")


def _fault(watcher: str, key: str, known: Iterable[str], obstacle: Obstacle) -> MonitorError:
    return judge_monitor(Watch(watcher, key), map(Logged, known), absent=obstacle).faults[0]


def _is_stopper(callback: Any) -> bool:
    return getattr(type(callback), "on_evaluate", None) is EarlyStoppingCallback.on_evaluate
