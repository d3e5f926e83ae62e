"""The monitors of a Lightning fit, against the keys that its source may log."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from hooklog._check.evaluator.values import HOLE, matches
from hooklog._check.facts import BranchKind
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.keys import BUILT_IN, Key, LoggedKeys, hidden
from hooklog._core.monitors import NOT_LOGGED, Logged, Moment, Verdict, Watch, judge_monitor
from hooklog._preflight.lightning.run import LightningRun
from hooklog._preflight.live import is_library
from hooklog._preflight.run import SEEMS_NOT_LOGGED

# Code that sets one of these during the run may yet give a monitor its key.
_SETTINGS = ("monitor", "limit_val_batches", "check_val_every_n_epoch", "val_check_batch")


class FitKeys:
    """The keys that a fit may put into `callback_metrics`.

    `observed` are those of the sanity check, if it has run. With `hooks_only`, the methods that no
    hook is seen to call are left out.
    """

    def __init__(
        self,
        run: LightningRun,
        observed: list[str] | None = None,
        *,
        has_loaders: bool = True,
        hooks_only: bool = False,
    ) -> None:
        self.run, self.observed = run, observed
        trainer = run.trainer
        self.loaders = _validation_loaders(trainer) if has_loaders else None
        self.keys = LoggedKeys(LIGHTNING, run.hook_traces if hooks_only else run.traces)
        is_stock = all(is_library(type(it)) for it in (trainer, trainer.strategy, trainer.fit_loop))
        if run.may_log_unseen(trainer) or not is_stock:
            self.keys.add(Key(HOLE))

    def add(self, names: Iterable[str]) -> None:
        """Add keys that monitors can see from the start, whatever the source says."""
        self.keys.add(*map(Key, names))

    def findings(self) -> list[CheckFinding]:
        """The faults of the fit's monitors."""
        watches = self.run.schedule.watches
        if any(map(self.run.live.may_change, _SETTINGS)):
            watches = [replace(watch, strict=False) for watch in watches]
        findings = []
        for watch in watches:
            found = self.matching(watch.key)
            findings += self.run.monitor_findings(self.judge(watch, found, watches), found)
        return findings

    def judge(self, watch: Watch, found: list[Key], others: Sequence[Watch] = ()) -> Verdict:
        """The verdict on a monitor whose key can be any of `found`."""
        name, schedule = watch.key, self.run.schedule
        if self.is_built_in(name):
            return judge_monitor(watch, [Logged(name)], others)
        is_observed = name in (self.observed or ())
        logged = []
        if not self._is_unlikely(name, found):
            for key in found:
                fact = schedule.logged(name, moment_of(key), level=key.level, source=key.source)
                logged.append(replace(fact, conditional=key.conditional))
        if is_observed:
            logged.append(schedule.logged(name, Moment.VALIDATION))
        if logged:
            return judge_monitor(watch, logged, others)
        names = {*(self.observed or ()), *self._names()} - {name}
        logged = hidden(name, names, self.keys.tracker_keys, self.keys.step_keys)
        logged += map(Logged, names)
        verdict = judge_monitor(watch, logged, others, SEEMS_NOT_LOGGED if found else NOT_LOGGED)
        for fault in verdict.faults:
            fault.certain &= not found
        return verdict

    def is_built_in(self, name: str) -> bool:
        """Whether Lightning may log it. LearningRateMonitor uses the names of schedulers."""
        rates = tuple(it.name for it in self.run.trainer.lr_scheduler_configs if it.name)
        return bool(BUILT_IN.fullmatch(name)) or name.startswith(rates)

    def matching(self, name: str) -> list[Key]:
        """The keys that can be `name`."""
        return [
            key
            for key in self.keys.matching(name)
            if any(matches(key.pattern + suffix, name) for suffix in self._suffixes(key))
        ]

    def exactly(self, name: str) -> list[Key]:
        """The keys of the calls that spell out `name`."""
        return [key for key in self.matching(name) if key.call and key.pattern == name]

    def _is_unlikely(self, name: str, found: list[Key]) -> bool:
        """Whether only calls with unknown keys can give `name`, and the signs are against it."""
        if any(HOLE not in key.pattern for key in found):
            return False
        if name in self.keys.tracker_keys:
            return True
        is_typical = self.observed is not None and not self.run.may_use("sanity_checking")
        return is_typical and all(map(self._shows_in_sanity_check, found))

    def _shows_in_sanity_check(self, key: Key) -> bool:
        call = key.call
        if not call or key.stage != "validate" or call.condition not in (None, BranchKind.LIKELY):
            return False
        # With several loaders, Lightning drops the sanity check's batch keys unseen.
        return self.loaders == 1 or call.hook == "on_validation_epoch_end"

    def _suffixes(self, key: Key) -> list[str]:
        """What Lightning may append to a key: with several loaders, the loader's number."""
        if key.call is None or key.call.hook is None or self.loaders is None:
            return ["", HOLE]
        adds = key.call.option("add_dataloader_idx")
        if self.loaders < 2 or key.stage != "validate" or adds is False:
            return [""]
        numbers = [f"/dataloader_idx_{number}" for number in range(self.loaders)]
        is_of_batch = key.call.hook in ("validation_step", "on_validation_batch_end")
        return numbers if is_of_batch and adds in (None, True) else ["", *numbers]

    def _names(self) -> set[str]:
        """The fully known keys, as a monitor must name them."""
        names = set()
        for key in self.keys:
            if HOLE not in key.pattern:
                suffixes = self._suffixes(key)
                names |= {key.pattern} if "" in suffixes else {key.pattern + it for it in suffixes}
        return names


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
