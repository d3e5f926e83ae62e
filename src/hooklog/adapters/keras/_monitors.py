"""The keys that monitors need, and the error for one that does not come."""

from collections.abc import Collection
from string import Formatter

from keras import Model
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
_MODEL_STEPS = ("train_step", "test_step", "compute_metrics", "get_metrics_result")
_NOT_LOGGED = Obstacle(
    "which nothing in this run logs", "Monitor a key that is logged, or log this one."
)
_NO_VALIDATION = Obstacle(
    "but no epoch of this fit() has a validation", "Validate, or monitor a key of the training."
)


def watch_of(callback: Callback, hook: str) -> Watch | None:
    """Return what a callback decides on in `hook`, if it declares a `monitor`."""
    key = getattr(callback, "monitor", None)
    if not isinstance(key, str):
        return None
    level = _level_of(callback)
    if hook != _DECIDES_IN[level] or not getattr(callback, "save_best_only", True):
        return None
    return Watch(type(callback).__name__, key, getattr(callback, "mode", None), level=level)


def keys_needed(callback: Callback, hook: str) -> list[str]:
    """Return the keys that one of Keras's own monitors or checkpoints reads in `hook`."""
    if not _is_keras_monitor(callback) or hook != _DECIDES_IN[_level_of(callback)]:
        return []
    file_name = str(getattr(callback, "filepath", ""))
    fields = [field for _, field, _, _ in Formatter().parse(file_name)]
    keys = [field for field in fields if field and field not in ("epoch", "batch")]
    if watch := watch_of(callback, hook):
        keys.append(watch.key)
    return keys


class MonitorCheck:
    """Reports those of Keras's monitors in one fit whose key cannot come, once that is certain.

    A user's code may add any key in any epoch, so with such code only the end of the fit is proof.
    """

    def __init__(
        self, book: AdapterLogbook, callbacks: list[Callback], model: Model, *, validates: bool
    ) -> None:
        self._book = book
        self._model = model
        self._validates = validates
        self._seen_keys: dict[Level, set[str]] = {"step": set(), "epoch": set()}
        self._seen_epochs: set[int] = set()
        self._unjudged: dict[Watch, int] = {}  # each with the first epoch in which it decides
        for monitor in filter(_is_keras_monitor, callbacks):
            hook = _DECIDES_IN[_level_of(monitor)]
            if (watch := watch_of(monitor, hook)) and is_stock(getattr(monitor, hook)):
                self._unjudged[watch] = getattr(monitor, "start_from_epoch", 0)
        methods = [getattr(callback, hook) for callback in callbacks for hook in _HOOKS]
        methods += [getattr(model, step) for step in _MODEL_STEPS]
        self._only_keras_fills_logs = all(map(is_stock, methods))
        self._has_schedule = any(
            isinstance(callback, stock.LearningRateScheduler) for callback in callbacks
        )
        # Opposite modes show at once, and so do the keys that no validation will provide.
        watches = list(self._unjudged)
        for watch in watches:
            for fault in judge_monitor(watch, [Logged(watch.key)], watches).faults:
                book.warn(str(fault))
            if self._only_keras_fills_logs and watch.key.startswith("val_"):
                if not validates:
                    self._judge(watch)
                elif watch.level == "step":
                    self._judge(watch, Logged(watch.key, level="epoch"))

    def after_batch(self, logs: Collection[str]) -> None:
        """Note a batch's keys. Where all code is Keras's, the first batch shows all there are."""
        is_first = not self._seen_keys["step"]
        self._seen_keys["step"].update(logs)
        if not is_first or not self._unjudged or self._has_schedule:
            return
        has_logged = self._book.declared("train", "epoch")
        if not has_logged and self._only_keras_fills_logs and has_stock_parts(self._model):
            self._seen_keys["epoch"].update(logs)
            if self._validates:
                self._seen_keys["epoch"].update(f"val_{key}" for key in logs)
            for watch in list(self._unjudged):
                if not watch.key.startswith("learning_rate"):
                    self._judge(watch)

    def after_epoch(self, epoch: int, logs: Collection[str]) -> None:
        """Note an epoch's keys, and report the names that are logged for steps."""
        self._seen_epochs.add(epoch)
        self._seen_keys["epoch"].update(logs)
        epoch_key_of_name = self._book.declared("train", "epoch")
        for watch in list(self._unjudged):
            if watch.level != "epoch" or watch.key not in epoch_key_of_name:
                continue
            epoch_key = epoch_key_of_name[watch.key]
            if epoch_key is None:
                self._judge(watch, Logged(watch.key, level="step"))
            elif epoch_key != watch.key:  # logged at both levels, so with a suffix
                self._judge(watch, Logged(epoch_key, level="epoch"))

    def after_fit(self) -> None:
        """Report the keys that never came. A resumed fit has not seen the earlier epochs."""
        for watch, first_epoch in list(self._unjudged.items()):
            if self._seen_epochs >= {0, first_epoch}:
                self._judge(watch)

    def _judge(self, watch: Watch, *logged: Logged) -> None:
        """Report the faults of `watch`, given the keys that have been seen and those `logged`."""
        del self._unjudged[watch]
        seen = [Logged(key, level=level) for level, keys in self._seen_keys.items() for key in keys]
        absent = _NOT_LOGGED
        if watch.key.startswith("val_"):
            # For `val_loss` the nearest key would be the training loss, which is a bad hint.
            seen = [entry for entry in seen if entry.key.startswith("val_")]
            absent = _NOT_LOGGED if self._validates else _NO_VALIDATION
        for fault in judge_monitor(watch, [*logged, *seen], absent=absent).faults:
            self._book.report(fault, "The run goes on.")


def _level_of(callback: Callback) -> Level:
    return "epoch" if getattr(callback, "save_freq", "epoch") == "epoch" else "step"


def _is_keras_monitor(callback: Callback) -> bool:
    """Return False also for a subclass with methods, which may give `monitor` another meaning."""
    if not isinstance(callback, _MONITORS):
        return False
    bases = [base for base in type(callback).__mro__[:-1] if not is_stock(base)]
    methods = {name for base in bases for name, value in vars(base).items() if callable(value)}
    return methods <= {"__init__"}
