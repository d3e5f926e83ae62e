"""The samples that Accelerate repeats, so that all ranks have a full last batch."""

from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard
from torch.utils.data import IterableDataset

from hooklog.integration import AdapterLogbook


def tell_of_repeats(book: AdapterLogbook, loader: Any) -> None:
    """Warn once if an evaluation's loader repeats samples, or may do so."""
    samples, multiple = _padding_of(loader)
    if multiple == 1:
        book.tell_of_repeats(loader)  # the user's own sampler may repeat some
        return
    try:
        count = -len(samples) % multiple
        verb = "repeats"
    except (TypeError, NotImplementedError):  # a stream need not have a length
        count = multiple - 1
        verb = "may repeat up to"
    if count:
        noun = "sample" if count == 1 else "samples"
        book.warn(
            f"This evaluation's loader {verb} {count} {noun} to even out the "
            "ranks, which biases values that are logged from its batches.\nLog what "
            "accelerator.gather_for_metrics() returns, on the first rank, or evaluate on a "
            f"multiple of {multiple} samples."
        )


def _padding_of(loader: Any) -> tuple[Any, int]:
    """Return what holds the samples, and to a multiple of what number Accelerate fills them up."""
    dataset = getattr(loader, "dataset", None)
    batches = getattr(loader, "batch_sampler", None)
    if isinstance(loader, DataLoaderDispatcher):
        if getattr(batches, "drop_last", False):
            return None, 1
        if isinstance(dataset, IterableDataset) and batches is not None:
            return dataset, loader.state.num_processes
        return getattr(batches, "sampler", None), loader.state.num_processes
    for shard in (dataset, batches, getattr(loader, "sampler", None)):
        if isinstance(shard, IterableDatasetShard):
            samples = shard.dataset
        elif isinstance(shard, BatchSamplerShard) and shard.even_batches:
            samples = getattr(shard.batch_sampler, "sampler", None)
        else:
            continue
        if shard.batch_size and not shard.drop_last:
            if shard.split_batches:
                return samples, shard.batch_size
            return samples, shard.batch_size * shard.num_processes
    return None, 1
