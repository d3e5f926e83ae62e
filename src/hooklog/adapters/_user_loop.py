"""What Accelerate and Fabric share: the user writes the loop, and resumes it.

A loop that resumes from an epoch's last batch may never enter that epoch again. So a state says
whether the epoch was over, and if it was, loading the state delivers it. The framework's loader, or
else `Logbook.steps`, tells which batch is the last. If neither does, the loop must call `move_to`.
"""

from collections.abc import Mapping
from typing import Any, SupportsIndex

from hooklog import Record, Registry
from hooklog.integration import AdapterLogbook, Carrier, printable

_EPOCH_IS_OVER = "epoch_is_over"
_IS_ONE_PASS = "epoch_is_one_pass"


class LoopLogbook(AdapterLogbook):
    """Follows a loop that the user writes and resumes.

    A subclass tells what its framework sees, and hands records to the framework's loggers.
    """

    def __init__(self, rules: Registry, **options: Any) -> None:
        super().__init__(rules, publish=self._publish, **options)
        self._carrier = Carrier(self)
        self._must_check_ranks = options["group"] is None
        # False once the loop has cycled its loader or read ahead: its end is then not an epoch's.
        self._epoch_is_one_pass = True
        self._batch_epoch: int | None = None  # the open epoch's number at its latest batch
        self._batch_is_last: bool | None = None  # None: nothing tells
        self._step_stays_open = False
        # An epoch that was saved on its last batch. The loop may enter it again, to skip them all.
        self._finished_epoch: int | None = None
        self._reopened_epoch: int | None = None  # that one, once `move_to` has named it

    def publish(self, record: Record) -> None:
        """Give `record` to the framework's loggers."""
        raise NotImplementedError

    def process_count(self) -> int:
        """Return the number of processes on which the framework trains."""
        raise NotImplementedError

    def loader_is_at_end(self) -> bool | None:
        """Return whether the framework's loader has given its last batch; None with no loader."""
        raise NotImplementedError

    def is_accumulating(self) -> bool:
        """Return whether the latest batch has left the optimizer's step open."""
        return False

    def after_close(self) -> None:
        """Finish with the framework's loggers. It runs at each `close()` and end of a `with`."""

    def awaits_end_step(self) -> bool:
        """Return whether a training batch has run since the last `end_step()`."""
        stage = self.validator.registry.stages.get(self.stage)
        if stage is not None and self.validator.current in stage.step[-1:]:
            return True
        return self.step_has_values()

    def step_of(self, record: Record) -> int:
        """Return the step to plot a record at. An evaluation's batches have their own count."""
        is_evaluation_step = record.level == "step" and not self.is_training(record.stage)
        return record.stage_step if is_evaluation_step else record.step

    def end_step(self, step: SupportsIndex | None = None) -> None:
        if self.is_training():
            self._note_batch()
            self._step_stays_open = self.is_accumulating()
            if self._step_stays_open:
                return
        super().end_step(step)

    def end_epoch(self, *, keep_step: bool = False, aside: bool = False) -> None:
        if self.is_training():
            self._carrier.resume()
            keep_step |= self._step_stays_open
            aside |= self._finished_epoch is not None
            self._batch_epoch = self._finished_epoch = self._reopened_epoch = None
        super().end_epoch(keep_step=keep_step, aside=aside)

    def move_to(
        self, step: SupportsIndex | None = None, epoch: SupportsIndex | None = None
    ) -> None:
        if epoch is not None:
            if epoch == self._finished_epoch:
                self._reopened_epoch = self._finished_epoch
            self._finished_epoch = None
            self._carrier.resume(epoch_is_over=epoch != self.epoch_number)
        super().move_to(step, epoch)

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        in_batch = self.is_training() and self.awaits_end_step()
        if in_batch:
            self._note_batch()
        has_had_batch = self.depth and self._batch_epoch == self.epoch_number
        is_over = self._batch_is_last if has_had_batch else False
        return self._carrier.save(
            sync=sync,
            step="over" if in_batch and not self.is_accumulating() else "open",
            notes={_EPOCH_IS_OVER: is_over, _IS_ONE_PASS: self._epoch_is_one_pass},
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], *, discard: bool = False) -> None:
        notes = self._carrier.load(state_dict, discard=discard)
        # Releases up to 0.2.0 kept the flag beside the state.
        is_over = notes.get(_EPOCH_IS_OVER, state_dict.get(_EPOCH_IS_OVER, False))
        self._epoch_is_one_pass = notes.get(_IS_ONE_PASS, True)
        self._batch_epoch = self._finished_epoch = self._reopened_epoch = None
        self._step_stays_open = self.step_has_values()
        for stage in self._carrier.dropped_stages:
            self.warn(
                f"The checkpoint was saved in an epoch of `{printable(stage)}`, whose values so "
                "far are left out.\nRun that evaluation again in full, or save after it."
            )
        if is_over is not None:
            number = self.epoch_number
            self._carrier.resume(epoch_is_over=is_over)
            if is_over:
                super().move_to(epoch=number)
                self._finished_epoch = number

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.after_close()

    def __exit__(self, *exception: object) -> None:
        try:
            super().__exit__(*exception)
        finally:
            self.after_close()

    def _publish(self, record: Record) -> None:
        self.publish(record)
        # A summary may come before the processes have been launched.
        if self._must_check_ranks and record.level != "summary":
            self._must_check_ranks = False
            if self.process_count() > 1 and not self.distributed:
                self.warn(
                    "These processes do not use torch.distributed, so each has only its own "
                    "values.\nLog what fabric.all_reduce() or accelerator.reduce() returns."
                )

    def _note_batch(self) -> None:
        """A training batch has run. Settle what a resume left open, and see if it is the last."""
        if self._carrier.is_loaded:
            self._carrier.resume()
            self.warn(
                f"No loader told whether epoch {self.epoch_number} was complete when it was saved, "
                "so it goes on, and these batches count for it.\nAfter loading, say where the loop "
                "goes on: book.move_to(epoch=...)."
            )
        if self._finished_epoch is not None:
            self.move_to(epoch=self._finished_epoch + 1)
        epoch = self.epoch_number
        if epoch == self._reopened_epoch:
            self._reopened_epoch = None
            self.warn(
                f"Epoch {epoch} was saved on its loader's last batch, and so delivered on loading. "
                "These batches give it a second record.\nIf the loop cycles its loader or reads "
                "ahead, resume from another batch."
            )
        is_last = self.loader_is_at_end()
        if self._batch_is_last and not is_last and self._batch_epoch == epoch:
            self._epoch_is_one_pass = False
        if is_last is None or not self._epoch_is_one_pass:
            is_last = self.is_last_batch()  # of `steps`
        self._batch_epoch = epoch
        self._batch_is_last = is_last
