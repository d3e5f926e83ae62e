"""Helpers for the tests of a trainer that uses hooklog."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase

from hooklog._core.errors import HookLogWarning
from hooklog._core.registry import Registry

__all__ = ["assert_covers"]


def assert_covers(
    registry: Registry, *classes: type, pattern: str | Iterable[str] = "on_*"
) -> None:
    """Fail if the classes have methods, inherited or not, that match a pattern and lack a rule."""
    __tracebackhide__ = True
    patterns = [pattern] if isinstance(pattern, str) else list(pattern)
    hooks = [
        (cls, name)
        for cls in classes
        for name in dir(cls)
        if any(fnmatchcase(name, each) for each in patterns) and callable(getattr(cls, name))
    ]
    if not hooks:
        problem = f"No method matches {pattern!r}, so nothing was checked. Pass your `pattern=`."
        warnings.warn(problem, HookLogWarning, stacklevel=2)
    missing = [f"{cls.__name__}.{name}" for cls, name in hooks if name not in registry]
    if missing:
        raise AssertionError(
            f"These hooks have no rule: {', '.join(missing)}.\n"
            "Add each to your rule file, or call registry.register(name, rule)."
        )
