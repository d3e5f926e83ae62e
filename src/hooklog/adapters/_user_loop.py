"""What Accelerate and Fabric share: the user writes the loop, and resumes it."""

from hooklog import Record
from hooklog.integration import AdapterLogbook


class UserLoopLogbook(AdapterLogbook):
    """Knows whether the open epoch has had its last batch, and finishes one that was saved so."""

    _batches = 0
    _complete_epoch: int | None = None

    def step_of(self, record: Record) -> int:
        """Return the step to plot a record at. An evaluation's batches have their own count."""
        is_evaluation_step = record.level == "step" and not self.is_training(record.stage)
        return record.stage_step if is_evaluation_step else record.step

    def _leave_restored_epoch(self) -> None:
        """Call it once a batch has run: that cannot belong to an epoch that was saved complete."""
        if not self._batches and self._complete_epoch == self.epoch_number:
            self.move_to(epoch=self.epoch_number + 1)

    def _count_batch(self, is_last: bool) -> None:
        self._leave_restored_epoch()
        self._batches += 1
        self._complete_epoch = self.epoch_number if is_last else None

    def _has_had_last_batch(self) -> bool:
        return self.depth > 0 and self._complete_epoch == self.epoch_number

    def _finish_restored_epoch(self) -> None:
        """Deliver an epoch that was saved on its last batch, so that the next one starts empty."""
        number = self.epoch_number
        if not self.depth:
            self.begin_epoch()
            self.end_epoch(aside=True)
        elif self.validator.registry.stages:  # the state has reopened it
            self.end_epoch(aside=True)
        else:  # the loop has begun its epoch before loading
            self.flush()
        # The loop may enter this epoch again, only to skip all its batches.
        self.move_to(epoch=number)
        self._batches, self._complete_epoch = 0, number
