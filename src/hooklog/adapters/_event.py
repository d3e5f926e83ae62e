"""Events whose handlers share one dictionary: Keras's `logs` and Ignite's `state.metrics`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, Literal, TypeVar

from hooklog import KeyConflictError, Reading, UnknownKeyError
from hooklog.integration import AdapterLogbook, printable

Handler = TypeVar("Handler")
Level = Literal["step", "epoch"]
# A handler, the key that it waits for, and the error that it raised for want of that key.
_Waiting = tuple[Handler, str, KeyError | None]


class EventLogbook(AdapterLogbook):
    """A logbook that a handler can read or save before its event has delivered the values.

    Attributes:
        event: The event under way, if there is one.
        was_loaded: Whether a state has been loaded that no run has taken up yet.
    """

    event: "Event[Any] | None" = None
    was_loaded = False

    def read(self, key: str, *, stage: str | None = None, stale_ok: bool = False) -> Reading:
        """As `Logbook.read`, counting what the event under way is about to deliver."""
        event = self.event
        if event is not None and key in event.pending and stage in (None, self.stage):
            if not event.awaits_ranks:
                position = event.level, self.stage, self.step_number, self.epoch_number
                return Reading(event.pending[key], *position)
            if not stale_ok:
                raise UnknownKeyError(key, (), stage)
        return super().read(key, stage=stage, stale_ok=stale_ok)

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """As `Logbook.state_dict`, without the values that this event delivers anyway."""
        level = None if self.event is None else self.event.level
        if level == "epoch" and (sync or not self.distributed):
            self.flush()
        state = super().state_dict()
        if level == "step":
            # The step ends on a copy, since later handlers may still log to it.
            with self.muted():
                super().load_state_dict(state)
                self.end_step(self.step_number)
                state = super().state_dict()
        return self.merge_states(self.gather(state)) if sync else state

    def load_state_dict(self, state_dict: Mapping[str, Any], *, discard: bool = False) -> None:
        """As `Logbook.load_state_dict`."""
        super().load_state_dict(state_dict, discard=discard)
        self.was_loaded = True


class Overlay:
    """The logbook's values in a framework's dictionary. They never replace one of its own.

    Args:
        book: The logbook, which reports a name that is taken.
        place: How messages name the dictionary.
    """

    def __init__(self, book: AdapterLogbook, place: str) -> None:
        self.values: dict[str, float] = {}
        self._book, self._place = book, place

    def write(self, target: dict[str, Any], values: Mapping[str, float]) -> None:
        """Put `values` into `target`. Doing so again finds those that a handler overwrote."""
        for key, value in values.items():
            while key in target and target[key] is not self.values.get(key):
                self.values.pop(key, None)
                self._report_conflict(key)
                key = f"hooklog_{key}"
            target[key] = self.values[key] = value

    def remove(self, target: dict[str, Any]) -> None:
        """Take out of `target` all that was written to it."""
        for key, value in self.values.items():
            if target.get(key) is value:
                del target[key]
        self.values.clear()

    def _report_conflict(self, key: str) -> None:
        name = printable(key)
        problem = f"`{name}` is logged through hooklog, and {self._place} has a `{name}` as well."
        error = KeyConflictError(
            key, "name", ("hooklog", self._place), f"{problem}\nGive one of them another name."
        )
        self._book.report(error, f"The logged one is delivered as `hooklog_{name}`.")


class Event(ABC, Generic[Handler]):
    """Calls the handlers of one hook in their order, each with the values logged before it.

    A handler leaves its place only if it cannot work there: it is a monitor that lacks its key, or
    it raises KeyError. It runs as soon as the key is there. Once it has failed, it waits untried.

    Attributes:
        shared: The dictionary that the handlers share.
        pending: This rank's values that the event is yet to deliver.
    """

    shared: dict[str, Any]

    def __init__(self, book: EventLogbook, level: Level) -> None:
        self.book, self.level = book, level
        self.pending: dict[str, float] = {}
        # By id, since Ignite's handlers are not hashable. Holding the handler keeps its id unique.
        self._late_keys: dict[int, tuple[Handler, str]] = {}

    @abstractmethod
    def call(self, handler: Handler, *, may_wait: bool) -> str | None:
        """Call `handler`. If it `may_wait` and is a monitor that lacks its key, return the key."""

    @abstractmethod
    def show(self, pending: dict[str, float]) -> None:
        """Write the delivered values, and then `pending`, to the shared dictionary."""

    def may_hold_error(self, key: str) -> bool:
        """Return whether a handler's error for want of `key` may wait for the later handlers."""
        return True

    def deliver(self) -> None:
        """End the step, or reduce the epoch."""
        if self.level == "step":
            self.book.end_step(self.book.step_number)
        else:
            self.book.flush()

    @property
    def awaits_ranks(self) -> bool:
        """Whether `pending` is only this rank's share of the values."""
        return self.level == "epoch" and self.book.distributed

    def expect_late(self, handler: Handler, key: str) -> None:
        """From the next event on, have `handler` wait for `key`."""
        self._late_keys[id(handler)] = handler, key

    def run(self, handlers: Iterable[Handler]) -> None:
        """Call `handlers`, and deliver what they log."""
        # A value that is there before the event begins is left over from an earlier one.
        self._stale = {key: self.shared.get(key) for _, key in self._late_keys.values()}
        waiting: list[_Waiting[Handler]] = []
        outer, self.book.event = self.book.event, self
        try:
            for handler in handlers:
                self._release(waiting)
                waiting += self._attempt(handler)
            if waiting:
                self._release(waiting)
            # Delivering may be a collective, so its place cannot depend on a rank's handlers.
            self.deliver()
            if waiting or self.awaits_ranks:
                self._finish(waiting)
            self.show({})
        finally:
            self.book.event, self.pending = outer, {}

    def _attempt(self, handler: Handler) -> list[_Waiting[Handler]]:
        """Call `handler`, or return its entry for the waiting list."""
        if (late := self._late_keys.get(id(handler))) and not self._has(late[1]):
            return [(*late, None)]
        try:
            key = self.call(handler, may_wait=True)
        except KeyError as error:
            key = error.key if isinstance(error, UnknownKeyError) else next(iter(error.args), None)
            if not isinstance(key, str) or key in self.shared or not self.may_hold_error(key):
                raise
            return [(handler, key, error)]
        return [] if key is None else [(handler, key, None)]

    def _release(self, waiting: list[_Waiting[Handler]]) -> None:
        """Show what has been logged, and call those of `waiting` whose keys have come."""
        self.pending = self.book.pending(self.level)
        # Ranks that decided on their own share of an epoch value would part ways.
        self.show({} if self.awaits_ranks else self.pending)
        for at, (handler, key, error) in enumerate(waiting):
            if self._has(key):
                if error is not None:
                    self.expect_late(handler, key)
                waiting[at : at + 1] = self._attempt(handler)
                self._release(waiting)
                break

    def _finish(self, waiting: list[_Waiting[Handler]]) -> None:
        """Call the handlers that still wait, with their keys or without."""
        self._release(waiting)
        for handler, _, error in waiting:
            if error is not None:
                raise error
            self.call(handler, may_wait=False)
        if self.awaits_ranks or self.book.pending(self.level):
            self.deliver()

    def _has(self, key: str) -> bool:
        is_stale = key in self._stale and self.shared.get(key) is self._stale[key]
        return key in self.shared and not is_stale


def changed(values: Mapping[str, float], seen: Mapping[str, Any]) -> dict[str, float]:
    """Return those of `values` that are not in `seen`, or were different there."""
    # Two NaNs are unequal, but have the same text.
    return {
        key: value
        for key, value in values.items()
        if key not in seen or (seen[key] != value and repr(seen[key]) != repr(value))
    }


def summary_keys(values: Mapping[str, float], taken: Iterable[str]) -> dict[str, float]:
    """Return `values`, with `summary_` before each name that is `taken`."""
    renamed, taken = {}, set(taken)
    for key, value in values.items():
        while key in taken or key in renamed:
            key = f"summary_{key}"
        renamed[key] = value
    return renamed


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Return a context in which `owner` has other attributes."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
