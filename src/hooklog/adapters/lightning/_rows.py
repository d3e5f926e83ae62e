"""Giving a row of values to the module's `hooklog_sinks`."""

import sys
from collections.abc import Mapping
from typing import Any, Literal

from hooklog import Record, Registry, Rule
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call
from hooklog.adapters.lightning._installed import ROOTS
from hooklog.integration import AdapterLogbook

Level = Literal["step", "epoch", "summary"]

# The verdict is given before a value reaches a logbook, so its "hooks" are just the two levels.
_LEVELS = Registry({"step": Rule.step_default(), "epoch": Rule.epoch_only()})


def new_logbook(publish: Any = lambda record: None, **options: Any) -> AdapterLogbook:
    return AdapterLogbook(_LEVELS, publish=publish, packages=(*ROOTS, "torch"), **options)


def send(
    module: Any, trainer: Any, level: Level, row: Mapping[str, Any], stage_step: int | None = None
) -> None:
    """Give the sinks a record of `row`, at the step at which the loggers get it."""
    if not module.hooklog_sinks or not _is_first_rank(module, trainer) or _private.is_tuning():
        return
    leaves = (leaf for name, value in row.items() for leaf in Call(name, value, {}).leaves())
    values = {leaf.name: float(leaf.value) for leaf in leaves}
    record = _record_of(trainer, level, values, stage_step)
    new_logbook(sinks=module.hooklog_sinks).forward(record)


def _record_of(
    trainer: Any, level: Level, values: dict[str, float], stage_step: int | None
) -> Record:
    stage, step, epoch = "train", 0, 0
    if trainer is not None:
        stage, step = _private.stage_of(trainer), _private.logger_step(trainer)
        epoch = trainer.current_epoch
    if stage_step is None:
        stage_step = step if stage == "train" else 0
    if stage == "train" or level != "step":
        step = int(values.pop("step", step))  # Lightning's way to choose another axis
    return Record(level, stage, step, stage_step, epoch, values)


def _is_first_rank(module: Any, trainer: Any) -> bool:
    distributed = sys.modules["torch"].distributed
    if module.hooklog_group is not None and distributed.is_initialized():
        return bool(distributed.get_rank(module.hooklog_group) == 0)
    return trainer is None or bool(trainer.is_global_zero)
