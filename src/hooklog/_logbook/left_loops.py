"""Loops over `steps` that have been left, and end at the logbook's next call."""

import threading
from collections.abc import Callable


class LeftLoops:
    """An iterator cannot tell `break` from an exception. What happens next does."""

    def __init__(self) -> None:
        self.waiting: list[tuple[int, Callable[[], None]]] = []  # innermost first
        self._is_ending = False

    def add(self, thread: int, end: Callable[[], None]) -> None:
        self.waiting.append((thread, end))

    def end(self) -> None:
        """The run goes on, so end this thread's loops as complete."""
        if not self.waiting or self._is_ending:
            return
        self._is_ending = True
        try:
            for loop in [it for it in self.waiting if it[0] == threading.get_ident()]:
                self.waiting.remove(loop)
                loop[1]()
        finally:
            self._is_ending = False

    def __getstate__(self) -> dict[str, object]:
        return {"waiting": [], "_is_ending": False}
