"""Runs the callbacks of one `fit`, `evaluate` or `predict` as the hooks of a logbook.

Each such run gets a `Dispatcher`, which is the only callback that Keras sees. A fit's validation
goes through the fit's own. What outlasts one run, such as the logbook, is in `Runs`.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, partialmethod
from typing import Any

import keras
from keras.callbacks import Callback

from hooklog import Record, Registry, Stage
from hooklog.adapters._event import EventLogbook, rename_summaries
from hooklog.adapters.keras._backup import Backup
from hooklog.adapters.keras._end_event import EndHook, Logs, listeners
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


class Runs:
    """What the runs of one `HookLog` share.

    Attributes:
        epoch_values: For each stage, the delivered values that await the `logs` of its end.
            Those of the training include a validation's, as `val_NAME`.
        summaries: The summaries, until the fit ends.
        step_hook: Holds the hook of the model's step open from a batch's begin to the next event.
        fit: The dispatcher of the fit under way.
        validates: False if that fit is known to have no validation.
        restored_optimizer: The optimizer that a backup from mid-epoch has restored.
        repeated_batches: How many batches that optimizer counts twice, as the epoch ran again.
    """

    def __init__(self, rules: Registry, **options: Any) -> None:
        self.book = EventLogbook(
            rules, publish=self._collect, packages=["keras"], stages=_STAGES, **options
        )
        self.epoch_values: dict[str, dict[str, float]] = {stage: {} for stage in _STAGES}
        self.summaries: dict[str, float] = {}
        self.step_hook = ExitStack()
        self.fit: Dispatcher | None = None
        self.validates = True
        self.restored_optimizer: object = None
        self.repeated_batches = 0
        self._names = SeriesNames("_")

    @contextmanager
    def enclose(self, method: str, arguments: Mapping[str, Any]) -> Iterator[None]:
        """Return a context for a call of a model's `method`, which cleans up after an exception."""
        outer_epochs = 0 if method == "fit" else self.book.depth
        if method == "fit":
            has_data = arguments.get("validation_data") is not None
            if has_data or arguments.get("validation_split"):
                due = keras.tree.flatten(arguments.get("validation_freq", 1))
                self.validates = any(epoch <= arguments.get("epochs", 1) for epoch in due)
            else:
                self.validates = False
        elif method == "evaluate":
            self.book.tell_of_repeats(arguments.get("x"))
        try:
            with self.step_hook:
                yield
        except BaseException:
            self.book.abandon(outer_epochs)
            raise
        finally:
            if method == "fit":
                self.fit = None
                self.validates = True

    def _collect(self, record: Record) -> None:
        if record.level == "summary":
            self.summaries.update(record.values)
        if record.level != "epoch":
            return
        if record.stage in ("val", "test"):
            self.epoch_values[record.stage].update(record.values)
        if record.stage != "test":
            self.epoch_values["train"].update(self._names.of(record))


class Dispatcher(Callback):  # type: ignore[misc]
    """The only callback that Keras calls. It calls all others, inside the logbook's hooks."""

    def __init__(
        self, runs: Runs, callbacks: list[Callback], model: keras.Model, params: dict[str, Any]
    ) -> None:
        super().__init__()
        super().set_model(model)
        super().set_params(params)
        self.callbacks = callbacks
        self._runs = runs
        self._book = runs.book
        self._cached_model = self.model  # each use of that property copies the state out of JAX
        self._backup = Backup(runs.book, callbacks)
        self._monitors = MonitorCheck(runs.book, [], model, validates=True)  # until a fit begins
        self._new_event = partial(EndHook, runs.book, callbacks, late_monitors=[])

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._cached_model = self.model
        for callback in self.callbacks:
            callback.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        for callback in self.callbacks:
            callback.set_params(params)

    def on_train_begin(self, logs: Logs) -> None:
        book = self._book
        runs = self._runs
        if not book.carrier.is_loaded:
            book.abandon()  # an epoch that a loop of the user's own has left open
        self._backup.restore()
        book.carrier.resume(epoch_is_over=book.depth > 0, repeated=["on_train_begin"])
        runs.epoch_values["train"].clear()
        with self._hook("on_train_begin"), book.carrier.counted_once("on_train_begin"):
            for callback in self.callbacks:
                callback.on_train_begin(logs)
        if self._backup.optimizer_ahead:
            runs.restored_optimizer = self.model.optimizer
            runs.repeated_batches = self._backup.optimizer_ahead
        self._follow_optimizer()  # only now, since a backup may have restored it
        runs.fit = self
        self._monitors = MonitorCheck(book, self.callbacks, self.model, validates=runs.validates)

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._backup.epoch_start = self._book.step_number
        self._book.move_to(epoch=epoch)
        self._call("on_epoch_begin", epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("on_train_batch_begin", "train_step", batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        done = batch + 1
        epoch_length = (self.params or {}).get("steps")
        if epoch_length:
            # With steps_per_execution, the last call of an epoch counts batches that do not exist.
            done = min(done, epoch_length)
        self._book.move_to(step=self._backup.epoch_start + done)
        event = self._new_event("on_train_batch_end", (batch,), logs, {})
        event.ends_window = done == epoch_length
        is_repeated = done <= self._backup.steps_delivered
        muting = self._book.without_sinks() if is_repeated else nullcontext()
        try:
            with muting:
                self._run(event)
        finally:
            self._backup.save(event.hook, event.called)
        self._monitors.after_batch(logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        event = self._new_event("on_epoch_end", (epoch,), logs, self._runs.epoch_values["train"])
        try:
            self._run(event)
        except BaseException:
            self._book.abandon()  # a backup that has been made starts after this epoch
            raise
        finally:
            self._backup.end_epoch()
            self._backup.save(event.hook, event.called)
        self._monitors.after_epoch(epoch, logs)

    def on_train_end(self, logs: Logs) -> None:
        self._call("on_train_end", logs)
        self._book.flush()
        self._book.abandon()
        self._runs.fit = None
        # No epoch is left to carry these values, so each stands alone in the history.
        history_callback = getattr(self.model, "history", None)
        history = getattr(history_callback, "history", {})
        for values in (self._runs.epoch_values["train"], self._runs.summaries):
            for key, value in rename_summaries(values, taken=history).items():
                history[key] = [value]
            values.clear()
        if not self.model.stop_training:
            self._monitors.after_fit()

    def on_test_begin(self, logs: Logs) -> None:
        if self._runs.fit is None and not self._book.depth:
            self._follow_optimizer()
        self._runs.epoch_values[self._test_stage()].clear()
        self._call("on_test_begin", logs)

    def on_test_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("on_test_batch_begin", "test_step", batch, logs)

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        self._run(self._new_event("on_test_batch_end", (batch,), logs, {}))

    def on_test_end(self, logs: Logs) -> None:
        epoch_values = self._runs.epoch_values[self._test_stage()]
        self._run(self._new_event("on_test_end", (), logs, epoch_values))

    def on_predict_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("on_predict_batch_begin", "predict_step", batch, logs)

    def _test_stage(self) -> str:
        return "val" if self._runs.fit is self else "test"

    def _follow_optimizer(self) -> None:
        step = batches_trained(self.model)
        if getattr(self.model, "optimizer", None) is self._runs.restored_optimizer:
            step = max(step - self._runs.repeated_batches, 0)
        self._book.move_to(step=step)

    def _hook(self, hook: str) -> AbstractContextManager[None]:
        """Leave the hook of the model's step, if it is open, and return a context for `hook`."""
        self._runs.step_hook.close()
        stage = self._test_stage() if "test" in hook else None
        return self._book.hook(hook, stage=stage)

    def _call(self, hook: str, *args: Any, **kwargs: Any) -> None:
        with self._hook(hook):
            for callback in self.callbacks:
                getattr(callback, hook)(*args, **kwargs)

    def _begin_batch(self, begin_hook: str, step_hook: str, batch: int, logs: Logs) -> None:
        if listeners(self.callbacks, begin_hook):
            self._call(begin_hook, batch, logs=logs)
        model = self._cached_model
        backend = keras.backend.backend()
        builds_graph = backend == "tensorflow" or (backend == "jax" and model.jit_compile)
        if builds_graph and not model.run_eagerly:
            step_hook = "traced_step"  # it runs once, and not for each batch
        self._runs.step_hook.enter_context(self._hook(step_hook))

    def _run(self, event: EndHook) -> None:
        if event.level == "epoch":
            # Undo the count of a batch that began and never ended, as data of unknown length end.
            self._book.move_to(step=self._book.step_number)
        with self._hook(event.hook):
            event.run()

    # The hooks that only pass the call on.
    on_predict_begin = partialmethod(_call, "on_predict_begin")
    on_predict_batch_end = partialmethod(_call, "on_predict_batch_end")
    on_predict_end = partialmethod(_call, "on_predict_end")
    on_batch_begin = partialmethod(_call, "on_batch_begin")
    on_batch_end = partialmethod(_call, "on_batch_end")
