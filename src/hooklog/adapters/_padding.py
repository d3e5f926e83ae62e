"""The samples that Accelerate repeats, so that all ranks have a full last batch."""

from collections.abc import Sized
from typing import Any

from accelerate.data_loader import BatchSamplerShard

from hooklog.integration import AdapterLogbook


def tell_of_repeats(book: AdapterLogbook, loader: Any) -> None:
    """Warn once if an evaluation's loader repeats samples."""
    shards = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    shard = next((it for it in shards if isinstance(it, BatchSamplerShard)), None)
    if shard is None:
        book.tell_of_repeats(loader)
        return
    sampler = getattr(shard.batch_sampler, "sampler", None)
    pads = shard.even_batches and shard.batch_size and not shard.drop_last
    if not pads or not isinstance(sampler, Sized):
        return
    size = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
    if count := -len(sampler) % size:
        samples = "1 sample" if count == 1 else f"{count} samples"
        book.warn(
            f"This evaluation's loader repeats {samples} to even out the ranks, which biases "
            "values that are logged from its batches.\nLog what accelerator.gather_for_metrics() "
            f"returns, on the first rank, or evaluate on a multiple of {size} samples."
        )
