"""Carrying a fit through its checkpoints. Lightning alone decides where a resumed run goes on."""

from typing import TYPE_CHECKING, Any, Literal

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import is_tensor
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
        self._everyone = run.book
        if run.module.hooklog_group is not None:  # one checkpoint serves all groups
            self._everyone = new_logbook(run.module, publish=lambda record: None)
        self._excused: list[Any] = []
        self._start_over()

    def _start_over(self) -> None:
        self.metrics = MetricStates(self._run.module)
        self._is_starting = False
        self._loaded: SavedEpoch | None = None
        self._loaded_at_epoch = 0
        self._numbers: list[tuple[str, float, float]] = []
        self._lacks_values = False
        # An epoch that max_steps or should_stop cut short. A resumed run may go on with it.
        self._stopped_epoch: SavedEpoch | None = None
        self._steps_before_validation: dict[str, int] = {}
        self._is_validated = False
        # What monitors have decided on before the checkpoint, while Lightning calls them again.
        self._hidden: dict[str, Any] = {}

    # Following the run

    def start_batch(self) -> None:
        """A training batch begins."""
        self._carrier.mark()
        self._show_hidden()
        self.metrics.start_batch()
        self._stopped_epoch, self._is_validated = None, False
        self._steps_before_validation = dict(self._run.batch_counts)

    def end_validation(self) -> None:
        epoch, is_repeat, self._is_validated = self._run.epochs["val"], self._is_validated, True
        if not epoch.is_partial:
            self._restore_monitors()
        elif is_repeat:
            shown = _private.shown_metrics(self._trainer)[0]
            self._hidden = {key: shown.pop(key) for key in self._run.monitored & shown.keys()}
            self._excuse_monitors()
        elif epoch.results:
            self._run.reporter.warn_once(_LACKS_VALIDATION)
            self._excuse_monitors()

    def _show_hidden(self) -> None:
        if self._hidden:
            _private.shown_metrics(self._trainer)[0].update(self._hidden)
            self._hidden = {}

    def end_batches(self) -> None:
        """The last training batch of an epoch is over."""
        run, trainer = self._run, self._trainer
        self._show_hidden()
        is_stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
        if is_stopping and not _private.is_last_batch(trainer):
            self._stopped_epoch = self._open_epoch(_PATIENCE_SECONDS)
            self._stopped_epoch.is_written = True
        self._complete_epoch()
        if self._lacks_values and run.epochs["train"].unreduced[None]:
            run.reporter.warn(_LACKS_VALUES)
        self._lacks_values = False

    def _complete_epoch(self) -> None:
        """Log the numbers of an older format, now that this run's options for them are known."""
        numbers, self._numbers = self._numbers, []
        for key, value, weight in numbers:
            series = self._run.table.find("train", None, key)
            self._run.add(series, {series.name: value}, weight)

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
        epoch = self._loaded
        if epoch and epoch.has_values and not (epoch.is_written or self._trainer.interrupted):
            self._run.reporter.warn(_LACKS_ROWS)
        return self._as_text(patience=None)

    def _as_text(self, patience: float | None) -> str:
        run, epoch = self._run, self._loaded or self._stopped_epoch
        if epoch is None and run.epochs["train"].is_in_batches:
            epoch = self._open_epoch(patience)
        in_validation = epoch is not None and epoch.in_validation
        steps = self._steps_before_validation if in_validation else run.batch_counts
        return Saved(val_steps=steps, epoch=epoch).as_text()

    def _open_epoch(self, patience: float | None) -> SavedEpoch:
        run, trainer = self._run, self._trainer
        in_batch = run.stage == "train" and run.batch is not None
        in_batch_end = in_batch and run.is_batch_ending
        in_validation = trainer.validating and not self._is_validated
        if in_batch:
            self.metrics.note_updates()
        is_over = in_batch_end and not _private.is_accumulating(trainer)
        own = SavedRank(
            series=list(run.epochs["train"].unreduced[None].values()),
            values=self._values("over" if is_over else "open"),
            before_batch=self._values("repeated") if in_batch else None,
        )
        ranks: list[Any] = [own] + [None] * (trainer.world_size - 1)
        if run.is_distributed and patience:
            ranks = self._everyone.gather(own.model_dump(), patience=patience)
        run.shown.update_steps(wait=False)
        monitored = {
            key: (value.item(), value.element_size() == 8)
            for key, value in (self._hidden | _private.shown_metrics(trainer)[0]).items()
            if is_tensor(value) and value.numel() == 1
        }
        return SavedEpoch(
            step=_private.logger_step(trainer),
            batch=_private.batch_number(trainer) if in_batch else None,
            is_written=False,
            in_batch_end=in_batch_end,
            in_validation=in_validation or (in_batch_end and _private.is_validation_due(trainer)),
            monitored=monitored,
            ranks=ranks,
        )

    def _values(self, step: Literal["open", "over", "repeated"]) -> Values:
        return Values(
            logbook=self._carrier.save(sync=False, step=step),
            numbers=self._numbers,
            metrics=self.metrics.save(before_batch=step == "repeated"),
        )

    # Loading

    def load(self, text: str | None) -> None:
        """The fit loop has loaded a state: from a checkpoint, or after the trials of a finder."""
        self._run.start_over()
        self._start_over()
        self._is_starting, self._lacks_values = True, text is None
        if text is not None:
            saved = parse(text)
            self._run.batch_counts = dict(saved.val_steps)
            self._steps_before_validation = saved.val_steps
            self._loaded, self._loaded_at_epoch = saved.epoch, _private.ended_epochs(self._trainer)

    def go_on(self, batch: int | None = None) -> None:
        """Lightning shows where it goes on: with this training batch, or else after one."""
        run, trainer, epoch = self._run, self._trainer, self._loaded
        if not self._is_starting:
            return
        if trainer.validating:
            run.epochs["val"].is_partial = True  # until its first batch comes
            if epoch is None or epoch.is_written:
                return
        self._is_starting, self._loaded = False, None
        is_mid_epoch = batch is not None and batch > 1
        if epoch is None or (epoch.is_written and not is_mid_epoch):
            self._lacks_values &= is_mid_epoch
            return
        is_over = not epoch.is_written and _private.ended_epochs(trainer) > self._loaded_at_epoch
        is_undone = not is_over and (epoch.batch or 0) > _private.completed_batches(trainer)
        # After the last batch, only a training batch shows that Lightning runs it again.
        is_repeated = is_undone and (batch is not None or not _private.is_last_batch(trainer))
        if is_repeated:
            epoch.in_validation = epoch.in_batch_end = False
        self._take_over(epoch, is_over, is_repeated)
        skipped = ["on_train_batch_end"] * epoch.in_batch_end + ["on_train_epoch_end"] * is_over
        self._carrier.resume(skipped=skipped)
        if not epoch.in_validation:
            monitored = _private.shown_metrics(trainer)[0]
            monitored.update({key: as_tensor(*it) for key, it in epoch.monitored.items()})
            # Lightning 2.1 runs the end of a validation that was over again.
            self._is_validated = trainer.validating and epoch.batch is None
        elif not trainer.validating and (epoch.has_values or epoch.monitored):
            run.reporter.warn_once(_LACKS_VALIDATION)
            self._excuse_monitors()
        if is_over:  # Lightning has moved on to the next epoch, without ending this one
            self._complete_epoch()
            run.end_epoch()
            run.write_training_epoch(epoch.step, self._loaded_at_epoch)
            run.reset()

    def _take_over(self, epoch: SavedEpoch, is_over: bool, is_repeated: bool) -> None:
        """Load the saved values in place of those that the first hooks have logged again."""
        run, book, trainer = self._run, self._run.book, self._trainer
        ranks = [it for it in epoch.ranks if it is not None]
        found = [(is_repeated and it.before_batch) or it.values for it in ranks]
        self._lacks_values = len(found) < len(epoch.ranks)
        self._lacks_values |= any(None in it.metrics.values() for it in found)
        if len(found) == len(epoch.ranks) == trainer.world_size:
            mine = [found[trainer.global_rank]]
            state = mine[0].logbook
        else:  # the first rank takes all, but the states of several Metrics cannot be merged
            mine = found if trainer.is_global_zero else []
            self._lacks_values |= any(it.metrics for it in found[1:])
            states = [it.logbook for it in found if it.logbook]
            state = book.merge_states(states) if states else None
        book.abandon()
        run.epochs.pop("train", None)
        if state:
            self._carrier.load(state, discard=True)
        book.begin_epoch("train")
        run.monitored = {it.monitor for it in monitors_of(trainer)}
        series = [each for it in ranks for each in it.series]
        for each in series:
            run.table.learn("train", each)
            run.epochs["train"].unreduced[None][each.keys[1]] = each
        run.epochs["train"].is_in_batches = not is_over
        self._numbers = [number for it in mine for number in it.numbers]
        self.metrics = MetricStates(run.module)
        logged = tuple(f"{it.metric_attribute}." for it in series)
        for path, text in mine[0].metrics.items() if mine else ():
            # The hook that would reset a Metric that is not logged is skipped with the epoch's end.
            if not is_over or f"{path}.".startswith(logged):
                self.metrics.load(path, text)
