"""Saving the logbook with Ignite's `Checkpoint`, in any event and on any number of ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

from ignite.handlers import Checkpoint

from hooklog import Logbook
from hooklog.adapters._event import EventLogbook
from hooklog.adapters.ignite._handlers import Handler, call, target_of


class EngineLogbook(EventLogbook):
    """A logbook that knows when a `Checkpoint` is saving it."""

    _all_ranks_checkpoint = _in_checkpoint = False
    _last_saved: dict[str, Any] | None = None
    # The checkpoints of this iteration, each with this rank's state when it was written.
    _checkpointed: tuple[tuple[Handler, dict[str, Any]], ...] = ()

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """As `Logbook.state_dict`. A `Checkpoint` that is on every rank gets all ranks' values."""
        self._last_saved = Logbook.state_dict(self)
        return super().state_dict(sync=sync or (self._in_checkpoint and self._all_ranks_checkpoint))

    def is_saved_by(self, target: object) -> bool:
        """Whether `target` is a Checkpoint that saves this logbook each time that it is called."""
        is_periodic = isinstance(target, Checkpoint) and target.score_function is None
        return is_periodic and _holds(target.to_save, self)  # type: ignore[attr-defined]

    def compare_ranks(self, handlers: Iterable[Handler]) -> None:
        """Find out whether saving may be a collective. Some attach a Checkpoint on rank 0 only."""
        count = sum(self.is_saved_by(target_of(handler)) for handler in handlers)
        self._checkpointed = ()
        self._all_ranks_checkpoint = self.distributed and len(set(self.gather(count))) == 1

    def call_checkpoint(self, handler: Handler, *event_arguments: Any) -> None:
        """Call a handler of which `is_saved_by` holds."""
        self._in_checkpoint, self._last_saved = True, None
        try:
            call(handler, *event_arguments)
        finally:
            self._in_checkpoint = False
        if self.event_level == "step" and self._last_saved is not None:
            self._checkpointed += ((handler, self._last_saved),)

    def update_checkpoints(self) -> None:
        """Write this iteration's checkpoints again if a later handler has logged."""
        for handler, saved in self._checkpointed:
            checkpoint, is_outdated = target_of(handler), saved != Logbook.state_dict(self)
            if any(self.gather(is_outdated)) if self._all_ranks_checkpoint else is_outdated:
                # Only then does a Checkpoint replace a file of the same iteration.
                setting, checkpoint.greater_or_equal = checkpoint.greater_or_equal, True
                try:
                    self.call_checkpoint((checkpoint, *handler[1:]))
                finally:
                    checkpoint.greater_or_equal = setting
        self._checkpointed = ()


def _holds(parts: object, book: EngineLogbook) -> bool:
    if isinstance(parts, Mapping):
        parts = list(parts.values())
    return any(_holds(part, book) for part in parts) if isinstance(parts, list) else parts is book
