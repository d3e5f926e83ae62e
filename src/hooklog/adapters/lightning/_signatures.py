"""Lightning's signatures, for methods that must know which arguments were really passed."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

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


_PARAMETERS = inspect.signature(log).parameters


class Options(dict[str, Any]):
    """Holds what was passed, and answers for the rest: a base class may have its own defaults."""

    def __missing__(self, option: str) -> Any:
        return _PARAMETERS[option].default


def like(signature: _Signature) -> Callable[[Callable[[Any, Options], None]], _Signature]:
    """Give `signature` to a method that takes all its arguments as one `Options`."""
    _, *names = inspect.signature(signature).parameters

    def decorate(method: Callable[[Any, Options], None]) -> _Signature:
        @wraps(method, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def call(self: Any, *args: Any, **kwargs: Any) -> None:
            signature(self, *args, **kwargs)  # for Python's own TypeError
            method(self, Options(zip(names, args, strict=False), **kwargs))

        call.__wrapped__ = signature
        return cast(_Signature, call)

    return decorate
