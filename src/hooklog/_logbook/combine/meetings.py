"""Where all ranks wait for each other: an epoch's end, a flush, a synced state and the close.

A meeting is an all-gather through the store. Each rank sends the first rank an `Arrival` with its
content. The first rank combines them, and puts one answer that all ranks read.

Each rank also keeps a `Status` in the store. Whoever waits reads the others' statuses, to say for
whom it waits, and to raise once that rank can never come.
"""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hooklog._core.reporter import Reporter
from hooklog._core.text import printable
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.mailbox import Mailbox, has_died, this_process
from hooklog._logbook.errors import LogbookStateError

EPOCH = "epoch"
SAME_EPOCHS = (
    "Run the same epochs and flushes on every rank. For an epoch that only some ranks run, pass "
    "sync=False."
)
_SAME_FUNCTION = (
    "Make the logbook in the same function on every rank, or pass the `group` of the ranks that "
    "have one."
)


class Meeting(NamedTuple):
    """Identifies one meeting, alike on all ranks. Only a meeting of the kind EPOCH has a stage."""

    kind: str
    stage: str
    ended: int  # how many epochs of the stage are over
    number: int  # how many meetings of this kind and stage there have been since

    def key(self, folder: str) -> str:
        return f"{folder}/{json.dumps(self)}"

    def is_in_same_epoch(self, other: "Meeting") -> bool:
        return (self.kind, self.stage, self.ended) == (other.kind, other.stage, other.ended)


@dataclass
class Request:
    """What one rank brings to a meeting, and how long it waits there.

    Attributes:
        kind: With `stage`, it tells which meeting.
        doing: It completes "Rank 0 wants to ...".
        content: This rank's data, which JSON must be able to hold.
        combine: On the first rank, it turns each rank's content into the answer. It gets None for
            a rank that has been given up.
        ends_epoch: Whether this rank's epoch is over.
        wait_limit: Seconds after which to raise `StillWaiting`.
        patience: Seconds after which to go on without the missing ranks, wherever they are.
        is_closing: Whether to give up on ranks that stay silent.
        leaves: Whether to go without the answer, for good.
    """

    kind: str
    stage: str
    doing: str
    content: Any
    combine: Callable[[list[Any]], Any]
    ends_epoch: bool = False
    wait_limit: float = math.inf
    patience: float | None = None
    is_closing: bool = False
    leaves: bool = False


class Arrival(NamedTuple):
    """The part of a `Request` that is sent to the first rank."""

    meeting: Meeting
    content: Any
    leaves_behind: list[str] | None  # of a rank that leaves: its posts, for the first to delete


@dataclass
class Status:
    """What the other ranks see of one rank.

    Attributes:
        process: It tells a rank on the same machine whether this one lives.
        ended: How many epochs of each stage it has ended.
        open_stages: The stages in which it has a synced epoch open.
        meeting: The last one that it has come to. `doing` and `ends_epoch` are its request's.
        last_shared: If that ends its epoch, the number of its last shared step.
        cause: The error with which it has left an epoch or closed its logbook, if any.
    """

    process: tuple[str, int] | None
    ended: dict[str, int]
    open_stages: list[str] = field(default_factory=list)
    meeting: Meeting | None = None
    doing: str = ""
    ends_epoch: bool = False
    last_shared: int = 0
    is_closed: bool = False
    cause: str | None = None


class StillWaiting(Exception):
    """The others have not come yet. This rank has arrived, and may ask for the answer again."""


class NoFirstRank(Exception):
    """The first rank has no such logbook, or has closed it. The text is a warning."""

    def __init__(self, rank: int) -> None:
        super().__init__(
            f"The last values of rank {rank} reach no sink: the first rank has no such logbook "
            f"open.\n{_SAME_FUNCTION}"
        )


class Meetings:
    """One rank's part in the meetings of one logbook.

    Attributes:
        ended: How many epochs of each stage are over, since the ranks first met. So it does not
            matter which of them have loaded a state.
        count: It grows with each meeting. No step from before one is held after it.
        absent: On the first rank, those that `close()` has given up.
    """

    def __init__(self, mailbox: Mailbox, reporter: Reporter) -> None:
        self.mailbox = mailbox
        self.reporter = reporter
        self.ended: Counter[str] = Counter()
        self.count = 0
        self._status = Status(this_process(), self.ended)
        self.publish_status()
        # Both are by kind and stage.
        self._numbers: Counter[tuple[str, str]] = Counter()
        self._arrived_at: dict[tuple[str, str], Meeting] = {}
        # The rest is the first rank's alone.
        self.absent: set[int] = set()
        self._contents: dict[Meeting, dict[int, Any]] = {}  # of the ranks that have arrived
        self._gone: dict[int, Meeting] = {}  # each rank that has left, with its last meeting
        self._to_delete: list[str] = []

    def publish_status(self, **changes: object) -> None:
        """Let the other ranks see this rank's `Status`, with `changes` to its fields."""
        vars(self._status).update(changes)
        self.mailbox.put(f"status/{self.mailbox.rank}", vars(self._status))

    def status_of(self, rank: int) -> Status | None:
        """Return the status of `rank`, or None if it has not used this logbook."""
        fields = self.mailbox.get(f"status/{rank}")
        if fields is None:
            return None
        status = Status(**fields)
        if status.meeting is not None:
            status.meeting = Meeting(*status.meeting)
        return status

    def end_epoch(self, stage: str) -> None:
        """Count an epoch of `stage`, and forget the arrivals at its meetings."""
        self.ended[stage] += 1
        self._numbers[EPOCH, stage] = 0
        self.count = self.ended.total() << 32  # alike also on a rank that has missed the answer
        for meeting in list(self._contents):
            if self._is_over(meeting):
                del self._contents[meeting]

    def arrive(self, request: Request, shared: int, send: Callable[[Arrival], None]) -> None:
        """Come to the meeting, once, after `shared` steps. `send` puts the held steps first."""
        meeting = self._next(request.kind, request.stage)
        if self._arrived_at.get((meeting.kind, meeting.stage)) == meeting:
            return
        self._arrived_at[meeting.kind, meeting.stage] = meeting
        self.publish_status(
            meeting=meeting, doing=request.doing, ends_epoch=request.ends_epoch, last_shared=shared
        )
        leaves_behind = self.mailbox.undeleted() if request.leaves else None
        send(Arrival(meeting, request.content, leaves_behind))

    def receive(self, rank: int, arrival: Arrival, key: str) -> None:
        """On the first rank: note that `rank` has come to a meeting, with the post `key`."""
        meeting = Meeting(*arrival.meeting)  # JSON has made it a list
        if not self._is_over(meeting):
            self._contents.setdefault(meeting, {})[rank] = arrival.content
        if arrival.leaves_behind is not None:
            self._gone[rank] = meeting
            self._to_delete += [*arrival.leaves_behind, key]

    def attend(self, request: Request, listen: Callable[[], bool]) -> Any:
        """After `arrive`: return the answer, or None if this rank goes on without it.

        Args:
            request: What this rank wants.
            listen: Takes in what has been sent to the first rank. Returns whether there was any.

        Raises:
            LogbookStateError: A rank has died, has left or is at another meeting.
        """
        meeting = self._next(request.kind, request.stage)
        is_over = True
        try:
            if self.mailbox.rank == 0:
                return self._host(meeting, request, listen)
            return None if request.leaves else self._await_answer(meeting, request)
        except StillWaiting:
            is_over = False
            raise
        finally:
            if is_over:
                self._numbers[request.kind, request.stage] += 1
                self._contents.pop(meeting, None)

    def clean_up(self) -> None:
        """On the first rank: delete the logbook's keys, once all ranks have closed it."""
        statuses = [f"status/{rank}" for rank in range(self.mailbox.size)]
        self.mailbox.delete(*self._to_delete, *statuses, "posts", "receipt")

    def _next(self, kind: str, stage: str) -> Meeting:
        return Meeting(kind, stage, self.ended[stage], self._numbers[kind, stage])

    def _is_over(self, meeting: Meeting) -> bool:
        return meeting < self._next(meeting.kind, meeting.stage)

    # Waiting

    def _host(self, meeting: Meeting, request: Request, listen: Callable[[], bool]) -> Any:
        """On the first rank: wait for all arrivals, and answer them."""
        contents = self._contents[meeting]
        ranks = range(self.mailbox.size)
        # A rank that has closed with nothing to read needs no answer to the others' flushes.
        excused = {rank for rank, last in self._gone.items() if last.is_in_same_epoch(meeting)}
        heard_at = time.monotonic()

        def awaited() -> set[int]:
            nonlocal heard_at
            if listen():
                heard_at = time.monotonic()
            return set(ranks) - contents.keys() - excused - self.absent

        try:
            for rank, status in self._wait(meeting, request, awaited):
                if request.is_closing and self._is_given_up(status, heard_at):
                    self._give_up(rank, status)
                elif status is not None:
                    self._check_can_come(meeting, request, rank, status)
                    self._check_same_meeting(meeting, request, rank, status)
            answer = request.combine([contents.get(rank) for rank in ranks])
        except LogbookStateError as error:
            self.mailbox.put(meeting.key("reply"), {"error": str(error)})
            raise
        if request.patience is None:
            self.count += 1
        self._answer(meeting, answer, readers=len(contents.keys() - self._gone.keys()) - 1)
        return answer

    def _answer(self, meeting: Meeting, answer: Any, readers: int) -> None:
        """Put the answer, and stay until it is read: the store may end with this process."""
        reply, taken = meeting.key("reply"), meeting.key("taken")
        self.mailbox.put(reply, {"answer": answer, "count": self.count})
        for waited in waits.pauses(self.mailbox.size):
            if self.mailbox.add(taken, 0) >= readers:
                self.mailbox.delete(reply, taken)
                return
            if waited > waits.LINGER:
                self._to_delete += [reply, taken]
                return

    def _await_answer(self, meeting: Meeting, request: Request) -> Any:
        """On another rank: wait for the first rank's answer. None if it is given up."""
        reply = None
        heard_at = time.monotonic()

        def awaited() -> set[int]:
            nonlocal reply
            reply = reply or self.mailbox.get(meeting.key("reply"))
            return set() if reply else {0}

        for first_rank, status in self._wait(meeting, request, awaited):
            if status and status.meeting == meeting and not has_died(status.process):
                heard_at = time.monotonic()  # it is there, and waits for another rank
            if request.is_closing and self._is_given_up(status, heard_at):
                if status is None or status.is_closed:
                    raise NoFirstRank(self.mailbox.rank)
                return None
            if status is not None:
                self._check_can_come(meeting, request, first_rank, status)
        if reply is None:
            return None
        if "error" in reply:
            raise LogbookStateError(reply["error"])
        self.mailbox.delete_sent(math.inf)
        self.mailbox.add(meeting.key("taken"), 1)
        self.count = reply["count"]
        return reply["answer"]

    def _wait(
        self, meeting: Meeting, request: Request, awaited: Callable[[], set[int]]
    ) -> Iterator[tuple[int, Status | None]]:
        """Go on until no rank is `awaited`. Now and then, yield each that is, with its status."""
        next_look = waits.LOOK
        limit = math.inf
        if request.patience is not None:
            next_look = math.inf
            limit = request.patience
            if self.mailbox.rank != 0:  # the first rank stops first, so that its answer is read
                limit += waits.LINGER
        warn_at = [waits.SILENCE, waits.SLOW]
        for waited in waits.pauses(self.mailbox.size):
            ranks = awaited()
            if not ranks or waited >= limit:
                return
            if waited < next_look:
                continue
            next_look = waited + max(waits.LOOK, self.mailbox.size / 500)
            statuses = {rank: self.status_of(rank) for rank in ranks}
            ranks = awaited()  # some may have come in the meantime, and moved on
            if not ranks:
                return
            for rank in sorted(ranks):
                yield rank, statuses[rank]
            if waited >= request.wait_limit:
                raise StillWaiting
            if waited >= self.mailbox.timeout:
                whom = self._who_is_missing(meeting, slow_too=True)
                raise LogbookStateError(self._has_waited(request, waited, whom))
            if warn_at and waited >= min(warn_at):
                warn_at = [moment for moment in warn_at if moment > waited]
                if whom := self._who_is_missing(meeting, slow_too=waited >= waits.SLOW):
                    warn_at = []
                    message = self._has_waited(request, waited, whom)
                    self.reporter.warn(message, f"waiting to {request.doing}")

    def _is_given_up(self, status: Status | None, heard_at: float) -> bool:
        """Return whether `close()` waits no longer for the rank that has `status`."""
        if status is not None and status.is_closed:
            return status.cause is None
        limit = 0.9 * waits.SILENCE if status is None else waits.CLOSE
        return time.monotonic() - heard_at >= min(limit, 0.9 * self.mailbox.timeout)

    def _give_up(self, rank: int, status: Status | None) -> None:
        self.absent.add(rank)
        if status is not None and not status.is_closed:
            self.reporter.warn(
                f"close() has stopped waiting for rank {rank}, so its last values may be missing."
                "\nClose the logbook on every rank, at the same point of the program."
            )

    # Telling why a rank does not come

    def _check_can_come(
        self, meeting: Meeting, request: Request, rank: int, status: Status
    ) -> None:
        """Raise if `status` shows that `rank` has stopped, or is past the meeting."""
        has_left = status.ended.get(meeting.stage, 0) > meeting.ended
        if (status.is_closed or has_left) and status.cause:
            what = "has stopped" if status.is_closed else "has left the epoch"
            problem = (
                f"{what} with {printable(status.cause)}\nLook at its output. An exception that "
                "ends an epoch has to end it on every rank."
            )
        elif status.is_closed or rank in self._gone:
            problem = f"has closed its logbook.\n{SAME_EPOCHS}"
        elif has_left:
            problem = f"has ended more epochs of it.\n{SAME_EPOCHS}"
        elif has_died(status.process):
            problem = "has died.\nLook at its output, or for a lack of memory."
        else:
            return
        doing = printable(request.doing)
        raise LogbookStateError(f"Rank {self.mailbox.rank} cannot {doing}: rank {rank} {problem}")

    def _check_same_meeting(
        self, meeting: Meeting, request: Request, rank: int, status: Status
    ) -> None:
        """On the first rank: if `rank` waits at another meeting, raise here and there."""
        other = status.meeting
        if other is not None and other != meeting and not self._is_over(other):
            wishes = f"rank 0 wants to {request.doing}; rank {rank} wants to {status.doing}"
            problem = f"The ranks are out of step: {printable(wishes)}.\n{SAME_EPOCHS}"
            self.mailbox.put(other.key("reply"), {"error": problem})
            raise LogbookStateError(problem)

    def _has_waited(self, request: Request, seconds: float, whom: str) -> str:
        doing = printable(request.doing)
        return f"Rank {self.mailbox.rank} has waited {seconds:.0f} s to {doing}, for {whom}"

    def _who_is_missing(self, meeting: Meeting, slow_too: bool) -> str:
        """Name the ranks that have not begun the epoch or, if there are none, the slow ones."""
        elsewhere, slow = [], []
        fix = SAME_EPOCHS
        for rank in range(self.mailbox.size):
            status = self.status_of(rank)
            if status is None:
                elsewhere.append(rank)
                fix = f"{SAME_EPOCHS} {_SAME_FUNCTION}"
            elif status.meeting != meeting:
                has_same_count = status.ended.get(meeting.stage, 0) == meeting.ended
                if meeting.stage in status.open_stages and has_same_count:
                    slow.append(rank)
                else:
                    elsewhere.append(rank)
        if elsewhere:
            return f"{listed_ranks(elsewhere)}, not yet there.\n{fix}"
        if not slow_too:
            return ""
        return (
            f"{listed_ranks(slow)}, still in that epoch.\nIf it is stuck in a collective, leave "
            "that part of the loop on every rank before the epoch ends."
        )


def listed_ranks(ranks: Collection[int]) -> str:
    """Return up to ten of `ranks`, for a message."""
    noun = "ranks" if len(ranks) > 1 else "rank"
    more = f" and {len(ranks) - 10} more" if len(ranks) > 10 else ""
    return f"{noun} {', '.join(map(str, sorted(ranks)[:10]))}{more}"
