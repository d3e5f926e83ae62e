"""Where all ranks wait for each other: an epoch's end, a flush, a synced state and the close.

Each rank sends the first rank an arrival, and that one answers them all. Whoever waits looks at the
others' statuses, to tell what it waits for, and to raise once that can never come.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from hooklog._core.reporter import Reporter
from hooklog._core.text import printable
from hooklog._logbook import slips
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.mailbox import Mailbox, has_died, this_process
from hooklog._logbook.errors import LogbookStateError

_LOOK_EVERY = 0.1
_LINGER = 1.0

EPOCH = "epoch"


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
    put_off_after: float | None = None
    patience: float | None = None
    is_closing: bool = False
    leaves: bool = False


class PutOff(Exception):
    """The others have not come yet. This rank has arrived, and may ask for the answer again."""


class NoFirstRank(Exception):
    """At the close, the first rank has no such logbook, or has closed it."""


class Meetings:
    """One rank's part in the meetings of one logbook.

    Attributes:
        ended: How many epochs of each stage are over, since the ranks first met. So it does not
            matter which of them have loaded a state.
        count: It grows with each meeting. No step from before one is held after it.
        status: What the other ranks see of this one.
    """

    def __init__(self, mailbox: Mailbox, reporter: Reporter) -> None:
        self._mailbox, self._reporter = mailbox, reporter
        self.ended: Counter[str] = Counter()
        self.count = 0
        self._turns: Counter[tuple[str, str]] = Counter()
        self._arrived_at: dict[tuple[str, str], Meeting] = {}
        self.status: dict[str, Any] = {"process": this_process(), "ended": self.ended}
        self.tell(open=[], meeting=None, is_closed=False, cause=None)
        # The rest is the first rank's alone.
        self._arrivals: dict[Meeting, dict[int, Any]] = {}
        self._gone: dict[int, Meeting] = {}  # each rank that has closed, with its last meeting
        self._absent: set[int] = set()  # those that close() has given up
        self._to_delete: list[str] = []

    def tell(self, **changes: Any) -> None:
        self.status.update(changes)
        self._mailbox.put(f"status/{self._mailbox.rank}", self.status)

    def status_of(self, rank: int) -> Any:
        return self._mailbox.get(f"status/{rank}")

    def end_epoch(self, stage: str) -> None:
        self.ended[stage] += 1
        self._turns[EPOCH, stage] = 0
        self.count = self.ended.total() << 32  # alike also on a rank that has missed the answer
        self._arrivals = {it: each for it, each in self._arrivals.items() if not self._is_over(it)}

    def receive(self, rank: int, arrival: Any, key: str) -> None:
        """On the first rank: note that `rank` has come to a meeting, with the post `key`."""
        meeting = Meeting(*arrival["meeting"])
        if not self._is_over(meeting):
            self._arrivals.setdefault(meeting, {})[rank] = arrival["content"]
        if arrival["leaves"] is not None:
            self._gone[rank] = meeting
            self._to_delete += [*arrival["leaves"], key]

    def arrive(self, visit: Visit, send: Callable[[Any], None]) -> None:
        """Come to the meeting, once. `send` sends an arrival, after all steps before it."""
        meeting = self._next(visit.kind, visit.stage)
        if self._arrived_at.get(meeting[:2]) != meeting:
            self._arrived_at[meeting[:2]] = meeting
            self.tell(meeting=meeting, doing=visit.doing, is_end=visit.is_end)
            leaves = self._mailbox.undeleted() if visit.leaves else None
            send({"meeting": meeting, "content": visit.content, "leaves": leaves})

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
            if self._mailbox.rank == 0:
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
        """On the first rank, after a last meeting to which all have come."""
        statuses = [f"status/{rank}" for rank in range(self._mailbox.size)]
        self._mailbox.delete(*self._to_delete, *statuses, "posts", "progress")

    def have_all_come(self) -> bool:
        return not self._absent

    def _next(self, kind: str, stage: str) -> Meeting:
        return Meeting(kind, stage, self.ended[stage] if stage else 0, self._turns[kind, stage])

    def _is_over(self, meeting: Meeting) -> bool:
        return meeting < self._next(meeting.kind, meeting.stage)

    def _host(self, meeting: Meeting, visit: Visit, listen: Callable[[], bool]) -> Any:
        arrivals, ranks = self._arrivals[meeting], range(self._mailbox.size)
        # A rank that has closed with nothing to read needs no answer to the others' flushes.
        excused = {rank for rank, last in self._gone.items() if last[:3] == meeting[:3]}
        excused |= self._absent
        silence = _Silence()

        def awaited() -> list[int]:
            if listen():
                silence.start_over()
            return [rank for rank in ranks if rank not in arrivals and rank not in excused]

        try:
            for seen in self._wait(meeting, visit, awaited):
                for rank, status in seen.items():
                    if self._gives_up(visit, status, silence.seconds()):
                        excused.add(rank)
                        self._give_up(rank, status)
                    elif problem := self._problem(meeting, visit, rank, status):
                        raise LogbookStateError(problem)
            answer = visit.combine([arrivals.get(rank) for rank in ranks])
        except LogbookStateError as error:
            self._mailbox.put(meeting.key("reply"), {"error": str(error)})
            raise
        self.count += visit.patience is None
        self._answer(meeting, answer, len(arrivals.keys() - self._gone.keys()) - 1)
        return answer

    def _answer(self, meeting: Meeting, answer: Any, readers: int) -> None:
        """Stay until the others have it, since the store may end with this process."""
        reply, taken = meeting.key("reply"), meeting.key("taken")
        self._mailbox.put(reply, {"answer": answer, "count": self.count})
        for waited in waits.pauses(self._mailbox.size):
            if self._mailbox.add(taken, 0) >= readers:
                self._mailbox.delete(reply, taken)
                return
            if waited > _LINGER:
                self._to_delete += [reply, taken]
                return

    def _await_answer(self, meeting: Meeting, visit: Visit) -> Any:
        replies = []

        def awaited() -> list[int]:
            if (reply := self._mailbox.get(meeting.key("reply"))) is not None:
                replies.append(reply)
            return [] if replies else [0]

        silence = _Silence()
        for seen in self._wait(meeting, visit, awaited):
            status = seen[0]
            if status and status["meeting"] == list(meeting) and not has_died(status["process"]):
                silence.start_over()  # it is there, and waits for another rank
            if self._gives_up(visit, status, silence.seconds()):
                if status is None or status["is_closed"]:
                    raise NoFirstRank
                return None
            if problem := self._problem(meeting, visit, 0, status):
                raise LogbookStateError(problem)
        if not replies:
            return None
        if "error" in replies[0]:
            raise LogbookStateError(replies[0]["error"])
        self._mailbox.delete_sent(float("inf"))
        self._mailbox.add(meeting.key("taken"), 1)
        self.count = replies[0]["count"]
        return replies[0]["answer"]

    def _wait(
        self, meeting: Meeting, visit: Visit, awaited: Callable[[], list[int]]
    ) -> Iterator[dict[int, Any]]:
        """Go on until no rank is awaited. Now and then, yield the status of those that are."""
        next_look, told = _LOOK_EVERY, 0.0
        # The first rank's patience ends first, so that the others still get its answer.
        patience = visit.patience and visit.patience + _LINGER * bool(self._mailbox.rank)
        for waited in waits.pauses(self._mailbox.size):
            ranks = awaited()
            if not ranks or (patience is not None and waited >= patience):
                return
            if waited < next_look or patience is not None:
                continue
            next_look = waited + max(_LOOK_EVERY, self._mailbox.size / 500)
            statuses = {rank: self.status_of(rank) for rank in ranks}
            # One of them may have come, and moved on, in the meantime.
            if seen := {rank: statuses[rank] for rank in awaited()}:
                yield seen
                if visit.put_off_after is not None and waited >= visit.put_off_after:
                    raise PutOff
                if waited >= self._mailbox.timeout:
                    raise LogbookStateError(self._waiting(meeting, visit, waited, slow_too=True))
                for moment in (waits.SILENCE, waits.SLOW):
                    if told < moment <= waited:
                        message = self._waiting(meeting, visit, waited, moment > waits.SILENCE)
                        told = float("inf") if message else moment
                        if message:
                            self._reporter.warn(message, f"waiting to {visit.doing}")

    def _gives_up(self, visit: Visit, status: Any, silence: float) -> bool:
        if not visit.is_closing:
            return False
        if status is None:
            return silence >= 0.9 * min(waits.SILENCE, self._mailbox.timeout)
        if status["is_closed"]:
            return status["cause"] is None
        return silence >= min(waits.CLOSE, 0.9 * self._mailbox.timeout)

    def _give_up(self, rank: int, status: Any) -> None:
        self._absent.add(rank)
        if status is not None and not status["is_closed"]:
            self._reporter.warn(slips.closed_without(rank))

    def _problem(self, meeting: Meeting, visit: Visit, rank: int, status: Any) -> str | None:
        """Say why `rank` can never come, if its status shows that."""
        if status is None:
            return None
        start = printable(f"Rank {self._mailbox.rank} cannot {visit.doing}")
        has_left = status["ended"].get(meeting.stage, 0) > meeting.ended
        if (status["is_closed"] or has_left) and status["cause"]:
            what = "has stopped" if status["is_closed"] else "has left the epoch"
            return (
                f"{start}: rank {rank} {what} with {printable(status['cause'])}\nLook at its "
                "output. An exception that ends an epoch has to end it on every rank."
            )
        if status["is_closed"] or rank in self._gone:
            return f"{start}: rank {rank} has closed its logbook.\n{slips.SAME_EPOCHS}"
        if has_left:
            return f"{start}: rank {rank} has ended more epochs of it.\n{slips.SAME_EPOCHS}"
        if has_died(status["process"]):
            return f"{start}: rank {rank} has died.\nLook at its output, or for a lack of memory."
        other = status["meeting"] and Meeting(*status["meeting"])
        if self._mailbox.rank or not other or other == meeting or self._is_over(other):
            return None
        wishes = f"rank 0 wants to {visit.doing}; rank {rank} wants to {status['doing']}"
        problem = f"The ranks are out of step: {printable(wishes)}.\n{slips.SAME_EPOCHS}"
        self._mailbox.put(other.key("reply"), {"error": problem})
        return problem

    def _waiting(self, meeting: Meeting, visit: Visit, waited: float, slow_too: bool) -> str:
        """Say which ranks have not come; or nothing, if they are only slow and that is no news."""
        elsewhere: list[int] = []
        slow: list[int] = []
        has_none = False
        for rank in range(self._mailbox.size):
            status = self.status_of(rank)
            if status and status["meeting"] == list(meeting):
                continue
            has_none |= status is None
            is_in_epoch = status and status["ended"].get(meeting.stage, 0) == meeting.ended
            is_in_epoch = is_in_epoch and meeting.stage in status["open"]
            (slow if is_in_epoch else elsewhere).append(rank)
        start = printable(f"Rank {self._mailbox.rank} has waited {waited:.0f} s to {visit.doing}")
        if elsewhere:
            fix = f"{slips.SAME_EPOCHS} {slips.SAME_FUNCTION}" if has_none else slips.SAME_EPOCHS
            return f"{start}, for {slips.ranks(elsewhere)}, not yet there.\n{fix}"
        if not slow_too:
            return ""
        return (
            f"{start}, for {slips.ranks(slow)}, still in that epoch.\nIf it is stuck in a "
            "collective, leave that part of the loop on every rank before the epoch ends."
        )


class _Silence:
    def __init__(self) -> None:
        self.start_over()

    def start_over(self) -> None:
        self._since = time.monotonic()

    def seconds(self) -> float:
        return time.monotonic() - self._since
