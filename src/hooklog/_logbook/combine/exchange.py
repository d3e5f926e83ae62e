"""One rank's traffic with the others. It all goes through torch's store.

A collective of ours could pair with one of DDP's, and the job would hang without a word.
"""

import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from hooklog._logbook.combine import waits
from hooklog._logbook.combine.mailbox import Mailbox
from hooklog._logbook.combine.meetings import Meetings, NoFirstRank, Visit, listed_ranks
from hooklog._logbook.combine.merger import Merger
from hooklog._logbook.combine.posts import Mark, encode_post, open_post
from hooklog._logbook.combine.shares import Shares
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.hold.tally import Step
from hooklog._logbook.record import Record

_HELD_VALUES = 50_000  # the store carries 8 MB at once
_AFTER_ALL_STEPS = 2**62


class Exchange:
    """Marks this rank's steps and posts them. On the first rank it merges everyone's.

    Attributes:
        owes_steps: Whether steps have ended that it has not been given yet, since their values
            are on a device or in an unfinished window.
        summaries: This rank's since the last meeting of an epoch.
        has_met_at_close: Whether this rank has been at the last meeting.
    """

    def __init__(self, mailbox: Mailbox, delivery: Delivery, is_window: bool) -> None:
        self.mailbox, self._delivery = mailbox, delivery
        self.meetings = Meetings(mailbox, delivery.reporter)
        self.merger = Merger(mailbox.size, delivery, is_window) if mailbox.rank == 0 else None
        self.owes_steps = self.has_met_at_close = False
        self.summaries: dict[str, float] = {}
        self._shares: dict[str, Shares] = {}
        self._held: list[tuple[str, Mark, Step | None]] = []
        self._held_values = 0
        self._steps = 0  # since the last meeting
        self._is_busy = False  # a step has ended since the thread last looked
        self._opened_at = self._posted_at = self._sent_at = time.monotonic()
        self._progress: Any = None
        self._has_had_values = False
        self._announced: list[Visit] = []
        self._lock = threading.RLock()  # for sending, which the thread does too
        self._closed = threading.Event()
        self._thread = None
        if self.merger is None:
            arguments = weakref.ref(self), self._closed
            self._thread = threading.Thread(target=_watch, args=arguments, daemon=True)
            self._thread.start()

    # Steps

    def add(self, step: Step) -> None:
        """Hold a step whose values are on the host."""
        stage = step.record.stage
        if step.is_window:
            self.shares(stage).add(step)
        self.meetings.marks[stage] = mark = self._mark_of(step)
        self._held.append((stage, mark, step))
        self._held_values += len(step.weights) + sum(len(it.entries) + 1 for it in step.tallies)
        self._steps += 1
        self._is_busy, self.owes_steps = True, False
        # Ranks that post at the same steps send the same header, which is quickest to merge.
        if self._steps % waits.HELD_STEPS == 0 or self._held_values > _HELD_VALUES:
            self.post()
        else:
            self.keep_up()

    def is_idle(self) -> bool:
        """Return whether none of this rank's steps is still on its way."""
        return not self._held and not (self.merger and self.merger.is_behind())

    def keep_up(self, *, patiently: bool = False) -> None:
        if time.monotonic() - self._posted_at >= waits.HELD:
            self.post(patiently=patiently)

    def post(self, *, patiently: bool = False) -> None:
        """Send the held steps. The first rank then delivers what is complete."""
        self._send(None)
        self._posted_at = time.monotonic()
        if self.merger is not None:
            self._listen()
            self.merger.deliver(patiently=patiently)
            self._publish_progress()
        else:
            self._read_progress()
        for stage, shares in self._shares.items():
            if self._progress and stage in self._progress["passed"]:
                shares.delete(tuple(self._progress["passed"][stage]))

    def post_if_idle(self) -> None:
        """For the thread: post for a rank that has stopped taking steps, as in a collective.

        Reading a device from here could disturb the training. So for steps that are still on
        one, it sends an empty post now and then, and the first rank goes on waiting for them.
        """
        with suppress(LogbookStateError), self._lock:  # the training thread will get that error too
            was_busy, self._is_busy = self._is_busy, False
            if not was_busy:
                for visit in self._announced:
                    self._arrive(visit)
                is_overdue = time.monotonic() - self._sent_at > waits.SILENCE / 4
                self._send(None, even_if_empty=self.owes_steps and is_overdue)

    def wait_for_steps(self, seconds: float) -> None:
        """Post. The first rank waits up to `seconds` for the others to pass its own steps."""
        for waited in waits.pauses(self.mailbox.size):
            self.post(patiently=True)
            if self.merger is None or not self.merger.is_behind() or waited >= seconds:
                return

    def add_record(self, record: Record) -> None:
        """On the first rank: give the sinks a record after the steps before it."""
        assert self.merger is not None
        self._send(None)
        self.merger.add_record(record)
        self._listen()
        self.merger.deliver(patiently=True)

    def _mark_of(self, step: Step) -> Mark:
        stage = step.record.stage
        start = self.meetings.ended[stage], self.meetings.count
        last = self.meetings.marks.get(stage, ())
        rollbacks, number, repeats = last[2:] if last[:2] == start else (0, -1, 0)
        if step.is_afterthought:  # all ranks' make one record, however many steps they took
            return (*start, _AFTER_ALL_STEPS, 0, 0)
        now = step.record.step if step.is_numbered else number + 1
        if now < number:
            return (*start, rollbacks + 1, now, 0)
        return (*start, rollbacks, now, repeats + 1 if now == number else 0)

    def _send(self, arrival: Any, even_if_empty: bool = False) -> None:
        with self._lock:
            steps = self._held.copy()  # a step may be appended meanwhile
            if not steps and arrival is None and not even_if_empty:
                return
            del self._held[: len(steps)]
            self._has_had_values |= self._held_values > 0
            self._held_values, self._sent_at = 0, time.monotonic()
            post = encode_post(self.mailbox.rank, steps, arrival)
            if self.merger is None:
                self.mailbox.send(post)
                return
        self._take_in({"": post})

    def _listen(self) -> bool:
        self._take_in(posts := self.mailbox.collect())
        return bool(posts)

    def _take_in(self, posts: dict[str, bytes]) -> None:
        assert self.merger is not None
        opened = {key: open_post(post) for key, post in posts.items()}
        self.merger.receive(opened.values())
        for key, post in opened.items():
            if post.arrival is not None:
                self.meetings.receive(post.rank, post.arrival, key)

    def _publish_progress(self, is_closed: bool = False) -> None:
        assert self.merger is not None
        read, passed = self.mailbox.read_so_far(), self.merger.passed()
        progress = {"read": read, "passed": passed, "is_closed": is_closed}
        if progress != self._progress:
            self._progress = progress
            self.mailbox.put("progress", progress)

    def _read_progress(self) -> None:
        self._progress = self.mailbox.get("progress")
        if self._progress is not None:
            with self._lock:
                self.mailbox.delete_sent(self._progress["read"])
            is_unread = self._progress["is_closed"] and self.mailbox.undeleted()
        else:
            is_overdue = time.monotonic() - self._opened_at > waits.SLOW
            is_unread = is_overdue and self.meetings.status_of(0) is None
        if is_unread and self._has_had_values:
            self._delivery.postpone_warning(str(NoFirstRank(self.mailbox.rank)))

    def shares(self, stage: str) -> Shares:
        if stage not in self._shares:
            self._shares[stage] = Shares(stage, self.meetings)
        return self._shares[stage]

    # Meetings

    def announce(self, visit: Visit) -> None:
        """Arrive at a meeting in a moment, unless an exception leaves its epoch before that."""
        if self.merger is None:
            with self._lock:
                self._announced.append(visit)
                self._is_busy = True

    def _arrive(self, visit: Visit) -> None:
        with self._lock:
            self._announced = [it for it in self._announced if it.stage != visit.stage]
            if visit.is_end:
                self._finish_steps(visit.stage)
                self.meetings.status["shares"] = self.shares(visit.stage).last_stored()
            self.meetings.arrive(visit, self._send)

    def meet(self, visit: Visit) -> Any:
        """Return the meeting's answer, or None. The steps before it have then been delivered."""
        self._arrive(visit)
        self._steps = 0
        answer = self.meetings.attend(visit, self._listen_while_waiting)
        if self.merger is not None and visit.patience is None:
            self.merger.deliver_all()
        return answer

    def end_epoch(self, stage: str) -> None:
        """Count an epoch that has been reduced, or left."""
        if stage in self._shares:
            self._shares.pop(stage).delete(None)
        self.meetings.end_epoch(stage)

    def leave_epoch(self, stage: str, cause: str | None) -> None:
        """Leave an epoch without its meeting, and say so to whoever waits there."""
        with self._lock:
            self._announced = []
        if self.merger is None:  # the first rank only needs the others to pass its own steps
            self._finish_steps(stage)
        self._send(None)
        self.end_epoch(stage)
        self.meetings.tell(cause=cause)
        self._deliver_what_comes(cause)

    def may_leave(self) -> bool:
        """At the last meeting: whether this rank knows that its values reach the first rank."""
        if self.merger is not None:
            return False
        if not (self._has_had_values or self._held_values or self.summaries):
            return True
        first = self.meetings.status_of(0)
        return first is not None and not first["is_closed"]

    def close(self, cause: str | None) -> None:
        """Take no more part. `cause` is the error that ends this rank's run, if one does."""
        has_met = self.has_met_at_close
        self._closed.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        if self.merger is None:
            if not has_met:
                for stage in self.meetings.marks:
                    self._finish_steps(stage)
                self._send(None)
                self.meetings.tell(is_closed=True, cause=cause)
        elif has_met and not self.meetings.absent:
            self.meetings.clean_up()
        else:
            self.meetings.tell(is_closed=True, cause=cause)
            if not has_met:
                self._deliver_what_comes(cause)
            self._publish_progress(is_closed=True)

    def _finish_steps(self, stage: str) -> None:
        self._held.append((stage, (self.meetings.ended[stage] + 1,), None))

    def _listen_while_waiting(self) -> bool:
        assert self.merger is not None
        if has_news := self._listen():
            self.merger.deliver(patiently=True)
            self._publish_progress()
        return has_news

    def _deliver_what_comes(self, cause: str | None) -> None:
        if self.merger is None:
            return
        try:
            self.wait_for_steps(waits.GRACE if cause else waits.DROPPED)
        finally:
            if missing := self.merger.missing():
                self._delivery.postpone_warning(
                    f"The last steps are delivered without the values of {listed_ranks(missing)}, "
                    "which never came."
                )
            self.merger.deliver_all()


def _watch(reference: "weakref.ref[Exchange]", closed: threading.Event) -> None:
    while not closed.wait(waits.IDLE) and (exchange := reference()) is not None:
        exchange.post_if_idle()
        del exchange  # it must not keep a dropped logbook alive
