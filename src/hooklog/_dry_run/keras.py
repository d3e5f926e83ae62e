"""Cuts Keras's loops short, and observes `logs` and the monitors."""

import inspect
from collections.abc import Iterator
from functools import partial
from itertools import islice
from string import Formatter
from typing import Any
from unittest import mock

from hooklog._core.monitors import Logged, Obstacle, Watch
from hooklog._dry_run.observer import NOT_SEEN, Observer, catch_refusals, refuse_if_older
from hooklog._dry_run.patching import Function, intercept
from hooklog._dry_run.session import Session

_LEVELS = {"on_train_batch_end": "step", "on_epoch_end": "epoch"}


def patch(session: Session, keras: Any) -> None:
    """Cut `fit` and `evaluate`, and observe `fit`."""
    if refuse_if_older(keras, "3.11", keras.Model):
        return
    for name in ("EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau"):
        catch_refusals(session, "Keras", getattr(keras.callbacks, name))
    # Keras's own `max_steps_per_epoch` would split a whole array into that many huge batches.
    iterator = keras.src.trainers.epoch_iterator.EpochIterator
    iterator.max_batches = session.batches

    @intercept(iterator, "_enumerate_iterator")
    def batches(original: Function, self: Any) -> Any:
        return islice(original(self), self.max_batches)

    @intercept(keras.Model, "predict")
    def predict(original: Function, *args: Any, **kwargs: Any) -> Any:
        """A prediction is not cut, since its caller needs a row for each sample."""
        with mock.patch.object(iterator, "max_batches", None):
            return original(*args, **kwargs)

    @intercept(keras.Model, "fit")
    def fit(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(model, *args, **kwargs)
        call.apply_defaults()
        real = dict(call.arguments)
        with _KerasObserver(session, model, real) as observer:
            counter = keras.callbacks.LambdaCallback(
                # BackupAndRestore would go on at an epoch that is past the dry run's last.
                on_train_begin=lambda _: setattr(model, "_initial_epoch", None),
                on_epoch_begin=observer.start_epoch,
                on_train_batch_begin=observer.count_step,
            )
            callbacks = [*keras.tree.flatten(real["callbacks"] or []), counter]
            observer.watch(callbacks)
            epochs = min(real["epochs"], real["initial_epoch"] + session.epochs)
            call.arguments.update(callbacks=callbacks, epochs=epochs, validation_freq=1)
            history = original(*call.args, **call.kwargs)
            observer.judge(callbacks)
            return history


class _KerasObserver(Observer):
    """Looks at `logs` before and after each callback of a `fit` with the `real` arguments."""

    def __init__(self, session: Session, model: Any, real: dict[str, Any]) -> None:
        super().__init__(session, "Keras", "fit", type(model).__name__)
        self._real = real
        self._received: set[tuple[int, str]] = set()  # a callback's id, and a key that it got
        self._names: dict[str, set[str]] = {hook: set() for hook in _LEVELS}  # all that `logs` had

    def watch(self, callbacks: list[Any]) -> None:
        """Have each callback's hooks go through `_call`."""
        for callback in _unpack(callbacks):
            for hook in _LEVELS:
                spy = partial(self._call, callback, hook, getattr(callback, hook))
                self.override(callback, **{hook: spy})
            if _hook_of(callback) == "on_train_batch_end":  # so that its file exists afterwards
                self.override(callback, save_freq=1)

    def judge(self, callbacks: list[Any]) -> None:
        """Judge each monitor by the keys that it received, and by the real schedule."""
        pairs = [(owner, watch) for owner in _unpack(callbacks) for watch in _monitors_of(owner)]
        watches = [watch for _, watch in pairs]
        for callback, watch in pairs:
            hook = _hook_of(callback)
            logged = [Logged(key) for key in self._names[hook] - {watch.key}]
            seen = self.keys[watch.key] if (id(callback), watch.key) in self._received else None
            if watch.key in self.keys:
                obstacle = self._too_rare(watch) if seen else self._not_received(watch, hook)
                logged.append(Logged(watch.key, obstacle=obstacle))
            self.add_monitor(watch, logged, watches, seen, self._why_absent(watch))

    def _call(self, callback: Any, hook: str, method: Function, at: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        self._add_new_keys(logs, hook, by_callback=False)
        needs = {watch.key for watch in _monitors_of(callback) if hook == _hook_of(callback)}
        self._received.update((id(callback), key) for key in needs if key in logs)
        # Without its key, Keras's own callback may raise and so hide the other faults.
        if needs <= set(logs) or not type(callback).__module__.startswith("keras."):
            try:
                method(at, logs)
            except ValueError as error:
                if not self.add_refusal(error):
                    raise
        self._add_new_keys(logs, hook, by_callback=True)

    def _add_new_keys(self, logs: dict[str, Any], hook: str, by_callback: bool) -> None:
        for key in [key for key in logs if key not in self._names[hook]]:
            if by_callback:
                self.add_keys([key], hook, "train", _LEVELS[hook])
            elif str(key).startswith("val_"):
                self.add_keys([key], "test_step", "val", _LEVELS[hook])
            else:
                self.add_keys([key], "train_step", "train", _LEVELS[hook])
        self._names[hook].update(logs)

    def _why_absent(self, watch: Watch) -> Obstacle:
        validates = self._real["validation_data"] is not None or self._real["validation_split"]
        if validates or not watch.key.startswith("val_"):
            return NOT_SEEN
        return NOT_SEEN._replace(fix="Pass `validation_data` or `validation_split` to fit().")

    def _not_received(self, watch: Watch, hook: str) -> Obstacle:
        if watch.key in self._names[hook]:
            why = "which a later callback in the list adds to `logs`"
            return Obstacle(why, "List the callback that adds the key first.")
        fix = 'Add the key to `logs` in `on_epoch_end`, and leave `save_freq` at "epoch".'
        return Obstacle(f"which is not in `logs` in `{hook}`", fix)

    def _too_rare(self, watch: Watch) -> Obstacle | None:
        """The obstacle to a validation key, if the real run does not validate in each epoch."""
        every = self._real["validation_freq"]
        first, last = self._real["initial_epoch"], self._real["epochs"]
        if isinstance(every, int):
            validations = last // every - first // every
        else:
            validations = len({epoch for epoch in every if first < epoch <= last})
        if validations == last - first or not watch.key.startswith("val_"):
            return None
        return Obstacle(
            "which only validation gives, but `validation_freq` leaves it out of "
            f"{last - first - validations} of {last - first} epochs",
            "Validate in each epoch, or use a training key.",
            certain=not validations or watch.verb != "monitors",  # a file's name raises
        )


def _unpack(callbacks: list[Any]) -> Iterator[Any]:
    """Each callback, with a `CallbackList` or a `HookLog` replaced by those that it holds."""
    for callback in callbacks:
        yield from _unpack(callback.callbacks) if hasattr(callback, "callbacks") else [callback]


def _hook_of(callback: Any) -> str:
    """The hook in which a callback decides."""
    by_batch = hasattr(callback, "save_best_only") and callback.save_freq != "epoch"
    return "on_train_batch_end" if by_batch else "on_epoch_end"


def _monitors_of(callback: Any) -> Iterator[Watch]:
    """One for each key that a callback reads from `logs`."""
    name = type(callback).__name__
    key = getattr(callback, "monitor", None)
    if isinstance(key, str) and getattr(callback, "save_best_only", True):
        yield Watch(name, key, getattr(callback, "mode", None))
    if hasattr(callback, "save_best_only"):
        for _, key, _, _ in Formatter().parse(str(getattr(callback, "filepath", ""))):
            if key and key not in ("epoch", "batch"):
                yield Watch(name, key, verb="has a `filepath` that uses")
