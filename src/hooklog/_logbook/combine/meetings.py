"""Where all ranks wait for each other: an epoch's end, a flush, a synced state and the close.

Each rank sends the first rank an arrival, and that one answers them all. Whoever waits looks at the
others' statuses, to tell what it waits for, and to raise once that can never come.
"""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from hooklog._core.reporter import Reporter
from hooklog._core.text import printable
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.mailbox import Mailbox, has_died, this_process
from hooklog._logbook.combine.posts import Mark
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
    """What the ranks call one meeting. Only a meeting of the kind EPOCH has a stage."""

    kind: str
    stage: str
    ended: int  # how many epochs of the stage are over
    turn: int  # how many such meetings there have been since

    def key(self, folder: str) -> str:
        return f"{folder}/{json.dumps(self)}"


@dataclass
class Visit:
    """What one rank wants of a meeting.

    Attributes:
        doing: It completes "Rank 0 wants to ...".
        combine: On the first rank, it turns each rank's content into the answer. It gets None for
            a rank that has been given up.
        is_end: Whether this rank's epoch is over.
        put_off_after: Seconds after which to raise `PutOff`.
        patience: Seconds after which to go on without the missing ranks, wherever they are.
        is_closing: Whether to give up on ranks that stay silent.
        leaves: Whether to go without the answer, for good.
    """

    kind: str
    stage: str
    doing: str
    content: Any
    combine: Callable[[list[Any]], Any]
    is_end: bool = False
    put_off_after: float = math.inf
    patience: float | None = None
    is_closing: bool = False
    leaves: bool = False


class PutOff(Exception):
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
        marks: The mark of each stage's last step.
        status: What the other ranks see of this one.
        absent: On the first rank, those that `close()` has given up.
    """

    def __init__(self, mailbox: Mailbox, reporter: Reporter) -> None:
        self.mailbox, self.reporter = mailbox, reporter
        self.ended: Counter[str] = Counter()
        self.count = 0
        self.marks: dict[str, Mark] = {}
        self._turns: Counter[tuple[str, str]] = Counter()
        self._arrived_at: dict[tuple[str, str], Meeting] = {}
        self.status: dict[str, Any] = {"process": this_process(), "ended": self.ended}
        self.tell(open=[], meeting=None, is_closed=False, cause=None)
        # The rest is the first rank's alone.
        self.absent: set[int] = set()
        self._arrivals: dict[Meeting, dict[int, Any]] = {}
        self._gone: dict[int, Meeting] = {}  # each rank that has left, with its last meeting
        self._to_delete: list[str] = []

    def tell(self, **changes: Any) -> None:
        self.status.update(changes)
        self.mailbox.put(f"status/{self.mailbox.rank}", self.status)

    def status_of(self, rank: int) -> Any:
        return self.mailbox.get(f"status/{rank}")

    def end_epoch(self, stage: str) -> None:
        self.ended[stage] += 1
        self._turns[EPOCH, stage] = 0
        self.count = self.ended.total() << 32  # alike also on a rank that has missed the answer
        self._arrivals = {it: each for it, each in self._arrivals.items() if not self._is_over(it)}

    def arrive(self, visit: Visit, send: Callable[[Any], None]) -> None:
        """Come to the meeting, once. `send` sends an arrival, after all steps before it."""
        meeting = self._next(visit.kind, visit.stage)
        if self._arrived_at.get(meeting[:2]) != meeting:
            self._arrived_at[meeting[:2]] = meeting
            self.tell(meeting=meeting, doing=visit.doing, is_end=visit.is_end)
            leaves = self.mailbox.undeleted() if visit.leaves else None
            send({"meeting": meeting, "content": visit.content, "leaves": leaves})

    def receive(self, rank: int, arrival: Any, key: str) -> None:
        """On the first rank: note that `rank` has come to a meeting, with the post `key`."""
        meeting = Meeting(*arrival["meeting"])
        if not self._is_over(meeting):
            self._arrivals.setdefault(meeting, {})[rank] = arrival["content"]
        if arrival["leaves"] is not None:
            self._gone[rank] = meeting
            self._to_delete += [*arrival["leaves"], key]

    def attend(self, visit: Visit, listen: Callable[[], bool]) -> Any:
        """After `arrive`: return the answer, or None if this rank goes on without it.

        Args:
            visit: What this rank wants.
            listen: Takes in what has been sent to the first rank. Returns whether there was any.

        Raises:
            LogbookStateError: A rank has died, has left or is at another meeting.
        """
        meeting = self._next(visit.kind, visit.stage)
        is_put_off = False
        try:
            if self.mailbox.rank == 0:
                return self._host(meeting, visit, listen)
            return None if visit.leaves else self._await_answer(meeting, visit)
        except PutOff:
            is_put_off = True
            raise
        finally:
            if not is_put_off:
                self._turns[visit.kind, visit.stage] += 1
                self._arrivals.pop(meeting, None)

    def clean_up(self) -> None:
        """On the first rank: delete the logbook's keys, once all ranks have closed it."""
        statuses = [f"status/{rank}" for rank in range(self.mailbox.size)]
        self.mailbox.delete(*self._to_delete, *statuses, "posts", "progress")

    def _next(self, kind: str, stage: str) -> Meeting:
        return Meeting(kind, stage, self.ended[stage], self._turns[kind, stage])

    def _is_over(self, meeting: Meeting) -> bool:
        return meeting < self._next(meeting.kind, meeting.stage)

    # Waiting

    def _host(self, meeting: Meeting, visit: Visit, listen: Callable[[], bool]) -> Any:
        """On the first rank: wait for all arrivals, and answer them."""
        arrivals, ranks = self._arrivals[meeting], range(self.mailbox.size)
        # A rank that has closed with nothing to read needs no answer to the others' flushes.
        excused = {rank for rank, last in self._gone.items() if last[:3] == meeting[:3]}
        heard_at = time.monotonic()

        def awaited() -> set[int]:
            nonlocal heard_at
            if listen():
                heard_at = time.monotonic()
            return set(ranks) - arrivals.keys() - excused - self.absent

        try:
            for rank, status in self._wait(meeting, visit, awaited):
                if visit.is_closing and self._is_given_up(status, heard_at):
                    self._give_up(rank, status)
                else:
                    self._check_can_come(meeting, visit, rank, status)
                    self._check_same_meeting(meeting, visit, rank, status)
            answer = visit.combine([arrivals.get(rank) for rank in ranks])
        except LogbookStateError as error:
            self.mailbox.put(meeting.key("reply"), {"error": str(error)})
            raise
        self.count += visit.patience is None
        self._answer(meeting, answer, len(arrivals.keys() - self._gone.keys()) - 1)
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

    def _await_answer(self, meeting: Meeting, visit: Visit) -> Any:
        reply, heard_at = None, time.monotonic()

        def awaited() -> set[int]:
            nonlocal reply
            reply = reply or self.mailbox.get(meeting.key("reply"))
            return set() if reply else {0}

        for _, status in self._wait(meeting, visit, awaited):
            if _is_at(status, meeting) and not has_died(status["process"]):
                heard_at = time.monotonic()  # it is there, and waits for another rank
            if visit.is_closing and self._is_given_up(status, heard_at):
                if status is None or status["is_closed"]:
                    raise NoFirstRank(self.mailbox.rank)
                return None
            self._check_can_come(meeting, visit, 0, status)
        if reply is None:
            return None
        if "error" in reply:
            raise LogbookStateError(reply["error"])
        self.mailbox.delete_sent(math.inf)
        self.mailbox.add(meeting.key("taken"), 1)
        self.count = reply["count"]
        return reply["answer"]

    def _wait(
        self, meeting: Meeting, visit: Visit, awaited: Callable[[], set[int]]
    ) -> Iterator[tuple[int, Any]]:
        """Go on until no rank is `awaited`. Now and then, yield each that is, with its status."""
        next_look, limit = waits.LOOK, math.inf
        if visit.patience is not None:  # the first rank's ends first, so the others get its answer
            next_look, limit = math.inf, visit.patience + waits.LINGER * bool(self.mailbox.rank)
        moments = [waits.SILENCE, waits.SLOW]
        for waited in waits.pauses(self.mailbox.size):
            if not (ranks := awaited()) or waited >= limit:
                return
            if waited < next_look:
                continue
            next_look = waited + max(waits.LOOK, self.mailbox.size / 500)
            statuses = {rank: self.status_of(rank) for rank in ranks}
            if not (ranks := awaited()):  # they have come in the meantime, and may have moved on
                return
            yield from ((rank, statuses[rank]) for rank in sorted(ranks))
            if waited >= visit.put_off_after:
                raise PutOff
            self._tell_of_wait(meeting, visit, waited, moments)

    def _is_given_up(self, status: Any, heard_at: float) -> bool:
        """Return whether `close()` waits no longer for the rank that has `status`."""
        if status is not None and status["is_closed"]:
            return status["cause"] is None
        limit = 0.9 * waits.SILENCE if status is None else waits.CLOSE
        return time.monotonic() - heard_at >= min(limit, 0.9 * self.mailbox.timeout)

    def _give_up(self, rank: int, status: Any) -> None:
        self.absent.add(rank)
        if status is not None and not status["is_closed"]:
            self.reporter.warn(
                f"close() has stopped waiting for rank {rank}, so its last values may be missing."
                "\nClose the logbook on every rank, at the same point of the program."
            )

    # Telling why a rank does not come

    def _check_can_come(self, meeting: Meeting, visit: Visit, rank: int, status: Any) -> None:
        """Raise if `status` shows that `rank` has stopped, or is past the meeting."""
        if status is None:
            return
        has_left = status["ended"].get(meeting.stage, 0) > meeting.ended
        if (status["is_closed"] or has_left) and status["cause"]:
            what = "has stopped" if status["is_closed"] else "has left the epoch"
            problem = (
                f"{what} with {printable(status['cause'])}\nLook at its output. An exception that "
                "ends an epoch has to end it on every rank."
            )
        elif status["is_closed"] or rank in self._gone:
            problem = f"has closed its logbook.\n{SAME_EPOCHS}"
        elif has_left:
            problem = f"has ended more epochs of it.\n{SAME_EPOCHS}"
        elif has_died(status["process"]):
            problem = "has died.\nLook at its output, or for a lack of memory."
        else:
            return
        doing = printable(visit.doing)
        raise LogbookStateError(f"Rank {self.mailbox.rank} cannot {doing}: rank {rank} {problem}")

    def _check_same_meeting(self, meeting: Meeting, visit: Visit, rank: int, status: Any) -> None:
        """On the first rank: if `rank` waits at another meeting, raise here and there."""
        other = status and status["meeting"] and Meeting(*status["meeting"])
        if other and other != meeting and not self._is_over(other):
            wishes = f"rank 0 wants to {visit.doing}; rank {rank} wants to {status['doing']}"
            problem = f"The ranks are out of step: {printable(wishes)}.\n{SAME_EPOCHS}"
            self.mailbox.put(other.key("reply"), {"error": problem})
            raise LogbookStateError(problem)

    def _tell_of_wait(
        self, meeting: Meeting, visit: Visit, waited: float, moments: list[float]
    ) -> None:
        """Raise at the group's timeout. Before it, warn at the first of `moments` with news."""
        is_timeout = waited >= self.mailbox.timeout
        if not is_timeout and waited < min(moments, default=math.inf):
            return
        moments[:] = [moment for moment in moments if moment > waited]
        whom = self._who_is_missing(meeting, slow_too=is_timeout or waited >= waits.SLOW)
        doing = printable(visit.doing)
        message = f"Rank {self.mailbox.rank} has waited {waited:.0f} s to {doing}, for {whom}"
        if is_timeout:
            raise LogbookStateError(message)
        if whom:
            moments.clear()
            self.reporter.warn(message, f"waiting to {visit.doing}")

    def _who_is_missing(self, meeting: Meeting, slow_too: bool) -> str:
        """Name the ranks that have not begun the epoch or, if there are none, the slow ones."""
        statuses = {rank: self.status_of(rank) for rank in range(self.mailbox.size)}
        missing = {rank for rank, status in statuses.items() if not _is_at(status, meeting)}
        slow = {rank for rank in missing if _is_in_epoch(statuses[rank], meeting)}
        if missing - slow:
            fix = f"{SAME_EPOCHS} {_SAME_FUNCTION}" if None in statuses.values() else SAME_EPOCHS
            return f"{listed_ranks(missing - slow)}, not yet there.\n{fix}"
        if not slow_too:
            return ""
        return (
            f"{listed_ranks(slow)}, still in that epoch.\nIf it is stuck in a collective, leave "
            "that part of the loop on every rank before the epoch ends."
        )


def listed_ranks(ranks: Collection[int]) -> str:
    more = f" and {len(ranks) - 10} more" if len(ranks) > 10 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)[:10]))}{more}"


def _is_at(status: Any, meeting: Meeting) -> bool:
    return status is not None and status["meeting"] == list(meeting)


def _is_in_epoch(status: Any, meeting: Meeting) -> bool:
    has_begun = status is not None and meeting.stage in status["open"]
    return has_begun and status["ended"].get(meeting.stage, 0) == meeting.ended
