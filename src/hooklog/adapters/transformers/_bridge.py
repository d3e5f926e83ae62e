"""Turns what a Trainer does into the hooks, steps and epochs of a logbook."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from transformers.trainer_utils import default_compute_objective

from hooklog import Record, Registry
from hooklog.adapters._padding import tell_of_repeats
from hooklog.adapters._patching import Method, in_hook, wrap
from hooklog.adapters.transformers import _events
from hooklog.adapters.transformers._checkpoints import Checkpoints
from hooklog.adapters.transformers._monitor import BestMetric
from hooklog.adapters.transformers._rows import Rows, is_row_due
from hooklog.integration import AdapterLogbook, Carrier

_PACKAGES = ("transformers", "accelerate", "torch")
_UNTIL_THE_TRAINERS_ROW = sys.maxsize


class Bridge:
    """Wraps the methods of one Trainer and the dispatcher of its callbacks.

    The wrappers sit on the instance, so that they enclose a subclass's overrides. The ranks
    exchange values at points of the Trainer's own loop, never between two callbacks.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._preset = Registry.preset("transformers")
        self.book = book = AdapterLogbook(
            self._preset,
            publish=self._publish,
            packages=_PACKAGES,
            stages={},  # steps and epochs end by hand: the Trainer has events for both
            window=_UNTIL_THE_TRAINERS_ROW,
        )
        self._carrier = Carrier(book)
        self._rows = Rows(trainer, book)
        self._best = BestMetric(trainer, book, self._rows)
        self._checkpoints = Checkpoints(trainer, book, self._carrier)
        self._epoch = self._next_epoch = 0
        self._first_attempt: dict[str, Any] | None = None
        self._is_training = self._has_delivered = False
        self._prefix = "eval"
        wrappers: dict[str, Method] = {
            "train": self._train,
            "training_step": partial(in_hook, book, "training_step"),
            "prediction_step": partial(in_hook, book, "prediction_step"),
            "log": self._log,
            "evaluate": partial(self._evaluate, "evaluate", "eval"),
            "predict": partial(self._evaluate, "predict", "test"),
            "evaluation_loop": self._evaluation_loop,
        }
        for name, wrapper in wrappers.items():
            method = getattr(trainer, name)
            wrap(trainer, name, wrapper)
            update_wrapper(getattr(trainer, name), method, ("__name__", "__doc__"), ())

    def read_settings(self) -> None:
        """Apply the Trainer's `hooklog_` attributes, which may be set at any time."""
        trainer = self._trainer
        self.book.configure(
            self._preset if trainer.hooklog_registry is None else trainer.hooklog_registry,
            on_violation=trainer.hooklog_on_violation,
            sinks=trainer.hooklog_sinks,
            group=trainer.hooklog_group,
            window=_UNTIL_THE_TRAINERS_ROW,
        )

    def _publish(self, record: Record) -> None:
        self._has_delivered = True
        self._rows.publish(record)

    # The Trainer's methods. Each wrapper takes the method first.

    def _train(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self.read_settings()
        self._checkpoints.resumes_from = _argument(args, kwargs, 0, "resume_from_checkpoint")
        if getattr(self._trainer, "compute_objective", None) is default_compute_objective:
            self._trainer.compute_objective = self._best.objective
        try:
            return method(*args, **kwargs)
        except KeyError as error:
            self._best.explain(error)
            raise
        finally:
            self._is_training, self._first_attempt = False, None
            self._checkpoints.step = "open"
            if not self.book.depth and (self.book.pending("step") or self.book.pending("epoch")):
                self.book.begin_epoch()
            self.book.abandon()
            self._rows.release()

    def _log(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        logs = args[0] if args else kwargs.get("logs", ())
        is_outermost = self.book.validator.current is None
        if is_outermost and self._is_training and "train_runtime" in logs:
            self._rows.hold()
            self._end_training()
        try:
            return in_hook(self.book, "log", method, *args, **kwargs)
        finally:
            if is_outermost:
                self._rows.release()  # an override may have written no row

    def _evaluate(
        self, hook: str, prefix: str, method: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_outermost = self.book.validator.current is None
        if is_outermost:
            self.read_settings()
            self._best.stoppers_saw_key = False
        prefix = _argument(args, kwargs, 2, "metric_key_prefix") or prefix
        try:
            with self._evaluation(prefix), self.book.hook(hook):
                result = method(*args, **kwargs)
        finally:
            self._rows.release()
        metrics = getattr(result, "metrics", result)
        if isinstance(metrics, dict):
            self._rows.add_to(metrics)
            if is_outermost and hook == "evaluate":
                self._best.end_evaluation(metrics, prefix)
        return result

    def _evaluation_loop(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer, book, compute_metrics = self._trainer, self.book, self._trainer.compute_metrics
        is_direct = book.validator.current not in ("evaluate", "predict")
        prefix = _argument(args, kwargs, 4, "metric_key_prefix") or "eval"
        loader = args[0] if args else kwargs.get("dataloader")
        if compute_metrics is not None:
            hooked = _Hooked(in_hook, book, "compute_metrics", compute_metrics)
            trainer.compute_metrics = update_wrapper(hooked, compute_metrics, (), ())
        try:
            with self._evaluation(prefix), book.hook("evaluation_loop"):
                tell_of_repeats(book, loader)
                output = method(*args, **kwargs)
                self._rows.note_trainers_values(output.metrics or {})
                self._rows.hold()
        finally:
            trainer.compute_metrics = compute_metrics
        if is_direct:
            self._rows.add_to({} if output.metrics is None else output.metrics)
        return output

    # The callbacks' events.

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Stand in for `CallbackHandler.call_event`."""
        trainer, book = self._trainer, self.book
        trainer.control = control
        if event in _events.SILENT_METHODS:
            self._in_batch(event, args, state, kwargs)
            return trainer.control
        fire = partial(_events.fire, trainer, book, event, args, state, kwargs)
        match event:
            case "on_train_begin":
                self._begin_training(fire)
            case "on_epoch_begin":
                self._begin_epoch(fire)
            case "on_epoch_end":
                self._end_epoch(fire)
            case "on_log":
                self._rows.join(kwargs["logs"])
                in_hook(book, event, fire)
            case "on_evaluate" | "on_predict":
                self._share_metrics(event, fire, kwargs["metrics"])
            case "on_save":
                self._after_saving(fire)
            case "on_train_end":
                if self._is_training:  # a search has pruned the trial
                    self._end_training()
                in_hook(book, event, fire)
            case _:
                in_hook(book, event, fire)
        return trainer.control

    def _begin_training(self, fire: Method) -> None:
        trainer, book = self._trainer, self.book
        if self._first_attempt is not None:  # auto_find_batch_size starts again
            if self._has_delivered and trainer.hooklog_sinks:
                book.warn(
                    "auto_find_batch_size starts the training again, so the sinks get its first "
                    "steps twice.\nFor a clean record, set the batch size that it has found."
                )
            book.load_state_dict(self._first_attempt, discard=True)
            book.abandon()
        elif trainer.args.auto_find_batch_size:
            self._first_attempt = book.state_dict()
        if trainer.args.world_size > 1 and not book.distributed and trainer.hooklog_group is None:
            book.warn(
                "These processes do not use torch.distributed, so each has only its own values.\n"
                "Log what accelerator.gather_for_metrics() or accelerator.reduce() returns."
            )
        self._is_training, self._has_delivered = True, False
        self._checkpoints.step = "open"
        self._rows.begin_run()
        records = self._checkpoints.resume()
        self._epoch = self._next_epoch = int(self._checkpoints.epochs_done())
        self._follow()
        with book.hook("on_train_begin"), self._carrier.counted_once("on_train_begin"):
            fire()
        self._rows.restore(records)
        self._rows.release()
        self._best.check_before_training()

    def _begin_epoch(self, fire: Method) -> None:
        self._epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        self.book.begin_epoch()
        self._follow()
        self._mark()
        with self.book.hook("on_epoch_begin"), self._carrier.counted_once("on_epoch_begin"):
            fire()

    def _in_batch(self, event: str, args: Any, state: Any, keywords: dict[str, Any]) -> None:
        if event == "on_step_begin":
            self._mark()
            self.book.move_to(step=state.global_step + 1)
        elif event == "on_step_end":
            self._checkpoints.step = "over"
        _events.fire_in_batch(self._trainer, self.book, event, args, state, keywords)
        if event == "on_step_end":
            self.book.end_step(state.global_step)
            self._checkpoints.step = "open"
            if is_row_due(self._trainer):
                self._rows.end_window()

    def _end_epoch(self, fire: Method) -> None:
        # A run that resumes in an epoch which was cut short fires this event at its real end.
        if self._trainer.state.epoch % 1:
            self._mark()
        in_hook(self.book, "on_epoch_end", fire)
        self._checkpoints.step = "open"
        if is_row_due(self._trainer):
            self._rows.end_window()
        self.book.end_epoch(keep_step=True)

    def _after_saving(self, fire: Method) -> None:
        """What `on_save` logs is a row of its own, also in mid-epoch."""
        self.book.begin_epoch()
        self._follow()
        in_hook(self.book, "on_save", fire)
        self.book.end_epoch(keep_step=True, aside=True)

    def _end_training(self) -> None:
        """Deliver the last steps, and the values of an epoch that was cut short or never began."""
        self._is_training = False
        self._rows.end_window()
        if not self.book.depth:
            self.book.begin_epoch()
            self._follow()
        self.book.end_epoch(aside=True)

    def _share_metrics(self, event: str, fire: Method, metrics: Any) -> None:
        """Call the callbacks one by one, so that each finds what was logged before it."""
        book, prefix, waiting = self.book, self._prefix, []
        metrics = metrics if isinstance(metrics, dict) else {}
        if book.validator.current in ("evaluate", "predict"):
            book.flush()  # what an override of that method has logged
        with self._evaluation(prefix), book.hook(event):
            for callback in self._trainer.callback_handler.callbacks:
                # Ranks that decided on their own share of a value would part ways.
                self._rows.add_to(metrics, None if book.distributed else book.pending("epoch"))
                self._best.offer(metrics, prefix)
                if self._best.must_wait(callback, metrics):
                    waiting.append(callback)
                    continue
                try:
                    fire([callback])
                except KeyError as error:
                    self._best.explain_early_read(error, callback, prefix)
                    raise
        self._rows.add_to(metrics)
        self._best.stoppers_saw_key |= self._best.key in metrics
        if waiting:
            in_hook(book, event, fire, waiting)

    def _mark(self) -> None:
        """A resumed run repeats all from here to the step's end, or from an earlier mark."""
        if self._checkpoints.step == "open":
            self._carrier.mark()
            self._checkpoints.step = "repeated"

    @contextmanager
    def _evaluation(self, prefix: str) -> Iterator[None]:
        """The outermost part of an evaluation is an epoch. An inner one is only a row."""
        self._prefix = prefix
        stage = self._rows.begin_evaluation(prefix)
        epoch = self.book.aside if stage == self.book.stage else self.book.epoch
        with epoch(stage):
            self._follow()
            yield

    def _follow(self) -> None:
        self.book.move_to(step=self._trainer.state.global_step, epoch=self._epoch)


class _Hooked(partial[Any]):
    """A callable that runs as a hook, and whose attributes stay in reach."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[-1], name)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> str | None:
    """Return a text argument of a Trainer's method. An override may have another in its place."""
    value = args[index] if len(args) > index else kwargs.get(name)
    return str(value) if isinstance(value, str | Path) and str(value).strip() else None
