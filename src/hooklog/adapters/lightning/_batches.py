"""The data loaders of a run, and the size of a batch."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from hooklog import InvalidLogError
from hooklog.adapters.lightning._call import Call, is_tensor
from hooklog.integration import Reporter, printable

_PASS_THE_SIZE = "Pass batch_size= to self.log()."


class Batch:
    """The running batch.

    Args:
        content: What the loader gave.
        declared_size: The loader's `batch_size`, if this batch is sure to be full.
    """

    def __init__(self, content: Any, declared_size: int | None) -> None:
        self._content, self._declared_size = content, declared_size
        self._size: int | None = None

    def size(self, key: str, reporter: Reporter) -> int:
        """Return the length of its tensors, as the weight in the mean of `key`."""
        if self._size is not None:
            return self._size
        sizes = list(dict.fromkeys(_lengths_in(self._content)))
        if len(sizes) != 1:
            found = f"tensors of lengths {sizes[:2]}" if sizes else "no tensor"
            problem = f"its mean needs the batch's size, and the batch holds {found}."
            error = InvalidLogError(key, "batch_size", f"{problem}\n{_PASS_THE_SIZE}")
            reporter.report(error, "The size is a guess, so the mean may be wrong.")
            return sizes[0] if sizes else 1
        if self._declared_size not in (None, sizes[0]):
            reporter.warn(
                f"This mean is weighted by {sizes[0]}, the length of the batch's tensors, but the "
                f"data loader has batch_size={self._declared_size}.\n{_PASS_THE_SIZE}"
            )
        self._size = sizes[0]
        return self._size


def given_size(call: Call) -> float | None:
    """Return the call's `batch_size`, or raise `InvalidLogError`."""
    size = call.given.get("batch_size")
    if size is None or (type(size) is int and size >= 0):
        return size
    try:
        if 0 <= float(size) < math.inf:
            return float(size)
    except (TypeError, ValueError, RuntimeError):
        pass
    problem = printable(f"batch_size must be a number, 0 or more, got {size!r:.60}.")
    raise InvalidLogError(call.items[0][0], "batch_size", problem)


def loaders_of(trainer: Any, stage: str) -> list[Any]:
    """The data loaders of a stage, in the order of their `dataloader_idx`."""
    loaders = getattr(trainer, "train_dataloader" if stage == "train" else f"{stage}_dataloaders")
    return list(_flattened(getattr(loaders, "loaders", loaders)))  # 1.9 wraps the training loader


def declared_size(loaders: list[Any], index: int | None) -> int | None:
    """The `batch_size` of the running data loader, if its first batch is sure to be full."""
    if index is None and len(loaders) != 1:
        return None
    loader = loaders[index or 0]
    return getattr(loader, "batch_size", None) if has_length(loader) and len(loader) > 1 else None


def has_length(loader: Any) -> bool:
    """A DataLoader always has `__len__`, which fails for a stream."""
    return isinstance(getattr(loader, "dataset", None), Sized) and isinstance(loader, Sized)


def _flattened(loaders: Any) -> Iterator[Any]:
    if isinstance(loaders, Mapping | list | tuple):
        for part in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _flattened(part)
    else:
        yield loaders


def _lengths_in(batch: Any) -> Iterator[int]:
    """Lightning's `extract_batch_size` takes the first length, and uses up an iterator."""
    if is_tensor(batch):
        yield batch.size(0) if batch.ndim else 1
    elif hasattr(batch, "__array__") and hasattr(batch, "shape"):
        yield from batch.shape[:1]
    elif isinstance(batch, Iterable) and not isinstance(batch, str | bytes | Iterator):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _lengths_in(part)
    elif dataclasses.is_dataclass(batch):
        for field in dataclasses.fields(batch):
            yield from _lengths_in(getattr(batch, field.name))
