"""The loops over `steps` that are under way, and those that have been left.

An iterator cannot tell `break` from an exception. What happens next does, so a loop that has been
left ends at the logbook's next call.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hooklog._logbook.take_in.driver import StepDriver


class LeftLoop(NamedTuple):
    """What is left to do for one loop.

    Attributes:
        thread: The thread that ran it.
        end: The function that does what is left.
        ends_epoch: Whether that ends an epoch, for which the ranks meet.
        handling: The exception in whose handler the whole loop ran, if any.
    """

    thread: int
    end: Callable[[], None]
    ends_epoch: bool
    handling: BaseException | None = None


class Loops:
    """A logbook's loops. Each method acts on those of the calling thread."""

    def __init__(self) -> None:
        self.running: dict[tuple[int, str], StepDriver] = {}  # by thread and stage
        self.left: list[LeftLoop] = []  # innermost first
        self._is_paused = False

    def of(self, stage: str) -> "StepDriver | None":
        """Return the loop over `stage` that is under way, if there is one."""
        return self.running.get((threading.get_ident(), stage))

    def deeper_than(self, depth: int = -1) -> "list[StepDriver]":
        """Return those that have more than `depth` epochs open, or all, outermost first."""
        thread = threading.get_ident()
        drivers = list(self.running.values())
        return [driver for driver in drivers if driver.thread == thread and driver.depth > depth]

    def end(self, depth: int = -1) -> None:
        """End those that have been left or are deeper than `depth`, or all, as complete."""
        self.end_left()
        for driver in reversed(self.deeper_than(depth)):
            driver.end()

    def drop(self, depth: int) -> None:
        """Forget those that are deeper than `depth`. Their epochs stay open."""
        for driver in self.deeper_than(depth):
            driver.drop()

    def end_left(self, handling: BaseException | None = None, *, epochs_too: bool = True) -> None:
        """The run goes on, so end the left loops as complete. `before_read` has the rest."""
        if not self.left or self._is_paused:
            return
        thread = threading.get_ident()
        with self.paused():
            while loop := next((loop for loop in self.left if loop.thread == thread), None):
                is_in_new_handler = handling is not None and handling is not loop.handling
                if loop.ends_epoch and (is_in_new_handler or not epochs_too):
                    return
                self.left.remove(loop)
                loop.end()

    def before_read(self, *, epochs_too: bool = True) -> None:
        """Like `end_left`, for a call that reads or saves.

        An `except` block may do that too, which does not show that the run goes on. So in one that
        is newer than the loop, no epoch is ended. Without `epochs_too`, none is in any case.
        """
        self.end_left(sys.exc_info()[1], epochs_too=epochs_too)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Return a context for our own calls of the logbook, which end no left loop."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __getstate__(self) -> dict[str, object]:
        return vars(Loops())
