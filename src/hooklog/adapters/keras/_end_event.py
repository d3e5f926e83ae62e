"""The end of a batch, an evaluation or an epoch, where callbacks read and write `logs`."""

import math
from typing import Any

from keras import callbacks as stock
from keras.callbacks import Callback

from hooklog.adapters._event import FLUSH_FIRST, Event, EventLogbook
from hooklog.adapters.keras._csv import add_columns
from hooklog.adapters.keras._internals import is_stock
from hooklog.adapters.keras._monitors import keys_needed, watch_of
from hooklog.integration import Logged, Obstacle, Watch, judge_monitor

Logs = dict[str, Any]
_LOGGERS = (
    stock.CSVLogger,
    stock.History,
    stock.ProgbarLogger,
    stock.RemoteMonitor,
    stock.TensorBoard,
)
# Keras's own hook calls the older one.
_ALIASES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


def listeners(callbacks: list[Callback], hook: str) -> list[Callback]:
    """Return the callbacks that do anything in `hook`."""
    alias = _ALIASES.get(hook, hook)
    empty = getattr(Callback, hook), getattr(Callback, alias)
    return [
        callback
        for callback in callbacks
        if getattr(getattr(callback, hook), "__func__", None) not in empty
        or getattr(getattr(callback, alias), "__func__", None) not in empty
    ]


class EndEvent(Event[Callback]):
    """One such hook, for one list of callbacks.

    Attributes:
        called: The callbacks that have run since it last began.
    """

    def __init__(
        self, book: EventLogbook, callbacks: list[Callback], hook: str, delivered: dict[str, float]
    ) -> None:
        super().__init__(book, "step" if "batch" in hook else "epoch", delivered)
        self._callbacks, self._hook = callbacks, hook
        self.place = f"the `logs` of `{hook}`"
        self.called: list[Callback] = []
        self._served_late: list[Callback] = []  # monitors whose key has come after their place

    def fire(self, args: tuple[int, ...], logs: Logs, ends_window: bool) -> None:
        """Call each callback's hook with `args` and `logs`, and use up `delivered`."""
        self._args, self.shared = args, logs
        self.shown, self.called = {}, []
        self._missed: list[Watch] = []  # the monitors that have run without their key
        try:
            self.run(listeners(self._callbacks, self._hook), ends_window=ends_window)
        finally:
            self.delivered.clear()
        for watch in self._missed:
            if watch.key in logs:
                self._report_too_early(watch)

    def name_of(self, handler: Callback) -> str:
        method = getattr(handler, self._hook)
        is_lambda = isinstance(handler, stock.LambdaCallback)
        return str(getattr(method, "__qualname__", method)) if is_lambda else type(handler).__name__

    def is_logger(self, handler: Callback) -> bool:
        return self._is_stock(handler, _LOGGERS)

    def must_wait(self, handler: Callback) -> bool:
        if self._is_stock(handler, stock.BackupAndRestore):
            # Or a restored fit would go on with the learning rate from before the reduction.
            return any(isinstance(it, stock.ReduceLROnPlateau) for it in self.waiting)
        if all(key in self.shared for key in keys_needed(handler, self._hook)):
            return False
        if isinstance(handler, stock.ReduceLROnPlateau):
            # In its place it would also have added the learning rate, just as this method does.
            stock.LearningRateScheduler.on_epoch_end(handler, *self._args, self.shared)
        return True

    def call(self, handler: Callback) -> None:
        logs = self._logs_of_waiting(handler) if handler in self.waiting else self.shared
        if self._is_stock(handler, stock.ModelCheckpoint):
            # Logged values with these names would take the place of the counters in a file's name.
            counters = self.shown.keys() & {"epoch", "batch"}
            logs = {key: value for key, value in logs.items() if key not in counters}
        if isinstance(handler, stock.CSVLogger) and self._hook == "on_epoch_end":
            add_columns(handler, logs.keys(), self.book)
        if self.level == "step":
            getattr(handler, self._hook)(*self._args, logs=logs)
        else:
            getattr(handler, self._hook)(*self._args, logs)
        self.called.append(handler)
        watch = watch_of(handler, self._hook)
        if watch is not None and watch.key not in self.shared:
            self._missed.append(watch)

    def _logs_of_waiting(self, monitor: Callback) -> Logs:
        logs = dict(self.shared)  # or a plateau would overwrite a later callback's `learning_rate`
        if monitor not in self._served_late:
            if getattr(monitor, "monitor", None) in logs:
                self._served_late.append(monitor)
        elif getattr(monitor, "save_best_only", False) and monitor.best is not None:
            # Without its key it would overwrite the best file. NaN is no improvement.
            logs.setdefault(monitor.monitor, math.nan)
        return logs

    def _report_too_early(self, watch: Watch) -> None:
        fix = f"List {watch.watcher} after the callback that logs it."
        if self.awaits_ranks and watch.key in self.shown:
            fix += f" {FLUSH_FIRST}"
        late = Logged(watch.key, obstacle=Obstacle("but it runs before that key is there", fix))
        for fault in judge_monitor(watch, [late]).faults:
            self.book.report(fault, "The run goes on.")

    def _is_stock(self, callback: Callback, kind: type | tuple[type, ...]) -> bool:
        """Return whether `callback` is of `kind`, and runs no code of the user's in this hook."""
        if not isinstance(callback, kind):
            return False
        names = self._hook, _ALIASES.get(self._hook, self._hook)
        return all(is_stock(getattr(type(callback), name)) for name in names)
