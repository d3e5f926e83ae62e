"""Cuts Keras's loops short, and observes `logs` and the monitors."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from string import Formatter
from typing import Any

from hooklog._dry_run.patching import Function, overridden, refuse_if_older, rewrite, wrap
from hooklog._dry_run.session import Fault, Monitor, Run, Session

_PATHS = {
    "BackupAndRestore": "backup_dir",
    "CSVLogger": "filename",
    "ModelCheckpoint": "filepath",
    "OrbaxCheckpoint": "directory",
    "TensorBoard": "log_dir",
}
_LEVELS = {"on_train_batch_end": "step", "on_epoch_end": "epoch"}


def patch_saving(session: Session, saving: Any) -> None:
    """Save models in the temporary folder, and load them from there again."""
    for name in ("save_model", "save_weights"):
        rewrite(saving, name, filepath=session.to_write)
    for name in ("load_model", "load_weights"):
        rewrite(saving, name, filepath=session.to_read)


def patch(session: Session, keras: Any) -> None:
    """Observe `fit`, and cut `evaluate` too. `predict` stays whole: callers need each row."""
    if refuse_if_older(keras, "3.11", keras.Model):
        return
    for name, parameter in _PATHS.items():
        if hasattr(keras.callbacks, name):
            rewrite(getattr(keras.callbacks, name), "__init__", **{parameter: session.to_write})
    keras.callbacks.RemoteMonitor.on_epoch_end = keras.callbacks.Callback.on_epoch_end
    iterator = keras.src.trainers.epoch_iterator.EpochIterator

    @wrap(iterator, "_enumerate_iterator")
    def batches(original: Function, self: Any) -> Any:
        return islice(original(self), self.most_batches)

    @wrap(iterator, "__init__")
    def init(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        self.most_batches = iterator.next_limit
        original(self, *args, **kwargs)

    iterator.next_limit = session.batches

    @wrap(keras.Model, "predict")
    def predict(original: Function, *args: Any, **kwargs: Any) -> Any:
        with overridden(iterator, next_limit=None):
            return original(*args, **kwargs)

    @wrap(keras.Model, "fit")
    def fit(original: Function, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        with session.observe("Keras", "fit", args[0]) as run, ExitStack() as undo:
            observer = _Observer(run, dict(call.arguments))
            observer.attach(keras, call.arguments, undo)
            last = call.arguments["initial_epoch"] + session.epochs
            call.arguments.update(epochs=min(call.arguments["epochs"], last), validation_freq=1)
            history = original(*call.args, **call.kwargs)
            observer.judge_monitors()
            return history


class _Observer:
    """Looks at `logs` before and after each callback of one `fit`."""

    def __init__(self, run: Run, real: dict[str, Any]) -> None:
        self.run, self.real = run, real
        self.callbacks = list(_flatten(real["callbacks"]))
        self.received: set[tuple[int, str]] = set()  # a callback's id, and a key that it got

    def attach(self, keras: Any, arguments: dict[str, Any], undo: ExitStack) -> None:
        """Add a callback that counts, and stand between Keras and each callback."""
        counter = keras.callbacks.LambdaCallback(
            on_epoch_begin=self._count_epoch, on_train_batch_begin=self._count_step
        )
        given = arguments["callbacks"]
        if isinstance(given, keras.callbacks.CallbackList):
            undo.enter_context(overridden(given, callbacks=[*given.callbacks, counter]))
        else:
            arguments["callbacks"] = [*keras.tree.flatten(given or []), counter]
        for callback in (*self.callbacks, counter):
            spies = {
                hook: partial(self._call, callback, hook, getattr(callback, hook))
                for hook in _LEVELS
            }
            if _hook_of(callback) == "on_train_batch_end":  # so that its file exists afterwards
                undo.enter_context(overridden(callback, save_freq=1))
            undo.enter_context(overridden(callback, **spies))

    def judge_monitors(self) -> None:
        """Hold each monitor against the keys that came, and against the real schedule."""
        for callback in self.callbacks:
            for verb, key in _needs(callback):
                watcher = type(callback).__name__
                fed = (id(callback), key) in self.received
                self.run.monitors.append(Monitor(watcher, key, self.run.find(key) if fed else None))
                if fault := self._fault(callback, f"{watcher} {verb}", key):
                    self.run.add_fault(fault)

    def _count_epoch(self, *_: object, **__: object) -> None:
        self.run.epochs += 1

    def _count_step(self, *_: object, **__: object) -> None:
        self.run.steps += 1

    def _call(self, callback: Any, hook: str, method: Function, at: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        level, before = _LEVELS[hook], set(logs)
        self._add_own_keys(logs, level)
        needs = {key for _, key in _needs(callback)} if hook == _hook_of(callback) else set()
        self.received.update((id(callback), key) for key in needs & before)
        # Without its key, Keras's own callback may raise and so hide the other faults.
        if needs <= before or not type(callback).__module__.startswith("keras."):
            method(at, logs)
        self.run.add_keys([key for key in logs if key not in before], hook, "train", level)

    def _add_own_keys(self, logs: dict[str, Any], level: str) -> None:
        """Note the keys that no callback has added: the model's own."""
        known = self._names(level)
        for key in [key for key in logs if key not in known]:
            origin = (
                ("test_step", "val") if str(key).startswith("val_") else ("train_step", "train")
            )
            self.run.add_keys([key], *origin, level)

    def _names(self, level: str) -> set[str]:
        return {key.key for key in self.run.keys if key.level == level}

    def _fault(self, callback: Any, subject: str, key: str) -> Fault | None:
        if (id(callback), key) in self.received:
            return self._too_rare(subject, key) if key.startswith("val_") else None
        names = self._names(_LEVELS[_hook_of(callback)])
        if key in names:
            message = f"{subject} `{key}`, which a later callback of the list adds to `logs`."
            return Fault("HL006", message, "List the callback that adds the key first.")
        if self.run.find(key):
            message = f"{subject} `{key}`, which is not in `logs` in `{_hook_of(callback)}`."
            fix = 'Add the key to `logs` in `on_epoch_end`, and leave `save_freq` at "epoch".'
            return Fault("HL006", message, fix)
        fault = self.run.not_seen(subject, key, names)
        validates = self.real["validation_data"] is not None or self.real["validation_split"]
        if key.startswith("val_") and not validates:
            return replace(fault, fix="Pass `validation_data` or `validation_split` to fit().")
        return fault

    def _too_rare(self, subject: str, key: str) -> Fault | None:
        """The dry run validates in each epoch, which the real run need not."""
        every, first, last = (self.real[n] for n in ("validation_freq", "initial_epoch", "epochs"))
        if isinstance(every, int):
            validations = last // every - first // every
        else:
            validations = len({epoch for epoch in every if first < epoch <= last})
        if validations == last - first:
            return None
        message = (
            f"{subject} `{key}`, which only validation gives, and `validation_freq` leaves it "
            f"out of {last - first - validations} of {last - first} epochs."
        )
        is_fatal = not validations or subject.endswith("uses")  # a file's name raises
        fix = "Validate in each epoch, or use a key of the training."
        return Fault("HL006", message, fix, "error" if is_fatal else "warning")


def _flatten(callbacks: Any) -> Iterator[Any]:
    """A `CallbackList` and hooklog's own callback hold others."""
    if isinstance(callbacks, list | tuple):
        for callback in callbacks:
            yield from _flatten(callback)
    elif hasattr(callbacks, "callbacks"):
        yield from _flatten(callbacks.callbacks)
    elif callbacks is not None:
        yield callbacks


def _hook_of(callback: Any) -> str:
    """The hook in which a callback decides."""
    by_batch = hasattr(callback, "save_best_only") and callback.save_freq != "epoch"
    return "on_train_batch_end" if by_batch else "on_epoch_end"


def _needs(callback: Any) -> Iterator[tuple[str, str]]:
    """Each key that a callback reads from `logs`, after the words for that in a message."""
    monitor = getattr(callback, "monitor", None)
    if isinstance(monitor, str) and getattr(callback, "save_best_only", True):
        yield "monitors", monitor
    if hasattr(callback, "save_best_only"):
        for _, key, _, _ in Formatter().parse(str(getattr(callback, "filepath", ""))):
            if key and key not in ("epoch", "batch"):
                yield "has a `filepath` that uses", key
