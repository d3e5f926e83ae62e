"""Loading an optional dependency, with an error that names its extra."""

import re
from importlib import import_module
from types import ModuleType

from hooklog._core.errors import HookLogError


class MissingExtraError(HookLogError, ImportError):
    """An optional dependency is missing or too old."""


def require(module: str, extra: str, minimum: str = "0") -> ModuleType:
    """Import `module`, which the extra `extra` installs, at version `minimum` or newer."""
    fix = f'Install hooklog with its `{extra}` extra: pip install ".[{extra}]" in its checkout.'
    try:
        found = import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"hooklog[{extra}] needs `{module}`, which cannot be imported ({error}).\n{fix}"
        ) from error
    version = getattr(found, "__version__", minimum)
    if release(version) < release(minimum):
        raise MissingExtraError(
            f"hooklog[{extra}] needs `{module}` {minimum} or newer, and found {version}.\n{fix}"
        )
    return found


def release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version: (2, 6, 0) for "2.6.0rc1"."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
