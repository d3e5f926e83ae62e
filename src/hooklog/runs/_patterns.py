"""Arguments that are one number for all keys, or numbers by key pattern."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

ByPattern = float | Mapping[str, float]


def by_pattern(name: str, given: Any, error: Callable[[str], Exception]) -> dict[str, float]:
    """Return the argument `name` as numbers by pattern, or raise an `error` if it is not valid."""
    table = given if isinstance(given, Mapping) else {"*": given}
    for pattern, value in table.items():
        if not (isinstance(pattern, str) and isinstance(value, Real) and float(value) >= 0):
            wanted = "a number that is 0 or more, or a dict of them by pattern"
            raise error(f"{name} must be {wanted}, got {given!r:.100}.")
    return {pattern: float(value) for pattern, value in table.items()}


def find_pattern(patterns: Iterable[str], *names: str) -> str | None:
    """Return the first pattern that is one of the names, or matches one as a shell would."""
    found = (it for it in patterns for name in names if name == it or fnmatchcase(name, it))
    return next(found, None)
