"""What a batch and its data loader say about the batch's size."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any


def sizes_in(batch: object) -> Iterator[int]:
    """Yield the length of each tensor or array in `batch`. Lightning takes the first tensor's."""
    shape = getattr(batch, "shape", None)
    if isinstance(shape, tuple):
        yield shape[0] if shape else 1
        return
    for part in _parts_of(batch):
        yield from sizes_in(part)


def _parts_of(batch: Any) -> Iterable[object]:
    if isinstance(batch, Mapping):
        return batch.values()
    if isinstance(batch, str | bytes | Iterator):  # looking into an iterator would use it up
        return ()
    if isinstance(batch, Iterable):
        return batch
    if dataclasses.is_dataclass(batch):
        return (getattr(batch, field.name) for field in dataclasses.fields(batch))
    return ()


def declared_size(trainer: Any, stage: str, index: int | None) -> int | None:
    """The `batch_size` of the running data loader, if its first batch is sure to be full."""
    loader = getattr(trainer, "train_dataloader" if stage == "train" else f"{stage}_dataloaders")
    loader = getattr(loader, "loaders", loader)  # before 2.0, the training loader is wrapped
    if isinstance(loader, list) and stage != "train":
        loader = loader[index or 0]
    has_length = isinstance(getattr(loader, "dataset", None), Sized)
    return getattr(loader, "batch_size", None) if has_length and len(loader) > 1 else None
