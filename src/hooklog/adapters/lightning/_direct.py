"""Delivering a value from a place where Lightning would refuse it or lose it."""

from typing import Any

from hooklog.adapters.lightning import _private, _rows
from hooklog.adapters.lightning._call import Call, is_metric, reduction
from hooklog.adapters.lightning._ranks import Ranks
from hooklog.integration import check_value

# These run during the sanity check, but real validation does not repeat them.
_AROUND_THE_SANITY_CHECK = ("on_sanity_check_start", "on_sanity_check_end", "val_dataloader")


def deliver(module: Any, call: Call, level: _rows.Level) -> None:
    """Write one row at once, for the loggers, the monitors and the sinks."""
    trainer, options = _private.trainer_of(module), call.options
    row = {leaf.name: _number_of(leaf, level) for leaf in call.leaves()}
    if trainer is not None:
        if trainer.sanity_checking and module._current_fx_name not in _AROUND_THE_SANITY_CHECK:
            return
        if level != "summary":  # a refused call may be on one rank alone
            row = _reduce_over_ranks(module, trainer, call, row)
        tensors = {name: _private.as_tensor(value) for name, value in row.items()}
        _private.show(trainer, monitors=tensors, progress_bar=row if options["prog_bar"] else {})
        if options["logger"] is False:
            return
        _private.write(trainer, row)
    _rows.send(module, trainer, level, row)


def _number_of(call: Call, level: _rows.Level) -> float:
    value = call.value
    if is_metric(value):
        of_batch = value._forward_cache if level == "step" else None
        value = value.compute() if of_batch is None else of_batch
    return float(check_value(call.name, value))


def _reduce_over_ranks(
    module: Any, trainer: Any, call: Call, row: dict[str, float]
) -> dict[str, float]:
    is_synced = call.options["sync_dist"] and not call.options["rank_zero_only"]
    if not is_synced or trainer.world_size == 1 or is_metric(call.value):  # which syncs itself
        return row
    group, strategy = call.options["sync_dist_group"] or module.hooklog_group, trainer.strategy
    Ranks(trainer, group).check_same_keys(list(row))
    reduced = {}
    for name, value in row.items():
        tensor = _private.as_tensor(value, is_double=True).to(strategy.root_device)
        reduced[name] = float(strategy.reduce(tensor, group, reduction(call.options["reduce_fx"])))
    return reduced
