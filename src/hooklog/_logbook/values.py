"""What counts as one number. Array libraries are recognised without importing them."""

import math
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from hooklog._core.text import plain, printable
from hooklog._logbook.errors import InvalidLogError

# A float, an integer that no float holds exactly, a LazyScalar or, in compiled code, a tensor.
Number = Any
_EXACT_INTEGERS = 2**53


def is_compiling() -> bool:
    """Return whether torch.compile is tracing this code."""
    # Without torch this calls bool(), which is False.
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)()


class LazyScalar:
    """A private copy of a one-element array, which is read only when it has to be."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.number: float | None = None

    def read(self) -> float:
        if self.number is None:
            self.number = _from_python(self.array.item())
        return self.number

    def __float__(self) -> float:
        return float(self.read())

    def is_on_host(self) -> bool:
        """Return whether reading it waits for no accelerator. A subclass may wrap anything."""
        if self.number is not None:
            return True
        if hasattr(self.array, "devices"):  # JAX
            return all(device.platform == "cpu" for device in self.array.devices())
        return type(self.array) is sys.modules["torch"].Tensor and bool(self.array.is_cpu)


def read_all(numbers: Iterable[LazyScalar]) -> None:
    """Read `numbers` with one copy for each device and dtype, not one for each number."""
    groups: dict[object, list[LazyScalar]] = {}
    for number in dict.fromkeys(numbers):
        array = number.array
        if number.number is not None:
            continue
        if hasattr(array, "devices"):
            groups.setdefault("jax", []).append(number)
        elif type(array).__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__:
            groups.setdefault((type(array), array.device, array.dtype), []).append(number)
        else:  # a subclass that wraps other tensors has no storage for tolist() to read
            number.read()
    for kind, group in groups.items():
        arrays = [number.array for number in group]
        if kind == "jax":
            items = [array.item() for array in sys.modules["jax"].device_get(arrays)]
        else:
            items = sys.modules["torch"].stack([array.reshape(()) for array in arrays]).tolist()
        for number, item in zip(group, items, strict=True):
            number.number = _from_python(item)
            number.array = None


def as_number(value: Any) -> Number | None:
    """Return a copy of `value`, without waiting for a device. None if it is not one real number."""
    if type(value) is float:
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(torch, value)
    if isinstance(value, (float, int, Real)):  # the first two are much quicker to check
        try:
            return _from_python(value)
        except (OverflowError, TypeError):
            return None
    if getattr(value, "size", None) == 1 and hasattr(value, "dtype"):
        return _from_array(value)
    return None


def _from_python(value: Any) -> float:
    """Return `value` as a float, or as an integer if a float would round it."""
    number = float(value)
    is_exact = -_EXACT_INTEGERS < number < _EXACT_INTEGERS or not isinstance(value, Integral)
    return number if is_exact else int(value)


def _from_array(array: Any) -> Number | None:
    """Like `as_number`, for a one-element array of NumPy, JAX or the like."""
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(array, jax.Array):
        if isinstance(array, jax.core.Tracer) or getattr(array.dtype, "kind", "c") == "c":
            return None
        return LazyScalar(array.copy())  # the original may be donated to the next jitted call
    if getattr(array, "mask", False):  # item() would give what lies under the mask
        return math.nan
    item = array.item() if hasattr(array, "item") else None
    return as_number(item) if isinstance(item, Real) else None


def _from_torch(torch: Any, tensor: Any) -> Number | None:
    """Like `as_number`, for a tensor."""
    is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    if is_plain and tensor.is_cpu and not is_compiling():
        try:
            return _from_python(tensor.item())
        except (RuntimeError, TypeError):  # several elements, a batch under torch.vmap, complex
            return None
    if tensor.numel() != 1 or tensor.dtype.is_complex or _is_spread_over_ranks(tensor):
        return None
    if hasattr(tensor, "placements"):  # a DTensor
        return _from_torch(torch, tensor.to_local())
    return tensor.detach().reshape(()) if is_compiling() else LazyScalar(tensor.detach().clone())


def _is_spread_over_ranks(value: object) -> bool:
    """Whether it is a DTensor of which this rank has only a part. Copying that is a collective."""
    return not all(placement.is_replicate() for placement in getattr(value, "placements", ()))


def check_name(name: object) -> str:
    """Return `name` as a plain string, or raise InvalidLogError."""
    if not isinstance(name, str) or not name.strip():
        problem = f"A name must be a non-empty string, got {_describe(name)}."
        raise InvalidLogError(None, "name", problem)
    return plain(name)


def check_value(name: str, value: object) -> Number:
    """Return a detached copy of `value`, which `float()` can read, without waiting for a device.

    Raises:
        InvalidLogError: It is not one real number. The message calls it `name`.
    """
    number = _as_traceable(value)
    if number is None and _is_spread_over_ranks(value):
        problem = (
            "this rank has only a part of this DTensor, and reading it would start a collective.\n"
            "Log its full_tensor() on every rank, with sync=False."
        )
        raise InvalidLogError(name, "value", problem)
    if number is None:
        problem = f"{_describe(value)} is not one real number.\n{_advice_for(value)}"
        raise InvalidLogError(name, "value", problem)
    return number


def check_weight(name: str, weight: Any) -> Number:
    """Return `weight` as a number, or raise. A bad one that is on a device makes the mean NaN."""
    number = _as_traceable(weight)
    if number is None or (isinstance(number, int | float) and not 0 <= number < math.inf):
        problem = f"its weight is {_describe(weight)}.\nPass a finite number, 0 or more."
        raise InvalidLogError(name, "weight", problem)
    return number


def _as_traceable(value: object) -> Number | None:
    # Under torch.compile, float() would round a changing integer to single precision.
    return value if isinstance(value, int | float) and is_compiling() else as_number(value)


def _advice_for(value: object) -> str:
    if "Tracer" in type(value).__name__:
        return "Return it from the JAX transformation, and log that."
    if isinstance(value, dict):
        return "Pass it to log_dict()."
    is_several = hasattr(value, "shape") or isinstance(value, list | tuple)
    return "Reduce it to one number, and log that." if is_several else "Pass a number."


def _describe(value: object) -> str:
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and math.prod(shape) != 1:
        return f"this {type(value).__name__} of shape {tuple(shape)}"
    if isinstance(value, int) and value.bit_length() > 1023:
        return "an integer too large for a float"
    return printable(f"{value!r:.60}")
