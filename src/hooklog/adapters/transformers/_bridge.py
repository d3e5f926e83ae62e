"""Turns what a Trainer does into the hooks, steps and epochs of a logbook."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, update_wrapper
from math import ceil
from pathlib import Path
from typing import Any

from accelerate.utils.memory import should_reduce_batch_size
from transformers.trainer_utils import default_compute_objective

from hooklog import Record, Registry, Stage
from hooklog.adapters.transformers._checkpoints import Checkpoints
from hooklog.adapters.transformers._events import IN_STEP, Event
from hooklog.adapters.transformers._monitor import Monitor
from hooklog.adapters.transformers._rows import Rows
from hooklog.integration import AdapterLogbook

_Method = Callable[..., Any]
_PACKAGES = ("transformers", "accelerate", "torch")
# Epochs are marked by hand. An `end` hook would deliver an epoch's values in two rows, before and
# after `on_epoch_end`, and each evaluation is a stage whose name is known only when it is called.
_STAGES = {"train": Stage(step=[*IN_STEP, "on_step_end"])}
# After this many steps without running out of memory, a batch size is taken to be the final one.
_TRIAL_STEPS = 100


class Bridge:
    """Wraps the methods of one Trainer and the dispatcher of its callbacks.

    The wrappers sit on the instance, so that they enclose a subclass's overrides. None of them
    is a closure, because a hyperparameter search may pickle the Trainer.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._preset = Registry.preset("transformers")
        self.book = AdapterLogbook(
            self._preset, publish=self._publish, packages=_PACKAGES, stages=_STAGES
        )
        self._rows = Rows(trainer, self.book)
        self._monitor = Monitor(trainer, self.book, self._rows)
        self._checkpoints = Checkpoints(trainer, self.book)
        self._epoch_number = self._next_epoch_number = 0
        self._prefix = "eval"
        self._trial_records: list[Record] | None = None
        self._trial_end = 0

    def read_settings(self) -> None:
        trainer, held = self._trainer, self._trial_records
        self.book.configure(
            self._preset if trainer.hooklog_registry is None else trainer.hooklog_registry,
            on_violation=trainer.hooklog_on_violation,
            sinks=trainer.hooklog_sinks if held is None else [held.append],
            group=trainer.hooklog_group,
        )

    def connect(self, handler: Any) -> None:
        self.read_settings()
        handler.call_event = self._call_event
        wrappers: dict[str, _Method] = {
            "train": self._train,
            "_inner_training_loop": self._try_batch_size,
            "training_step": partial(_in_hook, self.book, "training_step"),
            "prediction_step": partial(_in_hook, self.book, "prediction_step"),
            "log": partial(_in_hook, self.book, "log"),
            "evaluate": partial(self._evaluate, "evaluate", "eval"),
            "predict": partial(self._evaluate, "predict", "test"),
            "evaluation_loop": self._evaluation_loop,
            "_save_checkpoint": self._save_checkpoint,
            "_load_callback_state": self._load_callback_state,
        }
        for name, wrapper in wrappers.items():
            method = getattr(type(self._trainer), name).__get__(self._trainer)
            wrapped = partial(wrapper, partial(_call_method, self._trainer, name))
            update_wrapper(wrapped, method, ("__name__", "__doc__"), ())
            setattr(self._trainer, name, wrapped)

    def _publish(self, record: Record) -> None:
        self._rows.publish(record)

    # The Trainer's methods. Each wrapper takes the method first.

    def _train(self, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        self.read_settings()
        if getattr(self._trainer, "compute_objective", None) is default_compute_objective:
            self._trainer.compute_objective = self._monitor.objective
        try:
            return method(*args, **kwargs)
        except KeyError as error:
            self._monitor.explain(error)
            raise
        finally:
            self._deliver_leftovers(sync=False)

    def _try_batch_size(self, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        """A run under auto_find_batch_size is a trial if it runs out of memory, so sinks wait."""
        self._checkpoints.begin_run(_argument(args, kwargs, 2, "resume_from_checkpoint"))
        if not self._trainer.args.auto_find_batch_size:
            return method(*args, **kwargs)
        start = self.book.state_dict()
        self._trial_records = []
        self.read_settings()
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if should_reduce_batch_size(error):
                self.book.load_state_dict(start, discard=True)
                self.book.abandon()
                self._trial_records = []
            raise
        finally:
            self._end_trial()

    def _end_trial(self) -> None:
        records, self._trial_records = self._trial_records, None
        if records is not None:
            self.read_settings()
            for record in records:
                self.book.forward(record)

    def _evaluate(
        self, hook: str, prefix: str, method: _Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_outermost = self.book.validator.current is None
        if is_outermost:
            self.read_settings()
            self._monitor.begin_evaluation()
        prefix = _argument(args, kwargs, 2, "metric_key_prefix") or prefix
        with self._evaluation(prefix), self.book.hook(hook):
            result = method(*args, **kwargs)
        metrics = getattr(result, "metrics", result)
        if isinstance(metrics, dict):
            self._rows.add_to(metrics)
            if is_outermost and hook == "evaluate":
                self._monitor.end_evaluation(metrics, prefix)
        return result

    def _evaluation_loop(self, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer, compute_metrics = self._trainer, self._trainer.compute_metrics
        is_direct = self.book.validator.current not in ("evaluate", "predict")
        prefix = _argument(args, kwargs, 4, "metric_key_prefix") or "eval"
        if compute_metrics is not None:
            trainer.compute_metrics = _Hooked(self.book, "compute_metrics", compute_metrics)
        try:
            with self._evaluation(prefix), self.book.hook("evaluation_loop"):
                output = method(*args, **kwargs)
                self._rows.note_trainers_values(output.metrics or {})
        finally:
            trainer.compute_metrics = compute_metrics
        if is_direct:
            self._rows.add_to({} if output.metrics is None else output.metrics)
        return output

    def _save_checkpoint(self, method: _Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._end_trial()  # a run that resumes from here will not repeat these records
        with self._checkpoints.saving(args[0] if args else kwargs.get("trial")):
            return method(model, *args, **kwargs)

    def _load_callback_state(self, method: Callable[[], None]) -> None:
        self._checkpoints.take_entry()
        method()

    # The callbacks' events.

    def _call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        self._trainer.control = control
        try:
            _HANDLERS.get(event, Bridge._fire)(self, Event(event, args, state, kwargs))
        finally:
            self._checkpoints.complete()
        return self._trainer.control

    def _fire(self, event: Event, callbacks: list[Any] | None = None) -> None:
        event.fire(self._trainer, self.book, callbacks)

    def _on_train_begin(self, event: Event) -> None:
        state = event.state
        self._rows.hold()
        self._epoch_number = self._next_epoch_number = int(state.epoch or 0)
        self._trial_end = state.global_step + _TRIAL_STEPS
        if self._checkpoints.is_resuming:
            self._deliver_leftovers(sync=False)
            self._checkpoints.restore()
            # Saved on its last step, the epoch was still open, but the Trainer will not end it.
            if event.args.ignore_data_skip or state.epoch % 1 == 0:
                self._epoch_number = ceil(state.epoch) - 1
                self._deliver_leftovers(sync=True)
            else:
                self._checkpoints.continue_epoch()
        self._follow()
        try:
            with self._checkpoints.repeated_event(begins_run=True):
                self._fire(event)
        finally:
            self._rows.release()
        self._monitor.check_before_training()

    def _on_epoch_begin(self, event: Event) -> None:
        self._checkpoints.begin_step()
        self._epoch_number = self._next_epoch_number
        self._next_epoch_number += 1
        self.book.begin_epoch()
        self._follow()
        with self._checkpoints.repeated_event():
            self._fire(event)

    def _on_step_begin(self, event: Event) -> None:
        self._checkpoints.begin_step()
        self.book.move_to(step=event.state.global_step + 1)
        self._fire(event)

    def _on_step_end(self, event: Event) -> None:
        self._checkpoints.end_step()
        self._follow()
        with self.book.hook(event.name):
            event.run_callbacks(self._trainer, self.book, None)
            self._checkpoints.complete()  # before leaving the hook delivers the step
        if event.state.global_step == self._trial_end:
            self._end_trial()

    def _on_epoch_end(self, event: Event) -> None:
        self._checkpoints.end_step()
        self._fire(event)
        self._checkpoints.complete()
        self.book.end_epoch()

    def _on_evaluate(self, event: Event) -> None:
        """Call the callbacks one by one, so that each finds all that was logged before it."""
        prefix, metrics = self._prefix, event.keywords["metrics"]
        metrics = metrics if isinstance(metrics, dict) else {}
        self._rows.note_trainers_values(metrics)

        def catch_up() -> None:
            self._rows.add_to(metrics)
            self._monitor.offer(metrics, prefix)

        if self.book.validator.current in ("evaluate", "predict"):
            self.book.flush()
        catch_up()
        waiting = []
        with self._evaluation(prefix):
            for callback in self._trainer.callback_handler.callbacks:
                if self._monitor.must_wait(callback, metrics):
                    waiting.append(callback)
                else:
                    self._fire(event, [callback])
                    self.book.flush()
                    catch_up()
        catch_up()  # a rank with fewer callbacks gets the others' values only now
        if waiting:
            self._monitor.end_wait(metrics)
            self._fire(event, waiting)

    def _on_log(self, event: Event) -> None:
        self._rows.note_trainers_values(event.keywords["logs"])
        self._fire(event)

    def _on_save(self, event: Event) -> None:
        with self._following(self.book.aside("train")):
            self._fire(event)

    def _on_train_end(self, event: Event) -> None:
        self._deliver_leftovers(sync=True)
        self._end_trial()
        self._fire(event)

    def _deliver_leftovers(self, sync: bool) -> None:
        """Deliver the training values of an epoch that was cut short, or that never began."""
        self.book.abandon()
        with self._following(self.book.aside("train", sync=sync)):
            pass

    def _evaluation(self, prefix: str) -> AbstractContextManager[None]:
        """The outermost part of an evaluation is its epoch. Inner parts deliver their own rows."""
        self._prefix, stage = prefix, self._rows.begin_evaluation(prefix)
        is_inner = self.book.stage == stage
        return self._following(self.book.aside(stage) if is_inner else self.book.epoch(stage))

    @contextmanager
    def _following(self, epoch: AbstractContextManager[None]) -> Iterator[None]:
        with epoch:
            self._follow()
            yield

    def _follow(self) -> None:
        self.book.move_to(step=self._trainer.state.global_step, epoch=self._epoch_number)


_HANDLERS = {name[1:]: method for name, method in vars(Bridge).items() if name.startswith("_on_")}
_HANDLERS["on_predict"] = _HANDLERS["on_evaluate"]


class _Hooked:
    """A callable that runs as a hook, and whose attributes stay in reach."""

    def __init__(self, book: AdapterLogbook, hook: str, function: _Method) -> None:
        self._call, self.__wrapped__ = partial(_in_hook, book, hook, function), function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A copy that is being built has no attributes yet, and must not look for them here.
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def _in_hook(book: AdapterLogbook, hook: str, method: _Method, /, *args: Any, **kwargs: Any) -> Any:
    with book.hook(hook):
        return method(*args, **kwargs)


def _call_method(trainer: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(trainer), name)(trainer, *args, **kwargs)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> str | None:
    """Return a text argument of a Trainer's method. An override may have another in its place."""
    value = args[index] if len(args) > index else kwargs.get(name)
    return str(value) if isinstance(value, str | Path) and str(value).strip() else None
