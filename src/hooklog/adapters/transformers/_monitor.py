"""`metric_for_best_model`, on which the best checkpoint, early stopping and schedulers decide."""

from typing import Any

from transformers import EarlyStoppingCallback

from hooklog._logbook.book import Logbook
from hooklog.adapters import _shared
from hooklog.adapters._monitors import MonitorError
from hooklog.adapters.transformers import _user_code
from hooklog.adapters.transformers._rows import OWN_METRICS, Rows

_SETTING = "metric_for_best_model"


class Monitor:
    """Brings the monitored value to those who decide on it, or says why there is none."""

    def __init__(self, trainer: Any, book: Logbook, rows: Rows) -> None:
        self._trainer, self._book, self._rows = trainer, book, rows
        self._last_keys: list[str] = []
        self._stopper_saw_it = False

    @property
    def _key(self) -> str | None:
        name = self._trainer.args.metric_for_best_model
        return name if name is None or name.startswith("eval_") else f"eval_{name}"

    def check_before_training(self) -> None:
        error = self._certain_fault() if self._will_evaluate() else None
        if error is not None:
            _shared.report(self._book, error, "The Trainer will fail at its first evaluation.")

    def begin_evaluation(self) -> None:
        self._stopper_saw_it = False

    def offer(self, metrics: dict[str, float], prefix: str) -> None:
        """Where an evaluation lacks the key, the training epoch that has just ended may have it."""
        key = self._key
        if key is not None and key not in metrics and key.startswith(f"{prefix}_"):
            values = self._rows.of_training_epoch()
            for name in (key, key.removeprefix(f"{prefix}_")):
                if name in values:
                    metrics.setdefault(key, values[name])

    def must_wait(self, callback: Any, metrics: dict[str, float]) -> bool:
        """Whether this is early stopping, whose key a later callback may still log."""
        if not _is_stopper(callback):
            return False
        self.note_seen(metrics)
        return self._key not in metrics

    def note_seen(self, metrics: dict[str, float]) -> None:
        self._stopper_saw_it |= self._key in metrics

    def end_evaluation(self, metrics: dict[str, float], prefix: str) -> None:
        trainer, key = self._trainer, self._key
        if not isinstance(trainer.eval_dataset, dict):
            self.offer(metrics, prefix)
        self._last_keys = [*metrics, *self._rows.of_training_epoch()]
        if key is None or not trainer.is_in_train or prefix != "eval":
            return
        if key not in metrics:
            # The Trainer decides nothing on this evaluation, and later ones may have the key.
            if trainer.args.eval_on_start and trainer.state.global_step == 0:
                why = "which the evaluation at the start lacks"
                _shared.warn(self._book, str(MonitorError(_SETTING, key, metrics, why)))
        elif not self._stopper_saw_it and any(map(_is_stopper, trainer.callback_handler.callbacks)):
            why = "which reaches the metrics only after `on_evaluate`, where it decides"
            error = MonitorError("EarlyStoppingCallback", key, set(metrics) - {key}, why)
            _shared.report(self._book, error, "It will never stop the training.")

    def explain(self, error: KeyError) -> None:
        """Raise in place of the Trainer's own complaint, which comes at its first decision."""
        key, cause = self._key, error.__cause__
        if key is not None and isinstance(cause, KeyError) and cause.args == (key,):
            why = f"which the evaluation at step {self._trainer.state.global_step} lacks"
            raise MonitorError(_SETTING, key, self._last_keys, why) from error

    def _will_evaluate(self) -> bool:
        args, state = self._trainer.args, self._trainer.state
        end = {"steps": state.max_steps, "epoch": state.num_train_epochs}.get(args.eval_strategy)
        return (
            end is not None
            and (args.eval_delay or 0) <= end
            and state.global_step < state.max_steps
        )

    def _certain_fault(self) -> MonitorError | None:
        trainer, key = self._trainer, self._key
        if _user_code.can_edit_metrics(trainer):
            return None
        if key is None:
            scheduler = type(trainer.lr_scheduler).__name__
            if scheduler not in ("ReduceLROnPlateau", "GreedyLR"):
                return None
            return MonitorError(scheduler, _SETTING, (), "which is not set in TrainingArguments")
        sets = trainer.eval_dataset
        prefixes = [f"eval_{name}_" for name in sets] if isinstance(sets, dict) else ["eval_"]
        own = [prefix + name for prefix in prefixes for name in OWN_METRICS]
        if not key.startswith(tuple(prefixes)):
            likely = [prefix + key.removeprefix("eval_") for prefix in prefixes]
            why = f"but named evaluation sets begin every key with {' or '.join(prefixes)}"
            return MonitorError(_SETTING, key, likely, why)
        # The memory metrics are the only others, and they are off unless asked for.
        if key not in own and trainer.args.skip_memory_metrics and not _user_code.can_log(trainer):
            why = "but there is no `compute_metrics`, nor any code of yours that could log it"
            return MonitorError(_SETTING, key, own, why)
        return None


def _is_stopper(callback: Any) -> bool:
    return getattr(type(callback), "on_evaluate", None) is EarlyStoppingCallback.on_evaluate
