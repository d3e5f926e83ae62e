"""The keys that monitors need, and the error for one that cannot come."""

from collections.abc import Collection
from string import Formatter
from typing import Any

from keras import callbacks as stock
from keras.callbacks import Callback

from hooklog.adapters._event import FLUSH_FIRST, Level
from hooklog.adapters.keras._internals import has_stock_parts, is_stock
from hooklog.integration import AdapterLogbook, Logged, Obstacle, Watch, judge_monitor

_MONITORS = (
    stock.EarlyStopping,
    stock.ReduceLROnPlateau,
    stock.ModelCheckpoint,
    getattr(stock, "OrbaxCheckpoint", stock.ModelCheckpoint),  # the lowest Keras lacks it
)
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_DECIDES_IN: dict[Level, str] = {"step": "on_train_batch_end", "epoch": "on_epoch_end"}
_STEPS = ("train_step", "test_step", "compute_metrics", "get_metrics_result")
_NOT_LOGGED = Obstacle(
    "which nothing in this run logs", "Monitor a key that is logged, or log this one."
)
_NO_VALIDATION = Obstacle(
    "but no epoch of this fit() has a validation", "Validate, or monitor a key of the training."
)


def monitored_key(callback: Callback, hook: str) -> str | None:
    """Return the key on which a callback decides in `hook`, if it declares one."""
    key = getattr(callback, "monitor", None)
    if not isinstance(key, str) or hook != _DECIDES_IN[_level_of(callback)]:
        return None
    return key if getattr(callback, "save_best_only", True) else None


def keys_needed(callback: Callback, hook: str) -> list[str]:
    """Return the keys that one of Keras's own monitors or checkpoints reads in `hook`."""
    if hook != _DECIDES_IN[_level_of(callback)] or not _is_keras_monitor(callback):
        return []
    fields = [it[1] for it in Formatter().parse(str(getattr(callback, "filepath", "")))]
    keys = [field for field in fields if field not in ("epoch", "batch")]
    return [key for key in (*keys, monitored_key(callback, hook)) if key]


def report_too_early(book: AdapterLogbook, monitor: Callback, awaits_ranks: bool) -> None:
    """Report a monitor of the user's own, whose key came after it had run."""
    fix = f"List {type(monitor).__name__} after the callback that logs it."
    if awaits_ranks:
        fix += f" {FLUSH_FIRST}"
    late = Logged(monitor.monitor, obstacle=Obstacle("but it runs before that key is there", fix))
    for fault in judge_monitor(_watch(monitor), [late]).faults:
        book.report(fault, "The run goes on.")


class MonitorCheck:
    """Reports one of Keras's monitors whose key cannot come, once types or the run prove it.

    A user's code may add any key in any epoch, so with such code only the end of the fit is proof.
    """

    def __init__(
        self, book: AdapterLogbook, callbacks: list[Callback], model: Any, validates: bool
    ) -> None:
        self._book, self._model, self._validates = book, model, validates
        self._unserved = []
        for monitor in filter(_is_keras_monitor, callbacks):
            hook = _DECIDES_IN[_level_of(monitor)]
            if monitored_key(monitor, hook) and is_stock(getattr(monitor, hook)):
                self._unserved.append(monitor)
        self._keys: dict[Level, set[str]] = {"step": set(), "epoch": set()}
        self._epochs: list[int] = []
        code = [getattr(callback, hook) for callback in callbacks for hook in _HOOKS]
        self._keras_fills_logs = all(map(is_stock, code + [getattr(model, it) for it in _STEPS]))
        self._has_schedule = any(isinstance(it, stock.LearningRateScheduler) for it in callbacks)

    def before_fit(self) -> None:
        """Report opposite modes, and the validation keys that no validation will provide."""
        watches = list(map(_watch, self._unserved))
        for watch in watches:
            for fault in judge_monitor(watch, [Logged(watch.key)], watches).faults:
                self._book.warn(str(fault))
        for monitor in self._unserved if self._keras_fills_logs else ():
            if monitor.monitor.startswith("val_") and not self._validates:
                self._report(monitor)
            elif monitor.monitor.startswith("val_") and _level_of(monitor) == "step":
                self._report(monitor, Logged(monitor.monitor, level="epoch"))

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
        """Note an epoch's keys, and report the names that are logged for steps."""
        self._epochs.append(epoch)
        self._note("epoch", logs)
        keys = self._book.declared("train", "epoch")
        for monitor in self._unserved:
            name = monitor.monitor
            if _level_of(monitor) == "epoch" and keys.get(name, name) != name:
                key = keys[name]
                self._report(monitor, Logged(key or name, level="epoch" if key else "step"))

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
        self._unserved = [
            it for it in self._unserved if it.monitor not in self._keys[_level_of(it)]
        ]

    def _report(self, monitor: Callback, *logged: Logged) -> None:
        self._unserved = [other for other in self._unserved if other is not monitor]
        # For `val_loss` the nearest key would be the training loss, which picks the wrong model.
        is_val = monitor.monitor.startswith("val_")
        seen = [
            Logged(key, level=level)
            for level, keys in self._keys.items()
            for key in keys
            if key.startswith("val_") or not is_val
        ]
        absent = _NO_VALIDATION if is_val and not self._validates else _NOT_LOGGED
        for fault in judge_monitor(_watch(monitor), [*logged, *seen], absent=absent).faults:
            self._book.report(fault, "The run goes on.")


def _watch(monitor: Callback) -> Watch:
    mode = getattr(monitor, "mode", None)
    return Watch(type(monitor).__name__, monitor.monitor, mode, level=_level_of(monitor))


def _level_of(callback: Callback) -> Level:
    return "epoch" if getattr(callback, "save_freq", "epoch") == "epoch" else "step"


def _is_keras_monitor(callback: Callback) -> bool:
    """A subclass with methods of its own is the user's: it may give `monitor` another meaning."""
    if not isinstance(callback, _MONITORS):
        return False
    bases = [base for base in type(callback).__mro__[:-1] if not is_stock(base)]
    methods = {name for base in bases for name, value in vars(base).items() if callable(value)}
    return methods <= {"__init__"}
