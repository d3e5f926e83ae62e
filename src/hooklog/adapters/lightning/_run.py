"""One `fit`, `validate`, `test` or `predict`, followed by one logbook."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from hooklog import InvalidLogError, Levels, Record
from hooklog.adapters.lightning import _batches, _private
from hooklog.adapters.lightning._call import Call
from hooklog.adapters.lightning._installed import torch
from hooklog.adapters.lightning._keys import LoggedKey, LoggedKeys, place_of
from hooklog.adapters.lightning._resume import Resume
from hooklog.adapters.lightning._rows import Rows, new_logbook
from hooklog.adapters.lightning._shown import Shown, monitors_of
from hooklog.integration import Reporter

_EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")
_EVALUATION_START_HOOKS = ("on_validation_start", "on_test_start")
WATCHED_HOOKS = ("on_train_batch_end", "on_train_end", *_EVALUATION_START_HOOKS, *_EPOCH_END_HOOKS)


class Epoch:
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
        self.unreduced: defaultdict[int | None, dict[str, LoggedKey]] = defaultdict(dict)
        self.metrics: dict[tuple[str, int | None], Any] = {}
        self.results: dict[int | None, Mapping[str, float]] = {}
        self.written: set[str] = set()


class Run:
    """Translates where Lightning's loops stand into the steps and epochs of a logbook.

    Each of several evaluation loaders has an epoch of its own there, such as `val/0`, inside the
    epoch of its stage.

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

    def __init__(self, module: Any, trainer: Any, reporter: Reporter, reduces: bool) -> None:
        self.module, self.trainer, self.reporter, self.reduces = module, trainer, reporter, reduces
        self.is_distributed: bool = reduces and trainer.world_size > 1
        self.book = new_logbook(
            module,
            publish=self._publish,
            on_violation=reporter.on_violation,
            group=module.hooklog_group,
            alone=not self.is_distributed,
        )
        self.keys = LoggedKeys(reporter, self.is_distributed)
        self.rows, self.shown = Rows(module, trainer, reporter), Shown(self)
        self.epochs: defaultdict[str, Epoch] = defaultdict(Epoch)
        self.batch: _batches.Batch | None = None
        self.loader: int | None = None
        self.batch_counts: dict[str, int] = {}
        self.held: dict[str, tuple[int, float]] = {}
        self._due: deque[int] = deque()  # steps whose records may yet be on their way
        self.monitored: set[str] = set()
        self.resume = Resume(self) if reduces and trainer.state.fn == "fit" else None
        self._has_new_key = False

    @property
    def stage(self) -> str:
        return _private.stage_of(self.trainer)

    @property
    def epoch(self) -> Epoch:
        return self.epochs[self.stage]

    # Calls

    def check(self, call: Call, stage: str, levels: Levels) -> tuple[LoggedKey, float]:
        """Return how a call that the rules allow is logged, and its weight; or raise."""
        key, weight = self.keys.check(call, stage, self.loader, levels), call.batch_size()
        if weight is None:
            needs_size = key.on_epoch and key.reduce_fx == "mean" and not key.metric_attribute
            weight = self.batch.size(key.name, self.reporter) if needs_size and self.batch else 1
        return key, weight

    def log(self, call: Call, levels: Levels) -> None:
        """Log a call that the rules allow."""
        stage, value = self.stage, call.value
        key, weight = self.check(call, stage, levels)
        if self.batch is None:
            self.enter()
        if key.metric_attribute:
            self._log_metric(key, value, weight)
        else:
            self.add(key, value, weight)
            self.shown.note(key, value, weight)
        if key not in self.keys.own:
            self.keys.add(stage, key)
            self._has_new_key = True
        if key.on_epoch:
            self.epochs[stage].unreduced[key.loader][key.name] = key

    def _log_metric(self, key: LoggedKey, metric: Any, weight: float) -> None:
        """Its step value is what it returned for the batch. Its epoch value is computed later."""
        self.epoch.metrics[key.name, key.loader] = metric
        if key.on_step and (value := _private.batch_value(metric)) is not None:
            self.add(key._replace(name=key.key("step"), on_epoch=False), value, weight)
            self.shown.note(key, value, weight)
        elif self.is_distributed and not self.batch:  # a read would give the last epoch's value
            _private.shown_metrics(self.trainer)[0].pop(key.name + key.suffix, None)

    def add(self, key: LoggedKey, value: Any, weight: float = 1) -> None:
        """Give the logbook a number."""
        self.book.log(
            key.name,
            value,
            on_step=key.on_step,
            on_epoch=key.on_epoch,
            reduce=key.reduce_fx,
            weight=weight,
            hook=key.hook,
            sync=key.sync_dist is not False,
        )

    def enter(self) -> None:
        """See to it that the logbook's open epoch is that of the running stage and loader."""
        stage, book = self.stage, self.book
        name = stage if self.loader is None else f"{stage}/{self.loader}"
        if book.depth and book.stage == name:
            return
        if stage == "train":
            book.abandon()  # an evaluation whose exception a finder has caught
            self.shown.forget_steps()
        elif self.resume and not self.trainer.sanity_checking:
            self.resume.go_on()
        self.shown.update_steps()
        self.shown.early.end_round()
        self.monitored = {it.monitor for it in monitors_of(self.trainer)}
        book.begin_epoch(name, training=stage == "train")

    def on_hook(self, hook: str) -> None:
        """Prepare for a hook of `WATCHED_HOOKS`, which fires for the callbacks and the module."""
        if hook in _EPOCH_END_HOOKS:
            self._reduce()
        elif hook in _EVALUATION_START_HOOKS:
            self._tell_of_repeats()
            self.enter()
        elif hook == "on_train_end" and self.resume:
            self.resume.go_on()
        elif hook == "on_train_batch_end" and self.batch and not self.batch.is_ending:
            self.batch.is_ending = True
            self.shown.share()

    def _tell_of_repeats(self) -> None:
        loaders = _batches.loaders_of(self.trainer, self.stage) if self.is_distributed else []
        for loader, limit in zip(loaders, _batches.evaluation_lengths(self.trainer), strict=False):
            # The repeats come last, so a shortened evaluation has none.
            if _batches.has_length(loader) and limit >= len(loader):
                self.book.tell_of_repeats(loader)

    # Batches

    def start_batch(self, content: Any, loader: int | None) -> None:
        is_first = loader != self.loader or not self.epoch.is_in_batches
        declared_size = self._start_batches(loader) if is_first else None
        self.enter()
        self.batch = _batches.Batch(content, declared_size)
        if self.resume and self.stage == "train":
            self.resume.start_batch()

    def _start_batches(self, loader: int | None) -> int | None:
        """Begin an epoch's or a loader's batches. Return the size that the first should have."""
        number = _private.batch_number(self.trainer)
        if self.resume and self.stage == "train":
            self.resume.go_on(number)
        if loader is not None:
            self._end_loaders_before(loader)
        self.loader = loader
        self.enter()
        self.epoch.is_in_batches = True
        if number != 1:  # the run has resumed, or this is a later loader
            return None
        self.epoch.is_partial &= bool(loader)
        return _batches.declared_size(self.trainer, self.stage, loader)

    def end_batch(self) -> None:
        self.batch = None
        if self._has_new_key:  # preflight and the dry run look at the keys, without a read
            self._has_new_key = False
            self.shown.update_steps(wait=False)
        if self.stage == "train":
            self.shown.share()
            if self.resume:
                self.resume.metrics.note_updates()
            return
        step = self.batch_counts.get(str(self.loader), 0)
        self.book.end_step(step)
        if not (self.trainer.sanity_checking or self.rows.is_trial):
            self.batch_counts[str(self.loader)] = step + 1

    def end_training_step(self, is_due: bool) -> None:
        step = _private.logger_step(self.trainer)
        if is_due:
            self._due.append(step)
        # Not end_step(step), which warns of a number that comes again, as after a finder's trials.
        self.book.move_to(step=step)
        self.book.end_step()

    def _write_due(self, last_step: float) -> None:
        """For each row due by `last_step`, write each key's latest value at its own step."""
        while self._due and self._due[0] <= last_step:
            self._due.popleft()
            rows: defaultdict[int, dict[str, float]] = defaultdict(dict)
            for key, (step, value) in self.keys.row("train", None, self.held).items():
                rows[step][key] = value
            self.held = {}
            for step in sorted(rows):
                self.rows.write("step", rows[step], step=step, stage="train")

    # Epochs

    def end_batches(self) -> None:
        """The last batch of a training epoch, or of an evaluation loader, is over."""
        self.batch = None
        if self.resume and self.stage == "train":
            self.resume.end_batches()
        self.epoch.is_in_batches = False
        if self.stage == "train":
            self._reduce()
        elif self.loader is not None:
            self._end_loaders_before(self.loader + 1)

    def end_loaders(self) -> None:
        """All loaders of an evaluation are over, and its last hooks follow."""
        if (count := len(_batches.evaluation_lengths(self.trainer))) > 1:
            self._end_loaders_before(count)
        self.loader = None
        self._reduce()

    def _end_loaders_before(self, index: int) -> None:
        """A loader that gave this rank no batch has an epoch too: others may have had some."""
        epoch, running = self.epoch, self.loader
        for self.loader in range(epoch.ended_loaders, index):
            self._reduce()
            self.book.end_epoch()
        epoch.ended_loaders, self.loader = max(epoch.ended_loaders, index), running

    def end_epoch(self) -> None:
        self._reduce()
        if self.book.pending("step"):  # Lightning never finished that step, so no row is due
            self.end_training_step(is_due=False)
        self.book.end_epoch()
        if self.stage == "train":
            self._write_due(math.inf)
            self.held.clear()
        elif self.resume and not self.trainer.sanity_checking:
            self.resume.end_validation()

    def evaluation_row(self) -> dict[str, float]:
        """The reduced values that the loggers get, for an evaluation and its latest loader."""
        if self.trainer.sanity_checking or self.epoch.is_partial:
            return {}
        return self.keys.row(self.stage, self.loader, self.epoch.results.get(self.loader, {}))

    def write_training_epoch(self, step: int, number: int | None = None) -> None:
        """Write those of the training epoch's reduced values that have not been written."""
        epoch = self.epochs["train"]
        results = epoch.results.get(None, {})
        if new := {key: value for key, value in results.items() if key not in epoch.written}:
            epoch.written.update(new)
            self._write_due(math.inf)
            row = self.keys.row("train", None, new)
            self.rows.write("epoch", row, stage="train", step=step, epoch=number)

    def reset(self) -> None:
        for metric in self.epochs.pop(self.stage, Epoch()).metrics.values():
            metric.reset()

    def own_epoch_values(self) -> dict[str, float]:
        """This rank's values of the keys logged since the last reduction, outside the batches."""
        keys = self.epoch.unreduced[None]
        if self.epoch.is_in_batches or not keys or self.book.stage != self.stage:
            return {}
        if not self.is_distributed:  # a Metric may wait for the other ranks
            self._compute_metrics(keys)
        wanted = {it.key("epoch") for it in keys.values()}
        return {key: value for key, value in self.book.pending("epoch").items() if key in wanted}

    def _reduce(self) -> None:
        """Reduce the epoch so far over the ranks, and show it. All ranks come here."""
        self.enter()
        self.shown.update_steps()
        self.shown.early.end_round()
        keys = self.epoch.unreduced.pop(self.loader, {})
        for theirs in self.book.gather(keys) if self.is_distributed else ():
            for name, fields in theirs.items():
                self.keys.learn(self.stage, keys.setdefault(name, LoggedKey(*fields)))
        # Lightning never computes what the sanity check logged for one of several loaders.
        if keys and not (self.trainer.sanity_checking and self.loader is not None):
            self._compute_metrics(keys)
            self.book.flush(keep=True)
            self.shown.show("epoch", self.epoch.results.get(self.loader, {}))

    def _compute_metrics(self, keys: dict[str, LoggedKey]) -> None:
        """A Metric syncs itself, so each rank computes those of all ranks, in one order."""
        metrics = self.epoch.metrics
        for name, key in sorted(keys.items()):
            if key.metric_attribute is None:
                continue
            if (name, key.loader) not in metrics:
                metrics[name, key.loader] = self.module.get_submodule(key.metric_attribute)
            value = metrics[name, key.loader].compute()
            if not torch.is_tensor(value):
                problem = f"its compute() returned a {type(value).__name__}.\nReturn one tensor."
                raise InvalidLogError(name, "value", problem)
            as_number = key._replace(on_step=False, reduce_fx="last", sync_dist=False)
            self.add(as_number._replace(name=key.key("epoch")), value)

    # The run

    def start_over(self) -> None:
        """Forget all that is under way, since Lightning has loaded another state."""
        self.book.abandon()
        self.epochs.clear()
        self._due.clear()
        self.held.clear()
        self.shown.forget_steps()
        self.batch = self.loader = None

    def close(self) -> None:
        """The loops are over, or an exception has left them."""
        self.shown.update_steps(wait=False)
        self.book.abandon()
        self._write_due(math.inf)
        self.book.close()

    def _publish(self, record: Record) -> None:
        stage, loader = place_of(record.stage)
        if record.level == "epoch":
            self.epochs[stage].results[loader] = record.values
        elif record.level == "summary":
            self.rows.write("summary", record.values)
        elif stage == "train":
            self._write_due(record.step - 1)
            self.held |= {key: (record.step, value) for key, value in record.values.items()}
            self._write_due(record.step)
        elif not self.trainer.sanity_checking:
            row = self.keys.row(stage, loader, record.values)
            self.rows.write("step", row, stage=stage, batch=record.step)
