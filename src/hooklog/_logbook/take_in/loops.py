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
        end: It does that.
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
        return self.running.get((threading.get_ident(), stage))

    def deeper_than(self, depth: int) -> "list[StepDriver]":
        """Return those that have more than `depth` epochs open, outermost first."""
        own = threading.get_ident()
        return [it for it in list(self.running.values()) if it.thread == own and it.depth > depth]

    def end(self, depth: int) -> None:
        """End those that have been left or are deeper than `depth`, as complete."""
        self.end_left()
        for driver in reversed(self.deeper_than(depth)):
            driver.end()

    def drop(self, depth: int) -> None:
        """Forget those that are deeper than `depth`. Their epochs stay open."""
        for driver in self.deeper_than(depth):
            driver.drop()

    def end_left(self, is_due: Callable[[LeftLoop], bool] = bool) -> None:
        """The run goes on, so end the left loops as complete, up to the first that is not due."""
        if self.left and not self._is_paused:
            with self.paused():
                while own := [loop for loop in self.left if loop.thread == threading.get_ident()]:
                    if not is_due(own[0]):
                        return
                    self.left.remove(own[0])
                    own[0].end()

    def before_read(self, *, epochs_too: bool = True) -> None:
        """Like `end_left`. But a handler that reads or saves does not show that the run goes on."""
        if not self.left:
            return
        handling = sys.exc_info()[1]

        def is_due(loop: LeftLoop) -> bool:
            is_in_new_handler = handling is not None and handling is not loop.handling
            return not loop.ends_epoch or (epochs_too and not is_in_new_handler)

        self.end_left(is_due)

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
