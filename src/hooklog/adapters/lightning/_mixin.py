"""The mixin for a LightningModule."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, TypeVar

from hooklog._core.errors import HookLogError
from hooklog._core.extras import require
from hooklog._core.registry import Registry
from hooklog._core.rule import Hook
from hooklog._core.validator import OnViolation
from hooklog._logbook.record import Sink
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call
from hooklog.adapters.lightning._gate import Gate
from hooklog.adapters.lightning._installed import package_of, require_either

require_either()
torch = require("torch", "lightning")

_Method = TypeVar("_Method", bound=Callable[..., Any])


class MixinError(HookLogError, TypeError):
    """The mixin stands where it cannot do its work."""


def _uncompiled(method: _Method) -> _Method:
    """Lightning's own `log` leaves the graph too; tracing ours would only add recompilations."""
    return torch.compiler.disable(method) if hasattr(torch, "compiler") else method  # type: ignore[no-any-return]


class HookLogMixin:
    """Checks each `self.log` against hooklog's rules: `class Net(HookLogMixin, LightningModule)`.

    The three attributes may be set on the class or on an instance. Without a registry, the rules
    are the preset of the installed Lightning.
    """

    hooklog_registry: Registry | None = None
    hooklog_on_violation: OnViolation = "raise"
    hooklog_sinks: Sequence[Sink] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        base = getattr(package_of(cls), "LightningModule", None)
        if base in cls.__mro__[: cls.__mro__.index(HookLogMixin)]:
            raise MixinError(
                f"`{cls.__name__}` has HookLogMixin after LightningModule, where it would check "
                f"nothing.\nList it first: class {cls.__name__}(HookLogMixin, ...)."
            )

    @_uncompiled
    def hook(self, name: Hook) -> AbstractContextManager[None]:
        """A context in which `name`, a hook of your own, is the current hook."""
        if attached := _attached_to_fabric(self):
            return attached.book.hook(name)  # type: ignore[no-any-return]
        return _gate_of(self).hook(self, name)

    @_uncompiled
    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[[Any], Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """`LightningModule.log`, under the rule of the current hook."""
        options = _options(locals(), "name", "value")
        if attached := _attached_to_fabric(self):
            attached.log(name, value, **options)
        else:
            _gate_of(self).log(self, Call(name, value, options), super().log)  # type: ignore[misc]

    @_uncompiled
    def log_dict(
        self,
        dictionary: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[[Any], Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """`LightningModule.log_dict`: all of the values or, if one is refused, none."""
        options = _options(locals(), "dictionary")
        if attached := _attached_to_fabric(self):
            attached.log_dict(dictionary, **options)
            return
        # The members of a MetricCollection stand or fall together.
        if self.hooklog_on_violation == "raise" and isinstance(dictionary, Mapping):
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
        state: dict[str, Any] = super().__getstate__()  # type: ignore[assignment]
        state.pop("_hooklog_gate", None)
        if "hooklog_sinks" in state:
            state["hooklog_sinks"] = _SharedSinks(state["hooklog_sinks"])
        return state


class _SharedSinks(list[Sink]):
    """A deep copy of the module, as for weight averaging, must not copy an open file."""

    def __deepcopy__(self, memo: object) -> list[Sink]:
        return list(self)


def _gate_of(module: HookLogMixin) -> Gate:
    """Made on first use: the mixin has no __init__ to get in the way of Lightning's."""
    gate: Gate | None = vars(module).get("_hooklog_gate")
    registry, on_violation = module.hooklog_registry, module.hooklog_on_violation
    if gate is None or gate.settings[0] is not registry or gate.settings[1] != on_violation:
        package = package_of(type(module))
        if package is None or not isinstance(module, package.LightningModule):
            raise MixinError(
                f"`{type(module).__name__}` is no LightningModule.\nPut HookLogMixin on the "
                "module, where it checks the callbacks' self.log too."
            )
        gate = vars(module)["_hooklog_gate"] = Gate(package, registry, on_violation)
    return gate


def _attached_to_fabric(module: HookLogMixin) -> Any:
    """What the Fabric adapter left on the module's Fabric; None under a Trainer."""
    fabric = _private.fabric_of(module)
    if fabric is not None and not hasattr(fabric, "_hooklog"):
        raise MixinError(
            "This module runs under Fabric, which ignores on_step and on_epoch and checks no hook."
            "\nCall hooklog.adapters.fabric.attach(fabric) before fabric.setup()."
        )
    return None if fabric is None else fabric._hooklog


def _options(arguments: Mapping[str, Any], *others: str) -> dict[str, Any]:
    options = dict(arguments)
    for name in ("self", "__class__", *others):
        del options[name]
    return options


def _is_ours(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else (value,)
    return any(type(item).__module__.startswith("hooklog.") for item in items)
