"""The end of a step or an epoch, in a framework whose handlers share one dictionary of values.

That dictionary is `logs` in Keras and `state.metrics` in Ignite. Any handler may log, and any may
read, so the order of the calls matters. An `EndEvent` calls each handler once, in four phases:

1. The handlers run in their order. Before each, what has been logged is put into the dictionary.
   The framework's loggers are left out, and so is a monitor of its own whose key is missing.
2. The logbook delivers: it ends the step, or reduces the epoch's values over the ranks.
3. The monitors that were postponed run.
4. The loggers run.

`SharedLogs` keeps the logbook's entries in the dictionary apart from the framework's. An
`EventLogbook` can be read and saved during phase 1, before it has delivered.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from hooklog import KeyConflictError, Reading, Registry, UnknownKeyError
from hooklog.integration import AdapterLogbook, Carrier, printable

Handler = TypeVar("Handler")
Level = Literal["step", "epoch"]

FLUSH_FIRST = "Call flush() on the logbook after logging it, on every rank."


class EventLogbook(AdapterLogbook):
    """A logbook that a handler can read or save before its event has delivered the values.

    Attributes:
        event: The event that is calling its handlers, if there is one.
        all_ranks_save: Whether the handler that is running saves the logbook on every rank.
    """

    def __init__(self, rules: Registry, **options: Any) -> None:
        super().__init__(rules, **options)
        self.event: EndEvent[Any] | None = None
        self.all_ranks_save = False
        self.carrier = Carrier(self)
        self.has_window = options.get("window") is not None

    def read(self, key: str, *, stage: str | None = None, stale_ok: bool = False) -> Reading:
        """As `Logbook.read`, counting what the event under way is about to deliver."""
        event = self.event
        if event is not None and key in event.pending and stage in (None, self.stage):
            if not event.needs_other_ranks:
                value = event.pending[key]
                return Reading(value, event.level, self.stage, self.step_number, self.epoch_number)
            if not stale_ok:
                raise UnknownKeyError(key, (), stage)
        return super().read(key, stage=stage, stale_ok=stale_ok)

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """As `Logbook.state_dict`, without the values that the event under way delivers anyway."""
        sync = sync or self.all_ranks_save
        event = self.event
        if event is None:
            return self.carrier.save(sync=sync)
        if event.level == "step":
            return self.carrier.save(sync=sync, step="ended" if event.has_delivered else "over")
        can_reduce = sync or not self.distributed
        if can_reduce and not event.has_delivered:
            self.flush()
        return self.carrier.save(sync=sync)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, discard: bool = False) -> None:
        """As `Logbook.load_state_dict`."""
        self.carrier.load(state_dict, discard=discard)


@dataclass
class SharedLogs:
    """Adds a logbook's values to the dictionary that handlers share, and takes them out again.

    Attributes:
        name: What messages call the dictionary.
        get: Returns the dictionary. Ignite replaces it from time to time.
        added: The logbook's entries in it.
    """

    book: EventLogbook
    name: str
    get: Callable[[], dict[str, Any]]
    added: dict[str, float] = field(default_factory=dict)

    def add(self, values: Mapping[str, float]) -> None:
        """Add or update the logbook's entries. A key that someone else has set is a conflict."""
        logs = self.get()
        for key, value in values.items():
            while key in logs and logs[key] is not self.added.get(key):
                self.added.pop(key, None)
                name = printable(key)
                message = (
                    f"`{name}` is logged through hooklog, and {self.name} has a `{name}` as well.\n"
                    "Give one of them another name."
                )
                error = KeyConflictError(key, "name", ("hooklog", self.name), message)
                self.book.report(error, f"The logged one is delivered as `hooklog_{name}`.")
                key = f"hooklog_{key}"
            logs[key] = self.added[key] = value

    def remove_added(self) -> None:
        """Take out the logbook's entries, except those that a handler has overwritten."""
        logs = self.get()
        for key, value in self.added.items():
            if logs.get(key) is value:
                del logs[key]
        self.added.clear()


@dataclass
class EndEvent(ABC, Generic[Handler]):
    """One firing of such an event. A subclass knows its framework's handlers.

    Attributes:
        level: Whether a step or an epoch ends.
        remaining: The handlers whose turn has not come yet, in their order.
        logs: The dictionary that they share.
        epoch_values: Where the adapter collects the epoch values that the logbook delivers.
        late_monitors: Those whose key has come after their turn in an earlier firing.
        postponed: The monitors and checkpoints that run after the delivery.
        pending: The values that this rank has logged, and the event has yet to deliver.
        ends_window: Whether the step ends its window, full or not.
        has_delivered: Whether the delivery has begun.
    """

    book: EventLogbook
    level: Level
    remaining: Iterator[Handler]
    logs: SharedLogs
    epoch_values: dict[str, float]
    late_monitors: list[Any]
    postponed: list[Handler] = field(default_factory=list, init=False)
    pending: dict[str, float] = field(default_factory=dict, init=False)
    _step_values: dict[str, float] = field(default_factory=dict, init=False)
    _loggers: list[Handler] = field(default_factory=list, init=False)
    ends_window = False
    has_delivered = False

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
    def must_postpone(self, handler: Handler) -> bool:
        """Return whether `handler` is a monitor or checkpoint that cannot run in its turn."""

    @property
    def needs_other_ranks(self) -> bool:
        """Whether `pending` is only this rank's share, on which ranks would decide differently."""
        return self.level == "epoch" and self.book.distributed

    def run(self) -> None:
        """Go through the four phases."""
        book = self.book
        outer_event = book.event
        book.event = self
        try:
            self.call_remaining_and_deliver()
            for monitor in self.postponed:
                self.call(monitor)
            if self.level == "step" and book.has_window:
                # The others have seen the window so far. Loggers get it only once it has ended.
                self.logs.remove_added()
                self.logs.add(self.epoch_values | self._step_values)
        except BaseException:
            if self.level == "step" and not self.has_delivered:
                book.end_step(book.step_number)
            raise
        finally:
            book.event = outer_event
            # Also after an exception, since in their turn they would have written before it.
            for logger in self._loggers:
                self.call(logger)

    def call_remaining_and_deliver(self) -> None:
        """Do what is left of phases 1 and 2."""
        for handler in self.remaining:
            if self.is_logger(handler):
                self._loggers.append(handler)
                continue
            self._update_logs()
            if self.must_postpone(handler):
                self.postponed.append(handler)
                continue
            try:
                self.call(handler)
            except KeyError as error:
                self._add_advice(error, handler)
                raise
        if self.has_delivered:
            return
        if self.postponed and self.level == "step" and self.book.has_window:
            self._update_logs()  # a step in the middle of a window delivers nothing
        self.has_delivered = True
        self.pending = {}
        if self.level == "epoch":
            self.book.flush()  # the ranks meet here once, whatever their handlers
        else:
            self.book.end_step(self.book.step_number)
            if self.ends_window:
                self.book.end_window()
            self._step_values = self.book.last_step()
        self.logs.add(self.epoch_values | self._step_values)

    def _update_logs(self) -> None:
        self.pending = self.book.pending(self.level)
        if self.needs_other_ranks:
            self.logs.add(self.epoch_values)
        else:
            self.logs.add(self.epoch_values | self.pending)

    def _add_advice(self, error: KeyError, handler: Handler) -> None:
        """Tell how to get a key that `handler` may have read too early. The error stays its own."""
        key = error.args[0] if error.args else None
        if isinstance(error, UnknownKeyError):
            key = error.key
        has_advice = hasattr(error, "__notes__")
        if not isinstance(key, str) or key in self.logs.get() or self.has_delivered or has_advice:
            return
        later_handlers = list(self.remaining)
        self.remaining = iter(later_handlers)
        name = self.name_of(handler)
        if self.needs_other_ranks and key in self.pending:
            problem = f"`{name}` runs before `{key}` is reduced over the ranks."
            fix = FLUSH_FIRST
        elif not all(map(self.is_logger, later_handlers)):
            problem = f"`{key}` is not in {self.logs.name} when `{name}` runs."
            fix = f"If it is logged later in this hook, move `{name}` after the code that logs it."
        else:
            return
        advice = f"{printable(problem)}\n{printable(fix)}"
        if sys.version_info >= (3, 11):
            error.add_note(advice)
        else:
            error.args += (advice,)


def rename_summaries(summaries: Mapping[str, float], taken: Iterable[str]) -> dict[str, float]:
    """Return `summaries`, with `summary_` before each key that is `taken`."""
    taken = set(taken)
    renamed = {}
    for key, value in summaries.items():
        while key in taken or key in renamed:
            key = f"summary_{key}"
        renamed[key] = value
    return renamed
