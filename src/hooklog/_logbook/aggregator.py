"""What happens when a step, a window or an epoch ends.

Each end takes values out of an `Epoch`, moves the counters of the `Timeline`, and hands a record
on. Errors and warnings that arise on the way are kept until `Delivery.finish`, which comes last, so
that no value is lost to them.

An epoch's `sync` says whether the other ranks take part in it. On one process it changes nothing.
"""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.stage import Loop
from hooklog._core.text import plain, printable
from hooklog._logbook import process, slips
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.meetings import Request
from hooklog._logbook.combine.ranks import Ranks
from hooklog._logbook.combine.reduction import Boundary, Reduced, Reduction
from hooklog._logbook.combine.router import Router
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.errors import KeyConflictError, LogbookStateError, listed
from hooklog._logbook.hold.epoch import Epoch, Series
from hooklog._logbook.hold.exact import Part, result
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.hold.tally import Step
from hooklog._logbook.hold.timeline import Timeline
from hooklog._logbook.take_in.loops import Loops
from hooklog._logbook.values import as_number

_CLOSED = "The logbook is closed.\nMake this call before close(), or inside the logbook's `with`."
_IN_WORKER = (
    "This is a worker process's copy of the logbook, so what it is given would never arrive.\n"
    "Return the value, with the batch for example, and log it in the training loop."
)


class Aggregator:
    """Holds a logbook's values, and sends them on their way at each boundary. Callers hold `lock`.

    Attributes:
        quick: The series to which `log` may append without a further look, by name.
        closing: Whether `close()` is at work. `closed` is True already then.
        was_given_values: False in a copy of a logbook, until something is logged in that copy.
        has_run_alone: Whether it has had an epoch with sync=False.
        wait_limit: Seconds after which the end of an epoch raises `StillWaiting`.
    """

    def __init__(self, loop: Loop, delivery: Delivery, ranks: Ranks, window: int | None) -> None:
        self.timeline = Timeline(loop, has_window=window is not None)
        self.router = Router(ranks, delivery, window)
        self.delivery = delivery
        self.reporter = delivery.reporter
        self.ranks = ranks
        self.loops = Loops()
        self.lock = threading.RLock()
        self.origin = process.Origin()
        self.quick: dict[str, Series] = {}
        self.closed = False
        self.closing = False
        self.was_given_values = False
        self.has_run_alone = False
        self.wait_limit = math.inf
        self._summary_names: set[str] = set()
        delivery.monitors.before_read = self.loops.before_read
        process.LIVING.add(self)

    def stop_quick_path(self) -> None:
        """Send the next call through the full checks: something that they decide on has changed."""
        self.quick = {}

    def refusal(self) -> LogbookStateError | None:
        """Return why this logbook takes no call, if it does not."""
        if self.origin.is_worker():
            return LogbookStateError(_IN_WORKER)
        return LogbookStateError(_CLOSED) if self.closed else None

    def accepts_calls(self) -> bool:
        """Return whether it takes calls. If not, report why."""
        if refusal := self.refusal():
            self.reporter.report(refusal, "The call is ignored.")
        return refusal is None

    # Steps and windows

    def end_step(self, epoch: Epoch, number: int | None = None) -> None:
        """Count a step, and send its values or those of a full window on their way.

        `number` is the step's place on the training axis, if the user has given one.
        """
        timeline, router = self.timeline, self.router
        seconds = epoch.clock.end_step()
        if self.loops.running and (driver := self.loops.of(epoch.stage)):
            driver.on_step_end(epoch, seconds)
        if epoch.first_keys is None:
            timeline.before_first_step(epoch, is_numbered=number is not None)

        if router.window:
            epoch.drain()
            timeline.end_step(epoch, number)
            if epoch.window_steps >= router.window:
                self.send_step_values(epoch)
            elif epoch.sync and (exchange := router.connect()):
                exchange.owes_steps = True
                exchange.post_if_due()
        else:
            weights: list[float] | None = None if router.is_direct() else []
            values = epoch.take_floats(weights)
            tallies = epoch.take("step") if epoch.tallies["step"] else []
            timeline.end_step(epoch, number)
            record = timeline.record("step", epoch, values)
            if tallies or weights is not None:
                step = Step(record, weights or [], tallies, epoch.keys, seconds, epoch.sync)
                step.is_numbered = timeline.is_training(epoch)
                router.send_step(step)
            elif values:  # the usual case on one process, for which a Step would be too slow
                to_sinks = self.ranks.is_first or self.ranks.writes(epoch.sync)
                self.delivery.send_step(record, to_sinks)
            if not timeline.steps.following and (values or tallies):
                slips.check_step_axis(timeline, epoch, self.delivery)
        self.delivery.finish()

    def send_step_values(self, epoch: Epoch, *, is_after_last_step: bool = False) -> None:
        """Send off all that `epoch` holds at the step level, under the number of the last step."""
        timeline = self.timeline
        is_window = timeline.has_window
        epoch.drain()
        step = Step(
            record=timeline.record("step", epoch, {}),
            weights=[],
            tallies=epoch.take("step"),
            keys=epoch.keys,
            seconds=timeline.seconds(epoch, "step"),
            sync=epoch.sync,
            is_window=is_window,
            is_numbered=not is_window and timeline.is_training(epoch),
            is_after_last_step=is_after_last_step,
        )
        epoch.clock.restart("window" if is_window else "step")
        if step.tallies:
            slips.check_step_axis(timeline, epoch, self.delivery)
        self.router.send_step(step)

    def end_unfinished_step(self, epoch: Epoch, *, is_abandoned: bool = False) -> None:
        """Send off a partial window, or the step values that no step has ended."""
        if self.router.window and epoch.window_steps:
            self.send_step_values(epoch)
        elif tallies := epoch.tallies_at("step"):
            run_goes_on = not is_abandoned and not self.closing
            if run_goes_on and any(tally.count > 2 for tally in tallies):
                slips.check_steps_end(self.timeline, epoch, self.delivery)
            steps_before = epoch.steps
            if self.timeline.number_leftovers(epoch, run_goes_on):
                self.send_step_values(epoch, is_after_last_step=epoch.steps == steps_before)

    def read_steps(self, epochs: list[Epoch]) -> None:
        """Bring the readings of step values up to date, with the reduced windows of `epochs`."""
        self.router.release()
        if self.router.window and self.router.exchange is not None:
            for epoch in epochs:
                if epoch.sync:
                    shared = self.router.shared_steps(epoch.stage, sync=True)
                    self.delivery.note_copies(shared.read().values())
        self.delivery.finish()

    # Epochs

    def begin_epoch(self, stage: str, *, sync: bool = True, counts: bool = True) -> Epoch:
        """Open an epoch. Unless it `counts`, it takes no epoch number."""
        self.stop_quick_path()
        if not self.timeline.all_open():
            self.router.follow_group()
        outer = self.timeline.current
        if (driver := self.loops.of(outer.stage)) and driver.batch_has_run():
            self.timeline.enter_step(outer)  # an evaluation in a batch carries that batch's step
        epoch = self.timeline.begin(stage, sync=sync, counts=counts)
        if not epoch.sync:
            self.has_run_alone = True
        elif self.router.connect():
            self._publish_open_stages()
        return epoch

    def flush(self, epoch: Epoch, boundary: Boundary = "flush") -> None:
        """Deliver the epoch values that `epoch` holds. Its steps and the epoch itself go on."""
        if self.ranks.are_several():  # with no group at all, the old store still serves
            self.router.follow_group()
        self.deliver(epoch, self._reduce(epoch, boundary), to_monitors=True)
        self._finish()

    def deliver_epoch(self, epoch: Epoch) -> None:
        """Deliver all that `epoch` holds, as at its end. It stays open, as for an `end` hook."""
        self.end_unfinished_step(epoch)
        reduced = self._reduce(epoch, "end")
        self._publish_open_stages()
        self.deliver(epoch, reduced, to_monitors=self._is_complete(epoch))
        self._finish()

    def end_epoch(self, epoch: Epoch, *, keep_step: bool = False) -> None:
        """Deliver all that `epoch` holds, and close it.

        With `keep_step`, an unfinished step or window goes on in the stage's next epoch.
        """
        is_complete = not self.closing and self._is_complete(epoch)
        if not keep_step:
            self.end_unfinished_step(epoch)
        if not epoch.sync:
            self.router.wait_for_steps(waits.HELD)
        self._close_epoch(epoch, self._reduce(epoch, "end"), is_complete=is_complete)

    def abandon(self, epochs: list[Epoch]) -> None:
        """End `epochs`, innermost first, with this rank's values: the others may never come."""
        with ExitStack() as then:
            for epoch in epochs:
                then.callback(self._abandon_epoch, epoch)

    def announce_end(self, epoch: Epoch) -> None:
        """Get ready to end `epoch`, so that the first rank need not await this one's next call."""
        if epoch.sync and not epoch.metrics.logged and (exchange := self.router.connect()):
            self.end_unfinished_step(epoch)
            self.router.release()
            exchange.announce(Reduction(self, epoch, "end").request(exchange))

    def _abandon_epoch(self, epoch: Epoch) -> None:
        self.end_unfinished_step(epoch, is_abandoned=True)
        was_synced, epoch.sync = epoch.sync, False
        if not was_synced:
            self.router.wait_for_steps(waits.HELD)
        elif self.router.exchange is not None:
            self.router.release()
            with suppress(LogbookStateError):  # it would hide the error that ends the epoch
                self.router.exchange.leave_epoch(epoch.stage, process.cause_of(sys.exc_info()[1]))
        reduced = self._reduce(epoch, "end")
        with self.delivery.without_shared_files(was_synced and not self.ranks.is_first):
            self._close_epoch(epoch, reduced, is_complete=False)

    def _close_epoch(self, epoch: Epoch, reduced: Reduced | None, *, is_complete: bool) -> None:
        """Close `epoch`, and then deliver its last record: a sink that raises leaves it closed."""
        slips.check_step_axis(self.timeline, epoch, self.delivery)
        if not epoch.is_aside:
            needs_values = epoch.counts and is_complete
            self.delivery.postpone(self.delivery.check_monitors, epoch.stage, needs_values)
        self.stop_quick_path()
        self.timeline.end(epoch)
        self.router.shared_alone.pop(epoch.stage, None)
        self._publish_open_stages()
        try:
            self.deliver(epoch, reduced, to_monitors=is_complete)
            self._finish()
        finally:
            epoch.delivered = {}
            epoch.just_delivered = {}
            epoch.is_aside = False

    def _publish_open_stages(self) -> None:
        """Let the ranks that wait for this one see where it stands."""
        if self.router.exchange is not None and not self.closing:
            stages = [epoch.stage for epoch in self.timeline.all_open() if epoch.sync]
            with suppress(LogbookStateError):  # the next meeting says that the store has gone
                self.router.exchange.meetings.publish_status(open_stages=stages)

    def _is_complete(self, epoch: Epoch) -> bool:
        """Whether monitors may decide on it. Ranks must decide alike, whoever had an exception."""
        return not epoch.cut_short or self.ranks.are_several()

    def _reduce(self, epoch: Epoch, boundary: Boundary) -> Reduced | None:
        """Take the epoch values out of `epoch`, and reduce them. None if there is no answer."""
        self.router.release()
        if epoch.steps:  # a derived key takes no value from before those steps
            epoch.just_delivered = {}
        reduction = Reduction(self, epoch, boundary)
        if not epoch.sync or (exchange := self.router.connect()) is None:
            return reduction.alone()
        return reduction.together(exchange)

    def deliver(self, epoch: Epoch, reduced: Reduced | None, *, to_monitors: bool) -> None:
        """Deliver an epoch's record, and the summaries that only other ranks have had."""
        if reduced is None:
            return
        record = reduced.record
        if reduced.boundary == "preview":
            self.delivery.preview(record)
            return
        to_sinks = self.ranks.writes(reduced.sync)
        if record.values:
            self.delivery.note(record, epoch.just_delivered)
            epoch.delivered |= record.values
            epoch.just_delivered |= record.values
            if to_monitors:
                self.delivery.monitors.update(record, self.ranks.is_on_its_own(reduced.sync))
            self.router.send(record, to_sinks=to_sinks)
        if reduced.boundary == "flush":
            epoch.clock.restart("epoch")
        elif not epoch.is_aside and (epoch.delivered or (epoch.counts and not self.closing)):
            self.timeline.stages[epoch.stage].results = dict(epoch.delivered)
        of_others = {
            name: value
            for name, value in reduced.summaries.items()
            if name not in self._summary_names
        }
        if of_others and to_sinks:
            self.router.send(record._replace(level="summary", values=of_others), to_sinks=True)

    def _finish(self) -> None:
        exchange = self.router.exchange
        may_let_go = self.ranks.outlives_group and not self.timeline.all_open()
        if may_let_go and exchange is not None and exchange.is_idle():
            exchange.mailbox.let_go()  # or the store would keep its port from the next group
        self.delivery.finish()

    # The whole run

    def gather(self, doing: str, content: Any, patience: float | None = None) -> list[Any]:
        """Return each rank's `content`; after `patience` seconds, None for those not there."""
        self.router.follow_group()
        self.router.release()
        exchange = self.router.connect()
        if exchange is None:
            return [content]
        rank, ranks = self.ranks.position()
        kind = doing if patience is None else f"{doing} in time"
        ours = {"steps": self.timeline.steps.save(), "content": content}
        by_rank = exchange.meet(Request(kind, "", doing, ours, combine=list, patience=patience))
        if patience is None:  # all steps have been delivered, so go on from the highest
            axis = self.timeline.steps
            axis.now, axis.following = max(theirs["steps"] for theirs in by_rank)
        if self.closed:
            self.router.disconnect(cause=None)
            self.ranks.forget_store()
        self._finish()
        if by_rank is None:  # the first rank has not come
            by_rank = [None] * ranks
            by_rank[rank] = ours
        return [theirs and theirs["content"] for theirs in by_rank]

    def summarise(self, values: dict[str, float]) -> None:
        """Deliver `values` as summaries, if there are any."""
        if not values:
            return
        epoch = self.timeline.current
        if epoch.sync and not self.closed and (exchange := self.router.connect()):
            exchange.summaries |= values
        self._summary_names.update(values)
        record = self.timeline.record("summary", epoch, values)
        self.router.release()
        self.delivery.note(record)
        self.router.send(record, to_sinks=self.ranks.writes(epoch.sync))
        self._finish()

    def refuse(self, error: HookLogError, name: Any, value: object) -> dict[str, float]:
        """Raise `error`. In warn mode, return what can be saved of the call, for the summary."""
        number = None if self.origin.is_worker() else as_number(value)
        if number is None:
            self.reporter.report(error, "Nothing is logged.")
            return {}
        key = plain(name) if isinstance(name, str) and name.strip() else repr(name)
        self.reporter.report(error, f"The value goes to the summary, as `{printable(key)}`.")
        return {key: float(number)}

    def on_rank_conflict(self, error: KeyConflictError, spec: Spec, part: Part) -> None:
        """Refuse a `part` that one rank has logged with other options than a lower rank."""
        seconds = self.timeline.current.clock.seconds("epoch")
        self.summarise(self.refuse(error, spec.name, result(spec.reduce, part, seconds)))

    # A logbook that is never closed

    def end_unclosed(self, error: BaseException | None = None) -> None:
        """At the exit, or when it is dropped: deliver the ended steps, and warn of the rest."""
        if self.closed:
            return
        with suppress(LogbookStateError):
            self.router.disconnect(process.cause_of(error))
        self.delivery.finish()
        if self.was_given_values and self.delivery.sinks:
            self.was_given_values = False
            if names := self.timeline.waiting_names():
                self.reporter.warn(
                    f"A logbook was never closed, so its last values of {listed(names)} were not "
                    "delivered.\nUse it in a `with` block, or call close()."
                )

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the exit handler has run, and modules may be gone
            self.end_unclosed()

    # Copies

    def after_fork(self) -> None:
        self.lock = threading.RLock()  # the thread that held the lock does not exist in the child
        self.origin = process.Origin(self.timeline.has_begun())
        self.origin.is_copy = self.origin.is_fork = True
        self.was_given_values = False
        self.router.held = []  # the parent delivers those
        self.router.exchange = None
        self.ranks.forget_store()
        self.stop_quick_path()

    def __getstate__(self) -> dict[str, Any]:
        origin = process.Origin(self.timeline.has_begun())
        return dict(vars(self), lock=None, quick={}, was_given_values=False, origin=origin)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, lock=threading.RLock())
        process.LIVING.add(self)
