"""What happens when a step, a window, an epoch or the run ends."""

import threading
from contextlib import ExitStack
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._core.stage import Loop
from hooklog._core.text import plain, printable
from hooklog._logbook import process, slips
from hooklog._logbook.delivery import Delivery
from hooklog._logbook.epoch import Epoch, Series
from hooklog._logbook.errors import KeyConflictError, LogbookStateError
from hooklog._logbook.exact import Part, result
from hooklog._logbook.keys import Spec
from hooklog._logbook.ranks import Ranks
from hooklog._logbook.reduction import Boundary, Due, Reducer
from hooklog._logbook.timeline import Timeline
from hooklog._logbook.values import as_number

_CLOSED = "The logbook is closed.\nMake this call before close(), or inside the logbook's `with`."
_IN_WORKER = (
    "This is a worker process's copy of the logbook, so what it is given would never arrive.\n"
    "Return the value, with the batch for example, and log it in the training loop."
)


class Aggregator:
    """Holds a logbook's values, and delivers them at each boundary. Callers hold `lock`."""

    def __init__(self, loop: Loop, delivery: Delivery, ranks: Ranks, window: int | None) -> None:
        self.timeline = Timeline(loop)
        self.delivery = delivery
        self.reporter: Reporter = delivery.reporter
        self.ranks = ranks
        self.reducer = Reducer(ranks, delivery, window)
        self.lock = threading.RLock()
        self.closed = False
        self.closing = False
        self.origin = process.Origin()
        self.has_own_values = False  # and not only those of the logbook that it is a copy of
        # The series to which `log` may append without a further look.
        self.quick: dict[str, Series] = {}
        process.watch(self)

    def allow_quick_path(self, epoch: Epoch) -> None:
        """Let calls that repeat an accepted one go straight to the series of `epoch`."""
        self.has_own_values = True
        timeline = self.timeline
        if epoch is timeline.current and not (timeline.background or epoch.interrupted):
            self.quick = epoch.series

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
        if (self.closed or self.origin.is_copy) and (refusal := self.refusal()):
            self.reporter.report(refusal, "The call is ignored.")
            return False
        return True

    def begin_epoch(self, stage: str, *, sync: bool = True, counts: bool = True) -> Epoch:
        self.stop_quick_path()
        return self.timeline.begin(stage, sync=sync, counts=counts)

    def end_step(self, epoch: Epoch, step: int | None = None) -> None:
        """Count a step, and deliver its values or those of a full window."""
        timeline, window = self.timeline, self.reducer.window
        if window:
            epoch.drain_buffers()
            timeline.end_step(epoch, step)
            if epoch.window_steps >= window:
                due = self._take(epoch, "window", epoch.sync, step)
                if due[0][1]:
                    self._check_axis(epoch)
                self._send(epoch, due, epoch.sync)
            return
        first = self.ranks.is_first()
        values = epoch.take_step_values(first)
        timeline.end_step(epoch, step)
        if values:
            self._check_axis(epoch)
            self.delivery.send([timeline.record("step", epoch, values)], first or not epoch.sync)

    def flush(self, epoch: Epoch) -> None:
        self._send(epoch, self._take(epoch, "flush", epoch.sync, None), epoch.sync)

    def drain(self, epoch: Epoch, sync: bool) -> None:
        """Deliver all that `epoch` holds. It stays open."""
        self._send(epoch, self._take_all(epoch, sync), sync, self._is_complete(epoch))

    def end_epoch(self, epoch: Epoch, *, abandon: bool = False, keep_step: bool = False) -> None:
        """Deliver all that `epoch` holds, and close it. Abandoning it starts no collective."""
        sync, complete = epoch.sync and not abandon, self._is_complete(epoch) and not abandon
        is_monitored = any(it.stage == epoch.stage for it in self.delivery.monitors.all)
        if is_monitored and not epoch.sync and self.ranks.are_several():
            self.delivery.postpone_warning(slips.monitor_on_one_rank(epoch.stage))
        due = self._take_all(epoch, sync, keep_step)
        if epoch.sync:
            self.reducer.epochs_ended[epoch.stage] += 1
        if not epoch.is_aside:
            self.delivery.postpone(
                self.delivery.check_monitors, epoch.stage, epoch.counts and complete
            )
        epoch.is_aside = False
        self.stop_quick_path()
        self.timeline.end(epoch)
        self._send(epoch, due, sync, complete)

    def abandon(self, epochs: list[Epoch]) -> None:
        """End `epochs`, innermost first, without a collective: the other ranks may never come."""
        with ExitStack() as then:
            for epoch in epochs:
                then.callback(self.end_epoch, epoch, abandon=True)

    def close(self, *, normally: bool, warn: bool) -> None:
        """Deliver all that is left. Only a logbook with a window reduces that over the ranks."""
        self.closed = self.closing = True
        self.stop_quick_path()
        try:
            if normally and self.reducer.window:
                for epoch in self.timeline.open[::-1]:
                    self.drain(epoch, epoch.sync)
                self.drain(self.timeline.implicit, sync=True)
        finally:
            # The callbacks run from the last to the first, and each runs even if one raises.
            with ExitStack() as then:
                then.callback(setattr, self, "closing", False)
                if warn:
                    then.callback(self.reducer.compare_names_at_close)
                    then.callback(self._warn_at_close, self._unreduced())
                for epoch in reversed(list(self.timeline.all_epochs())):
                    then.callback(self.drain, epoch, sync=False)
                self.abandon(self.timeline.all_open())

    def summarise(self, values: dict[str, float]) -> None:
        """Deliver `values` as summaries, if there are any."""
        if values:
            epoch = self.timeline.current
            for name in values if epoch.sync else ():
                self.reducer.note_local("summary", name)
            self._send(epoch, [("summary", values)], epoch.sync)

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
        saved = self.refuse(error, spec.name, result(spec.reduce, part))
        self._send(self.timeline.current, [("summary", saved)], sync=True)

    def after_fork(self) -> None:
        # The thread that held the lock does not exist in the child.
        self.lock = threading.RLock()
        self.origin = self.origin.for_copy(self.timeline.has_begun())
        self.origin.is_copy = self.origin.is_fork = True
        self.has_own_values = False
        self.stop_quick_path()

    def warn_if_unclosed(self) -> None:
        if self.has_own_values and not self.closed and self.delivery.sinks:
            self.has_own_values = False
            names = [name for epoch in self.timeline.all_epochs() for name in epoch.waiting_names()]
            if names:
                self.reporter.warn(slips.never_closed(names))

    __del__ = warn_if_unclosed

    def _is_complete(self, epoch: Epoch) -> bool:
        """Whether monitors may decide on it. Ranks must decide alike, whoever had an exception."""
        return not epoch.cut_short or self.ranks.are_several()

    def _take(self, epoch: Epoch, boundary: Boundary, sync: bool, step: int | None) -> list[Due]:
        if boundary != "end" and not self.timeline.open:
            step = self.timeline.steps.now  # with no epochs, only this tells where a rank stands
        due: list[Due] = []
        try:
            due += self.reducer.take(epoch, boundary, self.on_rank_conflict, sync=sync, step=step)
        except BaseException:
            self._send(epoch, due, sync)  # earlier rounds have taken these out of the epoch
            raise
        return due

    def _take_all(self, epoch: Epoch, sync: bool, keep_step: bool = False) -> list[Due]:
        """Take all that `epoch` holds, the values of an unfinished step included."""
        has_partial_window = bool(self.reducer.window and epoch.window_steps)
        due = self._take(epoch, "end", sync, None)
        if not (self.reducer.window or keep_step):
            due.insert(0, ("step", epoch.take_step_values(self.ranks.is_first())))
        if not has_partial_window and any(level == "step" and values for level, values in due):
            self.timeline.enter_step(epoch)
        if epoch.stage in self.timeline.loop.stages or self.reducer.epochs_ended[epoch.stage]:
            self._check_axis(epoch)
        return due

    def _send(self, epoch: Epoch, due: list[Due], sync: bool, complete: bool = True) -> None:
        records = [self.timeline.record(level, epoch, values) for level, values in due if values]
        self.delivery.send(records, not sync or self.ranks.is_first(), complete)

    def _check_axis(self, epoch: Epoch) -> None:
        """Warn of values that pile up at step 0, because no stage counts as training."""
        if not self.timeline.steps.following:
            stage = self.timeline.stages[epoch.stage]
            if message := slips.stuck_at_step_zero(self.timeline, stage):
                self.delivery.postpone_warning(message)

    def _unreduced(self) -> list[str]:
        rank, ranks = self.ranks.position()
        has_window = bool(self.reducer.window)
        return list(slips.unreduced_at_close(self.timeline, rank, has_window)) if ranks > 1 else []

    def _warn_at_close(self, messages: list[str]) -> None:
        for message in [*messages, *slips.never_used(self.timeline, self.delivery)]:
            self.reporter.warn(message)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "lock": None,
            "quick": {},
            "has_own_values": False,
            "origin": self.origin.for_copy(self.timeline.has_begun()),
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, lock=threading.RLock())
        process.watch(self)
