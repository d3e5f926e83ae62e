"""When the monitors of a fit decide, and whether a key comes in time for them.

Preflight works out from the source when a key comes, and the dry run observes it.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from hooklog._check.finding import Finding
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.readers.live import is_library
from hooklog._preflight.monitor import LiveMonitor

SUFFIX = re.compile(LIGHTNING.monitors.suffix)
_COUNTERS = ("epoch", "step")  # a checkpoint callback supplies these itself
_SOON = 1e-9  # a share of an epoch that is less than any batch


class Moment(IntEnum):
    """What has just ended. Where several end together, they do so in this order."""

    STEP = 0
    VALIDATION = 1
    EPOCH = 2


class Arrival(NamedTuple):
    """When monitors first see a key, and whether it holds one batch's value only."""

    moment: Moment
    epoch: int = 0
    last_batch: bool = False


@dataclass(frozen=True)
class FitMonitor(LiveMonitor):
    """A part of a fit that reads its key from `callback_metrics`."""

    first: tuple[float, Moment] | None = None  # the epochs until it needs the key, if known
    each_epoch: bool = False  # it means the value of a whole epoch

    def hidden(
        self, names: Collection[str], logger_keys: Collection[str], step_keys: Collection[str]
    ) -> Finding | None:
        """The finding for a key that is logged, but not among the `names` that monitors see.

        `logger_keys` are given straight to a logger, and `step_keys` are of a validation step.
        """
        stem = SUFFIX.sub("", self.key)
        if stem in {SUFFIX.sub("", key) for key in step_keys}:
            epoch_key = self.key.replace(stem, stem.removesuffix("_step"))
            return self.fault(
                "which is a step value of the validation. Those reach the loggers only.",
                f"Log it with on_epoch=True, and use `{epoch_key}`.",
            )
        if self.key in logger_keys:
            return self.fault(
                "which is given straight to the logger, where no monitor sees it.",
                f"Log it with self.log({self.key!r}, value), which reaches the logger too.",
            )
        if meant := sorted(f"`{name}`" for name in names if SUFFIX.sub("", name) == stem):
            return self.fault(
                "which has the wrong suffix: Lightning adds `/dataloader_idx_N`, counting from 0, "
                "only when there are several validation loaders.",
                f"Use {' or '.join(meant)}.",
            )
        return None

    def last_batch_only(self) -> Finding:
        """The finding for an epoch's decision on the value of one step."""
        why = "which is logged for each step only: it sees the last batch, not the mean."
        fix = f"Log it with on_epoch=True, and monitor `{self.key.removesuffix('_step')}_epoch`."
        return self.fault(why, fix, certain=False, code="HL007")


class Schedule:
    """The monitors and the validations of a fit, as the trainer's settings stand now."""

    def __init__(self, trainer: Any, package: Any) -> None:
        self._max_epochs = math.inf if trainer.max_epochs in (-1, None) else trainer.max_epochs
        # With `max_steps`, a run may end in any epoch.
        self._sure_epochs = self._max_epochs if trainer.max_steps == -1 else 1
        self._is_fresh = trainer.ckpt_path is None and trainer.current_epoch == 0
        self._interval = interval = _validation_interval(trainer)
        # The epochs until the first validation, at the least.
        self._first_validation = (trainer.check_val_every_n_epoch or 1) - 1 + (interval or _SOON)
        self.why_no_validation = _why_no_validation(trainer)
        self.validates = trainer.enable_validation and self._first_validation <= self._max_epochs
        self.monitors = [it for it in self._monitors(trainer, package) if isinstance(it.key, str)]

    def judge(self, monitor: FitMonitor, arrival: Arrival) -> Finding | None:
        """The fault, if any, of a monitor whose key does come."""
        is_of_validation = arrival.moment is Moment.VALIDATION
        if is_of_validation and self.why_no_validation:
            why = f"which only validation logs, but {self.why_no_validation}."
            return monitor.fault(why, "Give the run a validation, or monitor a training key.")
        if monitor.first and monitor.first < (self._epochs_until(arrival), arrival.moment):
            return monitor.fault(*_why_too_late(arrival), certain=self._is_fresh)
        if is_of_validation and not self.validates:
            why = "which only validation logs, but the run ends before its first validation."
            return monitor.fault(why, "Validate more often, or train for longer.", certain=False)
        return monitor.last_batch_only() if arrival.last_batch and monitor.each_epoch else None

    def _epochs_until(self, arrival: Arrival) -> float:
        if arrival.moment is Moment.STEP:
            return _SOON  # a real epoch has many more steps than an observed one
        if arrival.moment is Moment.VALIDATION:
            return float(max(self._first_validation, arrival.epoch + _SOON))
        return arrival.epoch + 1

    def _after_validation(self) -> tuple[float, Moment] | None:
        is_known = self.validates and self._interval
        return (self._first_validation, Moment.VALIDATION) if is_known else None

    def _monitors(self, trainer: Any, package: Any) -> Iterator[FitMonitor]:
        yield from (self._early_stopping(trainer, it) for it in trainer.early_stopping_callbacks)
        yield from self._checkpoints(trainer, package.callbacks.ModelCheckpoint)
        yield from self._schedulers(trainer, package.callbacks.GradientAccumulationScheduler)

    def _early_stopping(self, trainer: Any, callback: Any) -> FitMonitor:
        strict = callback.strict and _is_stock(callback)
        monitor = FitMonitor(type(callback).__name__, callback.monitor, strict)
        if callback._check_on_train_epoch_end:
            return replace(monitor, first=(1, Moment.EPOCH), each_epoch=True)
        monitor = replace(monitor, strict=strict and self.validates, first=self._after_validation())
        return replace(monitor, each_epoch=_validates_once_an_epoch(trainer))

    def _checkpoints(self, trainer: Any, model_checkpoint: type[Any]) -> Iterator[FitMonitor]:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, model_checkpoint) and callback.save_top_k != 0:
                if saves_on_a_schedule(callback) and callback.monitor not in _COUNTERS:
                    yield self._checkpoint(trainer, callback)
                # Lightning writes 0 for a key of the file's name that it does not find.
                for key in dict.fromkeys(re.findall(r"\{(.*?)[:}]", callback.filename or "")):
                    if key not in (*_COUNTERS, callback.monitor):
                        watcher = f"{type(callback).__name__}'s filename"
                        yield FitMonitor(watcher, key, strict=False, verb="uses")

    def _checkpoint(self, trainer: Any, callback: Any) -> FitMonitor:
        epochs = callback.every_n_epochs
        # Without a validation Lightning does not raise, and `save_last` still saves.
        may_do_without = trainer.limit_val_batches == 0 or callback.save_last
        is_needed = trainer.enable_validation or not may_do_without
        return FitMonitor(
            type(callback).__name__,
            callback.monitor,
            strict=_is_stock(callback) and epochs <= self._sure_epochs and is_needed,
            first=self._first_save(epochs, callback._should_save_on_train_epoch_end(trainer)),
            each_epoch=callback.save_top_k > 0 and epochs > 0 and _validates_once_an_epoch(trainer),
        )

    def _first_save(self, epochs: int, at_epoch_end: bool) -> tuple[float, Moment] | None:
        """Until a validation has run, a checkpoint callback only warns of a missing key."""
        if not at_epoch_end:
            return self._after_validation() if epochs == 1 else None
        is_validated = self.validates and self._first_validation <= epochs
        return (epochs, Moment.EPOCH) if is_validated else None

    def _schedulers(self, trainer: Any, accumulation_scheduler: type[Any]) -> Iterator[FitMonitor]:
        for config in trainer.lr_scheduler_configs:
            if not (config.reduce_on_plateau and trainer.lightning_module.automatic_optimization):
                continue
            monitor = FitMonitor("The plateau scheduler", config.monitor, strict=False)
            if config.interval == "epoch":
                strict = config.strict and config.frequency <= self._sure_epochs
                first = (config.frequency, Moment.EPOCH)
                monitor = replace(monitor, strict=strict, first=first, each_epoch=True)
            elif _has_even_steps(trainer, accumulation_scheduler):
                # It decides after a batch that ends an accumulation, and after its validation.
                batches = math.lcm(config.frequency, trainer.accumulate_grad_batches)
                epochs = batches / trainer.num_training_batches
                strict = config.strict and epochs <= 1
                monitor = replace(monitor, strict=strict, first=(epochs, Moment.VALIDATION))
            yield monitor


def saves_on_a_schedule(checkpoint: Any) -> bool:
    """Whether it is a ModelCheckpoint that saves by epochs, steps or the clock."""
    triggers = ("_every_n_epochs", "_every_n_train_steps", "_train_time_interval")
    return any(getattr(checkpoint, name, None) for name in triggers)


def visible_keys(trainer: Any) -> list[str]:
    """The keys that monitors can see now. The public property would reduce the open epoch."""
    return list(trainer._logger_connector._callback_metrics)


def _why_too_late(arrival: Arrival) -> tuple[str, str]:
    if arrival.epoch:
        return (
            "but it decides in the first epoch, in which the key was not seen.",
            "Log the key from the first epoch on.",
        )
    if arrival.moment is Moment.VALIDATION:
        return (
            "which only validation logs, but it decides before the first validation.",
            "Validate more often, or let it decide less often (a scheduler's `frequency`).",
        )
    return (
        "which comes when a training epoch ends, but it decides before the first epoch has ended.",
        "Monitor a validation key, or let it decide when a training epoch ends.",
    )


def _validation_interval(trainer: Any) -> float:
    """In epochs. It is 0 if it goes by the clock, or the loader has no length or is not set up."""
    by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
    batches = getattr(trainer, "val_check_batch", None) or 0
    is_known = not by_clock and batches < math.inf and trainer.num_training_batches
    return float(batches / trainer.num_training_batches) if is_known else 0


def _has_even_steps(trainer: Any, accumulation_scheduler: type[Any]) -> bool:
    """Whether the numbers of batches in an epoch and in an optimizer step are known."""
    return 0 < trainer.num_training_batches < math.inf and all(
        callback.scheduling == {0: trainer.accumulate_grad_batches}
        for callback in trainer.callbacks
        if isinstance(callback, accumulation_scheduler)
    )


def _why_no_validation(trainer: Any) -> str | None:
    if trainer.enable_validation:
        return None
    if trainer.limit_val_batches == 0:
        return "`limit_val_batches` is 0"
    return "there is no validation loader"


def _validates_once_an_epoch(trainer: Any) -> bool:
    interval = getattr(trainer, "val_check_interval", None)  # unset where it is a time
    return isinstance(interval, float) and interval == 1


def _is_stock(callback: Any) -> bool:
    """Whether it has Lightning's own methods. A subclass may find its value anywhere."""
    return not any(
        callable(method) and name != "__init__"
        for base in type(callback).__mro__
        if not is_library(base)
        for name, method in vars(base).items()
    )
