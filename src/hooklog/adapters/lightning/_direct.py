"""Delivering a value from a place where Lightning would refuse it or lose it."""

from typing import Any

from hooklog.adapters.lightning import _private, _rows
from hooklog.adapters.lightning._call import Call, is_metric, reduction
from hooklog.integration import check_value

# These run during the sanity check, but real validation does not repeat them.
_AROUND_THE_SANITY_CHECK = ("on_sanity_check_start", "on_sanity_check_end", "val_dataloader")


def deliver(module: Any, call: Call, level: _rows.Level) -> None:
    """Write one row at once, for the loggers, the monitors and the sinks."""
    trainer = _private.trainer_of(module)
    row = {leaf.name: _number_of(leaf, level) for leaf in call.leaves()}
    if trainer is not None:
        if trainer.sanity_checking and module._current_fx_name not in _AROUND_THE_SANITY_CHECK:
            return
        if level != "summary":  # a refused call may be on one rank alone
            row = {name: _synced(module, call, name, value) for name, value in row.items()}
        _give_to_trainer(trainer, call, row)
    if trainer is None or call.options["logger"] is not False:
        _rows.send(module, trainer, level, row)


def _number_of(call: Call, level: _rows.Level) -> float:
    value = call.value
    if is_metric(value):
        of_batch = value._forward_cache if level == "step" else None
        value = value.compute() if of_batch is None else of_batch
    return float(check_value(call.name, value))


def _synced(module: Any, call: Call, name: str, value: float) -> float:
    trainer, options = module._trainer, call.options
    is_asked = options["sync_dist"] and not options["rank_zero_only"]
    if not is_asked or trainer.world_size == 1 or is_metric(call.value):  # which syncs itself
        return value
    group, peers = options["sync_dist_group"], getattr(trainer._logger_connector, "peers", None)
    if peers and group is module.hooklog_group:
        peers.check_sync(name)
    tensor = _private.as_tensor(value, is_double=True).to(trainer.strategy.root_device)
    return float(trainer.strategy.reduce(tensor, group, reduction(options["reduce_fx"])))


def _give_to_trainer(trainer: Any, call: Call, row: dict[str, float]) -> None:
    """The public properties would reduce the open epoch first, which is a collective."""
    connector = trainer._logger_connector
    tensors = {name: _private.as_tensor(value) for name, value in row.items()}
    connector._callback_metrics.update(tensors)
    if call.options["prog_bar"]:
        connector._progress_bar_metrics.update(row)
    if call.options["logger"] is False:
        return
    type(getattr(connector, "replaced", connector)).log_metrics(connector, row)
    connector._logged_metrics.update(tensors)
    if trainer.state.finished:  # nothing else will flush the loggers again
        for logger in trainer.loggers:
            logger.finalize("success")
