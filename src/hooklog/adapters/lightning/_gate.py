"""The verdict on each `self.log` of one module, and the route that its value takes.

A call that the rules allow goes to the `Run`, whose logbook reduces it. Where that cannot work, as
on XLA, it goes to Lightning's own `log`. And if Lightning collects no such value in the hook, it
goes straight to the loggers, as a row of its own. So does a refused call in warn mode.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import hooklog
from hooklog import HookLogError, InvalidLogError, Levels, NoActiveHookError, Registry, Validator
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call, flattened, is_torchmetric
from hooklog.adapters.lightning._early import reduce_weighted
from hooklog.adapters.lightning._errors import MixinError, also_instance_of
from hooklog.adapters.lightning._installed import ROOTS, package_of, preset_of, torch
from hooklog.adapters.lightning._rows import Level, Rows, new_logbook
from hooklog.adapters.lightning._run import Run
from hooklog.adapters.lightning._shown import as_tensor, monitored_keys
from hooklog.integration import AdapterLogbook, Hook, check_value, hook_name, key_names, printable

# Not every HookLogError: one from a sink comes after the loggers have the value.
_REFUSALS = (
    InvalidLogError,
    NoActiveHookError,
    hooklog.KeyConflictError,
    hooklog.LevelNotAllowedError,
    hooklog.LoggingForbiddenError,
    hooklog.UnknownHookError,
)
_NO_LEVELS = Levels(on_step=False, on_epoch=False)
_EPOCH_ONLY = Levels(on_step=False, on_epoch=True)
_NO_HOOK = (
    "self.log() was called outside any hook that a Trainer runs on this module, so the value "
    "would go nowhere.\nMove the call into a hook, or open one: `with self.hook(name):`."
)
_ONLY_CHECKED = "so hooklog only checks the calls, and the values are Lightning's."
_NO_STORE = (
    f"This strategy runs on XLA, or without torch.distributed, {_ONLY_CHECKED}\n"
    "Pass sync_dist=True for a value of all ranks."
)
_OWN_GROUP = (
    f"This call has a sync_dist_group of its own, {_ONLY_CHECKED}\n"
    "Set the group as the module's hooklog_group, and leave sync_dist_group out."
)
# These run during the sanity check, but real validation does not repeat them.
_AROUND_THE_SANITY_CHECK = ("on_sanity_check_start", "on_sanity_check_end", "val_dataloader")
_NOT_REDUCED = (
    "Lightning collects no such value in this hook, so the loggers get the first rank's at once."
    "\nPass sync_dist=True on all ranks to reduce it through torch.distributed, or "
    "sync_dist=False to keep the first rank's."
)


class Gate:
    """Judges a module's calls, and gives each one to the run, to Lightning or to the loggers.

    Args:
        module: The LightningModule.
        next_class: The class whose `log` comes after the mixin's.
    """

    def __init__(self, module: Any, next_class: Any) -> None:
        package = package_of(type(module))
        if package is None or not isinstance(module, package.LightningModule):
            raise MixinError(
                f"`{type(module).__name__}` is not a LightningModule.\nPut HookLogMixin on the "
                "module, where it checks the callbacks' self.log too."
            )
        registry = self.given_registry = module.hooklog_registry
        self.on_violation = module.hooklog_on_violation
        if registry is None:
            registry = Registry.preset(preset_of(package.__version__))
        self._validator = Validator(registry, on_violation=self.on_violation)
        self.reporter = self._validator.reporter
        self.reporter.packages.update((*ROOTS, "torch"))
        self._native_rules = _private.native_table(package)
        self._takes_dicts = package.__version__.startswith("1.")
        self._misconfiguration = package.utilities.exceptions.MisconfigurationException
        self._next_class = next_class
        # Such a class may change any argument, so the mixin cannot know what Lightning gets.
        self._is_overridden = next_class is not package.LightningModule
        self._user_hooks = _UserHooks()
        # By process group, since the run's own logbook is closed before the last hooks. These only
        # gather. They hold no value, so they need no closing.
        self._books: dict[Any, AdapterLogbook] = {}
        self._names_without_logger: set[str] = set()

    def connect(self, module: Any, trainer: Any) -> Run:
        """Start following the trainer's run."""
        # A barebones trainer logs nothing, and Lightning's `log` says so.
        is_barebones = getattr(trainer, "barebones", False)
        reduces = not (is_barebones or self._obstacle(module, trainer))
        run = Run(module, trainer, self.reporter, reduces=reduces)
        _private.connect(trainer, run)
        return run

    def _obstacle(self, module: Any, trainer: Any) -> str | None:
        """Return why no value of this run can be reduced here, and the way out."""
        if self._is_overridden:
            name = type(module).__name__
            base = self._next_class.__name__
            return (
                f"`{base}.log` comes after the mixin, and may change any call, {_ONLY_CHECKED}\n"
                f"List that class first: class {name}({base}, HookLogMixin, LightningModule)."
            )
        lacks_store = trainer.world_size > 1 and not torch.distributed.is_initialized()
        if lacks_store or trainer.strategy.root_device.type == "xla":
            return _NO_STORE
        return None

    @contextmanager
    def hook(self, module: Any, name: Hook) -> Iterator[None]:
        """Make a hook of the user's the current one."""
        _, lightnings_hook = _private.position_of(module)
        self._user_hooks.open.append((hook_name(name), lightnings_hook))
        try:
            yield
        finally:
            self._user_hooks.open.pop()

    def log(self, module: Any, items: list[tuple[str, Any]], given: dict[str, Any]) -> None:
        """Log all of `items` or, if one is refused, none."""
        if self._takes_dicts:
            items = flattened(items)
        if not items:
            return
        trainer, hook = _private.position_of(module)
        calls = []
        for name, value in items:  # a comprehension is slower before Python 3.12
            calls.append(Call(name, value, given, module, trainer, hook))
        try:
            levels = self._judge(calls[0])
            for call in calls:
                call.check()
            native_rule = self._native_rules.get(hook)
            if native_rule and levels.on_step in native_rule["allowed_on_step"]:
                self._collect(calls, levels)
            else:
                for call in calls:
                    self._deliver_directly(call, levels)
        except _REFUSALS as error:
            if self.reporter.on_violation == "raise":
                raise also_instance_of(self._misconfiguration, error) from error.__cause__
            for call in calls:
                self._salvage(call, error)

    def _judge(self, call: Call) -> Levels:
        """Return the call's levels under the rule of the innermost hook."""
        hook, opened_in = self._user_hooks.open[-1]
        if opened_in != call.hook:  # Lightning has fired a hook inside the user's
            hook = call.hook
        given = call.given
        levels, fault = self._validator.judge(hook, given.get("on_step"), given.get("on_epoch"))
        if levels == _NO_LEVELS:
            if isinstance(fault, NoActiveHookError):
                fault.args = (_NO_HOOK,)
            problem = printable(f"on_step and on_epoch are both False in `{hook}`.")
            fix = "Pass on_step=True or on_epoch=True."
            raise fault or InvalidLogError(call.name, "on_epoch", f"{problem}\n{fix}")
        if fault is not None:
            outcome = f"It is logged with on_step={levels.on_step}, on_epoch={levels.on_epoch}."
            self.reporter.report(fault, outcome)
        return levels

    def _collect(self, calls: list[Call], levels: Levels) -> None:
        """Have the values reduced over their step or epoch: by the run or else by Lightning."""
        first = calls[0]
        run = _private.run_of(first.trainer) or self.connect(first.module, first.trainer)
        group = first.given.get("sync_dist_group")
        has_other_group = (
            group is not None
            and first.sync_dist
            and group is not (first.module.hooklog_group or torch.distributed.group.WORLD)
        )
        if not run.reduces or has_other_group:
            for call in calls:
                self._leave_to_lightning(run, call, levels)
            return
        for call in calls[1:]:  # the first is checked as it is logged
            run.check(call, run.stage, levels)
        for call in calls:
            run.log(call, levels)
            if call.given.get("logger") and not run.trainer.loggers:
                self._warn_of_no_logger(call)

    def _warn_of_no_logger(self, call: Call) -> None:
        """Let Lightning warn of `logger=True` without a logger, once for each name."""
        if call.name not in self._names_without_logger:
            self._names_without_logger.add(call.name)
            with _private.discarding_results(call.trainer):
                self._log_natively(call, 0.0, logger=True, batch_size=1, add_dataloader_idx=False)

    def _deliver_directly(self, call: Call, levels: Levels) -> None:
        """Deliver at once the levels that Lightning does not collect in its hook."""
        if _has_nowhere_to_deliver(call):
            self._log_natively(call, call.value)  # which warns that there is no trainer
            return
        step_key, epoch_key = key_names(call.name, levels)
        if epoch_key and self._native_rules.get(call.hook):
            # Monitors know a name that is logged at both levels by its plain name too.
            hidden = replace(call, given={**call.given, "logger": False, "prog_bar": False})
            self._collect([replace(call, name=epoch_key), hidden], _EPOCH_ONLY)
            epoch_key = None
        if step_key:
            self._write(replace(call, name=step_key), "step")
        if epoch_key:
            self._write(replace(call, name=epoch_key), "epoch")

    def _write(self, call: Call, level: Level) -> None:
        """Give the value to the loggers, the monitors and the sinks, as a row of its own."""
        trainer = call.trainer
        if trainer and trainer.sanity_checking and call.hook not in _AROUND_THE_SANITY_CHECK:
            return
        number = self._number_of(call, level)
        if trainer:
            dicts = _private.metric_dicts(trainer)
            dicts.callback[call.name] = as_tensor(number)
            if call.option("prog_bar"):
                dicts.progress_bar[call.name] = number
            if call.option("logger") is False:
                return
            dicts.logged[call.name] = as_tensor(number)
        run = _private.run_of(trainer)
        rows = run.rows if run else Rows(call.module, trainer, self.reporter)
        rows.write(level, {call.name: number})
        if trainer and trainer.state.finished:  # nothing else will flush the loggers again
            for logger in trainer.loggers:
                logger.finalize("success")

    def _number_of(self, call: Call, level: Level) -> float:
        """Return the call's value, reduced over the ranks if all of them must make this call."""
        name, value, trainer = call.name, call.value, call.trainer
        if is_torchmetric(value):
            if level != "step" or _private.batch_value(value) is None:
                return float(check_value(name, value.compute()))  # which syncs by itself
            value = _private.batch_value(value)
        number = float(check_value(name, value))
        # A summary is a refused call, which may be on one rank alone.
        if level == "summary" or trainer is None or trainer.world_size == 1:
            return number
        is_monitored = name in monitored_keys(trainer) and not call.option("rank_zero_only")
        if (call.sync_dist or is_monitored) and torch.distributed.is_initialized():
            return self._reduce_over_ranks(call, number)
        if call.sync_dist is not False:
            self.reporter.warn(_NOT_REDUCED)
        return number

    def _reduce_over_ranks(self, call: Call, number: float) -> float:
        call.check_reduction()
        group = call.option("sync_dist_group") or call.module.hooklog_group
        if group not in self._books:
            self._books[group] = new_logbook(call.module, group=group)
        ranks = self._books[group].gather([call.name, number, call.weight()])
        pairs = [(value, weight) for name, value, weight in ranks if name == call.name]
        if len(pairs) < len(ranks):
            self.reporter.warn(
                printable(f"`{call.name}` is not reduced over all ranks")
                + ", since some logged another name in its place.\n"
                "In this hook, log the same names in the same order on all ranks."
            )
        if call.sync_dist is False:  # monitors must decide alike, so all take the first rank's
            first_value, _ = pairs[0]
            return float(first_value)
        return reduce_weighted(call.reduction, pairs)

    def _leave_to_lightning(self, run: Run, call: Call, levels: Levels) -> None:
        """Leave the value to Lightning, and say so once."""
        obstacle = _OWN_GROUP if run.reduces else self._obstacle(call.module, call.trainer)
        if obstacle:
            self.reporter.warn_once(obstacle)
        # Only what was passed or must be: a base class may have defaults of its own.
        given = dict(call.given)
        rule = self._native_rules[call.hook]
        for option, is_on in levels._asdict().items():
            if given.get(option) is not None or is_on != rule[f"default_{option}"]:
                given[option] = is_on
        if given.get("sync_dist", False) is None:
            given["sync_dist"] = False
        if call.module.hooklog_group is not None and given.get("sync_dist_group") is None:
            given["sync_dist_group"] = call.module.hooklog_group
        self._log_natively(call, call.value, **given)

    def _log_natively(self, call: Call, value: Any, **options: Any) -> None:
        try:
            with _private.attached(call.module, call.trainer, call.hook):
                self._next_class.log(call.module, call.name, value, **options)
        except self._misconfiguration as error:
            raise InvalidLogError(call.name, "options", printable(error)) from error

    def _salvage(self, call: Call, error: HookLogError) -> None:
        """Warn of `error`, and deliver the value of the refused call as a summary."""
        outcome = "Nothing is logged."
        if not _has_nowhere_to_deliver(call):
            with suppress(InvalidLogError):
                self._write(replace(call, name=str(call.name)), "summary")
                outcome = "The value is delivered at once, as it is."
        self.reporter.report(error, outcome)


def _has_nowhere_to_deliver(call: Call) -> bool:
    return call.trainer is None and not call.module.hooklog_sinks


class _UserHooks(threading.local):
    """The user's open hooks, each with the hook of Lightning's in which it was opened."""

    def __init__(self) -> None:
        self.open: list[tuple[str | None, str | None]] = [(None, None)]
