"""The keys that monitors need, and the error for one that does not come."""

from collections.abc import Collection
from string import Formatter
from typing import Any

from keras import callbacks as stock
from keras.callbacks import Callback

from hooklog.adapters._event import Level
from hooklog.adapters.keras._internals import has_stock_parts, is_stock
from hooklog.integration import AdapterLogbook, Logged, Obstacle, Watch, judge_monitor

_MONITORS = (
    stock.EarlyStopping,
    stock.ReduceLROnPlateau,
    stock.ModelCheckpoint,
    getattr(stock, "OrbaxCheckpoint", stock.ModelCheckpoint),  # the lowest Keras lacks it
)
_DECIDES_IN: dict[Level, str] = {"step": "on_train_batch_end", "epoch": "on_epoch_end"}
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_STEPS = ("train_step", "test_step", "compute_metrics", "get_metrics_result")
_NOT_LOGGED = Obstacle(
    "which nothing in this run logs", "Monitor a key that is logged, or log this one."
)
_NO_VALIDATION = Obstacle(
    "but no epoch of this fit() has a validation", "Validate, or monitor a key of the training."
)


def watch_of(callback: Callback, hook: str) -> Watch | None:
    """Return what a callback decides on in `hook`, if it declares a `monitor`."""
    key, level = getattr(callback, "monitor", None), _level_of(callback)
    if not isinstance(key, str) or hook != _DECIDES_IN[level]:
        return None
    if not getattr(callback, "save_best_only", True):
        return None
    return Watch(type(callback).__name__, key, getattr(callback, "mode", None), level=level)


def keys_needed(callback: Callback, hook: str) -> list[str]:
    """Return the keys that one of Keras's own monitors or checkpoints reads in `hook`."""
    if not _is_keras_monitor(callback) or hook != _DECIDES_IN[_level_of(callback)]:
        return []
    fields = [it[1] for it in Formatter().parse(str(getattr(callback, "filepath", "")))]
    keys = [field for field in fields if field and field not in ("epoch", "batch")]
    watch = watch_of(callback, hook)
    return keys if watch is None else [*keys, watch.key]


class MonitorCheck:
    """Reports those of Keras's monitors in one fit whose key cannot come, once that is certain.

    A user's code may add any key in any epoch, so with such code only the end of the fit is proof.
    """

    def __init__(
        self, book: AdapterLogbook, callbacks: list[Callback], model: Any, validates: bool
    ) -> None:
        self._book, self._model, self._validates = book, model, validates
        self._keys: dict[Level, set[str]] = {"step": set(), "epoch": set()}
        self._epochs: set[int] = set()
        self._unjudged: dict[Watch, int] = {}  # each with the first epoch in which it decides
        for monitor in filter(_is_keras_monitor, callbacks):
            hook = _DECIDES_IN[_level_of(monitor)]
            if (watch := watch_of(monitor, hook)) and is_stock(getattr(monitor, hook)):
                self._unjudged[watch] = getattr(monitor, "start_from_epoch", 0)
        code = [getattr(callback, hook) for callback in callbacks for hook in _HOOKS]
        self._keras_fills_logs = all(map(is_stock, code + [getattr(model, it) for it in _STEPS]))
        self._has_schedule = any(isinstance(it, stock.LearningRateScheduler) for it in callbacks)

    def before_fit(self) -> None:
        """Report opposite modes, and the validation keys that no validation will provide."""
        watches = list(self._unjudged)
        for watch in watches:
            for fault in judge_monitor(watch, [Logged(watch.key)], watches).faults:
                self._book.warn(str(fault))
            if self._keras_fills_logs and watch.key.startswith("val_"):
                if not self._validates:
                    self._judge(watch)
                elif watch.level == "step":
                    self._judge(watch, Logged(watch.key, level="epoch"))

    def after_batch(self, logs: Collection[str]) -> None:
        """Note a batch's keys. Where all code is Keras's, the first batch shows all there are."""
        is_first = not self._keys["step"]
        self._keys["step"].update(logs)
        if is_first and self._unjudged and self._runs_only_keras():
            self._keys["epoch"].update(logs, (f"val_{key}" for key in logs if self._validates))
            for watch in list(self._unjudged):
                if not watch.key.startswith("learning_rate"):
                    self._judge(watch)

    def after_epoch(self, epoch: int, logs: Collection[str]) -> None:
        """Note an epoch's keys, and report the names that are logged for steps."""
        self._epochs.add(epoch)
        self._keys["epoch"].update(logs)
        keys = self._book.declared("train", "epoch")
        for watch in list(self._unjudged):
            key = keys.get(watch.key, watch.key)
            if watch.level == "epoch" and key != watch.key:
                self._judge(watch, Logged(key or watch.key, level="epoch" if key else "step"))

    def after_fit(self) -> None:
        """Report the keys that never came. A resumed fit has not seen the earlier epochs."""
        for watch, first_epoch in list(self._unjudged.items()):
            if self._epochs >= {0, first_epoch}:
                self._judge(watch)

    def _runs_only_keras(self) -> bool:
        has_logged = bool(self._book.declared("train", "epoch"))
        is_stock_run = self._keras_fills_logs and not (self._has_schedule or has_logged)
        return is_stock_run and has_stock_parts(self._model)

    def _judge(self, watch: Watch, *logged: Logged) -> None:
        del self._unjudged[watch]
        seen = [Logged(key, level=level) for level, keys in self._keys.items() for key in keys]
        absent = _NOT_LOGGED
        if watch.key.startswith("val_"):
            # For `val_loss` the nearest key would be the training loss, which is a bad hint.
            seen = [it for it in seen if it.key.startswith("val_")]
            absent = _NOT_LOGGED if self._validates else _NO_VALIDATION
        for fault in judge_monitor(watch, [*logged, *seen], absent=absent).faults:
            self._book.report(fault, "The run goes on.")


def _level_of(callback: Callback) -> Level:
    return "epoch" if getattr(callback, "save_freq", "epoch") == "epoch" else "step"


def _is_keras_monitor(callback: Callback) -> bool:
    """A subclass with methods of its own is the user's: it may give `monitor` another meaning."""
    if not isinstance(callback, _MONITORS):
        return False
    bases = [base for base in type(callback).__mro__[:-1] if not is_stock(base)]
    methods = {name for base in bases for name, value in vars(base).items() if callable(value)}
    return methods <= {"__init__"}
