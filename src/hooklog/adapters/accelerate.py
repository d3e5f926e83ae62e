"""A logbook for a loop that runs under Hugging Face Accelerate."""

import atexit
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, SupportsIndex

from hooklog import InvalidLogError, Logbook, LogbookStateError, Record, Registry, Sink
from hooklog.adapters import _rank_files
from hooklog.adapters._patching import Method, in_hook, wrap
from hooklog.adapters._user_loop import UserLoopLogbook
from hooklog.integration import OnViolation, SeriesNames, printable, require
from hooklog.sinks import WandbSink

__all__ = ["attach"]

_accelerate = require("accelerate", "accelerate", "1.1")
_WANDB = _accelerate.tracking.WandBTracker


def attach(
    accelerator: Any,
    *,
    registry: Registry | None = None,
    on_violation: OnViolation = "raise",
    sinks: Iterable[Sink] = (),
    group: Any = None,
) -> Logbook:
    """Make a logbook that delivers to an Accelerator's trackers, and is saved with its state.

    Your loop opens the hooks and the epochs, and calls `end_step()` after each batch. While
    gradients accumulate, the step stays open.

    Args:
        accelerator: The `Accelerator`.
        registry: The rules, by default the preset `accelerate`.
        on_violation: `"raise"`, or `"warn"` to go on after a fault.
        sinks: Callables that get each record, besides the trackers.
        group: The torch.distributed process group to reduce over, by default all ranks.

    Returns:
        The logbook, which `accelerator.end_training()` closes.

    Raises:
        InvalidLogError: `accelerator` is not an `Accelerator`.
        LogbookStateError: It has an open logbook already.
    """
    if not isinstance(accelerator, _accelerate.Accelerator):
        problem = f"attach() takes an Accelerator, got {type(accelerator).__name__}."
        raise InvalidLogError(None, "accelerator", problem)
    if hasattr(accelerator, "_hooklog") and accelerator._hooklog.is_attached:
        raise LogbookStateError(
            "This Accelerator has a logbook already.\nUse the one that the first attach() returned."
        )
    rules = Registry.preset("accelerate") if registry is None else registry
    book = _AttachedLogbook(accelerator, rules, on_violation=on_violation, sinks=sinks, group=group)
    accelerator._hooklog = book
    return book


class _Trackers:
    """Gives records to an Accelerator's trackers, and holds them until those have started."""

    def __init__(self, accelerator: Any, book: UserLoopLogbook) -> None:
        self._accelerator, self._book = accelerator, book
        self._is_main_process = accelerator.is_main_process
        self._names = SeriesNames()
        self._wandb_sinks: dict[object, WandbSink] = {}
        self.held: list[Record] = []

    def __call__(self, record: Record) -> None:
        accelerator = self._accelerator
        if not self._is_main_process:
            return
        if accelerator.log_with and not accelerator.trackers:
            self.held.append(record)
            return
        values, step = self._names.of(record), self._book.step_of(record)
        if not any(isinstance(tracker, _WANDB) for tracker in accelerator.trackers):
            accelerator.log(values, step)  # a subclass may override it
            return
        for tracker in accelerator.trackers:
            if not isinstance(tracker, _WANDB):
                tracker.log(values, step=step)
                continue
            # W&B drops a row whose step is behind its counter, which the script may move too.
            if tracker not in self._wandb_sinks:
                self._wandb_sinks[tracker] = WandbSink(tracker.run)
            self._wandb_sinks[tracker](record)

    def start(self, method: Method, /, *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        held, self.held = self.held, []
        for record in held:
            self(record)


class _LatestFiles:
    """The checkpoint files that no batch has followed, where no loader tells which is the last."""

    def __init__(self) -> None:
        self.batch = 0
        self.files: dict[Path, _rank_files.Saved] = {}

    def reach(self, batch: int) -> None:
        if batch > self.batch:
            self.batch, self.files = batch, {}

    def mark(self, *, epoch_is_over: bool) -> None:
        for path, saved in self.files.items():
            # A later checkpoint may have replaced this one.
            if path.exists() and _rank_files.read(path).logbook == saved.logbook:
                _rank_files.write(path, saved._replace(epoch_is_over=epoch_is_over))

    def stop_run(self) -> None:
        """A run that saves, leaves the epoch and stops without an error resumes in that epoch."""
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if error is None or isinstance(error, SystemExit):
            self.mark(epoch_is_over=False)
        self.files = {}


class _AttachedLogbook(UserLoopLogbook):
    """Follows one Accelerator, and wraps a few of its methods. It can be pickled."""

    def __init__(self, accelerator: Any, rules: Registry, **options: Any) -> None:
        self._accelerator, self._trackers = accelerator, _Trackers(accelerator, self)
        super().__init__(rules, publish=self._trackers, packages=["accelerate"], **options)
        self.is_attached = True
        self._is_accumulating = False
        self._accumulated = accelerator.step
        self._latest = _LatestFiles()
        wrap(accelerator, "init_trackers", self._trackers.start)
        wrap(accelerator, "end_training", self._end_training)
        wrap(accelerator, "save_state", self._save_state)
        wrap(accelerator, "load_state", partial(in_hook, self, "load_state_pre_hook"))
        accelerator.register_load_state_pre_hook(self._restore)

    def end_step(self, step: SupportsIndex | None = None) -> None:
        if self.is_training():
            accelerator = self._accelerator
            loader = accelerator.gradient_state.active_dataloader
            self._count_batch(loader is not None and loader.end_of_dataloader)
            self._latest.reach(self._batches)
            self._accumulated = accelerator.step
            self._is_accumulating = not accelerator.sync_gradients
            if self._is_accumulating:
                return
        super().end_step(step)

    def end_epoch(self, *, keep_step: bool = False, aside: bool = False) -> None:
        if self.is_training():
            keep_step |= self._is_accumulating
            if self._latest.files:
                self._latest.mark(epoch_is_over=True)
                atexit.register(self._latest.stop_run)
        super().end_epoch(keep_step=keep_step, aside=aside)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.is_attached = False
        self._latest.stop_run()
        held, self._trackers.held = self._trackers.held, []
        if held:
            key = printable(next(iter(held[0].values)))
            self.warn(
                f"`{key}` and all later values reached no tracker, because none was started."
                "\nCall accelerator.init_trackers(name)."
            )

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self.close()

    def _end_training(self, method: Method) -> None:
        try:
            self.close()
        finally:
            method()

    def _save_state(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`register_for_checkpointing` would make the checkpoint unloadable without hooklog."""
        folder = in_hook(self, "save_state_pre_hook", method, *args, **kwargs)
        gradients, in_batch = self._accelerator.gradient_state, self._awaits_end_step()
        if in_batch:
            self._leave_restored_epoch()
        saved = _rank_files.Saved(
            self.state_dict(),
            epoch_is_over=self._has_had_last_batch()
            or (in_batch and self.depth > 0 and gradients.end_of_dataloader),
            step_is_over=in_batch and gradients.sync_gradients,
        )
        path = _rank_files.own_file(folder, self._accelerator)
        _rank_files.remove_old(path)
        _rank_files.write(path, saved)
        if self.depth and self._batches and not (saved.epoch_is_over or gradients.in_dataloader):
            self._latest.reach(self._batches + in_batch)
            self._latest.files[path] = saved
        return folder

    def _awaits_end_step(self) -> bool:
        """Return whether a training batch has run since the last `end_step()`."""
        if not self.is_training():
            return False
        if self._accelerator.sync_gradients:
            return bool(self.pending("step"))
        return bool(self._accelerator.step != self._accumulated)

    def _restore(self, models: object, folder: str) -> None:
        # A run under way that loads its best weights must not send its steps back in time.
        if self._batches or not self.is_attached:
            return
        saved = _rank_files.read_for_rank(_rank_files.own_file(folder, self._accelerator), self)
        if saved is None:
            return
        self.load_state_dict(saved.logbook)
        if saved.step_is_over and not self.validator.registry.stages:  # or its hook ends it
            super().end_step()
        self._is_accumulating = bool(self.pending("step"))
        if saved.epoch_is_over:
            self._finish_restored_epoch()
