"""Loading an optional dependency, with an error that names its extra."""

from importlib import import_module
from types import ModuleType

from packaging.version import Version

from hooklog._core.errors import HookLogError


class MissingExtraError(HookLogError, ImportError):
    """An optional dependency is missing or too old."""


def require(module: str, extra: str, minimum: str = "0") -> ModuleType:
    """Import and return `module`, which hooklog's extra `extra` installs.

    Raises:
        MissingExtraError: It is missing, or older than version `minimum`.
    """
    fix = f'Install hooklog with its `{extra}` extra: pip install ".[{extra}]" in its checkout.'
    fix += " Or install or upgrade that package yourself."
    try:
        found = import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"hooklog[{extra}] needs `{module}`, which cannot be imported ({error}).\n{fix}"
        ) from error
    version = str(getattr(found, "__version__", minimum))
    if Version(version).release < Version(minimum).release:
        raise MissingExtraError(
            f"hooklog[{extra}] needs `{module}` {minimum} or newer, and found {version}.\n{fix}"
        )
    return found
