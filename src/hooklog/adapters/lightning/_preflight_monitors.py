"""Each monitor of a live run, against the keys that will be there when it decides."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hooklog._check.codes import hl006_missing_key, hl007_last_batch
from hooklog._check.evaluator.values import HOLE, matches
from hooklog._check.facts import BranchKind
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.keys import Key, LoggedKeys
from hooklog._check.readers.live import is_library
from hooklog.adapters.lightning import _private

SUFFIX = re.compile(LIGHTNING.monitors.suffix)
Fault = tuple[str, str, str, bool]  # the code, the message, the fix, and whether it is certain


class _Monitor(NamedTuple):
    who: str
    key: str
    strict: bool  # without its key it raises, or never saves
    first: float | None  # epochs until it first decides; None if unknown, or after a validation
    each_epoch: bool


def first_validation(trainer: Any) -> float:
    """The epochs until the first validation, at the least."""
    batches = _private.batches_between_validations(trainer)
    part = batches / trainer.num_training_batches if trainer.num_training_batches else 0
    every = trainer.check_val_every_n_epoch or 1
    return float(every - 1 + (part if 0 < part < math.inf else 1e-9))


def monitors_of(trainer: Any, package: Any) -> list[_Monitor]:
    # LearningRateMonitor logs under a scheduler's name.
    rates = tuple(config.name for config in trainer.lr_scheduler_configs if config.name)
    return [
        it
        for it in (
            *_callbacks(trainer, package.callbacks),
            *_schedulers(trainer, package.callbacks),
        )
        if isinstance(it.key, str)
        and not re.fullmatch(LIGHTNING.monitors.built_in, it.key)
        and not it.key.startswith(rates)
    ]


def _callbacks(trainer: Any, callbacks: Any) -> Iterator[_Monitor]:
    once_an_epoch = getattr(trainer, "val_check_interval", None) == 1.0  # unset if it is a time
    for callback in trainer.callbacks:
        kind = type(callback)
        # A subclass may find its value anywhere.
        own = [base for base in kind.__mro__ if not is_library(base)]
        plain = not any(
            callable(method) and name != "__init__"
            for base in own
            for name, method in vars(base).items()
        )
        at_epoch_end = _private.decides_at_epoch_end(callback)
        if isinstance(callback, callbacks.EarlyStopping):
            decides = at_epoch_end or _validates(trainer)
            strict = plain and callback.strict and decides
            each_epoch = at_epoch_end or once_an_epoch
            first = 1 if at_epoch_end else None
            yield _Monitor(kind.__name__, callback.monitor, strict, first, each_epoch)
        elif isinstance(callback, callbacks.ModelCheckpoint) and _keeps_the_best(callback):
            epochs = callback.every_n_epochs
            # Without a validation Lightning does not raise, and `save_last` still saves.
            may_do_without = trainer.limit_val_batches == 0 or callback.save_last
            strict = plain and _reaches(trainer, epochs)
            strict = strict and (trainer.enable_validation or not may_do_without)
            chooses = callback.save_top_k > 0
            each_epoch = chooses and epochs > 0 and once_an_epoch
            yield _Monitor(kind.__name__, callback.monitor, strict, None, each_epoch)


def _keeps_the_best(checkpoint: Any) -> bool:
    never = "'every_n_train_steps': 0, 'every_n_epochs': 0, 'train_time_interval': None"
    return checkpoint.save_top_k != 0 and never not in checkpoint.state_key


def _schedulers(trainer: Any, callbacks: Any) -> Iterator[_Monitor]:
    batches, group = trainer.num_training_batches, trainer.accumulate_grad_batches
    varies = any(
        isinstance(it, callbacks.GradientAccumulationScheduler) and it.scheduling != {0: group}
        for it in trainer.callbacks
    )
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and trainer.lightning_module.automatic_optimization:
            each_epoch = config.interval == "epoch"
            first, reached = config.frequency, _reaches(trainer, config.frequency)
            if not each_epoch:  # it decides after a batch that also ends an accumulation
                is_known = 0 < batches < math.inf and not varies
                first = math.lcm(config.frequency, group) / batches if is_known else None
                reached = first is not None and first <= 1 and _reaches(trainer, first)
            strict = config.strict and reached
            yield _Monitor("The plateau scheduler", config.monitor, strict, first, each_epoch)


def _reaches(trainer: Any, epochs: float) -> bool:
    if trainer.max_steps != -1 and epochs > 1:
        return False
    return trainer.max_epochs in (-1, None) or bool(epochs <= trainer.max_epochs)


def _validates(trainer: Any) -> bool:
    lasts = trainer.max_epochs in (-1, None) or first_validation(trainer) <= trainer.max_epochs
    return bool(trainer.enable_validation and lasts)


@dataclass
class Supply:
    """The keys of a run. `observed` are the sanity check's; `written`, strings of unread code."""

    trainer: Any
    keys: LoggedKeys
    observed: frozenset[str] | None
    loaders: int | None
    written: Sequence[str] | None
    tests_for_sanity_check: bool

    def fault(self, monitor: _Monitor) -> Fault | None:
        who, key, trainer = monitor.who, monitor.key, self.trainer
        named = self.keys.matching(key)
        found = [it for it in named if self._has_suffix_of(it, key)]
        seen = key in (self.observed or ())
        names = {*(self.observed or ()), *self._names()} - {key}
        if not found and not seen:
            message, fix = hl006_missing_key.text(who, key, names)
            if named:
                fix = "Mind the suffix `/dataloader_idx_N`: only several loaders add it, from 0."
            return "HL006", message, fix, monitor.strict
        if all(it.stage == "validate" for it in found):
            needs = f"{who} monitors `{key}`, which only validation logs"
            if not trainer.enable_validation:
                off = trainer.limit_val_batches == 0
                why = "`limit_val_batches` is 0" if off else "there is no validation loader"
                fix = "Give the run a validation, or monitor a key of the training."
                return "HL006", f"{needs}, and {why}.", fix, monitor.strict
            fix = "Validate more often, or let it decide less often (a scheduler's `frequency`)."
            if monitor.first is not None and monitor.first < first_validation(trainer):
                is_fresh = trainer.ckpt_path is None and trainer.current_epoch == 0
                message = f"{needs}, and it decides before the first validation."
                return "HL006", message, fix, monitor.strict and is_fresh
            if not _validates(trainer):
                fix = "Validate more often, or train for longer."
                return "HL006", f"{needs}, and the run ends before its first one.", fix, False
        if found and monitor.each_epoch and all(it.last_batch for it in found):
            return "HL007", *hl007_last_batch.text(who, key), False
        if not seen and self._is_unlikely(key, found):
            message, fix = hl006_missing_key.text(
                who, key, {*names, *(self.written or ())} - {key}, sure=False
            )
            return "HL006", message, fix, False
        return None

    def _is_unlikely(self, name: str, found: list[Key]) -> bool:
        """Whether only calls with unknown keys can give `name`, and the signs are against it."""
        if any(HOLE not in key.pattern for key in found):
            return False
        if self.written is not None:
            stem = SUFFIX.sub("", name).removesuffix("_step").removesuffix("_epoch")
            return not {name, stem} & {*self.written}
        return self.observed is not None and all(map(self._shows_in_sanity_check, found))

    def _shows_in_sanity_check(self, key: Key) -> bool:
        call = key.call
        if (
            call is None
            or key.stage != "validate"
            or call.condition not in (None, BranchKind.LIKELY)
        ):
            return False
        # With several loaders, Lightning drops the sanity check's batch keys unseen.
        is_kept = self.loaders == 1 or call.hook == "on_validation_epoch_end"
        return is_kept and not self.tests_for_sanity_check

    def _has_suffix_of(self, key: Key, name: str) -> bool:
        """With several loaders, the keys of a validation step end in the loader's number."""
        if key.call is None or key.call.hook is None or self.loaders is None:
            return True
        suffix, adds = SUFFIX.search(name), key.call.option("add_dataloader_idx")
        several = self.loaders > 1 and key.stage == "validate" and adds is not False
        if several and suffix and int(suffix[1]) < self.loaders:
            return True
        return not (several and self._is_suffixed(key)) and matches(key.pattern, name)

    def _is_suffixed(self, key: Key) -> bool:
        if key.call is None or (self.loaders or 0) < 2:
            return False
        per_batch = key.call.hook in ("validation_step", "on_validation_batch_end")
        return per_batch and key.call.option("add_dataloader_idx") in (None, True)

    def _names(self) -> Iterator[str]:
        for key in self.keys:
            if HOLE not in key.pattern and key.stage not in ("test", "predict"):
                if self._is_suffixed(key):
                    yield from (
                        f"{key.pattern}/dataloader_idx_{n}" for n in range(self.loaders or 0)
                    )
                else:
                    yield key.pattern
