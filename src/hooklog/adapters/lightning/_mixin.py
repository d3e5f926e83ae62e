"""The mixin for a LightningModule."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from hooklog import InvalidLogError, Logbook, LogbookStateError, Registry, Sink
from hooklog.adapters.lightning import _call, _private
from hooklog.adapters.lightning._errors import MixinError
from hooklog.adapters.lightning._gate import Gate
from hooklog.adapters.lightning._installed import package_of, torch
from hooklog.adapters.lightning._run import WATCHED_HOOKS
from hooklog.integration import Hook, OnViolation

_GATE = "_hooklog_gate"
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _uncompiled(method: _Method) -> _Method:
    """Keep `method` out of compiled graphs, as Lightning's own `log` is."""
    return torch.compiler.disable(method) if hasattr(torch, "compiler") else method


class HookLogMixin:
    """Checks and reduces what `self.log` gets: `class Net(HookLogMixin, LightningModule)`.

    Set the attributes on the class or on an instance, at the latest in `setup`.

    Attributes:
        hooklog_registry: The rules. By default, the preset of the installed Lightning.
        hooklog_on_violation: `"raise"`, or `"warn"` to warn of a fault and save the value.
        hooklog_sinks: Callables that get a `Record` of each row that the loggers get.
        hooklog_group: The process group that values are reduced over. By default, all ranks.

    Raises:
        MixinError: The class lists the mixin after `LightningModule`.
    """

    hooklog_registry: Registry | None = None
    hooklog_on_violation: OnViolation = "raise"
    hooklog_sinks: Sequence[Sink] = ()
    hooklog_group: Any = None

    __jit_ignored_attributes__: Sequence[str] = (
        "hooklog_registry",
        "hooklog_sinks",
        "hooklog_group",
        _GATE,
        _private.OUTER_RUNS,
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
        if name == _private.HOOK:
            # It is set some 40 times a batch, so sparing it torch's checks pays for the rest.
            previous = self.__dict__.get(name)
            self.__dict__[name] = value
            if previous is None and value in WATCHED_HOOKS:
                if run := _private.run_of(_running_trainer(self)):
                    run.on_hook(value)
            elif previous == "setup" and value is None and (trainer := _running_trainer(self)):
                _gate_of(self).connect(self, trainer)  # only now: `setup` may set the attributes
            return
        if name == "trainer":
            _private.note_outer_runs(self, value)
        super().__setattr__(name, value)

    @_uncompiled
    def hook(self, name: Hook) -> AbstractContextManager[None]:
        """Open a hook of your own: `with self.hook(name):`.

        Args:
            name: The hook, whose rule is in `hooklog_registry`.

        Returns:
            A context in which `self.log` follows that rule.
        """
        if _private.fabric_of(self):
            return _fabrics_logbook(self).hook(name)
        return _gate_of(self).hook(self, name)

    @_call.shown_as(_call.log)
    @_uncompiled
    def log(self, name: str, value: Any, *args: Any, **given: Any) -> None:
        """Log one value as `LightningModule.log` does, under the rule of the current hook.

        The arguments are Lightning's. `on_step` and `on_epoch` default to what the rule says. The
        value is reduced over the ranks unless `sync_dist` is False; then the first rank's stands.

        Raises:
            HookLogError: The call is refused. The error is a `MisconfigurationException` too.
        """
        if args or not given.keys() <= _call.LOG_OPTIONS.keys():
            _call.log(self, name, value, *args, **given)  # for Python's own TypeError
            given.update(zip(_call.LOG_OPTIONS, args, strict=False))
        if _private.fabric_of(self):
            _log_under_fabric(self, {name: value}, given)
        else:
            _gate_of(self).log(self, [(name, value)], given)

    @_call.shown_as(_call.log_dict)
    @_uncompiled
    def log_dict(self, dictionary: Any, *args: Any, **given: Any) -> None:
        """Log several values as `LightningModule.log_dict` does: all of them, or none.

        The arguments are Lightning's.

        Raises:
            HookLogError: As for `log`.
        """
        _call.log_dict(self, dictionary, *args, **given)
        given.update(zip(_call.LOG_DICT_OPTIONS, args, strict=False))
        # Warn mode saves each good value instead. A module that Fabric has adopted lacks the mixin.
        is_strict = isinstance(self, HookLogMixin) and self.hooklog_on_violation == "raise"
        if _private.fabric_of(self):
            _log_under_fabric(self, dict(dictionary.items()), given)
        elif is_strict and isinstance(dictionary, Mapping) and not _overrides_logging(type(self)):
            _gate_of(self).log(self, list(dictionary.items()), given)
        else:  # one at a time, and Lightning's own default for sync_dist would be False
            super().log_dict(dictionary, **{"sync_dist": None, **given})  # type: ignore[misc]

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
            dropped = [name for name, value in module.hparams.items() if _is_hooklogs(value)]
            for name in dropped:
                _private.drop_hyperparameter(module, name)
            if dropped:
                _gate_of(self).reporter.warn(
                    f"{dropped} are left out of the hyperparameters, so that checkpoints load "
                    f"without hooklog.\nSay so with save_hyperparameters(ignore={dropped})."
                )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the current hook and runs, and the process group, which cannot be copied."""
        state: dict[str, Any] = {**super().__getstate__(), _private.HOOK: None}  # type: ignore[dict-item]
        for name in (_GATE, _private.OUTER_RUNS, "hooklog_group"):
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


def _fabrics_logbook(module: Any) -> Logbook:
    """The logbook attached to the module's Fabric."""
    fabric = _private.fabric_of(module)
    if not hasattr(fabric, "_hooklog"):
        raise LogbookStateError(
            "This module runs under Fabric, which ignores on_step and on_epoch and checks no hook."
            "\nCall hooklog.adapters.fabric.attach(fabric) before fabric.setup()."
        )
    book: Logbook = fabric._hooklog.book
    return book


def _log_under_fabric(module: Any, values: dict[str, Any], given: dict[str, Any]) -> None:
    """Give `values` and the `given` options to the logbook, which does the Trainer's work."""
    book = _fabrics_logbook(module)
    validator = book.validator
    call = _call.Call(next(iter(values), ""), None, given)
    on_step = call.option("on_step")
    on_epoch = call.option("on_epoch")
    # Fabric has neither monitors nor a progress bar.
    if call.option("logger") is False or not values:
        validator.resolve_current(on_step, on_epoch)
        return
    numbers = [name for name, value in values.items() if not _call.is_torchmetric(value)]
    if numbers and call.batch_size() is None and call.reduction == "mean":
        is_for_epoch = validator.judge(validator.current, on_step, on_epoch).levels.on_epoch
        is_in_batch = validator.judge(validator.current, on_step=True, on_epoch=None).fault is None
        if is_for_epoch and is_in_batch:
            problem = (
                "its mean over the epoch needs the batch's size, which Fabric does not know.\n"
                "Pass batch_size= to self.log()."
            )
            error = InvalidLogError(numbers[0], "batch_size", problem)
            validator.reporter.report(error, "All batches get the same weight.")
    book.log_dict(
        values,
        on_step=on_step,
        on_epoch=on_epoch,
        reduce=call.reduction,
        weight=call.weight(),
        sync=call.sync_dist is not False,
    )


class _SharedSinks(list[Sink]):
    """Sinks that a deep copy of the module shares, since an open file cannot be copied."""

    def __deepcopy__(self, memo: object) -> list[Sink]:
        return list(self)


def _overrides_logging(cls: type) -> bool:
    """Whether a method of the user's may yet rename, convert or drop a value of `log_dict`.

    The dry run replaces this function, so that it sees each value go through `log`.
    """
    with_log = [base for base in cls.__mro__ if "log" in vars(base)]
    with_log_dict = [base for base in _bases_after_the_mixin(cls) if "log_dict" in vars(base)]
    # The mixin and LightningModule have both methods.
    return len(with_log) > 2 or len(with_log_dict) > 1


def _bases_after_the_mixin(cls: type) -> tuple[type, ...]:
    return cls.__mro__[cls.__mro__.index(HookLogMixin) + 1 :]


def _running_trainer(module: Any) -> Any:
    """Return the module's trainer, or None if it has stopped: its ranks would not answer."""
    trainer, _ = _private.position_of(module)
    return trainer if _private.status_of(trainer) == "running" else None


def _gate_of(module: HookLogMixin) -> Gate:
    """Return the module's gate, or make it: the mixin has no __init__ to disturb Lightning's."""
    gate: Gate | None = vars(module).get(_GATE)
    if (
        gate is None
        or gate.given_registry is not module.hooklog_registry
        or gate.on_violation != module.hooklog_on_violation
    ):
        with_log = (base for base in _bases_after_the_mixin(type(module)) if "log" in vars(base))
        gate = vars(module)[_GATE] = Gate(module, next(with_log, None))
    return gate


def _is_hooklogs(value: object) -> bool:
    """Whether `value` is an object of hooklog's, or a list or tuple with one."""
    items = value if isinstance(value, list | tuple) else (value,)
    return any(type(item).__module__.startswith("hooklog.") for item in items)
