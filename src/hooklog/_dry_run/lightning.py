"""Cuts Lightning's loops short."""

import math
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest import mock

from hooklog._core.monitors import Moment
from hooklog._dry_run.lightning_observer import LightningObserver
from hooklog._dry_run.observer import catch_refusals, refuse_if_older
from hooklog._dry_run.patching import Function, intercept, rewrite
from hooklog._dry_run.session import Session
from hooklog._preflight.lightning.monitors import Schedule, saves_on_a_schedule
from hooklog.adapters.lightning import HookLogMixin, Preflight, _mixin
from hooklog.adapters.lightning._installed import OLDEST

# A prediction is not cut, since its caller needs a row for each sample.
_LIMITS = ("limit_val_batches", "limit_test_batches", "num_sanity_val_steps")
_HARMLESS_LOGGERS = ("CSVLogger", "TensorBoardLogger", "WandbLogger", "MLFlowLogger")
# These reach their service as soon as they are made, so they are never made.
_REMOTE_LOGGERS = ("CometLogger", "LitLogger", "NeptuneLogger")


def patch(session: Session, package: Any) -> None:
    """Cut and observe each run of a Trainer of this package."""
    if refuse_if_older(package, OLDEST, package.Trainer):
        return
    LightningObserver.intercept(session, package.LightningModule, "log")
    _patch_adapter(session)
    callbacks = package.callbacks
    for owner in (package.Trainer, callbacks.EarlyStopping, callbacks.ModelCheckpoint):
        catch_refusals(session, "Lightning", owner)
    cutter = type("DryRun", (_Cutter, package.Callback), {})

    @intercept(package.Trainer, "_run")
    def run(original: Function, trainer: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        with LightningObserver(session, trainer, module, package) as observer:
            for name in _LIMITS:
                limit = getattr(trainer, name)  # a number of batches, or a share of the loader
                if limit > session.batches or (limit and isinstance(limit, float)):
                    observer.override(trainer, **{name: session.batches})
            for logger in trainer.loggers:
                spy = partial(observer.log_metrics, logger.log_metrics)
                observer.override(logger, log_metrics=spy)
            callback = cutter(observer)
            trainer.callbacks.append(callback)
            try:
                result = original(trainer, module, *args, **kwargs)
            except package.utilities.exceptions._TunerExitException:
                observer.run.finished = True  # this is the Tuner's way to end a run that went well
                raise
            finally:
                trainer.callbacks.remove(callback)
            observer.judge()
            return result

    @intercept(package.callbacks.ModelCheckpoint, "_save_topk_checkpoint")
    def save(original: Function, checkpoint: Any, trainer: Any, candidates: Any) -> None:
        """Save also without the monitored key, since `ckpt_path="best"` may follow."""
        monitor = checkpoint.monitor if checkpoint.monitor in candidates else None
        with mock.patch.object(checkpoint, "monitor", monitor):
            original(checkpoint, trainer, candidates)

    # Replace each logger that the dry run does not know, since it could reach a server.
    loggers = import_module(f"{package.__name__}.loggers")
    rewrite(loggers.WandbLogger, "__init__", log_model=lambda _: False)
    dummy = loggers.logger.DummyLogger
    dummy.save_dir = dummy.log_dir = str(session.folder / "logs")
    for name in set(_REMOTE_LOGGERS) & set(dir(loggers)):
        getattr(loggers, name).__new__ = lambda *_, **__: dummy()
    known = tuple(getattr(loggers, name) for name in _HARMLESS_LOGGERS)

    @intercept(package.Trainer, "__init__")
    def init(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        trainer.loggers = [log if isinstance(log, known) else dummy() for log in trainer.loggers]


@cache  # a script may import both packages
def _patch_adapter(session: Session) -> None:
    # The mixin's `log` need not pass a value on to Lightning's.
    LightningObserver.intercept(session, HookLogMixin, "log")
    # `log_dict` then calls `log` for each key, and so shows each of their faults.
    intercept(_mixin, "_overrides_logging")(lambda *_: True)
    # A `Preflight` in the script would stop it at the first step.
    intercept(Preflight, "_check")(lambda *_, **__: None)


class _Cutter:
    """A callback that ends epochs early, and tells the observer where the run stands.

    It changes the training's length only once that starts, so that schedulers are built for
    the real run.
    """

    def __init__(self, observer: LightningObserver) -> None:
        self.observer = observer

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.observer.schedule = Schedule(trainer, self.observer.package)  # before it is cut
        override = self.observer.override
        for monitor in trainer.early_stopping_callbacks + trainer.lr_scheduler_configs:
            override(monitor, strict=False)
        for saver in filter(saves_on_a_schedule, trainer.checkpoint_callbacks):
            override(saver, _every_n_epochs=1, _every_n_train_steps=0, _train_time_interval=None)
        last = trainer.current_epoch + self.observer.session.epochs
        if not 0 <= trainer.max_epochs < last:
            override(trainer.fit_loop, max_epochs=last)
        override(trainer, check_val_every_n_epoch=1, _val_check_time_interval=None)
        # Callbacks such as LearningRateMonitor give their keys at this interval.
        override(trainer, log_every_n_steps=min(trainer.log_every_n_steps, 1))

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.observer.start_epoch()
        self.observer.look(Moment.EPOCH)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: object) -> None:
        self.observer.look(Moment.STEP)
        self.observer.count_step()
        self._end_epoch_if_due(trainer, trainer.global_step + 1)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: object) -> None:
        self._end_epoch_if_due(trainer, trainer.global_step)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.observer.look(Moment.STEP)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.observer.look(Moment.VALIDATION)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.observer.look(Moment.EPOCH)

    def _end_epoch_if_due(self, trainer: Any, step: int) -> None:
        """Mark the batch as the last if it is due. Lightning then validates, as after a stream."""
        trainer.val_check_batch = math.inf
        is_full = self.observer.steps_in_epoch >= self.observer.session.batches
        if is_full or 0 < trainer.max_steps <= step:
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
