"""`hooklog_exact`: logbooks reduce, and Lightning's loggers, monitors and progress bar are told."""

import sys
from collections.abc import Mapping
from typing import Any

from hooklog import HookLogError, InvalidLogError, Levels
from hooklog.adapters.lightning import _private, _rows
from hooklog.adapters.lightning._call import Call, is_tensor
from hooklog.adapters.lightning._collector import Collector, Entry, Values
from hooklog.adapters.lightning._connector import Connector
from hooklog.adapters.lightning._errors import MixinError
from hooklog.adapters.lightning._installed import package_of
from hooklog.adapters.lightning._series import Series
from hooklog.integration import check_value, printable

EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")
_AFTER_ALL_LOADERS = sys.maxsize


class ExactConnector(Connector):
    """Takes each value in place of Lightning's result collection, which stays empty.

    Ranks exchange values only at points that all of them reach. Reading `callback_metrics`, which
    one rank may do alone, never starts an exchange.

    Attributes:
        held_back: The step values that `log_every_n_steps` has held back, each with its step.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.is_distributed and not sys.modules["torch"].distributed.is_initialized():
            raise MixinError(
                "hooklog_exact reduces over ranks with torch.distributed, which this strategy does "
                "not use.\nSet hooklog_exact = False."
            )
        self.collectors = {stage: Collector(stage) for stage in ("train", "val", "test", "predict")}
        self.held_back: dict[str, tuple[int, float]] = {}
        self._gather = _rows.new_logbook(group=self.module.hooklog_group).gather
        self._step_row: dict[str, float] = {}
        self._written: set[str] = set()
        self._unshown: set[Series] = set()
        self._syncs_steps = True
        self._is_batch_ending = False

    @property
    def collector(self) -> Collector:
        return self.collectors[self.stage]

    def collect(self, call: Call, hook: str, levels: Levels) -> None:
        collector = self.collector
        for leaf in call.leaves():
            series, weight = self.check(leaf, hook, levels)
            value = leaf.value
            if series.settings.metric_attribute:
                collector.metrics[series] = value
                if series.epoch_key:
                    collector.changed_metrics.add(series)
                value = value._forward_cache if series.step_key else None
            if value is not None:
                collector.entries.append(Entry(series, _copy(leaf.name, value), weight, self.batch))
            self._unshown.add(series)

    def check(self, call: Call, hook: str, levels: Levels) -> tuple[Series, Any]:
        series, weight = super().check(call, hook, levels)
        if series.is_synced and call.options["sync_dist_group"] is not self.module.hooklog_group:
            problem = "with hooklog_exact, all keys are reduced over one process group."
            fix = "Set it as the module's hooklog_group, and leave out sync_dist_group."
            raise InvalidLogError(call.name, "sync_dist_group", f"{problem}\n{fix}")
        return series, weight if type(weight) is int and weight >= 0 else _as_weight(call)

    def add_series(self, stage: str, series: Series) -> None:
        super().add_series(stage, series)
        settings = series.settings
        is_chosen = settings.sync_dist or settings.rank_zero_only or settings.metric_attribute
        if self.is_distributed and series.epoch_key and not is_chosen:
            # Lightning would give this advice, and its users filter it by this category.
            utilities = package_of(type(self.module)).utilities  # type: ignore[union-attr]
            utilities.rank_zero_warn(
                f"`{printable(series.key)}` is reduced on each rank separately.\nPass "
                "sync_dist=True to reduce it over all of them.",
                category=utilities.warnings.PossibleUserWarning,
            )

    def on_wrong_value(self, error: HookLogError, outcome: str) -> None:
        if vars(error)["option"] in ("hook", "name"):  # even warn mode cannot put both in one key
            raise error
        self.reporter.report(error, outcome)

    def on_hook_change(self, previous: str | None, hook: str | None) -> None:
        """Reduce before the hooks in which a callback may decide on a value."""
        if previous is None and hook in EPOCH_END_HOOKS:
            self._reduce_epoch(_AFTER_ALL_LOADERS)
        elif hook == "on_train_batch_end" and not self._is_batch_ending:
            self._is_batch_ending = True
            if self.is_distributed and self._syncs_steps:
                self.reduce_step()

    def _exchange(self, content: Any, position: int) -> list[Any]:
        """Return the JSON-safe `content` of each rank that is at `position`.

        Positions grow over an epoch. A rank that has run out of batches keeps taking part in the
        others' exchanges until they catch up, so none of them waits for ever.
        """
        while True:
            arrivals = self._gather([position, content])
            if min(theirs for theirs, _ in arrivals) == position:
                return [given for theirs, given in arrivals if theirs == position]

    # Steps

    def on_batch_end(self) -> None:
        self.reduce_step()
        self._is_batch_ending = False
        if self.stage != "train" or not _private.is_accumulating(self.trainer):
            self.collector.end_step()
        super().on_batch_end()

    def reduce_step(self) -> None:
        """Reduce the step so far, over the ranks where that was asked for, and show it."""
        entries = self.collector.entries
        if self.is_distributed:
            mine = [entry.to_json() for entry in entries if _is_synced_step(entry.series)]
            everyone = self._exchange(mine, 2 * (self.loader or 0))
            self._syncs_steps = any(everyone)
            entries = [entry for entry in entries if not _is_synced_step(entry.series)]
            entries += [Entry.from_json(fields) for theirs in everyone for fields in theirs]
        self._step_row = self._show_step(entries)

    def update_train_step_metrics(self) -> None:
        super().update_train_step_metrics()
        if not _private.is_accumulating(self.trainer):
            self.write_step(is_due=self.should_update_logs or self.trainer.fast_dev_run)

    def write_step(self, is_due: bool) -> None:
        """When a row is due, write the last value of each key, at the step that logged it."""
        now = _private.logger_step(self.trainer)
        self.held_back.update({key: (now, value) for key, value in self._step_row.items()})
        if not is_due:
            return
        held_back, self.held_back = self.held_back, {}
        for step in sorted({step for step, _ in held_back.values()}):
            with _private.at_step(self.trainer, step):
                self.write({key: it for key, (at, it) in held_back.items() if at == step}, "step")

    def update_eval_step_metrics(self, step: int) -> None:
        self.write(self._step_row, "step", step)

    # Epochs

    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        # Lightning never computes what the sanity check logged for one of several loaders.
        if self.loader is None or not self.trainer.sanity_checking:
            self._reduce_epoch(2 * (self.loader or 0) + 1)

    def on_epoch_end(self) -> None:
        self._reduce_epoch(_AFTER_ALL_LOADERS)
        super().on_epoch_end()

    def _reduce_epoch(self, position: int) -> None:
        collector = self.collector
        collector.end_step()
        values, metrics = collector.epoch_values(), collector.changed_metrics
        if self.is_distributed:
            sums = collector.sums() if any(series.is_synced for series in values) else None
            everyone = self._exchange([sums, [*metrics]], position)
            metrics = {Series.from_json(fields) for _, theirs in everyone for fields in theirs}
            values |= self._pool([sums for sums, _ in everyone if sums])
        self._show_epoch(values | self._compute(metrics))

    def _pool(self, ranks: list[dict[str, Any]]) -> Values:
        """The synced epoch values, from the sums of all ranks that have some."""
        pool = Collector(self.stage)
        if ranks:
            pool.load_sums(ranks)
        return {series: value for series, value in pool.epoch_values().items() if series.is_synced}

    def _compute(self, metrics: set[Series]) -> Values:
        """A Metric syncs itself, so each rank computes those of all ranks, in one order."""
        collector, values = self.collector, {}
        metrics = {series for series in metrics if series.loader == self.loader}
        for series in sorted(metrics, key=lambda series: series.key):
            if series not in collector.metrics:
                attribute = series.settings.metric_attribute
                collector.metrics[series] = self.module.get_submodule(attribute)
            value = collector.metrics[series].compute()
            if not is_tensor(value):
                problem = f"its compute() returned a {type(value).__name__}.\nReturn one tensor."
                raise InvalidLogError(series.key, "value", problem)
            values[series] = value.detach()
        collector.changed_metrics = collector.changed_metrics - metrics
        return values

    def update_eval_epoch_metrics(self) -> dict[str, Any]:
        row: dict[str, Any] = super().update_eval_epoch_metrics()
        return row if self.trainer.sanity_checking else row | self._epoch_row()

    def update_train_epoch_metrics(self) -> None:
        self.write_epoch()
        super().update_train_epoch_metrics()

    def write_epoch(self) -> None:
        """Write those of the training epoch's values that have not been written."""
        row = {key: value for key, value in self._epoch_row().items() if key not in self._written}
        self._written.update(row)
        self.write(row, "epoch")

    def _epoch_row(self) -> dict[str, Any]:
        return {
            str(series.epoch_key): value
            for series, value in self.collector.results.items()
            if series.settings.logger and series.loader == self.loader
        }

    def reset_results(self) -> None:
        super().reset_results()
        for metric in self.collector.metrics.values():
            metric.reset()
        self.collector.clear()
        self._unshown = set()
        if self.stage == "train":
            self.held_back, self._written = {}, set()

    # What Lightning and its callbacks read

    def _show_step(self, entries: list[Entry]) -> dict[str, Any]:
        values = self.collector.step_values(entries, _private.logger_step(self.trainer))
        return self._show(values, "step_key")

    def _show_epoch(self, values: Values) -> None:
        values = {series: it for series, it in values.items() if series.loader == self.loader}
        self.collector.results |= values
        self._show(values, "epoch_key")

    def _show(self, values: Values, level: str) -> dict[str, Any]:
        """Put `values` where monitors and the progress bar look. Return the loggers' row."""
        is_monitored = level == "epoch_key" or self.stage == "train"
        row = {}
        for series, value in values.items():
            key, tensor = getattr(series, level), _private.as_tensor(value, series.is_double)
            if is_monitored:
                self._callback_metrics[series.key] = self._callback_metrics[key] = tensor
            if series.settings.prog_bar:
                self._progress_bar_metrics[key] = float(value)
            if series.settings.logger:
                self._logged_metrics[key], row[key] = tensor, value
        self._unshown = set()
        return row

    def _show_new_values(self) -> None:
        """Show this rank's own value of each key logged since the last exchange."""
        unshown, collector = self._unshown, self.collector
        if unshown and self.batch:
            self._show_step([entry for entry in collector.entries if entry.series in unshown])
        elif unshown:
            collector.end_step()
            values = {key: it for key, it in collector.epoch_values().items() if key in unshown}
            metrics = set() if self.is_distributed else collector.changed_metrics
            self._show_epoch(values | self._compute(metrics))

    @property
    def callback_metrics(self) -> Any:
        self._show_new_values()
        return super().callback_metrics

    @property
    def progress_bar_metrics(self) -> Any:
        self._show_new_values()
        return super().progress_bar_metrics

    @property
    def logged_metrics(self) -> Any:
        self._show_new_values()
        return super().logged_metrics

    def write(self, row: Mapping[str, Any], level: _rows.Level, step: int | None = None) -> None:
        """The loggers get all of a float's digits, and `logged_metrics` keeps its tensors."""
        tensors = {key: self._logged_metrics[key] for key in row if key in self._logged_metrics}
        super().write(row, level, step)
        self._logged_metrics.update(tensors)


def _is_synced_step(series: Series) -> bool:
    return bool(series.is_synced and series.step_key and not series.settings.metric_attribute)


def _copy(name: str, value: Any) -> Any:
    """The caller may change a tensor in place. One on a device is not read yet."""
    number = check_value(name, value)
    return number if isinstance(number, float | int) else value.detach().clone()


def _as_weight(call: Call) -> float:
    batch_size = call.options["batch_size"]
    try:
        if 0 <= (weight := float(batch_size)) <= sys.float_info.max:
            return weight
    except (TypeError, ValueError, RuntimeError):
        pass
    problem = printable(f"batch_size must be a number, 0 or more, got {batch_size!r:.60}.")
    raise InvalidLogError(call.name, "batch_size", problem)
