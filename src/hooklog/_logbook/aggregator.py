"""What happens when a step, a window, an epoch or the run ends."""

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
from hooklog._logbook.combine.courier import Courier
from hooklog._logbook.combine.mailbox import StoreError
from hooklog._logbook.combine.meetings import NoFirstRank, Visit
from hooklog._logbook.combine.ranks import Ranks
from hooklog._logbook.combine.reduction import Boundary, Reduced, Reduction
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.errors import KeyConflictError, LogbookStateError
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
        quick: The series to which `log` may append without a further look.
        closing: Whether `close` is at work.
        has_own_values: Whether it has been given values, and not only the logbook that it copies.
        put_off_after: Seconds after which the end of an epoch raises `PutOff`, and waits no more.
    """

    def __init__(self, loop: Loop, delivery: Delivery, ranks: Ranks, window: int | None) -> None:
        self.timeline = Timeline(loop, bool(window))
        self.courier = Courier(ranks, delivery, window)
        self.delivery, self.reporter, self.ranks = delivery, delivery.reporter, ranks
        self.loops = Loops()
        delivery.monitors.before_read = self.loops.before_read
        self.lock = threading.RLock()
        self.origin = process.Origin()
        self.quick: dict[str, Series] = {}
        self.closed = self.closing = self.has_own_values = False
        self.put_off_after = math.inf
        self._has_run_alone = False  # it has had an epoch with sync=False
        self._summary_names: set[str] = set()
        process.watch(self)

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
        """Count a step, and send its values or those of a full window on their way."""
        timeline, courier = self.timeline, self.courier
        seconds = epoch.clock.end_step()
        if self.loops.running and (driver := self.loops.of(epoch.stage)):
            driver.on_step_end(epoch, seconds)
        if epoch.first_keys is None:
            timeline.before_first_step(epoch, number is not None)
        if courier.window:
            self._end_step_of_window(epoch, number, courier.window)
        else:
            weights: list[float] | None = None if courier.is_direct() else []
            values = epoch.take_floats(weights)
            tallies = epoch.take("step") if epoch.tallies["step"] else []
            timeline.end_step(epoch, number)
            record = timeline.record("step", epoch, values)
            if tallies or weights is not None:
                step = Step(record, weights or [], tallies, epoch.keys, seconds, epoch.sync)
                step.is_numbered = timeline.is_training(epoch)
                courier.send_step(step)
            elif values:  # the usual case on one process, for which a Step would be too slow
                to_sinks = self.ranks.is_first or self.ranks.writes(epoch.sync)
                self.delivery.send_step(record, to_sinks)
            if not timeline.steps.following and (values or tallies):
                slips.check_step_axis(timeline, epoch, self.delivery)
        self.delivery.finish()

    def _end_step_of_window(self, epoch: Epoch, number: int | None, window: int) -> None:
        epoch.drain()
        self.timeline.end_step(epoch, number)
        if epoch.window_steps >= window:
            self.end_window(epoch, epoch.sync)
        elif epoch.sync and (exchange := self.courier.connect()):
            exchange.owes_steps = True
            exchange.keep_up()

    def end_window(self, epoch: Epoch, sync: bool, is_afterthought: bool = False) -> None:
        """Send all that `epoch` holds at the step level on its way, under the last step."""
        epoch.drain()
        timeline = self.timeline
        record, seconds = timeline.record("step", epoch, {}), timeline.seconds(epoch, "step")
        step = Step(record, [], epoch.take("step"), epoch.keys, seconds, sync)
        step.is_window, step.is_afterthought = timeline.has_window, is_afterthought
        step.is_numbered = not step.is_window and timeline.is_training(epoch)
        epoch.clock.restart("window" if step.is_window else "step")
        if step.tallies:
            slips.check_step_axis(timeline, epoch, self.delivery)
        self.courier.send_step(step)

    def end_unfinished_step(self, epoch: Epoch, sync: bool, *, may_go_on: bool) -> None:
        """Send off a partial window, or the step values that no step has ended."""
        if self.courier.window and epoch.window_steps:
            self.end_window(epoch, sync)
        elif tallies := epoch.holding("step"):
            if may_go_on and any(tally.count > 2 for tally in tallies):
                slips.check_steps_end(self.timeline, epoch, self.delivery)
            steps_before = epoch.steps
            if self.timeline.number_leftovers(epoch, may_go_on):
                self.end_window(epoch, sync, is_afterthought=epoch.steps == steps_before)

    def read_steps(self, epochs: list[Epoch]) -> None:
        """Bring the readings of step values up to date, with the reduced windows of `epochs`."""
        self.courier.release()
        if self.courier.window and self.courier.exchange is not None:
            for epoch in epochs:
                if epoch.sync:
                    self.delivery.note_copies(self.courier.shares(epoch).read().values())
        self.delivery.finish()

    # Epochs

    def begin_epoch(self, stage: str, *, sync: bool = True, counts: bool = True) -> Epoch:
        self.stop_quick_path()
        if not self.timeline.all_open():
            self.courier.follow_group()
        outer = self.timeline.current
        if (driver := self.loops.of(outer.stage)) and driver.batch_has_run():
            self.timeline.enter_step(outer)  # an evaluation in a batch carries that batch's step
        epoch = self.timeline.begin(stage, sync=sync, counts=counts)
        self._has_run_alone |= not epoch.sync
        if epoch.sync and self.courier.connect():
            self._tell_ranks()
        return epoch

    def flush(self, epoch: Epoch, boundary: Boundary = "flush") -> None:
        if self.ranks.are_several():  # with no group at all, the old store still serves
            self.courier.follow_group()
        self._send(epoch, self._reduce(epoch, boundary, epoch.sync), epoch.sync, complete=True)
        self._finish()

    def drain(self, epoch: Epoch, sync: bool) -> None:
        """Deliver all that `epoch` holds. It stays open."""
        self.end_unfinished_step(epoch, sync, may_go_on=not self.closing)
        reduced = self._reduce(epoch, "end", sync)
        self._tell_ranks()
        self._send(epoch, reduced, sync, self._is_complete(epoch))
        self._finish()

    def end_epoch(self, epoch: Epoch, *, abandon: bool = False, keep_step: bool = False) -> None:
        """Deliver all that `epoch` holds, and close it. Abandoning it waits for no other rank."""
        sync, goes_on = epoch.sync and not abandon, not (abandon or self.closing)
        complete = goes_on and self._is_complete(epoch)
        if not keep_step:
            self.end_unfinished_step(epoch, epoch.sync, may_go_on=goes_on)
        if not epoch.sync:
            self.courier.wait_for_steps(waits.HELD)
        elif abandon:
            self._leave_ranks(epoch)
        reduced = self._reduce(epoch, "end", sync)
        slips.check_step_axis(self.timeline, epoch, self.delivery)
        if not epoch.is_aside:
            self.delivery.postpone(
                self.delivery.check_monitors, epoch.stage, epoch.counts and complete
            )
        is_unreduced = abandon and epoch.sync
        self.stop_quick_path()
        self.timeline.end(epoch)
        self.courier.own_shares.pop(epoch.stage, None)
        self._tell_ranks()
        try:
            with self.delivery.without_shared_files(is_unreduced and not self.ranks.is_first):
                self._send(epoch, reduced, sync, complete)
                self._finish()
        finally:
            epoch.delivered, epoch.just_delivered, epoch.is_aside = {}, {}, False

    def abandon(self, epochs: list[Epoch]) -> None:
        """End `epochs`, innermost first, with this rank's values: the others may never come."""
        with ExitStack() as then:
            for epoch in epochs:
                then.callback(self.end_epoch, epoch, abandon=True)

    def announce_end(self, epoch: Epoch) -> None:
        """Get ready to end `epoch`, so that the first rank need not await this one's next call."""
        if epoch.sync and not epoch.metrics.logged and (exchange := self.courier.connect()):
            self.end_unfinished_step(epoch, sync=True, may_go_on=True)
            self.courier.release()
            exchange.announce(self._reduction(epoch, "end").visit(exchange))

    def _leave_ranks(self, epoch: Epoch) -> None:
        if self.courier.exchange is not None:
            self.courier.release()
            with suppress(LogbookStateError):  # it would hide the error that ends the epoch
                self.courier.exchange.leave_epoch(epoch.stage, process.cause_of(sys.exc_info()[1]))

    def _tell_ranks(self) -> None:
        """Let those that wait for this rank see where it stands."""
        if self.courier.exchange is not None and not self.closing:
            stages = [epoch.stage for epoch in self.timeline.all_open() if epoch.sync]
            with suppress(LogbookStateError):  # the next meeting says that the store has gone
                self.courier.exchange.meetings.tell(open=stages)

    def _is_complete(self, epoch: Epoch) -> bool:
        """Whether monitors may decide on it. Ranks must decide alike, whoever had an exception."""
        return not epoch.cut_short or self.ranks.are_several()

    def _reduction(self, epoch: Epoch, boundary: Boundary) -> Reduction:
        options = self.on_rank_conflict, self.closing, self.put_off_after
        return Reduction(self.courier, self.timeline, epoch, boundary, *options)

    def _reduce(self, epoch: Epoch, boundary: Boundary, sync: bool) -> Reduced | None:
        """Take the epoch's values, from all ranks if `sync`. None if this rank gets no answer."""
        self.courier.release()
        if epoch.steps:  # a derived key takes no value from before those steps
            epoch.just_delivered = {}
        reduction = self._reduction(epoch, boundary)
        if not sync or (exchange := self.courier.connect()) is None:
            return reduction.alone()
        own = None
        for reduced in reduction.together(exchange):
            if reduced.boundary == boundary:
                own = reduced
            else:  # another rank's flush, which comes before that rank's later steps
                self._send(epoch, reduced, sync=True, complete=True)
        return own

    def _send(self, epoch: Epoch, reduced: Reduced | None, sync: bool, complete: bool) -> None:
        """Deliver an epoch's record. The monitors get it only if the epoch is `complete`."""
        if reduced is None:
            return
        delivery, record, to_sinks = self.delivery, reduced.record, self.ranks.writes(sync)
        if reduced.boundary == "look":
            delivery.show(record)
            return
        if record.values:
            delivery.note(record, epoch.just_delivered)
            epoch.delivered |= record.values
            epoch.just_delivered |= record.values
            if complete:
                delivery.monitors.update(record, self.ranks.is_on_its_own(sync))
            self.courier.send(record, to_sinks=to_sinks)
        if reduced.boundary == "flush":
            epoch.clock.restart("epoch")
        elif not epoch.is_aside and (epoch.delivered or (epoch.counts and not self.closing)):
            self.timeline.stages[epoch.stage].results = dict(epoch.delivered)
        lacking = {n: it for n, it in reduced.summaries.items() if n not in self._summary_names}
        if lacking and to_sinks:
            self.courier.send(record._replace(level="summary", values=lacking), to_sinks=True)

    def _finish(self) -> None:
        if not self.timeline.all_open():
            self.courier.rest()
        self.delivery.finish()

    # The run

    def gather(self, doing: str, content: Any, patience: float | None = None) -> list[Any]:
        """Return each rank's `content`; after `patience` seconds, None for those not there."""
        self.courier.follow_group()
        self.courier.release()
        if (exchange := self.courier.connect()) is None:
            return [content]
        kind = doing if patience is None else f"{doing} in time"
        steps, (rank, ranks) = self.timeline.steps, self.ranks.position()
        own = [steps.save(), content]
        everyone = exchange.meet(Visit(kind, "", doing, own, list, patience=patience))
        if patience is None:  # all steps have been delivered
            steps.now, steps.following = max(theirs for theirs, _ in everyone)
        if self.closed:
            self.courier.disconnect(None)
            self.ranks.forget_store()
        self._finish()
        everyone = everyone or [own if it == rank else None for it in range(ranks)]
        return [theirs and theirs[1] for theirs in everyone]

    def summarise(self, values: dict[str, float]) -> None:
        """Deliver `values` as summaries, if there are any."""
        if values:
            epoch = self.timeline.current
            if epoch.sync and not self.closed and (exchange := self.courier.connect()):
                exchange.summaries |= values
            self._summary_names.update(values)
            record = self.timeline.record("summary", epoch, values)
            self.courier.release()
            self.delivery.note(record)
            self.courier.send(record, to_sinks=self.ranks.writes(epoch.sync))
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
        seconds = self.timeline.current.clock.seconds("epoch")
        self.summarise(self.refuse(error, spec.name, result(spec.reduce, part, seconds)))

    # The end of the run

    def close(self, error: BaseException | None, *, warn: bool) -> None:
        """Deliver all that is left: reduced over the ranks, unless an `error` ends the run."""
        self.closed = self.closing = True
        self.stop_quick_path()
        self.loops.drop(-1)
        self.loops.left.clear()
        # The callbacks run from the last to the first, and each runs even if one raises.
        with ExitStack() as then:
            then.callback(setattr, self, "closing", False)
            then.callback(self.ranks.forget_store)
            if warn:
                then.callback(slips.check_all_used, self.timeline, self.delivery)
            then.callback(self.delivery.finish)
            then.callback(self._deliver_unreduced, warn)
            then.callback(self._disconnect, error)
            is_shared = any(it.sync and it.waiting_names() for it in self.timeline.all_epochs())
            if self.courier.exchange is None and self._has_run_alone and not is_shared:
                self.ranks.give_turn_back()
            elif self.courier.connect() and error is None:
                self._close_together()

    def _close_together(self) -> None:
        try:
            for epoch in self.timeline.open[::-1]:
                self.end_epoch(epoch)
            self.drain(self.timeline.implicit, sync=True)
        except NoFirstRank as problem:
            self.reporter.warn(str(problem))
        except StoreError:
            # With no epoch values, nothing can be wrong. The first rank has said what it lacks.
            if self.timeline.waiting_names():
                raise

    def _disconnect(self, error: BaseException | None) -> None:
        """Send this rank's last steps, and tell the others why it stops."""
        if self.courier.exchange is not None and not self.courier.exchange.has_met_at_close:
            for epoch in self.timeline.all_epochs():
                if epoch.sync:
                    self.end_unfinished_step(epoch, sync=True, may_go_on=False)
        cause = process.cause_of(error or sys.exc_info()[1])
        with suppress(StoreError):  # it has been raised already, or would hide the cause
            self.courier.disconnect(cause)

    def _deliver_unreduced(self, warn: bool) -> None:
        """Deliver what has not been reduced over the ranks."""
        timeline, (rank, ranks) = self.timeline, self.ranks.position()
        with self.delivery.without_shared_files(rank > 0), ExitStack() as then:
            if warn and ranks > 1 and (message := slips.unreduced_at_close(timeline, rank)):
                then.callback(self.reporter.warn, message)
            for epoch in reversed(timeline.all_epochs()):
                then.callback(self.drain, epoch, sync=False)
            for epoch in timeline.all_open():
                epoch.sync = False
            self.abandon(timeline.all_open())

    def end_unclosed(self, error: BaseException | None = None) -> None:
        """At the exit, or when it is dropped: deliver the ended steps, and warn of the rest."""
        if self.closed:
            return
        with suppress(LogbookStateError):
            self.courier.disconnect(process.cause_of(error))
        self.delivery.finish()
        if self.has_own_values and self.delivery.sinks:
            self.has_own_values = False
            slips.check_none_waiting(self.timeline, self.delivery)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then the exit handler has run, and modules may be gone
            self.end_unclosed()

    # Copies

    def after_fork(self) -> None:
        self.lock = threading.RLock()  # the thread that held the lock does not exist in the child
        self.origin = self.origin.for_copy(self.timeline.has_begun())
        self.origin.is_copy = self.origin.is_fork = True
        self.has_own_values = False
        self.courier.held, self.courier.exchange = [], None  # the parent delivers those
        self.ranks.forget_store()
        self.stop_quick_path()

    def __getstate__(self) -> dict[str, Any]:
        origin = self.origin.for_copy(self.timeline.has_begun())
        return {**vars(self), "lock": None, "quick": {}, "has_own_values": False, "origin": origin}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, lock=threading.RLock())
        process.watch(self)
