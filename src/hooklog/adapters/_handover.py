"""Handing values to callbacks that share one dictionary, whatever order they are listed in."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from hooklog._core.text import printable
from hooklog._logbook.book import Logbook
from hooklog._logbook.errors import KeyConflictError
from hooklog.adapters._shared import report
from hooklog.adapters._source import Usage

T = TypeVar("T")
Action = Callable[[], None]


class Role(Enum):
    """What a callback does with the dictionary."""

    NEITHER = auto()
    WRITES = auto()
    WRITES_AND_PEEKS = auto()  # a producer that also looks at what is there so far
    READS_AND_WRITES = auto()  # needs the producers' values, and may add one for the loggers
    READS = auto()
    LOGS = auto()  # reads, and changes nothing that a checkpoint saves
    FOLLOWS = auto()  # needs no value, but may save what a reader before it has changed


def role_without_writes(usage: Usage, reads: object, unsure: bool) -> Role:
    """Of a user's callback whose source shows no write."""
    if unsure:
        return Role.READS_AND_WRITES
    if not reads:
        return Role.NEITHER
    return Role.READS if usage.names & {"optimizer", "param_groups", "step"} else Role.LOGS


class Order(Generic[T]):
    """A reader that is listed before a writer waits for it. Nothing else moves."""

    def __init__(self, listed: Iterable[T], role_of: Callable[[T], Role]) -> None:
        self._early: list[tuple[T, Role]] = []
        follows = Role.NEITHER
        for item in listed:
            role = role_of(item)
            if role in (Role.READS, Role.READS_AND_WRITES):
                follows = Role.READS
            role = {Role.FOLLOWS: follows, Role.LOGS: Role.READS}.get(role, role)
            self._early.append((item, role))
        self._readers = {id(item) for item, role in self._early if role is Role.READS}
        tail: list[T] = []
        while self._early and self._early[-1][1] in (Role.NEITHER, Role.READS):
            tail.insert(0, self._early.pop()[0])
        self._middle = self._take(Role.READS_AND_WRITES)
        self._late = self._take(Role.READS) + tail

    def only_reads(self, item: T) -> bool:
        return id(item) in self._readers

    def _take(self, wanted: Role) -> list[T]:
        taken = [item for item, role in self._early if role is wanted]
        self._early = [pair for pair in self._early if pair[1] is not wanted]
        return taken

    def walk(
        self,
        peek: Action,
        deliver: Action,
        again: Action,
        pending: Callable[[], object],
        lacks: Callable[[T], bool] = lambda _: False,
    ) -> Iterator[T]:
        """Yield each to be called. Delivering may be a collective, so its count is fixed.

        `again` delivers what has been logged since, which is `pending`. A monitor that `lacks`
        its key lets the others of its kind go first.
        """
        for item, role in self._early:
            if role is Role.WRITES_AND_PEEKS:
                peek()
            yield item
        deliver()
        waiting = []
        for item in self._middle:
            peek()
            if lacks(item):
                waiting.append(item)
            else:
                yield item
        again()
        yield from waiting
        waiting, surprised = [], False
        for item in self._late:
            if surprised or (self.only_reads(item) and lacks(item)):
                waiting.append(item)
                continue
            yield item
            if surprised := bool(pending()):  # its source did not show that it logs
                self._readers.discard(id(item))
                self._middle.append(item)
                self._late = [other for other in self._late if other is not item]
        again()
        yield from waiting


class Guest:
    """Our values in the framework's dictionary. They never replace one of its own."""

    def __init__(self, book: Logbook, place: str) -> None:
        self._book = book
        self._place = place
        self._shown: dict[str, float] = {}

    def show(self, host: dict[str, Any], values: Mapping[str, float]) -> None:
        """Showing a value again finds out whether a callback has overwritten it."""
        for key, value in values.items():
            while key in host and host[key] is not self._shown.get(key):
                self._conflict(key)
                key = f"hooklog_{key}"
            host[key] = self._shown[key] = value

    def show_summaries(self, host: dict[str, Any], values: Mapping[str, float]) -> None:
        for key, value in values.items():
            while key in host:
                key = f"summary_{key}"
            host[key] = self._shown[key] = value

    def withdraw(self, host: dict[str, Any]) -> None:
        for key, value in self._shown.items():
            if host.get(key) is value:
                del host[key]
        self._shown.clear()

    def _conflict(self, key: str) -> None:
        name = printable(key)
        problem = f"`{name}` is logged through hooklog, and {self._place} has a `{name}` as well."
        error = KeyConflictError(
            key, "name", ("hooklog", self._place), f"{problem}\nGive one of them another name."
        )
        report(self._book, error, f"The logged one is delivered as `hooklog_{name}`.")
