"""Delivering a value from a place where Lightning would refuse it or lose it."""

from typing import Any

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._batches import given_size
from hooklog.adapters.lightning._call import Call, is_torchmetric
from hooklog.adapters.lightning._rows import Level, Rows
from hooklog.adapters.lightning._shown import as_tensor, monitors_of
from hooklog.integration import check_value

# These run during the sanity check, but real validation does not repeat them.
_AROUND_THE_SANITY_CHECK = ("on_sanity_check_start", "on_sanity_check_end", "val_dataloader")
_NOT_REDUCED = (
    "Lightning collects no such value in this hook, so the loggers get the first rank's at once."
    "\nPass sync_dist=True on all ranks to reduce it, or sync_dist=False to keep the first rank's."
)


def deliver(module: Any, call: Call, level: Level) -> None:
    """Write one row at once, for the loggers, the monitors and the sinks."""
    trainer = _private.trainer_of(module)
    row = {name: _number_of(name, value, level) for name, value in call.items}
    if trainer is None:
        Rows(module, None).write(level, row)
        return
    if trainer.sanity_checking and _private.current_hook(module) not in _AROUND_THE_SANITY_CHECK:
        return
    if level != "summary" and trainer.world_size > 1:  # a refused call may be on one rank alone
        for name, value in call.items:
            if not is_torchmetric(value) or level == "step":  # compute() syncs by itself
                row[name] = _reduced(module, call, name, row[name])
    monitored, on_bar, logged = _private.shown_metrics(trainer)
    tensors = {name: as_tensor(value) for name, value in row.items()}
    monitored.update(tensors)
    if call.option("prog_bar"):
        on_bar.update(row)
    if call.option("logger") is False:
        return
    logged.update(tensors)
    run = _private.run_of(trainer)
    (run.rows if run else Rows(module, trainer)).write(level, row)
    if trainer.state.finished:  # nothing else will flush the loggers again
        for logger in trainer.loggers:
            logger.finalize("success")


def _number_of(name: str, value: Any, level: Level) -> float:
    if is_torchmetric(value):
        of_batch = _private.batch_value(value) if level == "step" else None
        value = value.compute() if of_batch is None else of_batch
    return float(check_value(name, value))


def _reduced(module: Any, call: Call, name: str, value: float) -> float:
    """Only `sync_dist=True`, or a monitor of the key, says that all ranks make this call."""
    trainer = _private.trainer_of(module)
    is_monitored = any(it.monitor == name for it in monitors_of(trainer))
    if call.sync_dist is None and not is_monitored and (run := _private.run_of(trainer)):
        run.reporter.warn(_NOT_REDUCED)
    if call.option("rank_zero_only") or not (call.sync_dist or is_monitored):
        return value
    strategy = trainer.strategy
    if call.sync_dist is False:
        return float(strategy.broadcast(value))
    group = call.option("sync_dist_group") or module.hooklog_group

    def reduce(number: float, how: str) -> float:
        tensor = as_tensor(number, is_double=True).to(strategy.root_device)
        return float(strategy.reduce(tensor, group, how))

    size = given_size(call)
    if size is None or call.reduction != "mean":
        return reduce(value, call.reduction)
    total, weight = reduce(value * size if size else 0, "sum"), reduce(size, "sum")
    return total / weight if weight else float("nan")
