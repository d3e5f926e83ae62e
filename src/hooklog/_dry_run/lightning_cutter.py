"""Ends the epochs of a Lightning fit early."""

import math
from contextlib import ExitStack
from typing import Any

from hooklog._dry_run.lightning_observer import Observer
from hooklog._dry_run.patching import overridden
from hooklog._dry_run.session import Session
from hooklog.adapters.lightning._schedule import Moment, saves_on_a_schedule


class Cutter:
    """A callback that ends epochs early, and tells the observer where the run stands.

    It changes the training's length only once that starts, so that schedulers are built for
    the real run.
    """

    def __init__(self, session: Session, observer: Observer, undo: ExitStack) -> None:
        self.session, self.observer, self.undo = session, observer, undo
        self.batches = 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.observer.start()
        for callback in trainer.early_stopping_callbacks + trainer.lr_scheduler_configs:
            self._override(callback, strict=False)
        for checkpoint in filter(saves_on_a_schedule, trainer.checkpoint_callbacks):
            self._override(
                checkpoint, _every_n_epochs=1, _every_n_train_steps=0, _train_time_interval=None
            )
        last = trainer.current_epoch + self.session.epochs
        if not 0 <= trainer.max_epochs < last:
            self._override(trainer.fit_loop, max_epochs=last)
        self._override(trainer, check_val_every_n_epoch=1, _val_check_time_interval=None)
        # Callbacks such as LearningRateMonitor give their keys at this interval.
        self._override(trainer, log_every_n_steps=min(trainer.log_every_n_steps, 1))

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.batches = 0
        self.observer.look(Moment.EPOCH)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: object) -> None:
        self.observer.look(Moment.STEP)
        self.observer.run.epochs += not self.batches
        self.observer.run.steps += 1
        self.batches += 1
        self._end_epoch_if_due(trainer, trainer.global_step + 1)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: object) -> None:
        self._end_epoch_if_due(trainer, trainer.global_step)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.observer.look(Moment.STEP)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.observer.look(Moment.VALIDATION)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.observer.look(Moment.EPOCH)
        self.observer.judge_monitors()

    def _end_epoch_if_due(self, trainer: Any, step: int) -> None:
        """As for a stream of unknown length: Lightning validates after the last batch."""
        trainer.val_check_batch = math.inf
        if self.batches >= self.session.batches or 0 < trainer.max_steps <= step:
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

    def _override(self, owner: object, **values: object) -> None:
        self.undo.enter_context(overridden(owner, **values))
