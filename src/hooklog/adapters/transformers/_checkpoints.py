"""Saves a logbook's state with a Trainer's checkpoints, and resumes from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hooklog import Record
from hooklog.adapters import _rank_files
from hooklog.adapters._patching import Method
from hooklog.integration import AdapterLogbook

_ENTRY = "hooklog"
_BY_CALLBACK = "rank_files"
_STEP = "global_step"


class Checkpoints:
    """The state is an entry in trainer_state.json, which a Trainer without hooklog ignores.

    A resumed run starts with the next step. It skips what followed the checkpoint until then: the
    rest of an event, an evaluation, `on_save`, and after an epoch's last step `on_epoch_end`. So
    the run that saved it adds a file for each rank, with those records and the state after them.
    """

    def __init__(self, trainer: Any, book: AdapterLogbook) -> None:
        self._trainer, self._book = trainer, book
        self.entry: Any = None
        # A step that a checkpoint interrupts is run again, so its values must be left out.
        self.before_step: dict[str, Any] | None = None
        self._file: Path | None = None
        self._records: list[Record] = []
        self._written: int | None = 0  # how many of the records the file has; None if it is due

    @contextmanager
    def saving(self, folder: Path) -> Iterator[None]:
        """A context for `Trainer._save_checkpoint`."""
        trainer = self._trainer
        # A callback that saves, as on SIGTERM, may do so on one rank alone.
        by_callback = self._book.validator.current is not None
        entry = self._book.portable_state(sync=trainer.is_in_train and not by_callback)
        file = _rank_files.own_file(folder, trainer.accelerator)
        _rank_files.remove_old(file)
        entry |= {_BY_CALLBACK: by_callback, _STEP: trainer.state.global_step}
        trainer.state.stateful_callbacks[_ENTRY] = entry
        try:
            yield
        finally:
            del trainer.state.stateful_callbacks[_ENTRY]
        self._file = file if trainer.is_in_train else None
        self._records, self._written = [], None if by_callback else 0

    def note(self, record: Record) -> None:
        if self._file is not None and self.before_step is None:
            self._records.append(record)

    def update(self) -> None:
        """Bring the latest checkpoint up to date, once the outermost hook has been left."""
        file, book = self._file, self._book
        if file is None or self._written == len(self._records) or book.validator.current:
            return
        self._written = len(self._records)
        if file.parent.is_dir():
            state = self.before_step or book.state_dict()
            _rank_files.write(file, _rank_files.Saved(state, not book.depth, records=self._records))

    def begin_step(self, may_save: bool = True) -> None:
        """A resumed run repeats all that follows, so the latest checkpoint is complete."""
        self.update()
        self._file = None
        if may_save and self.before_step is None:
            self.before_step = self._book.state_dict()

    def end_step(self) -> None:
        self.update()
        self._file = self.before_step = None

    def end_run(self) -> None:
        del self._records[self._written :]  # an exception may have cut their evaluation short
        self.end_step()
        self.entry = None

    def take_entry(self, load_callback_state: Method) -> None:
        """Take our entry out of a loaded state, before the Trainer mistakes it for a callback's."""
        state = self._trainer.state
        entry, step = state.stateful_callbacks.pop(_ENTRY, None), state.global_step
        # A Trainer without hooklog copies the entry that it has loaded into its later checkpoints.
        is_stale = isinstance(entry, dict) and entry.get(_STEP, step) != step
        self.entry = entry if step and not is_stale else None
        load_callback_state()

    def restore(self, folder: Path) -> list[Record]:
        """Load the state, and return the records that the resumed run would lack."""
        file = _rank_files.own_file(folder, self._trainer.accelerator)
        saved = _rank_files.read_for_rank(file, self._book) or _rank_files.Saved(self.entry)
        self._book.load_state_dict(self.entry)
        # Where the entry has the sums of all ranks, it is safer: some ranks' files may be missing.
        if saved.epoch_is_over or self.entry.get(_BY_CALLBACK):
            self._book.load_state_dict(saved.logbook, discard=True)
        return list(saved.records)
