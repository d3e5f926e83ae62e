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
        carrier: Saves and loads the logbook's state.
        resumes_from: What the run under way was given as `resume_from_checkpoint`.
        step_on_resume: What a resume would do with the step, if a callback saved now. It is "over"
            once the Trainer has counted it, until the logbook ends it, and "open" between steps.
    """

    def __init__(self, trainer: Any, book: AdapterLogbook) -> None:
        self._trainer = trainer
        self._book = book
        self.carrier = Carrier(book)
        self.resumes_from: str | None = None
        self._loaded_entry: Any = None
        self._steps_in_epoch: int | None = None
        self.step_on_resume: Literal["open", "over", "repeated"] = "open"
        wrap(trainer, "set_initial_training_values", self._note_steps_in_epoch)
        wrap(trainer, "_save_checkpoint", self._save)
        wrap(trainer, "_load_callback_state", self._take_entry)

    def begin_step(self) -> None:
        """Note that a resumed run would repeat all from here on, or from an earlier such call."""
        if self.step_on_resume == "open":
            self.carrier.mark()
            self.step_on_resume = "repeated"

    def epochs_done(self) -> float:
        """Return where the Trainer begins. A new number of ranks can change the saved epoch."""
        state = self._trainer.state
        if self._steps_in_epoch is None:  # a subclass with a loop of its own
            return float(state.epoch or 0)
        return float(state.global_step / self._steps_in_epoch)

    def resume(self) -> list[Record]:
        """Go on from the loaded checkpoint, if any, and return the records that it still held.

        A resumed Trainer starts with the next step, and skips all that came before it.
        """
        entry = self._loaded_entry
        if entry is None:
            return []
        self._loaded_entry = None
        notes = self.carrier.load(entry, discard=True)
        records = [] if notes else self._read_old_files(entry)
        if notes.get("row_was_due"):  # the run that saved it has written that row
            with self._book.without_sinks():
                self._book.end_window()
        epoch, fraction = divmod(self.epochs_done(), 1)
        is_in_mid_epoch = fraction > 0 and epoch == self._book.epoch_number
        continues_epoch = is_in_mid_epoch and not self._trainer.args.ignore_data_skip
        skipped = []
        repeated = ["on_train_begin"]
        if continues_epoch:
            repeated.append("on_epoch_begin")
        elif self.carrier.was_in_epoch:
            skipped.append("on_epoch_end")
        if notes.get("before_on_save"):
            skipped.append("on_save")
        self.carrier.resume(
            epoch_is_over=not continues_epoch, keep_step=True, skipped=skipped, repeated=repeated
        )
        return records

    def _read_old_files(self, entry: dict[str, Any]) -> list[Record]:
        """Load the files that releases up to 0.2.0 added beside the entry. Return their records."""
        trainer = self._trainer
        name = f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        folder = Path(self.resumes_from or Path(trainer.args.output_dir, name))
        records: list[Record] = []
        saved = _rank_files.read_for_rank(folder, trainer.accelerator, self._book)
        if saved is not None:
            records += saved.records
            if saved.epoch_is_over or entry.get("rank_files"):
                self.carrier.load(saved.logbook, discard=True)
        if trainer.is_world_process_zero():
            held_file = folder / "hooklog_held.json"
            held_for_sinks = _rank_files.read(held_file).records if held_file.exists() else ()
            for record in [*held_for_sinks, *records]:
                self._book.forward(record)
        return records

    def _note_steps_in_epoch(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        values = method(*args, **kwargs)
        _, self._steps_in_epoch, *_ = values
        return values

    def _save(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        is_between_epochs = float(trainer.state.epoch or 0).is_integer()
        epoch_row_is_due = trainer.args.logging_strategy == "epoch" and is_between_epochs
        step_row_is_due = self.step_on_resume == "over" and is_row_due(trainer)
        state = self.carrier.save(
            sync=trainer.is_in_train,  # all ranks are here: the method has a collective of its own
            step=self.step_on_resume,
            notes={
                "row_was_due": epoch_row_is_due or step_row_is_due,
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
        entry = state.stateful_callbacks.pop(_ENTRY, None)
        step = state.global_step
        # A Trainer without hooklog copies the entry that it has loaded into its later checkpoints.
        is_stale = isinstance(entry, dict) and entry.get(_STEP, step) != step
        self._loaded_entry = entry if step > 0 and not is_stale else None
        load_callback_state()
