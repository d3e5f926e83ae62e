"""Cuts the loops of Transformers' Trainer short, and observes its log and its monitor."""

import json
import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

from hooklog._core.monitors import Logged, Obstacle, Watch
from hooklog._dry_run.observer import Observer, call_site, catch_refusals
from hooklog._dry_run.patching import FirstBatches, Function, intercept, rewrite
from hooklog._dry_run.session import Session

_INTEGRATIONS = "transformers.integrations.integration_utils"
_HARMLESS = {"TensorBoardCallback", "WandbCallback", "MLflowCallback"}
_EVALUATION = ("evaluate", "predict", "on_evaluate", "on_predict", "on_prediction_step")
_MAX_NESTED_LOGS = 5


def patch(session: Session, module: Any) -> None:
    """Cut and observe each run of a Trainer."""
    catch_refusals(session, "Transformers", module.TrainingArguments, "__post_init__")
    catch_refusals(session, "Transformers", module.Trainer)
    _TrainerObserver.intercept(session, module.CallbackHandler, "call_event")
    for name in ("log", "_report_to_hp_search"):
        _TrainerObserver.intercept(session, module.Trainer, name)

    def observe(call: str, original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The outermost of these calls on a trainer is one run."""
        if getattr(session.observer, "trainer", None) is trainer:
            return session.observer.follow(call, original, trainer, *args, **kwargs)
        with _TrainerObserver(session, trainer, call) as observer:
            result = observer.follow(call, original, trainer, *args, **kwargs)
            if call == "train":
                observer.judge()
            return result

    for call in ("train", "evaluate", "predict"):
        intercept(module.Trainer, call)(partial(observe, call))
    # A subclass may replace either `train` or the loop that it calls.
    intercept(module.Trainer, "_inner_training_loop")(partial(observe, "train"))

    @intercept(module.Trainer, "evaluation_loop")
    def cut(
        original: Function, trainer: Any, dataloader: Any, description: str, *args: Any, **kw: Any
    ) -> Any:
        if description != "Prediction":  # whose caller needs a row for each sample
            dataloader = FirstBatches(dataloader, session.batches)
        return original(trainer, dataloader, description, *args, **kw)

    def without_hub(args: Any) -> Any:
        if args is not None:
            args.push_to_hub = False
        return args

    rewrite(module.Trainer, "__init__", args=without_hub)

    @intercept(module.CallbackHandler, "add_callback")
    def add_callback(original: Function, handler: Any, callback: Any) -> None:
        """Leave out each integration that could reach a server."""
        cls = callback if isinstance(callback, type) else type(callback)
        integrations = {base.__name__ for base in cls.__mro__ if base.__module__ == _INTEGRATIONS}
        if integrations <= _HARMLESS:
            original(handler, callback)


class _TrainerObserver(Observer):
    """Follows one `train`, `evaluate` or `predict`. Most methods stand in for the trainer's."""

    def __init__(self, session: Session, trainer: Any, call: str) -> None:
        super().__init__(session, "Transformers", call, type(trainer.model).__name__)
        self.trainer = trainer
        self._hooks: list[str] = []  # those in progress, the innermost last
        self._log_in_step_end: str | None = None  # the place of this step's call, if any
        self._dropped_rows: list[str] = []  # the place of the call that caused each
        self._metrics: set[str] = set()  # the keys that `metric_for_best_model` can name
        name = trainer.args.metric_for_best_model
        self._monitored = name and f"eval_{name.removeprefix('eval_')}"

    def follow(self, call: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call of `train`, `evaluate` or `predict`."""
        with self._inside("log" if call == "train" else call):
            result = original(*args, **kwargs)
            if call == "predict":  # which logs nothing
                self._add_new_keys(result.metrics or ())
        return result

    def call_event(
        self, original: Function, handler: Any, event: str, *args: Any, **kw: Any
    ) -> Any:
        control = args[2]
        self._cut(event, control)
        was_due = event == "on_step_end" and control.should_log
        with self._inside(event):
            control = original(handler, event, *args, **kw)
        if was_due and self._log_in_step_end and not control.should_log:
            self._dropped_rows.append(self._log_in_step_end)
        return control

    def log(self, original: Function, trainer: Any, logs: Any, *args: Any, **kwargs: Any) -> None:
        if self._hooks.count("on_log") >= _MAX_NESTED_LOGS:
            message = "log() in `on_log` fires `on_log` again, without end."
            fix = "Log the value in another hook, or return early for your own rows."
            self.add_fault("HL001", message, fix, place=call_site())
            return
        if self._hooks[-1] == "on_step_end":
            self._log_in_step_end = call_site()
        self._add_new_keys(logs)
        for key, value in logs.items():
            try:
                json.dumps(value)
            except TypeError:
                message = f"`{key}` is a {type(value).__name__}, which no checkpoint can store."
                saves = trainer.args.save_strategy != "no"
                self.add_fault("HL010", message, "Log float(value).", certain=saves)
                logs[key] = 0.0
        original(trainer, logs, *args, **kwargs)

    def _report_to_hp_search(self, original: Function, *args: Any) -> None:
        """The Trainer calls this with an evaluation's metrics, just before it reads its monitor."""
        metrics = args[-1]
        self._metrics.update(metrics)
        with self._inside("on_evaluate"):
            self._add_new_keys(metrics)
        original(*args)
        if self._monitored:
            metrics.setdefault(self._monitored, 0.0)

    def judge(self) -> None:
        """After the training, note the rows that were dropped, and judge the monitor."""
        message = "log() in `on_step_end` makes the Trainer drop its own row, with the loss."
        fix = "Set `control.should_log` back after the call, or use hooklog's HookLogMixin."
        for place in self._dropped_rows:
            # A call in some steps only may miss the steps at which the real run logs.
            in_every_step = len(self._dropped_rows) == self.run.steps
            self.add_fault("HL001", message, fix, certain=in_every_step, place=place)
        if not (key := self._monitored):
            return
        mode = "max" if self.trainer.args.greater_is_better else "min"
        watches = [Watch("metric_for_best_model", key, mode, verb="is")]
        logged = [Logged(name) for name in self._metrics - {key}]
        if key in self.keys or not self._metrics:
            logged.append(Logged(key, obstacle=self._obstacle_to(key)))
        seen = self.keys.get(key) if key in self._metrics else None
        self.add_monitor(watches[0], logged, watches, seen)
        # A plateau scheduler follows the same key, but has a mode of its own.
        scheduler = self.trainer.lr_scheduler
        if seen and type(scheduler).__name__ == "ReduceLROnPlateau":
            watches.append(Watch("The plateau scheduler", key, scheduler.mode))
            self.add_monitor(watches[1], [Logged(key)], watches, seen)

    def _inside(self, hook: str) -> AbstractContextManager[object]:
        return mock.patch.object(self, "_hooks", [*self._hooks, hook])

    def _cut(self, event: str, control: Any) -> None:
        """End epochs early. Log in each step, and evaluate and save in each epoch."""
        args, state = self.trainer.args, self.trainer.state
        if event == "on_train_begin" and state.global_step == 0:  # a resume counts in batches
            batches = min(args.gradient_accumulation_steps, 2)
            self.override(args, gradient_accumulation_steps=batches)
        elif event == "on_epoch_begin":
            self.start_epoch()
        elif event == "on_step_end":
            self.count_step()
            self._log_in_step_end = None
            control.should_log = args.logging_strategy != "no"
            control.should_epoch_stop |= self.steps_in_epoch >= self.session.batches
        elif event == "on_epoch_end":
            control.should_evaluate = args.eval_strategy != "no"
            control.should_save = args.save_strategy not in ("no", "best")
            control.should_training_stop |= self.run.epochs >= self.session.epochs

    def _add_new_keys(self, logs: Any) -> None:
        hook = self._hooks[-1]
        stage = "eval" if hook in _EVALUATION else "train"
        is_summary = stage == "eval" or "epoch" in hook or self.trainer.control.should_training_stop
        new = [key for key in logs if key != "epoch" and key not in self.keys]
        self.add_keys(new, hook, stage, "epoch" if is_summary else "step")

    def _obstacle_to(self, key: str) -> Obstacle | None:
        """What keeps a key that was seen from the real run's monitor, if anything does."""
        if self._metrics and key not in self._metrics:
            return Obstacle("which is only given to log()", "Return it from compute_metrics.")
        args, state = self.trainer.args, self.trainer.state
        delay = max(args.eval_delay or 0, 1)
        if args.eval_strategy == "steps":
            is_due = math.ceil(delay / state.eval_steps) * state.eval_steps <= state.max_steps
        else:
            is_due = args.eval_strategy == "epoch" and delay <= state.num_train_epochs
        fix = "Set `eval_strategy`, and an `eval_steps` and `eval_delay` that the run reaches."
        why = "but no evaluation is due before the run ends"
        return None if is_due else Obstacle(why, fix, certain=False)
