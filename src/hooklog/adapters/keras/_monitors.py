"""The keys that Keras's monitors need, and the error for one that cannot come."""

from collections.abc import Collection
from string import Formatter
from typing import Any

from keras.callbacks import Callback, EarlyStopping, LearningRateScheduler, ReduceLROnPlateau

from hooklog.adapters._event import Level
from hooklog.adapters.keras._internals import has_stock_parts, is_stock, will_validate
from hooklog.integration import AdapterLogbook, MonitorError

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_DECISIONS = (
    "on_epoch_end",
    "on_train_batch_end",
    "get_monitor_value",
    "_save_model",
    "_should_save_model",
)
_STEPS = ("train_step", "test_step", "compute_metrics", "get_metrics_result")


def level_of(callback: Callback) -> Level:
    """Return whether a monitor or a checkpoint acts after batches or after epochs."""
    return "epoch" if getattr(callback, "save_freq", "epoch") == "epoch" else "step"


def is_monitor(callback: Callback) -> bool:
    """Return whether it is one of Keras's that decide on the key in `monitor`, or extends one."""
    if isinstance(callback, EarlyStopping):
        return is_stock(callback.get_monitor_value)
    has_stock_base = any(is_stock(base) for base in type(callback).__mro__ if base is not Callback)
    keeps_best = has_stock_base and bool(getattr(callback, "save_best_only", False))
    return keeps_best or isinstance(callback, ReduceLROnPlateau)


def keys_in_file_name(callback: Callback) -> list[str]:
    """Return the keys without which a ModelCheckpoint cannot name its file."""
    if not is_stock(getattr(callback, "_get_file_path", None)):
        return []
    fields = [field for _, field, _, _ in Formatter().parse(str(callback.filepath))]
    return [field for field in fields if field and field not in ("epoch", "batch")]


class MonitorCheck:
    """Reports a monitor whose key cannot come, as soon as types or the run prove it.

    A user's code may add any key in any epoch, so with such code only the end of the fit is proof.
    """

    def __init__(self, book: AdapterLogbook, callbacks: list[Callback], model: Any) -> None:
        self._validates = will_validate()
        self._book, self._model = book, model
        self._unserved = [it for it in callbacks if is_monitor(it) and decides_as_stock(it)]
        self._keys: dict[Level, set[str]] = {"step": set(), "epoch": set()}
        self._epochs: list[int] = []
        code = [getattr(callback, hook) for callback in callbacks for hook in _HOOKS]
        self._keras_fills_logs = all(map(is_stock, code + [getattr(model, it) for it in _STEPS]))
        self._has_schedule = any(isinstance(it, LearningRateScheduler) for it in callbacks)

    def before_fit(self) -> None:
        """Report the validation keys that no validation will provide."""
        for monitor in self._unserved if self._keras_fills_logs else ():
            if monitor.monitor.startswith("val_") and (
                level_of(monitor) == "step" or not self._validates
            ):
                self._report(monitor)

    def after_batch(self, logs: Collection[str]) -> None:
        """Note a batch's keys. Where all code is Keras's, the first batch shows all there are."""
        if not self._unserved:
            return
        is_first = not self._keys["step"]
        self._note("step", logs)
        if is_first and self._runs_only_keras():
            self._note("epoch", [*logs, *(f"val_{key}" for key in logs if self._validates)])
            for monitor in self._unserved:
                if not monitor.monitor.startswith("learning_rate"):
                    self._report(monitor)

    def after_epoch(self, epoch: int, logs: Collection[str]) -> None:
        """Note an epoch's keys, and report the names that are logged for another level."""
        self._epochs.append(epoch)
        self._note("epoch", logs)
        for monitor in self._unserved:
            if level_of(monitor) == "epoch" and self._logged_otherwise(monitor.monitor):
                self._report(monitor)

    def after_fit(self) -> None:
        """Report the keys that never came. A resumed fit has not seen the earlier epochs."""
        for monitor in self._unserved if 0 in self._epochs else ():
            if getattr(monitor, "start_from_epoch", 0) <= self._epochs[-1]:
                self._report(monitor)

    def _runs_only_keras(self) -> bool:
        has_logged = bool(self._book.declared("train", "epoch"))
        is_stock_run = self._keras_fills_logs and not (self._has_schedule or has_logged)
        return is_stock_run and has_stock_parts(self._model)

    def _note(self, level: Level, keys: Collection[str]) -> None:
        self._keys[level].update(keys)
        self._unserved = [it for it in self._unserved if it.monitor not in self._keys[level_of(it)]]

    def _logged_otherwise(self, name: str) -> str | None:
        """Say why `name` is no key of an epoch, if it has been logged with such options."""
        key = self._book.declared("train", "epoch").get(name, name)
        if key is None:
            return "which is logged at each step only (pass on_epoch=True)"
        if key != name:
            return f"which is logged at both levels, so its key here is `{key}`"
        return None

    def _report(self, monitor: Callback) -> None:
        self._unserved = [other for other in self._unserved if other is not monitor]
        key, level = monitor.monitor, level_of(monitor)
        # For `val_loss` the nearest key would be the training loss, which picks the wrong model.
        is_val = key.startswith("val_")
        known = {other for other in self._keys[level] if other.startswith("val_") or not is_val}
        error = MonitorError(type(monitor).__name__, key, known, self._reason(key, level))
        self._book.report(error, "The run goes on.")

    def _reason(self, key: str, level: Level) -> str:
        if level == "step" and (key.startswith("val_") or key in self._keys["epoch"]):
            return 'which no training batch logs (pass save_freq="epoch")'
        if key.startswith("val_") and not self._validates:
            return "but no epoch of this fit() has a validation"
        return self._logged_otherwise(key) or "which nothing in this run logs"


def decides_as_stock(monitor: Callback) -> bool:
    """Return whether Keras's own code decides. A subclass may give `monitor` another meaning."""
    methods = (getattr(monitor, name) for name in _DECISIONS if hasattr(monitor, name))
    return isinstance(monitor.monitor, str) and all(map(is_stock, methods))
