"""The end of a batch, an evaluation or an epoch, where callbacks read and write `logs`."""

import math
from typing import Any

from keras import callbacks as stock
from keras.callbacks import Callback

from hooklog.adapters._event import FLUSH_FIRST, EndEvent, EventLogbook, Level, SharedLogs
from hooklog.adapters.keras._csv import add_columns
from hooklog.adapters.keras._internals import is_stock
from hooklog.adapters.keras._monitors import keys_needed, watch_of
from hooklog.integration import MonitorError, Watch

Logs = dict[str, Any]
_LOGGERS = (
    stock.CSVLogger,
    stock.History,
    stock.ProgbarLogger,
    stock.RemoteMonitor,
    stock.TensorBoard,
)
# Keras's own hook calls the one with the older name.
_ALIASES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


def listeners(callbacks: list[Callback], hook: str) -> list[Callback]:
    """Return the callbacks that do anything in `hook`."""
    alias = _ALIASES.get(hook, hook)
    empty_methods = getattr(Callback, hook), getattr(Callback, alias)
    return [
        callback
        for callback in callbacks
        if getattr(getattr(callback, hook), "__func__", None) not in empty_methods
        or getattr(getattr(callback, alias), "__func__", None) not in empty_methods
    ]


class EndHook(EndEvent[Callback]):
    """One call of such a hook.

    Args:
        hook: Its name.
        args: What the callbacks get before `logs`: the batch's or epoch's number, if any.

    Attributes:
        called: The callbacks that have run.
    """

    def __init__(
        self,
        book: EventLogbook,
        callbacks: list[Callback],
        hook: str,
        args: tuple[int, ...],
        logs: Logs,
        epoch_values: dict[str, float],
        late_monitors: list[Callback],
    ) -> None:
        level: Level = "step" if "batch" in hook else "epoch"
        shared = SharedLogs(book, f"the `logs` of `{hook}`", lambda: logs)
        handlers = iter(listeners(callbacks, hook))
        super().__init__(book, level, handlers, shared, epoch_values, late_monitors)
        self.hook = hook
        self.called: list[Callback] = []
        self._args = args
        self._ran_without_key: list[Watch] = []

    def run(self) -> None:
        """Also use up the epoch values, and report the monitors whose key came after they ran."""
        try:
            super().run()
        finally:
            self.epoch_values.clear()
        for watch in self._ran_without_key:
            if watch.key in self.logs.get():
                fix = f"List {watch.watcher} after the callback that logs it."
                if self.needs_other_ranks and watch.key in self.logs.added:
                    fix += f" {FLUSH_FIRST}"
                why = "but it runs before that key is there"
                error = MonitorError(watch.watcher, watch.key, (), why, fix)
                self.book.report(error, "The run goes on.")

    def name_of(self, handler: Callback) -> str:
        if isinstance(handler, stock.LambdaCallback):
            function = getattr(handler, self.hook)
            return str(getattr(function, "__qualname__", function))
        return type(handler).__name__

    def is_logger(self, handler: Callback) -> bool:
        return self._is_stock(handler, _LOGGERS)

    def must_postpone(self, handler: Callback) -> bool:
        if self._is_stock(handler, stock.BackupAndRestore):
            # Or a restored fit would go on with the learning rate from before the reduction.
            return any(isinstance(monitor, stock.ReduceLROnPlateau) for monitor in self.postponed)
        logs = self.logs.get()
        if all(key in logs for key in keys_needed(handler, self.hook)):
            return False
        if isinstance(handler, stock.ReduceLROnPlateau):
            # In its turn it would also have added the learning rate, just as this method does.
            stock.LearningRateScheduler.on_epoch_end(handler, *self._args, logs)
        return True

    def call(self, handler: Callback) -> None:
        logs = self.logs.get()
        if handler in self.postponed:
            logs = self._logs_for_postponed(handler)
        if self._is_stock(handler, stock.ModelCheckpoint):
            # Logged values with these names would take the place of the counters in a file's name.
            counters = self.logs.added.keys() & {"epoch", "batch"}
            logs = {key: value for key, value in logs.items() if key not in counters}
        if isinstance(handler, stock.CSVLogger) and self.hook == "on_epoch_end":
            add_columns(handler, logs.keys(), self.book)
        # Each form is the one that Keras uses, and a user's lambda may accept no other.
        if self.level == "step":
            getattr(handler, self.hook)(*self._args, logs=logs)
        else:
            getattr(handler, self.hook)(*self._args, logs)
        self.called.append(handler)
        watch = watch_of(handler, self.hook)
        if watch is not None and watch.key not in self.logs.get():
            self._ran_without_key.append(watch)

    def _logs_for_postponed(self, monitor: Callback) -> Logs:
        # A copy, or a ReduceLROnPlateau would overwrite a later callback's `learning_rate`.
        logs = dict(self.logs.get())
        if monitor not in self.late_monitors:
            if getattr(monitor, "monitor", None) in logs:
                self.late_monitors.append(monitor)
        elif getattr(monitor, "save_best_only", False) and monitor.best is not None:
            # Without its key it would overwrite the best file. NaN is no improvement.
            logs.setdefault(monitor.monitor, math.nan)
        return logs

    def _is_stock(self, callback: Callback, kind: type | tuple[type, ...]) -> bool:
        """Return whether `callback` is of `kind`, and runs no code of the user's in this hook."""
        if not isinstance(callback, kind):
            return False
        names = self.hook, _ALIASES.get(self.hook, self.hook)
        return all(is_stock(getattr(type(callback), name)) for name in names)
