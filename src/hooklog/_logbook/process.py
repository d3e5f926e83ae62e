"""What a logbook has to know of its process: forks, data workers and the interpreter's exit."""

import atexit
import os
import sys
import weakref
from typing import Any, Protocol


class Origin:
    """Tells a data worker's copy of a logbook from a rank's, which is a copy too."""

    def __init__(self) -> None:
        self.is_copy = False
        self._pid = os.getpid()
        self._forked_mid_epoch = False

    def note_fork(self, mid_epoch: bool) -> None:
        self.is_copy = True
        self._forked_mid_epoch = mid_epoch

    def is_worker(self) -> bool:
        """A launcher starts its ranks before any epoch, and not through a DataLoader."""
        if not self.is_copy:
            return False
        data = sys.modules.get("torch.utils.data")
        return self._forked_mid_epoch or (data is not None and data.get_worker_info() is not None)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.is_copy = self._pid != os.getpid()


class Watched(Protocol):
    def after_fork(self) -> None: ...

    def warn_if_unclosed(self) -> None: ...


# Python's handlers for forks and for the exit cannot be tied to an object's life, so there is
# one of each, for all living logbooks.
_LIVING: "weakref.WeakSet[Watched]" = weakref.WeakSet()


def watch(logbook: Watched) -> None:
    _LIVING.add(logbook)


def _after_fork() -> None:
    for logbook in list(_LIVING):
        logbook.after_fork()


@atexit.register
def _at_exit() -> None:
    for logbook in list(_LIVING):
        logbook.warn_if_unclosed()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)
