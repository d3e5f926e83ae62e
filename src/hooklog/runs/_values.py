"""Flattens users' nested values and tensors into paths and plain leaves."""

import dataclasses
import hashlib
import json
import random
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum
from functools import cached_property, partial
from inspect import getmembers, ismemberdescriptor, isroutine
from os import PathLike
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel

from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import Array, KeyPath, key_of

# A path, and what is at its end: a JSON scalar, an empty list or dict, or an array.
Leaf = tuple[KeyPath, Any]
_Ids = tuple[int, ...]
_Classes = tuple[type, ...]

_MAX_DEPTH = 32
_DESCRIBERS = ("to_dict", "get_config")
# The attributes of these packages' classes are machinery, not settings.
_LIBRARIES = {"accelerate", "keras", "lightning", "pytorch_lightning", "torch", "transformers"}
_LIBRARIES |= {"numpy", "omegaconf", "pydantic", *sys.stdlib_module_names}


def instance_of(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a framework that the user has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def class_name(cls: type) -> str:
    """Return a name such as `torch.Adam`. A user's class has no prefix, since it may be moved."""
    for framework, package in (("torch", "torch.optim."), ("keras", "keras.src.")):
        if f"{cls.__module__}.".startswith(package):
            return f"{framework}.{cls.__name__}"
    return cls.__name__


def local_shard(tensor: Any) -> Any:
    """Return this rank's part of a tensor. Gathering the rest would hang a lone caller."""
    sharded = instance_of(tensor, "torch.distributed.tensor", "DTensor")
    return tensor.detach().to_local() if sharded else tensor


def flatten(
    value: Any, path: KeyPath = (), parents: _Ids = (), visited: _Classes = (), *, describe: bool
) -> Iterator[Leaf]:
    """Yield the leaves of `value`. An object that is not data is an error, unless `describe`.

    `parents` has the id of each object that holds `value`, and `visited` the classes whose
    properties or class attributes led to it. Those are not read again, since a property such as
    `parent` may return a new object for ever.
    """
    if describe and id(value) in parents:
        value = "<cycle>"
    if len(path) > _MAX_DEPTH:
        problem = f"nests more than {_MAX_DEPTH} levels deep, or contains itself. Flatten it."
        raise RunError(f"`{key_of(path[:3])}` {problem}")
    try:
        plain = _plain(value, describe=describe)
    except Exception as error:  # it runs the object's own code, such as `to_dict`
        fix = "Pass arrays, numbers and strings, or lists and dicts of them."
        raise RunError(f"`{key_of(path)}` cannot be stored ({reason(error)}). {fix}") from error
    parents = (*parents, id(value))
    children: list[tuple[Any, Any]] = []
    if isinstance(plain, dict):
        children = [(k if type(k) in (str, int) else _text(k), v) for k, v in plain.items()]
    elif isinstance(plain, list):
        children = list(enumerate(plain))
    if not children:
        yield path, plain
    for key, child in children:
        yield from flatten(child, (*path, key), parents, visited, describe=describe)
    if not describe:
        return

    # What an object leaves out of its own `repr` or `to_dict()` may be a password.
    describes_itself = isinstance(plain, str) or any(hasattr(value, name) for name in _DESCRIBERS)
    hide_text = describes_itself and not isinstance(value, type)
    for where, leaf in _other_attributes(value, dict(children), path, parents, visited):
        if hide_text and isinstance(leaf, str):
            leaf = f"<hidden text {hashlib.sha256(ascii(leaf).encode()).hexdigest()[:12]}>"
        yield where, leaf


def _other_attributes(
    value: Any, stored: dict[Any, Any], path: KeyPath, parents: _Ids, visited: _Classes
) -> Iterator[Leaf]:
    """Yield the leaves of the public attributes and properties that are not `stored` already."""
    cls = value if isinstance(value, type) else type(value)
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
    if not bases or issubclass(cls, Enum) or hasattr(cls, "__array__"):
        return
    members = {name: member for base in reversed(bases) for name, member in vars(base).items()}
    fields = {} if value is cls else getattr(value, "__dict__", {})
    skipped = set(stored)
    if issubclass(cls, BaseModel):
        skipped.update(vars(BaseModel))  # pydantic copies these into each subclass
    if issubclass(cls, tuple):
        skipped.update(getattr(cls, "_fields", ()))  # they are stored by their index
    for name, member in (members | fields).items():
        # A function under another name, as in `loss = mse_loss`, is a setting and not a method.
        is_method = isroutine(member) and getattr(member, "__name__", None) == name
        is_field = name in fields or ismemberdescriptor(member)
        if name in skipped or name[:1] == "_" or is_method or (cls in visited and not is_field):
            continue
        try:
            if isinstance(member, cached_property):
                attribute = member.func(value)  # filling the cache early could change the run
            else:
                attribute = getattr(value, name)
            classes = visited if is_field else (*visited, cls)
            yield from flatten(attribute, (*path, name), parents, classes, describe=True)
        except Exception as error:  # such as a property that is valid only later in the run
            yield (*path, name), f"<raises {type(error).__name__}>"


def _plain(value: Any, *, describe: bool) -> Any:
    """Return `value` as a leaf, or as a dict or list of its parts."""
    if value is None or type(value) in (bool, float, str):
        return value
    if type(value) is int:
        return int(str(value))  # this refuses one with too many digits to be read back
    if isinstance(value, Enum | PathLike | bytes | bytearray | str):
        return _text(value)

    if isinstance(value, random.Random):
        return state_bytes(value.getstate())
    if isinstance(value, np.random.RandomState):
        return state_bytes(value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return state_bytes(value.bit_generator.state)
    if instance_of(value, "torch", "Generator"):
        return _from_torch(value.get_state())

    if instance_of(value, "keras", "Variable"):
        value = value.value
    if instance_of(value, "torch", "Tensor"):
        return list(value.unbind()) if value.is_nested else _from_numpy(_from_torch(value))
    if isinstance(value, np.ma.MaskedArray):
        return {"data": value.filled(0), "mask": np.ma.getmaskarray(value)}
    if isinstance(value, Mapping):  # before `__array__`, since it may answer to any attribute
        return dict(value)
    is_class = isinstance(value, type)
    if isinstance(value, int | float | complex) or (hasattr(value, "__array__") and not is_class):
        return _from_numpy(np.asarray(value))

    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if isinstance(value, Set):
        return sorted(value, key=_text)
    if dataclasses.is_dataclass(value) and not is_class:
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, SimpleNamespace | Namespace):
        return vars(value)
    if not describe:
        raise TypeError(f"{type(value).__name__} is not plain data")
    return _describe(value)


def state_bytes(state: object) -> Array:
    """Return a random state as bytes, so that no tolerance applies and it differs as a whole."""
    return np.frombuffer(json.dumps(state, default=np.ndarray.tolist).encode(), np.uint8)


def _describe(value: Any) -> Any:
    """Return the settings of an object that is not data, or else its text."""
    if isinstance(value, type):
        return class_name(value)
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    for method in _DESCRIBERS:
        if callable(getattr(value, method, None)):
            return {"class": class_name(type(value)), **getattr(value, method)()}
    if repr(value) == object.__repr__(value):
        slots = [name for name, _ in getmembers(type(value), ismemberdescriptor)]
        names = [*getattr(value, "__dict__", ()), *slots]
        fields = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
        return {"class": class_name(type(value))} | fields
    return _text(value)


def _text(value: Any) -> str:
    """Return `value` as a text that is the same in every run."""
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
    """Return an array that safetensors can hold, or else a scalar or a list."""
    if array.dtype.type.__module__.startswith("ml_dtypes"):  # JAX's bfloat16, float8 and int4
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    kind = array.dtype.kind
    if kind not in "biufc":
        if kind in "mMS":  # times, dates and bytes
            array = array.astype(str)
        items = array.tolist()
        return items if array.ndim else _plain(items, describe=False)
    size = min(array.dtype.itemsize, 16 if kind == "c" else 8)  # long doubles become doubles
    array = np.asarray(array, dtype=f"<{kind}{size}", order="C")
    return array if array.ndim or kind == "c" else array.item()
