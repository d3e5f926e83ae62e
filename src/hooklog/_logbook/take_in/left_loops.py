"""Loops over `steps` that have been left, and end at the logbook's next call."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class LeftLoop(NamedTuple):
    """What is left to do for one loop.

    Attributes:
        thread: The thread that ran it.
        end: It does that.
        ends_epoch: Whether that ends an epoch, for which the ranks meet.
        handling: The exception in whose handler the whole loop ran, if any.
    """

    thread: int
    end: Callable[[], None]
    ends_epoch: bool
    handling: BaseException | None = None


class LeftLoops:
    """An iterator cannot tell `break` from an exception. What happens next does."""

    def __init__(self) -> None:
        self.waiting: list[LeftLoop] = []  # innermost first
        self._is_paused = False

    def end(self) -> None:
        """The run goes on, so end this thread's loops as complete."""
        if self.waiting:
            self._end_while(lambda loop: True)

    def end_for_reader(self, *, epochs_too: bool = True) -> None:
        """Like `end`. But a handler that only reads or saves does not show that the run goes on."""
        if self.waiting:
            handling = sys.exc_info()[1]
            self._end_while(
                lambda loop: (
                    not loop.ends_epoch
                    or (epochs_too and (handling is None or handling is loop.handling))
                )
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Return a context for our own calls of the logbook, which show nothing."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _end_while(self, is_due: Callable[[LeftLoop], bool]) -> None:
        if self._is_paused:
            return
        with self.paused():
            while own := [loop for loop in self.waiting if loop.thread == threading.get_ident()]:
                if not is_due(own[0]):
                    return
                self.waiting.remove(own[0])
                own[0].end()

    def __getstate__(self) -> dict[str, object]:
        return {"waiting": [], "_is_paused": False}
