"""The verdict on each `self.log` of one module, and the route that its value takes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from packaging.version import Version

from hooklog import (
    HookLogError,
    InvalidLogError,
    KeyConflictError,
    LevelNotAllowedError,
    Levels,
    LoggingForbiddenError,
    NoActiveHookError,
    Registry,
    UnknownHookError,
    Validator,
)
from hooklog.adapters.lightning import _direct, _hooks, _private
from hooklog.adapters.lightning._call import Call, check_name_and_value, is_metric
from hooklog.adapters.lightning._connector import Connector
from hooklog.adapters.lightning._errors import MixinError, also_instance_of
from hooklog.adapters.lightning._installed import ROOTS, preset_of
from hooklog.adapters.lightning._native import NativeConnector
from hooklog.adapters.lightning._resume import ResumingConnector
from hooklog.integration import Hook, check_value, hook_name, key_names, printable

NativeLog = Callable[..., None]

# Not every HookLogError: one from a sink comes after the loggers have the value.
_REFUSALS = (
    InvalidLogError,
    KeyConflictError,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    UnknownHookError,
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
        self._takes_dicts = Version(package.__version__).major < 2
        self._misconfiguration = package.utilities.exceptions.MisconfigurationException
        # Such a class may change any argument, so the mixin cannot know what Lightning gets.
        self._overrider = None if later_log is package.LightningModule else later_log
        self._own = _OwnHooks()

    def connect(self, module: Any) -> Connector:
        """Start following the run of the module's trainer, in the mode that the module asks for."""
        if module.hooklog_exact and self._overrider:
            name, base = type(module).__name__, self._overrider.__name__
            raise MixinError(
                f"hooklog_exact would bypass `{base}.log`.\nList that class before the mixin: "
                f"class {name}({base}, HookLogMixin, LightningModule)."
            )
        kind = ResumingConnector if module.hooklog_exact else NativeConnector
        return kind.install(_private.trainer_of(module), module, self.reporter)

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
            native, levels = self._judge(module, call)
            collected = self._native_levels(native, levels)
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

    def rehearse(self, module: Any, call: Call) -> None:
        """Raise what `log` would raise, and log nothing."""
        try:
            native, levels = self._judge(module, call)
            if self._native_levels(native, levels) == levels and not self._overrider:
                for leaf in _with_group(module, call).leaves():
                    self._connector(module).check(leaf, str(native), levels)
        except _REFUSALS as error:
            raise also_instance_of(self._misconfiguration, error) from None

    def _judge(self, module: Any, call: Call) -> tuple[str | None, Levels]:
        """Return Lightning's current hook, and the levels under the innermost hook's rule."""
        native = _hooks.current_hook(module)
        own, opened_in = self._own.open[-1]
        hook = own if opened_in == native else native  # Lightning may fire a hook inside ours
        levels, fault = self._validator.judge(
            hook, call.options["on_step"], call.options["on_epoch"]
        )
        if isinstance(fault, NoActiveHookError):
            fault.args = (_NO_HOOK,)
        if levels == _NO_LEVELS:
            problem = printable(f"on_step and on_epoch are both False in `{hook}`.")
            fix = "Pass on_step=True or on_epoch=True."
            raise fault or InvalidLogError(call.name, "on_epoch", f"{problem}\n{fix}")
        if fault is not None:
            outcome = f"It is logged with on_step={levels.on_step}, on_epoch={levels.on_epoch}."
            self.reporter.report(fault, outcome)
        check_name_and_value(call, self._takes_dicts)
        return native, levels

    def _native_levels(self, native: str | None, levels: Levels) -> Levels:
        """Those of `levels` that Lightning delivers from its hook `native`."""
        rule = None if native is None else self._table.get(native)
        if rule is None:
            return _NO_LEVELS
        return levels if True in rule["allowed_on_step"] else Levels(False, levels.on_epoch)

    def _connector(self, module: Any) -> Connector:
        connector = module._trainer._logger_connector
        return connector if isinstance(connector, Connector) else self.connect(module)

    def _collect(self, module: Any, call: Call, levels: Levels, native_log: NativeLog) -> None:
        """Have the value reduced over its step or epoch."""
        call, hook = _with_group(module, call), module._current_fx_name
        leave = partial(self._leave_to_lightning, call, hook, levels, native_log)
        connector = self._connector(module)
        if self._overrider:
            leave()
        else:
            connector.collect(call, hook, levels, leave)

    def _leave_to_lightning(
        self, call: Call, hook: str, levels: Levels, native_log: NativeLog
    ) -> None:
        """Pass on only what was given or must be: a base class may have defaults of its own."""
        needed = {
            option: level
            for option, level in levels._asdict().items()
            if call.options[option] is not None or level != self._table[hook][f"default_{option}"]
        }
        try:
            native_log(call.name, call.value, **{**call.given, **needed})
        except self._misconfiguration as error:
            raise InvalidLogError(call.name, "options", printable(error)) from error

    def _bypass(
        self, module: Any, call: Call, levels: Levels, collected: Levels, native_log: NativeLog
    ) -> None:
        """Deliver at once the levels that Lightning does not collect here."""
        step_key, epoch_key = key_names(call.name, levels)
        if epoch_key is not None and collected.on_epoch:
            self._collect(module, call._replace(name=epoch_key), collected, native_log)
            # Monitors know a forked key by its plain name too.
            hidden = call.with_options(logger=False, prog_bar=False)
            self._collect(module, hidden, collected, native_log)
            epoch_key = None
        if step_key is not None:
            _direct.deliver(module, call._replace(name=step_key), "step")
        if epoch_key is not None:
            _direct.deliver(module, call._replace(name=epoch_key), "epoch")

    def _salvage(self, module: Any, call: Call, error: HookLogError) -> None:
        """Warn of `error`, and deliver the numbers of the refused call as a summary."""
        if is_metric(call.value):
            call = call._replace(value=call.value.compute())
        numbers = [leaf for leaf in call.leaves() if _is_number(leaf.value)]
        if not numbers or _has_nowhere_to_deliver(module):
            self.reporter.report(error, "Nothing is logged.")
            return
        self.reporter.report(error, "The value is delivered at once, as it is.")
        for leaf in numbers:
            _direct.deliver(module, leaf._replace(name=str(leaf.name)), "summary")


def _with_group(module: Any, call: Call) -> Call:
    if module.hooklog_group is None or call.options["sync_dist_group"] is not None:
        return call
    return call.with_options(sync_dist_group=module.hooklog_group)


def _is_number(value: object) -> bool:
    try:
        check_value("value", value)
    except InvalidLogError:
        return False
    return True


def _has_nowhere_to_deliver(module: Any) -> bool:
    return _private.trainer_of(module) is None and not module.hooklog_sinks


class _OwnHooks(threading.local):
    """The user's open hooks, each with the hook of Lightning's in which it was opened."""

    def __init__(self) -> None:
        self.open: list[tuple[str | None, str | None]] = [(None, None)]
