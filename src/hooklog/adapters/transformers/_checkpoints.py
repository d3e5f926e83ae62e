"""Saves a logbook with a Trainer's checkpoints, and resumes from them.

The Trainer's private names stand in this file alone.
"""

from pathlib import Path
from typing import Any, Literal

from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hooklog import Record
from hooklog.adapters import _rank_files
from hooklog.adapters._patching import Method, wrap
from hooklog.adapters.transformers._rows import is_row_due
from hooklog.integration import AdapterLogbook, Carrier

_ENTRY = "hooklog"
_IN_RANK_FILES = "rank_files"
_STEP = "global_step"
_HELD_FILE = "hooklog_held.json"


class Checkpoints:
    """The state is an entry in trainer_state.json, which a Trainer without hooklog ignores.

    Attributes:
        step: What a run that resumed from a checkpoint of this moment would do with the step.
        resumes_from: What the run under way was given as `resume_from_checkpoint`.
    """

    def __init__(self, trainer: Any, book: AdapterLogbook, carrier: Carrier) -> None:
        self._trainer, self._book, self._carrier = trainer, book, carrier
        self._entry: Any = None
        self.step: Literal["open", "over", "repeated"] = "open"
        self.resumes_from: str | None = None
        wrap(trainer, "_save_checkpoint", self._save)
        wrap(trainer, "_load_callback_state", self._take_entry)

    def resume(self) -> list[Record]:
        """Go on from the loaded checkpoint, if any, and return the records that it still held."""
        trainer, book, carrier = self._trainer, self._book, self._carrier
        entry, self._entry = self._entry, None
        if entry is None:
            return []
        folder = Path(self.resumes_from or self._folder(trial=None))
        notes = carrier.load(entry, discard=True)
        records: list[Record] = []
        # Releases up to 0.2.0 left no notes, and added later records to a checkpoint's files.
        if entry.get(_IN_RANK_FILES) or not notes:
            saved = _rank_files.read_for_rank(folder, trainer.accelerator, book)
            if saved and (saved.epoch_is_over or entry.get(_IN_RANK_FILES)):
                carrier.load(saved.logbook, discard=True)
            records += saved.records if saved else ()
        if trainer.is_world_process_zero():
            held = _rank_files.read(folder / _HELD_FILE) if (folder / _HELD_FILE).exists() else None
            for record in [*(held.records if held else ()), *records]:
                book.forward(record)
        if notes.get("row_was_due"):  # the run that saved it has written that row
            with book.without_sinks():
                book.end_window()
        return records

    def go_on(self) -> None:
        """A resumed Trainer starts with the next step, and skips all that came before it."""
        trainer = self._trainer
        starts_epoch = trainer.args.ignore_data_skip or _is_between_epochs(trainer)
        self._carrier.resume(
            epoch_is_over=starts_epoch,
            keep_step=True,
            skipped=["on_epoch_end"] if starts_epoch and self._carrier.was_in_epoch else [],
            repeated=["on_train_begin"] if starts_epoch else ["on_train_begin", "on_epoch_begin"],
        )

    def _save(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        # A callback that saves, as on SIGTERM, may do so on one rank alone.
        is_by_callback = self._book.validator.current is not None
        ends_epoch = trainer.args.logging_strategy == "epoch" and _is_between_epochs(trainer)
        state = self._carrier.save(
            sync=trainer.is_in_train and not is_by_callback,
            step=self.step,
            notes={"row_was_due": ends_epoch or (self.step == "over" and is_row_due(trainer))},
        )
        has_files = is_by_callback and self._book.distributed
        entry = state | {_IN_RANK_FILES: has_files, _STEP: trainer.state.global_step}
        trainer.state.stateful_callbacks[_ENTRY] = entry
        try:
            result = method(*args, **kwargs)
        finally:
            del trainer.state.stateful_callbacks[_ENTRY]
        if has_files:
            folder = self._folder(args[1] if len(args) > 1 else kwargs.get("trial"))
            folder.mkdir(parents=True, exist_ok=True)
            _rank_files.write_for_rank(folder, trainer.accelerator, state)
        return result

    def _take_entry(self, load_callback_state: Method) -> None:
        """Take our entry out of a loaded state, before the Trainer mistakes it for a callback's."""
        state = self._trainer.state
        entry, step = state.stateful_callbacks.pop(_ENTRY, None), state.global_step
        # A Trainer without hooklog copies the entry that it has loaded into its later checkpoints.
        is_stale = isinstance(entry, dict) and entry.get(_STEP, step) != step
        self._entry = entry if step and not is_stale else None
        load_callback_state()

    def _folder(self, trial: Any) -> Path:
        name = f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}"
        return Path(self._trainer._get_output_dir(trial), name)


def _is_between_epochs(trainer: Any) -> bool:
    return float(trainer.state.epoch or 0).is_integer()
