"""What a batch and its data loader say about the batch's size."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from hooklog.adapters.lightning._call import is_tensor


def lengths_in(batch: Any) -> Iterator[int]:
    """The length of each tensor or array in `batch`."""
    if is_tensor(batch):
        yield batch.size(0) if batch.ndim else 1
    elif hasattr(batch, "__array__") and hasattr(batch, "shape"):
        yield from batch.shape[:1]
    else:
        for part in _parts_of(batch):
            yield from lengths_in(part)


def _parts_of(batch: Any) -> Iterable[object]:
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Iterable):
        return [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    # Looking into an iterator would use it up.
    if not isinstance(batch, Iterable) or isinstance(batch, str | bytes | Iterator):
        return ()
    return batch.values() if isinstance(batch, Mapping) else batch


def declared_size(trainer: Any, stage: str, index: int | None) -> int | None:
    """The `batch_size` of the running data loader, if its first batch is sure to be full."""
    loader = getattr(trainer, "train_dataloader" if stage == "train" else f"{stage}_dataloaders")
    loader = getattr(loader, "loaders", loader)  # before 2.0, the training loader is wrapped
    if isinstance(loader, list) and stage != "train":
        loader = loader[index or 0]
    has_length = isinstance(getattr(loader, "dataset", None), Sized)
    return getattr(loader, "batch_size", None) if has_length and len(loader) > 1 else None
