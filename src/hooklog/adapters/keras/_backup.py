"""Keeping the logbook's state beside the files of a BackupAndRestore."""

import json
import os
from pathlib import Path
from typing import Any

from keras.callbacks import BackupAndRestore, Callback

from hooklog import LogbookStateError
from hooklog.adapters.keras._internals import has_just_saved
from hooklog.integration import AdapterLogbook, printable


class Backup:
    """Keras restarts the epoch in which a backup was made, so the state is that of its start."""

    def __init__(self, book: AdapterLogbook, callbacks: list[Callback]) -> None:
        self._book = book
        self._paths = [
            (callback, Path(callback.backup_dir, "hooklog.json"))
            for callback in callbacks
            if isinstance(callback, BackupAndRestore)
        ]
        self._state: dict[str, Any] | None = None

    def restore(self) -> None:
        """Load the state that an earlier fit has left, if there is one."""
        for path in (path for _, path in self._paths if path.is_file()):
            try:
                self._book.load_state_dict(json.loads(path.read_bytes()), discard=True)
            except (ValueError, LogbookStateError) as error:
                problem = printable(f"The logbook's state in {path} cannot be loaded.")
                advice = "Delete that file to resume without it."
                raise LogbookStateError(f"{problem}\n{advice}") from error
        if self._paths:
            self._state = self._book.portable_state(sync=False)

    def save(self, hook: str) -> None:
        """Write the state wherever a backup was made in `hook`."""
        if self._paths and hook == "on_epoch_end":
            self._state = self._book.portable_state(sync=False)
        for callback, path in self._paths:
            if has_just_saved(callback, hook) and path.parent.is_dir():
                draft = path.with_suffix(f".{os.getpid()}")  # each rank writes, as in Keras
                draft.write_text(json.dumps(self._state), encoding="utf-8")
                draft.replace(path)
