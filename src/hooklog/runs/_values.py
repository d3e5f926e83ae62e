"""From users' nested values and tensors to paths and plain leaves."""

import dataclasses
import json
import random
import re
import sys
from argparse import Namespace
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from enum import Enum
from functools import cached_property, partial
from inspect import getmembers, ismemberdescriptor
from os import PathLike
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import MAX_DEPTH, KeyPath, key_of

Array = NDArray[Any]

# The properties of these packages' classes are machinery, not settings.
_LIBRARIES = {"keras", "lightning", "pytorch_lightning", "torch", "transformers"}
_LIBRARIES |= {"omegaconf", "pydantic", *sys.stdlib_module_names}


def instance_of(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a framework that the user has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def class_name(cls: type) -> str:
    """`torch.Adam` for a framework's class; the bare name for a user's, which may change files."""
    for framework, package in (("torch", "torch.optim."), ("keras", "keras.src.")):
        if f"{cls.__module__}.".startswith(package):
            return f"{framework}.{cls.__name__}"
    return cls.__name__


def local_shard(tensor: Any) -> Any:
    """What this rank holds of a tensor. Gathering the rest would hang a rank that dumps alone."""
    sharded = instance_of(tensor, "torch.distributed.tensor", "DTensor")
    return tensor.detach().to_local() if sharded else tensor


def flatten(
    value: Any,
    *,
    describe: bool,
    path: KeyPath = (),
    parents: tuple[int, ...] = (),
    inside: tuple[type, ...] = (),
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf with its path. A leaf is a JSON scalar, an empty list or dict, or an array.

    With `describe`, an object that is not data gives its fields or its text; without, an error.
    `inside` has the classes whose properties led here. Theirs are not read again, since a
    property such as `parent` may return a new object for ever.
    """
    if describe and id(value) in parents:
        value = "<cycle>"
    if len(path) > MAX_DEPTH:
        problem = f"nests more than {MAX_DEPTH} levels deep, or holds itself. Flatten it."
        raise RunError(f"`{key_of(path[:3])}` {problem}")
    plain = _plain_or_error(value, describe, path)
    descend = partial(flatten, describe=describe, parents=(*parents, id(value)))
    children = _children(plain)
    if not children:
        yield path, plain
    for key, child in children:
        yield from descend(child, path=(*path, key), inside=inside)
    cls = value if isinstance(value, type) else type(value)
    if describe and cls not in inside:
        for key, child in _class_level_values(value, cls, skip=dict(children)):
            yield from descend(child, path=(*path, key), inside=(*inside, cls))


def _children(plain: Any) -> list[tuple[str | int, Any]]:
    if isinstance(plain, dict):
        return [(k if type(k) in (str, int) else _text(k), item) for k, item in plain.items()]
    return list(enumerate(plain)) if isinstance(plain, list) else []


def _class_level_values(value: Any, cls: type, skip: Container[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the public properties and class attributes, which an object's fields leave out."""
    if issubclass(cls, Enum) or hasattr(cls, "__array__"):
        return
    for name, member in _public_members(cls).items():
        if name in skip:
            continue
        if not hasattr(member, "__get__"):
            yield name, getattr(value, name)
        elif value is not cls and isinstance(member, property | cached_property):
            yield name, _read_property(value, name, member)


def _public_members(cls: type) -> dict[str, Any]:
    # pydantic copies its own machinery, such as `model_config`, into each subclass.
    inherited = vars(BaseModel) if issubclass(cls, BaseModel) else ()
    return {
        name: member
        for base in reversed(cls.__mro__)
        if base.__module__.partition(".")[0] not in _LIBRARIES
        for name, member in vars(base).items()
        if not name.startswith("_") and name not in inherited
    }


def _read_property(value: Any, name: str, member: Any) -> Any:
    try:
        if isinstance(member, cached_property) and name not in vars(value):
            return member.func(value)  # filling the cache early could change the run
        return getattr(value, name)
    except Exception as error:  # such as a property that is valid only later in the run
        return f"<raises {type(error).__name__}>"


def _plain_or_error(value: Any, describe: bool, path: KeyPath) -> Any:
    try:
        return _plain(value, describe)
    except Exception as error:  # it runs the object's own code, such as `to_dict`
        fix = "Pass arrays, numbers and strings, or lists and dicts of them."
        raise RunError(f"`{key_of(path)}` cannot be stored ({reason(error)}). {fix}") from error


def _plain(value: Any, describe: bool) -> Any:
    """`value` as a leaf, or as a dict or list of its parts."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Enum | PathLike | bytes | bytearray | str):
        return _text(value)
    for convert in (_generator_state, _as_array, _as_container):
        if not isinstance(value, type) and (plain := convert(value)) is not NotImplemented:
            return plain
    if not describe:
        raise TypeError(f"{type(value).__name__} is not plain data")
    return _describe(value)


def _as_array(value: Any) -> Any:
    if instance_of(value, "keras", "Variable"):
        value = value.value
    if instance_of(value, "torch", "Tensor"):
        return list(value.unbind()) if value.is_nested else _from_numpy(_from_torch(value))
    if isinstance(value, np.ma.MaskedArray):
        return {"data": value.filled(0), "mask": np.ma.getmaskarray(value)}
    if isinstance(value, Mapping):  # it may answer to any attribute
        return NotImplemented
    if isinstance(value, int | float | complex) or hasattr(value, "__array__"):
        return _from_numpy(np.asarray(value))
    return NotImplemented


def _as_container(value: Any) -> Any:
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if isinstance(value, Set):
        return sorted(value, key=_text)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace | Namespace) else NotImplemented


def state_bytes(state: object) -> Array:
    """A random state as bytes: no tolerance applies, and it gives at most one difference."""
    return np.frombuffer(json.dumps(state, default=np.ndarray.tolist).encode(), np.uint8)


def _generator_state(value: Any) -> Any:
    if isinstance(value, random.Random):
        return state_bytes(value.getstate())
    if isinstance(value, np.random.RandomState):
        return state_bytes(value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return state_bytes(value.bit_generator.state)
    if instance_of(value, "torch", "Generator"):
        return _from_torch(value.get_state())
    return NotImplemented


def _describe(value: Any) -> Any:
    if isinstance(value, type):
        return class_name(value)
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    for method in ("to_dict", "get_config"):
        if callable(getattr(value, method, None)):
            return {"class": class_name(type(value)), **getattr(value, method)()}
    if repr(value) == object.__repr__(value):
        slots = [name for name, _ in getmembers(type(value), ismemberdescriptor)]
        names = [*getattr(value, "__dict__", ()), *slots]
        fields = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
        return {"class": class_name(type(value))} | fields
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else str(value.name)
    if isinstance(value, str | PathLike):
        return str(value)
    if isinstance(value, bytes | bytearray):
        return repr(value)
    # An object's address differs in each process.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return np.array("<uninitialized>")
    tensor = local_shard(tensor).detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    # NumPy has no bfloat16, float8 or complex32. The wider type holds each of their values.
    if tensor.is_complex() and tensor.element_size() < 8:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.half:
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))


def _from_numpy(array: Array) -> Any:
    if array.dtype.type.__module__.startswith("ml_dtypes"):  # JAX's bfloat16, float8 and int4
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    kind = array.dtype.kind
    if kind not in "biufc":
        items = (array.astype(str) if kind in "mMS" else array).tolist()
        return items if array.ndim else _plain(items, describe=False)
    size = min(array.dtype.itemsize, 16 if kind == "c" else 8)
    array = np.asarray(array, dtype=f"<{kind}{size}", order="C")
    return array if array.ndim or kind == "c" else array.item()
