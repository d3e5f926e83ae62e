"""A reduction that stays on a torch device: no wait, and no Python state to recompile for."""

import math
import sys
from typing import Any

from hooklog._logbook.hold.exact import MEANS, SUMS, Reduce
from hooklog._logbook.hold.tally import Entry, Totals
from hooklog._logbook.values import LazyScalar, Number

_EMPTY = {"min": math.inf, "max": -math.inf}


class DeviceBuffer:
    """The value and the weight since it was last emptied, in double precision if possible."""

    value: Any
    weight: Any

    def __init__(self, reduce: Reduce, like: Any) -> None:
        self.reduce = reduce
        self._empty(like)

    def add(self, value: Any, weight: Number) -> None:
        torch = sys.modules["torch"]
        so_far = self.value if value.is_cpu else self.value.to(value.device)
        if self.reduce in MEANS:
            self._add_to_mean(so_far, value, weight)
        elif self.reduce in SUMS:
            self.value = so_far + value
        elif self.reduce == "last":
            self.value = value
        elif self.reduce == "min":
            self.value = torch.minimum(so_far, value)
        else:
            self.value = torch.maximum(so_far, value)
        self.filled = True

    def take(self) -> Entry:
        """Return what it holds as one entry, and empty it."""
        # Copies, since the next replay of a CUDA graph overwrites its results.
        value = LazyScalar(self.value.clone())
        entry: Entry = value, 1
        if self.reduce in MEANS:
            entry = Totals(value, LazyScalar(self.weight.clone()))
        # Compiled code must see the same kind of tensor at each step, or it is compiled again.
        with sys.modules["torch"].inference_mode(self.value.is_inference()):
            self._empty(self.value)
        return entry

    def _add_to_mean(self, so_far: Any, value: Any, weight: Number) -> None:
        torch = sys.modules["torch"]
        if self.reduce != "mean":
            counts = value.isfinite() if self.reduce == "finitemean" else ~value.isnan()
            weight = counts.to(value.dtype) * weight
        if isinstance(weight, torch.Tensor):
            weight = weight.to(value.dtype)
            weight = torch.where((weight >= 0) & weight.isfinite(), weight, math.nan)
            self.value = so_far + torch.where(weight == 0, 0.0, value * weight)
        elif weight:
            self.value = so_far + value * weight
        self.weight = self.weight.to(self.value.device) + weight

    def _empty(self, like: Any) -> None:
        self.value = like.new_full((), _EMPTY.get(self.reduce, 0.0))
        self.weight = like.new_zeros(())
        self.filled = False


def keeps_precision(number: object) -> bool:
    """Return whether a `DeviceBuffer` can add `number` in double precision."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return isinstance(number, float | int) or (type(number) is tensor and _has_double(number))


def _has_double(tensor: Any) -> bool:
    return bool(tensor.is_cpu or tensor.is_cuda or tensor.is_meta)


def to_double(number: Number) -> Any:
    """Return a copy of a tensor or a Python number, in the best precision of its device."""
    torch = sys.modules["torch"]
    if isinstance(number, torch.Tensor):
        dtype = torch.float64 if _has_double(number) else torch.float32
        return number.to(dtype).clone()
    return torch.zeros((), dtype=torch.float64, device="cpu") + number
