"""Carrying a fit through its checkpoints. Lightning alone decides where a resumed run goes on."""

from typing import TYPE_CHECKING, Any, Literal

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._installed import torch
from hooklog.adapters.lightning._metrics import MetricStates
from hooklog.adapters.lightning._rows import new_logbook
from hooklog.adapters.lightning._shown import as_tensor, monitors_of
from hooklog.adapters.lightning._state_format import Saved, SavedEpoch, SavedRank, Values, parse
from hooklog.integration import Carrier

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
        self._run, self._trainer = run, run.trainer
        self._carrier = Carrier(run.book)
        # One checkpoint serves all process groups.
        self._everyone = run.book if run.module.hooklog_group is None else new_logbook(run.module)
        self._excused: list[Any] = []
        self._start_over()

    def _start_over(self) -> None:
        self.metrics = MetricStates(self._run.module)
        self._is_starting = False  # from loading a state until Lightning shows where it goes on
        # An epoch that is not running: the loaded one, or one that max_steps or a stop cut short.
        self._paused: SavedEpoch | None = None
        self._loaded_at_epoch = 0
        self._lacks_values = False
        self._numbers: list[tuple[str, float, float]] = []
        # The saved `callback_metrics`. They wait until training goes on, or else a validation
        # that an older Lightning ends a second time would count twice for a monitor.
        self._monitored: dict[str, Any] = {}
        self._is_validated = False  # since the latest training batch

    # Following the run

    def start_batch(self) -> None:
        """A training batch begins."""
        self._carrier.mark()
        self._show_monitored()
        self.metrics.start_batch()
        self._paused, self._is_validated = None, False

    def end_validation(self) -> None:
        """A validation has ended, and the monitors are about to decide on it."""
        epoch, is_repeat, self._is_validated = self._run.epochs["val"], self._is_validated, True
        if not epoch.is_partial:
            self._restore_monitors()
            return
        self._excuse_monitors()
        if (epoch.results or self._excused) and not is_repeat:
            self._run.reporter.warn_once(_LACKS_VALIDATION)

    def end_batches(self) -> None:
        """The last training batch of an epoch is over."""
        trainer = self._trainer
        self.go_on()
        self._show_monitored()
        is_stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
        if is_stopping and not _private.is_last_batch(trainer):
            self._paused = self._open_epoch(_PATIENCE_SECONDS)
            self._paused.is_written = True
        self._log_numbers()
        if self._lacks_values and self._run.epochs["train"].unreduced[None]:
            self._run.reporter.warn(_LACKS_VALUES)
        self._lacks_values = False

    def _show_monitored(self) -> None:
        _private.shown_metrics(self._trainer)[0].update(self._monitored)
        self._monitored = {}

    def _log_numbers(self) -> None:
        """Log the numbers of an older format, now that this run's options for them are known."""
        numbers, self._numbers = self._numbers, []
        for key, value, weight in numbers:
            self._run.add(self._run.keys.find("train", None, key), value, weight)

    def _excuse_monitors(self) -> None:
        """Let monitors pass over their missing key, until a whole validation has run."""
        _private.forget_validation(self._trainer)
        for monitor in monitors_of(self._trainer):
            if getattr(monitor, "strict", False):
                monitor.strict = False
                self._excused.append(monitor)

    def _restore_monitors(self) -> None:
        while self._excused:
            self._excused.pop().strict = True

    # Saving

    def save(self) -> str:
        """Return the state for a checkpoint."""
        if self._trainer.interrupted:
            return self._as_text(_PATIENCE_AFTER_A_FAILURE)
        # Lightning writes an epoch's row after its checkpoint, and not when it resumes from it.
        self._run.write_training_epoch(_private.logger_step(self._trainer) - 1)
        return self._as_text(_PATIENCE_SECONDS)

    def save_at_the_end(self) -> str:
        """Return the state as the run ends, without waiting for any rank."""
        self._restore_monitors()
        epoch = self._paused
        if epoch and epoch.keys and not (epoch.is_written or self._trainer.interrupted):
            self._run.reporter.warn(_LACKS_ROWS)
        return self._as_text(patience=None)

    def _as_text(self, patience: float | None) -> str:
        epoch = self._paused
        if epoch is None and self._run.epochs["train"].is_in_batches:
            epoch = self._open_epoch(patience)
        return Saved(val_steps=self._run.batch_counts, epoch=epoch).as_text()

    def _open_epoch(self, patience: float | None) -> SavedEpoch:
        run, trainer = self._run, self._trainer
        batch = run.batch if run.stage == "train" else None
        in_batch_end = batch is not None and batch.is_ending
        if in_batch_end:
            in_validation = _private.is_validation_due(trainer)
        else:
            in_validation = trainer.validating and not self._is_validated
        if batch:
            self.metrics.note_updates()
        is_over = in_batch_end and not _private.is_accumulating(trainer)
        run.book.state_dict()  # so that the steps on their way arrive among the held values
        own = SavedRank(
            series=list(run.epochs["train"].unreduced[None].values()),
            values=self._values("over" if is_over else "open"),
            before_batch=self._values("repeated") if batch else None,
        )
        ranks: list[Any] = [own] + [None] * (trainer.world_size - 1)
        if run.is_distributed and patience:
            ranks = self._everyone.gather(own.model_dump(), patience=patience)
        return SavedEpoch(
            step=_private.logger_step(trainer),
            batch=_private.batch_number(trainer) if batch else None,
            is_written=False,
            in_batch_end=in_batch_end,
            in_validation=in_validation,
            monitored=self._callback_metrics(),
            ranks=ranks,
        )

    def _values(self, step: Literal["open", "over", "repeated"]) -> Values:
        held = self._run.keys.row("train", None, self._run.held)
        return Values(
            logbook=self._carrier.save(sync=False, step=step, notes={"held": held}),
            numbers=self._numbers,
            metrics=self.metrics.save(before_batch=step == "repeated"),
        )

    def _callback_metrics(self) -> dict[str, tuple[float, bool]]:
        self._run.shown.update_steps(wait=False)
        return {
            key: (value.item(), value.element_size() == 8)
            for key, value in (_private.shown_metrics(self._trainer)[0] | self._monitored).items()
            if torch.is_tensor(value) and value.numel() == 1
        }

    # Loading

    def load(self, text: str | None) -> None:
        """The fit loop has loaded a state: from a checkpoint, or after the trials of a finder."""
        self._run.start_over()
        self._start_over()
        self._is_starting, self._lacks_values = True, text is None
        if text is not None:
            saved = parse(text)
            self._run.batch_counts = saved.val_steps
            self._paused, self._loaded_at_epoch = saved.epoch, _private.ended_epochs(self._trainer)

    def go_on(self, batch: int | None = None) -> None:
        """Lightning shows where it goes on: with this training batch, or else after one."""
        if not self._is_starting:
            return
        epoch, is_mid_epoch = self._paused, (batch or 0) > 1
        goes_on = epoch is not None and (is_mid_epoch or not epoch.is_written)
        if self._trainer.validating:
            self._run.epochs["val"].is_partial = True  # until its first batch comes
            if not goes_on:
                return
        self._is_starting, self._paused = False, None
        if epoch and goes_on:
            self._go_on_with(epoch, batch)
        else:
            self._lacks_values &= is_mid_epoch

    def _go_on_with(self, epoch: SavedEpoch, batch: int | None) -> None:
        run, trainer = self._run, self._trainer
        is_over = not epoch.is_written and _private.ended_epochs(trainer) > self._loaded_at_epoch
        is_undone = not is_over and (epoch.batch or 0) > _private.completed_batches(trainer)
        # After the last batch, only a training batch shows that Lightning runs it again.
        is_repeated = is_undone and (batch is not None or not _private.is_last_batch(trainer))
        if is_repeated:
            epoch.in_validation = epoch.in_batch_end = False
        self._take_over(epoch, self._share_of(epoch, is_repeated), is_over)
        skipped = ["on_train_batch_end"] * epoch.in_batch_end + ["on_train_epoch_end"] * is_over
        self._carrier.resume(skipped=skipped)
        if not epoch.in_validation:
            self._monitored = {key: as_tensor(*it) for key, it in epoch.monitored.items()}
            self._is_validated = trainer.validating
        elif not trainer.validating and (epoch.keys or epoch.monitored):
            run.reporter.warn_once(_LACKS_VALIDATION)
            self._excuse_monitors()
        if not trainer.validating:
            self._show_monitored()
        if is_over:  # Lightning has moved on to the next epoch, without ending this one
            self._log_numbers()
            run.end_epoch()
            run.write_training_epoch(epoch.step, self._loaded_at_epoch)
            run.reset()

    def _take_over(self, epoch: SavedEpoch, values: Values, is_over: bool) -> None:
        """Load the saved values in place of those that the first hooks have logged again."""
        run = self._run
        run.book.abandon()
        notes = self._carrier.load(values.logbook, discard=True) if values.logbook else {}
        run.book.begin_epoch("train")
        run.held = notes.get("held", epoch.held_back)
        run.monitored = {it.monitor for it in monitors_of(self._trainer)}
        run.epochs.pop("train", None)
        run.epochs["train"].is_in_batches = not is_over
        for key in epoch.keys:
            run.keys.learn("train", key)
            run.epochs["train"].unreduced[None][key.name] = key
        self._numbers = values.numbers
        self.metrics = MetricStates(run.module)
        logged = tuple(f"{key.metric_attribute}." for key in epoch.keys)
        for path, text in values.metrics.items():
            # The hook that would reset a Metric that is not logged is skipped with the epoch's end.
            if not is_over or f"{path}.".startswith(logged):
                self.metrics.load(path, text)

    def _share_of(self, epoch: SavedEpoch, is_repeated: bool) -> Values:
        """Each rank takes its own values. If the ranks are not those that saved, the first all."""
        found = [(is_repeated and it.before_batch) or it.values for it in epoch.ranks if it]
        self._lacks_values = len(found) < len(epoch.ranks)
        self._lacks_values |= any(None in it.metrics.values() for it in found)
        if len(found) == len(epoch.ranks) == self._trainer.world_size:
            return found[int(self._trainer.global_rank)]
        self._lacks_values |= any(it.metrics for it in found[1:])  # which cannot be merged
        states = [it.logbook for it in found if it.logbook]
        mine = found if self._trainer.is_global_zero else []
        return Values(
            logbook=self._run.book.merge_states(states) if states else None,
            numbers=[number for it in mine for number in it.numbers],
            metrics=mine[0].metrics if mine else {},
        )
