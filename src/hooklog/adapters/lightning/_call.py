"""One call to `self.log`, and what Lightning would refuse in it besides its levels."""

import sys
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

from hooklog._core.errors import HookLogError
from hooklog._core.text import printable
from hooklog._logbook.errors import InvalidLogError, KeyConflictError
from hooklog._logbook.values import check_name, check_value
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._signatures import Options


class Call(NamedTuple):
    name: str
    value: Any
    options: Mapping[str, Any]

    def but(self, **options: Any) -> "Call":
        return self._replace(options=Options(self.options, **options))

    def leaves(self) -> Iterator["Call"]:
        """The call itself, or one for each item of a dict, which Lightning took before 2.0."""
        if not isinstance(self.value, Mapping):
            yield self
            return
        for key, value in self.value.items():
            yield Call(f"{self.name}/{key}", value, self.options)


def is_metric(value: object) -> bool:
    return isinstance(value, sys.modules["torchmetrics"].Metric)


def reduction(reduce_fx: object) -> str:
    """The name of a `reduce_fx`, which may be a function."""
    name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    return "mean" if name == "avg" else name


def check_value_of(call: Call, takes_dicts: bool) -> None:
    check_name(call.name)
    for name, value, _ in call.leaves() if takes_dicts else (call,):
        if isinstance(value, sys.modules["torch"].Tensor):
            fits = value.numel() == 1
        else:
            fits = isinstance(value, Number) or is_metric(value)
        if not fits:
            check_value(name, value)
            problem = f"Lightning takes no {type(value).__name__}.\nPass float(value) or a tensor."
            raise InvalidLogError(name, "value", problem)


def fault_of(module: Any, call: Call, hook: str) -> HookLogError | None:
    """Why Lightning's collection would refuse this call. Its own error names no option."""
    name, value, options = call
    if options["add_dataloader_idx"] and "/dataloader_idx_" in name:
        problem = "Lightning adds `/dataloader_idx_N` itself.\nLeave it out of the name."
        return InvalidLogError(name, "name", problem)
    is_stray = is_metric(value) and not any(value is part for part in module.modules())
    if is_stray and not options.get("metric_attribute"):
        problem = "this Metric is not part of the module.\nKeep it in an attribute of the module."
        return InvalidLogError(name, "value", problem)
    for option, old in _private.earlier_options(
        module, name, options["add_dataloader_idx"]
    ).items():
        new = options[option]
        if option == "reduce_fx":
            old, new = reduction(old), reduction(new)
        elif option == "logger" and new is None:
            new = True
        if old != new:
            problem = f"`{name}` is logged in `{hook}` with {option}={old} and with {option}={new}."
            fix = f"Pass the same {option} in both, or give one of them another name."
            return KeyConflictError(
                name, option, (f"`{hook}`",) * 2, f"{printable(problem)}\n{fix}"
            )
    return None
