"""Leaving the values to Lightning, and saying so when one of them will be wrong."""

import math
from collections.abc import Mapping
from typing import Any

from hooklog import HookLogError, Levels
from hooklog.adapters.lightning import _private, _rows
from hooklog.adapters.lightning._call import Call, is_metric
from hooklog.adapters.lightning._connector import Connector
from hooklog.adapters.lightning._series import Series
from hooklog.integration import printable

# From here on, a float32 sum of equal values can be wrong in its fourth digit.
_MANY_VALUES = 100_000
# From here on, adding 1 to a float32 can leave it unchanged.
_LARGE_SUM = 2**24

_DRIFTS = f"has {_MANY_VALUES:,} or more values in an epoch, and Lightning's float32 sum drifts."
_TOO_LARGE = "is too large a sum for Lightning's float32."
_REPEATED = "is not logged in every step, and Lightning writes its last value again."
_ACCUMULATED = (
    "is logged under gradient accumulation, and Lightning keeps only the value of each step's "
    "last batch."
)
_INFLATED = (
    "is a mean over ranks with different numbers of samples, and Lightning rounds their average "
    "down, which inflates it."
)


class NativeConnector(Connector):
    """Lightning reduces and delivers. This only watches, and changes no value."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._last_batches: dict[tuple[str, str], int | None] = {}

    def collect(self, call: Call, hook: str, levels: Levels) -> None:
        for leaf in call.leaves():
            series, _ = self.check(leaf, hook, levels)
            if series.step_key:
                self._watch_step_value(leaf, series, series.step_key)

    def _watch_step_value(self, call: Call, series: Series, key: str) -> None:
        stage, settings = self.stage, series.settings
        self._last_batches[stage, key] = self.batch
        if stage == "train" and settings.logger and _private.is_accumulating(self.trainer):
            self._warn(key, _ACCUMULATED)
        is_ours = call.options["sync_dist_group"] is self.module.hooklog_group
        if self.peers and series.is_synced and is_ours and not settings.metric_attribute:
            self.peers.check_sync(series.key)

    def on_wrong_value(self, error: HookLogError, outcome: str) -> None:
        problem, _, fix = str(error).removeprefix("Cannot log ").partition("\n")
        self.reporter.warn(
            f"{problem} {outcome}\n{fix} With hooklog_exact = True on the module this is an error.",
            outcome,
        )

    def _warn(self, key: object, problem: str) -> None:
        """Warn once for each kind of problem, since one setting fixes it for all keys."""
        fix = "Set hooklog_exact = True on the module to get the right value."
        self.reporter.warn_once(f"`{printable(key)}` {problem}\n{fix}", problem)

    def add_series(self, stage: str, series: Series) -> None:
        super().add_series(stage, series)
        trainer, settings = self.trainer, series.settings
        is_summed = series.epoch_key and settings.reduce_fx in ("mean", "sum")
        if stage != "train" or not self.batch or not is_summed:
            return
        batches = trainer.num_training_batches
        if trainer.max_steps >= 0:
            batches = min(batches, trainer.max_steps * trainer.accumulate_grad_batches)
        if _MANY_VALUES <= batches < math.inf and not (
            series.is_double or settings.metric_attribute
        ):
            self._warn(series.epoch_key, _DRIFTS)

    def write(self, row: Mapping[str, Any], level: _rows.Level, step: int | None = None) -> None:
        if level == "step" and row:
            stage, batch = self.stage, _private.batch_number(self.trainer)
            for key in row:
                if self._last_batches.get((stage, key), batch) != batch:
                    self._warn(key, _REPEATED)
        super().write(row, level, step)

    @property
    def metrics(self) -> Any:
        """Lightning reduces and syncs an epoch value here, whenever somebody first reads it."""
        if _private.is_after_batches(self):
            for _, item in self.trainer._results.valid_items():
                for result in item.values() if isinstance(item, dict) else (item,):
                    if result.meta.on_epoch and result._computed is None:
                        self._check_precision(result)
                        self._sync(result)
        return super().metrics

    def _check_precision(self, result: Any) -> None:
        meta = result.meta
        is_summed = result.is_tensor and (meta.is_mean_reduction or meta.is_sum_reduction)
        if not is_summed or result.value.element_size() > 4:
            return
        if result._update_count >= _MANY_VALUES:
            self._warn(meta.name, _DRIFTS)
        elif meta.is_sum_reduction and result._update_count > 1 and abs(result.value) >= _LARGE_SUM:
            self._warn(meta.name, _TOO_LARGE)

    def _sync(self, result: Any) -> None:
        """Have Lightning sync `result` now, once it is sure that the other ranks will too."""
        group = self.module.hooklog_group
        if not self.peers or not _will_sync(result, group):
            return
        self.peers.check_sync(result.meta.name)
        samples = getattr(result, "cumulated_batch_size", None)
        # Before 2.0, Lightning does not round.
        if samples is not None and hasattr(self, "_first_loop_iter"):
            sizes = _rows.new_logbook(group=group).gather(samples.item())
            if sum(sizes) % len(sizes) and not samples.is_floating_point():
                self._warn(result.meta.name, _INFLATED)
        result.compute()


def _will_sync(result: Any, group: Any) -> bool:
    if result.is_tensor:
        sync = result.meta.sync
        return bool(sync.should and not sync.rank_zero_only and sync.group is group)
    return any(
        part._defaults and part._to_sync and part._computed is None and not part.process_group
        for part in result.value.modules()
        if is_metric(part)
    )
