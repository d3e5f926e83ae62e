"""Delivering a value from a place where Lightning would refuse it or lose it."""

from typing import Any

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call, is_torchmetric
from hooklog.adapters.lightning._installed import torch
from hooklog.adapters.lightning._rows import Level, Rows, new_logbook
from hooklog.adapters.lightning._shown import as_tensor, monitors_of
from hooklog.integration import AdapterLogbook, Reporter, check_value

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
        # By process group. The run's own logbook has been closed by the last hooks.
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
        monitored, on_bar, logged = _private.shown_metrics(trainer)
        monitored[call.name] = as_tensor(number)
        if call.option("prog_bar"):
            on_bar[call.name] = number
        if call.option("logger") is False:
            return
        logged[call.name] = as_tensor(number)
        run = _private.run_of(trainer)
        rows = run.rows if run else Rows(module, trainer, self._reporter)
        rows.write(level, {call.name: number})
        if trainer.state.finished:  # nothing else will flush the loggers again
            for logger in trainer.loggers:
                logger.finalize("success")

    def _number_of(self, call: Call, level: Level) -> float:
        """Only `sync_dist=True`, or a monitor of the key, says that all ranks make this call."""
        name, value, trainer = call.name, call.value, call.trainer
        if is_torchmetric(value):
            if level != "step" or _private.batch_value(value) is None:
                return float(check_value(name, value.compute()))  # which syncs by itself
            value = _private.batch_value(value)
        number = float(check_value(name, value))
        # A summary is a refused call, which may be on one rank alone.
        if level == "summary" or trainer is None or trainer.world_size == 1:
            return number
        is_monitored = any(it.monitor == name for it in monitors_of(trainer))
        is_on_all = call.sync_dist or (is_monitored and not call.option("rank_zero_only"))
        if is_on_all and torch.distributed.is_initialized():
            return self._reduced(call, number)
        if call.sync_dist is not False:
            self._reporter.warn(_NOT_REDUCED)
        return number

    def _reduced(self, call: Call, number: float) -> float:
        group = call.option("sync_dist_group") or call.module.hooklog_group
        if group not in self._books:
            self._books[group] = new_logbook(call.module, group=group)
        book = self._books[group]
        with book.epoch("direct"), book.hook("training_step"):
            book.log(call.name, number, on_step=False, on_epoch=True, **call.reducing)
        return book.results("direct")[call.name]
