"""Running the callbacks of one `fit`, `evaluate` or `predict` as the hooks of a logbook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from keras.callbacks import Callback

from hooklog import Record, Stage
from hooklog.adapters._event import EventLogbook, Level, summary_keys
from hooklog.adapters.keras import _internals
from hooklog.adapters.keras._backup import Backup
from hooklog.adapters.keras._end_event import EndEvent
from hooklog.adapters.keras._loggers import Logs
from hooklog.adapters.keras._monitors import MonitorCheck
from hooklog.integration import MonitorError, SeriesNames

_TRAIN_BATCH = ("on_train_batch_begin", "train_step", "on_train_batch_end")
_TEST_BATCH = ("on_test_batch_begin", "test_step", "on_test_batch_end")
# A step ends inside its last hook, so that the callbacks which wait for it can still run there.
_EVALUATION = Stage("on_test_begin", _TEST_BATCH, "on_test_end", ends_step=False)
STAGES = {
    "train": Stage("on_epoch_begin", _TRAIN_BATCH, "on_epoch_end", ends_step=False),
    "val": _EVALUATION,
    "test": _EVALUATION,
}
_END_HOOKS = ("on_train_batch_end", "on_test_batch_end", "on_test_end", "on_epoch_end")


class Delivered:
    """What lasts from one run of a `HookLog` to the next.

    Attributes:
        waiting: The delivered values of each stage and level, until their `logs` come by.
        summaries: The summaries, until the fit ends.
        repeated: The optimizer that a backup has restored, and how many batches it counts twice.
    """

    def __init__(self) -> None:
        self.summaries: dict[str, float] = {}
        self.waiting: dict[tuple[str, Level], dict[str, float]] = {}
        self.repeated: tuple[object, int] = (None, 0)
        self._names = SeriesNames("_")

    def of(self, stage: str, level: Level) -> dict[str, float]:
        """Return the values that wait for the `logs` of one stage and level."""
        return self.waiting.setdefault((stage, level), {})

    def add(self, record: Record) -> None:
        """Keep the values of `record`. Those of a validation also go to the epoch's `logs`."""
        if record.level == "summary":
            self.summaries.update(record.values)
            return
        if (record.stage, record.level) != ("train", "epoch"):
            self.of(record.stage, record.level).update(record.values)
        if record.level == "epoch" and record.stage != "test":
            self.of("train", "epoch").update(self._names.of(record))


class Dispatcher(Callback):  # type: ignore[misc]
    """The only callback that Keras calls. It calls all others, inside the logbook's hooks."""

    def __init__(
        self, book: EventLogbook, delivered: Delivered, callbacks: list[Callback], model: Any
    ) -> None:
        super().__init__()
        super().set_model(model)
        self._book, self._delivered, self._callbacks = book, delivered, callbacks
        self._events = {hook: EndEvent(book, callbacks, hook) for hook in _END_HOOKS}
        self._backup = Backup(book, callbacks)
        self._monitors: MonitorCheck | None = None  # during `fit`
        self._depth = self._epoch_start = 0
        self._restore_model: Callable[[], None] = lambda: None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        for callback in self._callbacks:
            callback.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        for callback in self._callbacks:
            callback.set_params(params)

    def on_train_begin(self, logs: Logs) -> None:
        if not self._book.was_loaded:
            # No callback hears of a failure in the data, which leaves an epoch open.
            self._book.abandon()
        self._delivered.waiting.clear()
        self._depth = 0
        self._backup.restore()
        resumes = self._book.was_loaded
        with self._book.forget_repeats("on_train_begin") if resumes else nullcontext():
            self._call("on_train_begin", logs)
        self._book.was_loaded = False
        if self._backup.optimizer_ahead:
            self._delivered.repeated = self.model.optimizer, self._backup.optimizer_ahead
        self._follow_optimizer()  # only now, since a backup may have restored it
        batch_end = self._events["on_train_batch_end"]
        batch_end.repeats_until = self._book.step_number + self._backup.steps_delivered
        self._monitors = MonitorCheck(self._book, self._callbacks, self.model)
        self._check(MonitorCheck.before_fit)

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._epoch_start = self._book.step_number
        self._book.move_to(epoch=epoch)
        self._call("on_epoch_begin", epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("train", batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        # With steps_per_execution, the last call of an epoch counts batches that do not exist.
        steps = (self.params or {}).get("steps")
        self._book.move_to(step=self._epoch_start + min(batch + 1, steps or batch + 1))
        self._end("on_train_batch_end", "train", logs, batch)
        self._check(lambda monitors: monitors.after_batch(logs))

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._end("on_epoch_end", "train", logs, epoch)
        self._check(lambda monitors: monitors.after_epoch(epoch, logs))

    def on_train_end(self, logs: Logs) -> None:
        self._call("on_train_end", logs)
        self._book.flush()
        self._book.abandon()
        self._add_the_rest_to_history()
        monitors, self._monitors = self._monitors, None
        if monitors is not None and not self.model.stop_training:
            monitors.after_fit()

    def on_test_begin(self, logs: Logs) -> None:
        if self._monitors is None:
            self._depth = self._book.depth
            if not self._depth:
                self._follow_optimizer()
        for level in ("step", "epoch"):
            self._delivered.of(self._stage, level).clear()
        self._call("on_test_begin", logs)

    def on_test_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("test", batch, logs)

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        self._end("on_test_batch_end", self._stage, logs, batch)

    def on_test_end(self, logs: Logs) -> None:
        self._end("on_test_end", self._stage, logs)

    def on_predict_begin(self, logs: Logs) -> None:
        if self._monitors is None:
            self._depth = self._book.depth
        self._call("on_predict_begin", logs)

    def on_predict_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("predict", batch, logs)

    def on_predict_batch_end(self, batch: int, logs: Logs) -> None:
        self._restore_model()
        self._call("on_predict_batch_end", batch, logs=logs)

    def on_predict_end(self, logs: Logs) -> None:
        self._call("on_predict_end", logs)

    def on_batch_begin(self, batch: int, logs: Logs) -> None:
        self._call("on_batch_begin", batch, logs=logs)

    def on_batch_end(self, batch: int, logs: Logs) -> None:
        self._call("on_batch_end", batch, logs=logs)

    @property
    def _stage(self) -> str:
        return "test" if self._monitors is None else "val"

    def _follow_optimizer(self) -> None:
        optimizer, ahead = self._delivered.repeated
        ahead = ahead if optimizer is getattr(self.model, "optimizer", None) else 0
        self._book.move_to(step=max(_internals.batches_trained(self.model) - ahead, 0))

    @contextmanager
    def _scope(self, hook: str) -> Iterator[None]:
        try:
            with self._book.hook(hook, stage=self._stage if "test" in hook else None):
                yield
        except BaseException as error:
            if not _internals.ends_data(error):
                self._give_up()
            raise

    def _check(self, check: Callable[[MonitorCheck], None]) -> None:
        try:
            if self._monitors is not None:
                check(self._monitors)
        except MonitorError:
            self._give_up()
            raise

    def _give_up(self) -> None:
        """Keras tells no callback of an exception, so the unfinished epoch is delivered now."""
        self._monitors = None
        self._book.abandon(self._depth)

    def _call(self, hook: str, *args: Any, **kwargs: Any) -> None:
        with self._scope(hook):
            for callback in self._callbacks:
                getattr(callback, hook)(*args, **kwargs)

    def _begin_batch(self, mode: str, batch: int, logs: Logs) -> None:
        self._call(f"on_{mode}_batch_begin", batch, logs=logs)
        # Not `self.model`, which copies the state out of JAX.
        hook = "traced_step" if _internals.is_traced(self._model) else f"{mode}_step"
        scope = partial(self._scope, hook)
        self._restore_model = _internals.enclose_next_call(self._model, f"{mode}_function", scope)

    def _end(self, hook: str, stage: str, logs: Logs, *args: int) -> None:
        self._restore_model()
        event = self._events[hook]
        delivered = self._delivered.of(stage, event.level)
        if event.level == "epoch":
            # A batch begins, and never ends, when data of unknown length run out.
            self._book.move_to(step=self._book.step_number)
        try:
            with self._scope(hook):
                if event.level == "epoch":
                    delivered.update(self._delivered.waiting.pop((stage, "step"), {}))
                event.fire(args, logs, delivered)
        finally:
            if hook == "on_epoch_end":
                self._epoch_start = self._book.step_number
                self._backup.note_epoch_start()
            steps = max(self._book.step_number, event.repeats_until) - self._epoch_start
            self._backup.save(event.called, hook, self._epoch_start, steps)

    def _add_the_rest_to_history(self) -> None:
        """No epoch is left to carry these values, so each stands alone in the history."""
        rest = self._delivered.of("train", "step") | self._delivered.of("train", "epoch")
        history = getattr(getattr(self.model, "history", None), "history", {})
        for values in (rest, self._delivered.summaries):
            history.update((key, [value]) for key, value in summary_keys(values, history).items())
        self._delivered.summaries.clear()
