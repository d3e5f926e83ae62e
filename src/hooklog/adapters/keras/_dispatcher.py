"""Keras's events, translated, for one call of `fit`, `evaluate` or `predict`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from keras.callbacks import Callback, CSVLogger

from hooklog._core.text import printable
from hooklog._logbook.book import Logbook
from hooklog._logbook.record import Level, Record
from hooklog._logbook.series_names import SeriesNames
from hooklog.adapters._handover import Guest, Order
from hooklog.adapters._shared import abandon, depth_of, follow, undelivered, warn
from hooklog.adapters._source import Source
from hooklog.adapters.keras import _internals
from hooklog.adapters.keras._callbacks import decides, order_of, widen
from hooklog.adapters.keras._watch import Watch

Logs = dict[str, Any]


class Inbox:
    """What the logbook has delivered, until the `logs` that it belongs in come by."""

    def __init__(self) -> None:
        self.summaries: dict[str, float] = {}
        self.waiting: dict[tuple[str, Level], dict[str, float]] = {}
        self._names = SeriesNames("_")

    def of(self, stage: str, level: Level) -> dict[str, float]:
        return self.waiting.setdefault((stage, level), {})

    def hear(self, record: Record) -> None:
        if record.level == "summary":
            self.summaries.update(record.values)
            return
        if (record.stage, record.level) != ("train", "epoch"):
            self.of(record.stage, record.level).update(record.values)
        if record.level == "epoch" and record.stage != "test":
            self.of("train", "epoch").update(self._names.of(record))


class Dispatcher(Callback):  # type: ignore[misc]
    """One epoch of the logbook stays open for a whole `fit`, and is flushed at each of Keras's."""

    def __init__(self, book: Logbook, inbox: Inbox, callbacks: list[Callback], model: Any) -> None:
        super().__init__()
        super().set_model(model)
        self._book, self._inbox, self._callbacks = book, inbox, callbacks
        self._source = Source("keras", [model, *callbacks, *(c.on_epoch_end for c in callbacks)])
        self._orders: dict[str, Order[Callback]] = {}
        self._monitors = {id(callback) for callback in callbacks if decides(callback)}
        self._watch: Watch | None = None  # during `fit`
        self._depth = self._step = self._epoch_start = 0
        self._undo: Callable[[], None] = lambda: None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        for callback in self._callbacks:
            callback.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        for callback in self._callbacks:
            callback.set_params(params)

    def on_train_begin(self, logs: Logs) -> None:
        abandon(self._book)  # what a failure in the data, which no callback hears of, left open
        self._inbox.waiting.clear()
        self._depth = 0
        self._book.begin_epoch("train")
        self._watch = Watch(self._book, self._callbacks, self.model, self._source)
        self._call("on_train_begin", logs)
        self._step = _internals.batches_trained(self.model)  # which a backup has now restored

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        self._epoch_start = self._step
        follow(self._book, step=self._step, epoch=epoch)
        self._call("on_epoch_begin", epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("train", batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        # With steps_per_execution, the last call of an epoch counts batches that do not exist.
        steps = (self.params or {}).get("steps")
        self._step = self._epoch_start + min(batch + 1, steps or batch + 1)
        with self._scope("on_train_batch_end"):
            if self._watch is not None:
                self._watch.after_batch(logs)
            self._hand_over("on_train_batch_end", "train", "step", logs, batch, logs=logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        with self._scope("on_epoch_end"):
            self._hand_over("on_epoch_end", "train", "epoch", logs, epoch, logs)
            if self._watch is not None:
                self._watch.after_epoch(epoch, logs)

    def on_train_end(self, logs: Logs) -> None:
        self._call("on_train_end", logs)
        self._book.end_epoch()
        # No epoch is left to carry these, so they stand alone in the history.
        rest = self._inbox.of("train", "step") | self._inbox.of("train", "epoch")
        history = getattr(getattr(self.model, "history", None), "history", {})
        shown = dict.fromkeys(history)
        for values in (rest, self._inbox.summaries):
            Guest(self._book, "the history").show_summaries(shown, values)
        history.update((key, [value]) for key, value in shown.items() if value is not None)
        self._inbox.summaries.clear()
        watch, self._watch = self._watch, None
        if watch is not None and not self.model.stop_training:
            watch.after_fit()

    def on_test_begin(self, logs: Logs) -> None:
        if self._watch is None:
            self._depth = depth_of(self._book)
            if not self._depth:
                self._step = _internals.batches_trained(self.model)
                follow(self._book, step=self._step)
        for level in ("step", "epoch"):
            self._inbox.of(self._stage, level).clear()
        self._book.begin_epoch(self._stage)
        self._call("on_test_begin", logs)

    def on_test_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("test", batch, logs)

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        with self._scope("on_test_batch_end"):
            self._hand_over("on_test_batch_end", self._stage, "step", logs, batch, logs=logs)

    def on_test_end(self, logs: Logs) -> None:
        with self._scope("on_test_end"):
            self._hand_over("on_test_end", self._stage, "epoch", logs, logs)
            self._book.end_epoch()

    def on_predict_begin(self, logs: Logs) -> None:
        if self._watch is None:
            self._depth = depth_of(self._book)
        self._call("on_predict_begin", logs)

    def on_predict_batch_begin(self, batch: int, logs: Logs) -> None:
        self._begin_batch("predict", batch, logs)

    def on_predict_batch_end(self, batch: int, logs: Logs) -> None:
        self._undo()
        self._call("on_predict_batch_end", batch, logs=logs)

    def on_predict_end(self, logs: Logs) -> None:
        self._call("on_predict_end", logs)

    def on_batch_begin(self, batch: int, logs: Logs) -> None:
        self._call("on_batch_begin", batch, logs=logs)

    def on_batch_end(self, batch: int, logs: Logs) -> None:
        self._call("on_batch_end", batch, logs=logs)

    @property
    def _stage(self) -> str:
        return "test" if self._watch is None else "val"

    @contextmanager
    def _scope(self, hook: str) -> Iterator[None]:
        try:
            with self._book.hook(hook):
                yield
        except StopIteration:  # how the JAX back end learns that the data have ended
            raise
        except BaseException:
            self._watch = None
            abandon(self._book, self._depth)
            raise

    def _call(self, hook: str, *args: Any, **kwargs: Any) -> None:
        with self._scope(hook):
            for callback in self._callbacks:
                getattr(callback, hook)(*args, **kwargs)

    def _begin_batch(self, mode: str, batch: int, logs: Logs) -> None:
        self._call(f"on_{mode}_batch_begin", batch, logs=logs)
        # Not `self.model`, which copies the state out of JAX.
        hook = "traced_step" if _internals.is_traced(self._model) else f"{mode}_step"
        scope = partial(self._scope, hook)
        self._undo = _internals.enclose_next_call(self._model, f"{mode}_function", scope)

    def _hand_over(
        self, hook: str, stage: str, level: Level, host: Logs, /, *args: Any, **kwargs: Any
    ) -> None:
        """Call a hook whose `logs` get read: its producers, the logbook, and then its readers."""
        self._undo()
        book, fresh = self._book, self._inbox.of(stage, level)
        guest = Guest(book, f"the `logs` of `{hook}`")
        pending = partial(undelivered, book, level)
        called: list[Callback] = []

        def deliver(ends_step: bool = level == "step") -> None:
            if ends_step or undelivered(book, "step"):
                book.end_step(None if stage == "test" else self._step)
            if level == "epoch":
                book.flush()
                fresh.update(stranded := self._inbox.of(stage, "step"))
                stranded.clear()
            guest.show(host, fresh)

        def again() -> None:
            late = pending()
            if late and any(map(order.only_reads, called)):
                warn(
                    book,
                    f"`{printable(', '.join(late))}` was logged in `{hook}` after a logger had "
                    "run, by a callback whose source shows no log() call. That logger misses this "
                    "value; the sinks have it.\nList the callback before the loggers.",
                )
            if late or level == "epoch":
                deliver(ends_step=False)

        def peek() -> None:
            guest.show(host, fresh | pending())

        def lacks(callback: Callback) -> bool:
            return id(callback) in self._monitors and callback.monitor not in host

        if level == "epoch":
            deliver()  # the batches' values, for the producers to read
        if hook not in self._orders:
            self._orders[hook] = order_of(self._callbacks, hook, host, self._model, self._source)
        order = self._orders[hook]
        for callback in order.walk(peek, deliver, again, pending, lacks):
            if hook == "on_epoch_end" and isinstance(callback, CSVLogger):
                widen(callback, host, book)
            called.append(callback)
            getattr(callback, hook)(*args, **kwargs)
        again()
        fresh.clear()
