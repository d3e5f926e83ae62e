"""Reaching the other ranks without a collective, through the store of torch.distributed."""

import json
import operator
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from hooklog import LogbookStateError
from hooklog.integration import printable

_UPDATE_SECONDS = 0.25
_PATIENCE_SECONDS = 1.0
_ANSWER_TIMEOUT = timedelta(seconds=5)
_LEAVE = "leave"


class _Sync(NamedTuple):
    """A rank's latest sync: its number in the run, its key, and the collectives before it."""

    number: int
    key: str
    collectives: list[int]


class Peers:
    """Keeps a note in the store: this rank's latest sync, and its number of collectives.

    A thread updates the note and answers requests, so both go on while the rank is stuck in a
    collective. Only a rank that is about to sync ever waits.

    Args:
        group: The process group that values are synced over, or None for all ranks.
        get_values: Returns what this rank answers to `request_values`, as JSON-safe data.
    """

    def __init__(self, group: Any, get_values: Callable[[], Any]) -> None:
        dist = sys.modules["torch"].distributed
        self._groups = [it for it in (dist.group.WORLD, group) if isinstance(it, dist.ProcessGroup)]
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        # If any two ranks differ, so do two neighbours. The cost then does not grow with the ranks.
        members = dist.get_process_group_ranks(self._groups[-1])
        self._neighbour = members[(members.index(self._rank) + 1) % len(members)]
        self._syncs_with_rank_0 = 0 in members
        store = dist.distributed_c10d._get_default_store()
        run = store.add(f"hooklog/runs/{self._rank}", 1)
        self._store = dist.PrefixStore(f"hooklog/run{run}", store)
        self._timeout = store.timeout.total_seconds()
        self._get_values, self._answered = get_values, ""
        self._sync, self._counts_agree = _Sync(0, "", []), True
        self._earlier_collectives = [it._get_sequence_number_for_group() for it in self._groups]
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._store.set("request", self._answered)
        self._publish()
        self._thread = threading.Thread(target=self._serve, name="hooklog-peers", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Tell the others that this rank will sync no more."""
        self._closed.set()
        self._thread.join()
        if self._rank == 0:
            self._dismiss_others()

    def _dismiss_others(self) -> None:
        """The store may end with this process, and torch prints a trace at each later use."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with suppress(RuntimeError):
            self._store.set("request", _LEAVE)
            while self._store.add("left", 0) < self._world_size and time.monotonic() < deadline:
                time.sleep(0.005)

    def check_sync(self, key: str) -> None:
        """Wait until the next rank is about to sync `key` too. Raise if it never will."""
        self._sync = mine = _Sync(self._sync.number + 1, key, self._collectives())
        self._publish()
        start = time.monotonic()
        # After the timeout the neighbour is dead or stuck, and the sync itself will say so.
        while (waited := time.monotonic() - start) < self._timeout:
            fields, collectives, is_closed = json.loads(self._store.get(f"note/{self._neighbour}"))
            theirs = _Sync(*fields)
            if theirs.number == mine.number and theirs.key != key:
                raise self._mismatch(f"is about to sync `{theirs.key}`")
            if theirs.number >= mine.number:
                # gloo counts send and recv too, of which ranks may have different numbers.
                self._counts_agree &= theirs.number > mine.number or theirs == mine
                return
            # A collective that this rank has not started would be paired with this sync.
            is_ahead = any(map(operator.gt, collectives, mine.collectives))
            if is_closed or (is_ahead and self._counts_agree and waited > _PATIENCE_SECONDS):
                raise self._mismatch("has gone on without it")
            time.sleep(min(waited / 10, _UPDATE_SECONDS))

    def request_values(self, request: str) -> list[Any]:
        """Return the values of all other ranks, or none if one does not answer. Ask on rank 0."""
        keys = [f"{request}/{rank}" for rank in range(1, self._world_size)]
        try:
            self._store.set("request", request)
            self._store.wait(keys, _ANSWER_TIMEOUT)
            return [json.loads(self._store.get(key)) for key in keys]
        except RuntimeError:
            return []

    def answer(self, request: str) -> None:
        """Leave this rank's values for `request`, which rank 0 may not have made yet."""
        self._answered = request
        with suppress(RuntimeError):  # rank 0 then goes on without them
            self._store.set(f"{request}/{self._rank}", json.dumps(self._get_values()))

    def _serve(self) -> None:
        with suppress(RuntimeError):  # the rank that holds the store has exited
            while not self._closed.wait(_UPDATE_SECONDS):
                self._publish()
                request = self._store.get("request").decode()
                if request == _LEAVE:
                    break
                if request not in ("", self._answered) and self._rank:
                    self.answer(request)
            if self._syncs_with_rank_0:  # no sync can succeed once that rank has left
                self._closed.set()
            self._publish()
            self._store.add("left", 1)

    def _publish(self) -> None:
        with self._lock:
            # In this order, since a sync is noted before its collectives and before the close.
            is_closed, collectives = self._closed.is_set(), self._collectives()
            note = [self._sync, collectives, is_closed]
            self._store.set(f"note/{self._rank}", json.dumps(note))

    def _collectives(self) -> list[int]:
        """How many collectives this rank has started in this run, in each group."""
        pairs = zip(self._groups, self._earlier_collectives, strict=True)
        return [group._get_sequence_number_for_group() - earlier for group, earlier in pairs]

    def _mismatch(self, neighbour_does: str) -> LogbookStateError:
        problem = f"Rank {self._rank} is about to sync `{self._sync.key}`"
        return LogbookStateError(
            printable(f"{problem}, but rank {self._neighbour} {neighbour_does}. ")
            + "Lightning pairs values by their order, so it would mix them up or hang.\nLog the "
            "same keys in the same order on every rank, and read callback_metrics on all of them. "
            "Or set hooklog_exact = True on the module, which pairs values by name."
        )


def connect(trainer: Any, group: Any, get_values: Callable[[], Any]) -> Peers | None:
    """None for one rank, and for a back end that does not count its collectives, such as MPI."""
    dist = sys.modules["torch"].distributed
    if trainer.world_size > 1 and dist.is_initialized():
        with suppress(RuntimeError):
            return Peers(group, get_values)
    return None
