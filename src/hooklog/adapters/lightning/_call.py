"""One value of `self.log` or `self.log_dict`, and the signatures that these are called with."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeVar, cast

from hooklog import InvalidLogError
from hooklog.adapters.lightning._installed import torch
from hooklog.integration import check_value, printable

_Signature = TypeVar("_Signature", bound=Callable[..., None])


def log(
    self: Any,
    name: str,
    value: Any,
    prog_bar: bool = False,
    logger: bool | None = None,
    on_step: bool | None = None,
    on_epoch: bool | None = None,
    reduce_fx: str | Callable[[Any], Any] = "mean",
    enable_graph: bool = False,
    sync_dist: bool | None = None,
    sync_dist_group: Any = None,
    add_dataloader_idx: bool = True,
    batch_size: int | None = None,
    metric_attribute: str | None = None,
    rank_zero_only: bool = False,
) -> None: ...


def log_dict(
    self: Any,
    dictionary: Any,
    prog_bar: bool = False,
    logger: bool | None = None,
    on_step: bool | None = None,
    on_epoch: bool | None = None,
    reduce_fx: str | Callable[[Any], Any] = "mean",
    enable_graph: bool = False,
    sync_dist: bool | None = None,
    sync_dist_group: Any = None,
    add_dataloader_idx: bool = True,
    batch_size: int | None = None,
    rank_zero_only: bool = False,
) -> None: ...


# The parameters after the name and the value, or after the dict.
LOG_OPTIONS = {
    parameter.name: parameter.default
    for parameter in list(inspect.signature(log).parameters.values())[3:]
}
LOG_DICT_OPTIONS = tuple(inspect.signature(log_dict).parameters)[2:]


def shown_as(signature: _Signature) -> Callable[[Callable[..., None]], _Signature]:
    """Show `signature` for a method that has to know which options were really passed."""

    def decorate(method: Any) -> _Signature:
        method.__signature__ = inspect.signature(signature)
        return cast(_Signature, method)

    return decorate


@dataclass(slots=True)
class Call:
    """One logged value, with the options that were `given` and where Lightning stands."""

    name: str
    value: Any
    given: dict[str, Any]
    module: Any = None
    trainer: Any = None
    hook: Any = None

    def option(self, name: str) -> Any:
        """Return an option as it was given, or else its default."""
        return self.given.get(name, LOG_OPTIONS[name])

    @property
    def reduction(self) -> Any:
        """The name of `reduce_fx`, which may be a function."""
        reduce_fx = self.option("reduce_fx")
        name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
        return "mean" if name == "avg" else name

    @property
    def sync_dist(self) -> bool | None:
        """True or False if the call says whether to reduce over the ranks, else None."""
        if self.option("rank_zero_only"):
            return False
        sync_dist = self.option("sync_dist")
        return None if sync_dist is None else bool(sync_dist)

    def check_reduction(self) -> None:
        """Raise `InvalidLogError` unless Lightning takes this `reduce_fx`."""
        if self.reduction not in ("mean", "sum", "min", "max"):
            problem = f"reduce_fx must be mean, sum, min or max, got {self.reduction!r}."
            fix = "For any other reduction, log a torchmetrics Metric."
            raise InvalidLogError(self.name, "reduce_fx", f"{problem}\n{fix}")

    def check(self) -> None:
        """Raise `InvalidLogError` unless Lightning takes this name and this value."""
        name, value = self.name, self.value
        if not isinstance(name, str) or not name.strip():
            problem = f"A logged name must be a non-empty string, got {name!r:.60}."
            raise InvalidLogError(None, "name", printable(problem))
        is_plain = type(value) is torch.Tensor and value.numel() == 1 and not value.is_complex()
        if is_plain or is_torchmetric(value):  # which spares a copy on the device
            return
        check_value(name, value)
        if not isinstance(value, Number | torch.Tensor):
            problem = f"Lightning cannot log a {type(value).__name__}.\nPass float(value)."
            raise InvalidLogError(name, "value", problem)

    def batch_size(self) -> float | None:
        """Return the `batch_size` that was passed, or raise `InvalidLogError`."""
        size = self.given.get("batch_size")
        if size is None or (type(size) is int and size >= 0):
            return size
        with suppress(TypeError, ValueError, RuntimeError):
            if 0 <= float(size) < math.inf:
                return float(size)
        problem = printable(f"batch_size must be a number, 0 or more, got {size!r:.60}.")
        raise InvalidLogError(self.name, "batch_size", problem)

    def weight(self) -> float:
        """Return the `batch_size` that was passed, or else 1."""
        size = self.batch_size()
        return 1 if size is None else size


def flattened(items: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return `items` with each dict as its values, which Lightning took before 2.0."""
    flat = []
    for name, value in items:
        if isinstance(value, dict):
            flat += [(f"{name}/{key}", part) for key, part in value.items()]
        else:
            flat.append((name, value))
    return flat


def is_torchmetric(value: object) -> bool:
    return isinstance(value, sys.modules["torchmetrics"].Metric)
