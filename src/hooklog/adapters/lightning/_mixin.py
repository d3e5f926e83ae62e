"""The mixin for a LightningModule."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from hooklog._core.errors import HookLogError
from hooklog._core.extras import require
from hooklog._core.registry import Registry
from hooklog._core.rule import Hook
from hooklog._core.validator import OnViolation
from hooklog._logbook.book import Logbook
from hooklog._logbook.record import Sink
from hooklog.adapters.lightning import _fabric, _private, _signatures
from hooklog.adapters.lightning._call import Call
from hooklog.adapters.lightning._gate import Gate
from hooklog.adapters.lightning._installed import package_of, require_either
from hooklog.adapters.lightning._signatures import Options

require_either()
torch = require("torch", "lightning")

_GATE = "_hooklog_gate"
_Method = TypeVar("_Method", bound=Callable[..., Any])


class MixinError(HookLogError, TypeError):
    """The mixin stands where it cannot do its work."""


def _uncompiled(method: _Method) -> _Method:
    """Lightning's own `log` leaves the graph too; tracing ours would only add recompilations."""
    return torch.compiler.disable(method) if hasattr(torch, "compiler") else method


class HookLogMixin:
    """Checks each `self.log` against hooklog's rules: `class Net(HookLogMixin, LightningModule)`.

    The three attributes may be set on the class or on an instance. Without a registry, the rules
    are the preset of the installed Lightning.
    """

    hooklog_registry: Registry | None = None
    hooklog_on_violation: OnViolation = "raise"
    hooklog_sinks: Sequence[Sink] = ()

    __jit_ignored_attributes__: Sequence[str] = ("hooklog_registry", "hooklog_sinks", _GATE)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        base = getattr(package_of(cls), "LightningModule", None)
        if base in cls.__mro__[: cls.__mro__.index(HookLogMixin)]:
            raise MixinError(
                f"`{cls.__name__}` has HookLogMixin after LightningModule, where it would check "
                f"nothing.\nList it first: class {cls.__name__}(HookLogMixin, ...)."
            )
        inherited = getattr(cls, "trainer", None)
        if inherited is getattr(base, "trainer", None) and isinstance(inherited, property):
            cls.trainer = _private.clearing_stale_hook(inherited)  # type: ignore[attr-defined]

    @_uncompiled
    def hook(self, name: Hook) -> AbstractContextManager[None]:
        """A context in which `name`, a hook of your own, is the current hook."""
        if book := _fabric.logbook_of(self):
            return book.hook(name)
        return _gate_of(self).hook(self, name)

    @_uncompiled
    @_signatures.like(_signatures.log)
    def log(self, options: Options) -> None:
        """`LightningModule.log`, under the rule of the current hook."""
        name, value = options.pop("name"), options.pop("value")
        if book := _fabric.logbook_of(self):
            _fabric.relay(book, book.log, (name, value), options)
        else:
            _gate_of(self).log(self, Call(name, value, options), super().log)  # type: ignore[misc]

    @_uncompiled
    @_signatures.like(_signatures.log_dict)
    def log_dict(self, options: Options) -> None:
        """`LightningModule.log_dict`: all of the values or, if one is refused, none."""
        dictionary = options.pop("dictionary")
        if book := _fabric.logbook_of(self):
            _fabric.relay(book, book.log_dict, (dictionary,), options)
            return
        # The members of a MetricCollection stand or fall together, and a `log` of the user's
        # may yet rename, convert or drop a value.
        rehearses = type(self).log is HookLogMixin.log and isinstance(dictionary, Mapping)
        if rehearses and self.hooklog_on_violation == "raise":
            for name, value in dictionary.items():
                _gate_of(self).rehearse(self, Call(name, value, options))
        super().log_dict(dictionary, **options)  # type: ignore[misc]

    def save_hyperparameters(
        self,
        *args: Any,
        ignore: Sequence[str] | str | None = None,
        frame: FrameType | None = None,
        logger: bool = True,
    ) -> None:
        """Lightning's, less hooklog's objects: a checkpoint must load without hooklog."""
        module: Any = self
        frame = frame or sys._getframe(1)
        super().save_hyperparameters(*args, ignore=ignore, frame=frame, logger=logger)  # type: ignore[misc]
        if isinstance(module.hparams, dict):
            ours = [name for name, value in module.hparams.items() if _is_ours(value)]
            _private.forget_hyperparameters(module, ours)
            if ours:
                _gate_of(self).validator._warn(
                    f"{ours} are left out of the hyperparameters, so that checkpoints load "
                    f"without hooklog.\nSay so with save_hyperparameters(ignore={ours})."
                )

    def __getstate__(self) -> dict[str, Any]:
        state = _private.outside_any_hook(super().__getstate__())  # type: ignore[arg-type]
        state.pop(_GATE, None)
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
            book.validator._warn(
                f"`{type(module).__name__}` overrides {method}(), which therefore bypasses the "
                "logbook.\nGive the class that overrides it HookLogMixin as its first base."
            )


class _SharedSinks(list[Sink]):
    """A deep copy of the module, as for weight averaging, must not copy an open file."""

    def __deepcopy__(self, memo: object) -> list[Sink]:
        return list(self)


def _gate_of(module: HookLogMixin) -> Gate:
    """Made on first use: the mixin has no __init__ to get in the way of Lightning's."""
    gate: Gate | None = vars(module).get(_GATE)
    registry, on_violation = module.hooklog_registry, module.hooklog_on_violation
    if gate is None or gate.settings[0] is not registry or gate.settings[1] != on_violation:
        package = package_of(type(module))
        if package is None or not isinstance(module, package.LightningModule):
            raise MixinError(
                f"`{type(module).__name__}` is no LightningModule.\nPut HookLogMixin on the "
                "module, where it checks the callbacks' self.log too."
            )
        gate = vars(module)[_GATE] = Gate(package, registry, on_violation)
    return gate


def _is_ours(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else (value,)
    return any(type(item).__module__.startswith("hooklog.") for item in items)
