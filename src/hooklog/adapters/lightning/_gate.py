"""The verdict on each `self.log` of one module, and the route that its value takes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import hooklog
from hooklog import HookLogError, InvalidLogError, Levels, NoActiveHookError, Registry, Validator
from hooklog.adapters.lightning import _direct, _hooks, _private
from hooklog.adapters.lightning._call import Call, is_metric
from hooklog.adapters.lightning._connector import Connector
from hooklog.adapters.lightning._errors import MixinError, also_instance_of
from hooklog.adapters.lightning._exact import ExactConnector
from hooklog.adapters.lightning._installed import ROOTS, preset_of
from hooklog.adapters.lightning._native import NativeConnector
from hooklog.adapters.lightning._resume import ResumingConnector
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
    """Judges a module's calls, and passes each one to the trainer's connector or around it.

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

    def connect(self, module: Any) -> Connector:
        """Start following the run of the module's trainer, in the mode that the module asks for."""
        trainer = module._trainer
        # A barebones trainer has logging off, and Lightning's `log` says so.
        if not module.hooklog_exact or getattr(trainer, "barebones", False):
            return NativeConnector.install(trainer, module, self.reporter)
        if self._overrider:
            name, base = type(module).__name__, self._overrider.__name__
            raise MixinError(
                f"hooklog_exact would bypass `{base}.log`.\nList that class before the mixin: "
                f"class {name}({base}, HookLogMixin, LightningModule)."
            )
        kind = ResumingConnector if trainer.state.fn == "fit" else ExactConnector
        return kind.install(trainer, module, self.reporter)

    @contextmanager
    def hook(self, module: Any, name: Hook) -> Iterator[None]:
        with _hooks.in_running_trainer(module):
            self._own.open.append((hook_name(name), _hooks.current_hook(module)))
        try:
            yield
        finally:
            self._own.open.pop()

    def log(self, module: Any, call: Call, native_log: NativeLog) -> None:
        try:
            levels, collected = self._judge(module, call)
            if collected == levels:
                self._collect(module, call, levels, native_log)
            elif _has_nowhere_to_deliver(module):
                native_log(call.name, call.value)  # which warns that there is no trainer
            else:
                self._bypass(module, call, levels, collected, native_log)
        except _REFUSALS as error:
            if self.reporter.on_violation == "raise":
                raise also_instance_of(self._misconfiguration, error) from error.__cause__
            self._salvage(module, call, error)

    def rehearse(self, module: Any, calls: list[Call]) -> None:
        """Raise what `log` would raise for one of `calls`, which share their options."""
        try:
            verdicts = [self._judge(module, call) for call in calls]
            levels, collected = verdicts[0]
            if collected == levels and not self._overrider:
                self._connector(module).check_all(calls, module._current_fx_name, levels)
        except _REFUSALS as error:
            raise also_instance_of(self._misconfiguration, error) from None

    def _judge(self, module: Any, call: Call) -> tuple[Levels, Levels]:
        """Return the levels under the innermost hook's rule, and those that Lightning collects."""
        native = _hooks.current_hook(module)
        own, opened_in = self._own.open[-1]
        hook = own if opened_in == native else native  # Lightning may fire a hook inside ours
        options = call.options
        levels, fault = self._validator.judge(hook, options["on_step"], options["on_epoch"])
        if isinstance(fault, NoActiveHookError):
            fault.args = (_NO_HOOK,)
        if levels == _NO_LEVELS:
            problem = printable(f"on_step and on_epoch are both False in `{hook}`.")
            fix = "Pass on_step=True or on_epoch=True."
            raise fault or InvalidLogError(call.name, "on_epoch", f"{problem}\n{fix}")
        if fault is not None:
            outcome = f"It is logged with on_step={levels.on_step}, on_epoch={levels.on_epoch}."
            self.reporter.report(fault, outcome)
        call.check(self._takes_dicts)
        rule = self._table.get(native or "")
        if rule is None:
            return levels, _NO_LEVELS
        return levels, levels if True in rule["allowed_on_step"] else Levels(False, levels.on_epoch)

    def _connector(self, module: Any) -> Connector:
        connector = module._trainer._logger_connector
        return connector if isinstance(connector, Connector) else self.connect(module)

    def _collect(self, module: Any, call: Call, levels: Levels, native_log: NativeLog) -> None:
        """Have the value reduced over its step or epoch."""
        hook, connector = module._current_fx_name, self._connector(module)
        if not self._overrider:
            connector.collect(call, hook, levels)
        if isinstance(connector, ExactConnector):
            return
        # Pass on only what was given or must be: a base class may have defaults of its own.
        given, rule = dict(call.given), self._table[hook]
        if call.options["on_step"] is not None or levels.on_step != rule["default_on_step"]:
            given["on_step"] = levels.on_step
        if call.options["on_epoch"] is not None or levels.on_epoch != rule["default_on_epoch"]:
            given["on_epoch"] = levels.on_epoch
        try:
            native_log(call.name, call.value, **given)
        except self._misconfiguration as error:
            raise InvalidLogError(call.name, "options", printable(error)) from error

    def _bypass(
        self, module: Any, call: Call, levels: Levels, collected: Levels, native_log: NativeLog
    ) -> None:
        """Deliver at once the levels that Lightning does not collect here."""
        step_key, epoch_key = key_names(call.name, levels)
        if epoch_key is not None and collected.on_epoch:
            self._collect(module, call.replace(epoch_key), collected, native_log)
            # Monitors know a forked key by its plain name too.
            hidden = call.replace(call.name, logger=False, prog_bar=False)
            self._collect(module, hidden, collected, native_log)
            epoch_key = None
        if step_key is not None:
            _direct.deliver(module, call.replace(step_key), "step")
        if epoch_key is not None:
            _direct.deliver(module, call.replace(epoch_key), "epoch")

    def _salvage(self, module: Any, call: Call, error: HookLogError) -> None:
        """Warn of `error`, and deliver the numbers of the refused call as a summary."""
        value = call.value.compute() if is_metric(call.value) else call.value
        numbers = []
        for leaf in Call(str(call.name), value, call.given).leaves():
            with suppress(InvalidLogError):
                check_value(leaf.name, leaf.value)
                numbers.append(leaf)
        if not numbers or _has_nowhere_to_deliver(module):
            self.reporter.report(error, "Nothing is logged.")
            return
        self.reporter.report(error, "The value is delivered at once, as it is.")
        for leaf in numbers:
            _direct.deliver(module, leaf, "summary")


def _has_nowhere_to_deliver(module: Any) -> bool:
    return _private.trainer_of(module) is None and not module.hooklog_sinks


class _OwnHooks(threading.local):
    """The user's open hooks, each with the hook of Lightning's in which it was opened."""

    def __init__(self) -> None:
        self.open: list[tuple[str | None, str | None]] = [(None, None)]
