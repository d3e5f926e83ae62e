"""Leaving the values to Lightning, and saying so when one of them will be wrong."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from hooklog import HookLogError, Levels
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call, is_metric
from hooklog.adapters.lightning._connector import Connector
from hooklog.adapters.lightning._series import Series
from hooklog.integration import printable

STEP_HOOKS = ("training_step", "validation_step", "test_step")

# From here on, a float32 sum of equal values can be wrong in its fourth digit.
_MANY_VALUES = 100_000
# From here on, adding 1 to a float32 can leave it unchanged.
_LARGE_SUM = 2**24


class _Epoch:
    """What the open epoch of one stage has logged."""

    def __init__(self) -> None:
        self.counts: Counter[Series] = Counter()
        self.in_this_step: set[Series] = set()
        self.in_earlier_steps: set[Series] = set()


class NativeConnector(Connector):
    """Lightning reduces and delivers. This only watches, and changes no value."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._epochs: defaultdict[str, _Epoch] = defaultdict(_Epoch)
        self._warned: set[str] = set()
        self._stages_that_sync_steps: set[str] = set()
        self._is_first_batch = True
        self._has_left_the_step = False

    def collect(
        self, call: Call, hook: str, levels: Levels, native_log: Callable[[], None]
    ) -> None:
        for leaf in call.leaves():
            series, is_new, _ = self.check(leaf, hook, levels)
            if is_new:
                self.table.add(self.stage, leaf.name, series)
            if series.step_key:
                self._watch_step_value(leaf, series)
            if series.epoch_key and not series.settings.metric_attribute:
                self._watch_epoch_value(series)
        native_log()

    def on_wrong_value(self, error: HookLogError, outcome: str) -> None:
        problem, _, fix = str(error).removeprefix("Cannot log ").partition("\n")
        self.reporter.warn(
            f"{problem} {outcome}\n{fix} With hooklog_exact = True on the module this is an error.",
            outcome,
        )

    def _warn(self, key: object, problem: str) -> None:
        """Warn once for each kind of problem, since one setting mends it for all keys."""
        if problem not in self._warned:
            self._warned.add(problem)
            fix = "Set hooklog_exact = True on the module to get the right value."
            self.reporter.warn(f"`{printable(key)}` {problem}\n{fix}")

    def _watch_step_value(self, call: Call, series: Series) -> None:
        if series.settings.logger:
            self._epochs[self.stage].in_this_step.add(series)
            if self.trainer.training and _private.is_accumulating(self.trainer):
                self._warn(
                    series.step_key,
                    "is logged under gradient accumulation, and Lightning keeps only the value of "
                    "each step's last batch.",
                )
        is_ours = call.options["sync_dist_group"] is self.module.hooklog_group
        if series.is_synced and is_ours and not series.settings.metric_attribute:
            self.ranks.check_same_keys([series.key], self.position)
            self._stages_that_sync_steps.add(self.stage)

    def _watch_epoch_value(self, series: Series) -> None:
        if series.settings.reduce_fx not in ("mean", "sum") or series.is_double:
            return
        counts = self._epochs[self.stage].counts
        count = counts[series] = counts[series] + 1
        if count == 1 and self.trainer.training and self.batch is not None:
            count = self._planned_batches()
        if count >= _MANY_VALUES:
            self._warn(
                series.epoch_key,
                f"has {_MANY_VALUES:,} or more values in an epoch, and Lightning's float32 sum of "
                "them drifts.",
            )

    def _planned_batches(self) -> int:
        trainer = self.trainer
        batches = trainer.num_training_batches
        if trainer.max_steps >= 0:
            batches = min(batches, trainer.max_steps * trainer.accumulate_grad_batches)
        return int(batches) if math.isfinite(batches) else 0

    def on_batch_start(self, *args: Any, **kwargs: Any) -> None:
        super().on_batch_start(*args, **kwargs)
        self._has_left_the_step = False

    def on_hook_change(self, previous: str | None, hook: str | None) -> None:
        super().on_hook_change(previous, hook)
        if previous in STEP_HOOKS and not self._has_left_the_step:
            self._has_left_the_step = True
            self._check_that_no_rank_syncs()

    def on_batch_end(self) -> None:
        self._check_that_no_rank_syncs()
        self._is_first_batch = False
        super().on_batch_end()

    def _check_that_no_rank_syncs(self) -> None:
        """Meet a rank that logs a step value which this one lacks, before it waits for ever.

        This costs an exchange, so a stage that syncs no step values pays in its first batch only.
        """
        if self._is_first_batch or self.stage in self._stages_that_sync_steps:
            self.ranks.check_same_keys([], self.position)

    def update_train_step_metrics(self) -> None:
        if not _private.is_accumulating(self.trainer):
            self._end_step(is_written=self.should_update_logs)
        super().update_train_step_metrics()

    def update_eval_step_metrics(self, step: int) -> None:
        self._end_step(is_written=True)
        super().update_eval_step_metrics(step)

    def _end_step(self, is_written: bool) -> None:
        epoch = self._epochs[self.stage]
        for series in epoch.in_earlier_steps - epoch.in_this_step if is_written else ():
            if series.loader == self.loader:
                self._warn(
                    series.step_key,
                    "is not logged in every step, and Lightning writes its last value again.",
                )
        epoch.in_earlier_steps |= epoch.in_this_step
        epoch.in_this_step = set()

    def reset_results(self) -> None:
        super().reset_results()
        self._epochs.pop(self.stage, None)

    def on_epoch_values_due(self, position: int) -> None:
        self._is_first_batch = True
        results = [it for it in self._results() if it.meta.on_epoch and it._computed is None]
        for result in filter(_is_large_sum, results):
            self._warn(result.meta.name, "is too large a sum for Lightning's float32.")
        if self.ranks.are_several:
            synced = [result for result in results if self._will_sync(result)]
            self.ranks.check_same_keys([result.meta.name for result in synced], position)
            self._check_weights(synced, position)

    def _results(self) -> Iterator[Any]:
        for _, result in self.trainer._results.valid_items():
            yield from result.values() if isinstance(result, dict) else (result,)

    def _will_sync(self, result: Any) -> bool:
        if result.is_tensor:
            sync = result.meta.sync
            is_ours = sync.group is self.module.hooklog_group
            return bool(sync.should and not sync.rank_zero_only and is_ours)
        return any(
            part._defaults and part._to_sync and part._computed is None and not part.process_group
            for part in result.value.modules()
            if is_metric(part)
        )

    def _check_weights(self, synced: list[Any], position: int) -> None:
        means = [result for result in synced if hasattr(result, "cumulated_batch_size")]
        if not means or not hasattr(self, "_first_loop_iter"):  # before 2.0, it does not round
            return
        everyone = self.ranks.exchange([float(it.cumulated_batch_size) for it in means], position)
        for result, sizes in zip(means, zip(*everyone, strict=True), strict=True):
            if sum(sizes) % len(sizes) and not result.cumulated_batch_size.is_floating_point():
                self._warn(
                    result.meta.name,
                    "is a mean over ranks with different numbers of samples, and Lightning rounds "
                    "their average down, which inflates it.",
                )


def _is_large_sum(result: Any) -> bool:
    is_sum = result.is_tensor and result.meta.is_sum_reduction and result._update_count > 1
    return bool(is_sum and result.value.element_size() == 4 and abs(result.value) >= _LARGE_SUM)
