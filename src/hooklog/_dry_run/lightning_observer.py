"""The keys, faults and monitors of one Lightning run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from inspect import BoundArguments
from typing import Any

from hooklog import HookLogError, Levels, Registry, Validator
from hooklog._check.facts import LogCall
from hooklog._check.finding import Finding
from hooklog._core.levels import key_names
from hooklog._dry_run.patching import Function, overridden
from hooklog._dry_run.session import Fault, Key, Monitor, Run, call_site, relative
from hooklog.adapters.lightning import _schedule
from hooklog.adapters.lightning._installed import preset_of
from hooklog.adapters.lightning._preflight_keys import FitKeys
from hooklog.adapters.lightning._preflight_reads import read_findings
from hooklog.adapters.lightning._preflight_run import Run as Source
from hooklog.adapters.lightning._schedule import Moment, Schedule

_MAY_DIFFER = ("self", "name", "value", "batch_size")


class Observer:
    """Fills `run` while `trainer` runs."""

    def __init__(self, run: Run, trainer: Any, module: Any, package: Any) -> None:
        self.run, self.trainer, self.package = run, trainer, package
        rules = getattr(module, "hooklog_registry", None)
        self.validator = Validator(rules or Registry.preset(preset_of(package.__version__)))
        self.is_logging = False
        self.options: dict[tuple[str, str], dict[str, Any]] = {}
        self.sent_to_loggers: set[str] = set()
        # When monitors could first see each key: after how many epochs, and at which moment.
        self.arrivals: dict[str, tuple[int, Moment]] = {}
        self.schedule: Schedule | None = None

    def log(
        self, module: Any, call: Callable[[], None], bind: Callable[[], BoundArguments]
    ) -> None:
        """Make a call of `self.log`, and note its keys or its fault."""
        hook = module._current_fx_name
        try:
            arguments = bind()
        except TypeError as error:
            self._refuse("HL010", f"log() cannot take these arguments: {error}.", "Correct them.")
            return
        arguments.apply_defaults()
        given = arguments.arguments
        try:
            with overridden(self, is_logging=True):
                call()
        except Exception as error:  # whatever a call raises, the run goes on to its other faults
            self._explain(error, hook, given)
        else:
            self._add_keys(hook, given)

    def log_metrics(self, original: Function, metrics: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for a logger's `log_metrics`."""
        self.sent_to_loggers.update(metrics)
        original(metrics, *args, **kwargs)

    def start(self) -> None:
        """Note the real run's schedule, before it is cut."""
        self.schedule = Schedule(self.trainer, self.package)

    def look(self, moment: Moment) -> None:
        """Note the keys that monitors can see now."""
        if self.schedule is not None:
            for key in _schedule.visible_keys(self.trainer):
                self.arrivals.setdefault(key, (max(self.run.epochs - 1, 0), moment))

    def judge_monitors(self) -> None:
        """Hold each monitor against the keys that came, and against the real schedule."""
        assert self.schedule is not None
        for monitor in self.schedule.monitors:
            source = None
            if monitor.key not in self.arrivals:
                self.run.add_fault(self._not_seen(self.schedule, monitor))
            else:
                source = self._source_of(monitor.key)
                found = self.schedule.too_late(monitor, *self.arrivals[monitor.key])
                if source.level == "step" and not _schedule.is_counter(monitor.key):
                    found = found or _schedule.last_batch_only(monitor)
                if found:
                    self.run.add_fault(Fault(*found[:3], _severity(found.certain)))
            self.run.monitors.append(Monitor(monitor.watcher, monitor.key, source))

    def read_source(self) -> None:
        """Warn of what no short run shows: dead hooks, calls that it did not reach, stale reads."""
        source = self.keys_in_source.run
        findings: list[Finding] = source.hook_findings() + read_findings(self.keys_in_source)
        for it in findings:
            place = relative(f"{it.place.path}:{it.place.line}") if it.place.path else None
            self.run.add_fault(Fault(it.code, it.message, it.fix, "warning", place))

    @cached_property
    def keys_in_source(self) -> FitKeys:
        return FitKeys(Source(self.trainer, self.trainer.lightning_module, is_training=False))

    def _add_keys(self, hook: str, given: Mapping[str, Any]) -> None:
        self.options.setdefault((hook, given["name"]), _options(given))
        if self.trainer.sanity_checking or getattr(self.trainer, "barebones", False):
            return  # the value reaches no logger and no monitor
        levels, _ = self.validator.judge(hook, given["on_step"], given["on_epoch"])
        if not any(levels):  # the mixin let it through, in warn mode or in a hook of the user's
            levels = Levels(False, True)
        loader = getattr(self.trainer._results, "dataloader_idx", None)
        has_suffix = given["add_dataloader_idx"] and loader is not None
        suffix = f"/dataloader_idx_{loader}" if has_suffix else ""
        stage = getattr(self.trainer.state.stage, "value", self.run.call)
        for name, level in zip(key_names(given["name"], levels), ("step", "epoch"), strict=True):
            if name is not None:
                self.run.add_keys([f"{name}{suffix}"], str(hook), stage, level)

    def _explain(self, error: Exception, hook: str, given: Mapping[str, Any]) -> None:
        """Lightning's own errors name neither the hook to use nor the option that differs."""
        levels, fault = self.validator.judge(hook, given["on_step"], given["on_epoch"])
        name, options = given["name"], _options(given)
        earlier = self.options.get((hook, str(name)), options)
        differing = [option for option in options if options[option] != earlier[option]]
        if fault is not None:
            self.run.add_error(fault)
        elif not any(levels):
            message = f"log() has both levels off in `{hook}`, so `{name}` goes nowhere."
            self._refuse("HL003", message, "Pass on_step=True or on_epoch=True.")
        elif isinstance(error, HookLogError):
            self.run.add_error(error)
        elif differing:
            pairs = ", ".join(f"{it}={earlier[it]!r} and {it}={options[it]!r}" for it in differing)
            message = f"`{name}` is logged in `{hook}` with {pairs}."
            self._refuse("HL005", message, "Give each call the same options, or rename one key.")
        else:
            message = f"Lightning refuses to log `{name}`: {error}"
            self._refuse("HL010", message, "Log one number, with options that Lightning takes.")

    def _refuse(self, code: str, message: str, fix: str) -> None:
        self.run.add_fault(Fault(code, message, fix, place=call_site()))

    def _source_of(self, key: str) -> Key:
        """A key that is logged at both levels feeds a monitor of its plain name too."""
        name, mark, loader = key.partition("/dataloader_idx_")
        found = self.run.find(key) or self.run.find(f"{name}_epoch{mark}{loader}")
        return found or Key(key, "callback_metrics", "fit", "unknown")

    def _not_seen(self, schedule: Schedule, monitor: _schedule.Monitor) -> Fault:
        fault = self.run.not_seen(monitor.subject, monitor.key, self.arrivals)
        if self.run.find(monitor.key):
            fault = Fault(*_schedule.evaluation_step_only(monitor)[:3])
        elif monitor.key in self.sent_to_loggers:
            fault = Fault(*_schedule.sent_to_logger(monitor)[:3])
        elif other_loader := _schedule.wrong_suffix(monitor, self.arrivals):
            fault = Fault(*other_loader[:3])
        elif schedule.why_no_validation:
            fault = replace(fault, message=f"{fault.message} Also, {schedule.why_no_validation}.")
        elif call := self._later_call(monitor):
            message = f"{fault.message} Line {call.place.line} logs it under a condition."
            return replace(fault, message=message, severity="warning")
        return replace(fault, severity=_severity(monitor.strict))

    def _later_call(self, monitor: _schedule.Monitor) -> LogCall | None:
        """A call that may yet log the key, if the monitor does not need it within the dry run."""
        if monitor.first is not None and monitor.first[0] <= self.run.epochs:
            return None
        keys = self.keys_in_source.producers(monitor.key)
        return next((it.call for it in keys if it.call and it.pattern == monitor.key), None)


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in _MAY_DIFFER}


def _severity(certain: bool) -> str:
    return "error" if certain else "warning"
