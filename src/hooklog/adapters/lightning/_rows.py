"""The rows that the Trainer's loggers and the module's sinks get."""

from collections.abc import Mapping
from typing import Any, Literal

from hooklog import Record, Registry, Rule
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import flattened
from hooklog.adapters.lightning._installed import ROOTS, package_of, torch
from hooklog.integration import AdapterLogbook, Reporter

Level = Literal["step", "epoch", "summary"]


class Rows:
    """Writes rows to the loggers and the sinks.

    Args:
        module: The LightningModule.
        trainer: Its Trainer. With None, only the sinks get the rows.
        reporter: It says whether a sink's error is raised or warned of.
    """

    def __init__(self, module: Any, trainer: Any, reporter: Reporter) -> None:
        self._trainer = trainer
        sinks = module.hooklog_sinks
        # It only forwards, and treats a sink's errors as any logbook does.
        self._book = new_logbook(
            module, sinks=sinks, on_violation=reporter.on_violation, alone=True
        )
        is_first_rank = trainer is None or trainer.is_global_zero
        if sinks and module.hooklog_group is not None and torch.distributed.is_initialized():
            is_first_rank = torch.distributed.get_rank(module.hooklog_group) == 0
        self._feeds_sinks = bool(sinks) and is_first_rank
        stock = package_of(type(module)).callbacks  # type: ignore[union-attr]
        self._finders = [
            callback
            for callback in getattr(trainer, "callbacks", ())
            if isinstance(callback, stock.LearningRateFinder | stock.BatchSizeFinder)
        ]
        self._last_batches: dict[str, int] = {}  # by the stage of an evaluation

    @property
    def is_trial(self) -> bool:
        """Whether a finder is making trial runs, for which it takes all callbacks off."""
        return any(finder not in self._trainer.callbacks for finder in self._finders)

    def write(
        self,
        level: Level,
        row: Mapping[str, Any],
        *,
        stage: str | None = None,
        step: int | None = None,
        epoch: int | None = None,
        batch: int | None = None,
    ) -> None:
        """Write a row. The stage, step and epoch default to the trainer's present ones.

        The row of an evaluation's `batch` stands at that number in the loggers.
        """
        trainer = self._trainer
        values = {key: float(value) for key, value in flattened(row.items())}
        if trainer is None:
            self._book.forward(Record(level, "train", step=0, stage_step=0, epoch=0, values=values))
            return
        stage = stage or _private.stage_of(trainer)
        if batch is not None:
            self._last_batches[stage] = batch
        if not values:
            return
        step = _private.logger_step(trainer) if step is None else step
        epoch = trainer.current_epoch if epoch is None else epoch
        stage_step = step if stage == "train" else self._last_batches.get(stage, 0)

        # As in Lightning, a value named `step` sets the axis, and other rows name their epoch.
        for_loggers = dict(values)
        if batch is None and "step" in values:
            step = int(values.pop("step"))
            del for_loggers["step"]
        elif batch is None:
            for_loggers.setdefault("epoch", epoch)
        for logger in trainer.loggers:
            logger.log_metrics(metrics=for_loggers, step=step if batch is None else batch)
            logger.save()
        if self._feeds_sinks and not self.is_trial:
            self._book.forward(Record(level, stage, step, stage_step, epoch, values))


def new_logbook(module: Any, **options: Any) -> AdapterLogbook:
    """Return a logbook whose rules allow all, since the gate has judged each call before."""
    hooks = _private.native_table(package_of(type(module)))  # type: ignore[arg-type]
    rules = Registry(dict.fromkeys(hooks, Rule.step_default()))
    options.setdefault("publish", lambda record: None)
    return AdapterLogbook(rules, packages=(*ROOTS, "torch"), **options)
