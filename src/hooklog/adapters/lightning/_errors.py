"""The mixin's own error, and refusals that Lightning's `except` clauses catch too."""

from functools import cache
from typing import Any

from hooklog import HookLogError


class MixinError(HookLogError, TypeError):
    """`HookLogMixin` is on a class, or in a place among its bases, where it cannot work."""


def also_instance_of(other: type[Exception], error: HookLogError) -> HookLogError:
    """Return a copy of `error` that is an instance of `other` as well."""
    copy = _make(type(error), other, error.args)
    vars(copy).update(vars(error))
    return copy.with_traceback(error.__traceback__)


def _make(kind: type[HookLogError], other: type[Exception], args: Any) -> HookLogError:
    both = _subclass(kind, other)  # type: ignore[arg-type]
    return both.__new__(both, *args)  # which sets `args`, and runs no `__init__`


@cache
def _subclass(kind: type[HookLogError], other: type[Exception]) -> type[HookLogError]:
    def reduce(error: HookLogError) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name, but it can find the two bases.
        return _make, (kind, other, error.args), vars(error)

    return type(kind.__name__, (kind, other), {"__module__": "hooklog", "__reduce__": reduce})
