"""The verdict on each `self.log` of one module, and the way that its value takes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from hooklog._core.errors import (
    HookLogError,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    UnknownHookError,
)
from hooklog._core.extras import release
from hooklog._core.levels import NOWHERE, Levels, key_names
from hooklog._core.registry import Registry
from hooklog._core.rule import Hook, hook_name
from hooklog._core.text import printable
from hooklog._core.validator import Validator
from hooklog._logbook.errors import InvalidLogError, KeyConflictError, both_levels_off
from hooklog._logbook.values import as_number
from hooklog.adapters.lightning import _direct, _private, _records
from hooklog.adapters.lightning._call import Call, check_value_of, fault_of, is_metric
from hooklog.adapters.lightning._installed import ROOTS, preset_of

# Not every HookLogError: one from a sink comes after the loggers have the value.
_REFUSALS = (
    InvalidLogError,
    KeyConflictError,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    UnknownHookError,
)
_NO_HOOK = (
    "self.log() was called outside any hook that a Trainer runs on this module, so the value "
    "would go nowhere.\nMove the call into a hook, or open one: `with self.hook(name):`."
)


class Gate:
    def __init__(self, package: ModuleType, registry: Registry | None, on_violation: Any) -> None:
        self.settings = registry, on_violation
        if registry is None:
            registry = Registry.preset(preset_of(package.__version__))
        self.validator = Validator(registry, on_violation=on_violation)
        self.validator._warn.packages.update((*ROOTS, "torch"))
        self._table = _private.native_table(package)
        self._takes_dicts = release(package.__version__) < (2,)
        self._refusal = package.utilities.exceptions.MisconfigurationException
        self._own = _OwnHooks()

    @contextmanager
    def hook(self, module: Any, name: Hook) -> Iterator[None]:
        self._own.open.append((hook_name(name), _private.current_hook(module)))
        try:
            yield
        finally:
            self._own.open.pop()

    def log(self, module: Any, call: Call, native_log: Callable[..., None]) -> None:
        hook, native = self._hooks(module)
        try:
            levels = self._levels(hook, call)
            check_value_of(call, self._takes_dicts)
            collected = self._native_levels(native, levels)
            if collected == levels:
                self._collect(module, call, levels, native_log)
            elif _has_nowhere_to_deliver(module):
                native_log(call.name, call.value)  # which warns that there is no trainer
            else:
                self._bypass(module, call, levels, collected, native_log)
        except _REFUSALS as error:
            if self.validator.on_violation == "raise":
                raise
            self._salvage(module, call, error)

    def rehearse(self, module: Any, call: Call) -> None:
        """Raise what `log` would raise, and log nothing."""
        hook, native = self._hooks(module)
        levels = self._levels(hook, call)
        check_value_of(call, self._takes_dicts)
        collects = self._native_levels(native, levels) == levels
        if collects and (fault := fault_of(module, call.but(**levels._asdict()), str(native))):
            raise fault

    def _hooks(self, module: Any) -> tuple[str | None, str | None]:
        """The innermost hook, and Lightning's. It may fire its own inside one of the user's."""
        native = _private.current_hook(module)
        own, opened_in = self._own.open[-1]
        return own if opened_in == native else native, native

    def _levels(self, hook: str | None, call: Call) -> Levels:
        on_step, on_epoch = call.options["on_step"], call.options["on_epoch"]
        try:
            levels, fault = self.validator._verdicts[hook][on_step][on_epoch], None
        except (KeyError, TypeError):
            levels, fault = self.validator._judge(hook, on_step, on_epoch)
        if isinstance(fault, NoActiveHookError):
            fault.args = (_NO_HOOK,)
        if levels == NOWHERE:
            raise fault or both_levels_off(call.name, hook)
        if fault is not None:
            outcome = f"It is logged with on_step={levels.on_step}, on_epoch={levels.on_epoch}."
            self.validator._report(fault, outcome)
        return levels

    def _native_levels(self, native: str | None, levels: Levels) -> Levels:
        """Those of `levels` that Lightning delivers from its hook `native`."""
        rule = None if native is None else self._table.get(native)
        if rule is None:
            return NOWHERE
        return levels if True in rule["allowed_on_step"] else Levels(False, levels.on_epoch)

    def _collect(
        self, module: Any, call: Call, levels: Levels, native_log: Callable[..., None]
    ) -> None:
        """Leave the value to Lightning."""
        _private.listen(_private.trainer_of(module), _records.Listener)
        hook = str(_private.current_hook(module))
        needed = {
            option: level
            for option, level in levels._asdict().items()
            if call.options[option] is not None or level != self._table[hook][f"default_{option}"]
        }
        try:
            native_log(call.name, call.value, **{**call.options, **needed})
        except self._refusal as error:
            fault = fault_of(module, call.but(**levels._asdict()), hook)
            raise fault or InvalidLogError(call.name, "options", printable(error)) from error

    def _bypass(
        self,
        module: Any,
        call: Call,
        levels: Levels,
        collected: Levels,
        native_log: Callable[..., None],
    ) -> None:
        """Deliver the levels that Lightning does not collect here at once."""
        step_key, epoch_key = key_names(call.name, levels)
        if epoch_key is not None and collected.on_epoch:
            self._collect(module, call._replace(name=epoch_key), collected, native_log)
            # Monitors know a forked key by its plain name too.
            self._collect(module, call.but(logger=False, prog_bar=False), collected, native_log)
            epoch_key = None
        if step_key is not None:
            _direct.deliver(module, call._replace(name=step_key), "step")
        if epoch_key is not None:
            _direct.deliver(module, call._replace(name=epoch_key), "epoch")

    def _salvage(self, module: Any, call: Call, error: HookLogError) -> None:
        """Warn of `error`, and deliver the numbers of the refused call as a summary."""
        if is_metric(call.value):
            call = call._replace(value=call.value.compute())
        numbers = [leaf for leaf in call.leaves() if as_number(leaf.value) is not None]
        if not numbers or _has_nowhere_to_deliver(module):
            self.validator._report(error, "Nothing is logged.")
            return
        self.validator._report(error, "The value is delivered at once, as it is.")
        for leaf in numbers:
            _direct.deliver(module, leaf._replace(name=str(leaf.name)), "summary")


def _has_nowhere_to_deliver(module: Any) -> bool:
    return _private.trainer_of(module) is None and not module.hooklog_sinks


class _OwnHooks(threading.local):
    """The user's open hooks, each with the hook of Lightning's in which it was opened."""

    def __init__(self) -> None:
        self.open: list[tuple[str | None, str | None]] = [(None, None)]
