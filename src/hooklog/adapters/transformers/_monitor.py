"""`metric_for_best_model`, on which the best checkpoint, early stopping and schedulers decide."""

import dis
import inspect
from functools import partial
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_utils import default_compute_objective

from hooklog.adapters.transformers._rows import Rows
from hooklog.integration import AdapterLogbook, MonitorError

_SETTING = "metric_for_best_model"
# The methods through which an evaluation's metrics pass on their way to a decision.
_HANDLE_METRICS = (
    *("train", "_inner_training_loop", "_maybe_log_save_evaluate", "_evaluate", "evaluate"),
    *("evaluation_loop", "log", "_report_to_hp_search", "_determine_best_metric"),
)
_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]


class BestMetric:
    """Brings the monitored value to those who decide on it, or says why there is none."""

    def __init__(self, trainer: Any, book: AdapterLogbook, rows: Rows) -> None:
        self._trainer, self._book, self._rows = trainer, book, rows
        self._last_keys: list[str] = []
        self.stoppers_saw_key = False

    @property
    def key(self) -> str | None:
        name = self._trainer.args.metric_for_best_model
        return name if name is None or name.startswith("eval_") else f"eval_{name}"

    def check_before_training(self) -> None:
        """Report a setting that is certain to fail at the first evaluation."""
        error = self._bad_setting()
        if error is not None and self._will_evaluate() and _nothing_can_add_a_key(self._trainer):
            self._book.report(error, "The Trainer will fail at its first evaluation.")

    def objective(self, metrics: dict[str, float]) -> float:
        """The default objective of a search sums all metrics, so it must not see diagnostics."""
        diagnostics = self._rows.added - {self.key}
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
        trainer, key = self._trainer, self.key
        own_keys = metrics.keys() - self._rows.added
        if not isinstance(trainer.eval_dataset, dict):
            self.offer(metrics, prefix)
        self._last_keys = [*metrics, *self._rows.of_training_epoch()]
        if key is None or not trainer.is_in_train or prefix != "eval":
            return
        if key in metrics:
            self._check_stopper(key, metrics, is_logged=key not in own_keys)
        elif trainer.args.eval_on_start and trainer.state.global_step == 0:
            # The Trainer decides nothing on this evaluation, and later ones may have the key.
            why = "which is missing from the evaluation before training"
            self._book.warn(str(MonitorError(_SETTING, key, metrics, why)))

    def explain(self, error: KeyError) -> None:
        """Raise in place of the Trainer's own complaint, which comes at its first decision."""
        key, cause = self.key, error.__cause__
        if key is not None and isinstance(cause, KeyError) and cause.args == (key,):
            why = f"which is missing from the evaluation at step {self._trainer.state.global_step}"
            raise self._bad_setting() or MonitorError(
                _SETTING, key, self._last_keys, why
            ) from error

    def _check_stopper(self, key: str, metrics: dict[str, float], is_logged: bool) -> None:
        callbacks = self._trainer.callback_handler.callbacks
        if self.stoppers_saw_key or not any(map(_is_stopper, callbacks)):
            return
        why = "which reaches the metrics only after `on_evaluate`, where it decides"
        fix = "Log it in that hook or earlier."
        error = MonitorError("EarlyStoppingCallback", key, metrics.keys() - {key}, why, fix)
        outcome = "It will never stop the training."
        if is_logged:
            self._book.report(error, outcome)
        else:  # this run would go on without hooklog, so it must go on with it
            self._book.warn(f"{error}\n{outcome}")

    def _will_evaluate(self) -> bool:
        args, state = self._trainer.args, self._trainer.state
        end = {"steps": state.max_steps, "epoch": state.num_train_epochs}.get(args.eval_strategy)
        if end is None or (args.eval_strategy == "steps" and state.eval_steps > end):
            return False
        return not args.eval_delay and state.global_step == 0

    def _bad_setting(self) -> MonitorError | None:
        key, sets = self.key, self._trainer.eval_dataset
        if key is None:
            scheduler = type(self._trainer.lr_scheduler).__name__
            if scheduler in ("ReduceLROnPlateau", "GreedyLR"):
                fix = 'Set it in TrainingArguments, for example to "loss".'
                return MonitorError(scheduler, _SETTING, (), "which is not set", fix)
        elif isinstance(sets, dict):
            prefixes = tuple(f"eval_{name}_" for name in sets)
            if not key.startswith(prefixes):
                likely = [prefix + key.removeprefix("eval_") for prefix in prefixes]
                why = f"but named evaluation sets begin every key with {' or '.join(prefixes)}"
                return MonitorError(_SETTING, key, likely, why)
        return None


def _is_stopper(callback: Any) -> bool:
    return getattr(type(callback), "on_evaluate", None) is EarlyStoppingCallback.on_evaluate


def _nothing_can_add_a_key(trainer: Any) -> bool:
    """Return whether it is certain that no code of the user's reaches an evaluation's metrics."""
    callbacks = trainer.callback_handler.callbacks
    methods = [getattr(callback, event, None) for callback in callbacks for event in _EVENTS]
    for name in _HANDLE_METRICS:
        method = getattr(trainer, name)
        # The bridge's wrappers are partials, which keep the method that they stand for.
        inner = getattr(method, "__wrapped__", None) if type(method) is partial else method
        methods += [inner, getattr(type(trainer), name)]
    return all(_is_stock(method) or _only_logs(method) for method in methods)


def _is_stock(method: Any) -> bool:
    module = str(getattr(method, "__module__", None))
    return module.startswith("transformers.") and not hasattr(method, "__wrapped__")


def _only_logs(method: Any) -> bool:
    """Return whether a callback's method uses no variable but `logbook`, and only to log.

    Its signature cannot show that, since every callback gets the metrics in its `**kwargs`.
    """
    if not inspect.ismethod(method) or not inspect.isfunction(method.__func__):
        return False
    steps = dis.get_instructions(method)
    used = {step.argval for step in steps if step.opcode in (*dis.haslocal, *dis.hasfree)}
    return used <= {"logbook"} and set(method.__code__.co_names) <= {"log", "log_dict"}
