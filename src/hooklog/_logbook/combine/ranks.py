"""A logbook's place among the ranks of torch.distributed, if the program has started that."""

import copy
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from hooklog._core.text import printable
from hooklog._logbook.combine.mailbox import Mailbox
from hooklog._logbook.errors import InvalidLogError, LogbookStateError

_NO_MEMBER = -100  # what new_group() returns to a rank that is not in the group


# The process group that a fork has from its parent. Its rank is the parent's, not its own.
_inherited_group: object = None


def note_fork() -> None:
    global _inherited_group
    dist = distributed()
    _inherited_group = dist and dist.group.WORLD


class _Numbers(NamedTuple):
    """Which logbook this is on its rank, as counted in one store."""

    find_store: Callable[[], Any]  # a weak reference
    in_function: int
    at_line: int


class Ranks:
    """A process group. It is looked up when needed, since it may start after the logbook.

    The n-th logbook that a function makes pairs up with the n-th that it makes on the other ranks.
    It cannot be by their line, since the first rank often makes its own in another branch.

    Args:
        group: A process group, a one-dimensional `DeviceMesh`, or None for all ranks.
        frame: Where the user's code makes the logbook.
        alone: Whether to ignore the process group.
    """

    def __init__(self, group: Any, frame: FrameType, alone: bool = False) -> None:
        self.group = process_group(group)
        self.is_outside = False  # of the group
        self.outlives_group = False  # the logbook is a framework's, and may never be closed
        self.is_first = True  # as of the last look at the group
        self._made_in = f"{frame.f_code.co_name} of {os.path.basename(frame.f_code.co_filename)}"
        self._line = frame.f_lineno
        dist = distributed()
        is_fork = dist is not None and dist.group.WORLD is _inherited_group
        self._alone = alone or in_data_worker() or is_fork
        self._position = (0, 1)
        self._numbers: _Numbers | None = None

    def position(self) -> tuple[int, int]:
        """Return this rank and the number of ranks. Both outlast the group, for a late summary."""
        dist = distributed()
        if dist is not None and not self._alone:
            rank = dist.get_rank(self.group)
            self.is_first = rank == 0
            self.is_outside = rank < 0
            self._position = (0, 1) if rank < 0 else (rank, dist.get_world_size(self.group))
        return self._position

    def are_several(self) -> bool:
        return distributed() is not None and self.position()[1] > 1

    def writes(self, sync: bool) -> bool:
        """Return whether this rank's sinks get a record. Those of all ranks go to the first."""
        self.position()
        return self.is_first or not (sync or self.is_outside)

    def is_on_its_own(self, sync: bool) -> bool:
        """Return whether there are other ranks, which lack this rank's record."""
        return self.is_outside or (not sync and self.are_several())

    def are_needed_by(self, metric: object) -> bool:
        """Return whether the metric's `compute()` starts a collective, as torchmetrics declares."""
        return bool(getattr(metric, "sync_on_compute", False)) and self.are_several()

    def stands_for(self, rank: int) -> bool:
        """Return whether this rank counts the sums that `rank` of an earlier run has saved."""
        this_rank, ranks = self.position()
        return rank % ranks == this_rank

    def store(self) -> Any:
        """Return the group's own store, or None if there are no other ranks."""
        if not self.are_several():
            return None
        dist = distributed()
        return dist.distributed_c10d._get_process_group_store(self.group or dist.group.WORLD)

    def take_number(self) -> None:
        """Number this logbook among those of its function, unless that has been done."""
        store = self.store()
        if store is not None and (self._numbers is None or self._numbers.find_store() is not store):
            in_function, at_line = (store.add(counter, 1) for counter in self._counters())
            self._numbers = _Numbers(weakref.ref(store), in_function, at_line)

    def give_number_back(self) -> None:
        """Leave the number to the next logbook: this one never met the other ranks."""
        store = self.store()
        if store is None or self._numbers is None:
            return
        find_store, *numbers = self._numbers
        if find_store() is store:
            for counter, number in zip(self._counters(), numbers, strict=True):
                store.compare_set(counter, str(number), str(number - 1))

    def open_mailbox(self) -> Mailbox:
        """Return this logbook's part of the store. There must be several ranks."""
        self.take_number()
        store = self.store()
        assert store is not None and self._numbers is not None
        rank, size = self._position
        number = self._numbers.in_function
        key = f"{self._prefix()}/number of/{self._line}/{self._numbers.at_line}"
        if int(store.compare_set(key, "", str(number))) != number:
            raise LogbookStateError(
                f"Some ranks made more logbooks than others in {printable(self._made_in)} before "
                f"line {self._line}, so the wrong ones would be reduced together.\nMake a logbook "
                "that only some ranks use in a function of its own, or give it their group."
            )
        return Mailbox(store, f"{self._prefix()}/{number}/", rank, size, self._timeout())

    def forget_store(self) -> None:
        """Take a new number at the next use, as a copy of the logbook must."""
        self._numbers = None

    def _counters(self) -> list[str]:
        """Return the keys that count this rank's logbooks of the function, and of the line."""
        rank, _ = self._position
        key = f"{self._prefix()}/made by/{rank}"
        return [key, f"{key}/{self._line}"]

    def _prefix(self) -> str:
        # torchrun keeps its store over a restart. On several nodes their counts of restarts can
        # differ, and the numbers, which go on counting, keep the attempts apart.
        is_one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") if is_one_node else ""
        return f"hooklog/{self._position[1]}/{attempt}/{self._made_in!a}"

    def _timeout(self) -> float:
        group = self.group or distributed().group.WORLD
        for device in group._device_types:
            options = getattr(group._get_backend(device), "options", None)
            if options is not None:
                return float(options._timeout.total_seconds())
        return float(self.store().timeout.total_seconds())

    def __deepcopy__(self, memo: object) -> "Ranks":
        return copy.copy(self)  # a process group cannot be copied

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_numbers": None}


def process_group(group: Any) -> Any:
    """Return the process group that the user means, or raise InvalidLogError."""
    if hasattr(group, "get_coordinate"):  # a DeviceMesh
        if group.ndim == 1:
            return _NO_MEMBER if group.get_coordinate() is None else group.get_group()
        problem = f"`group` is a mesh of {group.ndim} dimensions."
        fix = 'Pass the dimension over which the data differ, such as mesh["dp"].'
        raise InvalidLogError(None, "group", f"{problem}\n{fix}")
    kind = getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())
    if group is None or isinstance(group, kind) or (type(group) is int and group == _NO_MEMBER):
        return group
    problem = printable(f"`group` must be a process group or a DeviceMesh, got {group!r:.60}.")
    raise InvalidLogError(None, "group", f"{problem}\nPass torch.distributed.new_group(ranks).")


def distributed() -> Any:
    """Return torch.distributed if the program has started it, else None."""
    dist = sys.modules.get("torch.distributed")
    # A build without torch.distributed has the module, but not this function.
    return dist if dist is not None and getattr(dist, "is_initialized", bool)() else None


def in_data_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
