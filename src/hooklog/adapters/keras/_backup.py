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
        optimizer_ahead: By how many batches the restored optimizer's count exceeds the step.
        steps_delivered: How many steps of the repeated epoch the sinks had before the backup.
    """

    def __init__(self, book: EventLogbook, callbacks: list[Callback]) -> None:
        self._book = book
        self._callbacks = [it for it in callbacks if isinstance(it, BackupAndRestore)]
        self.optimizer_ahead = self.steps_delivered = 0

    def restore(self) -> None:
        """Load what an earlier fit has left, if there is a backup."""
        self.optimizer_ahead = self.steps_delivered = 0
        for path in (Path(callback.backup_dir, _FILE) for callback in self._callbacks):
            if path.is_file():
                with reading_json(path) as saved:
                    self._load(saved)
        self.note_epoch_start()

    def note_epoch_start(self) -> None:
        """Take the state that the backups of the coming epoch will hold."""
        if self._callbacks:
            self._state = self._book.carrier.save(sync=False)

    def save(self, called: list[Callback], hook: str, epoch_start: int, delivered: int) -> None:
        """Write the state wherever one of the callbacks `called` in `hook` has made a backup.

        `epoch_start` is the step at which a resumed fit would begin, and `delivered` the number
        of steps since.
        """
        for callback in self._callbacks:
            folder = Path(callback.backup_dir)
            if callback in called and has_just_saved(callback, hook) and folder.is_dir():
                self._book.carrier.save(sync=False)  # which delivers the steps that are held back
                ahead = batches_trained(callback.model) - epoch_start
                position = {"format": 1, "optimizer_ahead": ahead, "steps_delivered": delivered}
                write_json(folder / _FILE, self._state | {"keras": position})

    def _load(self, saved: Any) -> None:
        match saved:
            case {"keras": {"format": 1, "optimizer_ahead": int(ahead), "steps_delivered": int(n)}}:
                self.optimizer_ahead, self.steps_delivered = ahead, n
                del saved["keras"]
            case {"keras": _}:
                raise LogbookStateError("It is damaged, or in a newer format.\nUpgrade hooklog.")
        self._book.load_state_dict(saved, discard=True)
