"""A reduction that stays on a torch device: no wait, and no Python state to recompile for."""

import math
import sys
from typing import Any

from hooklog._logbook.hold.exact import MEANS, SUMS, Part, Reduce, part_of
from hooklog._logbook.take_in.values import LazyScalar, Number

_EMPTY = {"min": math.inf, "max": -math.inf}


class DeviceAccumulator:
    """The value and the weight so far, in double precision."""

    def __init__(self, reduce: Reduce, like: Any) -> None:
        self.reduce = reduce
        self._empty(like)

    def reset(self) -> None:
        # Compiled code must see the same kind of tensor at each step, or it is compiled again.
        with sys.modules["torch"].inference_mode(self.value.is_inference()):
            self._empty(self.value)

    def _empty(self, like: Any) -> None:
        self.value: Any = like.new_full((), _EMPTY.get(self.reduce, 0.0))
        self.weight: Any = like.new_zeros(())
        self.filled = False

    def add(self, value: Any, weight: Number) -> None:
        torch = sys.modules["torch"]
        so_far = self.value.to(value.device) if not value.is_cpu else self.value
        if self.reduce in ("nanmean", "finitemean"):
            counts = value.isfinite() if self.reduce == "finitemean" else ~value.isnan()
            weight = counts.to(value.dtype) * weight
        if self.reduce in MEANS:
            if isinstance(weight, torch.Tensor):
                weight = weight.to(value.dtype)
                weight = torch.where((weight >= 0) & weight.isfinite(), weight, math.nan)
                self.value = so_far + torch.where(weight == 0, 0.0, value * weight)
            elif weight:
                self.value = so_far + value * weight
            self.weight = self.weight.to(self.value.device) + weight
        elif self.reduce in SUMS:
            self.value = so_far + value
        elif self.reduce == "last":
            self.value = value
        else:
            self.value = (torch.minimum if self.reduce == "min" else torch.maximum)(so_far, value)
        self.filled = True

    def totals(self) -> list[LazyScalar]:
        """Return the value and the weight, to be read with those of other keys; or nothing."""
        # Copies, since the next replay of a CUDA graph overwrites its results.
        return [LazyScalar(it.clone()) for it in (self.value, self.weight) if self.filled]


def part_of_totals(reduce: Reduce, totals: list[LazyScalar], at: int) -> Part:
    """Return the part that a `DeviceAccumulator`'s totals stand for."""
    if reduce not in MEANS:
        return part_of(reduce, [float(totals[0])], [1], at)
    total, weight = (part_of("sum", [float(it)], [1], at) for it in totals)
    return Part(total.total, weight.total, total.other)


def has_double(tensor: Any) -> bool:
    """Return whether the device of `tensor` is of a kind that always has float64."""
    return bool(tensor.is_cpu or tensor.is_cuda or tensor.is_meta)


def to_double(number: Number) -> Any:
    """Return a copy of a tensor or a Python number, in the best precision of its device."""
    torch = sys.modules["torch"]
    if isinstance(number, torch.Tensor):
        return number.to(torch.float64 if has_double(number) else torch.float32).clone()
    return torch.zeros((), dtype=torch.float64, device="cpu") + number
