"""Having a resumed fit go on where it was saved.

Left alone, Lightning skips or repeats a batch, a validation or an epoch's end, depending on its
version and on the hook that saved.
"""

import inspect
from collections.abc import Container
from typing import Any


def is_before_epoch(fit_loop: Any) -> bool:
    """Whether the loaded checkpoint was saved in `on_train_epoch_start`."""
    epochs = fit_loop.epoch_progress.current
    return bool(epochs.ready > epochs.started)


def repair_progress(fit_loop: Any, epoch: dict[str, Any] | None) -> None:
    """Correct the counters that were just loaded with `epoch`, before Lightning reads them."""
    epochs, batches = fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress
    if epoch is None and epochs.current.started == epochs.current.processed:
        # Under max_steps, Lightning would go back into the epoch that has ended.
        if epochs.current.completed < epochs.current.processed:
            epochs.increment_completed()
        fit_loop._restarting = fit_loop.epoch_loop.restarting = False
    elif is_before_epoch(fit_loop):
        batches.reset_on_run()  # it still counts the batches of the epoch before
    elif batches.current.completed < batches.current.processed:
        batches.increment_completed()  # only its on_train_batch_end was left
    elif epoch and (epoch["batch"] or not epoch["ends_step"]):
        batches.is_last_batch = False  # that batch was fetched, and has yet to run


def resume_validation(loop: Any, is_unfinished: bool) -> None:
    """Run a validation that is due after the saved batch in full, unless it had ended."""
    val_loop, is_due = loop.val_loop, loop._should_check_val_fx
    fetcher = [loop.trainer.fit_loop._data_fetcher] if inspect.signature(is_due).parameters else []
    # Until this is set, Lightning does not see that the epoch's batches are done.
    val_loop._has_run = not (is_unfinished and is_due(*fetcher))
    if not is_unfinished:
        val_loop.run = list  # which does nothing, until `allow_validation`
    elif hasattr(val_loop, "batch_progress"):
        val_loop.batch_progress.reset_on_run()
        val_loop._restart_stage = "restarted_mid_evaluation"
    elif val_loop._has_run:  # before 2.0, Lightning counts the loaders instead
        val_loop.dataloader_progress.current.completed = val_loop.num_dataloaders
    else:
        val_loop.dataloader_progress.reset_on_run()
        val_loop.epoch_loop.batch_progress.reset_on_run()


def allow_plateau_step(trainer: Any, monitored: Container[str]) -> None:
    """Lightning skips it in the resumed epoch, since its own checkpoints hold no logged value."""
    if all(it.monitor in monitored for it in trainer.lr_scheduler_configs if it.reduce_on_plateau):
        trainer.fit_loop._restarting = False


def allow_validation(loop: Any) -> None:
    vars(loop.val_loop).pop("run", None)
