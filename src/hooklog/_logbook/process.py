"""What a logbook has to know of its process: forks, data workers and the interpreter's exit."""

import atexit
import os
import sys
import traceback
import weakref
from typing import TYPE_CHECKING, Any

from hooklog._logbook.combine.ranks import distributed, in_data_worker, note_fork

if TYPE_CHECKING:
    from hooklog._logbook.aggregator import Aggregator


class Origin:
    """Tells a worker's copy of a logbook from a rank's, which is a copy too."""

    def __init__(self, mid_run: bool = False) -> None:
        self.is_copy = False  # of a logbook in another process
        self.is_fork = False
        self._pid = os.getpid()
        self._mid_run = mid_run  # when the copy was made
        self._had_ranks = distributed() is not None

    def is_worker(self) -> bool:
        """Return whether this is a data worker's copy.

        A rank's copy is made before the run begins, or its process starts a group of its own.
        """
        if not self.is_copy:
            return False
        if in_data_worker():
            return True
        return self._mid_run and self._is_child() and (self._had_ranks or distributed() is None)

    def _is_child(self) -> bool:
        """Whether the original's process started this one. If not, it was saved and resumed."""
        from multiprocessing import parent_process

        return self.is_fork or getattr(parent_process(), "pid", None) == self._pid

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.is_copy = self.is_copy or self._pid != os.getpid()


def cause_of(error: BaseException | None) -> str | None:
    """Return how other ranks are told of `error`; None if it is none, or a plain exit."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return "".join(traceback.format_exception_only(error)).strip()[:1000]


# Python's handlers for forks and for the exit cannot be tied to an object's life, so there is
# one of each, for all living logbooks.
LIVING: "weakref.WeakSet[Aggregator]" = weakref.WeakSet()


def _after_fork() -> None:
    note_fork()
    for logbook in list(LIVING):
        logbook.after_fork()


@atexit.register
def _at_exit() -> None:
    for logbook in list(LIVING):
        logbook.end_unclosed(getattr(sys, "last_value", None))


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)
