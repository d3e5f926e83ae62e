"""Saving the logbook with Ignite's `Checkpoint`, on any number of ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

from ignite.handlers import Checkpoint

from hooklog.adapters._event import EventLogbook
from hooklog.adapters.ignite._internals import Handler, call, target_of


class EngineLogbook(EventLogbook):
    """A logbook that knows when a `Checkpoint` is saving it."""

    _handler: Handler | None = None
    _all_ranks_save = False

    def call(self, handler: Handler, *event_arguments: Any) -> None:
        """Call `handler`, which may be a `Checkpoint`."""
        outer, self._handler = self._handler, handler
        try:
            call(handler, *event_arguments)
        finally:
            self._handler = outer

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """As `Logbook.state_dict`. A `Checkpoint` that is on every rank gets all ranks' values."""
        if self._all_ranks_save and self._handler is not None:
            sync = sync or _is_periodic(target_of(self._handler))
        return super().state_dict(sync=sync)

    def compare_ranks(self, handlers: Iterable[Handler]) -> None:
        """Find out whether saving may wait for all ranks. Some attach a Checkpoint on one only."""
        parts = [it.to_save for it in map(target_of, handlers) if _is_periodic(it)]
        # A ModelCheckpoint has no parts until it is called.
        count = sum(not to_save or self._is_in(to_save) for to_save in parts)
        self._all_ranks_save = self.distributed and len(set(self.gather(count))) == 1

    def _is_in(self, parts: object) -> bool:
        if isinstance(parts, Mapping):
            parts = list(parts.values())
        return any(map(self._is_in, parts)) if isinstance(parts, list) else parts is self


def _is_periodic(target: object) -> bool:
    """Return whether `target` is a Checkpoint that saves whenever it is called."""
    return isinstance(target, Checkpoint) and target.score_function is None
