"""The mixin for a LightningModule."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from hooklog import Logbook, Registry, Sink
from hooklog.adapters.lightning import _fabric, _hooks, _private, _signatures
from hooklog.adapters.lightning._call import Call
from hooklog.adapters.lightning._errors import MixinError
from hooklog.adapters.lightning._exact import EPOCH_END_HOOKS, ExactConnector
from hooklog.adapters.lightning._gate import Gate
from hooklog.adapters.lightning._installed import package_of, require_either
from hooklog.adapters.lightning._resume import START_HOOKS
from hooklog.integration import Hook, OnViolation, require

require_either()
torch = require("torch", "lightning")

_GATE = "_hooklog_gate"
_WATCHED_HOOKS = frozenset(("setup", "on_train_batch_end", *START_HOOKS, *EPOCH_END_HOOKS))
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _uncompiled(method: _Method) -> _Method:
    """Lightning's own `log` leaves the graph too; tracing ours would only add recompilations."""
    return torch.compiler.disable(method) if hasattr(torch, "compiler") else method


class HookLogMixin:
    """Puts `self.log` under hooklog's rules: `class Net(HookLogMixin, LightningModule)`.

    Set the attributes on the class or on an instance, at the latest in `setup`.

    Attributes:
        hooklog_registry: The rules. By default, the preset of the installed Lightning.
        hooklog_on_violation: `"raise"`, or `"warn"` to warn of a fault and save the value.
        hooklog_sinks: Callables that get a `Record` of each row that the loggers get.
        hooklog_exact: Whether hooklog reduces the values in Lightning's place.
        hooklog_group: The process group that `sync_dist=True` reduces over. By default, all ranks.

    Raises:
        MixinError: The class lists the mixin after `LightningModule`.
    """

    hooklog_registry: Registry | None = None
    hooklog_on_violation: OnViolation = "raise"
    hooklog_sinks: Sequence[Sink] = ()
    hooklog_exact: bool = False
    hooklog_group: Any = None

    __jit_ignored_attributes__: Sequence[str] = (
        "hooklog_registry",
        "hooklog_sinks",
        "hooklog_group",
        _GATE,
        _hooks.OUTER_RUNS,
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        base = getattr(package_of(cls), "LightningModule", None)
        if base in cls.__mro__[: cls.__mro__.index(HookLogMixin)]:
            raise MixinError(
                f"`{cls.__name__}` has HookLogMixin after LightningModule, where it would check "
                f"nothing.\nList it first: class {cls.__name__}(HookLogMixin, ...)."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        """Follow Lightning's current hook and trainer, which change where no callback runs."""
        attributes = self.__dict__
        if name == "_current_fx_name":
            # It is set some 40 times a batch, so sparing it torch's checks pays for the rest.
            previous, attributes[name] = attributes.get(name), value
            is_watched = (value or previous) in _WATCHED_HOOKS
            if is_watched and (self.hooklog_exact or previous == "setup"):
                _on_hook_change(self, previous, value)
            return
        # A callback may take the trainer off for a moment, in a hook that is still running.
        if name == "trainer" and value is not None and attributes.get("_trainer") is not None:
            _hooks.before_run(self, value)
        super().__setattr__(name, value)

    @_uncompiled
    def hook(self, name: Hook) -> AbstractContextManager[None]:
        """Open a hook of your own: `with self.hook(name):`.

        Args:
            name: The hook, whose rule is in `hooklog_registry`.

        Returns:
            A context in which `self.log` follows that rule.
        """
        if book := _fabric.logbook_of(self):
            return book.hook(name)
        return _gate_of(self).hook(self, name)

    @_uncompiled
    @_signatures.like(_signatures.log)
    def log(self, options: dict[str, Any]) -> None:
        """Log one value as `LightningModule.log` does, under the rule of the current hook.

        The arguments are Lightning's. `on_step` and `on_epoch` default to what the rule says.

        Raises:
            HookLogError: The call is refused. The error is a `MisconfigurationException` too.
            LogbookStateError: The ranks would mix up their keys or wait for each other for ever.
        """
        name, value = options.pop("name"), options.pop("value")
        if book := _fabric.logbook_of(self):
            _fabric.relay(book, book.log, (name, value), options)
            return
        with _hooks.in_running_trainer(self):
            _gate_of(self).log(self, _call_of(self, name, value, options), super().log)  # type: ignore[misc]

    @_uncompiled
    @_signatures.like(_signatures.log_dict)
    def log_dict(self, options: dict[str, Any]) -> None:
        """Log several values as `LightningModule.log_dict` does: all of them, or none.

        The arguments are Lightning's.

        Raises:
            HookLogError: As for `log`.
        """
        dictionary = options.pop("dictionary")
        if book := _fabric.logbook_of(self):
            _fabric.relay(book, book.log_dict, (dictionary,), options)
            return
        # The members of a MetricCollection stand or fall together, and a `log` of the user's
        # may yet rename, convert or drop a value.
        rehearses = type(self).log is HookLogMixin.log and isinstance(dictionary, Mapping)
        if rehearses and dictionary and self.hooklog_on_violation == "raise":
            calls = [_call_of(self, name, value, options) for name, value in dictionary.items()]
            with _hooks.in_running_trainer(self):
                _gate_of(self).rehearse(self, calls)
        super().log_dict(dictionary, **options)  # type: ignore[misc]

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Sequence[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Save arguments as Lightning's method does, except hooklog's registries and sinks.

        A checkpoint then loads without hooklog. Each one that `ignore` lacks gives a warning. The
        arguments are Lightning's.
        """
        module: Any = self
        frame = frame or sys._getframe(1)
        super().save_hyperparameters(*args, ignore=ignore, frame=frame, logger=logger)  # type: ignore[misc]
        if isinstance(module.hparams, dict):
            ours = [name for name, value in module.hparams.items() if _is_ours(value)]
            for name in ours:
                del module.hparams[name]
                module._hparams_initial.pop(name, None)
            if ours:
                _gate_of(self).reporter.warn(
                    f"{ours} are left out of the hyperparameters, so that checkpoints load "
                    f"without hooklog.\nSay so with save_hyperparameters(ignore={ours})."
                )

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no hook of any run, and a process group cannot be copied."""
        state: dict[str, Any] = {**super().__getstate__(), "_current_fx_name": None}  # type: ignore[dict-item]
        for name in (_GATE, _hooks.OUTER_RUNS, "hooklog_group"):
            state.pop(name, None)
        if "hooklog_sinks" in state:
            state["hooklog_sinks"] = _SharedSinks(state["hooklog_sinks"])
        return state


def adopt(module: Any, book: Logbook) -> None:
    """Send the `self.log` of a module under Fabric to `book`, also if it lacks the mixin."""
    base = getattr(package_of(type(module)), "LightningModule", None)
    if base is None or not isinstance(module, base) or isinstance(module, HookLogMixin):
        return
    for method in ("log", "log_dict"):
        if getattr(type(module), method) is getattr(base, method):
            setattr(module, method, partial(getattr(HookLogMixin, method), module))
        else:
            book.validator.reporter.warn(
                f"`{type(module).__name__}` overrides {method}(), which therefore bypasses the "
                "logbook.\nGive the class that overrides it HookLogMixin as its first base."
            )


class _SharedSinks(list[Sink]):
    """A deep copy of the module, as for weight averaging, must not copy an open file."""

    def __deepcopy__(self, memo: object) -> list[Sink]:
        return list(self)


def _on_hook_change(module: Any, previous: str | None, hook: str | None) -> None:
    with _hooks.in_running_trainer(module):
        trainer = _private.trainer_of(module)
        if _private.status_of(trainer) != "running":  # the other ranks would not answer
            return
        if (previous, hook) == ("setup", None):  # which may set the mixin's attributes
            _gate_of(module).connect(module)
        elif isinstance(trainer._logger_connector, ExactConnector):
            trainer._logger_connector.on_hook_change(previous, hook)


def _call_of(module: HookLogMixin, name: str, value: Any, given: dict[str, Any]) -> Call:
    if module.hooklog_group is not None and given.get("sync_dist_group") is None:
        given = {**given, "sync_dist_group": module.hooklog_group}
    return Call(name, value, given)


def _gate_of(module: HookLogMixin) -> Gate:
    """Made on first use: the mixin has no __init__ to get in the way of Lightning's."""
    gate: Gate | None = vars(module).get(_GATE)
    registry, on_violation = module.hooklog_registry, module.hooklog_on_violation
    if gate is None or gate.settings[0] is not registry or gate.settings[1] != on_violation:
        package = package_of(type(module))
        if package is None or not isinstance(module, package.LightningModule):
            raise MixinError(
                f"`{type(module).__name__}` is not a LightningModule.\nPut HookLogMixin on the "
                "module, where it checks the callbacks' self.log too."
            )
        bases = type(module).__mro__
        later = bases[bases.index(HookLogMixin) + 1 :]
        later_log = next(base for base in later if "log" in vars(base))
        gate = vars(module)[_GATE] = Gate(package, registry, on_violation, later_log)
    return gate


def _is_ours(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else (value,)
    return any(type(item).__module__.startswith("hooklog.") for item in items)
