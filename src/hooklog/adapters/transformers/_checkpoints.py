"""Saves a logbook's state with a Trainer's checkpoints, and resumes from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hooklog import UnknownKeyError
from hooklog.adapters import _rank_files
from hooklog.adapters.transformers._events import IN_STEP
from hooklog.integration import AdapterLogbook

_ENTRY = "hooklog"


class Checkpoints:
    """The state rides in trainer_state.json, where a Trainer without hooklog ignores it.

    A callback that saves, as on SIGTERM, does so in the middle of an event, and maybe not on all
    ranks. Each rank then adds a file of its own, once the event's other callbacks have run.
    """

    def __init__(self, trainer: Any, book: AdapterLogbook) -> None:
        self._trainer, self._book = trainer, book
        self._entry: Any = None
        self._resume_folder = ""
        self._unwritten: Path | None = None
        self._before_step: dict[str, Any] | None = None
        self._may_save_in_step = False
        self._restored_keys: set[str] = set()

    def begin_run(self, resume_folder: str | None) -> None:
        self.end_step()
        self._entry = None
        self._resume_folder = resume_folder or ""
        self._may_save_in_step = any(
            getattr(type(callback), event, None) is not getattr(TrainerCallback, event)
            for callback in self._trainer.callback_handler.callbacks
            for event in IN_STEP
        )

    def begin_step(self) -> None:
        """A step that a checkpoint interrupts is run again, so its values must be left out."""
        if self._may_save_in_step and self._before_step is None:
            self._before_step = self._book.state_dict()

    def end_step(self) -> None:
        self._before_step = None
        self._restored_keys.clear()

    @contextmanager
    def saving(self, trial: object) -> Iterator[None]:
        """A context for `Trainer._save_checkpoint`."""
        trainer = self._trainer
        by_callback = self._book.validator.current is not None
        entry = self._book.portable_state(sync=trainer.is_in_train and not by_callback)
        entries = trainer.state.stateful_callbacks
        entries[_ENTRY] = entry | {"rank_files": True} if by_callback else entry
        try:
            yield
        finally:
            del entries[_ENTRY]
        if by_callback:
            name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
            self._unwritten = Path(trainer._get_output_dir(trial), name)

    def complete(self) -> None:
        """Add this rank's file to the checkpoint that a callback has just saved, if any."""
        folder, self._unwritten = self._unwritten, None
        if folder is not None and folder.is_dir():
            state = self._before_step or self._book.state_dict()
            path = _rank_files.own_file(folder, self._trainer.accelerator)
            _rank_files.write(path, _rank_files.Saved(state))

    def take_entry(self) -> None:
        """Take our entry out of a loaded state, before the Trainer mistakes it for a callback's."""
        self._entry = self._trainer.state.stateful_callbacks.pop(_ENTRY, None)

    @property
    def is_resuming(self) -> bool:
        """Whether the run goes on from a checkpoint that holds a logbook's values."""
        return self._entry is not None and self._trainer.state.global_step > 0

    def restore(self) -> None:
        saved = _rank_files.Saved(self._entry)
        if isinstance(self._entry, dict) and self._entry.pop("rank_files", False):
            own = _rank_files.own_file(self._resume_folder, self._trainer.accelerator)
            saved = _rank_files.read(own, self._book) or saved
        self._book.load_state_dict(saved.logbook)

    def continue_epoch(self) -> None:
        """Note that the run resumes in mid-epoch, and so fires that epoch's first events again."""
        self._restored_keys = set(self._book.pending("epoch"))

    @contextmanager
    def repeated_event(self, *, begins_run: bool = False) -> Iterator[None]:
        """A context for such an event, or for the one that begins a run, which any resume repeats.

        Unless it logs a new key, its values have been counted.
        """
        is_repeated = self.is_resuming if begins_run else self._restored_keys
        state = self._book.state_dict() if is_repeated else None
        yield
        if state is not None:
            keys = self._book.pending("epoch")
            if keys and not any(map(self._is_new, keys)):
                self._book.load_state_dict(state, discard=True)

    def _is_new(self, key: str) -> bool:
        try:
            self._book.read(key, stage="train", stale_ok=True)
        except UnknownKeyError:
            return key not in self._restored_keys
        return False
