"""Lightning's signatures, for methods that must know which arguments were really passed."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Signature = TypeVar("_Signature", bound=Callable[..., None])
_Method = Callable[[Any, dict[str, Any]], None]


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
    sync_dist: bool = False,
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
    sync_dist: bool = False,
    sync_dist_group: Any = None,
    add_dataloader_idx: bool = True,
    batch_size: int | None = None,
    rank_zero_only: bool = False,
) -> None: ...


DEFAULTS = {name: it.default for name, it in list(inspect.signature(log).parameters.items())[3:]}


def like(signature: _Signature) -> Callable[[_Method], _Signature]:
    """Give `signature` to a method that takes the arguments that were passed as one dict."""
    _, *names = inspect.signature(signature).parameters

    def decorate(method: _Method) -> _Signature:
        @wraps(method, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def call(self: Any, *args: Any, **kwargs: Any) -> None:
            signature(self, *args, **kwargs)  # for Python's own TypeError
            method(self, dict(zip(names, args, strict=False), **kwargs))

        call.__wrapped__ = signature
        return cast(_Signature, call)

    return decorate
