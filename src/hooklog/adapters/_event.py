"""Events whose handlers share one dictionary: Keras's `logs` and Ignite's `state.metrics`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

from hooklog import KeyConflictError, Reading, Registry, UnknownKeyError
from hooklog.integration import AdapterLogbook, Carrier, printable

Handler = TypeVar("Handler")
Level = Literal["step", "epoch"]

FLUSH_FIRST = "Call flush() on the logbook after logging it, on every rank."


class EventLogbook(AdapterLogbook):
    """A logbook that a handler can read or save before its event has delivered the values.

    Attributes:
        event: The end of a step or an epoch whose handlers are running, if there is one.
        all_ranks_save: Whether the handler that is running saves the logbook on every rank.
    """

    def __init__(self, rules: Registry, **options: Any) -> None:
        super().__init__(rules, **options)
        self.event: Event[Any] | None = None
        self.all_ranks_save = False
        self.carrier = Carrier(self)
        self.has_window = options.get("window") is not None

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
        """As `Logbook.state_dict`, without the values that the event under way delivers anyway."""
        event, sync = self.event, sync or self.all_ranks_save
        if event is not None and event.level == "step":
            return self.carrier.save(sync=sync, step="ended" if event.has_delivered else "over")
        if event is not None and not event.has_delivered and (sync or not self.distributed):
            self.flush()
        return self.carrier.save(sync=sync)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, discard: bool = False) -> None:
        """As `Logbook.load_state_dict`."""
        self.carrier.load(state_dict, discard=discard)


class Event(ABC, Generic[Handler]):
    """The end of a step or an epoch. It calls each handler once.

    Users' handlers run in their order, each with the values logged before it. Then the logbook
    delivers. The framework's monitors whose key was missing in their place run next, and its
    loggers last.

    Attributes:
        shared: The dictionary that the handlers share.
        place: How messages name that dictionary.
        shown: The logbook's values in it.
        delivered: Where the logbook's epoch values for this event arrive.
        pending: This rank's values that the event is yet to deliver.
        rest: The handlers whose place has not come yet.
        waiting: The monitors and checkpoints that have left their place.
    """

    shared: dict[str, Any]
    place: str

    def __init__(self, book: EventLogbook, level: Level, delivered: dict[str, float]) -> None:
        self.book, self.level, self.delivered = book, level, delivered
        self.shown: dict[str, float] = {}
        self.pending: dict[str, float] = {}
        self.rest: Iterator[Handler] = iter(())
        self.waiting: list[Handler] = []
        self.has_delivered = False

    @abstractmethod
    def call(self, handler: Handler) -> None:
        """Call `handler`."""

    @abstractmethod
    def name_of(self, handler: Handler) -> str:
        """Return the name by which the user knows `handler`."""

    @abstractmethod
    def is_logger(self, handler: Handler) -> bool:
        """Return whether `handler` is one of the framework's own loggers."""

    @abstractmethod
    def must_wait(self, handler: Handler) -> bool:
        """Return whether `handler` is a monitor or checkpoint of the framework that must wait."""

    @property
    def awaits_ranks(self) -> bool:
        """Whether `pending` is only this rank's share, on which ranks would decide differently."""
        return self.level == "epoch" and self.book.distributed

    def run(self, handlers: Iterable[Handler], *, ends_window: bool = False) -> None:
        """Call `handlers`, and deliver what they log. A step that `ends_window` cuts it short."""
        self.rest, self.waiting = iter(handlers), []
        self.has_delivered, self._ends_window = False, ends_window
        self._loggers: list[Handler] = []
        outer, self.book.event = self.book.event, self
        try:
            self.call_the_rest()
            for monitor in self.waiting:
                self.call(monitor)
        except BaseException:
            if self.level == "step" and not self.has_delivered:
                self.book.end_step(self.book.step_number)
            raise
        finally:
            self.book.event = outer
            # Also after an exception, since they would have written before it in their place.
            for logger in self._loggers:
                self.call(logger)

    def call_the_rest(self) -> None:
        """Go through the handlers whose place has not come yet, and then deliver."""
        for handler in self.rest:
            if self.is_logger(handler):
                self._loggers.append(handler)
                continue
            self.pending = self.book.pending(self.level)
            self.show(self.delivered if self.awaits_ranks else self.delivered | self.pending)
            if self.must_wait(handler):
                self.waiting.append(handler)
                continue
            try:
                self.call(handler)
            except KeyError as error:
                self._advise(error, handler)
                raise
        if not self.has_delivered:
            self._deliver()

    def show(self, values: Mapping[str, float]) -> None:
        """Put `values` into the shared dictionary. They never replace one of its own."""
        shared = self.shared
        for key, value in values.items():
            while key in shared and shared[key] is not self.shown.get(key):
                self.shown.pop(key, None)
                self._report_conflict(key)
                key = f"hooklog_{key}"
            shared[key] = self.shown[key] = value

    def hide(self) -> None:
        """Take the logbook's values out of the shared dictionary."""
        shared = self.shared
        for key, value in self.shown.items():
            if shared.get(key) is value:
                del shared[key]
        self.shown.clear()

    def _deliver(self) -> None:
        book = self.book
        self.has_delivered, self.pending = True, {}
        if self.level == "epoch":
            book.flush()  # ranks meet here once, whatever their handlers
            self.show(self.delivered)
            return
        book.end_step(book.step_number)
        if self._ends_window:
            book.end_window()
        self.hide()  # with a window, loggers do not get each step's values
        self.show(self.delivered | book.last_step())

    def _advise(self, error: KeyError, handler: Handler) -> None:
        """Add to the error of a handler that may have asked too early. It can have other causes."""
        key = error.key if isinstance(error, UnknownKeyError) else next(iter(error.args), None)
        is_missing = isinstance(key, str) and key not in self.shared
        if not is_missing or self.has_delivered or hasattr(error, "__notes__"):
            return
        later = list(self.rest)
        self.rest = iter(later)
        name = self.name_of(handler)
        if self.awaits_ranks and key in self.pending:
            problem, fix = f"`{name}` runs before `{key}` is reduced over the ranks.", FLUSH_FIRST
        elif not all(map(self.is_logger, later)):
            problem = f"`{key}` is not in {self.place} when `{name}` runs."
            fix = f"If it is logged later in this hook, move `{name}` after the code that logs it."
        else:
            return
        advice = f"{printable(problem)}\n{printable(fix)}"
        if sys.version_info >= (3, 11):
            error.add_note(advice)
        else:
            error.args += (advice,)

    def _report_conflict(self, key: str) -> None:
        name = printable(key)
        problem = f"`{name}` is logged through hooklog, and {self.place} has a `{name}` as well."
        error = KeyConflictError(
            key, "name", ("hooklog", self.place), f"{problem}\nGive one of them another name."
        )
        self.book.report(error, f"The logged one is delivered as `hooklog_{name}`.")


def summary_keys(values: Mapping[str, float], taken: Iterable[str]) -> dict[str, float]:
    """Return `values`, with `summary_` before each name that is `taken`."""
    renamed, taken = {}, set(taken)
    for key, value in values.items():
        while key in taken or key in renamed:
            key = f"summary_{key}"
        renamed[key] = value
    return renamed
