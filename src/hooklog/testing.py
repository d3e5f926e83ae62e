"""Helpers for the tests of a trainer that uses hooklog."""

from fnmatch import fnmatchcase

from hooklog._core.registry import Registry

__all__ = ["assert_covers"]


def assert_covers(registry: Registry, *classes: type, pattern: str = "on_*") -> None:
    """Fail if the classes have methods, inherited or not, that match `pattern` and lack a rule."""
    __tracebackhide__ = True
    if not classes:
        raise TypeError("assert_covers() needs at least one class to look at.")
    missing = [
        f"{cls.__name__}.{name}"
        for cls in classes
        for name in dir(cls)
        if fnmatchcase(name, pattern) and name not in registry and callable(getattr(cls, name))
    ]
    if missing:
        raise AssertionError(
            f"These hooks have no rule: {', '.join(missing)}.\n"
            "Add each to your rule file, or call registry.register(name, rule)."
        )
