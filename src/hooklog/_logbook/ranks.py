"""Meeting the other ranks, through torch.distributed if the program has started it."""

import json
import sys
from typing import Any

from hooklog._core.text import printable
from hooklog._logbook.errors import LogbookStateError


class Ranks:
    """A process group. It is looked up at each use, since it may start after the logbook."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._position = (0, 1)

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self  # a process group cannot be copied

    def position(self) -> tuple[int, int]:
        """This rank, and how many there are. They outlast the group, for a late summary."""
        dist = _engine()
        if dist is not None:
            rank = dist.get_rank(self._group)
            self._position = (rank, dist.get_world_size(self._group)) if rank >= 0 else (0, 1)
        return self._position

    def is_first(self) -> bool:
        return self.position()[0] == 0

    def are_several(self) -> bool:
        return _engine() is not None and self.position()[1] > 1

    def meet(self, purpose: str, content: Any) -> list[Any]:
        """Each rank's `content`, in two collectives. All ranks raise if their purposes differ."""
        messages = [json.loads(raw) for raw in self._gather(json.dumps([purpose, content]))]
        if any(theirs != purpose for theirs, _ in messages):
            doing = "; ".join(f"rank {rank} to {it}" for rank, (it, _) in enumerate(messages))
            raise LogbookStateError(
                f"The ranks are out of step. They met, {printable(doing)}.\nOpen the same stages "
                "on every rank, or pass sync=False for an epoch that only some of them run."
            )
        return [content for _, content in messages]

    def _gather(self, text: str) -> list[bytes]:
        """As bytes, because all_gather_object would unpickle what it receives."""
        torch, dist = sys.modules["torch"], _engine()
        devices = [pair.split(":")[0] for pair in dist.get_backend_config(self._group).split(",")]
        device = "cpu" if "cpu" in devices else devices[0]

        def gather(tensor: Any) -> list[Any]:
            mine = tensor.to(device)
            everyone = [torch.empty_like(mine) for _ in range(self.position()[1])]
            dist.all_gather(everyone, mine, group=self._group)
            return everyone

        raw = text.encode()
        longest = max(int(size) for size in gather(torch.tensor([len(raw)], device="cpu")))
        padded = torch.frombuffer(bytearray(raw.ljust(longest)), dtype=torch.uint8)
        return [bytes(tensor.tolist()) for tensor in gather(padded)]


def _engine() -> Any:
    dist = sys.modules.get("torch.distributed")
    # A build without torch.distributed has the module, but not this function.
    return dist if getattr(dist, "is_initialized", bool)() else None
