"""When the monitors of a fit decide, and whether a key comes in time for them.

Preflight works out from the source when a key comes, and the dry run observes it.
"""

import math
import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from hooklog._check.codes import hl007_last_batch
from hooklog._check.frameworks import LIGHTNING
from hooklog.adapters.lightning._installed import ROOTS

_COUNTERS = ("epoch", "step")  # a checkpoint callback supplies these itself
SUFFIX = re.compile(LIGHTNING.monitors.suffix)
_SOON = 1e-9  # a share of an epoch that is less than any batch


class Moment(IntEnum):
    """What has just ended. Where several end together, they do so in this order."""

    STEP = 0
    VALIDATION = 1
    EPOCH = 2


class Monitor(NamedTuple):
    """A part of the run that reads `key` from `callback_metrics`."""

    watcher: str
    key: str
    strict: bool  # without its key it raises, or never saves
    first: tuple[float, Moment] | None = None  # the epochs until it needs the key, if known
    each_epoch: bool = False
    verb: str = "monitors"

    @property
    def subject(self) -> str:
        return f"{self.watcher} {self.verb}"


class Verdict(NamedTuple):
    """A monitor's fault. A `certain` one spoils the run."""

    code: str
    message: str
    fix: str
    certain: bool


class Schedule:
    """The monitors and the validations of a fit, as the trainer's settings stand now."""

    def __init__(self, trainer: Any, package: Any) -> None:
        self._max_epochs = math.inf if trainer.max_epochs in (-1, None) else trainer.max_epochs
        self._counts_steps = trainer.max_steps != -1
        self._is_fresh = trainer.ckpt_path is None and trainer.current_epoch == 0
        batches = trainer.num_training_batches
        part = _batches_between_validations(trainer) / batches if batches else 0
        self._is_exact = 0 < part < math.inf
        whole = (trainer.check_val_every_n_epoch or 1) - 1
        # The epochs until the first validation, at the least.
        self.first_validation = whole + (part if self._is_exact else _SOON)
        self.why_no_validation = _why_no_validation(trainer)
        self.validates = trainer.enable_validation and self.first_validation <= self._max_epochs
        found = (
            *self._early_stoppings(trainer),
            *self._checkpoints(trainer, package.callbacks.ModelCheckpoint),
            *self._schedulers(trainer, package.callbacks.GradientAccumulationScheduler),
        )
        self.monitors = [monitor for monitor in found if isinstance(monitor.key, str)]

    def too_late(self, monitor: Monitor, epoch: int, moment: Moment) -> Verdict | None:
        """The fault, if any, of a monitor whose key first comes at `moment` of `epoch`."""
        subject = f"{monitor.subject} `{monitor.key}`"
        if moment is Moment.VALIDATION:
            subject += ", which only validation logs"
            if self.why_no_validation:
                fix = "Give the run a validation, or monitor a key of the training."
                message = f"{subject}, and {self.why_no_validation}."
                return Verdict("HL006", message, fix, monitor.strict)
        arrival = {
            Moment.STEP: _SOON,  # a real epoch has many more steps than an observed one
            Moment.VALIDATION: max(self.first_validation, epoch + _SOON),
            Moment.EPOCH: epoch + 1,
        }[moment]
        if monitor.first is not None and monitor.first < (arrival, moment):
            why, fix = _TOO_EARLY[None if epoch else moment]
            return Verdict("HL006", f"{subject}, {why}.", fix, monitor.strict and self._is_fresh)
        if moment is Moment.VALIDATION and not self.validates:
            fix = "Validate more often, or train for longer."
            return Verdict(
                "HL006", f"{subject}, and the run ends before its first one.", fix, False
            )
        return None

    def _after_validation(self) -> tuple[float, Moment] | None:
        is_known = self.validates and self._is_exact
        return (self.first_validation, Moment.VALIDATION) if is_known else None

    def _reaches(self, epochs: float) -> bool:
        return epochs <= (min(1, self._max_epochs) if self._counts_steps else self._max_epochs)

    def _early_stoppings(self, trainer: Any) -> Iterator[Monitor]:
        for callback in trainer.early_stopping_callbacks:
            name, strict = type(callback).__name__, callback.strict and _is_stock(callback)
            if callback._check_on_train_epoch_end:
                yield Monitor(name, callback.monitor, strict, (1, Moment.EPOCH), each_epoch=True)
            else:
                first, each_epoch = self._after_validation(), _validates_once_an_epoch(trainer)
                yield Monitor(name, callback.monitor, strict and self.validates, first, each_epoch)

    def _checkpoints(self, trainer: Any, model_checkpoint: type[Any]) -> Iterator[Monitor]:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, model_checkpoint) and callback.save_top_k != 0:
                if saves_on_a_schedule(callback) and callback.monitor not in _COUNTERS:
                    yield self._checkpoint(trainer, callback)
                # Lightning writes 0 for a key of the file's name that it does not find.
                keys = dict.fromkeys(re.findall(r"\{(.*?)[:}]", callback.filename or ""))
                for key in keys:
                    if key not in (*_COUNTERS, callback.monitor):
                        watcher = f"{type(callback).__name__}'s filename"
                        yield Monitor(watcher, key, strict=False, verb="uses")

    def _checkpoint(self, trainer: Any, callback: Any) -> Monitor:
        epochs = callback.every_n_epochs
        # Without a validation Lightning does not raise, and `save_last` still saves.
        may_do_without = trainer.limit_val_batches == 0 or callback.save_last
        is_needed = trainer.enable_validation or not may_do_without
        strict = _is_stock(callback) and self._reaches(epochs) and is_needed
        first = self._first_save(epochs, callback._should_save_on_train_epoch_end(trainer))
        each_epoch = callback.save_top_k > 0 and epochs > 0 and _validates_once_an_epoch(trainer)
        return Monitor(type(callback).__name__, callback.monitor, strict, first, each_epoch)

    def _first_save(self, epochs: int, at_epoch_end: bool) -> tuple[float, Moment] | None:
        """Until a validation has run, a checkpoint callback only warns of a missing key."""
        if not at_epoch_end:
            return self._after_validation() if epochs == 1 else None
        is_validated = self.validates and self.first_validation <= epochs
        return (epochs, Moment.EPOCH) if is_validated else None

    def _schedulers(self, trainer: Any, accumulation_scheduler: type[Any]) -> Iterator[Monitor]:
        batches, group = trainer.num_training_batches, trainer.accumulate_grad_batches
        is_known = 0 < batches < math.inf and all(
            callback.scheduling == {0: group}
            for callback in trainer.callbacks
            if isinstance(callback, accumulation_scheduler)
        )
        for config in _plateau_configs(trainer):
            monitor = Monitor("The plateau scheduler", config.monitor, strict=False)
            if config.interval == "epoch":
                strict = config.strict and self._reaches(config.frequency)
                first = (config.frequency, Moment.EPOCH)
                monitor = monitor._replace(strict=strict, first=first, each_epoch=True)
            elif is_known:
                # It decides after a batch that ends an accumulation, and after its validation.
                epochs = math.lcm(config.frequency, group) / batches
                strict = config.strict and epochs <= 1 and self._reaches(epochs)
                monitor = monitor._replace(strict=strict, first=(epochs, Moment.VALIDATION))
            yield monitor


_TOO_EARLY: dict[Moment | None, tuple[str, str]] = {
    Moment.VALIDATION: (
        "and it decides before the first validation",
        "Validate more often, or let it decide less often (a scheduler's `frequency`).",
    ),
    Moment.EPOCH: (
        "which comes when a training epoch ends, and it decides before the first one has",
        "Monitor a key of the validation, or let it decide when a training epoch ends.",
    ),
    None: (
        "and it decides in the first epoch, in which the key was not seen",
        "Log the key from the first epoch on.",
    ),
}


def last_batch_only(monitor: Monitor) -> Verdict | None:
    """The fault, if any, of a monitor whose key holds the value of one step."""
    if not monitor.each_epoch:
        return None
    return Verdict("HL007", *hl007_last_batch.text(monitor.watcher, monitor.key), False)


def evaluation_step_only(monitor: Monitor) -> Verdict:
    """The fault of a monitor whose key is a step value of the validation."""
    return Verdict(
        "HL006",
        f"{monitor.subject} `{monitor.key}`, which is a step value of the validation. Those "
        "reach the loggers only.",
        f"Log it with on_epoch=True, and use `{monitor.key.removesuffix('_step')}`.",
        monitor.strict,
    )


def sent_to_logger(monitor: Monitor) -> Verdict:
    """The fault of a monitor whose key is given to a logger, and not to `self.log`."""
    return Verdict(
        "HL006",
        f"{monitor.subject} `{monitor.key}`, which is given straight to the logger, where no "
        "monitor sees it.",
        f"Log it with self.log({monitor.key!r}, value), which reaches the logger too.",
        monitor.strict,
    )


def wrong_suffix(monitor: Monitor, known: Iterable[str]) -> Verdict | None:
    """The fault, if any, of a monitor whose key differs from a known one in the loader's suffix."""
    stem = SUFFIX.sub("", monitor.key)
    names = sorted(f"`{name}`" for name in known if SUFFIX.sub("", name) == stem)
    if not names:
        return None
    return Verdict(
        "HL006",
        f"{monitor.subject} `{monitor.key}`, but Lightning adds the suffix `/dataloader_idx_N` "
        "exactly when there are several validation loaders, counting from 0.",
        f"Use {' or '.join(names)}.",
        monitor.strict,
    )


def is_counter(key: str) -> bool:
    """Whether a key counts steps, which a checkpoint follows in order to keep the latest."""
    named = re.fullmatch(r"(.*[_/])?(steps?|epochs?|iter\w*|samples|tokens)", key)
    return named is not None and "loss" not in key


def saves_on_a_schedule(checkpoint: Any) -> bool:
    """Whether it is a ModelCheckpoint that saves by epochs, steps or the clock."""
    triggers = ("_every_n_epochs", "_every_n_train_steps", "_train_time_interval")
    return any(getattr(checkpoint, name, None) for name in triggers)


def visible_keys(trainer: Any) -> list[str]:
    """The keys that monitors can see now. The public property would reduce the open epoch."""
    return list(trainer._logger_connector._callback_metrics)


def _batches_between_validations(trainer: Any) -> float:
    """0 before the training loader is set up, and where validation goes by the clock."""
    by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
    return 0 if by_clock else getattr(trainer, "val_check_batch", None) or 0


def _why_no_validation(trainer: Any) -> str | None:
    if trainer.enable_validation:
        return None
    if trainer.limit_val_batches == 0:
        return "`limit_val_batches` is 0"
    return "there is no validation loader"


def _validates_once_an_epoch(trainer: Any) -> bool:
    interval = getattr(trainer, "val_check_interval", None)  # unset where it is a time
    return isinstance(interval, float) and interval == 1


def _plateau_configs(trainer: Any) -> list[Any]:
    automatic = trainer.lightning_module.automatic_optimization
    return [
        config for config in trainer.lr_scheduler_configs if automatic and config.reduce_on_plateau
    ]


def _is_stock(callback: Any) -> bool:
    """Whether it has Lightning's own methods. A subclass may find its value anywhere."""
    return not any(
        callable(method) and name != "__init__"
        for base in type(callback).__mro__[:-1]
        if base.__module__.partition(".")[0] not in (*ROOTS, "abc")
        for name, method in vars(base).items()
    )
