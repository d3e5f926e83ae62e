"""Cuts Lightning's loops short, and observes `self.log` and the monitors."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

from hooklog._dry_run.patching import Function, overridden, wrap
from hooklog._dry_run.session import Session

_OBSERVER = "_hooklog_observer"
_LIMITS = ("limit_val_batches", "limit_test_batches", "limit_predict_batches")


def patch(session: Session, package: Any) -> None:
    """Observe each run of a Trainer of this package."""
    _observe_log(package.LightningModule)

    @wrap(package.Trainer, "_run")
    def run(original: Function, trainer: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        # The adapter imports Lightning, which may still be loading when this patch is made.
        from hooklog._dry_run.lightning_cutter import Cutter
        from hooklog._dry_run.lightning_observer import Observer

        tuned = None
        call = trainer.state.fn.value
        with session.observe("Lightning", call, module) as run, ExitStack() as undo:
            observer = Observer(run, trainer, module, package)
            cutter = type("DryRun", (Cutter, package.Callback), {})(session, observer, undo)
            trainer.callbacks.append(cutter)
            undo.callback(lambda: trainer.callbacks.remove(cutter))
            undo.enter_context(overridden(trainer, **_short_limits(trainer, session.batches)))
            undo.enter_context(overridden(trainer, **{_OBSERVER: observer}))
            for logger in trainer.loggers:
                spy = partial(observer.log_metrics, logger.log_metrics)
                undo.enter_context(overridden(logger, log_metrics=spy))
            try:
                result = original(trainer, module, *args, **kwargs)
                if call == "fit":
                    observer.read_source()
                return result
            except package.utilities.exceptions._TunerExitException as exit:
                tuned = exit  # the Tuner's way to end a run that went well
        raise tuned

    @wrap(package.callbacks.ModelCheckpoint, "_save_topk_checkpoint")
    def save(original: Function, checkpoint: Any, trainer: Any, candidates: Any) -> None:
        """Save also without the monitored key, since `ckpt_path="best"` may follow."""
        monitor = checkpoint.monitor if checkpoint.monitor in candidates else None
        with overridden(checkpoint, monitor=monitor):
            original(checkpoint, trainer, candidates)


def patch_preflight(session: Session, module: Any) -> None:
    """A `Preflight` in the script would stop it at the first step."""
    module.Preflight._check = lambda *_: None


def patch_mixin(session: Session, adapter: Any) -> None:
    """Observe the mixin's `log` too, since it need not pass a value on to Lightning's."""
    _observe_log(adapter.HookLogMixin)
    # Lightning's own `log_dict` calls `log` for each key, and so shows each of their faults.
    del adapter.HookLogMixin.log_dict


def _observe_log(owner: Any) -> None:
    signature = inspect.signature(owner.log)

    @wrap(owner, "log")
    def log(original: Function, module: Any, /, *args: Any, **kwargs: Any) -> None:
        observer = getattr(getattr(module, "_trainer", None), _OBSERVER, None)
        call = partial(original, module, *args, **kwargs)
        if observer is None or observer.is_logging:
            call()
        else:
            observer.log(module, call, partial(signature.bind, module, *args, **kwargs))


def _short_limits(trainer: Any, batches: int) -> dict[str, int]:
    """A float is a share of the loader, and an int a number of batches."""
    limits = {name: getattr(trainer, name) for name in (*_LIMITS, "num_sanity_val_steps")}
    return {
        name: min(limit, batches) if isinstance(limit, int) else batches
        for name, limit in limits.items()
        if limit
    }
