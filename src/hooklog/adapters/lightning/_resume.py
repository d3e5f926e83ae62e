"""Carrying a fit through its checkpoints.

A checkpoint from the middle of a training epoch gets that epoch's values: the logbook's sums, the
states of the Metrics, and `callback_metrics`. Inside a batch they are saved twice, with that batch
and without it.

Lightning alone decides where a resumed run goes on, and that depends on its version and on the hook
that saved. It may run the saved batch again, go on with the next one, enter a validation halfway,
or move on to the next epoch. So `load` only keeps the saved epoch. `restore` gives it back to the
run when Lightning's first batch, validation or last hook shows which of these it has chosen.
"""

import json
from typing import TYPE_CHECKING, Any, Literal

from hooklog.adapters.lightning import _private, _state_format
from hooklog.adapters.lightning._installed import torch
from hooklog.adapters.lightning._metrics import MetricStates
from hooklog.adapters.lightning._rows import new_logbook
from hooklog.adapters.lightning._shown import as_tensor, monitored_keys, monitors_of
from hooklog.adapters.lightning._state_format import Saved, SavedEpoch, SavedRank, SavedValues
from hooklog.integration import Carrier
from hooklog.sinks import TensorBoardSink

if TYPE_CHECKING:
    from hooklog.adapters.lightning._run import Run

# How long a checkpoint waits for the other ranks. After a signal or an exception they may be stuck.
_PATIENCE_SECONDS = 20
_PATIENCE_AFTER_A_FAILURE = 5

_LACKS_VALUES = (
    "This run resumed in the middle of an epoch, and the checkpoint lacks some of the values from "
    "before it. That epoch's results leave them out.\nFor complete ones, resume from a checkpoint "
    "that was saved at the end of an epoch."
)
_LACKS_VALIDATION = (
    "On resuming, Lightning skips the validation that was due, or runs only a part of it. So it "
    "gives no value to a logger, a sink or a monitor.\nFor that value, resume from a checkpoint "
    "that was saved after the validation."
)
_LACKS_ROWS = (
    "The checkpoint is from the last step that max_steps allows, so Lightning runs nothing, and "
    "that step's remaining rows are not written.\nIf the earlier run did not write them, resume "
    "from an earlier checkpoint."
)


class Resume:
    """Saves the open training epoch of a run, and gives it back once a resumed run has started."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._trainer = run.trainer
        self._carrier = Carrier(run.book)
        # One checkpoint serves all process groups.
        self._all_ranks = run.book if run.module.hooklog_group is None else new_logbook(run.module)
        self._relaxed_monitors: list[Any] = []
        self._start_over()

    def _start_over(self) -> None:
        self.metrics = MetricStates(self._run.module)
        self._awaits_restore = False
        # An epoch that is not running: the loaded one, or one that max_steps or a stop cut short.
        self._paused_epoch: SavedEpoch | None = None
        self._loaded_epoch_number = 0
        self._lacks_values = False
        self._old_sums: list[_state_format.OldSum] = []
        # These wait until training goes on, or else a validation that an older Lightning ends a
        # second time would count twice for a monitor.
        self._loaded_callback_metrics: dict[str, Any] = {}
        self._has_validated = False  # since the latest training batch

    # Saving

    def save(self) -> str:
        """Return the state for a checkpoint."""
        if self._trainer.interrupted:
            return self._as_text(_PATIENCE_AFTER_A_FAILURE)
        # Lightning writes an epoch's row after its checkpoint, and not when it resumes from it.
        self._run.write_training_epoch(_private.logger_step(self._trainer) - 1)
        return self._as_text(_PATIENCE_SECONDS)

    def finish(self) -> str:
        """End with the run. Return the state for later checkpoints, without waiting for a rank."""
        self._make_monitors_strict()
        epoch = self._paused_epoch
        if epoch and epoch.names and not (epoch.is_written or self._trainer.interrupted):
            self._run.reporter.warn(_LACKS_ROWS)
        return self._as_text(patience=None)

    def _as_text(self, patience: float | None) -> str:
        epoch = self._paused_epoch
        if epoch is None and self._run.epochs["train"].is_in_batches:
            epoch = self._save_epoch(patience)
        saved = Saved(val_steps=self._run.batch_counts, epoch=epoch)
        return json.dumps(saved.model_dump())  # pydantic's own would write NaN as null

    def _save_epoch(self, patience: float | None) -> SavedEpoch:
        """Return the running training epoch. With `patience`, wait that long for other ranks'."""
        run, trainer = self._run, self._trainer
        batch = run.batch if run.stage == "train" else None
        in_batch_end = batch is not None and batch.is_ending
        if in_batch_end:
            in_validation = _private.is_validation_due(trainer)
        else:
            in_validation = trainer.validating and not self._has_validated
        step_is_over = in_batch_end and not _private.is_accumulating(trainer)

        if batch:
            self.metrics.note_updates()
        run.book.state_dict()  # so that the steps on their way arrive among the held values
        this_rank = SavedRank(
            series=list(run.epochs["train"].unreduced[None].values()),
            values=self._save_values("over" if step_is_over else "open"),
            before_batch=self._save_values("repeated") if batch else None,
        )
        ranks: list[Any] = [this_rank] + [None] * (trainer.world_size - 1)
        if run.is_distributed and patience:
            ranks = self._all_ranks.gather(this_rank.model_dump(), patience=patience)

        run.shown.update_steps(wait=False)
        callback_metrics = _private.metric_dicts(trainer).callback | self._loaded_callback_metrics
        return SavedEpoch(
            step=_private.logger_step(trainer),
            batch=_private.batch_number(trainer) if batch else None,
            is_written=False,
            in_batch_end=in_batch_end,
            in_validation=in_validation,
            monitored={
                key: (value.item(), value.element_size() == 8)
                for key, value in callback_metrics.items()
                if torch.is_tensor(value) and value.numel() == 1
            },
            ranks=ranks,
        )

    def _save_values(self, step: Literal["open", "over", "repeated"]) -> SavedValues:
        """Return this rank's values. `step` is as for `Carrier.save`."""
        run = self._run
        held = dict(run.held)
        if step == "over" and _private.is_row_due(self._trainer):
            held = {}  # this run writes them with the step's own row, right after the hook
        elif step == "over" and not run.is_distributed:  # several ranks have yet to reduce these
            number = _private.logger_step(self._trainer)
            held |= {key: (number, value) for key, value in run.book.pending("step").items()}
        notes = {"held": run.names.row("train", None, held)}
        return SavedValues(
            logbook=self._carrier.save(sync=False, step=step, notes=notes),
            numbers=self._old_sums,
            metrics=self.metrics.save(before_batch=step == "repeated"),
        )

    # Loading

    def load(self, text: str | None) -> None:
        """Keep the state that the fit loop has loaded: from a checkpoint, or after a finder."""
        self._run.book.abandon()
        self._run.start_over()
        if _private.logger_step(self._trainer) > 0:
            for sink in self._run.module.hooklog_sinks:
                if isinstance(sink, TensorBoardSink):
                    sink._expect_resume()  # so that it goes on with its curves
        self._start_over()
        self._awaits_restore = True
        if text is None:  # the checkpoint is plain Lightning's
            self._lacks_values = True
            return
        saved = _state_format.parse(text)
        self._run.batch_counts = saved.val_steps
        self._paused_epoch = saved.epoch
        self._loaded_epoch_number = _private.ended_epochs(self._trainer)

    def restore(self, next_batch: int | None = None) -> None:
        """Give the run the loaded epoch, if Lightning goes on with it. Later calls do nothing.

        Args:
            next_batch: The number of the training batch that begins, from 1. It is None if
                Lightning begins with a validation, or with the end of the epoch or of the fit.
        """
        if not self._awaits_restore:
            return
        is_mid_epoch = next_batch is not None and next_batch > 1
        epoch = self._paused_epoch
        if epoch and epoch.is_written and not is_mid_epoch:
            epoch = None
        if self._trainer.validating:
            self._run.epochs["val"].is_partial = True  # unless its first batch comes
            if epoch is None:
                return  # the training batch after it will tell
        self._awaits_restore = False
        self._paused_epoch = None
        if epoch:
            self._restore_epoch(epoch, next_batch)
        elif not is_mid_epoch:
            self._lacks_values = False

    def _restore_epoch(self, epoch: SavedEpoch, next_batch: int | None) -> None:
        run, trainer = self._run, self._trainer
        # Whether Lightning has moved on to the next epoch, without ending this one.
        has_moved_on = _private.ended_epochs(trainer) > self._loaded_epoch_number
        epoch_is_over = has_moved_on and not epoch.is_written
        batch_is_open = epoch.batch and epoch.batch > _private.completed_batches(trainer)
        # After the last batch, only a training batch shows that Lightning runs it again.
        trains_on = next_batch is not None or not _private.is_last_batch(trainer)
        repeats_batch = bool(batch_is_open and trains_on and not epoch_is_over)

        values = self._values_for_this_rank(epoch, before_batch=repeats_batch)
        self._restore_values(epoch, values, is_over=epoch_is_over)

        skipped_hooks = []
        if epoch.in_batch_end and not repeats_batch:
            skipped_hooks.append("on_train_batch_end")
        if epoch_is_over:
            skipped_hooks.append("on_train_epoch_end")
        self._carrier.resume(skipped=skipped_hooks)

        if repeats_batch or not epoch.in_validation:  # no validation is lost
            self._loaded_callback_metrics = {
                key: as_tensor(value, is_double=is_double)
                for key, (value, is_double) in epoch.monitored.items()
            }
            self._has_validated = trainer.validating
            if not trainer.validating:
                self._show_loaded_callback_metrics()
        elif not trainer.validating and (epoch.names or epoch.monitored):
            run.reporter.warn_once(_LACKS_VALIDATION)
            self._relax_monitors()

        if epoch_is_over:
            self._log_old_sums()
            run.end_epoch()
            run.write_training_epoch(epoch.step, self._loaded_epoch_number)
            run.reset()

    def _values_for_this_rank(self, epoch: SavedEpoch, *, before_batch: bool) -> SavedValues:
        """Return this rank's saved values or, if the ranks have changed, its share of all."""
        ranks = [rank for rank in epoch.ranks if rank]
        of_ranks = [rank.values for rank in ranks]
        if before_batch:
            of_ranks = [rank.before_batch or rank.values for rank in ranks]
        lacks_rank = len(of_ranks) < len(epoch.ranks)
        lacks_metric = any(None in values.metrics.values() for values in of_ranks)
        self._lacks_values = lacks_rank or lacks_metric
        if not lacks_rank and len(of_ranks) == self._trainer.world_size:
            return of_ranks[int(self._trainer.global_rank)]

        # The logbook shares out its sums. The first rank takes the rest, but only its own Metrics.
        if any(values.metrics for values in of_ranks[1:]):
            self._lacks_values = True
        share = SavedValues(logbook=None, numbers=[], metrics={})
        if states := [values.logbook for values in of_ranks if values.logbook]:
            share.logbook = self._run.book.merge_states(states)
        if self._trainer.is_global_zero and of_ranks:
            share.numbers = [old_sum for values in of_ranks for old_sum in values.numbers]
            share.metrics = of_ranks[0].metrics
        return share

    def _restore_values(self, epoch: SavedEpoch, values: SavedValues, *, is_over: bool) -> None:
        """Load the saved values in place of those that the first hooks have logged again."""
        run = self._run
        run.book.abandon()
        notes = self._carrier.load(values.logbook, discard=True) if values.logbook else {}
        run.book.begin_epoch("train")
        run.held = notes.get("held", epoch.held_back)
        run.monitored = monitored_keys(self._trainer)
        run.epochs.pop("train", None)
        run.epochs["train"].is_in_batches = not is_over
        for logged in epoch.names:
            run.names.learn("train", logged)
            run.epochs["train"].unreduced[None][logged.name] = logged
        self._old_sums = values.numbers

        self.metrics = MetricStates(run.module)
        logged_paths = tuple(f"{logged.metric_attribute}." for logged in epoch.names)
        for path, text in values.metrics.items():
            # The hook that would reset a Metric that is not logged is skipped with the epoch's end.
            if not is_over or f"{path}.".startswith(logged_paths):
                self.metrics.load(path, text)

    def _log_old_sums(self) -> None:
        """Log the sums of an older format, now that this run's options for them are known."""
        for key, value, weight in self._old_sums:
            self._run.log_number(self._run.names.find("train", None, key), value, weight)
        self._old_sums = []

    # Following the run

    def start_batch(self) -> None:
        """Note the values from before a training batch, in case a resume runs it again."""
        self._carrier.mark()
        self.metrics.start_batch()
        self._show_loaded_callback_metrics()
        self._paused_epoch = None
        self._has_validated = False

    def end_batches(self) -> None:
        """Complete a training epoch before it is reduced, and keep one that is cut short."""
        trainer = self._trainer
        self.restore()
        self._show_loaded_callback_metrics()
        is_stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
        if is_stopping and not _private.is_last_batch(trainer):
            self._paused_epoch = self._save_epoch(_PATIENCE_SECONDS)
            self._paused_epoch.is_written = True
        self._log_old_sums()
        if self._lacks_values and self._run.epochs["train"].unreduced[None]:
            self._run.reporter.warn(_LACKS_VALUES)
        self._lacks_values = False

    def end_validation(self) -> None:
        """Prepare the monitors, which are about to decide on a validation or a part of one."""
        validation = self._run.epochs["val"]
        if validation.is_partial:
            self._relax_monitors()
            is_missed = validation.results or self._relaxed_monitors
            if is_missed and not self._has_validated:
                self._run.reporter.warn_once(_LACKS_VALIDATION)
        else:
            self._make_monitors_strict()
        self._has_validated = True

    # Monitors

    def _show_loaded_callback_metrics(self) -> None:
        if self._loaded_callback_metrics:
            _private.metric_dicts(self._trainer).callback.update(self._loaded_callback_metrics)
            self._loaded_callback_metrics = {}

    def _relax_monitors(self) -> None:
        """Let monitors pass over their missing key, until a whole validation has run."""
        _private.forget_validation(self._trainer)
        for monitor in monitors_of(self._trainer):
            if getattr(monitor, "strict", False):
                monitor.strict = False
                self._relaxed_monitors.append(monitor)

    def _make_monitors_strict(self) -> None:
        while self._relaxed_monitors:
            self._relaxed_monitors.pop().strict = True
