"""One `fit`, `validate`, `test` or `predict`, followed by one logbook."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sized
from typing import Any

from hooklog import InvalidLogError, Levels, Record
from hooklog.adapters.lightning import _batches, _private
from hooklog.adapters.lightning._call import Call, is_tensor
from hooklog.adapters.lightning._resume import Resume
from hooklog.adapters.lightning._rows import Rows, new_logbook
from hooklog.adapters.lightning._series import LoggedKey, SeriesTable, place_of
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
        unreduced: The series with an epoch value that the ranks have yet to reduce, by loader.
        metrics: The logged Metrics, which are reset with the stage.
        results: The reduced values, for each data loader.
        written: Those of a training epoch that the loggers have had.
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

    Each of several evaluation loaders has an epoch of its own there, inside that of its stage.

    Args:
        module: The LightningModule, which has its Trainer.
        reporter: What raises or warns of a fault.
        reduces: False if all calls are passed on to Lightning.

    Attributes:
        batch: The running batch, or None between batches.
        is_batch_ending: Whether the running training batch has reached `on_train_batch_end`.
        loader: The index of the running evaluation loader, if there are several.
        batch_counts: The step of each evaluation loader's next batch, on that loader's own axis.
        monitored: The keys that callbacks and schedulers decide on.
        resume: What carries a fit through its checkpoints.
    """

    def __init__(self, module: Any, reporter: Reporter, reduces: bool) -> None:
        self.module, self.reporter, self.reduces = module, reporter, reduces
        self.trainer = trainer = _private.trainer_of(module)
        self.is_distributed: bool = reduces and trainer.world_size > 1
        self.book = new_logbook(
            module,
            publish=self._publish,
            on_violation=reporter.on_violation,
            group=module.hooklog_group,
            alone=not self.is_distributed,
        )
        self.table = SeriesTable(module, reporter, self.is_distributed)
        self.rows, self.shown = Rows(module, trainer, self.book), Shown(self)
        self.epochs: defaultdict[str, Epoch] = defaultdict(Epoch)
        self.batch: _batches.Batch | None = None
        self.loader: int | None = None
        self.batch_counts: dict[str, int] = {}
        self.resume = Resume(self) if reduces and trainer.state.fn == "fit" else None
        self.monitored: set[str] = set()
        self.is_batch_ending = False
        self._has_new_key = False
        # The calls since the logbook's epoch was last opened or reduced.
        self._accepted: dict[tuple[str | None, str], tuple[object, LoggedKey, str | None]] = {}

    @property
    def stage(self) -> str:
        return _private.stage_of(self.trainer)

    @property
    def is_in_batches(self) -> bool:
        return self.epochs[self.stage].is_in_batches

    # Calls

    def repeat(self, call: Call, hook: str | None, levels: Levels) -> bool:
        """Log one number, if an earlier call of this hook has had the same name and options."""
        name, value = call.items[0]
        if self.batch is None or len(call.items) > 1 or type(name) is not str:
            return False
        known = self._accepted.get((hook, name))
        if known is None or known[0] != (levels, type(value), _options_of(call)):
            return False
        _, series, step_key = known
        weight = self._weight(call, series)
        self.book.log(
            name,
            value,
            on_step=series.on_step,
            on_epoch=series.on_epoch,
            reduce=series.reduce_fx,
            weight=weight,
            hook=hook,
            sync=series.sync_dist is not False,
        )
        self.shown.note(series, step_key, value, weight)
        return True

    def log(self, call: Call, hook: str, levels: Levels) -> None:
        """Take a call that the rules allow: all of its values or, if one is refused, none."""
        stage = self.stage
        found = self.table.series_of(call, stage, hook, self.loader, levels)
        pairs = [(series, value) for series, (_, value) in zip(found, call.items, strict=True)]
        numbers = {series.name: value for series, value in pairs if not series.metric_attribute}
        weight = self._weight(call, found[0] if numbers else None)
        if self.batch is None:
            self.enter(stage)
        if numbers:
            self.add(found[0], numbers, weight)
        epoch = self.epochs[stage]
        for series, value in pairs:
            self._has_new_key |= self.table.add(stage, series)
            step_key, epoch_key = series.keys
            number = value
            if series.metric_attribute:
                epoch.metrics[series.name, series.loader] = value
                if step_key and (number := _private.batch_value(value)) is not None:
                    self.add(series._replace(on_epoch=False), {step_key: number}, weight)
                else:
                    step_key = None
            if epoch_key:
                epoch.unreduced[series.loader][epoch_key] = series
            self.shown.note(series, step_key, number, weight)
            if self.batch and not series.metric_attribute and series.name != "step":
                options = levels, type(value), _options_of(call)
                self._accepted[hook, series.name] = options, series, step_key

    def _weight(self, call: Call, series: LoggedKey | None) -> float:
        """The given batch size, or the batch's own for an epoch mean. Metrics pass no series."""
        given = _batches.given_size(call)
        if given is not None:
            return given
        if self.batch and series and series.on_epoch and series.reduce_fx == "mean":
            return self.batch.size(series.name, self.reporter)
        return 1

    def add(self, series: LoggedKey, values: dict[str, Any], weight: float = 1) -> None:
        """Give the logbook `values`, with the options of `series`."""
        # Lightning takes the key `step` as the position on the loggers' axis.
        if "step" in values and series.reduce_fx != "last" and not series.on_epoch:
            self.add(series._replace(reduce_fx="last"), {"step": values.pop("step")})
        self.book.log_dict(
            values,
            on_step=series.on_step,
            on_epoch=series.on_epoch,
            reduce=series.reduce_fx,
            weight=weight,
            hook=series.hook,
            sync=series.sync_dist is not False,
        )

    def enter(self, stage: str) -> None:
        """See to it that the logbook's open epoch is that of `stage` and the running loader."""
        name = stage if self.loader is None else f"{stage}/{self.loader}"
        book = self.book
        if book.depth and book.stage == name:
            return
        if stage == "train":
            book.abandon()  # an evaluation whose exception a finder has caught
            self.shown.forget_steps()
        elif self.resume and not self.trainer.sanity_checking:
            self.resume.go_on()
        self.shown.update_steps()
        self.monitored = {it.monitor for it in monitors_of(self.trainer)}
        self._accepted = {}
        self.shown.early.forget()
        book.begin_epoch(name, training=stage == "train")

    # Batches

    def on_hook(self, hook: str) -> None:
        """Prepare for a hook of `WATCHED_HOOKS`, which fires for the callbacks and the module."""
        if hook in _EPOCH_END_HOOKS:
            self._reduce(self.stage)
        elif hook in _EVALUATION_START_HOOKS:
            self._tell_of_repeats()
            self.enter(self.stage)
        elif hook == "on_train_end" and self.resume:
            self.resume.go_on()
        elif hook == "on_train_batch_end" and not self.is_batch_ending:
            self.is_batch_ending = True
            self.shown.share()

    def start_batch(self, content: Any, loader: int | None) -> None:
        stage, number = self.stage, _private.batch_number(self.trainer)
        if stage == "train" and self.resume:
            self.resume.go_on(number)
        if loader is not None:
            self._end_loaders_before(loader)
        self.loader = loader
        self.enter(stage)
        epoch, declared = self.epochs[stage], None
        if number == 1 and not epoch.is_in_batches:  # the last batch may be short
            declared = _batches.declared_size(_batches.loaders_of(self.trainer, stage), loader)
            epoch.is_partial &= bool(loader)
        epoch.is_in_batches = True
        self.shown.early.forget()
        if stage == "train" and self.resume:
            self.resume.start_batch()
        self.batch, self.is_batch_ending = _batches.Batch(content, declared), False

    def end_batch(self) -> None:
        self.batch = None
        if self._has_new_key:  # the checks before a run look at the keys, without a read
            self._has_new_key = False
            self.shown.update_steps(wait=False)
        if self.stage != "train":
            self._end_evaluation_step()
            return
        self.shown.share()
        if self.resume:
            self.resume.metrics.note_updates()

    def end_training_step(self, is_due: bool) -> None:
        step = _private.logger_step(self.trainer)
        if is_due:
            self.rows.note_due(step)
        # Not end_step(step), which warns of a number that comes again, as after a finder's trials.
        self.book.move_to(step=step)
        self.book.end_step()

    def _end_evaluation_step(self) -> None:
        step = self.batch_counts.get(str(self.loader), 0)
        self.book.end_step(step)
        if not (self.trainer.sanity_checking or self.rows.is_trial):
            self.batch_counts[str(self.loader)] = step + 1

    def _tell_of_repeats(self) -> None:
        loaders = _batches.loaders_of(self.trainer, self.stage) if self.is_distributed else []
        for loader, limit in zip(loaders, self._evaluation_lengths(), strict=False):
            # The repeats come last, so a shortened evaluation has none.
            if _batches.has_length(loader) and limit >= len(loader):
                self.book.tell_of_repeats(loader)

    def _evaluation_lengths(self) -> list[float]:
        trainer = self.trainer
        lengths = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        return list(lengths) if isinstance(lengths, Sized) else [lengths]  # type: ignore[call-overload]

    # Epochs

    def end_batches(self) -> None:
        """The last batch of a training epoch, or of an evaluation loader, is over."""
        stage, self.batch = self.stage, None
        if stage == "train" and self.resume:
            self.resume.go_on()
            self.resume.end_batches()
        self.epochs[stage].is_in_batches = False
        if stage == "train":
            self._reduce(stage)
        elif self.loader is not None:
            self._end_loaders_before(self.loader + 1)

    def end_loaders(self) -> None:
        """All loaders of an evaluation are over, and its last hooks follow."""
        if (count := len(self._evaluation_lengths())) > 1:
            self._end_loaders_before(count)
        self.loader = None
        self._reduce(self.stage)

    def _end_loaders_before(self, index: int) -> None:
        """A loader that gave this rank no batch has an epoch too: others may have had some."""
        epoch, running = self.epochs[self.stage], self.loader
        for self.loader in range(epoch.ended_loaders, index):
            self._reduce(self.stage)
            self.book.end_epoch()
        epoch.ended_loaders, self.loader = max(epoch.ended_loaders, index), running

    def end_epoch(self) -> None:
        stage = self.stage
        self._reduce(stage)
        if self.book.pending("step"):  # Lightning never finished that step, so no row is due
            self.end_training_step(is_due=False)
        self.book.end_epoch()
        if stage == "train":
            self.rows.write_due(math.inf)
            self.rows.forget_steps()
        elif self.resume and not self.trainer.sanity_checking:
            self.resume.end_validation()

    def epoch_row(self) -> dict[str, float]:
        """The reduced values that the loggers get, for an evaluation and its latest loader."""
        epoch = self.epochs[self.stage]
        if self.trainer.sanity_checking or epoch.is_partial:
            return {}
        return self._row(self.stage, self.loader, epoch.results.get(self.loader, {}))

    def write_training_epoch(self, step: int, number: int | None = None) -> None:
        """Write those of the training epoch's reduced values that have not been written."""
        epoch = self.epochs["train"]
        new = {
            key: it for key, it in epoch.results.get(None, {}).items() if key not in epoch.written
        }
        if new:
            epoch.written.update(new)
            self.rows.write_due(math.inf)
            row = self._row("train", None, new)
            self.rows.write("epoch", row, stage="train", step=step, epoch=number)

    def start_over(self) -> None:
        """Forget all that is under way, since Lightning has loaded another state."""
        self.book.abandon()
        self.epochs.clear()
        self.rows.forget_steps()
        self.shown.forget_steps()
        self.batch, self.loader, self._accepted = None, None, {}

    def reset(self) -> None:
        for metric in self.epochs.pop(self.stage, Epoch()).metrics.values():
            metric.reset()

    def own_epoch_values(self) -> dict[str, float]:
        """This rank's values of the keys logged since the last reduction, outside the batches."""
        epoch = self.epochs[self.stage]
        series = epoch.unreduced[None]
        if epoch.is_in_batches or not series or self.book.stage != self.stage:
            return {}
        if not self.is_distributed:  # a Metric may wait for the other ranks
            self._compute(epoch, series)
        return {key: it for key, it in self.book.pending("epoch").items() if key in series}

    def _reduce(self, stage: str) -> None:
        """Reduce the epoch so far over the ranks, and show it. All ranks come here."""
        self.enter(stage)
        self.shown.update_steps()
        self.shown.early.end_round()
        epoch = self.epochs[stage]
        series, self._accepted = epoch.unreduced.pop(self.loader, {}), {}
        for theirs in self.book.gather(series) if self.is_distributed else ():
            for key, fields in theirs.items():
                self.table.learn(stage, series.setdefault(key, LoggedKey(*fields)))
        # Lightning never computes what the sanity check logged for one of several loaders.
        if series and not (self.trainer.sanity_checking and self.loader is not None):
            self._compute(epoch, series)
            self.book.flush(keep=True)
            self.shown.show("epoch", epoch.results.get(self.loader, {}))

    def _compute(self, epoch: Epoch, series: dict[str, LoggedKey]) -> None:
        """A Metric syncs itself, so each rank computes those of all ranks, in one order."""
        for key, it in sorted(series.items()):
            if not it.metric_attribute:
                continue
            if (it.name, it.loader) not in epoch.metrics:
                epoch.metrics[it.name, it.loader] = self.module.get_submodule(it.metric_attribute)
            value = epoch.metrics[it.name, it.loader].compute()
            if not is_tensor(value):
                problem = f"its compute() returned a {type(value).__name__}.\nReturn one tensor."
                raise InvalidLogError(it.name, "value", problem)
            self.add(it._replace(on_step=False, reduce_fx="last", sync_dist=False), {key: value})

    def close(self) -> None:
        """The loops are over, or an exception has left them."""
        self.shown.update_steps(wait=False)
        self.book.abandon()
        self.rows.write_due(math.inf)
        self.book.close()

    # Records

    def _publish(self, record: Record) -> None:
        stage, loader = place_of(record.stage)
        if record.level == "epoch":
            self.epochs[stage].results[loader] = record.values
        elif record.level == "summary":
            self.rows.write("summary", record.values)
        elif stage == "train":
            self.rows.hold(record._replace(values=self._row(stage, None, record.values)))
        elif not self.trainer.sanity_checking:
            row = self._row(stage, loader, record.values)
            self.rows.write("step", row, stage=stage, batch=record.step)

    def _row(self, stage: str, loader: int | None, values: Mapping[str, float]) -> dict[str, float]:
        """Those of the logbook's `values` that the loggers get, under Lightning's keys."""
        found = {key: self.table.find(stage, loader, key) for key in values}
        return {key + it.suffix: values[key] for key, it in found.items() if it.logger}


def _options_of(call: Call) -> dict[str, Any]:
    """All but `batch_size`, which may differ from call to call."""
    return {**call.given, "batch_size": None}
