"""Turns what a Trainer does into the hooks, steps and epochs of a logbook.

The `Bridge` wraps some methods of one Trainer, and stands in for the method that calls its
callbacks. It has three helpers: `Rows` writes what the logbook delivers into the Trainer's log,
`BestMetric` looks after `metric_for_best_model`, and `Checkpoints` saves and resumes.

The logbook's window has no length of its own. The bridge ends it whenever the Trainer is about to
write a row. The ranks exchange values at points of the Trainer's loop, never between two callbacks.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import default_compute_objective

from hooklog import Record, Registry
from hooklog.adapters._padding import tell_of_repeats
from hooklog.adapters._patching import Method, in_hook, wrap
from hooklog.adapters.transformers._checkpoints import Checkpoints
from hooklog.adapters.transformers._events import BATCH_EVENTS, Event
from hooklog.adapters.transformers._monitor import BestMetric, is_stopper
from hooklog.adapters.transformers._rows import Rows, is_row_due
from hooklog.integration import AdapterLogbook

_ENDLESS_WINDOW = sys.maxsize


class Bridge:
    """Connects one Trainer. The wrappers sit on the instance, so they enclose any overrides."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._preset = Registry.preset("transformers")
        self.book = book = AdapterLogbook(
            self._preset,
            publish=self._publish,
            packages=["transformers", "accelerate", "torch"],
            stages={},  # steps and epochs end by hand: the Trainer has events for both
            window=_ENDLESS_WINDOW,
        )
        self._rows = Rows(trainer, book)
        self._best = BestMetric(trainer, book, self._rows)
        self._checkpoints = Checkpoints(trainer, book)
        self._epoch = 0
        self._next_epoch = 0
        self._is_training = False
        self._prefix = "eval"  # of the last evaluation's keys
        # For auto_find_batch_size, which starts the training again when memory runs out.
        self._state_before_training: dict[str, Any] | None = None
        self._has_delivered = False
        wrappers: dict[str, Method] = {
            "train": self._train,
            "training_step": partial(in_hook, book, "training_step"),
            "prediction_step": partial(in_hook, book, "prediction_step"),
            "log": self._log,
            "evaluate": partial(self._evaluate, "evaluate"),
            "predict": partial(self._evaluate, "predict"),
            "evaluation_loop": self._evaluation_loop,
        }
        for name, wrapper in wrappers.items():
            method = getattr(trainer, name)
            wrap(trainer, name, wrapper)
            update_wrapper(getattr(trainer, name), method, ("__name__", "__doc__"), updated=())

    def read_settings(self) -> None:
        """Apply the Trainer's `hooklog_` attributes, which may be set at any time."""
        trainer = self._trainer
        rules = self._preset if trainer.hooklog_registry is None else trainer.hooklog_registry
        self.book.configure(
            rules,
            on_violation=trainer.hooklog_on_violation,
            sinks=trainer.hooklog_sinks,
            group=trainer.hooklog_group,
            window=_ENDLESS_WINDOW,
        )

    def _publish(self, record: Record) -> None:
        self._has_delivered = True
        self._rows.publish(record)

    # The Trainer's methods. Each wrapper takes the method first.

    def _train(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self.read_settings()
        self._checkpoints.resumes_from = _text_argument(args, kwargs, 0, "resume_from_checkpoint")
        if getattr(self._trainer, "compute_objective", None) is default_compute_objective:
            self._trainer.compute_objective = self._best.objective
        try:
            return method(*args, **kwargs)
        except KeyError as error:
            self._best.explain_missing_key(error)
            raise
        finally:
            self._is_training = False
            self._state_before_training = None
            self._checkpoints.step_on_resume = "open"
            book = self.book
            if not book.depth and (book.pending("step") or book.pending("epoch")):
                book.begin_epoch()  # to deliver what was logged outside any epoch
            book.abandon()
            self._rows.release()

    def _log(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        logs = args[0] if args else kwargs.get("logs", ())
        is_outermost = self.book.validator.current is None
        if is_outermost and self._is_training and "train_runtime" in logs:  # the run's last row
            self._rows.hold()
            self._end_training()
        try:
            with self.book.hook("log"):
                return method(*args, **kwargs)
        finally:
            if is_outermost:
                self._rows.release()  # an override may have written no row

    def _evaluate(self, hook: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        is_outermost = self.book.validator.current is None
        if is_outermost:
            self.read_settings()
            self._best.stoppers_saw_key = False
        default_prefix = "eval" if hook == "evaluate" else "test"
        prefix = _text_argument(args, kwargs, 2, "metric_key_prefix") or default_prefix
        try:
            with self._evaluation(prefix), self.book.hook(hook):
                result = method(*args, **kwargs)
        finally:
            self._rows.release()
        metrics = getattr(result, "metrics", result)
        if isinstance(metrics, dict):
            self._rows.add_to_metrics(metrics)
            if is_outermost and hook == "evaluate":
                self._best.end_evaluation(metrics, prefix)
        return result

    def _evaluation_loop(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        book = self.book
        compute_metrics = trainer.compute_metrics
        is_direct = book.validator.current not in ("evaluate", "predict")
        prefix = _text_argument(args, kwargs, 4, "metric_key_prefix") or "eval"
        loader = args[0] if args else kwargs.get("dataloader")
        if compute_metrics is not None:
            hooked = _HookedFunction(in_hook, book, "compute_metrics", compute_metrics)
            trainer.compute_metrics = update_wrapper(
                hooked, compute_metrics, assigned=(), updated=()
            )
        try:
            with self._evaluation(prefix), book.hook("evaluation_loop"):
                tell_of_repeats(book, loader)
                output = method(*args, **kwargs)
                self._rows.note_trainers_values(output.metrics or {})
                self._rows.hold()
        finally:
            trainer.compute_metrics = compute_metrics
        if is_direct:
            self._rows.add_to_metrics({} if output.metrics is None else output.metrics)
        return output

    # The callbacks' events.

    def call_event(
        self,
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: Any,
    ) -> Any:
        """Stand in for `CallbackHandler.call_event`."""
        trainer = self._trainer
        trainer.control = control
        firing = Event(trainer, self.book, event, args, state, kwargs)
        match event:
            case "on_step_begin":
                self._checkpoints.begin_step()
                self.book.move_to(step=state.global_step + 1)
                firing.fire_in_batch()
            case "on_step_end":
                self._checkpoints.step_on_resume = "over"
                firing.fire_in_batch()
                self.book.end_step(state.global_step)
                self._checkpoints.step_on_resume = "open"
                if is_row_due(trainer):
                    self._rows.end_window()
            case _ if event in BATCH_EVENTS:
                firing.fire_in_batch()
            case "on_train_begin":
                self._on_train_begin(firing)
            case "on_epoch_begin":
                self._epoch = self._next_epoch
                self._next_epoch += 1
                self.book.begin_epoch()
                self._follow_trainer()
                self._checkpoints.begin_step()
                with self.book.hook(event), self._checkpoints.carrier.counted_once(event):
                    firing.fire()
            case "on_epoch_end":
                # A run that resumes from an epoch that was cut short fires this event again.
                if trainer.state.epoch % 1 != 0:
                    self._checkpoints.begin_step()
                firing.fire_in_hook()
                self._checkpoints.step_on_resume = "open"
                if is_row_due(trainer):
                    self._rows.end_window()
                self.book.end_epoch(keep_step=True)
            case "on_log":
                self._rows.add_to_row(kwargs["logs"])
                firing.fire_in_hook()
            case "on_evaluate" | "on_predict":
                self._on_metrics(firing)
            case "on_save":  # what it logs is a row of its own, also in mid-epoch
                self.book.begin_epoch()
                self._follow_trainer()
                firing.fire_in_hook()
                self.book.end_epoch(keep_step=True, aside=True)
            case "on_train_end":
                if self._is_training:  # a search has pruned the trial
                    self._end_training()
                firing.fire_in_hook()
            case _:
                firing.fire_in_hook()
        return trainer.control

    def _on_train_begin(self, event: Event) -> None:
        trainer = self._trainer
        book = self.book
        if self._state_before_training is not None:
            if self._has_delivered and trainer.hooklog_sinks:
                book.warn(
                    "auto_find_batch_size starts the training again, so the sinks get its first "
                    "steps twice.\nFor a clean record, set the batch size that it has found."
                )
            book.load_state_dict(self._state_before_training, discard=True)
            book.abandon()
        elif trainer.args.auto_find_batch_size:
            self._state_before_training = book.state_dict()
        if trainer.args.world_size > 1 and not book.distributed and trainer.hooklog_group is None:
            book.warn(
                "These processes do not use torch.distributed, so each has only its own values.\n"
                "Log what accelerator.gather_for_metrics() or accelerator.reduce() returns."
            )
        self._is_training = True
        self._has_delivered = False
        self._checkpoints.step_on_resume = "open"
        self._rows.begin_run()
        saved_records = self._checkpoints.resume()
        self._epoch = self._next_epoch = int(self._checkpoints.epochs_done())
        self._follow_trainer()
        with book.hook(event.name), self._checkpoints.carrier.counted_once(event.name):
            event.fire()
        self._rows.restore(saved_records)
        self._rows.release()
        self._best.check_before_training()

    def _on_metrics(self, event: Event) -> None:
        """Call the callbacks one by one, so that each finds what was logged before it."""
        book = self.book
        prefix = self._prefix
        metrics = event.keywords["metrics"]
        if not isinstance(metrics, dict):
            metrics = {}
        if book.validator.current in ("evaluate", "predict"):
            book.flush()  # what an override of that method has logged
        postponed = []
        with self._evaluation(prefix), book.hook(event.name):
            for callback in self._trainer.callback_handler.callbacks:
                # Ranks that decided on their own share of a value would part ways.
                pending = None if book.distributed else book.pending("epoch")
                self._rows.add_to_metrics(metrics, pending)
                self._best.take_from_training(metrics, prefix)
                if is_stopper(callback) and self._best.key not in metrics:
                    postponed.append(callback)  # a later callback may still log its key
                    continue
                try:
                    event.fire([callback])
                except KeyError as error:
                    self._best.explain_early_read(error, callback, prefix)
                    raise
        self._rows.add_to_metrics(metrics)
        if self._best.key in metrics:
            self._best.stoppers_saw_key = True
        if postponed:
            event.fire_in_hook(postponed)

    def _end_training(self) -> None:
        """Deliver the last steps, and the values of an epoch that was cut short or never began."""
        self._is_training = False
        self._rows.end_window()
        if not self.book.depth:
            self.book.begin_epoch()
            self._follow_trainer()
        self.book.end_epoch(aside=True)

    @contextmanager
    def _evaluation(self, prefix: str) -> Iterator[None]:
        """Return a context for a part of an evaluation. Only the outermost counts as an epoch."""
        self._prefix = prefix
        stage = self._rows.begin_evaluation(prefix)
        epoch = self.book.aside if stage == self.book.stage else self.book.epoch
        with epoch(stage):
            self._follow_trainer()
            yield

    def _follow_trainer(self) -> None:
        self.book.move_to(step=self._trainer.state.global_step, epoch=self._epoch)


class _HookedFunction(partial[Any]):
    """`partial(in_hook, book, hook, function)`, which also has the attributes of `function`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[-1], name)


def _text_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str
) -> str | None:
    """Return a text argument of a Trainer's method. An override may have another in its place."""
    value = args[index] if len(args) > index else kwargs.get(name)
    if isinstance(value, str | Path) and str(value).strip():
        return str(value)
    return None
