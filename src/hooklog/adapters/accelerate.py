"""A logbook for a loop that runs under Hugging Face Accelerate."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, SupportsIndex

from hooklog import InvalidLogError, Logbook, LogbookStateError, Record, Registry, Sink
from hooklog.adapters import _rank_files
from hooklog.integration import AdapterLogbook, OnViolation, SeriesNames, printable, require
from hooklog.sinks import WandbSink

__all__ = ["attach"]

_accelerate = require("accelerate", "accelerate", "1.1")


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

    def __init__(self, accelerator: Any, book: AdapterLogbook) -> None:
        self._accelerator, self._book = accelerator, book
        self._names = SeriesNames()
        self._wandb: tuple[object, WandbSink] | None = None
        self.held: list[Record] = []

    def __call__(self, record: Record) -> None:
        accelerator = self._accelerator
        if not accelerator.is_main_process:
            return
        if accelerator.log_with and not accelerator.trackers:
            self.held.append(record)
            return
        is_evaluation_step = record.level == "step" and not self._book.is_training(record.stage)
        values, step = (
            self._names.of(record),
            record.stage_step if is_evaluation_step else record.step,
        )
        wandb = _accelerate.tracking.WandBTracker
        if not any(isinstance(tracker, wandb) for tracker in accelerator.trackers):
            accelerator.log(values, step)  # which a subclass may override
            return
        for tracker in accelerator.trackers:
            if isinstance(tracker, wandb):
                self._sink_for(tracker.run)(record)
            else:
                tracker.log(values, step=step)

    def release(self) -> None:
        held, self.held = self.held, []
        for record in held:
            self(record)

    def _sink_for(self, run: Any) -> WandbSink:
        """W&B drops a row whose step is behind its counter, which the script may move too."""
        if self._wandb is None or self._wandb[0] is not run:
            self._wandb = run, WandbSink(run)
        return self._wandb[1]


class _AttachedLogbook(AdapterLogbook):
    """Follows one Accelerator, and stands in for a few of its methods. It can be pickled."""

    def __init__(self, accelerator: Any, rules: Registry, **options: Any) -> None:
        self._accelerator, self._trackers = accelerator, _Trackers(accelerator, self)
        super().__init__(rules, publish=self._trackers, packages=["accelerate"], **options)
        self.is_attached = True
        self._has_stepped = self._is_accumulating = False
        # Only a prepared loader tells whether a batch is its epoch's last. Otherwise it is None.
        self._is_last_batch: bool | None = None
        self._latest_files: dict[Path, _rank_files.Saved] = {}
        self._files_in_step: dict[Path, _rank_files.Saved] = {}
        self._batch_count = accelerator.step
        self._restored_epoch: int | None = None
        for name in ("init_trackers", "end_training", "save_state", "load_state"):
            setattr(accelerator, name, getattr(self, f"_{name}"))
        accelerator.register_load_state_pre_hook(self._restore)

    def end_step(self, step: SupportsIndex | None = None) -> None:
        if self.is_training():
            self._has_stepped = True
            self._is_last_batch = self._loader_is_spent()
            self._is_accumulating = not self._accelerator.sync_gradients
            self._batch_count = self._accelerator.step
            self._latest_files, self._files_in_step = self._files_in_step, {}
            if self._is_accumulating:
                return
        super().end_step(step)

    def end_epoch(self, *, keep_step: bool = False) -> None:
        if not self.is_training():
            return super().end_epoch(keep_step=keep_step)
        # No batch has followed these checkpoints, so a run that resumes starts the next epoch.
        for path, saved in self._latest_files.items():
            if self._is_last_batch is None and path.exists():
                _rank_files.write(path, saved._replace(epoch_is_over=True))
        self._latest_files, self._is_last_batch = {}, None
        # A resumed loop may enter the finished epoch again, only to skip all its batches.
        if not self._has_stepped:
            self.move_to(epoch=self._restored_epoch)
        self._restored_epoch = None
        return super().end_epoch(keep_step=keep_step or self._is_accumulating)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.is_attached = False
        held, self._trackers.held = self._trackers.held, []
        if held:
            key = printable(next(iter(held[0].values)))
            self.warn(
                f"`{key}` and all later values reached no tracker, because none was started."
                "\nCall accelerator.init_trackers(name)."
            )

    def _loader_is_spent(self) -> bool | None:
        state = self._accelerator.gradient_state
        return state.end_of_dataloader if state.in_dataloader else None

    def _awaits_end_step(self) -> bool:
        """Whether a training batch has run since the last `end_step()`."""
        if not self.is_training():
            return False
        if self._accelerator.sync_gradients:
            return bool(self.pending("step"))
        return bool(self._accelerator.step != self._batch_count)

    def _native(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self._accelerator), name)(self._accelerator, *args, **kwargs)

    def _init_trackers(self, *args: Any, **kwargs: Any) -> None:
        self._native("init_trackers", *args, **kwargs)
        self._trackers.release()

    def _end_training(self) -> None:
        try:
            self.close()
        finally:
            self._native("end_training")

    def _save_state(self, *args: Any, **kwargs: Any) -> Any:
        """`register_for_checkpointing` would make the checkpoint unloadable without hooklog."""
        with self.hook("save_state_pre_hook"):
            folder = self._native("save_state", *args, **kwargs)
        in_batch = self._awaits_end_step()
        step_is_over = in_batch and self._accelerator.sync_gradients
        is_last = self._loader_is_spent() if in_batch else self._is_last_batch
        saved = _rank_files.Saved(self.state_dict(), bool(is_last and self.depth), step_is_over)
        path = _rank_files.own_file(folder, self._accelerator)
        _rank_files.write(path, saved)
        if self.depth and self._has_stepped:
            (self._files_in_step if in_batch else self._latest_files)[path] = saved
        return folder

    def _load_state(self, *args: Any, **kwargs: Any) -> Any:
        with self.hook("load_state_pre_hook"):
            return self._native("load_state", *args, **kwargs)

    def _restore(self, models: object, folder: str) -> None:
        # A run under way that loads its best weights must not send its steps back in time.
        if self._has_stepped or not self.is_attached:
            return
        saved = _rank_files.read(_rank_files.own_file(folder, self._accelerator), self)
        if saved is None:
            return
        self.load_state_dict(saved.logbook)
        if saved.step_is_over and not self.validator.registry.stages:  # or its hook ends it
            super().end_step()
        self._is_accumulating = bool(self.pending("step"))
        if saved.epoch_is_over:  # the next epoch must not inherit this one's values
            if not (self.depth and self.validator.registry.stages):  # or the state reopened it
                self.begin_epoch()
            self._restored_epoch = self.epoch_number
            super().end_epoch(keep_step=self._is_accumulating)
