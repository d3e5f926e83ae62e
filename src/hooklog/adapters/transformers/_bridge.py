"""Turns what a Trainer does into the hooks, steps and epochs of a logbook."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, update_wrapper
from math import ceil
from pathlib import Path
from typing import Any

from torch import distributed
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, default_compute_objective

from hooklog import Record, Registry, Stage
from hooklog.adapters._patching import Method, in_hook, wrap
from hooklog.adapters.transformers import _events
from hooklog.adapters.transformers._checkpoints import Checkpoints
from hooklog.adapters.transformers._monitor import BestMetric
from hooklog.adapters.transformers._rows import Rows
from hooklog.adapters.transformers._trials import Trials
from hooklog.integration import AdapterLogbook

_PACKAGES = ("transformers", "accelerate", "torch")
# Epochs are marked by hand. An `end` hook would deliver an epoch's values in two rows, before and
# after `on_epoch_end`, and each evaluation is a stage whose name is known only when it is called.
_STAGES = {"train": Stage(step="on_step_end")}
# The events of a step that fire before the Trainer counts it.
_IN_STEP = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")


class Bridge:
    """Wraps the methods of one Trainer and the dispatcher of its callbacks.

    The wrappers sit on the instance, so that they enclose a subclass's overrides.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._preset = Registry.preset("transformers")
        self.book = book = AdapterLogbook(
            self._preset, publish=self._publish, packages=_PACKAGES, stages=_STAGES
        )
        self._rows = Rows(trainer, book)
        self._best = BestMetric(trainer, book, self._rows)
        self._checkpoints = Checkpoints(trainer, book)
        self._trials = Trials(book, self.read_settings)
        self._resume_folder = Path()
        self._epoch = self._next_epoch = 0
        self._repeats_epoch_begin = self._may_save_in_step = False
        self._prefix = "eval"
        wrappers: dict[str, Method] = {
            "train": self._train,
            "_inner_training_loop": self._training_loop,
            "training_step": partial(in_hook, book, "training_step"),
            "prediction_step": partial(in_hook, book, "prediction_step"),
            "log": partial(in_hook, book, "log"),
            "evaluate": partial(self._evaluate, "evaluate", "eval"),
            "predict": partial(self._evaluate, "predict", "test"),
            "evaluation_loop": self._evaluation_loop,
            "_save_checkpoint": self._save_checkpoint,
            "_load_callback_state": self._checkpoints.take_entry,
        }
        for name, wrapper in wrappers.items():
            method = getattr(trainer, name)
            wrap(trainer, name, wrapper)
            # auto_find_batch_size reads the method's signature.
            update_wrapper(getattr(trainer, name), method, ("__name__", "__doc__"), ())

    def read_settings(self) -> None:
        trainer, held = self._trainer, self._trials.held
        self.book.configure(
            self._preset if trainer.hooklog_registry is None else trainer.hooklog_registry,
            on_violation=trainer.hooklog_on_violation,
            sinks=trainer.hooklog_sinks if held is None else [held.append],
            group=trainer.hooklog_group,
        )

    def _publish(self, record: Record) -> None:
        self._checkpoints.note(record)
        self._rows.publish(record)

    # The Trainer's methods. Each wrapper takes the method first.

    def _train(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        self.read_settings()
        if getattr(self._trainer, "compute_objective", None) is default_compute_objective:
            self._trainer.compute_objective = self._best.objective
        try:
            return method(*args, **kwargs)
        except KeyError as error:
            self._best.explain(error)
            raise
        finally:
            self._deliver_leftovers(sync=False)

    def _training_loop(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._resume_folder = Path(_argument(args, kwargs, 2, "resume_from_checkpoint") or "")
        attempt = self._trials.attempt(bool(trainer.hooklog_sinks))
        with attempt if trainer.args.auto_find_batch_size else nullcontext():
            try:
                return method(*args, **kwargs)
            finally:
                self._checkpoints.end_run()

    def _evaluate(
        self, hook: str, prefix: str, method: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_outermost = self.book.validator.current is None
        if is_outermost:
            self.read_settings()
            self._best.stoppers_saw_key = False
        prefix = _argument(args, kwargs, 2, "metric_key_prefix") or prefix
        with self._evaluation(prefix), self.book.hook(hook):
            result = method(*args, **kwargs)
        metrics = getattr(result, "metrics", result)
        if isinstance(metrics, dict):
            self._rows.add_to(metrics)
            if is_outermost and hook == "evaluate":
                self._best.end_evaluation(metrics, prefix)
        return result

    def _evaluation_loop(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer, compute_metrics = self._trainer, self._trainer.compute_metrics
        is_direct = self.book.validator.current not in ("evaluate", "predict")
        prefix = _argument(args, kwargs, 4, "metric_key_prefix") or "eval"
        if compute_metrics is not None:
            hooked = _Hooked(in_hook, self.book, "compute_metrics", compute_metrics)
            trainer.compute_metrics = update_wrapper(hooked, compute_metrics, (), ())
        try:
            with self._evaluation(prefix), self.book.hook("evaluation_loop"):
                output = method(*args, **kwargs)
                self._rows.note_trainers_values(output.metrics or {})
        finally:
            trainer.compute_metrics = compute_metrics
        if is_direct:
            self._rows.add_to({} if output.metrics is None else output.metrics)
        return output

    def _save_checkpoint(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        output = trainer._get_output_dir(args[1] if len(args) > 1 else kwargs.get("trial"))
        folder = Path(output, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
        with self._checkpoints.saving(folder):
            result = method(*args, **kwargs)
        if trainer.is_world_process_zero() and folder.is_dir():
            self._trials.save(folder)
        return result

    # The callbacks' events. Each handler takes the function that fires its event.

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Stand in for `CallbackHandler.call_event`."""
        self._trainer.control = control
        fire = partial(_events.fire, self._trainer, self.book, event, args, state, kwargs)
        match event:
            case "on_step_begin":
                self._checkpoints.begin_step(self._may_save_in_step)
                self.book.move_to(step=state.global_step + 1)
                fire()
            case "on_step_end":
                self._checkpoints.end_step()
                self._follow()
                fire()
                self._trials.count_step()
            case "on_log":
                self._rows.note_trainers_values(kwargs["logs"])
                fire()
            case "on_epoch_begin":
                self._begin_epoch(fire)
            case "on_epoch_end":
                self._end_epoch(fire)
            case "on_evaluate" | "on_predict":
                self._share_metrics(fire, kwargs["metrics"])
            case "on_save":
                with self._open("train"):
                    fire()
            case "on_train_begin":
                self._begin_training(fire)
            case "on_train_end":
                self._checkpoints.end_step()
                self._deliver_leftovers(sync=True)
                self._trials.release()
                fire()
            case _:
                fire()
        self._checkpoints.update()
        return self._trainer.control

    def _begin_training(self, fire: Method) -> None:
        trainer, is_resuming = self._trainer, self._checkpoints.entry is not None
        self._rows.hold()  # the loggers are set up in this event
        self._epoch = self._next_epoch = int(trainer.state.epoch or 0)
        self._repeats_epoch_begin = is_resuming and self._resume()
        self._follow()
        try:
            with self.book.forget_repeats("on_train_begin") if is_resuming else nullcontext():
                fire()
        finally:
            self._rows.release()
        self._may_save_in_step = any(
            getattr(type(callback), event, None) is not getattr(TrainerCallback, event)
            for callback in trainer.callback_handler.callbacks
            for event in _IN_STEP
        )
        self._best.check_before_training()

    def _resume(self) -> bool:
        """Restore the logbook, and return whether it goes on with an epoch that has values."""
        trainer = self._trainer
        self._deliver_leftovers(sync=False)
        records = self._checkpoints.restore(self._resume_folder)
        if trainer.is_world_process_zero():
            self._trials.restore(self._resume_folder)
        for record in records:
            self._rows.publish(record)
            if not self.book.distributed or distributed.get_rank(trainer.hooklog_group) == 0:
                self.book.forward(record)
        # The Trainer starts a new epoch, and will not end the one that may be open in the state.
        if trainer.args.ignore_data_skip or trainer.state.epoch % 1 == 0:
            self._epoch = ceil(trainer.state.epoch) - 1
            self._deliver_leftovers(sync=True)
        return bool(self.book.pending("epoch"))

    def _begin_epoch(self, fire: Method) -> None:
        self._checkpoints.begin_step()
        self._epoch, self._next_epoch = self._next_epoch, self._next_epoch + 1
        self.book.begin_epoch()
        self._follow()
        is_repeated, self._repeats_epoch_begin = self._repeats_epoch_begin, False
        with self.book.forget_repeats("on_epoch_begin") if is_repeated else nullcontext():
            fire()

    def _end_epoch(self, fire: Method) -> None:
        if self._trainer.state.epoch % 1 or self._checkpoints.before_step:
            # The epoch was cut short. A run that resumes in it will fire this event at its end.
            self._checkpoints.begin_step()
            fire()
            self._checkpoints.end_step()
        else:
            fire()
        self.book.end_epoch()

    def _share_metrics(self, fire: Method, metrics: Any) -> None:
        """Call the callbacks one by one, so that each finds all that was logged before it."""
        prefix, waiting = self._prefix, []
        metrics = metrics if isinstance(metrics, dict) else {}
        self._rows.note_trainers_values(metrics)

        def catch_up() -> None:
            self._rows.add_to(metrics)
            self._best.offer(metrics, prefix)

        if self.book.validator.current in ("evaluate", "predict"):
            self.book.flush()
        catch_up()
        with self._evaluation(prefix):
            for callback in self._trainer.callback_handler.callbacks:
                if self._best.must_wait(callback, metrics):
                    waiting.append(callback)
                    continue
                fire([callback])
                self.book.flush()
                catch_up()
        catch_up()  # a rank with fewer callbacks gets the others' values only now
        self._best.stoppers_saw_key |= self._best.key in metrics
        fire(waiting)

    def _deliver_leftovers(self, sync: bool) -> None:
        """Deliver the training values of an epoch that was cut short, or that never began."""
        self.book.abandon()
        with self._open("train", sync):
            pass

    def _evaluation(self, prefix: str) -> AbstractContextManager[None]:
        self._prefix = prefix
        return self._open(self._rows.begin_evaluation(prefix))

    @contextmanager
    def _open(self, stage: str, sync: bool = True) -> Iterator[None]:
        """The outermost part of an evaluation is an epoch. Anything else is only a row."""
        epoch = self.book.aside if stage in ("train", self.book.stage) else self.book.epoch
        with epoch(stage, sync=sync):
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
