"""The settings of an object that its fields, its `to_dict()` or its `repr` leave out."""

import sys
from collections.abc import Callable, Container, Iterator
from enum import Enum
from functools import cached_property, partial
from inspect import ismemberdescriptor, isroutine
from typing import Any

from pydantic import BaseModel

# The attributes of these packages' classes are machinery, not settings.
_LIBRARIES = {"accelerate", "keras", "lightning", "pytorch_lightning", "torch", "transformers"}
_LIBRARIES |= {"numpy", "omegaconf", "pydantic", *sys.stdlib_module_names}


def public_attributes(
    value: Any, stored: Container[Any], visited: tuple[type, ...]
) -> Iterator[tuple[str, Callable[[], Any], tuple[type, ...]]]:
    """Yield the name of each attribute that is not `stored`, its getter, and its `visited`.

    `visited` holds the classes whose properties or class attributes led to `value`. Those are not
    read again, since a property such as `parent` may return a new object for ever.
    """
    cls = value if isinstance(value, type) else type(value)
    if not (members := _class_members(cls)):
        return
    fields = getattr(value, "__dict__", {}) if value is not cls else {}
    for name, member in (members | fields).items():
        if name in stored or not _is_setting(cls, name, member):
            continue
        read = partial(_read, value, name, member)
        if name in fields or ismemberdescriptor(member):
            yield name, read, visited
        elif cls not in visited:
            yield name, read, (*visited, cls)


def _read(value: Any, name: str, member: Any) -> Any:
    # Filling a cache early could change the run.
    return member.func(value) if isinstance(member, cached_property) else getattr(value, name)


def _class_members(cls: type) -> dict[str, Any]:
    if issubclass(cls, Enum) or hasattr(cls, "__array__"):
        return {}
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
    return {name: member for base in reversed(bases) for name, member in vars(base).items()}


def _is_setting(cls: type, name: str, member: Any) -> bool:
    if issubclass(cls, BaseModel) and name in vars(BaseModel):  # copied into each subclass
        return False
    if issubclass(cls, tuple) and name in getattr(cls, "_fields", ()):  # stored by its index
        return False
    # A function under another name, as in `loss = mse_loss`, is a setting and not a method.
    is_method = isroutine(member) and getattr(member, "__name__", None) == name
    return not (name.startswith("_") or is_method)
