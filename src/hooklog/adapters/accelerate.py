"""A logbook for a loop that runs under Hugging Face Accelerate."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, SupportsIndex

from hooklog._core.extras import require
from hooklog._core.registry import Registry
from hooklog._core.text import printable
from hooklog._core.validator import OnViolation
from hooklog._logbook.book import Logbook
from hooklog._logbook.errors import InvalidLogError, LogbookStateError
from hooklog._logbook.record import Record, Sink
from hooklog._logbook.series_names import SeriesNames
from hooklog._logbook.timeline import TRAIN
from hooklog.adapters import _shared

__all__ = ["attach"]

_accelerate = require("accelerate", "accelerate", "1.1")
_FORMAT = 1


def attach(
    accelerator: Any,
    *,
    registry: Registry | None = None,
    on_violation: OnViolation = "raise",
    sinks: Iterable[Sink] = (),
) -> Logbook:
    """A logbook that delivers to the trackers of `accelerator`, and is saved with its state.

    Your loop opens the hooks and the epochs, and calls `end_step()` after each batch. While
    gradients accumulate, the step stays open. `end_training()` closes the logbook.
    """
    if not isinstance(accelerator, _accelerate.Accelerator):
        problem = f"attach() takes an Accelerator, not {type(accelerator)}."
        raise InvalidLogError(None, "accelerator", problem)
    if hasattr(accelerator, "_hooklog") and accelerator._hooklog.is_open:
        raise LogbookStateError("This Accelerator has a logbook already.\nKeep using that one.")
    accelerator._hooklog = attachment = _Attachment(accelerator, registry, on_violation, sinks)
    return attachment.book


class _Attachment:
    """Stands in for a few methods of one Accelerator and its logbook. It can be pickled."""

    def __init__(
        self,
        accelerator: Any,
        registry: Registry | None,
        on_violation: OnViolation,
        sinks: Iterable[Sink],
    ) -> None:
        self._accelerator = accelerator
        self._names = SeriesNames()
        self._held: list[Record] = []
        self._has_stepped = self._data_is_spent = False
        self.is_open = True
        self.book = _shared.open_logbook(
            "accelerate",
            registry,
            on_violation,
            sinks,
            publish=self._publish,
            packages=["accelerate"],
        )
        vars(self.book).update(end_step=self._end_step, close=self._close)
        for name in ("init_trackers", "end_training", "save_state", "load_state"):
            setattr(accelerator, name, getattr(self, f"_{name}"))
        accelerator.register_load_state_pre_hook(self._restore)

    def _native(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self._accelerator), name)(self._accelerator, *args, **kwargs)

    def _publish(self, record: Record) -> None:
        accelerator = self._accelerator
        if not self.is_open or not accelerator.is_main_process:
            return
        if accelerator.trackers or not accelerator.log_with:
            own_axis = record.level == "step" and record.stage != TRAIN
            accelerator.log(self._names.of(record), record.stage_step if own_axis else record.step)
        else:
            self._held.append(record)

    def _end_step(self, step: SupportsIndex | None = None) -> None:
        if _shared.stage_of(self.book) == TRAIN:
            self._has_stepped = True
            self._data_is_spent = self._accelerator.gradient_state.end_of_dataloader
            if not self._accelerator.sync_gradients:
                return
        Logbook.end_step(self.book, step)

    def _close(self) -> None:
        try:
            Logbook.close(self.book)
        finally:
            self.is_open = False
        held, self._held = self._held, []
        if held:
            key = printable(next(iter(held[0].values)))
            _shared.warn(
                self.book,
                f"`{key}` and all later values reached no tracker, because none was started."
                "\nCall accelerator.init_trackers(name).",
            )

    def _init_trackers(self, *args: Any, **kwargs: Any) -> None:
        self._native("init_trackers", *args, **kwargs)
        held, self._held = self._held, []
        for record in held:
            self._publish(record)

    def _end_training(self) -> None:
        try:
            self.book.close()
        finally:
            self._native("end_training")

    def _save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Each rank writes a file of its own, since many scripts save on the first rank alone.

        `register_for_checkpointing` would make the checkpoint unloadable without hooklog.
        """
        with self.book.hook("save_state_pre_hook"):
            folder = self._native("save_state", *args, **kwargs)
        saved = {
            "format": _FORMAT,
            "epoch_is_over": self._data_is_spent and _shared.depth_of(self.book) > 0,
            "logbook": self.book.state_dict(),
        }
        self._own_file(folder).write_text(json.dumps(saved), encoding="utf-8")
        return folder

    def _load_state(self, *args: Any, **kwargs: Any) -> Any:
        with self.book.hook("load_state_pre_hook"):
            return self._native("load_state", *args, **kwargs)

    def _restore(self, models: object, folder: str) -> None:
        # A run under way that loads its best weights must not send its steps back in time.
        if self._has_stepped or not self.is_open:
            return
        own = self._own_file(folder)
        paths = [own] if own.exists() else sorted(Path(folder).glob("hooklog_*_of_*.json"))
        if not paths:
            return
        over, states = zip(*map(_read, paths), strict=True)
        self.book.load_state_dict(
            states[0] if own.exists() else _shared.pooled(self.book, [*states])
        )
        if over[0]:  # the loop will go on with the next epoch, which must not inherit its values
            self.book.begin_epoch()
            self.book.end_epoch()

    def _own_file(self, folder: str) -> Path:
        rank, ranks = self._accelerator.process_index, self._accelerator.num_processes
        return Path(folder, f"hooklog_{rank}_of_{ranks}.json")


def _read(path: Path) -> tuple[bool, dict[str, Any]]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] == _FORMAT:
            return bool(saved["epoch_is_over"]), saved["logbook"]
        problem = f"it has format {saved['format']!r:.20}, and this hooklog reads {_FORMAT}"
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        problem = f"it is damaged ({type(error).__name__}: {error})"
    raise LogbookStateError(
        printable(f"Cannot resume the logbook from {path}: {problem}.")
        + "\nRemove the checkpoint's hooklog_*.json files to resume without its values."
    )
