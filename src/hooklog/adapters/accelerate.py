"""A logbook for a loop that runs under Hugging Face Accelerate."""

from collections.abc import Iterable
from functools import partial
from typing import Any, SupportsIndex

from hooklog import InvalidLogError, Logbook, LogbookStateError, Record, Registry, Sink
from hooklog.adapters import _rank_files
from hooklog.adapters._patching import Method, in_hook, wrap
from hooklog.adapters._user_loop import LoopLogbook
from hooklog.integration import OnViolation, SeriesNames, printable, require
from hooklog.sinks import WandbSink

__all__ = ["attach"]

_accelerate = require("accelerate", "accelerate", "1.1")

from hooklog.adapters._padding import tell_of_repeats  # noqa: E402


def attach(
    accelerator: Any,
    *,
    registry: Registry | None = None,
    on_violation: OnViolation = "raise",
    sinks: Iterable[Sink] = (),
    group: Any = None,
    window: int | None = None,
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
        window: Reduce step values over this many of the optimizer's steps, into one record.

    Returns:
        The logbook, which `accelerator.end_training()` closes.

    Raises:
        InvalidLogError: `accelerator` is not an `Accelerator`, or `window` not a positive integer.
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
    book = _AcceleratorLogbook(
        accelerator, rules, on_violation=on_violation, sinks=sinks, group=group, window=window
    )
    accelerator._hooklog = book
    return book


class _AcceleratorLogbook(LoopLogbook):
    """Follows one Accelerator, and wraps a few of its methods. It can be pickled."""

    def __init__(self, accelerator: Any, rules: Registry, **options: Any) -> None:
        super().__init__(rules, packages=["accelerate"], **options)
        self.is_attached = True
        self._accelerator = accelerator
        self._is_main_process = accelerator.is_main_process
        self._names = SeriesNames()
        self._held: list[Record] = []  # until the trackers have started
        self._has_trained = False
        self._last_ended_batch = accelerator.step  # which counts the batches of an accumulation
        wrap(accelerator, "init_trackers", self._init_trackers)
        wrap(accelerator, "end_training", self._end_training)
        wrap(accelerator, "save_state", self._save_state)
        wrap(accelerator, "load_state", partial(in_hook, self, "load_state_pre_hook"))
        wrap(accelerator, "prepare_data_loader", self._prepare_loader)
        accelerator.register_load_state_pre_hook(self._restore)
        for loader in accelerator._dataloaders:  # the only private name of Accelerate's in use
            self._watch(loader)
        self._wandb_sinks()  # they watch the script's `define_metric` from now on

    def process_count(self) -> int:
        return int(self._accelerator.num_processes)

    def loader_is_at_end(self) -> bool | None:
        loader = self._accelerator.gradient_state.active_dataloader
        return None if loader is None else loader.end_of_dataloader

    def is_accumulating(self) -> bool:
        return not self._accelerator.sync_gradients

    def awaits_end_step(self) -> bool:
        if self.is_accumulating():
            return bool(self._accelerator.step != self._last_ended_batch)
        return super().awaits_end_step()

    def end_step(self, step: SupportsIndex | None = None) -> None:
        if self.is_training():
            self._has_trained = True
            self._last_ended_batch = self._accelerator.step
        super().end_step(step)

    def after_close(self) -> None:
        self.is_attached = False
        held, self._held = self._held, []
        if held:
            key = printable(next(iter(held[0].values)))
            self.warn(
                f"`{key}` and all later values reached no tracker, because none was started."
                "\nCall accelerator.init_trackers(name)."
            )

    def publish(self, record: Record) -> None:
        accelerator = self._accelerator
        if not self._is_main_process:
            return
        if accelerator.log_with and not accelerator.trackers:
            self._held.append(record)
            return
        values = self._names.of(record)
        step = self.step_of(record)
        wandb_sinks = self._wandb_sinks()
        if not wandb_sinks:
            accelerator.log(values, step)  # a subclass may override it
            return
        for tracker in accelerator.trackers:
            if tracker in wandb_sinks:
                wandb_sinks[tracker](record)
            else:
                tracker.log(values, step=step)

    def _wandb_sinks(self) -> dict[object, WandbSink]:
        """Return a sink for each W&B tracker, whose own `log` would drop rows at a late step."""
        if not self._is_main_process:
            return {}
        return {
            tracker: WandbSink(tracker.run)
            for tracker in self._accelerator.trackers
            if isinstance(tracker, _accelerate.tracking.WandBTracker)
        }

    def _init_trackers(self, method: Method, /, *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        self._wandb_sinks()  # they watch the script's `define_metric` from now on
        held, self._held = self._held, []
        for record in held:
            self.publish(record)

    def _end_training(self, method: Method) -> None:
        try:
            self.close()
        finally:
            method()

    def _prepare_loader(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        return self._watch(method(*args, **kwargs))

    def _watch(self, loader: Any) -> Any:
        if hasattr(type(loader), "begin"):  # XLA's wrapper has none
            loader.begin = _Begin(self, loader)
        return loader

    def _save_state(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`register_for_checkpointing` would make the checkpoint unloadable without hooklog."""
        folder = in_hook(self, "save_state_pre_hook", method, *args, **kwargs)
        _rank_files.write_for_rank(folder, self._accelerator, self.state_dict())
        return folder

    def _restore(self, models: object, folder: str) -> None:
        # A run under way that loads its best weights must not send its steps back in time.
        if self._has_trained or not self.is_attached:
            return
        saved = _rank_files.read_for_rank(folder, self._accelerator, self)
        if saved is None:
            return
        state = saved.logbook
        # Releases up to 0.2.0 saved a step that was over without counting it.
        must_count = saved.step_is_over and not self.validator.registry.stages  # or its hook does
        if must_count:
            Logbook.load_state_dict(self, state)
            Logbook.end_step(self)
            state = Logbook.state_dict(self)
        self.load_state_dict(state | {"epoch_is_over": saved.epoch_is_over}, discard=must_count)


class _Begin:
    """Stands in for the method that a prepared loader calls before its first batch."""

    def __init__(self, book: LoopLogbook, loader: Any) -> None:
        self._book = book
        self._loader = loader

    def __call__(self) -> None:
        type(self._loader).begin(self._loader)
        if not self._book.is_training():
            tell_of_repeats(self._book, self._loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader must not take the logbook along."""
        return partial, (type(self._loader).begin, self._loader)
