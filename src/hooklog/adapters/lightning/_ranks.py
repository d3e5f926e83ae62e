"""Exchanges between ranks that may have different keys, and different numbers of batches."""

from collections.abc import Iterator
from typing import Any

from hooklog import LogbookStateError
from hooklog.adapters.lightning._rows import new_logbook
from hooklog.integration import printable


class Ranks:
    """The ranks of one process group.

    Each exchange has a position, which grows over an epoch. A rank that is ahead keeps taking
    part in the others' exchanges until they catch up, so none of them waits for ever.
    """

    def __init__(self, trainer: Any, group: Any) -> None:
        self.are_several: bool = trainer.world_size > 1
        self._book = new_logbook(group=group)

    def exchange(self, content: Any, position: int = 0) -> list[Any]:
        """Return each rank's JSON-safe `content`; None for a rank that is past `position`."""
        *_, contents = self._rounds(content, position)
        return contents

    def check_same_keys(self, keys: list[str], position: int = 0) -> None:
        """Raise on every rank unless all are about to reduce the same `keys`, in this order."""
        for contents in self._rounds(keys, position):
            everyone = [theirs or [] for theirs in contents]
            for rank, theirs in enumerate(everyone):
                if theirs != everyone[0]:
                    problem = f"Rank 0 is about to sync {everyone[0]}, and rank {rank} {theirs}."
                    raise LogbookStateError(
                        f"{printable(problem)} Lightning pairs values by their order, so it would "
                        "mix them up or hang.\nLog the same keys in the same order on every rank, "
                        "or set hooklog_exact = True on the module, which pairs them by name."
                    )

    def _rounds(self, content: Any, position: int) -> Iterator[list[Any]]:
        if not self.are_several:
            yield [content]
            return
        earliest = None
        while earliest != position:
            arrivals = self._book.gather([position, content])
            earliest = min(theirs for theirs, _ in arrivals)
            yield [given if theirs == earliest else None for theirs, given in arrivals]
