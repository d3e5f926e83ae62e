"""The verdict on each `self.log` of one module, and the route that its value takes."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import hooklog
from hooklog import HookLogError, InvalidLogError, Levels, NoActiveHookError, Registry, Validator
from hooklog.adapters.lightning import _direct, _private
from hooklog.adapters.lightning._call import Call, flattened, is_torchmetric
from hooklog.adapters.lightning._errors import also_instance_of
from hooklog.adapters.lightning._installed import ROOTS, preset_of
from hooklog.adapters.lightning._run import Run
from hooklog.integration import Hook, check_value, hook_name, key_names, printable

NativeLog = Callable[..., None]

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
_NO_HOOK = (
    "self.log() was called outside any hook that a Trainer runs on this module, so the value "
    "would go nowhere.\nMove the call into a hook, or open one: `with self.hook(name):`."
)


class Gate:
    """Judges a module's calls, and gives each one to the run, to Lightning or to the loggers.

    Args:
        package: `lightning.pytorch` or `pytorch_lightning`.
        registry, on_violation: The module's attributes.
        later_log: The class whose `log` comes after the mixin's.
    """

    def __init__(
        self, package: ModuleType, registry: Registry | None, on_violation: Any, later_log: type
    ) -> None:
        self.settings = registry, on_violation
        if registry is None:
            registry = Registry.preset(preset_of(package.__version__))
        self._validator = Validator(registry, on_violation=on_violation)
        self.reporter = self._validator.reporter
        self.reporter.packages.update((*ROOTS, "torch"))
        self._table = _private.native_table(package)
        self._takes_dicts = package.__version__.startswith("1.")
        self._misconfiguration = package.utilities.exceptions.MisconfigurationException
        # Such a class may change any argument, so the mixin cannot know what Lightning gets.
        self._overrider = None if later_log is package.LightningModule else later_log
        self._own = _OwnHooks()
        self._unheard: set[str] = set()  # names logged with logger=True, and no logger

    def connect(self, module: Any) -> Run:
        """Start following the run of the module's trainer."""
        trainer = _private.trainer_of(module)
        is_off = getattr(trainer, "barebones", False)  # and Lightning's `log` says so
        run = Run(module, self.reporter, reduces=not (is_off or self._obstacle(module, trainer)))
        _private.connect(trainer, run)
        return run

    def _obstacle(self, module: Any, trainer: Any) -> tuple[str, str] | None:
        """Return why no value of this run can be reduced here, and the way out."""
        if self._overrider:
            name, base = type(module).__name__, self._overrider.__name__
            fix = f"List that class first: class {name}({base}, HookLogMixin, LightningModule)."
            return f"`{base}.log` comes after the mixin, and may change any call", fix
        has_ranks = trainer.world_size == 1 or sys.modules["torch"].distributed.is_initialized()
        if trainer.strategy.root_device.type == "xla" or not has_ranks:
            fix = "Pass sync_dist=True for a value of all ranks."
            return "This strategy runs on XLA, or without torch.distributed", fix
        return None

    @contextmanager
    def hook(self, module: Any, name: Hook) -> Iterator[None]:
        with _private.in_running_trainer(module):
            self._own.open.append((hook_name(name), _private.current_hook(module)))
        try:
            yield
        finally:
            self._own.open.pop()

    def log(self, module: Any, call: Call, native_log: NativeLog) -> None:
        """Log all of the call's values or, if one is refused, none."""
        try:
            hook = _private.current_hook(module)
            levels, collected = self._judge(hook, call)
            run = _private.run_of(_private.trainer_of(module))
            if run and run.repeat(call, hook, levels):
                return
            self._flat(call).check()
            if collected == levels:
                self._collect(module, call, str(hook), levels, native_log)
            elif _has_nowhere_to_deliver(module):
                native_log(*call.items[0])  # which warns that there is no trainer
            else:
                self._bypass(module, self._flat(call), levels, collected, native_log)
        except _REFUSALS as error:
            if self.reporter.on_violation == "raise":
                raise also_instance_of(self._misconfiguration, error) from error.__cause__
            self._salvage(module, call, error)

    def _flat(self, call: Call) -> Call:
        return Call(flattened(call.items), call.given) if self._takes_dicts else call

    def _judge(self, native: str | None, call: Call) -> tuple[Levels, Levels]:
        """Return the levels under the innermost hook's rule, and those that Lightning collects."""
        own, opened_in = self._own.open[-1]
        hook = own if opened_in == native else native  # Lightning may fire a hook inside ours
        given = call.given
        levels, fault = self._validator.judge(hook, given.get("on_step"), given.get("on_epoch"))
        if isinstance(fault, NoActiveHookError):
            fault.args = (_NO_HOOK,)
        if levels == _NO_LEVELS:
            problem = printable(f"on_step and on_epoch are both False in `{hook}`.")
            fix = "Pass on_step=True or on_epoch=True."
            raise fault or InvalidLogError(call.items[0][0], "on_epoch", f"{problem}\n{fix}")
        if fault is not None:
            outcome = f"It is logged with on_step={levels.on_step}, on_epoch={levels.on_epoch}."
            self.reporter.report(fault, outcome)
        rule = self._table.get(native or "")
        if rule is None:
            return levels, _NO_LEVELS
        return levels, levels if True in rule["allowed_on_step"] else Levels(False, levels.on_epoch)

    def _collect(
        self, module: Any, call: Call, hook: str, levels: Levels, native_log: NativeLog
    ) -> None:
        """Have the value reduced over its step or epoch."""
        run = _private.run_of(_private.trainer_of(module)) or self.connect(module)
        if not (run.reduces and _has_our_group(module, call)):
            self._pass_on(module, call, hook, levels, native_log)
            return
        run.log(self._flat(call), hook, levels)
        if call.given.get("logger") and not run.trainer.loggers:
            for name in {name for name, _ in call.items} - self._unheard:
                self._unheard.add(name)
                with _private.discarding_results(run.trainer):  # for Lightning's own warning
                    native_log(name, 0.0, logger=True, batch_size=1, add_dataloader_idx=False)

    def _pass_on(
        self, module: Any, call: Call, hook: str, levels: Levels, native_log: NativeLog
    ) -> None:
        """Leave the value to Lightning, and say so once."""
        obstacle = self._obstacle(module, _private.trainer_of(module))
        if obstacle is None and not _has_our_group(module, call):
            fix = "Set the group as the module's hooklog_group, and leave sync_dist_group out."
            obstacle = "This call has a sync_dist_group of its own", fix
        if obstacle:
            why, fix = obstacle
            outcome = "so hooklog only checks the calls, and the values are Lightning's."
            self.reporter.warn_once(f"{why}, {outcome}\n{fix}")
        # Only what was given or must be: a base class may have defaults of its own.
        given, rule = dict(call.given), self._table[hook]
        if given.get("on_step") is not None or levels.on_step != rule["default_on_step"]:
            given["on_step"] = levels.on_step
        if given.get("on_epoch") is not None or levels.on_epoch != rule["default_on_epoch"]:
            given["on_epoch"] = levels.on_epoch
        if given.get("sync_dist", False) is None:
            given["sync_dist"] = False
        if module.hooklog_group is not None and given.get("sync_dist_group") is None:
            given["sync_dist_group"] = module.hooklog_group
        for name, value in call.items:
            try:
                native_log(name, value, **given)
            except self._misconfiguration as error:
                raise InvalidLogError(name, "options", printable(error)) from error

    def _bypass(
        self, module: Any, call: Call, levels: Levels, collected: Levels, native_log: NativeLog
    ) -> None:
        """Deliver at once the levels that Lightning does not collect here."""
        hook = str(_private.current_hook(module))
        for name, value in call.items:
            step_key, epoch_key = key_names(name, levels)
            if epoch_key and collected.on_epoch:
                # Monitors know a forked key by its plain name too.
                hidden = {**call.given, "logger": False, "prog_bar": False}
                for key, given in ((epoch_key, call.given), (name, hidden)):
                    self._collect(module, Call([(key, value)], given), hook, collected, native_log)
            if step_key:
                _direct.deliver(module, Call([(step_key, value)], call.given), "step")
            if epoch_key and not collected.on_epoch:
                _direct.deliver(module, Call([(epoch_key, value)], call.given), "epoch")

    def _salvage(self, module: Any, call: Call, error: HookLogError) -> None:
        """Warn of `error`, and deliver the numbers of the refused call as a summary."""
        computed = [
            (str(name), it.compute() if is_torchmetric(it) else it) for name, it in call.items
        ]
        numbers = []
        for name, value in flattened(computed):
            with suppress(InvalidLogError):
                numbers.append((name, check_value(name, value)))
        if not numbers or _has_nowhere_to_deliver(module):
            self.reporter.report(error, "Nothing is logged.")
            return
        self.reporter.report(error, "The value is delivered at once, as it is.")
        _direct.deliver(module, Call(numbers, call.given), "summary")


def _has_our_group(module: Any, call: Call) -> bool:
    group = call.given.get("sync_dist_group")
    if group is None or group is module.hooklog_group or not call.sync_dist:
        return True
    return module.hooklog_group is None and group is sys.modules["torch"].distributed.group.WORLD


def _has_nowhere_to_deliver(module: Any) -> bool:
    return _private.trainer_of(module) is None and not module.hooklog_sinks


class _OwnHooks(threading.local):
    """The user's open hooks, each with the hook of Lightning's in which it was opened."""

    def __init__(self) -> None:
        self.open: list[tuple[str | None, str | None]] = [(None, None)]
