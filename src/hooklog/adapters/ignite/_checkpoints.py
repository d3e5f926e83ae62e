"""Saving the logbook with Ignite's `Checkpoint`, on any number of ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

from ignite.handlers import Checkpoint

from hooklog.adapters._event import EventLogbook
from hooklog.adapters.ignite._internals import Handler, call, has_users_filter, is_same, target_of


class EngineLogbook(EventLogbook):
    """A logbook that knows when a `Checkpoint` is saving it."""

    _handler: Handler | None = None
    _on_all_ranks: Sequence[Handler] = ()  # the checkpoints that all ranks save together

    def call(self, handler: Handler, *event_arguments: Any) -> None:
        """Call `handler`, which may be a `Checkpoint`."""
        outer, self._handler = self._handler, handler
        try:
            call(handler, *event_arguments)
        finally:
            self._handler = outer

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """As `Logbook.state_dict`. A `Checkpoint` that is on every rank gets all ranks' values."""
        if self._handler is not None:
            sync = sync or any(is_same(self._handler, it) for it in self._on_all_ranks)
        return super().state_dict(sync=sync)

    def compare_ranks(self, handlers: Mapping[Any, list[Handler]]) -> None:
        """Find out whether saving may wait for all ranks. Some attach a Checkpoint on one only."""
        self._on_all_ranks = ()
        if not self.distributed:
            return
        saves = [(event, it) for event in handlers for it in handlers[event] if self._saves(it)]
        events = sorted(getattr(event, "name", event) for event, _ in saves)
        if all(theirs == events for theirs in self.gather(events)):
            self._on_all_ranks = [handler for _, handler in saves]

    def _saves(self, handler: Handler) -> bool:
        """Return whether `handler` saves this logbook, at points that no rank decides alone."""
        target = target_of(handler)
        if not isinstance(target, Checkpoint) or target.score_function or has_users_filter(handler):
            return False
        return has_part(handler, self)


def has_part(checkpoint: Handler, part: object) -> bool:
    """Return whether `part` is in the `to_save` of a Checkpoint. A ModelCheckpoint is passed it."""
    _, args, kwargs = checkpoint
    return _is_in([target_of(checkpoint).to_save, *args, kwargs], part)


def _is_in(parts: object, part: object) -> bool:
    if isinstance(parts, Mapping):
        parts = list(parts.values())
    return any(_is_in(it, part) for it in parts) if isinstance(parts, list) else parts is part
