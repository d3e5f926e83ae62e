"""Running the callbacks of one `fit`, `evaluate` or `predict` as the hooks of a logbook."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partialmethod
from typing import Any

import keras
from keras.callbacks import Callback

from hooklog import Record, Registry, Stage
from hooklog.adapters._event import EventLogbook, summary_keys
from hooklog.adapters.keras._backup import Backup
from hooklog.adapters.keras._end_event import EndEvent, Logs, listeners
from hooklog.adapters.keras._internals import batches_trained
from hooklog.adapters.keras._monitors import MonitorCheck
from hooklog.integration import SeriesNames

_TRAIN_BATCH = ("on_train_batch_begin", "train_step", "on_train_batch_end")
_TEST_BATCH = ("on_test_batch_begin", "test_step", "on_test_batch_end")
# A step ends inside its last hook, so that the loggers can still run there.
_EVALUATION = Stage("on_test_begin", _TEST_BATCH, "on_test_end", ends_step=False)
_STAGES = {
    "train": Stage("on_epoch_begin", _TRAIN_BATCH, "on_epoch_end", ends_step=False),
    "val": _EVALUATION,
    "test": _EVALUATION,
}
_END_HOOKS = ("on_train_batch_end", "on_test_batch_end", "on_test_end", "on_epoch_end")


class Runs:
    """What the runs of one `HookLog` share.

    Attributes:
        delivered: For each hook that ends something, the epoch values that await its `logs`.
        summaries: The summaries, until the fit ends.
        step: Holds the hook of the model's step open, from a batch's beginning to the next event.
        fit: The dispatcher of the fit under way.
        validates: False if that fit is known to have no validation.
        repeated: The optimizer that a backup has restored, and how many batches it counts twice.
    """

    def __init__(self, rules: Registry, **options: Any) -> None:
        self.book = EventLogbook(
            rules, publish=self._keep, packages=["keras"], stages=_STAGES, **options
        )
        self.delivered: dict[str, dict[str, float]] = {hook: {} for hook in _END_HOOKS}
        self.summaries: dict[str, float] = {}
        self.step = ExitStack()
        self.fit: Dispatcher | None = None
        self.validates = True
        self.repeated: tuple[object, int] = (None, 0)
        self._names = SeriesNames("_")

    @contextmanager
    def enclose(self, method: str, arguments: Mapping[str, Any]) -> Iterator[None]:
        """Return a context for a call of a model's `method`. No callback hears of an exception."""
        depth = 0 if method == "fit" else self.book.depth
        if method == "fit":
            self.validates = _will_validate(arguments)
        elif method == "evaluate":
            self.book.tell_of_repeats(arguments.get("x"))
        try:
            with self.step:
                yield
        except BaseException:
            self.book.abandon(depth)
            raise
        finally:
            if method == "fit":
                self.fit, self.validates = None, True

    def _keep(self, record: Record) -> None:
        if record.level == "summary":
            self.summaries.update(record.values)
        if record.level != "epoch":
            return
        if record.stage in ("val", "test"):
            self.delivered["on_test_end"].update(record.values)
        if record.stage != "test":
            self.delivered["on_epoch_end"].update(self._names.of(record))


class Dispatcher(Callback):  # type: ignore[misc]
    """The only callback that Keras calls. It calls all others, inside the logbook's hooks."""

    def __init__(self, runs: Runs, callbacks: list[Callback], model: Any, params: Any) -> None:
        super().__init__()
        super().set_model(model)
        super().set_params(params)
        self._runs, self.callbacks, self._book = runs, callbacks, runs.book
        self._net = self.model  # each use of that property copies the state out of JAX
        self._events = {
            hook: EndEvent(runs.book, callbacks, hook, runs.delivered[hook]) for hook in _END_HOOKS
        }
        self._backup = Backup(runs.book, callbacks)
        self._monitors = MonitorCheck(runs.book, [], model, validates=True)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._net = self.model
        for callback in self.callbacks:
            callback.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        for callback in self.callbacks:
            callback.set_params(params)

    def on_train_begin(self, logs: Logs) -> None:
        book, runs, backup = self._book, self._runs, self._backup
        if not book.carrier.is_loaded:
            book.abandon()  # an epoch that a loop of the user's own has left open
        backup.restore()
        book.carrier.resume(epoch_is_over=book.depth > 0, repeated=["on_train_begin"])
        runs.delivered["on_epoch_end"].clear()
        with self._hook("on_train_begin"), book.carrier.counted_once("on_train_begin"):
            for callback in self.callbacks:
                callback.on_train_begin(logs)
        if backup.optimizer_ahead:
            runs.repeated = self.model.optimizer, backup.optimizer_ahead
        self._follow_optimizer()  # only now, since a backup may have restored it
        runs.fit = self
        self._monitors = MonitorCheck(book, self.callbacks, self.model, runs.validates)
        self._monitors.before_fit()

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._backup.epoch_start = self._book.step_number
        self._book.move_to(epoch=epoch)
        self._call("on_epoch_begin", epoch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        # With steps_per_execution, the last call of an epoch counts batches that do not exist.
        steps = (self.params or {}).get("steps")
        done = min(batch + 1, steps or batch + 1)
        self._book.move_to(step=self._backup.epoch_start + done)
        is_repeated = done <= self._backup.steps_delivered
        try:
            with self._book.without_sinks() if is_repeated else nullcontext():
                self._end("on_train_batch_end", batch, logs=logs, ends_window=done == steps)
        finally:
            self._backup.save("on_train_batch_end", self._events["on_train_batch_end"].called)
        self._monitors.after_batch(logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        try:
            self._end("on_epoch_end", epoch, logs=logs)
        except BaseException:
            self._book.abandon()  # a backup that has been made starts after this epoch
            raise
        finally:
            self._backup.end_epoch()
            self._backup.save("on_epoch_end", self._events["on_epoch_end"].called)
        self._monitors.after_epoch(epoch, logs)

    def on_train_end(self, logs: Logs) -> None:
        self._call("on_train_end", logs)
        self._book.flush()
        self._book.abandon()
        self._runs.fit = None
        # No epoch is left to carry these values, so each stands alone in the history.
        history = getattr(getattr(self.model, "history", None), "history", {})
        for values in (self._runs.delivered["on_epoch_end"], self._runs.summaries):
            history.update((key, [value]) for key, value in summary_keys(values, history).items())
            values.clear()
        if not self.model.stop_training:
            self._monitors.after_fit()

    def on_test_begin(self, logs: Logs) -> None:
        if self._runs.fit is None and not self._book.depth:
            self._follow_optimizer()
        self._runs.delivered["on_test_end"].clear()
        self._call("on_test_begin", logs)

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        self._end("on_test_batch_end", batch, logs=logs)

    def on_test_end(self, logs: Logs) -> None:
        self._end("on_test_end", logs=logs)

    def _follow_optimizer(self) -> None:
        optimizer, ahead = self._runs.repeated
        ahead = ahead if optimizer is getattr(self.model, "optimizer", None) else 0
        self._book.move_to(step=max(batches_trained(self.model) - ahead, 0))

    def _hook(self, hook: str) -> AbstractContextManager[None]:
        self._runs.step.close()
        stage = "val" if self._runs.fit is self else "test"
        return self._book.hook(hook, stage=stage if "test" in hook else None)

    def _call(self, hook: str, *args: Any, **kwargs: Any) -> None:
        with self._hook(hook):
            for callback in self.callbacks:
                getattr(callback, hook)(*args, **kwargs)

    def _begin_batch(self, mode: str, batch: int, logs: Logs) -> None:
        begin = f"on_{mode}_batch_begin"
        if listeners(self.callbacks, begin):
            self._call(begin, batch, logs=logs)
        hook = "traced_step" if _is_traced(self._net) else f"{mode}_step"
        self._runs.step.enter_context(self._hook(hook))

    def _end(self, hook: str, *args: int, logs: Logs, ends_window: bool = False) -> None:
        event = self._events[hook]
        if event.level == "epoch":
            # A batch begins, and never ends, when data of unknown length run out.
            self._book.move_to(step=self._book.step_number)
        with self._hook(hook):
            event.fire(args, logs, ends_window)

    on_train_batch_begin = partialmethod(_begin_batch, "train")
    on_test_batch_begin = partialmethod(_begin_batch, "test")
    on_predict_batch_begin = partialmethod(_begin_batch, "predict")
    on_predict_begin = partialmethod(_call, "on_predict_begin")
    on_predict_batch_end = partialmethod(_call, "on_predict_batch_end")
    on_predict_end = partialmethod(_call, "on_predict_end")
    on_batch_begin = partialmethod(_call, "on_batch_begin")
    on_batch_end = partialmethod(_call, "on_batch_end")


def _is_traced(model: Any) -> bool:
    """Return whether the model's steps run once, to build a graph, and not for each batch."""
    backend = keras.backend.backend()
    return not model.run_eagerly and (
        backend == "tensorflow" or (backend == "jax" and bool(model.jit_compile))
    )


def _will_validate(arguments: Mapping[str, Any]) -> bool:
    """Return whether a `fit` with these arguments validates in any epoch."""
    if arguments.get("validation_data") is None and not arguments.get("validation_split"):
        return False
    every, epochs = arguments.get("validation_freq", 1), arguments.get("epochs", 1)
    return any(first <= epochs for first in keras.tree.flatten(every))
