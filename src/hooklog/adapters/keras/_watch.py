"""Monitors that cannot be satisfied, reported as soon as that is certain."""

from collections.abc import Collection
from typing import Any

from keras.callbacks import Callback

from hooklog._logbook.book import Logbook
from hooklog._logbook.record import Level
from hooklog.adapters._monitors import MonitorError
from hooklog.adapters._shared import declared, report
from hooklog.adapters._source import ANY, Source
from hooklog.adapters.keras import _internals
from hooklog.adapters.keras._callbacks import adds_rate, decides, is_keras

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_STEPS = ("train_step", "test_step", "compute_metrics", "get_metrics_result")


class Watch:
    """A key that has not come may come in a later epoch, unless no code in the run can name it."""

    def __init__(
        self, book: Logbook, callbacks: list[Callback], model: Any, source: Source
    ) -> None:
        self._book = book
        self._waiting = [callback for callback in callbacks if decides(callback)]
        self._seen: dict[Level, set[str]] = {"step": set(), "epoch": set()}
        self._epochs: list[int] = []
        if self._waiting:
            steps = [getattr(model, name) for name in _STEPS]
            self._usage = source.usage(
                *(getattr(callback, hook) for callback in callbacks for hook in _HOOKS),
                *(getattr(callback, "schedule", None) for callback in callbacks),
                *steps,
                *_internals.code_in_steps(model),
            )
            if self._usage.unsure or self._usage.modules:
                self._usage.give_up()
            self._returned = source.usage(*steps).strings
            self._has_own_steps = not all(map(is_keras, steps))
            self._validates = _internals.will_validate()
            self._adds_rate = any(map(adds_rate, callbacks))
            self._first_batch: set[str] | None = None

    def after_batch(self, logs: Collection[str]) -> None:
        """`logs` are Keras's own, which are the same in each batch and at the epoch's end."""
        if self._waiting and self._first_batch is None:
            self._first_batch = set(logs)
            self._check()

    def after_epoch(self, epoch: int, logs: Collection[str]) -> None:
        if self._waiting and self._first_batch is not None:
            self._epochs.append(epoch)
            self._seen["epoch"].update(logs)
            self._check()

    def after_fit(self) -> None:
        """A resumed run has not seen the earlier epochs, which may have had the key."""
        for callback in self._waiting if 0 in self._epochs else ():
            started = getattr(callback, "start_from_epoch", 0) <= self._epochs[-1]
            if started and _level(callback) == "epoch":
                self._report(callback, "which no epoch has logged")

    def _check(self) -> None:
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            key, level = callback.monitor, _level(callback)
            if key in self._keys(level):
                continue
            if self._may_come(key, level):
                self._waiting.append(callback)
            elif level == "step":
                self._report(callback, "which no training batch logs (its save_freq is in batches)")
            elif key.startswith("val_") and not self._validates:
                self._report(callback, "but no epoch of this fit() has a validation")
            elif f"{key}_epoch" in self._keys(level):
                self._report(callback, f"which is logged at both levels, and so is `{key}_epoch`")
            elif key in self._keys("step"):
                self._report(callback, "which is logged at each step only (pass on_epoch=True)")
            else:
                self._report(callback, "which nothing in this run logs")

    def _keys(self, level: Level) -> set[str]:
        """Those that are sure to come."""
        keys = self._seen[level] | (self._first_batch or set())
        keys.update(key for key in declared(self._book, "train", level).values() if key)
        if level == "epoch" and self._validates:
            of_validation = {key for key in declared(self._book, "val", level).values() if key}
            keys.update(f"val_{key.removeprefix('val_')}" for key in of_validation)
            if not self._has_own_steps:
                keys.update(f"val_{key}" for key in self._first_batch or ())
        return keys

    def _may_come(self, key: str, level: Level) -> bool:
        if self._usage.stored & {ANY, key} or key in self._returned:
            return True
        if level == "epoch" and self._adds_rate and key.startswith("learning_rate"):
            return True
        if self._may_be_logged(key, "train", level):
            return True
        if level == "step" or not self._validates or not key.startswith("val_"):
            return False
        bare = key.removeprefix("val_")
        validated = any(
            seen.removeprefix("val_") in (self._first_batch or ()) and seen.startswith("val_")
            for seen in self._seen["epoch"]
        )
        if bare in self._returned or (self._has_own_steps and not validated):
            return True
        return any(self._may_be_logged(name, "val", level) for name in (key, bare))

    def _may_be_logged(self, key: str, stage: str, level: Level) -> bool:
        """A name that has been logged keeps its options, and so cannot turn into another key."""
        names = {key, key.removesuffix(f"_{level}")} - declared(self._book, stage, level).keys()
        return bool(names and self._usage.logged & {ANY, *names})

    def _report(self, callback: Callback, why: str) -> None:
        spelled = {key for key in self._usage.stored | self._usage.logged if key}
        logged = {
            name for stage in ("train", "val") for name in declared(self._book, stage, "step")
        }
        known = (self._keys(_level(callback)) | (spelled - logged)) - {callback.monitor}
        error = MonitorError(type(callback).__name__, callback.monitor, known, why)
        report(self._book, error, "The run goes on.")


def _level(callback: Callback) -> Level:
    return "epoch" if getattr(callback, "save_freq", "epoch") == "epoch" else "step"
