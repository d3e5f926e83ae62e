"""`hooklog_exact`: logbooks reduce, and Lightning's loggers, monitors and progress bar are told."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from hooklog import HookLogError, InvalidLogError, Levels
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call, is_tensor
from hooklog.adapters.lightning._collector import Collector, Entry, Values
from hooklog.adapters.lightning._connector import Connector
from hooklog.adapters.lightning._errors import MixinError
from hooklog.adapters.lightning._series import Series
from hooklog.integration import check_value, printable


class ExactConnector(Connector):
    """Takes each value in place of Lightning's result collection, which stays empty.

    Ranks exchange values only at points that all of them reach. Reading `callback_metrics`, which
    one rank may do alone, never starts an exchange.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.ranks.are_several and not sys.modules["torch"].distributed.is_initialized():
            raise MixinError(
                "hooklog_exact reduces over ranks with torch.distributed, which this strategy does "
                "not use.\nSet hooklog_exact = False."
            )
        self.collectors = {stage: Collector(stage) for stage in ("train", "val", "test")}
        # The step values that `log_every_n_steps` has held back, each with its step.
        self.held_back: dict[str, tuple[int, float]] = {}
        self._step_row: dict[str, float] = {}
        self._written: set[str] = set()
        self._unshown: set[Series] = set()
        self._syncs_steps = True
        self._is_batch_ending = False

    @property
    def collector(self) -> Collector:
        return self.collectors[self.stage]

    def collect(
        self, call: Call, hook: str, levels: Levels, native_log: Callable[[], None]
    ) -> None:
        if getattr(self.trainer, "barebones", False):
            native_log()  # which warns that logging is off
            return
        collector = self.collector
        for leaf in call.leaves():
            series, is_new, weight = self.check(leaf, hook, levels)
            if is_new:
                self.table.add(self.stage, leaf.name, series)
            value = leaf.value
            if series.settings.metric_attribute:
                collector.metrics[series] = value
                if series.epoch_key:
                    collector.changed_metrics.add(series)
                value = value._forward_cache if series.step_key else None
            if value is not None:
                collector.entries.append(Entry(series, _copy(leaf.name, value), weight, self.batch))
            self._unshown.add(series)

    def check(self, call: Call, hook: str, levels: Levels) -> tuple[Series, bool, Any]:
        series, is_new, weight = super().check(call, hook, levels)
        if series.is_synced and call.options["sync_dist_group"] is not self.module.hooklog_group:
            problem = "with hooklog_exact, all keys are reduced over one process group."
            fix = "Set it as the module's hooklog_group, and leave out sync_dist_group."
            raise InvalidLogError(call.name, "sync_dist_group", f"{problem}\n{fix}")
        if type(weight) is not int or weight < 0:
            weight = _checked_weight(call.name, weight)
        return series, is_new, weight

    def check_new(self, stage: str, series: Series) -> None:
        super().check_new(stage, series)
        settings = series.settings
        is_chosen = settings.sync_dist or settings.rank_zero_only or settings.metric_attribute
        if self.ranks.are_several and series.epoch_key and not is_chosen:
            _private.advise(
                self.module,
                f"`{printable(series.key)}` is reduced on each rank separately.\nPass "
                "sync_dist=True to reduce it over all of them.",
            )

    def on_wrong_value(self, error: HookLogError, outcome: str) -> None:
        if vars(error)["option"] in ("hook", "name"):  # even warn mode cannot put both in one key
            raise error
        self.reporter.report(error, outcome)

    # Steps

    def on_hook_change(self, previous: str | None, hook: str | None) -> None:
        super().on_hook_change(previous, hook)
        if hook == "on_train_batch_end" and not self._is_batch_ending:
            self._is_batch_ending = True
            if self.ranks.are_several and self._syncs_steps:
                self.reduce_step()  # a checkpoint callback may decide on a step value here

    def on_batch_end(self) -> None:
        self.reduce_step()
        self._is_batch_ending = False
        if not (self.trainer.training and _private.is_accumulating(self.trainer)):
            self.collector.end_step()
        super().on_batch_end()

    def reduce_step(self) -> None:
        """Reduce the step so far, over the ranks where that was asked for, and show it."""
        collector = self.collector
        entries = collector.entries
        if self.ranks.are_several:
            mine = [entry.to_json() for entry in entries if _is_synced_step(entry.series)]
            everyone = self.ranks.exchange(mine, self.position)
            self._syncs_steps = any(everyone)
            entries = [entry for entry in entries if not _is_synced_step(entry.series)]
            entries += [Entry.from_json(fields) for theirs in everyone for fields in theirs or ()]
        values = collector.step_values(entries, _private.logger_step(self.trainer))
        self._step_row = self._show(values, "step_key")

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
        rows: dict[int, dict[str, float]] = {}
        for key, (step, value) in self.held_back.items():
            rows.setdefault(step, {})[key] = value
        self.held_back = {}
        for step in sorted(rows):
            with _private.moved_to(self.trainer, step, self.trainer.current_epoch):
                self.log_metrics(rows[step])

    def update_eval_step_metrics(self, step: int) -> None:
        self.log_metrics(self._step_row, step)

    # Epochs

    def on_epoch_values_due(self, position: int) -> None:
        collector = self.collector
        collector.end_step()
        values, metrics = collector.epoch_values(), collector.changed_metrics
        if self.ranks.are_several:
            sums = collector.sums() if any(series.is_synced for series in values) else None
            everyone = [it for it in self.ranks.exchange([sums, [*metrics]], position) if it]
            values |= self._pooled([sums for sums, _ in everyone if sums])
            metrics = {Series.from_json(fields) for _, theirs in everyone for fields in theirs}
        self._show_epoch(values | self._computed(metrics))

    def _pooled(self, ranks: list[dict[str, Any]]) -> Values:
        if not ranks:
            return {}
        pool = Collector(self.stage)
        pool.load_sums(ranks)
        return {series: value for series, value in pool.epoch_values().items() if series.is_synced}

    def _computed(self, metrics: set[Series]) -> Values:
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

    def _show_epoch(self, values: Values) -> None:
        values = {series: it for series, it in values.items() if series.loader == self.loader}
        self.collector.results |= values
        self._show(values, "epoch_key")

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
        self.log_metrics(row)

    def _epoch_row(self) -> dict[str, Any]:
        return {
            str(series.epoch_key): value
            for series, value in self.collector.results.items()
            if series.settings.logger and series.loader == self.loader
        }

    def reset_results(self) -> None:
        super().reset_results()
        if collector := self.collectors.get(self.stage):
            for metric in collector.metrics.values():
                metric.reset()
            collector.clear()
        self._unshown = set()
        if self.stage == "train":
            self.held_back, self._written = {}, set()

    # What Lightning and its callbacks read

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
        unshown = self._unshown
        if not unshown:
            return
        collector = self.collector
        if self.batch is not None:
            entries = (entry for entry in collector.entries if entry.series in unshown)
            step = _private.logger_step(self.trainer)
            self._show(collector.step_values(entries, step), "step_key")
            return
        collector.end_step()
        values = {
            series: it for series, it in collector.epoch_values().items() if series in unshown
        }
        if not self.ranks.are_several:
            values |= self._computed(collector.changed_metrics)
        self._show_epoch(values)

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

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """The loggers get all of a float's digits, and `logged_metrics` keeps its tensors."""
        shown = dict(self._logged_metrics)
        super().log_metrics(metrics, step)
        self._logged_metrics.update({key: shown[key] for key in metrics if key in shown})


def _is_synced_step(series: Series) -> bool:
    return bool(series.is_synced and series.step_key and not series.settings.metric_attribute)


def _copy(name: str, value: Any) -> Any:
    """The caller may change a tensor in place. One on a device is not read yet."""
    if type(value) is sys.modules["torch"].Tensor and value.is_cpu and value.is_floating_point():
        return value.item()
    number = check_value(name, value)
    return number if type(number) is float else value.detach().clone()


def _checked_weight(name: str, batch_size: Any) -> float:
    try:
        if 0 <= (weight := float(batch_size)) <= sys.float_info.max:
            return weight
    except (TypeError, ValueError, RuntimeError):
        pass
    problem = printable(f"batch_size must be a number, 0 or more, got {batch_size!r:.60}.")
    raise InvalidLogError(name, "batch_size", problem)
