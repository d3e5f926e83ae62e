"""The keys, faults and monitors of one Lightning run."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hooklog import HookLogError, Levels, Validator
from hooklog._check.finding import Finding
from hooklog._core.levels import key_names
from hooklog._dry_run.observer import Observer, call_site
from hooklog._dry_run.patching import Function
from hooklog._dry_run.results import SeenKey
from hooklog._dry_run.session import Session
from hooklog._preflight.lightning.keys import FitKeys
from hooklog._preflight.lightning.reads import read_findings
from hooklog._preflight.lightning.run import LightningRun
from hooklog._preflight.lightning.schedule import (
    Arrival,
    FitMonitor,
    Moment,
    Schedule,
    visible_keys,
)
from hooklog.adapters.lightning._preflight import rules_of

_MAY_DIFFER = ("self", "name", "value", "batch_size")


class LightningObserver(Observer):
    """Follows one `fit`, `validate`, `test` or `predict` of `trainer`."""

    def __init__(self, session: Session, trainer: Any, module: Any, package: Any) -> None:
        super().__init__(session, "Lightning", trainer.state.fn.value, module)
        self.trainer, self.package = trainer, package
        self._validator = Validator(rules_of(module, package))
        self._is_logging = False
        self._first_options: dict[tuple[str, str], dict[str, Any]] = {}  # by hook and key
        self._logger_keys: set[str] = set()
        self._arrivals: dict[str, Arrival] = {}
        self._schedule: Schedule | None = None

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
        hook, self._is_logging = module._current_fx_name, True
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

    def read_schedule(self) -> None:
        """Note the real fit's schedule, before it is cut."""
        self._schedule = Schedule(self.trainer, self.package)

    def look(self, moment: Moment) -> None:
        """Note the keys that monitors can see now, if training has started."""
        for key in visible_keys(self.trainer) if self._schedule else ():
            self._arrivals.setdefault(key, Arrival(moment, max(self.run.epochs - 1, 0)))

    def judge(self) -> None:
        """After a fit, judge its monitors, and warn of what only the source shows."""
        if self._schedule is None:
            return
        rules = self._validator.registry
        source = FitKeys(LightningRun(self.trainer, self.package, rules, is_training=False))
        source.add([key for key in self._arrivals if not source.exactly(key)])
        for monitor in self._schedule.monitors:
            if arrival := self._arrivals.get(monitor.key):
                key = self._key_for(monitor.key)
                # The source tells a step counter, which a checkpoint may follow on purpose.
                is_value = all(it.last_batch for it in source.exactly(key.key))
                arrival = arrival._replace(last_batch=key.level == "step" and is_value)
                self.add_monitor(monitor, key, self._schedule.judge(monitor, arrival))
            else:
                self.add_monitor(monitor, None, self._missing(monitor, self._schedule, source))
        self.add_warnings(source.run.hook_findings() + read_findings(source))

    def _add_call(self, hook: str, given: Mapping[str, Any]) -> None:
        self._first_options.setdefault((hook, given["name"]), dict(given, value=None))
        if self.trainer.sanity_checking or getattr(self.trainer, "barebones", False):
            return  # the value reaches no logger and no monitor
        levels, _ = self._validator.judge(hook, given["on_step"], given["on_epoch"])
        if not any(levels):  # the mixin let it through, in warn mode or in a hook of the user's
            levels = Levels(False, True)
        loader = getattr(self.trainer._results, "dataloader_idx", None)
        has_suffix = given["add_dataloader_idx"] and loader is not None
        suffix = f"/dataloader_idx_{loader}" if has_suffix else ""
        stage = getattr(self.trainer.state.stage, "value", self.run.call)
        for name, level in zip(key_names(given["name"], levels), ("step", "epoch"), strict=True):
            if name is not None:
                self.add_keys([f"{name}{suffix}"], str(hook), stage, level)

    def _explain(self, error: Exception, hook: str, given: Mapping[str, Any]) -> None:
        """Lightning's own errors name neither the hook to use nor the option that differs."""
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
        """A key that is logged at both levels feeds a monitor of its plain name too."""
        stem, mark, loader = name.partition("/dataloader_idx_")
        found = self.keys.get(name) or self.keys.get(f"{stem}_epoch{mark}{loader}")
        return found or SeenKey(name, "callback_metrics", "fit", "unknown")

    def _missing(self, monitor: FitMonitor, schedule: Schedule, source: FitKeys) -> Finding:
        step_keys = [it.key for it in self.run.keys if (it.stage, it.level) == ("validate", "step")]
        if hidden := monitor.hidden(self._arrivals, self._logger_keys, step_keys):
            return hidden
        fault = monitor.not_seen(self._arrivals)
        if schedule.why_no_validation:
            return replace(fault, message=f"{fault.message} Also, {schedule.why_no_validation}.")
        call = next((it.call for it in source.exactly(monitor.key)), None)
        can_wait = monitor.first is None or monitor.first[0] > self.run.epochs
        if call and can_wait:
            message = f"{fault.message} Line {call.place.line} logs it under a condition."
            return replace(fault, message=message, certain=False)
        return fault
