"""The keys, faults and monitors of one Lightning run."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hooklog import HookLogError, Levels, Validator
from hooklog._check.keys import hidden
from hooklog._core.levels import key_names
from hooklog._core.monitors import Logged, Moment, Obstacle, Watch
from hooklog._dry_run.observer import NOT_SEEN, Observer, call_site
from hooklog._dry_run.patching import Function
from hooklog._dry_run.results import SeenKey
from hooklog._dry_run.session import Session
from hooklog._preflight.lightning.keys import FitKeys
from hooklog._preflight.lightning.monitors import Schedule, visible_keys
from hooklog._preflight.lightning.reads import read_findings
from hooklog._preflight.lightning.run import LightningRun
from hooklog.adapters.lightning._preflight import rules_of

# Two calls for one key in one hook must agree in all other arguments.
_MAY_DIFFER = ("self", "name", "value", "batch_size")


class LightningObserver(Observer):
    """Follows one `fit`, `validate`, `test` or `predict` of `trainer`."""

    def __init__(self, session: Session, trainer: Any, module: Any, package: Any) -> None:
        super().__init__(session, "Lightning", trainer.state.fn.value, type(module).__name__)
        self.trainer = trainer
        self.package = package
        self._validator = Validator(rules_of(module, package))
        self._is_logging = False
        self._first_options: dict[tuple[str, str], dict[str, Any]] = {}  # by hook and key
        self._logger_keys: set[str] = set()
        self._arrivals: dict[str, tuple[Moment, int]] = {}  # when each key came, and in which epoch
        self.schedule: Schedule | None = None  # that of the real fit, once training starts

    def log(self, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> None:
        """Make a call of `self.log`, and note its keys or its fault."""
        if self._is_logging or module._trainer != self.trainer:  # in 1.9 it holds a proxy
            original(module, *args, **kwargs)
            return
        try:
            call = inspect.signature(original).bind(module, *args, **kwargs)
        except TypeError as error:
            fix = "Compare the call with the signature of `LightningModule.log`."
            self._refuse("HL010", f"log() cannot take these arguments: {error}.", fix)
            return
        call.apply_defaults()
        hook = module._current_fx_name
        self._is_logging = True
        try:
            original(module, *args, **kwargs)
        except Exception as error:  # whatever a call raises, the run goes on to its other faults
            self._explain(error, hook, call.arguments)
        else:
            self._add_call(hook, call.arguments)
        finally:
            self._is_logging = False

    def log_metrics(self, original: Function, metrics: Any, *args: Any, **kwargs: Any) -> None:
        """Stand in for a logger's `log_metrics`."""
        self._logger_keys.update(metrics)
        original(metrics, *args, **kwargs)

    def look(self, moment: Moment) -> None:
        """Note the keys that monitors can see now, if training has started."""
        for key in visible_keys(self.trainer) if self.schedule else ():
            self._arrivals.setdefault(key, (moment, max(self.run.epochs - 1, 0)))

    def judge(self) -> None:
        """After a fit, judge its monitors, and warn of what only the source shows."""
        if (schedule := self.schedule) is None:
            return
        rules = self._validator.registry
        source = FitKeys(LightningRun(self.trainer, self.package, rules))
        source.add([key for key in self._arrivals if not source.exactly(key)])
        validation = [seen for seen in self.run.keys if seen.stage == "validate"]
        step_keys = [seen.key for seen in validation if seen.level == "step"]
        for watch in schedule.watches:
            unseen = hidden(watch.key, self._arrivals, self._logger_keys, step_keys)
            seen = self._key_for(watch.key) if watch.key in self._arrivals else None
            absent = self._why_absent(watch, schedule, source)
            facts = [self._logged(name, watch, schedule, source) for name in self._arrivals]
            self.add_monitor(watch, facts + unseen, schedule.watches, seen, absent)
        reported = {identity[:2] for identity in self._faults}  # each code and place
        for fault in source.run.hook_findings() + read_findings(source):
            place = f"{fault.place.path}:{fault.place.line}" if fault.place.path else None
            if (fault.code, place) not in reported:
                self.add_fault(fault.code, fault.message, fault.fix, certain=False, place=place)

    def _add_call(self, hook: str, given: Mapping[str, Any]) -> None:
        self._first_options.setdefault((hook, given["name"]), dict(given, value=None))
        if self.trainer.sanity_checking or getattr(self.trainer, "barebones", False):
            return  # the value reaches no logger and no monitor
        levels, _ = self._validator.judge(hook, given["on_step"], given["on_epoch"])
        if not any(levels):  # the mixin let it through, in warn mode or in a hook of the user's
            levels = Levels(on_step=False, on_epoch=True)
        loader = getattr(self.trainer._results, "dataloader_idx", None)
        has_suffix = given["add_dataloader_idx"] and loader is not None
        suffix = f"/dataloader_idx_{loader}" if has_suffix else ""
        stage = getattr(self.trainer.state.stage, "value", self.run.call)
        for name, level in zip(key_names(given["name"], levels), ("step", "epoch"), strict=True):
            if name is not None:
                self.add_keys([f"{name}{suffix}"], str(hook), stage, level)

    def _explain(self, error: Exception, hook: str, given: Mapping[str, Any]) -> None:
        """Note why a call failed. Lightning's errors name no hook to use or option to change."""
        levels, fault = self._validator.judge(hook, given["on_step"], given["on_epoch"])
        name = given["name"]
        first = self._first_options.get((hook, str(name)), given)
        clashes = [
            f"{option}={first[option]!r} and {option}={value!r}"
            for option, value in given.items()
            if option not in _MAY_DIFFER and value != first[option]
        ]
        if fault is not None:
            self.add_error(fault)
        elif not any(levels):
            message = f"log() has both levels off in `{hook}`, so `{name}` goes nowhere."
            self._refuse("HL003", message, "Pass on_step=True or on_epoch=True.")
        elif isinstance(error, HookLogError):
            self.add_error(error)
        elif clashes:
            message = f"`{name}` is logged in `{hook}` with {', '.join(clashes)}."
            self._refuse("HL005", message, "Give each call the same options, or rename one key.")
        else:
            message = f"Lightning refuses to log `{name}`: {error}"
            self._refuse("HL010", message, "Log one number, with options that Lightning accepts.")

    def _refuse(self, code: str, message: str, fix: str) -> None:
        self.add_fault(code, message, fix, place=call_site())

    def _key_for(self, name: str) -> SeenKey:
        """The key that feeds a monitor of `name`. If logged at both levels, it is the epoch's."""
        stem, mark, loader = name.partition("/dataloader_idx_")
        seen = self.keys.get(name) or self.keys.get(f"{stem}_epoch{mark}{loader}")
        return seen or SeenKey(name, "callback_metrics", "fit", "unknown")

    def _logged(self, name: str, watch: Watch, schedule: Schedule, source: FitKeys) -> Logged:
        """What the judge needs to know of a key that arrived."""
        moment, epoch = self._arrivals[name]
        is_of_step = name == watch.key and self._key_for(name).level == "step"
        # The source tells a step counter, which a checkpoint may follow on purpose.
        is_of_step = is_of_step and all(key.level == "step" for key in source.exactly(name))
        logged = schedule.logged(name, moment, epoch, "step" if is_of_step else None)
        # A real epoch has many more steps than ours, so a step's key may well come in the first.
        if moment is Moment.STEP or watch.due is None or watch.due[0] > epoch:
            return logged
        why = f"but it decides before epoch {epoch + 1}, in which the key was first seen"
        return replace(logged, obstacle=Obstacle(why, "Log it from the first epoch on."))

    def _why_absent(self, watch: Watch, schedule: Schedule, source: FitKeys) -> Obstacle:
        if schedule.why_no_validation:
            return NOT_SEEN._replace(why=f"{NOT_SEEN.why}, and {schedule.why_no_validation}")
        call = next((key.call for key in source.exactly(watch.key)), None)
        can_wait = watch.due is None or watch.due[0] > self.run.epochs
        if call and can_wait:
            why = f"{NOT_SEEN.why}, though line {call.place.line} logs it under a condition"
            return Obstacle(why, NOT_SEEN.fix, certain=False)
        return NOT_SEEN
