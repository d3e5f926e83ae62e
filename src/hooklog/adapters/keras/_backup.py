"""Keeping the logbook's state beside the files of a BackupAndRestore."""

from pathlib import Path
from typing import Any

from keras.callbacks import BackupAndRestore, Callback

from hooklog import LogbookStateError
from hooklog.adapters._event import EventLogbook
from hooklog.adapters._rank_files import reading_json, write_json
from hooklog.adapters.keras._internals import batches_trained, has_just_saved

_FILE = "hooklog.json"


class Backup:
    """The logbook's part of each backup of one fit.

    After a backup in mid-epoch, Keras keeps the weights and the optimizer's count, and runs the
    whole epoch again. So the state is always that of an epoch's start.

    Attributes:
        epoch_start: The step after which the epoch began.
        steps_delivered: How many of its steps the sinks have had from an earlier fit.
        optimizer_ahead: By how many batches the restored optimizer's count exceeds the step.
    """

    def __init__(self, book: EventLogbook, callbacks: list[Callback]) -> None:
        self._book = book
        self._callbacks = [
            callback for callback in callbacks if isinstance(callback, BackupAndRestore)
        ]
        self._state: dict[str, Any] = {}  # the logbook's, at the epoch's start
        self.epoch_start = 0
        self.steps_delivered = 0
        self.optimizer_ahead = 0

    def restore(self) -> None:
        """Load what an earlier fit has left, if there is a backup."""
        self.steps_delivered = self.optimizer_ahead = 0
        for callback in self._callbacks:
            if (path := Path(callback.backup_dir, _FILE)).is_file():
                with reading_json(path) as saved:
                    self._load(saved)
            self._state = self._book.carrier.save(sync=False)

    def end_epoch(self) -> None:
        """Take the state that the backups will hold until the next epoch ends."""
        self.epoch_start = self._book.step_number
        self.steps_delivered = 0
        if self._callbacks:
            self._state = self._book.carrier.save(sync=False)

    def save(self, hook: str, called: list[Callback]) -> None:
        """Write the state wherever one of the callbacks `called` in `hook` has made a backup."""
        for callback in self._callbacks:
            folder = Path(callback.backup_dir)
            if callback in called and has_just_saved(callback, hook) and folder.is_dir():
                self._book.carrier.save(sync=False)  # which delivers the steps that are held back
                ahead = batches_trained(callback.model) - self.epoch_start
                delivered = max(self._book.step_number - self.epoch_start, self.steps_delivered)
                position = {"format": 1, "optimizer_ahead": ahead, "steps_delivered": delivered}
                write_json(folder / _FILE, self._state | {"keras": position})

    def _load(self, saved: Any) -> None:
        match saved:
            case {"keras": {"format": 1, "optimizer_ahead": int(), "steps_delivered": int()}}:
                position = saved.pop("keras")
                self.optimizer_ahead = position["optimizer_ahead"]
                self.steps_delivered = position["steps_delivered"]
            case {"keras": _}:
                raise LogbookStateError("It is damaged, or in a newer format.\nUpgrade hooklog.")
        self._book.load_state_dict(saved, discard=True)
