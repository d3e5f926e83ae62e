"""The end of a batch, an evaluation or an epoch, where callbacks read and write `logs`."""

from collections.abc import Callable

from keras.callbacks import Callback, LearningRateScheduler, ReduceLROnPlateau

from hooklog.adapters._event import Event, EventLogbook, Overlay, changed
from hooklog.adapters.keras._internals import is_stock, will_validate
from hooklog.adapters.keras._loggers import LOGGERS, Logs, run_logger
from hooklog.adapters.keras._monitors import is_monitor, keys_in_file_name, level_of

_MONITORED = ("on_train_batch_end", "on_epoch_end")


class EndEvent(Event[Callback]):
    """One such hook, for one call of `fit` or `evaluate`."""

    def __init__(self, book: EventLogbook, callbacks: list[Callback], hook: str) -> None:
        super().__init__(book, "step" if "batch" in hook else "epoch")
        self._callbacks, self._hook, self._validates = callbacks, hook, will_validate()
        self._methods = (hook, "on_batch_end") if hook == "on_train_batch_end" else (hook,)
        self._readers = {
            id(callback): keys_in_file_name(callback)
            for callback in (callbacks if hook in _MONITORED else ())
            if isinstance(getattr(callback, "monitor", None), str)
            and level_of(callback) == self.level
        }
        self._served: set[int] = set()  # the monitors that have found their key in their place

    def fire(self, args: tuple[int, ...], logs: Logs, delivered: dict[str, float]) -> None:
        """Call each callback's hook. `delivered` is where the logbook's values for it arrive."""
        self._args, self._logs, self._delivered = args, logs, delivered
        self._overlay = Overlay(self.book, f"the `logs` of `{self._hook}`")
        self._loggers: list[tuple[Logs, Callable[[Logs], None]]] = []
        self._postponed: set[int] = set()
        try:
            self.run(filter(self._is_listening, self._callbacks))
        finally:
            for seen, amend in self._loggers:
                added = {key: value for key, value in logs.items() if key not in seen}
                amend(added | changed(self._overlay.values, seen))
            delivered.clear()

    @property
    def shared(self) -> Logs:
        return self._logs

    def call(self, handler: Callback) -> None:
        logs = self._logs
        if id(handler) in self._readers and is_stock(getattr(handler, self._hook)):
            logs = self._logs_for(handler)
        method = getattr(handler, self._hook)
        if isinstance(handler, LOGGERS):
            amend = run_logger(handler, self._hook, self._args, logs, self.book)
            self._loggers.append((dict(logs), amend))
        elif self.level == "step":
            method(*self._args, logs=logs)
        else:
            method(*self._args, logs)

    def missing_key(self, handler: Callback) -> str | None:
        if id(handler) not in self._readers:
            return None
        for key in self._readers[id(handler)]:
            if key not in self._logs:
                return key
        if handler.monitor in self._logs:
            self._served.add(id(handler))
        if handler.monitor in self._logs or not self._may_come(handler):
            return None
        if isinstance(handler, ReduceLROnPlateau):
            # In its place it would have added the learning rate, just as this method does.
            LearningRateScheduler.on_epoch_end(handler, *self._args, self._logs)
        self._postponed.add(id(handler))
        return str(handler.monitor)

    def show(self, pending: dict[str, float]) -> None:
        self._overlay.write(self._logs, self._delivered | pending)

    def _logs_for(self, monitor: Callback) -> Logs:
        """Return the `logs` for one of Keras's monitors or checkpoints."""
        # Logged values with these names would take the place of the counters in a file's name.
        counters = self._overlay.values.keys() & {"epoch", "batch"}
        # A postponed plateau must not overwrite what the callbacks after its place have written.
        if id(monitor) in self._postponed or (counters and hasattr(monitor, "filepath")):
            return {key: value for key, value in self._logs.items() if key not in counters}
        return self._logs

    def _may_come(self, monitor: Callback) -> bool:
        """Whether the missing key of `monitor` may yet come in this event."""
        key = monitor.monitor
        if key in self.book.declared("train", self.level).values():
            return is_monitor(monitor) or not is_stock(monitor)
        if not is_monitor(monitor) or id(monitor) in self._served:
            return False
        if self._validates and self.level == "epoch" and key in map("val_{}".format, self._logs):
            return False  # this epoch has had no validation
        is_rate = key.startswith("learning_rate")  # which Keras's schedulers add
        return is_rate or self._has_own_code_after(monitor) or bool(self.book.pending(self.level))

    def _has_own_code_after(self, callback: Callback) -> bool:
        later = self._callbacks[self._callbacks.index(callback) + 1 :]
        return not all(is_stock(getattr(other, name)) for other in later for name in self._methods)

    def _is_listening(self, callback: Callback) -> bool:
        """Whether it overrides the hook. Leaving out the others spares work in each batch."""
        return any(
            getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)
            for name in self._methods
        )
