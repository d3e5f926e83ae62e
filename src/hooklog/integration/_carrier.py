"""Carries a logbook through a framework's checkpoint."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from hooklog._core.text import printable
from hooklog._logbook.book import Logbook
from hooklog._logbook.record import Record
from hooklog._logbook.save import state_format
from hooklog._logbook.save.state import Snapshot, save
from hooklog.integration._logbook import AdapterLogbook

_KEY = "adapter"


class _Extras(BaseModel, defer_build=True):
    """What a carrier adds to the logbook's state."""

    notes: dict[str, Any] = {}
    hook: str | None = None  # the hook that saved, whose rest a resumed run skips
    logged: list[str] = []  # the epoch keys that had their value of that moment


class Carrier:
    """Saves a logbook's state for a framework's checkpoint, and goes on from it.

    The framework decides where a resumed run goes on, and the adapter tells the carrier. Then each
    step counts once, and nothing runs again for hooklog's sake.

    Args:
        book: The logbook. Its own `state_dict` and `load_state_dict` may call the carrier.

    Attributes:
        is_loaded: True from `load` until `resume`.
        dropped_stages: The evaluations that were under way in the loaded state, and had values.
    """

    def __init__(self, book: AdapterLogbook) -> None:
        self._book = book
        self.is_loaded = False
        self.dropped_stages: list[str] = []
        self._snapshot: Snapshot | None = None
        self._extras = _Extras()
        self._open_stage: str | None = None
        self._skipped: set[str] = set()
        self._repeated: set[str] = set()

    @property
    def was_in_epoch(self) -> bool:
        """Whether a training epoch was open in the loaded state."""
        return self._open_stage is not None

    def mark(self) -> None:
        """Note that a batch begins, which a resumed run repeats if it is saved before its end."""
        with self._book._aggregator.lock:
            self._snapshot = Snapshot(self._book._aggregator.timeline)

    def save(
        self,
        *,
        sync: bool,
        step: Literal["open", "over", "ended", "repeated"] = "open",
        notes: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Return the state as plain data, with the keys of `Logbook.state_dict`.

        Args:
            sync: Whether all ranks are here. If not, the state has this rank's values alone.
            step: What a resumed run does with the step under way. It goes on with an `"open"` one,
                if there is any. One that is `"over"` is counted, and its record is left to this
                run. A `"repeated"` batch runs again, so all since `mark` is left out. An
                `"ended"` one has been delivered, and its hook has nothing more to log.
            notes: The adapter's own data, which JSON must be able to hold.
        """
        book = self._book
        state = save(book._aggregator, sync, self._snapshot if step == "repeated" else None)
        extras = _Extras(notes=dict(notes or {}), logged=self._logged_just_now(state))
        if step in ("open", "over") and book.is_training():
            extras.hook = book.validator.current
        for stage in state["stages"].values():
            if loop := stage["loop"]:  # over `steps`, whose step and epoch the carrier ends instead
                batches = 0 if loop["step_is_over"] else loop["batches"]
                loop.update(batches=batches, step_is_over=False, epoch_is_over=False)
                if batches:
                    step = "open"
        if step == "over":
            self._count_step(state)
        return state_format.pack({**state, _KEY: extras.model_dump()})

    def load(self, saved: Mapping[str, Any], *, discard: bool = False) -> dict[str, Any]:
        """Load what `save` or a logbook's `state_dict` returned, and return the notes.

        An evaluation that was under way is left out, so that it cannot join the next one.

        Args:
            saved: The state.
            discard: As for `Logbook.load_state_dict`.

        Raises:
            LogbookStateError: As for `Logbook.load_state_dict`.
        """
        plain = state_format.unpack(saved)
        state = state_format.validate(plain)
        try:
            extras = _Extras.model_validate(plain.get(_KEY, {}))
        except ValidationError as error:
            raise state_format.damaged(f"At {_KEY}: {error.errors()[0]['msg']}") from None
        open_stage = None
        dropped = []
        for name, stage in state["stages"].items():
            for epoch in stage["epochs"]:
                if epoch["open"] and self._is_training(name, stage):
                    open_stage = name
                elif epoch["open"]:
                    if epoch["epoch"] or epoch["metrics"]:
                        dropped.append(name)
                    epoch.clear()
                    epoch.update(state_format.EMPTY_EPOCH)
                    stage["loop"] = None
        Logbook.load_state_dict(self._book, state_format.pack(state), discard=discard)
        self.is_loaded = True
        self.dropped_stages = dropped
        self._extras = extras
        self._open_stage = open_stage
        self._snapshot = None
        return extras.notes

    def resume(
        self,
        *,
        epoch_is_over: bool = False,
        keep_step: bool = False,
        skipped: Iterable[str] = (),
        repeated: Iterable[str] = (),
    ) -> None:
        """Go on where the framework does. Without a loaded state, do nothing.

        Args:
            epoch_is_over: The framework will never end the saved epoch, so its values are
                delivered now. All ranks must say the same.
            keep_step: Its unfinished step or window goes on in the next epoch.
            skipped: The hooks that the framework skips for the saved step or epoch, besides the
                rest of the one that saved. If one logs an epoch value, a warning says so, once.
            repeated: The hooks that it fires again. See `counted_once`.
        """
        if not self.is_loaded:
            return
        book = self._book
        self.is_loaded = False
        self._repeated = set(repeated)
        self._skipped = set()
        if epoch_is_over and self._open_stage is not None:
            if book.depth and book._aggregator.timeline.current.by_hand:
                book.flush()  # the loop has begun the next one already
            else:
                if not book.depth:
                    book.begin_epoch(self._open_stage)
                book.end_epoch(keep_step=keep_step, aside=True)
        self._skipped = {*skipped, self._extras.hook or ""} - self._repeated - {""}
        publishers = book._aggregator.delivery.publishers
        if self._skipped and self._tell_of_missing not in publishers:
            publishers.append(self._tell_of_missing)

    def counted_once(self, hook: str) -> AbstractContextManager[None]:
        """Return a context to enter inside each `hook`.

        When a `repeated` hook first fires, it drops the keys that the state has counted.
        """
        if hook not in self._repeated:
            return nullcontext()
        self._repeated.remove(hook)
        return self._book.forget_repeats(hook)

    def _is_training(self, name: str, stage: dict[str, Any]) -> bool:
        declared: bool | None = stage["training"]
        return self._book.is_training(name) if declared is None else declared

    def _count_step(self, state: dict[str, Any]) -> None:
        """Make `state` what it will be once the training step under way has ended."""
        stages = [
            stage for name, stage in state["stages"].items() if self._is_training(name, stage)
        ]
        epochs = [(stage, epoch) for stage in stages for epoch in stage["epochs"]]
        if not epochs:
            return
        stage, epoch = max(epochs, key=lambda pair: (pair[1]["open"], pair[1]["depth"]))
        for owner in (state, stage):
            _, following = owner["steps"]
            owner["steps"] = [following, following + 1]
        epoch["steps"] += 1
        epoch["window_steps"] += 1
        if epoch["window_steps"] >= (self._book._aggregator.router.window or 1):
            epoch.update(window_steps=0, step=[])
        if epoch["hooks"]:
            epoch["hooks"]["interrupted"] = []

    def _logged_just_now(self, state: dict[str, Any]) -> list[str]:
        """Return the epoch keys that have got a value, or were delivered, at the present step."""
        now, _ = state["steps"]
        readings = state["readings"]
        keys = [key for key, _, level, _, step, _ in readings if level == "epoch" and step == now]
        return keys + self._book._aggregator.timeline.current.keys_of_this_step("epoch")

    def _tell_of_missing(self, record: Record) -> None:
        """Warn once a skipped hook logs an epoch value: only that shows that one is missing."""
        # Keys do not tell a hook from those that may log its keys too.
        if record.level != "epoch" or self._book.validator.current in self._book._intake.same_hook:
            return
        keys = self._book._aggregator.timeline.stage(record.stage).keys
        for key in record.values:
            spec = keys.find(key)
            if spec and spec.hook in self._skipped and key not in self._extras.logged:
                self._skipped = set()
                self._book.warn(
                    printable(f"The checkpoint was saved before `{spec.hook}` could log `{key}`")
                    + ", and a resumed run skips that call, so one value may be missing.\n"
                    "Log it in an earlier hook, or save the checkpoint later."
                )
