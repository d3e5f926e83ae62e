"""The data loaders of a run, and the size of a batch."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from hooklog import InvalidLogError
from hooklog.adapters.lightning._installed import torch
from hooklog.integration import Reporter

_PASS_THE_SIZE = "Pass batch_size= to self.log()."


@dataclasses.dataclass
class Batch:
    """The running batch.

    Attributes:
        content: What the loader gave.
        declared_size: The loader's `batch_size`, if this batch is sure to be full.
        is_ending: Whether it is a training batch that has reached `on_train_batch_end`.
    """

    content: Any
    declared_size: int | None
    is_ending: bool = False
    _size: int | None = None

    def size(self, key: str, reporter: Reporter) -> int:
        """Return the length of its tensors, as the weight in the mean of `key`."""
        if self._size is not None:
            return self._size
        sizes = list(dict.fromkeys(_lengths_in(self.content)))
        if len(sizes) != 1:
            held = f"tensors of lengths {sizes[:2]}" if sizes else "no tensor"
            problem = f"its mean needs the batch's size, and the batch holds {held}."
            error = InvalidLogError(key, "batch_size", f"{problem}\n{_PASS_THE_SIZE}")
            reporter.report(error, "The size is a guess, so the mean may be wrong.")
            return sizes[0] if sizes else 1
        if self.declared_size not in (None, sizes[0]):
            reporter.warn(
                f"This mean is weighted by {sizes[0]}, the length of the batch's tensors, but the "
                f"data loader has batch_size={self.declared_size}.\n{_PASS_THE_SIZE}"
            )
        self._size = sizes[0]
        return self._size


def declared_size(trainer: Any, stage: str, index: int | None) -> int | None:
    """The `batch_size` of the running data loader, if its first batch is sure to be full."""
    loaders = loaders_of(trainer, stage)
    if index is None and len(loaders) != 1:
        return None
    loader = loaders[index or 0]
    if has_length(loader) and len(loader) > 1:
        return getattr(loader, "batch_size", None)
    return None


def loaders_of(trainer: Any, stage: str) -> list[Any]:
    """The data loaders of a stage, in the order of their `dataloader_idx`."""
    attribute = "train_dataloader" if stage == "train" else f"{stage}_dataloaders"
    loaders = getattr(trainer, attribute)
    return list(_leaves(getattr(loaders, "loaders", loaders)))  # 1.9 wraps the training loader


def evaluation_lengths(trainer: Any) -> list[float]:
    """How many batches the running evaluation takes from each of its loaders."""
    lengths = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    return list(_leaves(lengths))


def has_length(loader: Any) -> bool:
    """Whether `len(loader)` works. A DataLoader has `__len__` even for a stream."""
    return isinstance(getattr(loader, "dataset", None), Sized) and isinstance(loader, Sized)


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, Mapping):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        for part in nested:
            yield from _leaves(part)
    else:
        yield nested


def _lengths_in(batch: Any) -> Iterator[int]:
    """Yield each tensor's length. Lightning's `extract_batch_size` would use up an iterator."""
    if torch.is_tensor(batch):
        yield batch.size(0) if batch.ndim else 1
    elif hasattr(batch, "__array__") and hasattr(batch, "shape"):
        yield from batch.shape[:1]
    elif isinstance(batch, Mapping):
        yield from _lengths_in(list(batch.values()))
    elif isinstance(batch, Iterable) and not isinstance(batch, str | bytes | Iterator):
        for part in batch:
            yield from _lengths_in(part)
    elif dataclasses.is_dataclass(batch):
        yield from _lengths_in([getattr(batch, field.name) for field in dataclasses.fields(batch)])
