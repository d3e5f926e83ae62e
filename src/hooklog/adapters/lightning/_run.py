"""One `fit`, `validate`, `test` or `predict`, followed by one logbook.

Lightning's loops tell their logger connector where they stand, and `_private.Connector` tells the
`Run`. That begins and ends the logbook's steps and epochs. The logbook reduces the values and gives
them back to `Run._publish`, from where they go to the loggers (`Rows`) and to the trainer's dicts
(`TrainerMetrics`).

Each of several evaluation loaders has an epoch of its own in the logbook, such as `val/0`, inside
the epoch of its stage.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from hooklog import InvalidLogError, Levels, Record
from hooklog.adapters.lightning import _batches, _private
from hooklog.adapters.lightning._call import Call
from hooklog.adapters.lightning._installed import torch
from hooklog.adapters.lightning._keys import LoggedName, LoggedNames, stage_and_loader
from hooklog.adapters.lightning._resume import Resume
from hooklog.adapters.lightning._rows import Rows, new_logbook
from hooklog.adapters.lightning._shown import TrainerMetrics, monitored_keys
from hooklog.integration import Reporter

_EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")
_EVALUATION_START_HOOKS = ("on_validation_start", "on_test_start")
WATCHED_HOOKS = ("on_train_batch_end", "on_train_end", *_EVALUATION_START_HOOKS, *_EPOCH_END_HOOKS)


class StageEpoch:
    """What a stage has logged since Lightning last reset it. The numbers are in the logbook.

    Attributes:
        is_in_batches: Whether its batches have begun, and not yet ended.
        is_partial: Whether it is an evaluation that a resume has left only a part of.
        ended_loaders: How many of several evaluation loaders have had their last batch.
        unreduced: The names with an epoch value that the ranks have yet to reduce, by loader.
        metrics: The logged Metrics, by name and loader. They are reset with the stage.
        results: The reduced values, by loader.
        written: The keys of a training epoch that the loggers have had.
    """

    def __init__(self) -> None:
        self.is_in_batches = False
        self.is_partial = False
        self.ended_loaders = 0
        self.unreduced: defaultdict[int | None, dict[str, LoggedName]] = defaultdict(dict)
        self.metrics: dict[tuple[str, int | None], Any] = {}
        self.results: dict[int | None, Mapping[str, float]] = {}
        self.written: set[str] = set()


class Run:
    """Translates where Lightning's loops stand into the steps and epochs of a logbook.

    Args:
        module: The LightningModule.
        trainer: Its Trainer.
        reporter: What raises or warns of a fault.
        reduces: False if all calls are passed on to Lightning.

    Attributes:
        batch: The running batch, or None between batches.
        loader: The index of the running evaluation loader, if there are several.
        batch_counts: The step of each evaluation loader's next batch, on that loader's own axis.
        held: The latest step and value of each training key, until `log_every_n_steps` says that
            a row is due.
        monitored: The keys that callbacks and schedulers decide on.
        resume: What carries a fit through its checkpoints.
    """

    def __init__(self, module: Any, trainer: Any, reporter: Reporter, *, reduces: bool) -> None:
        self.module = module
        self.trainer = trainer
        self.reporter = reporter
        self.reduces = reduces
        self.is_distributed: bool = reduces and trainer.world_size > 1
        self.book = new_logbook(
            module,
            publish=self._publish,
            on_violation=reporter.on_violation,
            group=module.hooklog_group,
            alone=not self.is_distributed,
        )
        self.names = LoggedNames(reporter, is_distributed=self.is_distributed)
        self.rows = Rows(module, trainer, reporter)
        self.shown = TrainerMetrics(self)
        self.start_over()
        self.batch_counts: dict[str, int] = {}
        self.monitored: set[str] = set()
        self._has_new_name = False
        self.resume = Resume(self) if reduces and trainer.state.fn == "fit" else None

    def start_over(self) -> None:
        """Have no epoch or step under way: at first, and when Lightning has loaded a state."""
        self.epochs: defaultdict[str, StageEpoch] = defaultdict(StageEpoch)
        self.batch: _batches.Batch | None = None
        self.loader: int | None = None
        self.held: dict[str, tuple[int, float]] = {}
        self._due_steps: deque[int] = deque()  # their records may yet be on their way
        self.shown.forget_steps()

    @property
    def stage(self) -> str:
        return _private.stage_of(self.trainer)

    @property
    def epoch(self) -> StageEpoch:
        return self.epochs[self.stage]

    # Calls

    def check(self, call: Call, stage: str, levels: Levels) -> tuple[LoggedName, float]:
        """Return how a call that the rules allow is logged, and its weight; or raise."""
        logged = self.names.check(call, stage, self.loader, levels)
        given_size = call.batch_size()
        if given_size is not None:
            return logged, given_size
        is_epoch_mean = logged.on_epoch and logged.reduce_fx == "mean"
        if is_epoch_mean and self.batch and not logged.metric_attribute:
            return logged, self.batch.size(logged.name, self.reporter)
        return logged, 1

    def log(self, call: Call, levels: Levels) -> None:
        """Log a call that the rules allow."""
        stage = _private.stage_of(self.trainer)
        logged, weight = self.check(call, stage, levels)
        if self.batch is None:
            self._open_logbook_epoch()
        if logged.metric_attribute:
            self._log_metric(logged, call.value, weight)
        else:
            self.log_number(logged, call.value, weight)
            self.shown.note(logged, call.value, weight)
        if logged not in self.names.on_this_rank:
            self.names.add(stage, logged)
            self._has_new_name = True
        if logged.on_epoch:
            self.epochs[stage].unreduced[logged.loader][logged.name] = logged

    def _log_metric(self, logged: LoggedName, metric: Any, weight: float) -> None:
        """Log what a Metric returned for the batch, and keep it for the epoch's end."""
        self.epoch.metrics[logged.name, logged.loader] = metric
        batch_value = _private.batch_value(metric)
        if logged.on_step and batch_value is not None:
            step_only = logged._replace(name=logged.step_key, on_epoch=False)
            self.log_number(step_only, batch_value, weight)
            self.shown.note(logged, batch_value, weight)
        elif self.is_distributed and not self.batch:  # a read would give the last epoch's value
            _private.metric_dicts(self.trainer).callback.pop(logged.name + logged.suffix, None)

    def log_number(self, logged: LoggedName, value: Any, weight: float = 1) -> None:
        self.book.log(
            logged.name,
            value,
            on_step=logged.on_step,
            on_epoch=logged.on_epoch,
            reduce=logged.reduce_fx,
            weight=weight,
            hook=logged.hook,
            sync=logged.sync_dist is not False,
        )

    # Hooks

    def on_hook(self, hook: str) -> None:
        """Prepare for a hook of `WATCHED_HOOKS`, which fires for the callbacks and the module."""
        if hook in _EPOCH_END_HOOKS:
            self._reduce_epoch()
        elif hook in _EVALUATION_START_HOOKS:
            if self.is_distributed:
                self._warn_of_repeated_samples()
            self._open_logbook_epoch()
        elif hook == "on_train_end" and self.resume:
            self.resume.restore()
        elif hook == "on_train_batch_end" and self.batch and not self.batch.is_ending:
            self.batch.is_ending = True
            self.shown.share_step()

    def _warn_of_repeated_samples(self) -> None:
        loaders = _batches.loaders_of(self.trainer, self.stage)
        for loader, limit in zip(loaders, _batches.evaluation_lengths(self.trainer), strict=False):
            # The repeats come last, so a shortened evaluation has none.
            if _batches.has_length(loader) and limit >= len(loader):
                self.book.tell_of_repeats(loader)

    # Batches

    def start_batch(self, content: Any, loader: int | None) -> None:
        """Begin a batch and, with the first, the batches of its epoch or loader."""
        training_resume = self.resume if self.stage == "train" else None
        declared_size = None
        if loader != self.loader or not self.epoch.is_in_batches:
            number = _private.batch_number(self.trainer)  # over 1 after a resume or a loader
            if training_resume:
                training_resume.restore(next_batch=number)
            if loader is not None:
                self._end_loaders_before(loader)
            self.loader = loader
            self._open_logbook_epoch()
            self.epoch.is_in_batches = True
            if number == 1:
                declared_size = _batches.declared_size(self.trainer, self.stage, loader)
                if loader in (None, 0):
                    self.epoch.is_partial = False
        else:
            self._open_logbook_epoch()
        self.batch = _batches.Batch(content, declared_size)
        if training_resume:
            training_resume.start_batch()

    def end_batch(self) -> None:
        """End a batch. In an evaluation, that ends a step too."""
        self.batch = None
        if self._has_new_name:  # preflight and the dry run look at the keys, without a read
            self._has_new_name = False
            self.shown.update_steps(wait=False)
        if self.stage == "train":
            self.shown.share_step()
            if self.resume:
                self.resume.metrics.note_updates()
            return
        step = self.batch_counts.get(str(self.loader), 0)
        self.book.end_step(step)
        if not (self.trainer.sanity_checking or self.rows.is_trial):
            self.batch_counts[str(self.loader)] = step + 1

    def end_training_step(self, *, is_row_due: bool) -> None:
        """End an optimizer step, whose record then comes to `_publish`."""
        step = _private.logger_step(self.trainer)
        if is_row_due:
            self._due_steps.append(step)
        # Not end_step(step), which warns of a number that comes again, as after a finder's trials.
        self.book.move_to(step=step)
        self.book.end_step()

    # Epochs

    def _open_logbook_epoch(self) -> None:
        """See to it that the logbook's open epoch is that of the running stage and loader."""
        stage = self.stage
        name = stage if self.loader is None else f"{stage}/{self.loader}"
        if self.book.depth and self.book.stage == name:
            return
        if stage == "train":
            self.book.abandon()  # an evaluation whose exception a finder has caught
            self.shown.forget_steps()
        elif self.resume and not self.trainer.sanity_checking:
            self.resume.restore()
        self.shown.update_steps()
        self.shown.early.end_round()
        self.monitored = monitored_keys(self.trainer)
        self.book.begin_epoch(name, training=stage == "train")

    def end_batches(self) -> None:
        """Reduce a training epoch, or end an evaluation loader, after its last batch."""
        self.batch = None
        if self.resume and self.stage == "train":
            self.resume.end_batches()
        self.epoch.is_in_batches = False
        if self.stage == "train":
            self._reduce_epoch()
        elif self.loader is not None:
            self._end_loaders_before(self.loader + 1)

    def end_loaders(self) -> None:
        """Reduce an evaluation after its last loader. Its last hooks follow."""
        count = len(_batches.evaluation_lengths(self.trainer))
        if count > 1:
            self._end_loaders_before(count)
        self.loader = None
        self._reduce_epoch()

    def _end_loaders_before(self, index: int) -> None:
        """End the loaders' epochs, also where this rank had no batch: others may have had some."""
        running_loader = self.loader
        while self.epoch.ended_loaders < index:
            self.loader = self.epoch.ended_loaders
            self._reduce_epoch()
            self.book.end_epoch()
            self.epoch.ended_loaders += 1
        self.loader = running_loader

    def end_epoch(self) -> None:
        """End the epoch of the running stage, after its last hook that may log."""
        self._reduce_epoch()
        if self.book.pending("step"):  # Lightning never finished that step
            self.end_training_step(is_row_due=False)
        self.book.end_epoch()
        if self.stage == "train":
            self._write_due_rows()
            self.held.clear()
        elif self.resume and not self.trainer.sanity_checking:
            self.resume.end_validation()

    def reset(self) -> None:
        """Forget the running stage's epoch, and reset its Metrics."""
        for metric in self.epochs.pop(self.stage, StageEpoch()).metrics.values():
            metric.reset()

    def unreduced_values(self) -> dict[str, float]:
        """Return this rank's epoch values that were logged outside the batches, and not reduced."""
        names = self.epoch.unreduced[None]
        if self.epoch.is_in_batches or not names or self.book.stage != self.stage:
            return {}
        if not self.is_distributed:  # a Metric may wait for the other ranks
            self._compute_metrics(names)
        keys = {logged.epoch_key for logged in names.values()}
        return {key: value for key, value in self.book.pending("epoch").items() if key in keys}

    def _reduce_epoch(self) -> None:
        """Reduce the epoch so far over the ranks, and show it. All ranks come here."""
        self._open_logbook_epoch()
        self.shown.update_steps()
        self.shown.early.end_round()
        names = self.epoch.unreduced.pop(self.loader, {})
        if self.is_distributed:
            for names_of_rank in self.book.gather(names):
                for name, fields in names_of_rank.items():
                    self.names.learn(self.stage, names.setdefault(name, LoggedName(*fields)))
        # Lightning never computes what the sanity check logged for one of several loaders.
        if names and not (self.trainer.sanity_checking and self.loader is not None):
            self._compute_metrics(names)
            self.book.flush(keep=True)
            self.shown.show("epoch", self.epoch.results.get(self.loader, {}))

    def _compute_metrics(self, names: dict[str, LoggedName]) -> None:
        """Log the Metrics' epoch values. Each syncs itself, so all ranks take one order."""
        metrics = self.epoch.metrics
        for name, logged in sorted(names.items()):
            if logged.metric_attribute is None:
                continue
            if (name, logged.loader) not in metrics:  # only another rank has logged it
                metrics[name, logged.loader] = self.module.get_submodule(logged.metric_attribute)
            value = metrics[name, logged.loader].compute()
            if not torch.is_tensor(value):
                problem = f"its compute() returned a {type(value).__name__}.\nReturn one tensor."
                raise InvalidLogError(name, "value", problem)
            as_number = logged._replace(
                name=logged.epoch_key, on_step=False, reduce_fx="last", sync_dist=False
            )
            self.log_number(as_number, value)

    # Rows

    def _publish(self, record: Record) -> None:
        """Take a reduced record from the logbook: write it, or keep it until Lightning would."""
        stage, loader = stage_and_loader(record.stage)
        if record.level == "epoch":
            self.epochs[stage].results[loader] = record.values
        elif record.level == "summary":
            self.rows.write("summary", record.values)
        elif stage == "train":
            self._write_due_rows(up_to=record.step - 1)
            self.held |= {key: (record.step, value) for key, value in record.values.items()}
            self._write_due_rows(up_to=record.step)
        elif not self.trainer.sanity_checking:
            row = self.names.row(stage, loader, record.values)
            self.rows.write("step", row, stage=stage, batch=record.step)

    def _write_due_rows(self, up_to: float = math.inf) -> None:
        """If a row was due by step `up_to`, write each held value at its own step."""
        while self._due_steps and self._due_steps[0] <= up_to:
            self._due_steps.popleft()
            rows: defaultdict[int, dict[str, float]] = defaultdict(dict)
            for key, (step, value) in self.names.row("train", None, self.held).items():
                rows[step][key] = value
            self.held = {}
            for step in sorted(rows):
                self.rows.write("step", rows[step], step=step, stage="train")

    def write_training_epoch(self, step: int, epoch_number: int | None = None) -> None:
        """Write those of the training epoch's reduced values that have not been written."""
        epoch = self.epochs["train"]
        results = epoch.results.get(None, {})
        unwritten = {key: value for key, value in results.items() if key not in epoch.written}
        if unwritten:
            epoch.written.update(unwritten)
            self._write_due_rows()
            row = self.names.row("train", None, unwritten)
            self.rows.write("epoch", row, stage="train", step=step, epoch=epoch_number)

    def evaluation_row(self) -> dict[str, float]:
        """Return the reduced values that the loggers get, for an evaluation's latest loader."""
        if self.trainer.sanity_checking or self.epoch.is_partial:
            return {}
        return self.names.row(self.stage, self.loader, self.epoch.results.get(self.loader, {}))

    def close(self) -> None:
        """Write the last rows, when the loops are over or an exception has left them."""
        self.shown.update_steps(wait=False)
        self.book.abandon()
        self._write_due_rows()
        self.book.close()
