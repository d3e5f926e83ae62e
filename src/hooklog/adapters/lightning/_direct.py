"""Delivering a value from a place where Lightning would refuse it or lose it."""

from typing import Any

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call, is_torchmetric
from hooklog.adapters.lightning._early import reduce_weighted
from hooklog.adapters.lightning._installed import torch
from hooklog.adapters.lightning._rows import Level, Rows, new_logbook
from hooklog.adapters.lightning._shown import as_tensor, monitored_keys
from hooklog.integration import AdapterLogbook, Reporter, check_value, printable

# These run during the sanity check, but real validation does not repeat them.
_AROUND_THE_SANITY_CHECK = ("on_sanity_check_start", "on_sanity_check_end", "val_dataloader")
_NOT_REDUCED = (
    "Lightning collects no such value in this hook, so the loggers get the first rank's at once."
    "\nPass sync_dist=True on all ranks to reduce it through torch.distributed, or "
    "sync_dist=False to keep the first rank's."
)


class Direct:
    """Gives single values to the loggers, the monitors and the sinks, each as a row of its own."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        # By process group, since the run's own logbook is closed before the last hooks. These only
        # gather. They hold no value, so they need no closing.
        self._books: dict[Any, AdapterLogbook] = {}

    def deliver(self, call: Call, level: Level) -> None:
        """Write the value at once."""
        module, trainer = call.module, call.trainer
        if trainer and trainer.sanity_checking and call.hook not in _AROUND_THE_SANITY_CHECK:
            return
        number = self._number_of(call, level)
        if trainer is None:
            Rows(module, None, self._reporter).write(level, {call.name: number})
            return
        dicts = _private.metric_dicts(trainer)
        dicts.callback[call.name] = as_tensor(number)
        if call.option("prog_bar"):
            dicts.progress_bar[call.name] = number
        if call.option("logger") is False:
            return
        dicts.logged[call.name] = as_tensor(number)
        run = _private.run_of(trainer)
        rows = run.rows if run else Rows(module, trainer, self._reporter)
        rows.write(level, {call.name: number})
        if trainer.state.finished:  # nothing else will flush the loggers again
            for logger in trainer.loggers:
                logger.finalize("success")

    def _number_of(self, call: Call, level: Level) -> float:
        """Return the call's value, reduced over the ranks if all of them must make this call."""
        name, value, trainer = call.name, call.value, call.trainer
        if is_torchmetric(value):
            if level != "step" or _private.batch_value(value) is None:
                return float(check_value(name, value.compute()))  # which syncs by itself
            value = _private.batch_value(value)
        number = float(check_value(name, value))
        # A summary is a refused call, which may be on one rank alone.
        if level == "summary" or trainer is None or trainer.world_size == 1:
            return number
        is_monitored = name in monitored_keys(trainer) and not call.option("rank_zero_only")
        if (call.sync_dist or is_monitored) and torch.distributed.is_initialized():
            return self._reduce_over_ranks(call, number)
        if call.sync_dist is not False:
            self._reporter.warn(_NOT_REDUCED)
        return number

    def _reduce_over_ranks(self, call: Call, number: float) -> float:
        call.check_reduction()
        group = call.option("sync_dist_group") or call.module.hooklog_group
        if group not in self._books:
            self._books[group] = new_logbook(call.module, group=group)
        ranks = self._books[group].gather([call.name, number, call.weight()])
        pairs = [(value, weight) for name, value, weight in ranks if name == call.name]
        if len(pairs) < len(ranks):
            self._reporter.warn(
                printable(f"`{call.name}` is not reduced over all ranks")
                + ", since some logged another name in its place.\n"
                "In this hook, log the same names in the same order on all ranks."
            )
        if call.sync_dist is False:  # monitors must decide alike, so all take the first rank's
            first_value, _ = pairs[0]
            return float(first_value)
        return reduce_weighted(call.reduction, pairs)
