"""What counts as one number. Array libraries are recognised without importing them."""

import math
import sys
from numbers import Real
from typing import Any

from hooklog._core.text import plain, printable
from hooklog._logbook.errors import InvalidLogError

Number = Any  # a float, a Later, or a detached torch tensor without dimensions


class Later:
    """A private copy of a one-element array, which is read only when it has to be."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __float__(self) -> float:
        return float(self.array.item())


def is_compiling() -> bool:
    """Whether torch.compile is tracing this code."""
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)()


def as_number(value: Any) -> Number | None:
    """A copy of `value`, taken without waiting for a device. None if it is not one real number."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(torch, value)
    if isinstance(value, (float, int, Real)):  # the first two are much quicker to check
        try:
            return float(value)
        except (OverflowError, TypeError):
            return None
    if getattr(value, "size", None) != 1 or not hasattr(value, "dtype"):
        return None
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer) or getattr(value.dtype, "kind", "c") == "c":
            return None
        return Later(value.copy())  # the original may be donated to the next jitted call
    if getattr(value, "mask", False):  # item() would give what lies under the mask
        return math.nan
    item = value.item() if hasattr(value, "item") else None
    return as_number(item) if isinstance(item, Real) else None


def _from_torch(torch: Any, tensor: Any) -> Number | None:
    if tensor.numel() != 1 or tensor.dtype.is_complex:
        return None
    if not is_compiling():
        is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
        if is_plain and tensor.is_cpu:
            try:
                return float(tensor.item())
            except RuntimeError:  # under torch.vmap it stands for a whole batch
                return None
        if not is_plain or tensor.is_mps:  # MPS has no float64 to keep a running sum in
            return Later(tensor.detach().clone())
    return tensor.detach().reshape(())


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        problem = f"{_describe(name)} is no name. Pass a non-empty string first."
        raise InvalidLogError(None, "name", f"Cannot log: {problem}")
    return plain(name)


def check_value(name: str, value: object) -> Number:
    number = _as_traceable(value)
    if number is None:
        traced = "Tracer" in type(value).__name__
        fix = "Return it from the JAX transformation" if traced else "Reduce it to one number"
        problem = f"{_describe(value)} is not one real number.\n{fix}, and log that."
        raise InvalidLogError(name, "value", problem)
    return number


def check_weight(name: str, weight: Any) -> Number:
    """A weight that is still on a device cannot be looked at: a bad one makes the mean NaN."""
    number = _as_traceable(weight)
    if number is None or (isinstance(number, int | float) and not 0 <= number < math.inf):
        problem = f"its weight is {_describe(weight)}.\nPass a finite number, 0 or more."
        raise InvalidLogError(name, "weight", problem)
    return number


def _as_traceable(value: object) -> Number | None:
    """Traced, float() of a changing integer would round it to single precision."""
    return value if isinstance(value, int | float) and is_compiling() else as_number(value)


def _describe(value: object) -> str:
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and math.prod(shape) != 1:
        return f"this {type(value).__name__} of shape {tuple(shape)}"
    if isinstance(value, int) and value.bit_length() > 1023:
        return "an integer too large for a float"
    return printable(f"{value!r:.60}")
