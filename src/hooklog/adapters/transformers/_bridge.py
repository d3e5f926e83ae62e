"""Turns what a Trainer does into the hooks, steps and epochs of a logbook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from math import ceil
from typing import Any

from hooklog._core.registry import Registry
from hooklog._logbook.record import Record
from hooklog._logbook.timeline import TRAIN
from hooklog.adapters import _shared
from hooklog.adapters.transformers._monitor import Monitor
from hooklog.adapters.transformers._rows import Rows, dispatch, stage_for

_CHECKPOINT_ENTRY = "hooklog"


class Bridge:
    """Wraps the methods of one Trainer and the dispatcher of its callbacks.

    The wrappers sit on the instance, so that they enclose a subclass's overrides. None of them
    is a closure: a hyperparameter search may pickle the Trainer.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._preset = Registry.preset("transformers")
        packages = ("transformers", "accelerate", "torch")
        self.book = _shared.open_logbook(
            "transformers", self._preset, "raise", (), publish=self._publish, packages=packages
        )
        self._rows = Rows(trainer, self.book)
        self._monitor = Monitor(trainer, self.book, self._rows)
        self._saved: Any = None
        self._epoch_number = self._next_epoch_number = 0
        self._prefix = "eval"

    def read_settings(self) -> None:
        trainer = self._trainer
        registry = self._preset if trainer.hooklog_registry is None else trainer.hooklog_registry
        _shared.configure(self.book, registry, trainer.hooklog_on_violation, trainer.hooklog_sinks)

    def connect(self, handler: Any) -> None:
        self.read_settings()
        handler.call_event = self._call_event
        wrappers: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "training_step": partial(self._in_hook, "training_step"),
            "prediction_step": partial(self._in_hook, "prediction_step"),
            "log": partial(self._in_hook, "log"),
            "evaluate": partial(self._evaluate, "evaluate", "eval"),
            "predict": partial(self._evaluate, "predict", "test"),
            "evaluation_loop": self._evaluation_loop,
            "_save_checkpoint": self._save_checkpoint,
            "_load_callback_state": self._load_callback_state,
        }
        for name, wrapper in wrappers.items():
            method = getattr(type(self._trainer), name).__get__(self._trainer)
            wrapped = partial(wrapper, partial(_call_method, self._trainer, name))
            setattr(
                self._trainer, name, update_wrapper(wrapped, method, ("__name__", "__doc__"), ())
            )

    def _publish(self, record: Record) -> None:
        self._rows.publish(record)

    # The Trainer's methods. Each wrapper takes the method first.

    def _in_hook(self, hook: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.book.hook(hook):
            return method(*args, **kwargs)

    def _train(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.read_settings()
        self._saved = None
        try:
            return method(*args, **kwargs)
        except KeyError as error:
            self._monitor.explain(error)
            raise
        finally:
            self._deliver_leftovers(sync=False)

    def _evaluate(
        self, hook: str, prefix: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        outermost = self.book.validator.current is None
        if outermost:
            self.read_settings()
            self._monitor.begin_evaluation()
        self._rows.release()
        self._prefix = prefix = _prefix_in(args[2:], kwargs, prefix)
        with self._epoch(stage_for(prefix)), self.book.hook(hook):
            result = method(*args, **kwargs)
        metrics = getattr(result, "metrics", result)
        if isinstance(metrics, dict):
            self._rows.add_to(metrics)
            if outermost and hook == "evaluate":
                self._monitor.end_evaluation(metrics, prefix)
        return result

    def _evaluation_loop(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer, compute_metrics = self._trainer, self._trainer.compute_metrics
        is_direct = self.book.validator.current not in ("evaluate", "predict")
        self._rows.release()
        self._prefix = _prefix_in(args[4:], kwargs, "eval")
        if compute_metrics is not None:
            trainer.compute_metrics = _Hooked(self, "compute_metrics", compute_metrics)
        try:
            with self._epoch(stage_for(self._prefix)), self.book.hook("evaluation_loop"):
                output = method(*args, **kwargs)
                self._rows.reserve(output.metrics or ())
        finally:
            trainer.compute_metrics = compute_metrics
        if is_direct:
            self._rows.add_to({} if output.metrics is None else output.metrics)
        return output

    def _save_checkpoint(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Our state rides in trainer_state.json, where a Trainer without hooklog ignores it."""
        entries = self._trainer.state.stateful_callbacks
        # A callback that saves, as on SIGTERM, need not do so on all ranks at the same step.
        together = self.book.validator.current is None
        entries[_CHECKPOINT_ENTRY] = _shared.epoch_state(self.book, sync=together)
        try:
            return method(*args, **kwargs)
        finally:
            del entries[_CHECKPOINT_ENTRY]

    def _load_callback_state(self, method: Callable[[], None]) -> None:
        self._saved = self._trainer.state.stateful_callbacks.pop(_CHECKPOINT_ENTRY, None)
        method()

    # The callbacks' events.

    def _call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        trainer, book = self._trainer, self.book
        if event == "on_log":
            self._rows.note_trainers_row(kwargs["logs"])
        trainer.control = control
        fire = partial(dispatch, trainer, book, event, args, state, kwargs)
        if event == "on_step_end":
            fire()
            book.end_step(state.global_step)
        elif event == "on_epoch_begin":
            self._epoch_number = self._next_epoch_number
            self._next_epoch_number += 1
            book.begin_epoch()
            self._follow()
            fire()
        elif event == "on_epoch_end":
            fire()
            book.end_epoch()
        elif event in ("on_evaluate", "on_predict"):
            self._share_metrics(fire, kwargs["metrics"])
        elif event == "on_save":
            with self._epoch(TRAIN):
                fire()
        elif event == "on_train_begin":
            self._begin_training(fire, args, state)
        elif event == "on_train_end":
            self._deliver_leftovers(sync=True)
            fire()
        else:
            fire()
        return trainer.control

    def _begin_training(self, fire: Callable[[], None], args: Any, state: Any) -> None:
        self._rows.hold()  # loggers are set up in this event
        # An epoch is open only if auto_find_batch_size is trying again.
        if self._saved is not None or _shared.depth_of(self.book):
            self._deliver_leftovers(sync=False)
        self._epoch_number = self._next_epoch_number = int(state.epoch or 0)
        if self._saved is not None:
            self.book.load_state_dict(self._saved)
            self._saved = None
            # Saved on its last step, the epoch was still open, but the Trainer will not end it.
            if args.ignore_data_skip or state.epoch % 1 == 0:
                self._epoch_number = max(ceil(state.epoch) - 1, 0)
                self._deliver_leftovers(sync=True)
        self._follow()
        try:
            fire()
        finally:
            self._rows.release()
        self._monitor.check_before_training()

    def _share_metrics(self, fire: Callable[..., None], metrics: Any) -> None:
        """Call the callbacks one by one, so that each finds all that was logged before it."""
        prefix = self._prefix
        metrics = metrics if isinstance(metrics, dict) else {}
        self._rows.reserve(metrics)

        def catch_up() -> None:
            self._rows.add_to(metrics)
            self._monitor.offer(metrics, prefix)

        if self.book.validator.current in ("evaluate", "predict"):
            self.book.flush()
        catch_up()
        waiting = []
        with self._epoch(stage_for(prefix)):
            for callback in self._trainer.callback_handler.callbacks:
                if self._monitor.must_wait(callback, metrics):
                    waiting.append(callback)
                else:
                    fire([callback])
                    self.book.flush()
                    catch_up()
        catch_up()  # a rank with fewer callbacks hears of the others' values only now
        if waiting:
            self._monitor.note_seen(metrics)
            fire(waiting)

    def _deliver_leftovers(self, sync: bool) -> None:
        """Deliver the training values of an epoch that was cut short, or that never began."""
        _shared.abandon(self.book)
        with self._epoch(TRAIN, sync):
            pass

    @contextmanager
    def _epoch(self, stage: str, sync: bool = True) -> Iterator[None]:
        with self.book.epoch(stage, sync=sync):
            self._follow()
            yield

    def _follow(self) -> None:
        _shared.follow(self.book, step=self._trainer.state.global_step, epoch=self._epoch_number)


class _Hooked:
    """A callable that runs as a hook, and whose attributes stay in reach."""

    def __init__(self, bridge: Bridge, hook: str, function: Callable[..., Any]) -> None:
        self._call, self.__wrapped__ = partial(bridge._in_hook, hook, function), function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _call_method(trainer: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(trainer), name)(trainer, *args, **kwargs)


def _prefix_in(positional: tuple[Any, ...], keywords: dict[str, Any], default: str) -> str:
    prefix = positional[0] if positional else keywords.get("metric_key_prefix")
    return prefix if isinstance(prefix, str) and prefix.strip() else default
