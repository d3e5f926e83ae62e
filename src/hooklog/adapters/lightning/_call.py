"""One call to `self.log` or `self.log_dict`, and the signatures that it is made with."""

import inspect
import sys
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any, NamedTuple, TypeVar, cast

from hooklog import InvalidLogError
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


_DEFAULTS = {name: it.default for name, it in list(inspect.signature(log).parameters.items())[3:]}
LOG_OPTIONS = tuple(_DEFAULTS)
LOG_DICT_OPTIONS = tuple(inspect.signature(log_dict).parameters)[2:]


def shown_as(signature: _Signature) -> Callable[[Callable[..., None]], _Signature]:
    """Show `signature` for a method that has to know which options were really passed."""

    def decorate(method: Any) -> _Signature:
        method.__signature__ = inspect.signature(signature)
        return cast(_Signature, method)

    return decorate


class Call(NamedTuple):
    """Names with their values, and the options that were passed."""

    items: list[tuple[str, Any]]
    given: dict[str, Any]

    def option(self, name: str) -> Any:
        return self.given.get(name, _DEFAULTS[name])

    def check(self) -> None:
        """Raise `InvalidLogError` unless Lightning takes these names and these values."""
        for name, value in self.items:
            if not isinstance(name, str) or not name.strip():
                problem = f"A logged name must be a non-empty string, got {name!r:.60}."
                raise InvalidLogError(None, "name", printable(problem))
            if (is_tensor(value) and value.numel() == 1) or is_torchmetric(value):
                continue
            check_value(name, value)
            if not isinstance(value, Number):
                problem = f"Lightning cannot log a {type(value).__name__}.\nPass float(value)."
                raise InvalidLogError(name, "value", problem)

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


def flattened(items: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Before 2.0, Lightning took a dict as a value."""
    flat = []
    for name, value in items:
        if isinstance(value, dict):
            flat += [(f"{name}/{key}", part) for key, part in value.items()]
        else:
            flat.append((name, value))
    return flat


def is_torchmetric(value: object) -> bool:
    return isinstance(value, sys.modules["torchmetrics"].Metric)


def is_tensor(value: object) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)
