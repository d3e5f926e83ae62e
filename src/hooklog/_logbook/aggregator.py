"""What happens when a step, a window, an epoch or the run ends."""

import sys
import threading
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._core.stage import Loop
from hooklog._core.text import plain, printable
from hooklog._logbook import closing, process, slips
from hooklog._logbook.combine.meetings import Visit
from hooklog._logbook.combine.ranks import Ranks
from hooklog._logbook.combine.reduction import Boundary, Reduced, Reducer
from hooklog._logbook.deliver.courier import Courier
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.errors import KeyConflictError, LogbookStateError
from hooklog._logbook.hold import unfinished
from hooklog._logbook.hold.accumulator import Held
from hooklog._logbook.hold.epoch import Epoch, Series
from hooklog._logbook.hold.exact import Part, result
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.hold.step import Step
from hooklog._logbook.hold.timeline import Timeline
from hooklog._logbook.record import Record
from hooklog._logbook.take_in.values import as_number

if TYPE_CHECKING:
    from hooklog._logbook.take_in.driver import StepDriver

_CLOSED = "The logbook is closed.\nMake this call before close(), or inside the logbook's `with`."
_IN_WORKER = (
    "This is a worker process's copy of the logbook, so what it is given would never arrive.\n"
    "Return the value, with the batch for example, and log it in the training loop."
)


class Aggregator:
    """Holds a logbook's values, and delivers them at each boundary. Callers hold `lock`.

    Attributes:
        quick: The series to which `log` may append without a further look.
        drivers: The loops over `steps` that are under way, by their thread and stage.
    """

    def __init__(self, loop: Loop, delivery: Delivery, ranks: Ranks, window: int | None) -> None:
        self.timeline = Timeline(loop, bool(window))
        self.delivery = delivery
        self.reporter: Reporter = delivery.reporter
        self.ranks = ranks
        self.courier = Courier(ranks, delivery, window)
        self.reducer = Reducer(self.courier)
        self.left_loops = delivery.monitors.left_loops
        self.lock = threading.RLock()
        self.closed = False
        self.closing = False
        self.origin = process.Origin()
        self.has_own_values = False  # and not only those of the logbook that it is a copy of
        self.has_run_alone = False  # it has had an epoch with sync=False
        self._summary_names: set[str] = set()
        self.quick: dict[str, Series] = {}
        self.drivers: dict[tuple[int, str], StepDriver] = {}
        process.watch(self)

    def allow_quick_path(self, epoch: Epoch, series: Series) -> None:
        """Let calls that repeat an accepted one go straight to `series`."""
        timeline = self.timeline
        if epoch is timeline.current and not (timeline.background or epoch.interrupted):
            self.quick[series.name] = series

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
            return False
        return True

    # Steps and windows

    def end_step(self, epoch: Epoch, number: int | None = None) -> None:
        """Count a step, and send its values or those of a full window on their way."""
        timeline, courier = self.timeline, self.courier
        seconds = epoch.clock.end_step()
        if self.drivers and (driver := self.drivers.get((threading.get_ident(), epoch.stage))):
            driver.on_step_end(epoch, seconds)
        if epoch.first_keys is None:
            if timeline.is_training(epoch) and not (timeline.steps.following or number):
                self.delivery.announce_start()
            unfinished.before_first_step(timeline, epoch, number is not None)
        if courier.window:
            epoch.fill_window()
            timeline.end_step(epoch, number)
            if epoch.window_steps >= courier.window:
                self.end_window(epoch, epoch.sync)
            elif epoch.sync and (exchange := courier.connect()):
                exchange.keep_up()
        else:
            weights: list[float] | None = None if courier.is_direct() else []
            values = epoch.take_step(weights)
            others = epoch.take_rest_of_step() if epoch.waiting["step"] or epoch.compiled else []
            timeline.end_step(epoch, number)
            if others or weights is not None:
                step = self._step(epoch, values, weights or [], others, seconds, epoch.sync)
                courier.send_step(step)
            elif values:  # the usual case, for which a Step would be too slow
                record = timeline.record("step", epoch, values)
                self.delivery.send_step(
                    record, self.ranks.is_first or self.ranks.writes(epoch.sync)
                )
            if not timeline.steps.following and (values or others):
                self._check_axis(epoch)
        self.delivery.finish()

    def end_window(self, epoch: Epoch, sync: bool, is_afterthought: bool = False) -> None:
        """Send all that `epoch` holds at the step level on its way, under the last step."""
        span = "window" if self.courier.window else "step"
        step = self._step(epoch, {}, [], epoch.held("step"), epoch.clock.seconds(span), sync)
        step.is_afterthought = is_afterthought
        epoch.clear("step")
        epoch.clock.restart(span)
        if step.is_window:
            epoch.share(step.others, step.record, step.seconds)
        if step.others:
            self._check_axis(epoch)
        self.courier.send_step(step)

    def share_step(self, epoch: Epoch, keys: set[str] | None) -> None:
        """Let any rank read the step under way, or only its `keys`."""
        seconds = epoch.clock.seconds("step")
        held = [] if keys == set() else epoch.step_so_far(keys)
        step = self._step(epoch, {}, [], held, seconds, epoch.sync)
        epoch.share(step.others, step.record, seconds)
        if epoch.sync and (exchange := self.courier.connect()):
            exchange.share(step)

    def shared(self, epoch: Epoch) -> tuple[int, dict[int, Record]]:
        """Return the count of windows or shares, and by number each key's latest, of all ranks."""
        if epoch.sync and (exchange := self.courier.connect()):
            return exchange.shares(epoch.stage).count, exchange.shared(epoch.stage)
        return epoch.shares, epoch.shared(bool(self.courier.window))

    def read_steps(self, epochs: list[Epoch]) -> None:
        """Bring the readings of step values up to date, with the reduced windows of `epochs`."""
        self.courier.release()
        if self.courier.window and self.courier.exchange is not None:
            for epoch in epochs:
                for record in self.shared(epoch)[1].values() if epoch.sync else ():
                    self.delivery.note(record._replace(values=dict(record.values)))
        self.delivery.finish()

    def _step(
        self,
        epoch: Epoch,
        values: dict[str, float],
        weights: list[float],
        others: list[tuple[Spec, Held]],
        seconds: float,
        sync: bool,
    ) -> Step:
        record = self.timeline.record("step", epoch, values)
        step = Step(record, weights, others, epoch.keys, seconds)
        step.is_shared, step.is_window = sync, bool(self.courier.window)
        step.is_numbered = not step.is_window and self.timeline.is_training(epoch)
        return step

    def end_unfinished_step(self, epoch: Epoch, sync: bool, *, may_go_on: bool) -> None:
        """Send off a partial window, or the step values that no step has ended."""
        if self.courier.window and epoch.window_steps:
            self.end_window(epoch, sync)
        elif holding := epoch.holding("step"):
            if may_go_on and any(series.step.count > 2 for series in holding):
                self.tell_if_steps_never_end(epoch)
            steps_before = epoch.steps
            if unfinished.number_leftovers(self.timeline, epoch, may_go_on):
                self.end_window(epoch, sync, is_afterthought=epoch.steps == steps_before)

    def tell_of_repeated_number(self, number: int) -> None:
        """Warn if the user gives a step the number of the last one, and a key gets two values."""
        epoch, last = self.timeline.current, self.delivery.last_own
        is_same_place = last is not None and (last.stage, last.step) == (epoch.stage, number)
        if last and is_same_place and self.timeline.is_training(epoch) and not self.courier.window:
            keys = [
                series.name for series in epoch.holding("step") if series.step_key in last.values
            ]
            if keys:
                self.delivery.postpone_warning(slips.same_number(keys, number), "same number")

    def tell_if_steps_never_end(self, epoch: Epoch) -> None:
        if not self.timeline.stages[epoch.stage].steps.following:
            self.delivery.postpone_warning(slips.steps_never_end(self.timeline.loop, epoch.stage))

    # Epochs

    def begin_epoch(self, stage: str, *, sync: bool = True, counts: bool = True) -> Epoch:
        self.stop_quick_path()
        if not self.timeline.all_open():
            self.courier.follow_group()
        outer = self.timeline.current
        driver = self.drivers.get((threading.get_ident(), outer.stage))
        if driver is not None and driver.batch_has_run():
            self.timeline.enter_step(outer)  # an evaluation in a batch carries that batch's step
        epoch = self.timeline.begin(stage, sync=sync, counts=counts)
        self.has_run_alone |= not epoch.sync
        if epoch.sync and self.courier.connect():
            self._tell_ranks()
        return epoch

    def announce_end(self, epoch: Epoch) -> None:
        """Get ready to end `epoch`, so that the first rank need not await this one's next call."""
        if epoch.sync and not epoch.metrics.logged and self.courier.connect():
            self.end_unfinished_step(epoch, sync=True, may_go_on=True)
            self.courier.release()
            self.reducer.announce_end(self.timeline, epoch)

    def _tell_ranks(self) -> None:
        """Let those that wait for this rank see where it stands."""
        if self.courier.exchange is not None and not self.closing:
            stages = [epoch.stage for epoch in self.timeline.all_open() if epoch.sync]
            with suppress(LogbookStateError):  # the next meeting says that the store has gone
                self.courier.exchange.meetings.tell(open=stages)

    def flush(self, epoch: Epoch, boundary: Boundary = "flush") -> None:
        if self.ranks.are_several():  # with no group at all, the old store still serves
            self.courier.follow_group()
        self._deliver(epoch, self._reduce(epoch, boundary, epoch.sync), epoch.sync, True)

    def drain(self, epoch: Epoch, sync: bool) -> None:
        """Deliver all that `epoch` holds. It stays open."""
        self.end_unfinished_step(epoch, sync, may_go_on=not self.closing)
        reduced = self._reduce(epoch, "end", sync)
        self._tell_ranks()
        self._deliver(epoch, reduced, sync, self._is_complete(epoch))

    def end_epoch(self, epoch: Epoch, *, abandon: bool = False, keep_step: bool = False) -> None:
        """Deliver all that `epoch` holds, and close it. Abandoning it waits for no other epoch."""
        sync = epoch.sync and not abandon
        complete = self._is_complete(epoch) and not abandon and not self.closing
        if not keep_step:
            self.end_unfinished_step(epoch, epoch.sync, may_go_on=not (abandon or self.closing))
        if abandon and epoch.sync and self.courier.exchange is not None:
            self.courier.release()
            with suppress(LogbookStateError):  # it would hide the error that ends the epoch
                self.courier.exchange.leave_epoch(epoch.stage, process.cause_of(sys.exc_info()[1]))
        if not epoch.sync:
            self.courier.wait_for_steps()
        reduced = self._reduce(epoch, "end", sync)
        self._check_axis(epoch)
        if not epoch.is_aside:
            self.delivery.postpone(
                self.delivery.check_monitors, epoch.stage, epoch.counts and complete
            )
        self.stop_quick_path()
        is_share = epoch.sync and not sync
        self.timeline.end(epoch)
        self._tell_ranks()
        try:
            with (
                self.delivery.own_share() if is_share and not self.ranks.is_first else nullcontext()
            ):
                self._deliver(epoch, reduced, sync, complete)
        finally:
            epoch.delivered, epoch.just_delivered, epoch.is_aside = {}, {}, False

    def abandon(self, epochs: list[Epoch]) -> None:
        """End `epochs`, innermost first, with this rank's values: the others may never come."""
        with ExitStack() as then:
            for epoch in epochs:
                then.callback(self.end_epoch, epoch, abandon=True)

    def end_loops(self, depth: int) -> None:
        """End this thread's loops over `steps` that began deeper than `depth`, as complete."""
        self.left_loops.end()
        for (thread, _), driver in reversed(list(self.drivers.items())):
            if thread == threading.get_ident() and driver.depth > depth:
                driver.end()

    def gather(self, doing: str, content: Any, patience: float | None = None) -> list[Any]:
        """Return each rank's `content`; after `patience` seconds, None for those not there."""
        self.courier.follow_group()
        self.courier.release()
        exchange = self.courier.connect()
        if exchange is None:
            return [content]
        kind = doing if patience is None else f"{doing} in time"
        steps, (rank, ranks) = self.timeline.steps, self.ranks.position()
        own = [[steps.now, steps.following], content]
        everyone = exchange.meet(Visit(kind, "", doing, own, list, patience=patience))
        if patience is None:  # all steps have been delivered
            steps.now, steps.following = max(theirs for theirs, _ in everyone)
        if self.closed:
            self.courier.disconnect(None)
            self.ranks.forget_store()
        self._finish()
        everyone = everyone or [own if it == rank else None for it in range(ranks)]
        return [theirs and theirs[1] for theirs in everyone]

    def drop_drivers(self, depth: int) -> None:
        """Forget this thread's loops over `steps` that began deeper than `depth`."""
        for (thread, _), driver in list(self.drivers.items()):  # outermost first
            if thread == threading.get_ident() and driver.depth > depth:
                driver.drop()

    def _is_complete(self, epoch: Epoch) -> bool:
        """Whether monitors may decide on it. Ranks must decide alike, whoever had an exception."""
        return not epoch.cut_short or self.ranks.are_several()

    def _reduce(self, epoch: Epoch, boundary: Boundary, sync: bool) -> list[tuple[Record, Reduced]]:
        """Take the epoch's values, from all ranks if `sync`. A record may have no values."""
        self.courier.release()
        timeline, reducer = self.timeline, self.reducer
        if epoch.steps:  # a derived key takes no value from before those steps
            epoch.just_delivered = {}
        if not sync or self.courier.connect() is None:
            reduced = reducer.alone(epoch, boundary)
            return [(timeline.record("epoch", epoch, reduced.values), reduced)]
        due = []
        for reduced in reducer.together(timeline, epoch, boundary, self.on_rank_conflict):
            record = timeline.record("epoch", epoch, reduced.values)
            if reduced.boundary == boundary:
                due.append((record, reduced))
            else:  # another rank's flush, which comes before that rank's later steps
                self._send(epoch, record, reduced, sync=True, complete=True)
        return due

    def _deliver(
        self, epoch: Epoch, due: list[tuple[Record, Reduced]], sync: bool, complete: bool
    ) -> None:
        for record, reduced in due:
            self._send(epoch, record, reduced, sync=sync, complete=complete)
        self._finish()

    def _finish(self) -> None:
        if not self.timeline.all_open():
            self.courier.rest()
        self.delivery.finish()

    def _send(
        self,
        epoch: Epoch,
        record: Record,
        reduced: Reduced,
        *,
        sync: bool,
        complete: bool,
    ) -> None:
        delivery, to_sinks = self.delivery, self.ranks.writes(sync)
        if reduced.boundary == "look":
            delivery.derived.add_to(reduced.values, "epoch", {})
            if record.values:
                delivery.publish(record)
            return
        if record.values:
            delivery.note(record, epoch.just_delivered)
            epoch.delivered |= record.values
            epoch.just_delivered |= record.values
            if complete:
                is_own = self.ranks.is_outside or (not sync and self.ranks.are_several())
                delivery.monitors.update(record, is_own)
            self.courier.send(record, to_sinks=to_sinks)
        was_run = epoch.counts and not self.closing
        if reduced.boundary == "flush":
            epoch.clock.restart("epoch")
        elif not epoch.is_aside and (was_run or epoch.delivered):
            self.timeline.stages[epoch.stage].results = dict(epoch.delivered)
        lacking = {n: it for n, it in reduced.summaries.items() if n not in self._summary_names}
        if lacking and to_sinks:
            self.courier.send(record._replace(level="summary", values=lacking), to_sinks=True)

    def _check_axis(self, epoch: Epoch) -> None:
        """Warn of values that pile up at step 0, because no stage counts as training."""
        if not self.timeline.steps.following:
            stage = self.timeline.stages[epoch.stage]
            if message := slips.stuck_at_step_zero(self.timeline, stage):
                self.delivery.postpone_warning(message)

    # The run

    def summarise(self, values: dict[str, float]) -> None:
        """Deliver `values` as summaries, if there are any."""
        if values:
            epoch = self.timeline.current
            if epoch.sync and not self.closed and self.courier.connect():
                self.reducer.summaries |= values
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

    def close(self, error: BaseException | None, *, warn: bool) -> None:
        """Deliver all that is left: reduced over the ranks, unless an `error` ends the run."""
        self.closed = self.closing = self.reducer.is_closing = True
        self.stop_quick_path()
        self.drop_drivers(-1)
        self.left_loops.waiting.clear()
        try:
            closing.deliver_the_rest(self, error, warn)
        finally:
            self.closing = False
            self.ranks.forget_store()

    def after_fork(self) -> None:
        # The thread that held the lock does not exist in the child.
        self.lock = threading.RLock()
        self.origin = self.origin.for_copy(self.timeline.has_begun())
        self.origin.is_copy = self.origin.is_fork = True
        self.has_own_values = False
        self.courier.held, self.courier.exchange = [], None  # the parent delivers those
        self.ranks.forget_store()
        self.stop_quick_path()

    def end_unclosed(self, error: BaseException | None = None) -> None:
        """At the exit, or when it is dropped: deliver the ended steps, and warn of the rest."""
        if not self.closed:
            closing.deliver_ended_steps(self, error)

    __del__ = end_unclosed

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "lock": None,
            "quick": {},
            "drivers": {},
            "has_own_values": False,
            "origin": self.origin.for_copy(self.timeline.has_begun()),
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, lock=threading.RLock())
        process.watch(self)
