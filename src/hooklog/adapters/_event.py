"""Events whose handlers share one dictionary: Keras's `logs` and Ignite's `state.metrics`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Literal, SupportsIndex, TypeVar

from hooklog import KeyConflictError, Reading, UnknownKeyError
from hooklog.integration import AdapterLogbook, printable

Handler = TypeVar("Handler")
Level = Literal["step", "epoch"]
# A handler, the key that it waits for, and the error that it raised for want of that key.
_Waiting = tuple[Handler, str, KeyError | None]


class EventLogbook(AdapterLogbook):
    """A logbook that a handler can read or save before its event has delivered the values.

    Attributes:
        event_level: The level of the event under way, or None between events.
        preview: What that event is about to deliver.
        step_number: The step that the framework stands at.
        was_loaded: Whether a state has been loaded that no run has taken up yet.
    """

    event_level: Level | None = None
    preview: Mapping[str, float] = {}
    step_number = 0
    was_loaded = False

    def move_to(
        self, step: SupportsIndex | None = None, epoch: SupportsIndex | None = None
    ) -> None:
        """As `Logbook.move_to`."""
        super().move_to(step, epoch)
        self.step_number = self.step_number if step is None else int(step)

    def read(self, key: str, *, stage: str | None = None, stale_ok: bool = False) -> Reading:
        """As `Logbook.read`, counting what the event under way is about to deliver."""
        if self.event_level and key in self.preview and stage in (None, self.stage):
            if not self.awaits_ranks:
                position = self.event_level, self.stage, self.step_number, self.epoch_number
                return Reading(self.preview[key], *position)
            if not stale_ok:
                raise UnknownKeyError(key, (), stage)
        return super().read(key, stage=stage, stale_ok=stale_ok)

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """As `Logbook.state_dict`, without the values that this event delivers anyway."""
        if self.event_level == "epoch" and (sync or not self.awaits_ranks):
            self.flush()
        state = super().state_dict()
        if self.event_level == "step":
            # On a copy, since later handlers may still log to this step.
            with self.muted():
                super().load_state_dict(state)
                self.end_step(self.step_number)
                state = super().state_dict()
        return self.merge_states(self.gather(state)) if sync else state

    def load_state_dict(self, state_dict: Mapping[str, Any], *, discard: bool = False) -> None:
        """As `Logbook.load_state_dict`."""
        super().load_state_dict(state_dict, discard=discard)
        self.was_loaded = True

    @property
    def awaits_ranks(self) -> bool:
        """Whether `preview` is only this rank's share of the values."""
        return self.event_level == "epoch" and self.distributed


class Overlay:
    """The logbook's values in a framework's dictionary. They never replace one of its own."""

    def __init__(self, book: AdapterLogbook, place: str) -> None:
        self.values: dict[str, float] = {}
        self._book, self._place = book, place
        self._summary_keys: dict[str, str] = {}

    def write(self, target: dict[str, Any], values: Mapping[str, float]) -> None:
        """Put `values` into `target`. Doing so again finds those that a handler overwrote."""
        for key, value in values.items():
            while key in target and target[key] is not self.values.get(key):
                self.values.pop(key, None)
                self._report_conflict(key)
                key = f"hooklog_{key}"
            target[key] = self.values[key] = value

    def write_summaries(self, target: dict[str, Any], values: Mapping[str, float]) -> None:
        """Put `values` into `target`, with a prefix for a name that is taken."""
        for name, value in values.items():
            key = self._summary_keys.get(name, name)
            while key in target and name not in self._summary_keys:
                key = f"summary_{key}"
            self._summary_keys[name] = key
            target[key] = self.values[key] = value

    def remove(self, target: dict[str, Any]) -> None:
        """Take out of `target` all that was written to it."""
        for key, value in self.values.items():
            if target.get(key) is value:
                del target[key]
        self.values.clear()
        self._summary_keys.clear()

    def _report_conflict(self, key: str) -> None:
        name = printable(key)
        problem = f"`{name}` is logged through hooklog, and {self._place} has a `{name}` as well."
        error = KeyConflictError(
            key, "name", ("hooklog", self._place), f"{problem}\nGive one of them another name."
        )
        self._book.report(error, f"The logged one is delivered as `hooklog_{name}`.")


class Event(ABC, Generic[Handler]):
    """Calls the handlers of one hook in their order, each with the values logged before it.

    A handler leaves its place only if it cannot work there: `missing_key` says so beforehand, or
    it raises KeyError. It then runs as soon as its key is there.
    """

    def __init__(self, book: EventLogbook, level: Level) -> None:
        self.book, self.level = book, level
        # By id, since Ignite's handlers are not hashable. Holding the handler keeps its id unique.
        self._waited: dict[int, tuple[Handler, str]] = {}

    @property
    @abstractmethod
    def shared(self) -> dict[str, Any]:
        """The dictionary that the handlers share."""

    @abstractmethod
    def call(self, handler: Handler) -> None:
        """Call `handler` as the framework would."""

    @abstractmethod
    def missing_key(self, handler: Handler) -> str | None:
        """Return a key that one of the framework's monitors is set to read, and would not find."""

    @abstractmethod
    def show(self, pending: dict[str, float]) -> None:
        """Write the delivered values, and then `pending`, to the shared dictionary."""

    def run(self, handlers: Iterable[Handler]) -> None:
        """Call `handlers`, and deliver what they log."""
        # A value that is there before the event begins is left over from an earlier one.
        self._stale = {key: self.shared.get(key) for _, key in self._waited.values()}
        waiting: list[_Waiting[Handler]] = []
        outer_level, self.book.event_level = self.book.event_level, self.level
        try:
            for handler in handlers:
                self._release(waiting)
                if blocked := self._attempt(handler):
                    waiting.append((handler, *blocked))
            if had_waiting := bool(waiting):
                self._release(waiting)
            # Delivering may be a collective, so its place cannot depend on a rank's handlers.
            self._deliver()
            self._release(waiting)
            for handler, _, error in waiting:
                if error is not None:
                    raise error
                self.call(handler)
            if self.level == "epoch" or (had_waiting and self.book.pending("step")):
                self._deliver()
                self.show({})
        finally:
            self.book.event_level, self.book.preview = outer_level, {}

    def _deliver(self) -> None:
        if self.level == "step":
            self.book.end_step(self.book.step_number)
        else:
            self.book.flush()

    def _attempt(self, handler: Handler) -> tuple[str, KeyError | None] | None:
        """Call `handler`, or return the key that it has to wait for."""
        key = self.missing_key(handler)
        if key is None and id(handler) in self._waited:
            key = self._waited[id(handler)][1]
            key = None if self._has(key) else key
        if key is not None:
            return key, None
        try:
            self.call(handler)
        except KeyError as error:
            key = error.key if isinstance(error, UnknownKeyError) else next(iter(error.args), None)
            if not isinstance(key, str) or key in self.shared:
                raise
            return key, error
        return None

    def _release(self, waiting: list[_Waiting[Handler]]) -> None:
        """Show what has been logged, and call those of `waiting` whose keys have come."""
        self._refresh()
        at = next((at for at, (_, key, _) in enumerate(waiting) if self._has(key)), None)
        if at is not None:
            handler, key, _ = waiting.pop(at)
            self._waited[id(handler)] = handler, key
            if blocked := self._attempt(handler):
                waiting.insert(at, (handler, *blocked))
            self._release(waiting)

    def _has(self, key: str) -> bool:
        return key in self.shared and (
            key not in self._stale or self.shared[key] is not self._stale[key]
        )

    def _refresh(self) -> None:
        self.book.preview = self.book.pending(self.level)
        # Ranks that decided on their own share of an epoch value would part ways.
        self.show({} if self.book.awaits_ranks else self.book.preview)


def changed(values: Mapping[str, float], seen: Mapping[str, Any]) -> dict[str, float]:
    """Return those of `values` that are not in `seen`, or were different there."""
    # Compared as text, so that NaN equals NaN.
    return {key: value for key, value in values.items() if repr(seen.get(key)) != repr(value)}
