"""Cuts the loops of Transformers' Trainer short, and observes its log and its monitor."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

from hooklog._dry_run.patching import Function, overridden, rewrite, wrap
from hooklog._dry_run.session import Fault, Monitor, Run, Session, call_site

_INTEGRATIONS = "transformers.integrations.integration_utils"
_REDIRECTED = ("TensorBoardCallback", "WandbCallback")
_OBSERVER = "_hooklog_observer"
_MAX_NESTED_LOGS = 5


def patch_models(session: Session, models: Any) -> None:
    """Let the script load again what its trainer saved."""
    rewrite(
        models.PreTrainedModel, "from_pretrained", pretrained_model_name_or_path=session.to_read
    )


def patch_auto_models(session: Session, factory: Any) -> None:
    """The same for `AutoModel` and its like."""
    base = factory._BaseAutoModelClass
    rewrite(base, "from_pretrained", pretrained_model_name_or_path=session.to_read)


def patch_mixin(session: Session, bridge: Any) -> None:
    """Outside `train`, an evaluation under the mixin is a run with faults of its own."""

    @wrap(bridge.Bridge, "_evaluate")
    def evaluate(original: Function, self: Any, call: str, /, *args: Any, **kwargs: Any) -> Any:
        if session.run is not None:
            return original(self, call, *args, **kwargs)
        with session.observe("Transformers", call, self._trainer.model) as run:
            result = original(self, call, *args, **kwargs)
            metrics = getattr(result, "metrics", result)
            run.add_keys(metrics if isinstance(metrics, dict) else (), call, "eval", "epoch")
            return result


def patch(session: Session, module: Any) -> None:
    """Observe each Trainer."""
    _redirect(session, module)
    trainer_class = module.Trainer

    @wrap(trainer_class, "_inner_training_loop")
    def train(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with session.observe("Transformers", "train", trainer.model) as run, ExitStack() as undo:
            observer = _Observer(session, run, trainer, undo)
            undo.enter_context(overridden(trainer.callback_handler, **{_OBSERVER: observer}))
            result = original(trainer, *args, **kwargs)
            observer.judge_dropped_rows()
            observer.judge_monitor()
            return result

    @wrap(trainer_class, "evaluation_loop")
    def evaluate(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        loader = args[0] if args else kwargs.pop("dataloader")
        short = _ShortLoader(loader, session.batches)
        return original(trainer, short, *args[1:], **kwargs)

    def observed(owner: Any, name: str) -> None:
        """Hand the method to the observer's method of that name, while there is one."""

        @wrap(owner, name)
        def call(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
            observer = getattr(getattr(self, "callback_handler", self), _OBSERVER, None)
            method = original.__get__(self)
            if observer is None:
                return method(*args, **kwargs)
            return getattr(observer, name.lstrip("_"))(method, *args, **kwargs)

    observed(module.CallbackHandler, "call_event")
    observed(trainer_class, "log")
    observed(trainer_class, "_report_to_hp_search")


def _redirect(session: Session, module: Any) -> None:
    real_folders: dict[str, str] = {}

    def redirected(args: Any) -> Any:
        args = args or module.TrainingArguments("tmp_trainer")
        folder = session.to_write(args.output_dir)
        real_folders.setdefault(folder, args.output_dir)
        args.output_dir, args.push_to_hub = folder, False
        if getattr(args, "logging_dir", None):  # before 5.0
            args.logging_dir = session.to_write(args.logging_dir)
        return args

    rewrite(module.Trainer, "__init__", args=redirected)
    rewrite(module.Trainer, "save_model", output_dir=session.to_write)
    rewrite(module, "get_last_checkpoint", folder=lambda folder: real_folders.get(folder, folder))
    module.Trainer.push_to_hub = lambda *_, **__: None

    @wrap(module.CallbackHandler, "add_callback")
    def add_callback(original: Function, handler: Any, callback: Any) -> None:
        bases = (callback if isinstance(callback, type) else type(callback)).__mro__
        if all(it.__module__ != _INTEGRATIONS or it.__name__ in _REDIRECTED for it in bases):
            original(handler, callback)


class _ShortLoader:
    """The first batches of one of Accelerate's loaders."""

    def __init__(self, loader: Any, batches: int) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return min(len(self._loader), self._batches)

    def __iter__(self) -> Iterator[Any]:
        state = getattr(self._loader, "gradient_state", None)
        for count, batch in enumerate(islice(self._loader, self._batches), 1):
            if state and count == self._batches and not state.end_of_dataloader:
                # `batch_eval_metrics` waits for the last batch, and this one has no padding.
                self._loader.end_of_dataloader, self._loader.remainder = True, -1
            yield batch
        if state and state.active_dataloader is self._loader:
            self._loader.end()


class _Observer:
    """Fills `run` while `trainer` trains. Its public methods stand in for the trainer's."""

    def __init__(self, session: Session, run: Run, trainer: Any, undo: ExitStack) -> None:
        self.session, self.run, self.trainer, self.undo = session, run, trainer, undo
        self.events: list[str] = []  # those in progress, the innermost last
        self.steps_in_epoch = 0
        self.log_in_step_end: str | None = None  # the place of this step's call, if any
        self.dropped_rows: list[str] = []  # the place of the call that caused each
        self.metrics: dict[str, Any] | None = None

    def call_event(self, method: Function, event: str, *args: Any, **kwargs: Any) -> Any:
        self._cut(event, args[2])
        was_due = event == "on_step_end" and args[2].should_log
        with overridden(self, events=[*self.events, event]):
            control = method(event, *args, **kwargs)
        if was_due and self.log_in_step_end and not control.should_log:
            self.dropped_rows.append(self.log_in_step_end)
        return control

    def log(self, method: Function, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self.events.count("on_log") >= _MAX_NESTED_LOGS:
            message = "log() in `on_log` fires `on_log` again, without end."
            fix = "Log the value in another hook, or return early for your own rows."
            self.run.add_fault(Fault("HL001", message, fix, place=call_site()))
            return
        if self.events[-1:] == ["on_step_end"]:
            self.log_in_step_end = call_site()
        for key, value in list(logs.items()):
            self._add_key(key)
            if not _is_json(value):
                message = f"`{key}` is a {type(value).__name__}, which no checkpoint can store."
                severity = "warning" if self.trainer.args.save_strategy == "no" else "error"
                self.run.add_fault(Fault("HL010", message, "Log float(value).", severity))
                logs[key] = 0.0
        method(logs, *args, **kwargs)

    def report_to_hp_search(self, method: Function, trial: Any, step: int, metrics: Any) -> None:
        """The Trainer calls this with an evaluation's metrics, just before it reads its monitor."""
        self.metrics = {**(self.metrics or {}), **metrics}
        added = [key for key in metrics if key != "epoch" and not self.run.find(key)]
        self.run.add_keys(added, "on_evaluate", "eval", "epoch")
        method(trial, step, metrics)
        if key := self._monitored():
            metrics.setdefault(key, 0.0)

    def judge_dropped_rows(self) -> None:
        """A call in some steps only may miss the steps at which the real run logs."""
        message = "log() in `on_step_end` makes the Trainer drop its own row, with the loss."
        fix = "Set `control.should_log` back after the call, or use hooklog's HookLogMixin."
        severity = "error" if len(self.dropped_rows) == self.run.steps else "warning"
        for place in self.dropped_rows:
            self.run.add_fault(Fault("HL001", message, fix, severity, place))

    def judge_monitor(self) -> None:
        """Hold `metric_for_best_model` against the keys that came, and the real schedule."""
        key, watcher = self._monitored(), "metric_for_best_model"
        if key is None:
            return
        is_fed = key in (self.metrics or ())
        self.run.monitors.append(Monitor(watcher, key, self.run.find(key) if is_fed else None))
        if self.metrics is not None and not is_fed:
            fault = self.run.not_seen(f"`{watcher}` is", key, self.metrics)
            if self.run.find(key):
                message = f"`{watcher}` is `{key}`, which is given to log() only."
                fault = replace(fault, message=message, fix="Return it from `compute_metrics`.")
            self.run.add_fault(fault)
        elif self._first_evaluation() > self.trainer.state.max_steps:
            message = f"`{watcher}` is `{key}`, and no evaluation is due before the run ends."
            fix = "Set `eval_strategy`, and an `eval_steps` and `eval_delay` that the run reaches."
            self.run.add_fault(Fault("HL006", message, fix, "warning"))

    def _cut(self, event: str, control: Any) -> None:
        """End each epoch early, with all that the real run does now and then."""
        args, state = self.trainer.args, self.trainer.state
        if event == "on_train_begin" and state.global_step == 0:  # a resume counts in batches
            group = min(args.gradient_accumulation_steps, 2)
            self.undo.enter_context(overridden(args, gradient_accumulation_steps=group))
        elif event == "on_epoch_begin":
            self.run.epochs += 1
            self.steps_in_epoch = 0
        elif event == "on_step_end":
            self.run.steps += 1
            self.steps_in_epoch += 1
            self.log_in_step_end = None
            control.should_log = args.logging_strategy != "no"
            control.should_epoch_stop |= self.steps_in_epoch >= self.session.batches
        elif event == "on_epoch_end":
            control.should_evaluate = args.eval_strategy != "no"
            control.should_save = args.save_strategy not in ("no", "best")
            control.should_training_stop |= self.run.epochs >= self.session.epochs

    def _add_key(self, key: str) -> None:
        if self.events:
            hook = self.events[-1]
            stage = "eval" if hook in ("on_evaluate", "on_prediction_step") else "train"
        else:
            hook, stage = ("evaluate", "eval") if str(key).startswith("eval_") else ("log", "train")
        is_summary = stage == "eval" or "epoch" in hook or self.trainer.control.should_training_stop
        if key != "epoch" and not self.run.find(key):
            self.run.add_keys([key], hook, stage, "epoch" if is_summary else "step")

    def _monitored(self) -> str | None:
        name = self.trainer.args.metric_for_best_model
        return None if name is None else f"eval_{name.removeprefix('eval_')}"

    def _first_evaluation(self) -> float:
        """The step of the real run's first evaluation."""
        args, state = self.trainer.args, self.trainer.state
        delay = max(args.eval_delay or 0, 1)
        if args.eval_strategy == "steps":
            return float(math.ceil(delay / state.eval_steps) * state.eval_steps)
        return 0 if args.eval_strategy == "epoch" and delay <= state.num_train_epochs else math.inf


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
