"""Records of what Lightning delivers, for the module's `hooklog_sinks`."""

from collections.abc import Mapping
from typing import Any

from hooklog._logbook.record import Level, Record
from hooklog.adapters import _shared
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call

_STAGES = {"validate": "val", "sanity_check": "val", "test": "test", "predict": "predict"}


class Listener:
    """Hears each row that one trainer sends to its loggers."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._evaluation_steps: dict[str, int] = {}

    def __call__(self, metrics: Mapping[str, Any], step: int | None) -> None:
        trainer = self._trainer
        sinks = getattr(trainer.lightning_module, "hooklog_sinks", ())
        if sinks:
            if step is not None and not trainer.training:
                self._evaluation_steps[stage_of(trainer)] = step
            level: Level = "step" if _private.is_in_batch(trainer) else "epoch"
            send(sinks, trainer, level, metrics, self._evaluation_steps.get(stage_of(trainer)))


def stage_of(trainer: Any) -> str:
    """Between its loops a trainer has no stage, but still knows which of its methods runs."""
    where = trainer.state.stage or trainer.state.fn
    return _STAGES.get(getattr(where, "value", ""), "train")


def send(
    sinks: Any,
    trainer: Any,
    level: Level,
    metrics: Mapping[str, Any],
    stage_step: int | None = None,
) -> None:
    if not (sinks and metrics) or (trainer is not None and not trainer.is_global_zero):
        return
    if _private.is_tuning():
        return
    leaves = (leaf for name, value in metrics.items() for leaf in Call(name, value, {}).leaves())
    values = {leaf.name: float(leaf.value) for leaf in leaves}
    stage, step, epoch = "train", 0, 0
    if trainer is not None:
        stage, step, epoch = stage_of(trainer), _private.logger_step(trainer), trainer.current_epoch
    if stage_step is None:
        stage_step = step if stage == "train" else 0
    _shared.forward(sinks, Record(level, stage, step, stage_step, epoch, values))
