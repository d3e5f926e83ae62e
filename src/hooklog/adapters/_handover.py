"""Handing values to callbacks that share one dictionary, whatever order they are listed in."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from hooklog._core.text import printable
from hooklog._logbook.book import Logbook
from hooklog._logbook.errors import KeyConflictError
from hooklog.adapters._shared import report

T = TypeVar("T")
Action = Callable[[], None]


class Role(Enum):
    """What a callback does with the dictionary."""

    NEITHER = auto()
    WRITES = auto()
    WRITES_AND_PEEKS = auto()  # a producer that also looks at what is there so far
    DECIDES_AND_WRITES = auto()  # needs the final values, and adds one for the loggers
    READS = auto()


class Order(Generic[T]):
    """A reader that is listed before a writer waits for it. Nothing else moves."""

    def __init__(self, listed: Iterable[T], role_of: Callable[[T], Role]) -> None:
        self._early = [(item, role_of(item)) for item in listed]
        tail: list[T] = []
        while self._early and self._early[-1][1] in (Role.NEITHER, Role.READS):
            tail.insert(0, self._early.pop()[0])
        self._middle = self._take(Role.DECIDES_AND_WRITES)
        self._late = self._take(Role.READS) + tail

    def _take(self, wanted: Role) -> list[T]:
        taken = [item for item, role in self._early if role is wanted]
        self._early = [pair for pair in self._early if pair[1] is not wanted]
        return taken

    def walk(self, peek: Action, deliver: Action, again: Action | None = None) -> Iterator[T]:
        """Yield each to be called. Delivering may be a collective, so no callback affects it."""
        for item, role in self._early:
            if role is Role.WRITES_AND_PEEKS:
                peek()
            yield item
        deliver()
        yield from self._middle
        if again is not None:
            again()
        yield from self._late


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
