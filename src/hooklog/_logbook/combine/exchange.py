"""One rank's traffic with the others: it posts this rank's steps, and takes it to meetings.

Steps are held, and posted 64 at a time or once a second. Each time that the first rank posts its
own, it also collects the others' posts and lets its `Merger` deliver what is complete. Then it
puts a `Receipt`, from which the others see what they may delete from the store.

A rank may stop ending steps while it still holds some, as when it waits in a collective. So on
every rank but the first, a small thread posts them.
"""

import threading
import time
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from hooklog._logbook.combine import waits
from hooklog._logbook.combine.mailbox import Mailbox
from hooklog._logbook.combine.meetings import Arrival, Meetings, NoFirstRank, Request, listed_ranks
from hooklog._logbook.combine.merger import Merger
from hooklog._logbook.combine.posts import BEFORE_ALL, StepId, encode_post, open_post
from hooklog._logbook.combine.shared_steps import SharedSteps
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.hold.tally import Step
from hooklog._logbook.record import Record

_HELD_VALUES = 50_000  # the store carries 8 MB at once
_AFTER_ALL_ROLLBACKS = 2**62


class Receipt(NamedTuple):
    """How far the first rank has come."""

    read: int  # it has all posts up to this number
    passed: dict[str, StepId]  # by stage, the last step that all ranks have passed
    is_closed: bool


class Exchange:
    """Posts this rank's steps. On the first rank it also merges those of all ranks.

    Attributes:
        merger: None on every rank but the first.
        owes_steps: Whether steps have ended that it has not been given yet, since their values
            are on a device or in an unfinished window.
        summaries: This rank's since the last meeting of an epoch.
        has_met_at_close: Whether this rank has been at the last meeting.
    """

    def __init__(self, mailbox: Mailbox, delivery: Delivery, is_window: bool) -> None:
        self.mailbox = mailbox
        self.meetings = Meetings(mailbox, delivery.reporter)
        self.merger = Merger(mailbox.size, delivery, is_window) if mailbox.rank == 0 else None
        self.owes_steps = False
        self.summaries: dict[str, float] = {}
        self.has_met_at_close = False
        self._delivery = delivery
        self._shared: dict[str, SharedSteps] = {}  # by stage
        self._last_ids: dict[str, StepId] = {}  # by stage
        self._held: list[tuple[str, StepId, Step | None]] = []
        self._held_values = 0
        self._has_had_values = False
        self._steps_since_meeting = 0
        self._opened_at = self._posted_at = self._sent_at = time.monotonic()
        self._receipt: Receipt | None = None

        # For the thread.
        self._is_busy = False  # a step has ended since it last looked
        self._has_sent_empty_post = False  # since the last other post
        self._announced: list[Request] = []
        self._lock = threading.RLock()  # for sending
        self._closed = threading.Event()
        self._thread = None
        if self.merger is None:
            arguments = weakref.ref(self), self._closed
            self._thread = threading.Thread(target=_watch, args=arguments, daemon=True)
            self._thread.start()

    # Steps

    def add(self, step: Step) -> None:
        """Hold a step whose values are on the host, and post the held ones if that is due."""
        stage = step.record.stage
        if step.is_window:
            self.share(step)
        self._last_ids[stage] = step_id = self._id_of(step)
        self._held.append((stage, step_id, step))
        self._held_values += len(step.weights)
        for tally in step.tallies:
            self._held_values += len(tally.entries) + 1
        self._steps_since_meeting += 1
        self._is_busy = True
        self.owes_steps = False
        # Ranks that post at the same steps send the same header, which is quickest to merge.
        if self._steps_since_meeting % waits.HELD_STEPS == 0 or self._held_values > _HELD_VALUES:
            self.post()
        else:
            self.post_if_due()

    def share(self, step: Step) -> None:
        """Put `step` where any rank can read it at once."""
        stage = step.record.stage
        self.shared_steps(stage).add(step, after=self._last_ids.get(stage, BEFORE_ALL))

    def shared_steps(self, stage: str) -> SharedSteps:
        if stage not in self._shared:
            self._shared[stage] = SharedSteps(stage, self.meetings)
        return self._shared[stage]

    def is_idle(self) -> bool:
        """Return whether none of this rank's steps is still on its way."""
        return not self._held and not (self.merger and self.merger.is_behind())

    def post_if_due(self, *, patiently: bool = False) -> None:
        if time.monotonic() - self._posted_at >= waits.HELD:
            self.post(patiently=patiently)

    def post(self, *, patiently: bool = False) -> None:
        """Send the held steps. The first rank then delivers what is complete.

        Unless `patiently`, the time since its last look counts against the ranks that are silent.
        """
        self._send()
        self._posted_at = time.monotonic()
        if self.merger is not None:
            self._listen(patiently=patiently)
        else:
            self._read_receipt()
        for stage, shared in self._shared.items():
            if self._receipt is not None and stage in self._receipt.passed:
                shared.delete(StepId(*self._receipt.passed[stage]))

    def post_if_idle(self) -> None:
        """For the thread: post for a rank that has stopped taking steps.

        Reading a device from here could disturb the training. So if the rank owes steps, it sends
        one empty post, which makes the first rank wait longer for it.
        """
        with suppress(LogbookStateError), self._lock:  # the training thread will get that error too
            if self._is_busy:
                self._is_busy = False
                return
            for request in self._announced:
                self._arrive(request)
            self._send()
            is_overdue = time.monotonic() - self._sent_at > waits.SILENCE / 4
            if self.owes_steps and is_overdue and not self._has_sent_empty_post:
                self.mailbox.send(encode_post(self.mailbox.rank, [], arrival=None))
                self._has_sent_empty_post = True

    def wait_for_steps(self, seconds: float) -> None:
        """Post. The first rank waits up to `seconds` for the others to pass its own steps."""
        for waited in waits.pauses(self.mailbox.size):
            self.post(patiently=True)
            if self.merger is None or not self.merger.is_behind() or waited >= seconds:
                return

    def add_record(self, record: Record) -> None:
        """On the first rank: give the sinks a record after the steps before it."""
        assert self.merger is not None
        self._send()
        self.merger.enqueue(record.stage, BEFORE_ALL, record)
        self._listen()

    def _id_of(self, step: Step) -> StepId:
        """Return the id of the step that follows the last one of its stage."""
        stage = step.record.stage
        epochs, meetings = self.meetings.ended[stage], self.meetings.count
        if step.is_after_last_step:  # all ranks' make one record, however many steps they took
            return StepId(epochs, meetings, rollbacks=_AFTER_ALL_ROLLBACKS, number=0)
        last = self._last_ids.get(stage, BEFORE_ALL)
        if last.epochs != epochs or last.meetings != meetings:
            last = StepId(epochs, meetings)
        number = step.record.step if step.is_numbered else last.number + 1
        if number < last.number:
            return StepId(epochs, meetings, last.rollbacks + 1, number)
        repeats = last.repeats + 1 if number == last.number else 0
        return StepId(epochs, meetings, last.rollbacks, number, repeats)

    def _send(self, arrival: Arrival | None = None) -> None:
        """Send one post with the held steps and `arrival`, if there is any of them."""
        with self._lock:
            steps = self._held.copy()  # a step may be appended meanwhile
            if not steps and arrival is None:
                return
            del self._held[: len(steps)]
            if self._held_values:
                self._has_had_values = True
            self._held_values = 0
            self._sent_at = time.monotonic()
            self._has_sent_empty_post = False
            post = encode_post(self.mailbox.rank, steps, arrival)
            if self.merger is None:
                self.mailbox.send(post)
                return
        self._receive({"": post})  # the first rank's own posts do not go through the store

    def _listen(self, *, patiently: bool = True) -> bool:
        """On the first rank: take in the new posts, and deliver. Return whether there were any."""
        assert self.merger is not None
        posts = self.mailbox.collect()
        self._receive(posts)
        self.merger.deliver(patiently=patiently)
        self._put_receipt()
        return bool(posts)

    def _receive(self, posts: dict[str, bytes]) -> None:
        assert self.merger is not None
        opened = {key: open_post(post) for key, post in posts.items()}
        self.merger.receive(opened.values())
        for key, post in opened.items():
            if post.arrival is not None:
                self.meetings.receive(post.rank, Arrival(*post.arrival), key)

    def _put_receipt(self, *, is_closed: bool = False) -> None:
        assert self.merger is not None
        receipt = Receipt(self.mailbox.read_so_far(), self.merger.passed(), is_closed)
        if receipt != self._receipt:
            self._receipt = receipt
            self.mailbox.put("receipt", receipt)

    def _read_receipt(self) -> None:
        """Delete the posts that the first rank has read. Warn if it will never read the rest."""
        fields = self.mailbox.get("receipt")
        if fields is not None:
            self._receipt = Receipt(*fields)
            with self._lock:
                self.mailbox.delete_sent(self._receipt.read)
            is_unread = self._receipt.is_closed and bool(self.mailbox.undeleted())
        else:
            is_overdue = time.monotonic() - self._opened_at > waits.SLOW
            is_unread = is_overdue and self.meetings.status_of(0) is None
        if is_unread and self._has_had_values:
            self._delivery.postpone_warning(str(NoFirstRank(self.mailbox.rank)))

    # Meetings

    def announce(self, request: Request) -> None:
        """Let the thread arrive at a meeting, unless an exception leaves its epoch before that."""
        if self.merger is None:
            with self._lock:
                self._announced.append(request)
                self._is_busy = True

    def meet(self, request: Request) -> Any:
        """Return the meeting's answer, or None. The steps before it have then been delivered."""
        self._arrive(request)
        self._steps_since_meeting = 0
        answer = self.meetings.attend(request, self._listen)
        if self.merger is not None and request.patience is None:
            self.merger.deliver_all()
        return answer

    def end_epoch(self, stage: str) -> None:
        """Count an epoch that has been reduced, or left."""
        if stage in self._shared:
            self._shared.pop(stage).delete()
        self.meetings.end_epoch(stage)

    def leave_epoch(self, stage: str, cause: str | None) -> None:
        """Leave an epoch without its meeting, and say so to whoever waits there."""
        with self._lock:
            self._announced = []
        if self.merger is None:  # the first rank only needs the others to pass its own steps
            self._pass_all_steps(stage)
        self._send()
        self.end_epoch(stage)
        self.meetings.publish_status(cause=cause)
        if self.merger is not None:
            self._deliver_what_comes(self.merger, cause)

    def may_leave(self) -> bool:
        """At the last meeting: whether this rank knows that its values reach the first rank."""
        if self.merger is not None:
            return False
        if not (self._has_had_values or self._held_values or self.summaries):
            return True
        first = self.meetings.status_of(0)
        return first is not None and not first.is_closed

    def close(self, cause: str | None) -> None:
        """Take no more part. `cause` is the error that ends this rank's run, if one does."""
        self._closed.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
        if self.merger is None:
            if not self.has_met_at_close:
                for stage in self._last_ids:
                    self._pass_all_steps(stage)
                self._send()
                self.meetings.publish_status(is_closed=True, cause=cause)
        elif self.has_met_at_close and not self.meetings.absent:
            self.meetings.clean_up()
        else:
            self.meetings.publish_status(is_closed=True, cause=cause)
            if not self.has_met_at_close:
                self._deliver_what_comes(self.merger, cause)
            self._put_receipt(is_closed=True)

    def _arrive(self, request: Request) -> None:
        with self._lock:
            self._announced = [other for other in self._announced if other.stage != request.stage]
            if request.ends_epoch:
                self._pass_all_steps(request.stage)
            shared = self._shared.get(request.stage)
            self.meetings.arrive(request, shared.last_stored() if shared else 0, self._send)

    def _pass_all_steps(self, stage: str) -> None:
        """Let the next post say that this rank has no more steps in the epoch of `stage`."""
        self._held.append((stage, StepId(epochs=self.meetings.ended[stage] + 1), None))

    def _deliver_what_comes(self, merger: Merger, cause: str | None) -> None:
        """With no meeting: wait a little for the others' last steps, and deliver all there is."""
        try:
            self.wait_for_steps(waits.GRACE if cause else waits.DROPPED)
        finally:
            if missing := merger.missing():
                self._delivery.postpone_warning(
                    f"The last steps are delivered without the values of {listed_ranks(missing)}, "
                    "which never came."
                )
            merger.deliver_all()


def _watch(reference: "weakref.ref[Exchange]", closed: threading.Event) -> None:
    while not closed.wait(waits.IDLE) and (exchange := reference()) is not None:
        exchange.post_if_idle()
        del exchange  # it must not keep a dropped logbook alive
