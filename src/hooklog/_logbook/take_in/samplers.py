"""What a loader declares about its batches."""

from typing import Any

from hooklog._core.reporter import Reporter


def length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # a stream has none
        return None


def tell_of_repeats(reporter: Reporter, loader: Any, count: int | None = None) -> None:
    """Warn if an evaluation's sampler repeats samples, so that all ranks have equally many."""
    count = _repeats(loader) if count is None else count
    if count > 0:
        samples = "1 sample" if count == 1 else f"{count} samples"
        reporter.warn_once(
            f"This evaluation's sampler repeats {samples} to even out the ranks, which biases its "
            "means.\nSplit the data without repeats, such as with "
            "sampler=range(rank, len(dataset), world_size), and call the model without DDP."
        )


def _repeats(loader: Any) -> int:
    """torch's DistributedSampler and those modelled on it declare the padded size."""
    sampler = getattr(loader, "sampler", None)
    inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    for candidate in (inner, sampler, getattr(sampler, "sampler", None)):
        padded = getattr(candidate, "total_size", None)
        size = length_of(getattr(candidate, "dataset", None)) if isinstance(padded, int) else None
        if padded is not None and size is not None:
            return int(padded - size)
    return 0
