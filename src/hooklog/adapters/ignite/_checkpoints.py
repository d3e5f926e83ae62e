"""Saving the logbook with Ignite's `Checkpoint`, in any event and on any number of ranks."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import ignite.distributed
import torch
from ignite.engine import Engine
from ignite.handlers import Checkpoint, DiskSaver

from hooklog.adapters._event import EventLogbook, replaced
from hooklog.adapters.ignite._handlers import Handler, target_of


class EngineLogbook(EventLogbook):
    """A logbook that knows when a `Checkpoint` is saving it.

    Attributes:
        running: What was attached as the handler that is running now.
        saved: The checkpoints of this iteration, each with the epoch's values that it holds.
    """

    running: Any = None
    saved: tuple[tuple[Checkpoint, dict[str, Any]], ...] = ()
    _all_ranks_save = False

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """As `Logbook.state_dict`. A `Checkpoint` that is on every rank gets all ranks' values."""
        if _is_periodic(self.running):
            sync = sync or self._all_ranks_save
            if self.event is not None and self.event.level == "step":
                self.saved += ((self.running, self._between_steps()),)
        return super().state_dict(sync=sync)

    def compare_ranks(self, handlers: Iterable[Handler]) -> None:
        """Find out whether saving may be a collective. Some attach a Checkpoint on rank 0 only."""
        parts = [it.to_save for it in map(target_of, handlers) if _is_periodic(it)]
        # A ModelCheckpoint has no parts until it is called.
        count = sum(not to_save or self._is_in(to_save) for to_save in parts)
        self._all_ranks_save = self.distributed and len(set(self.gather(count))) == 1

    def update_checkpoints(self, engine: Engine) -> None:
        """Give this iteration's checkpoints the epoch values that later handlers have logged."""
        for checkpoint, saved in self.saved:
            is_outdated = saved != self._between_steps()
            if any(self.gather(is_outdated)) if self._all_ranks_save else is_outdated:
                self._update(checkpoint, engine)

    def _update(self, checkpoint: Checkpoint, engine: Engine) -> None:
        saver, parts = checkpoint.save_handler, checkpoint.to_save
        names = [name for name, part in parts.items() if part is self]
        if type(saver) is not DiskSaver or not names:
            # Only with this setting does a Checkpoint replace one of the same iteration.
            with replaced(checkpoint, greater_or_equal=True), replaced(self, running=checkpoint):
                Checkpoint.__call__(checkpoint, engine)
            return
        # The file keeps its other parts, which later handlers may have changed since.
        state = super().state_dict(sync=self._all_ranks_save)
        if saver.save_on_rank == ignite.distributed.get_rank():
            filename = checkpoint._saved[-1].filename
            try:
                content = torch.load(saver.dirname / filename, "cpu", weights_only=True)
            except pickle.UnpicklingError:
                self.warn(
                    "A handler logs an epoch value after the Checkpoint, whose file holds objects "
                    "that cannot be loaded safely, so a resumed run will lack that value.\n"
                    "Attach the Checkpoint after the handlers that log."
                )
                return
            (content[names[0]] if len(parts) > 1 else content).update(state)
            saver(content, filename)

    def _between_steps(self) -> dict[str, Any]:
        with replaced(self, event=None, running=None):
            return self.portable_state(sync=False)

    def _is_in(self, parts: object) -> bool:
        if isinstance(parts, Mapping):
            parts = list(parts.values())
        return any(map(self._is_in, parts)) if isinstance(parts, list) else parts is self


def _is_periodic(target: object) -> bool:
    """Return whether `target` is a Checkpoint that saves whenever it is called."""
    return isinstance(target, Checkpoint) and target.score_function is None
