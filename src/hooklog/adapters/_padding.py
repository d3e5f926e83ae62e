"""The samples that Accelerate repeats, so that all ranks have a full last batch."""

from collections.abc import Sized
from typing import Any

from accelerate.data_loader import BatchSamplerShard


def repeated_samples(loader: Any) -> int | None:
    """Return how many samples a prepared loader repeats, or None if it is of another kind."""
    shards = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    shard = next((it for it in shards if isinstance(it, BatchSamplerShard)), None)
    sampler = None if shard is None else getattr(shard.batch_sampler, "sampler", None)
    if shard is None or shard.batch_size is None or not isinstance(sampler, Sized):
        return None
    if shard.drop_last or not shard.even_batches:
        return 0
    batch_of_all_ranks: int = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
    return -len(sampler) % batch_of_all_ranks
