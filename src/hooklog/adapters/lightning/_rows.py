"""The rows that the Trainer's loggers and the module's sinks get."""

import sys
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

from hooklog import Record, Registry, Rule
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import flattened
from hooklog.adapters.lightning._installed import ROOTS, package_of
from hooklog.integration import AdapterLogbook

Level = Literal["step", "epoch", "summary"]


class Rows:
    """Writes rows, and thins out those of training steps as `log_every_n_steps` says.

    Args:
        module: The LightningModule.
        trainer: Its Trainer. With None, only the sinks get the rows.
        book: The run's logbook, which has the sinks. Outside a run there is none.
    """

    def __init__(self, module: Any, trainer: Any, book: AdapterLogbook | None = None) -> None:
        self._trainer = trainer
        self._book = book or new_logbook(module, publish=lambda record: None, alone=True)
        self._feeds_sinks = bool(module.hooklog_sinks) and _is_first_rank(module, trainer)
        stock = package_of(type(module)).callbacks  # type: ignore[union-attr]
        finders = stock.LearningRateFinder, stock.BatchSizeFinder
        self._finders = [it for it in getattr(trainer, "callbacks", ()) if isinstance(it, finders)]
        self._last_batches: dict[str, int] = {}
        self.forget_steps()

    @property
    def is_trial(self) -> bool:
        """Whether a finder is making trial runs, for which it takes all callbacks off."""
        return any(finder not in self._trainer.callbacks for finder in self._finders)

    def forget_steps(self) -> None:
        self._due: deque[int] = deque()
        self._held: dict[str, Record] = {}

    def note_due(self, step: int) -> None:
        """Note that Lightning writes a row at this step, whose record may yet take a while."""
        self._due.append(step)

    def hold(self, record: Record) -> None:
        """Keep the values of a training step until a row is due."""
        self.write_due(record.step - 1)
        self._held.update(dict.fromkeys(record.values, record))
        self.write_due(record.step)

    def write_due(self, last_step: float) -> None:
        """For each row due by `last_step`, write each key's latest value at its own step."""
        while self._due and self._due[0] <= last_step:
            self._due.popleft()
            rows: dict[int, dict[str, float]] = {}
            held, self._held = self._held, {}
            for key, record in held.items():
                rows.setdefault(record.step, {})[key] = record.values[key]
            for step in sorted(rows):
                self.write("step", rows[step], step=step, stage="train")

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
        if trainer is None:
            self._send(Record(level, "train", 0, 0, 0, row))
            return
        stage = stage or _private.stage_of(trainer)
        if batch is not None:
            self._last_batches[stage] = batch
        if not row:
            return
        step = _private.logger_step(trainer) if step is None else step
        epoch = trainer.current_epoch if epoch is None else epoch
        stage_step = step if stage == "train" else self._last_batches.get(stage, 0)
        if batch is not None:
            _private.give_to_loggers(trainer, row, batch)
        elif "step" in row:  # Lightning's way to choose another axis
            _private.give_to_loggers(trainer, row, None)
            row = dict(row)
            step = int(row.pop("step"))
        else:
            _private.give_to_loggers(trainer, {**row, "epoch": row.get("epoch", epoch)}, step)
        self._send(Record(level, stage, step, stage_step, epoch, row))

    def _send(self, record: Record) -> None:
        if self._feeds_sinks and not self.is_trial:
            values = {key: float(value) for key, value in flattened(record.values.items())}
            self._book.forward(record._replace(values=values))


def new_logbook(module: Any, **options: Any) -> AdapterLogbook:
    """A call has had its verdict before it reaches this logbook, so its rules allow all."""
    hooks = _private.native_table(package_of(type(module)))  # type: ignore[arg-type]
    rules = Registry(dict.fromkeys(hooks, Rule.step_default()))
    packages, sinks = (*ROOTS, "torch"), module.hooklog_sinks
    return AdapterLogbook(rules, packages=packages, sinks=sinks, forwards=True, **options)


def _is_first_rank(module: Any, trainer: Any) -> bool:
    distributed = sys.modules["torch"].distributed
    if module.hooklog_group is not None and distributed.is_initialized():
        return bool(distributed.get_rank(module.hooklog_group) == 0)
    return trainer is None or bool(trainer.is_global_zero)
