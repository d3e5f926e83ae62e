"""The monitors of a Lightning fit, and when its keys come, as facts for the judge of monitors.

Preflight works out from the source at which moment a key is logged, and the dry run observes it.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hooklog._core.monitors import Level, Logged, Moment, Obstacle, Watch
from hooklog._preflight.live import is_library

_COUNTERS = ("epoch", "step")  # a checkpoint callback supplies these itself
_SOON = 1e-9  # a share of an epoch that is less than any batch


class Schedule:
    """The monitors and the validations of a fit, as the trainer's settings stand now."""

    def __init__(self, trainer: Any, package: Any) -> None:
        max_epochs = math.inf if trainer.max_epochs in (-1, None) else trainer.max_epochs
        # With `max_steps`, a run may end in any epoch.
        self._sure_epochs = max_epochs if trainer.max_steps == -1 else 1
        self._interval = _validation_interval(trainer)
        skipped_epochs = (trainer.check_val_every_n_epoch or 1) - 1
        self._first_validation = skipped_epochs + (self._interval or _SOON)  # at the earliest
        self.why_no_validation = _why_no_validation(trainer)
        self.validates = trainer.enable_validation and self._first_validation <= max_epochs

        watches = [self._early_stopping(trainer, it) for it in trainer.early_stopping_callbacks]
        watches += self._checkpoints(trainer, package.callbacks.ModelCheckpoint)
        watches += self._schedulers(trainer, package.callbacks.GradientAccumulationScheduler)
        self.watches = [watch for watch in watches if isinstance(watch.key, str)]
        if trainer.ckpt_path is not None or trainer.current_epoch > 0:  # it starts anywhere
            self.watches = [replace(watch, due=None) for watch in self.watches]

    def logged(
        self, key: str, moment: Moment, epoch: int = 0, level: Level | None = None, source: str = ""
    ) -> Logged:
        """The fact that `source` first logs `key` at `moment` of `epoch`, counting from 0."""
        obstacle = None
        if moment is Moment.STEP:
            epochs = _SOON  # a real epoch has many more steps than an observed one
        elif moment is Moment.EPOCH:
            epochs = epoch + 1
        else:
            epochs = max(self._first_validation, epoch + _SOON)
            obstacle = self._obstacle_to_validation()
        return Logged(key, None, level, source, (epochs, moment), obstacle=obstacle)

    def _obstacle_to_validation(self) -> Obstacle | None:
        if self.why_no_validation:
            why = f"which only validation logs, but {self.why_no_validation}"
            return Obstacle(why, "Give the run a validation, or monitor a training key.")
        if not self.validates:
            why = "which only validation logs, but the run ends before its first validation"
            return Obstacle(why, "Validate more often, or train for longer.", certain=False)
        return None

    def _after_validation(self) -> tuple[float, Moment] | None:
        if self.validates and self._interval:
            return self._first_validation, Moment.VALIDATION
        return None

    def _early_stopping(self, trainer: Any, callback: Any) -> Watch:
        strict = callback.strict and _is_stock(callback)
        watch = Watch(type(callback).__name__, callback.monitor, callback.mode, strict=strict)
        if callback._check_on_train_epoch_end:
            return replace(watch, due=(1, Moment.EPOCH), each_epoch=True)
        return replace(
            watch,
            strict=strict and self.validates,
            due=self._after_validation(),
            each_epoch=_validates_once_an_epoch(trainer),
        )

    def _checkpoints(self, trainer: Any, model_checkpoint: type[Any]) -> Iterator[Watch]:
        for callback in trainer.checkpoint_callbacks:
            if not isinstance(callback, model_checkpoint) or callback.save_top_k == 0:
                continue
            if saves_on_a_schedule(callback) and callback.monitor not in _COUNTERS:
                yield self._checkpoint(trainer, callback)
            # Lightning writes 0 for a key of the file's name that it does not find.
            for key in dict.fromkeys(re.findall(r"\{(.*?)[:}]", callback.filename or "")):
                if key not in (*_COUNTERS, callback.monitor):
                    watcher = f"{type(callback).__name__}'s filename"
                    yield Watch(watcher, key, strict=False, verb="uses")

    def _checkpoint(self, trainer: Any, callback: Any) -> Watch:
        epochs = callback.every_n_epochs
        # Without a validation Lightning does not raise, and `save_last` still saves.
        may_do_without = trainer.limit_val_batches == 0 or callback.save_last
        is_needed = trainer.enable_validation or not may_do_without
        picks_the_best = callback.save_top_k > 0
        return Watch(
            type(callback).__name__,
            callback.monitor,
            callback.mode if picks_the_best else None,
            strict=_is_stock(callback) and epochs <= self._sure_epochs and is_needed,
            due=self._first_save(epochs, callback._should_save_on_train_epoch_end(trainer)),
            each_epoch=picks_the_best and epochs > 0 and _validates_once_an_epoch(trainer),
        )

    def _first_save(self, epochs: int, at_epoch_end: bool) -> tuple[float, Moment] | None:
        """Until a validation has run, a checkpoint callback only warns of a missing key."""
        if at_epoch_end and self.validates and self._first_validation <= epochs:
            return epochs, Moment.EPOCH
        if not at_epoch_end and epochs == 1:
            return self._after_validation()
        return None

    def _schedulers(self, trainer: Any, accumulation_scheduler: type[Any]) -> Iterator[Watch]:
        for config in trainer.lr_scheduler_configs:
            if not (config.reduce_on_plateau and trainer.lightning_module.automatic_optimization):
                continue
            mode = getattr(config.scheduler, "mode", None)
            watch = Watch("The plateau scheduler", config.monitor, mode, strict=False)
            if config.interval == "epoch":
                strict = config.strict and config.frequency <= self._sure_epochs
                due = (config.frequency, Moment.EPOCH)
                watch = replace(watch, strict=strict, due=due, each_epoch=True)
            elif _has_even_steps(trainer, accumulation_scheduler):
                # It decides after a batch that ends an accumulation, and after its validation.
                batches = math.lcm(config.frequency, trainer.accumulate_grad_batches)
                epochs = batches / trainer.num_training_batches
                strict = config.strict and epochs <= 1
                watch = replace(watch, strict=strict, due=(epochs, Moment.VALIDATION))
            yield watch


def saves_on_a_schedule(checkpoint: Any) -> bool:
    """Whether it is a ModelCheckpoint that saves by epochs, steps or the clock."""
    triggers = ("_every_n_epochs", "_every_n_train_steps", "_train_time_interval")
    return any(getattr(checkpoint, name, None) for name in triggers)


def visible_keys(trainer: Any) -> list[str]:
    """The keys that monitors can see now. The public property would reduce the open epoch."""
    return list(trainer._logger_connector._callback_metrics)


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
