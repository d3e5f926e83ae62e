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
_STEP = "global_step"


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
        self._steps_in_epoch: int | None = None
        wrap(trainer, "set_initial_training_values", self._note_steps_in_epoch)
        wrap(trainer, "_save_checkpoint", self._save)
        wrap(trainer, "_load_callback_state", self._take_entry)

    def epochs_done(self) -> float:
        """Return where the Trainer begins. On other ranks, that is not the epoch that it saved."""
        state = self._trainer.state
        if self._steps_in_epoch is None:  # a subclass with a loop of its own
            return float(state.epoch or 0)
        return float(state.global_step / self._steps_in_epoch)

    def resume(self) -> list[Record]:
        """Go on from the loaded checkpoint, if any, and return the records that it still held.

        A resumed Trainer starts with the next step, and skips all that came before it.
        """
        trainer, book, carrier = self._trainer, self._book, self._carrier
        entry, self._entry = self._entry, None
        if entry is None:
            return []
        notes = carrier.load(entry, discard=True)
        records = [] if notes else self._read_files(entry)
        if notes.get("row_was_due"):  # the run that saved it has written that row
            with book.without_sinks():
                book.end_window()
        epoch, part = divmod(self.epochs_done(), 1)
        starts_epoch = trainer.args.ignore_data_skip or not part or epoch != book.epoch_number
        skipped = ["on_epoch_end"] if starts_epoch and carrier.was_in_epoch else []
        if notes.get("before_on_save"):
            skipped.append("on_save")
        carrier.resume(
            epoch_is_over=starts_epoch,
            keep_step=True,
            skipped=skipped,
            repeated=["on_train_begin"] if starts_epoch else ["on_train_begin", "on_epoch_begin"],
        )
        return records

    def _read_files(self, entry: dict[str, Any]) -> list[Record]:
        """Releases up to 0.2.0 left no notes, and added later records and states as files."""
        trainer, book = self._trainer, self._book
        name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        folder = Path(self.resumes_from or Path(trainer.args.output_dir, name))
        saved = _rank_files.read_for_rank(folder, trainer.accelerator, book)
        if saved and (saved.epoch_is_over or entry.get("rank_files")):
            self._carrier.load(saved.logbook, discard=True)
        records = list(saved.records) if saved else []
        if trainer.is_world_process_zero():
            held = folder / "hooklog_held.json"
            for record in [*(_rank_files.read(held).records if held.exists() else ()), *records]:
                book.forward(record)
        return records

    def _note_steps_in_epoch(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        values = method(*args, **kwargs)
        self._steps_in_epoch = values[1]
        return values

    def _save(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        is_between_epochs = float(trainer.state.epoch or 0).is_integer()
        ends_epoch = trainer.args.logging_strategy == "epoch" and is_between_epochs
        state = self._carrier.save(
            sync=trainer.is_in_train,  # all ranks are here: the method has a collective of its own
            step=self.step,
            notes={
                "row_was_due": ends_epoch or (self.step == "over" and is_row_due(trainer)),
                "before_on_save": self._book.validator.current is None,  # no callback is saving
            },
        )
        trainer.state.stateful_callbacks[_ENTRY] = state | {_STEP: trainer.state.global_step}
        try:
            return method(*args, **kwargs)
        finally:
            del trainer.state.stateful_callbacks[_ENTRY]

    def _take_entry(self, load_callback_state: Method) -> None:
        """Take our entry out of a loaded state, before the Trainer mistakes it for a callback's."""
        state = self._trainer.state
        entry, step = state.stateful_callbacks.pop(_ENTRY, None), state.global_step
        # A Trainer without hooklog copies the entry that it has loaded into its later checkpoints.
        is_stale = isinstance(entry, dict) and entry.get(_STEP, step) != step
        self._entry = entry if step and not is_stale else None
        load_callback_state()
