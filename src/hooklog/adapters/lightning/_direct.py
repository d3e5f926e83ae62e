"""Delivering a value that Lightning's collection would refuse or lose."""

import sys
from typing import Any

from hooklog._logbook.record import Level
from hooklog._logbook.values import check_value
from hooklog.adapters.lightning import _private, _records
from hooklog.adapters.lightning._call import Call, is_metric, reduction

# Called while the sanity check runs, but not a part of it that real validation repeats.
_AROUND_THE_SANITY_CHECK = ("on_sanity_check_start", "on_sanity_check_end", "val_dataloader")


def deliver(module: Any, call: Call, level: Level) -> None:
    """One row at once, for the loggers, the monitors and the sinks."""
    trainer, options = _private.trainer_of(module), call.options
    row = {leaf.name: _as_tensor(leaf, level) for leaf in call.leaves()}
    if trainer is not None:
        hook = _private.current_hook(module)
        if trainer.sanity_checking and hook not in _AROUND_THE_SANITY_CHECK:
            return
        # A refused call may be on one rank alone, so a summary starts no collective.
        syncs = options["sync_dist"] and not options["rank_zero_only"] and level != "summary"
        if syncs and trainer.world_size > 1 and not is_metric(call.value):
            how = options["sync_dist_group"], reduction(options["reduce_fx"])
            device = trainer.strategy.root_device
            row = {name: trainer.strategy.reduce(it.to(device), *how) for name, it in row.items()}
        shown = {name: float(value) for name, value in row.items() if options["prog_bar"]}
        _private.show(trainer, monitors=row, progress_bar=shown)
        if options["logger"] is False:
            return
        _private.write(trainer, row)
        if trainer.state.finished:  # no one else will flush the loggers again
            for logger in trainer.loggers:
                logger.finalize("success")
    _records.send(module.hooklog_sinks, trainer, level, row)


def _as_tensor(call: Call, level: Level) -> Any:
    """Monitors expect tensors."""
    value, torch = call.value, sys.modules["torch"]
    if is_metric(value):
        batch = _private.batch_value(value) if level == "step" else None
        value = value.compute() if batch is None else batch
    return torch.tensor(float(check_value(call.name, value)), dtype=torch.float64)
