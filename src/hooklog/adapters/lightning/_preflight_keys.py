"""The monitors of a Lightning fit, against the keys that its source may log."""

import re
from collections.abc import Iterator
from typing import Any

from hooklog._check.codes import hl006_missing_key
from hooklog._check.evaluator.values import HOLE, matches
from hooklog._check.facts import BranchKind
from hooklog._check.finding import Finding
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.keys import Key, LoggedKeys
from hooklog._check.readers.live import is_library, strings
from hooklog._preflight import NOWHERE
from hooklog.adapters.lightning import _schedule
from hooklog.adapters.lightning._preflight_run import Run
from hooklog.adapters.lightning._schedule import SUFFIX, Moment, Monitor, Verdict

_SETTINGS = ("monitor", "limit_val_batches", "check_val_every_n_epoch", "val_check_batch")


class FitKeys:
    """The keys that a fit may put into `callback_metrics`.

    `observed` are those of the sanity check, if it has run.
    """

    def __init__(
        self, run: Run, observed: frozenset[str] | None = None, has_loaders: bool = True
    ) -> None:
        self.run, self.observed = run, observed
        self.loaders = _validation_loaders(run.trainer) if has_loaders else None
        self.keys = LoggedKeys(LIGHTNING, run.traces)
        trainer = run.trainer
        is_stock = all(is_library(type(it)) for it in (trainer, trainer.strategy, trainer.fit_loop))
        if run.has_unread_code or not is_stock or run.is_held_by_a_part(run.module, trainer):
            self.keys.add(Key(HOLE))
        self.keys.add(*map(Key, _schedule.visible_keys(trainer)))

    def is_built_in(self, name: str) -> bool:
        """Whether Lightning may log it. LearningRateMonitor uses the names of schedulers."""
        rates = tuple(
            config.name for config in self.run.trainer.lr_scheduler_configs if config.name
        )
        return bool(re.fullmatch(LIGHTNING.monitors.built_in, name)) or name.startswith(rates)

    def producers(self, name: str) -> list[Key]:
        """The keys that can be `name`."""
        return [key for key in self.keys.matching(name) if self._has_suffix_of(key, name)]

    def judge(self, monitor: Monitor) -> Verdict | None:
        """The fault of a monitor, if it has one."""
        found, is_observed = self.producers(monitor.key), monitor.key in (self.observed or ())
        if not found and not is_observed:
            return self.missing(monitor)
        moment = min(map(moment_of, found), default=Moment.VALIDATION)
        if late := self.run.schedule.too_late(monitor, 0, moment):
            return late
        if found and all(key.last_batch for key in found):
            return _schedule.last_batch_only(monitor)
        if not is_observed and self._is_unlikely(monitor.key, found):
            return self.missing(monitor._replace(strict=False), sure=False)
        return None

    def missing(self, monitor: Monitor, sure: bool = True) -> Verdict:
        """The fault of a monitor whose key does not come, with the cause if that is known."""
        key = monitor.key
        if key in self.keys.tracker_keys:
            return _schedule.sent_to_logger(monitor)
        if key in self._step_keys_of_validation():
            return _schedule.evaluation_step_only(monitor)
        names = {*(self.observed or ()), *self._names(), *(self._unread_strings() or ())} - {key}
        message, fix = hl006_missing_key.text(monitor.watcher, key, names, sure)
        message = message.replace(f"{monitor.watcher} monitors", monitor.subject, 1)
        return _schedule.wrong_suffix(monitor, names) or Verdict(
            "HL006", message, fix, monitor.strict
        )

    def findings(self) -> list[Finding]:
        """The faults of the fit's monitors."""
        monitors = [it for it in self.run.schedule.monitors if not self.is_built_in(it.key)]
        is_settled = not any(map(self.run.live.may_change, _SETTINGS))
        return [
            Finding(code, NOWHERE, message, fix, certain=certain and is_settled)
            for code, message, fix, certain in filter(None, map(self.judge, monitors))
        ]

    def _step_keys_of_validation(self) -> Iterator[str]:
        for call in self.run.calls:
            if call.levels and call.levels.on_step and LIGHTNING.stage_of(call.hook) == "validate":
                yield f"{call.key}_step" if call.levels.on_epoch else call.key

    def _unread_strings(self) -> set[str] | None:
        """The strings in the hooks that have no source, if any such method seems to log."""
        if not any(self.run.says_log(code) for _, _, code in self.run.unread):
            return None
        return {
            text
            for _, name, code in self.run.unread
            if re.fullmatch(r"\w+_step|on_\w+|\w*log\w*", name)
            and (self.run.trainer.enable_validation or LIGHTNING.stage_of(name) != "validate")
            for text in strings(code)
        }

    def _is_unlikely(self, name: str, found: list[Key]) -> bool:
        """Whether only calls with unknown keys can give `name`, and the signs are against it."""
        if any(HOLE not in key.pattern for key in found):
            return False
        if name in self.keys.tracker_keys:
            return True
        if (written := self._unread_strings()) is not None:
            stem = SUFFIX.sub("", name).removesuffix("_step").removesuffix("_epoch")
            return written.isdisjoint({name, stem})
        is_special = self.run.uses_name("sanity_checking")
        return self.observed is not None and not is_special and all(map(self._is_observable, found))

    def _is_observable(self, key: Key) -> bool:
        """With several loaders, Lightning drops the sanity check's batch keys unseen."""
        call = key.call
        if not call or key.stage != "validate" or call.condition not in (None, BranchKind.LIKELY):
            return False
        return self.loaders == 1 or call.hook == "on_validation_epoch_end"

    def _has_suffix_of(self, key: Key, name: str) -> bool:
        """With several loaders, the keys of a validation step end in the loader's number."""
        if key.call is None or key.call.hook is None or self.loaders is None:
            return True
        suffix, adds = SUFFIX.search(name), key.call.option("add_dataloader_idx")
        several = self.loaders > 1 and key.stage == "validate" and adds is not False
        if several and suffix and int(suffix[1]) < self.loaders:
            return True
        return not self._suffixes(key) and matches(key.pattern, name)

    def _suffixes(self, key: Key) -> list[str]:
        """Those that the key is sure to get."""
        call, loaders = key.call, self.loaders or 0
        if call is None or loaders < 2 or call.option("add_dataloader_idx") not in (None, True):
            return []
        per_batch = call.hook in ("validation_step", "on_validation_batch_end")
        return [f"/dataloader_idx_{number}" for number in range(loaders) if per_batch]

    def _names(self) -> Iterator[str]:
        for key in self.keys:
            if HOLE not in key.pattern:
                yield from (key.pattern + suffix for suffix in self._suffixes(key) or [""])


def moment_of(key: Key) -> Moment:
    """When a key first reaches the monitors, at the earliest."""
    if key.stage == "validate":
        return Moment.VALIDATION
    call = key.call
    if call is None or call.levels is None or key.stage != "train":
        return Moment.STEP
    is_epoch_value = not call.levels.on_step or key.pattern == f"{call.key}_epoch"
    return Moment.EPOCH if is_epoch_value else Moment.STEP


def _validation_loaders(trainer: Any) -> int | None:
    """How many loaders a validation tells apart by a suffix; None if that is not settled."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if trainer.reload_dataloaders_every_n_epochs:
        return None
    if not hasattr(loop, "_combined_loader"):  # before 2.0
        return len(trainer.val_dataloaders or ()) or None
    loader = loop._combined_loader
    if loader is None:
        given = loop._data_source.instance
        listed = given if isinstance(given, list) else [given]
        return len(listed) if all(hasattr(it, "batch_sampler") for it in listed) else None
    return len(loader.flattened) if loader._mode == "sequential" else None
