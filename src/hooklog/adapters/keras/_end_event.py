"""The end of a batch, an evaluation or an epoch, where callbacks read and write `logs`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from keras.callbacks import Callback, LearningRateScheduler, ModelCheckpoint, ReduceLROnPlateau

from hooklog.adapters._event import Event, EventLogbook, Overlay, changed
from hooklog.adapters.keras._internals import call_with_decision_postponed, is_stock
from hooklog.adapters.keras._loggers import LOGGERS, Logs, run_logger
from hooklog.adapters.keras._monitors import (
    decides_as_stock,
    is_monitor,
    keys_in_file_name,
    level_of,
)


class EndEvent(Event[Callback]):
    """One such hook, for one call of `fit` or `evaluate`.

    Attributes:
        called: The callbacks that have run since it last began.
        repeats_until: The last step whose values the sinks have from an earlier run.
    """

    def __init__(self, book: EventLogbook, callbacks: list[Callback], hook: str) -> None:
        super().__init__(book, "step" if "batch" in hook else "epoch")
        self._callbacks, self._hook = callbacks, hook
        self._methods = (hook, "on_batch_end") if hook == "on_train_batch_end" else (hook,)
        self._monitors = {
            id(callback)
            for callback in callbacks
            if isinstance(getattr(callback, "monitor", None), str)
            and level_of(callback) == self.level
            and "test" not in hook
        }
        self.called: list[Callback] = []
        self.repeats_until = -1

    def fire(self, args: tuple[int, ...], logs: Logs, delivered: dict[str, float]) -> None:
        """Call each callback's hook. `delivered` is where the logbook's values for it arrive."""
        self._args, self.shared, self._delivered, self.called = args, logs, delivered, []
        self._overlay = Overlay(self.book, f"the `logs` of `{self._hook}`")
        self._afterwards: list[Callable[[], None]] = []
        self._postponed: list[Callback] = []
        try:
            self.run(filter(self._is_listening, self._callbacks))
        finally:
            for action in self._afterwards:
                action()
            delivered.clear()

    def show(self, pending: dict[str, float]) -> None:
        self._overlay.write(self.shared, self._delivered | pending)

    def deliver(self) -> None:
        is_repeated = self.book.step_number <= self.repeats_until
        with self.book.without_sinks() if is_repeated else nullcontext():
            super().deliver()

    def call(self, handler: Callback, *, may_wait: bool) -> str | None:
        if id(handler) in self._monitors:
            if may_wait and (key := self._key_to_wait_for(handler)):
                return key
            self._call_monitor(handler, in_place=may_wait)
        elif isinstance(handler, LOGGERS):
            amend = run_logger(handler, self._hook, self._args, self.shared, self.book)
            self._afterwards.append(partial(self._amend, amend, dict(self.shared)))
        else:
            self._call(handler)
        return None

    def _key_to_wait_for(self, monitor: Callback) -> str | None:
        for field in keys_in_file_name(monitor):
            if field not in self.shared:
                return field
        key: str = monitor.monitor
        if key in self.shared or not (is_monitor(monitor) and decides_as_stock(monitor)):
            return None
        # Without its key a checkpoint saves anyway. The others only warn, which can wait.
        if _saves_without_key(monitor) and key not in self.pending:
            return None
        if isinstance(monitor, ReduceLROnPlateau):
            # It would also have added the learning rate, just as this method does.
            LearningRateScheduler.on_epoch_end(monitor, *self._args, self.shared)
            self._postponed.append(monitor)
        return key

    def _call_monitor(self, monitor: Callback, *, in_place: bool) -> None:
        lacks_key = monitor.monitor not in self.shared
        if lacks_key and _saves_without_key(monitor):
            # Out of its place, it would overwrite the best file with weights of no known merit.
            call = partial(self._call, monitor)
            decide = call_with_decision_postponed(monitor, call, saves=in_place)
            self._afterwards.append(partial(decide, self.shared))
        else:
            self._call(monitor)
        if lacks_key:
            self._afterwards.append(partial(self._note_key, monitor))

    def _note_key(self, monitor: Callback) -> None:
        """Have a monitor wait from now on, if the key that it has missed came after its place."""
        arrived = self.shared if is_monitor(monitor) else self._overlay.values
        if monitor.monitor in arrived:
            self.expect_late(monitor, monitor.monitor)

    def _call(self, callback: Callback) -> None:
        logs, method = self.shared, getattr(callback, self._hook)
        if callback in self._postponed:
            logs = dict(logs)  # or a plateau would overwrite a later callback's `learning_rate`
        if isinstance(callback, ModelCheckpoint) and is_stock(method):
            # Logged values with these names would take the place of the counters in a file's name.
            counters = self._overlay.values.keys() & {"epoch", "batch"}
            logs = {key: value for key, value in logs.items() if key not in counters}
        if self.level == "step":
            method(*self._args, logs=logs)
        else:
            method(*self._args, logs)
        self.called.append(callback)

    def _is_listening(self, callback: Callback) -> bool:
        """Return whether it overrides the hook. Skipping the others saves time in each batch."""
        for name in self._methods:
            if getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name):
                return True
        return False

    def _amend(self, amend: Callable[[Logs], None], seen: Logs) -> None:
        added = {key: value for key, value in self.shared.items() if key not in seen}
        amend(added | changed(self._overlay.values, seen))


def _saves_without_key(callback: Callback) -> bool:
    is_best_only = isinstance(callback, ModelCheckpoint) and callback.save_best_only
    return is_best_only and is_stock(callback._should_save_model)
