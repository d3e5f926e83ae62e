"""Exchanging data with the other ranks, through torch.distributed if the program has started it."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from hooklog._core.text import printable
from hooklog._logbook.errors import LogbookStateError


class Ranks:
    """A process group. It is looked up at each use, since it may start after the logbook."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self._position = (0, 1)

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self  # a process group cannot be copied

    def position(self) -> tuple[int, int]:
        """Return this rank and the world size. Both outlast the group, for a late summary."""
        dist = distributed()
        if dist is not None:
            rank = dist.get_rank(self.group)
            self._position = (rank, dist.get_world_size(self.group)) if rank >= 0 else (0, 1)
        return self._position

    def is_first(self) -> bool:
        return self.position()[0] == 0

    def are_several(self) -> bool:
        return distributed() is not None and self.position()[1] > 1

    def exchange(self, purpose: str, content: Any) -> list[Any]:
        """Return each rank's `content`, after two collectives.

        All ranks raise if their purposes differ. `purpose` completes "Rank 0 wants to ...".
        """
        if not self.are_several():
            return [content]
        try:
            gathered = self._gather(json.dumps([purpose, content]))
        except RuntimeError as error:
            raise LogbookStateError(
                f"Rank {self._position[0]} could not reach the other ranks to {printable(purpose)}."
                " One of them has died, or has not made this call.\nLook at their output for the "
                "first error. For an epoch that only some ranks run, pass sync=False."
            ) from error
        purposes, contents = zip(*map(json.loads, gathered), strict=True)
        if len(set(purposes)) > 1:
            raise out_of_step(purposes)
        return list(contents)

    def post_to_store(self, topic: str, content: Any) -> list[Any]:
        """Put `content` in the group's store, without waiting for any rank.

        Returns:
            What each rank posted on `topic` if this rank is the last to post, else nothing.
        """
        if not self.are_several():
            return []
        dist, (rank, ranks) = distributed(), self.position()
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        topic = f"hooklog/{topic}/{hash(tuple(members))}"
        try:
            store = dist.distributed_c10d._get_default_store()
            topic += f"/{store.add(f'{topic}/turn/{rank}', 1)}"
            store.set(f"{topic}/{rank}", json.dumps(content))
            is_last = store.add(f"{topic}/count", 1) == ranks
            return [json.loads(store.get(f"{topic}/{it}")) for it in range(ranks) if is_last]
        except RuntimeError:  # the rank that holds the store has gone
            return []

    def _gather(self, text: str) -> list[bytes]:
        # As bytes, because all_gather_object would unpickle what it receives.
        torch, dist = sys.modules["torch"], distributed()
        devices = [pair.split(":")[0] for pair in dist.get_backend_config(self.group).split(",")]
        device = "cpu" if "cpu" in devices else devices[0]

        def gather(tensor: Any) -> list[Any]:
            mine = tensor.to(device)
            everyone = [torch.empty_like(mine) for _ in range(self.position()[1])]
            dist.all_gather(everyone, mine, group=self.group)
            return everyone

        raw = text.encode()
        longest = max(int(size) for size in gather(torch.tensor([len(raw)], device="cpu")))
        padded = torch.frombuffer(bytearray(raw.ljust(longest)), dtype=torch.uint8)
        return [bytes(tensor.tolist()) for tensor in gather(padded)]


def out_of_step(purposes: Sequence[str]) -> LogbookStateError:
    """Return the error for ranks that take part in one exchange for different purposes."""
    doing = "; ".join(f"rank {rank} wants to {purpose}" for rank, purpose in enumerate(purposes))
    return LogbookStateError(
        f"The ranks are out of step: {printable(doing)}.\n"
        "Run the same epochs on every rank, and let an exception that ends an epoch end it on all "
        "of them. For an epoch that only some ranks run, pass sync=False."
    )


def distributed() -> Any:
    """Return torch.distributed if the program has started it, else None."""
    dist = sys.modules.get("torch.distributed")
    # A build without torch.distributed has the module, but not this function.
    return dist if getattr(dist, "is_initialized", bool)() else None
