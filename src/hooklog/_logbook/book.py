"""The logbook's public face."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import Any, SupportsFloat, SupportsIndex

from typing_extensions import Self

from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.reporter import OnViolation, Reporter
from hooklog._core.rule import Hook
from hooklog._core.stage import TRAIN, Loop
from hooklog._core.text import did_you_mean, printable
from hooklog._core.validator import Validator
from hooklog._logbook import closing, process, slips
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.combine.ranks import Ranks
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.deliver.monitor import Mode, Monitor, Target
from hooklog._logbook.deliver.peek import peek
from hooklog._logbook.errors import InvalidLogError, LogbookStateError
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.exact import Reduce
from hooklog._logbook.hold.keys import TIMER
from hooklog._logbook.hold.metrics import Metric
from hooklog._logbook.hold.timeline import Axis
from hooklog._logbook.record import Reading, Sink
from hooklog._logbook.save import state, state_format
from hooklog._logbook.take_in import arguments
from hooklog._logbook.take_in.driver import log_time, resume_loops
from hooklog._logbook.take_in.hooks import LogbookTracker
from hooklog._logbook.take_in.intake import CallOptions, Intake, Items, probes
from hooklog._logbook.take_in.steps import Batch, Steps
from hooklog._logbook.values import check_name, check_value, is_compiling

_SMALL = 2**30 - 1  # Python compares integers up to this one most quickly


class Logbook:
    """Checks each logged value, reduces it as asked, and delivers it to the sinks.

    Use it in a `with` block, or call `close()` at the end.

    Args:
        rules: A registry, or a validator to share. If the rules have stages, the hooks end the
            steps and the epochs. With no rules, `log` needs no hook, and its defaults follow the
            open stage.
        sinks: Callables that take each `Record`.
        on_violation: With `"warn"`, no logging call stops the run. The default is the mode of a
            shared validator, and otherwise `"raise"`.
        group: The torch.distributed process group to reduce over, or a one-dimensional
            `DeviceMesh`. The default is all ranks.
        window: Reduce step values over this many steps, into one record.

    Raises:
        RuleError: `rules` or `on_violation` is not of the kind described.
        InvalidLogError: `sinks`, `group` or `window` is not of the kind described.
    """

    def __init__(
        self,
        rules: Registry | Validator | None = None,
        *,
        sinks: Iterable[Sink] = (),
        on_violation: OnViolation | None = None,
        group: Any = None,
        window: int | None = None,
    ) -> None:
        if isinstance(rules, Validator):
            self._validator = rules
        else:
            registry = Registry() if rules is None else rules
            self._validator = Validator(registry, on_violation=on_violation or "raise")
        reporter = shared = self._validator.reporter
        if on_violation is not None and rules is self._validator:
            reporter = Reporter(
                on_violation, stacklevel=shared.stacklevel, packages=shared.packages
            )
        if window is not None:
            window = arguments.integer("window", window, least=1)
        delivery = Delivery(sinks, reporter)
        self._aggregator = Aggregator(self._loop(), delivery, self._ranks(group), window)
        self._intake = Intake(self._validator, self._aggregator, has_rules=rules is not None)
        self._connect()

    @property
    def validator(self) -> Validator:
        """The validator that judges its calls. Its `registry` and `on_violation` may be set."""
        return self._validator

    def hook(self, name: Hook, *, stage: str | None = None) -> AbstractContextManager[None, None]:
        """Return a context in which `name` is the current hook.

        If the rules have stages, entering and leaving it also begin and end steps and epochs.

        Args:
            name: The hook.
            stage: Where a hook stands in several stages, the one that the trainer is in.

        Raises:
            RuleError: `stage` is not a stage of the rules, or not one that shares this hook.
        """
        return self._validator.hook(name, stage=stage)

    def log(
        self,
        name: str,
        value: SupportsFloat | Metric,
        *,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce: Reduce = "mean",
        weight: SupportsFloat = 1,
        hook: Hook | None = None,
        sync: bool = True,
    ) -> None:
        """Log one value.

        Args:
            name: The key. At both levels it becomes `name_step` and `name_epoch`.
            value: A number, or a one-element array or tensor. Or a metric object, with
                `compute()` and `reset()`: it is computed when its epoch value is due, then reset.
            on_step: Whether to deliver it when the step ends. The hook's rule has the default.
            on_epoch: Whether to reduce it over the epoch. The hook's rule has the default.
            reduce: `"mean"`, `"sum"`, `"min"`, `"max"` or `"last"`. `"nanmean"` leaves out NaN, and
                `"finitemean"` infinity too. `"rate"` is the sum for each second.
            weight: A number's share in a mean, such as the batch's size.
            hook: The hook to log as, in place of the current one.
            sync: False says that the value is the same on all ranks, and needs no reducing.

        Raises:
            HookLogError: An error of `Validator.resolve_current`, or one of these.
            InvalidLogError: An argument cannot be logged.
            KeyConflictError: The stage has this key from another hook, or with other options.
            LogbookStateError: The logbook is closed, or this is a data worker.
        """
        # The quick path serves a call that repeats an accepted one, outside compiled code and
        # outside a backward pass. It is written out, since each function call would show.
        number: Any = value
        series = None
        may_be_compiling, backward_pass = self._may_be_compiling, self._backward_pass
        try:
            if not may_be_compiling() and backward_pass() < 0:
                known = self._aggregator.quick[name]
                key = self._running.stack[-1].key if hook is None else hook
                if type(number) is not float and type(number) is self._tensor and number.is_cpu:
                    number = number.item()
                if (
                    on_step is known.on_step
                    and on_epoch is known.on_epoch
                    and sync is known.sync
                    and reduce == known.reduce
                    and key == known.hook
                    and self._rules.verdicts[key] is known.verdicts
                ):
                    series = known
        except (KeyError, TypeError, ValueError, RuntimeError):
            pass
        if series is not None:
            if type(number) is float and type(weight) is int and 0 <= weight <= _SMALL:
                buffer = series.buffer
                if len(buffer) < series.capacity:
                    buffer.append((number, weight))
                    series.buffered[name] = series
                    return
            if self._intake.repeat(series, number, weight):
                return
        self._admit([(name, value)], CallOptions(hook, on_step, on_epoch, reduce, weight, sync))

    def log_dict(
        self,
        values: Mapping[str, SupportsFloat | Metric],
        *,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce: Reduce = "mean",
        weight: SupportsFloat = 1,
        hook: Hook | None = None,
        sync: bool = True,
    ) -> None:
        """Log each item of `values` with the same options: all or, if one is refused, none.

        The options are those of `log`.

        Raises:
            InvalidLogError: `values` is not a mapping. The other errors are those of `log`.
        """
        if isinstance(values, Mapping):
            call = CallOptions(hook, on_step, on_epoch, reduce, weight, sync)
            is_ordinary = not self._may_be_compiling() and self._backward_pass() < 0
            if not (is_ordinary and self._intake.repeat_all(values, call)):
                self._admit(values.items(), call)
        else:
            problem = f"log_dict() takes a dict of names and values, not a {type(values).__name__}."
            error = InvalidLogError(None, "values", problem)
            self._aggregator.reporter.report(error, "Nothing is logged.")

    def summary(self, name: str, value: SupportsFloat) -> None:
        """Deliver a value of the whole run, at once. It is legal in any hook, and the last stands.

        Raises:
            InvalidLogError: The name or the value cannot be logged.
            LogbookStateError: The logbook is closed, or this is a data worker.
        """
        aggregator = self._aggregator
        with aggregator.lock:
            aggregator.loops.before_read()
            try:
                if not aggregator.closing and (refusal := aggregator.refusal()):
                    raise refusal
                values = {check_name(name): float(check_value(name, value))}
            except HookLogError as error:
                values = aggregator.refuse(error, name, value)
            aggregator.summarise(values)

    def derive(self, name: str, function: Callable[..., SupportsFloat], *keys: str) -> None:
        """Add `function(*values)` to each record that has all of `keys`, after all reducing.

        `derive("ppl", math.exp, "loss")` gives `ppl`, or `ppl_step` and `ppl_epoch` if `loss` is
        logged at both levels. A division by zero gives NaN, and an overflow infinity. Python's
        `OverflowError` has no sign, so `function` is then tried on smaller values to find it.

        Raises:
            InvalidLogError: An argument is not of the kind described, or the name is taken.
        """
        name = check_name(name)
        keys = tuple(map(check_name, keys))
        if not callable(function) or not keys:
            problem = 'derive() takes a function and its keys: derive("ppl", math.exp, "loss").'
            raise InvalidLogError(name, "keys" if callable(function) else "function", problem)
        derived = self._aggregator.delivery.derived
        if name in derived.by_name or name in keys:
            raise InvalidLogError(name, "name", "derive() needs a name of its own. Pass another.")
        derived.add(name, function, keys)

    @property
    def derived(self) -> Mapping[str, tuple[str, ...]]:
        """The name of each derived value, with its keys."""
        by_name = self._aggregator.delivery.derived.by_name
        return {name: derived.keys for name, derived in by_name.items()}

    def monitor(
        self,
        key: str,
        *,
        stage: str,
        mode: Mode = "min",
        patience: int | None = None,
        min_delta: float = 0.0,
    ) -> Monitor:
        """Follow the epoch values of `key`. The monitor is part of the saved state.

        From now on, an epoch of `stage` that ends without the key is an `UnknownKeyError`.

        Args:
            key: The key.
            stage: The stage in which it is logged.
            mode: Whether less (`"min"`) or more (`"max"`) is better.
            patience: After this many values in a row with no improvement, `should_stop` is True.
            min_delta: A value improves only if it beats the best by more than this.

        Returns:
            An object with `best`, `best_step`, `best_epoch`, `improved` and `should_stop`.

        Raises:
            InvalidLogError: An argument is not of the kind described.
        """
        if mode not in ("min", "max"):
            raise arguments.bad("mode", '"min" or "max"', mode)
        if patience is not None:
            patience = arguments.integer("patience", patience, least=0)
        stage = arguments.stage_name(stage)
        target = Target(stage, check_name(key), mode, arguments.distance("min_delta", min_delta))
        declared = self._aggregator.timeline.loop.stages
        reporter = self._aggregator.reporter
        if stage not in declared and (hint := did_you_mean(stage, declared)):
            reporter.warn(f"The rules have no stage `{printable(stage)}` to monitor.{hint}")
        return self._aggregator.delivery.monitors.add(target, patience)

    @property
    def monitors(self) -> tuple[Monitor, ...]:
        """What `monitor` has returned so far."""
        return tuple(self._aggregator.delivery.monitors.all)

    def steps(
        self,
        batches: Iterable[Batch],
        stage: str = TRAIN,
        *,
        accumulate: int = 1,
        progress: bool | None = None,
        timing: bool = True,
    ) -> Steps[Batch]:
        """Yield `batches` as one epoch of `stage`, unless one is open, and end its steps.

        A loop that is left early ends at the logbook's next call. If the rules have stages, the
        hooks end the steps and the epochs, and this only adds the bar and the times.

        Args:
            batches: Any iterable.
            stage: The name of the stage.
            accumulate: How many batches make one step. The last step may have fewer.
            progress: Whether to show a bar. By default the first rank does, on a terminal.
            timing: Whether to log `time/step`, and `time/data` for the wait for batches.

        Raises:
            InvalidLogError: An argument is not of the kind described.
            LogbookStateError: The logbook is closed.
        """
        stage = arguments.stage_name(stage)
        accumulate = arguments.integer("accumulate", accumulate, least=1)
        arguments.check_loop(batches, stage, accumulate, self._aggregator.timeline.loop)
        arguments.flag("progress", progress, may_be_none=True)
        arguments.flag("timing", timing, may_be_none=False)
        self._aggregator.accepts_calls()
        return Steps(self, batches, stage, accumulate, progress, timing)

    def timer(self, name: str) -> AbstractContextManager[None]:
        """Return a context that logs its seconds as `time/NAME`, at the stage's default level.

        It waits for no device, and logs nothing after an exception.

        Raises:
            InvalidLogError: `name` is not a name.
            LogbookStateError: The logbook is closed.
        """
        return self._timer(f"time/{check_name(name)}")

    @property
    def step(self) -> int:
        """The number of the training step under way, for images and text that go to a tracker."""
        aggregator = self._aggregator
        if aggregator.loops.left:  # one rank may ask alone, so this waits for no other
            aggregator.loops.before_read(epochs_too=not aggregator.ranks.are_several())
        return aggregator.timeline.steps.following

    def results(self, stage: str) -> dict[str, float]:
        """Return the epoch values of the last epoch of `stage` that has ended.

        Raises:
            InvalidLogError: `stage` is not a name.
            LogbookStateError: No epoch of it has ended.
        """
        stage = arguments.stage_name(stage)
        aggregator = self._aggregator
        with aggregator.lock:
            aggregator.loops.before_read()
            stages = aggregator.timeline.stages.values()
            ended = {other.name: other.results for other in stages if other.results is not None}
            if stage in ended:
                return dict(ended[stage])
        hint = did_you_mean(stage, ended)
        raise LogbookStateError(
            f"No epoch of stage `{printable(stage)}` has ended.{hint}\nAsk once its loop, or its "
            "`with book.epoch()`, is over. Until then, peek() has the running values."
        )

    def end_step(self, step: SupportsIndex | None = None) -> None:
        """End a step, and deliver its values or, with a window, those of a full window.

        It waits for no rank. Values of several ranks, or on a device, reach the sinks a little
        later, together with those of the next steps.

        Args:
            step: The step's place on the training axis, such as the tokens so far. By default
                the training stages' steps are counted from 0.

        Raises:
            InvalidLogError: `step` is not an integer, 0 or more.
            LogbookStateError: The logbook is closed, or the first rank has died.
        """
        aggregator = self._aggregator
        with aggregator.lock:
            if self._is_ready():
                number = None if step is None else self._counter("step", step)
                if self._intake.tracker is not None:
                    self._intake.tracker.note_manual_step()
                if number is not None and not aggregator.timeline.has_window:
                    slips.check_step_number(aggregator.timeline, number, aggregator.delivery)
                aggregator.end_step(aggregator.timeline.current, number)

    def move_to(
        self, step: SupportsIndex | None = None, epoch: SupportsIndex | None = None
    ) -> None:
        """Set the counters, without ending a step.

        Args:
            step: The number of the step under way. Records carry it from now on.
            epoch: The number of the open training epoch or, if none is open, of the next.

        Raises:
            InvalidLogError: An argument is not an integer, 0 or more.
        """
        aggregator = self._aggregator
        with aggregator.lock:
            if self._is_ready():
                step = None if step is None else self._counter("step", step)
                epoch = None if epoch is None else self._counter("epoch", epoch)
                if step is not None:
                    aggregator.timeline.steps = Axis(step, step)
                if epoch is not None:
                    aggregator.timeline.epochs = Axis(epoch, epoch)

    def begin_epoch(
        self, stage: str = TRAIN, *, sync: bool = True, training: bool | None = None
    ) -> None:
        """Open an epoch, inside the one that is open.

        Args:
            stage: The name of its stage.
            sync: False makes it this rank's alone: no other rank is waited for.
            training: Whether the stage's steps advance the step axis, from now on. By default
                only those of `"train"` do.

        Raises:
            InvalidLogError: `stage` is not a name, or `training` not a bool.
            LogbookStateError: The logbook is closed.
        """
        stage = arguments.stage_name(stage)
        aggregator = self._aggregator
        arguments.flag("training", training, may_be_none=True)
        with aggregator.lock:
            if self._is_ready():
                self._check_nesting(stage)
                if training is not None:
                    aggregator.timeline.stage(stage).declare(training)
                aggregator.begin_epoch(stage, sync=sync).by_hand = True

    def end_epoch(self) -> None:
        """Reduce and deliver the innermost epoch's values, and close it.

        Raises:
            LogbookStateError: No epoch is open, or the ranks are out of step.
            UnknownKeyError: The epoch had no value for a monitor.
        """
        self._end_epoch()

    @contextmanager
    def epoch(
        self, stage: str = TRAIN, *, sync: bool = True, training: bool | None = None
    ) -> Iterator[None]:
        """Return a context that calls `begin_epoch` and `end_epoch`, and raises as they do.

        `stage`, `sync` and `training` are as for `begin_epoch`. After an exception, each rank
        delivers its own values, and a rank that ends the epoch normally raises.
        """
        aggregator = self._aggregator
        self.begin_epoch(stage, sync=sync, training=training)
        depth = max(len(aggregator.timeline.open) - 1, 0)
        # Ending the last epoch of a background thread shows it those of the training thread.
        is_background = bool(aggregator.timeline.background_open)

        def left_open() -> list[Epoch]:
            timeline = aggregator.timeline
            return (timeline.background_open if is_background else timeline.open)[depth:]

        try:
            yield
            aggregator.loops.end(depth)
            while left_open() and aggregator.refusal() is None:
                self.end_epoch()
        finally:
            with aggregator.lock:
                aggregator.loops.drop(depth)
                if not aggregator.origin.is_worker():
                    aggregator.abandon(left_open())

    def flush(self) -> None:
        """Reduce, deliver and reset the open epoch's values, without ending it.

        Raises:
            LogbookStateError: The logbook is closed, or the ranks are out of step.
        """
        with self._aggregator.lock:
            if self._is_ready():
                self._aggregator.flush(self._aggregator.timeline.current)

    def read(self, key: str, *, stage: str | None = None, stale_ok: bool = False) -> Reading:
        """Return the last delivered value of `key`, with where it was delivered.

        On several ranks, a step's value is this rank's own. A window's is reduced over the ranks,
        and this call waits for them.

        Args:
            key: The key as the sinks get it, such as `loss_epoch`.
            stage: Its stage, if several have it.
            stale_ok: Whether an old epoch value will do while newer ones are undelivered.

        Raises:
            UnknownKeyError: Nothing has been delivered under that key.
            LogbookStateError: Several stages have the key, or the value is stale.
        """
        aggregator = self._aggregator
        with aggregator.lock:
            aggregator.loops.before_read()
            delivery, timeline = aggregator.delivery, aggregator.timeline
            _, sources = delivery.derived.find(key)
            if not delivery.readings.has_epoch_value(key, stage):
                epochs = [epoch for epoch in timeline.active() if stage in (None, epoch.stage)]
                aggregator.read_steps(epochs)
            return delivery.readings.read(
                key, stage, timeline.stages, stale_ok=stale_ok, sources=sources
            )

    def peek(self, key: str, *, stage: str | None = None) -> float:
        """Return this rank's running value of `key`, for a progress bar. It resets nothing.

        That is the value of the epoch so far or, for a step key, of the step or window so far.
        Just after a delivery it is the delivered value.

        Args:
            key: The logged or derived name, or one of its keys, such as `loss_step`.
            stage: Its stage. The default is the innermost open one that has the key.

        Raises:
            UnknownKeyError: Nothing has been logged under that key.
            LogbookStateError: Several stages have the key, and none of them is open.
        """
        with self._aggregator.lock:
            self._aggregator.loops.before_read()
            self._aggregator.read_steps([])
            return peek(self._aggregator, key, stage)

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """Return the counters, the undelivered values, the readings and the monitors.

        Args:
            sync: False gives this rank's state. True gives one with all ranks' values, and every
                rank has to make the call. Either loads on any rank and number of ranks.

        Returns:
            Plain data, which JSON can hold.

        Raises:
            LogbookStateError: With `sync`, the ranks are out of step.
        """
        return state_format.pack(state.save(self._aggregator, sync))

    def load_state_dict(self, state_dict: Mapping[str, Any], *, discard: bool = False) -> None:
        """Go on from a saved state.

        A hook in which it was saved counts as left, and a batch of `steps` that had logged as
        over. An epoch that was opened by hand, or by `steps`, goes on when it is begun again.

        Args:
            state_dict: What `state_dict()` returned.
            discard: Whether to drop the values that are undelivered now, as in a rollback.

        Raises:
            LogbookStateError: The state is damaged, or values would be dropped.
        """
        aggregator = self._aggregator
        with aggregator.lock:
            if aggregator.accepts_calls():
                aggregator.loops.end_left()
                resume_loops(self, state.load(state_dict, aggregator, discard))
                aggregator.delivery.finish()

    def close(self) -> None:
        """Deliver what is pending, reduced over the ranks. Sinks stay open.

        During an exception, each rank delivers its own epoch values.

        Raises:
            LogbookStateError: Another rank has died, or is in the middle of an epoch's end.
        """
        # In a `finally`, the other ranks may never come. But the whole run may also stand in an
        # `except`, so what is lost by not waiting for them is warned of.
        self._close(sys.exc_info()[1], warn=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        error = exception[1] if exception else None
        error = error if isinstance(error, BaseException) else None
        self._close(error, warn=error is None or isinstance(error, SystemExit))

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_running", "_rules", "_may_be_compiling", "_backward_pass", "_tensor")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._connect()

    def _close(self, error: BaseException | None, *, warn: bool) -> None:
        aggregator = self._aggregator
        if process.cause_of(error) is None:  # sys.exit(0) is a normal end
            error = None
        with aggregator.lock:
            if aggregator.closed or aggregator.origin.is_worker():
                return
            try:
                if error is None:
                    aggregator.loops.end()
                    self._is_ready()
            except BaseException as failure:
                error = failure
                raise
            finally:
                self._validator.trackers = tuple(
                    other for other in self._validator.trackers if other is not self._intake.tracker
                )
                self._validator.logbooks -= 1
                closing.close(aggregator, error, warn=warn)

    @contextmanager
    def _timer(self, key: str) -> Iterator[None]:
        started = perf_counter()
        yield
        seconds = perf_counter() - started
        aggregator = self._aggregator
        with aggregator.lock:
            if self._is_ready():
                log_time(aggregator, aggregator.timeline.current, key, seconds, TIMER)
                aggregator.delivery.finish()

    def _ranks(self, group: Any) -> Ranks:
        ranks = Ranks(group, self._validator.reporter.user_frame()[0])
        ranks.take_number()  # now, since the ranks may begin to use their logbooks in any order
        return ranks

    def _loop(self) -> Loop:
        return self._validator.registry.loop

    def _connect(self, end_step: Callable[[], None] | None = None) -> None:
        """Take what the quick path needs, and follow the validator's hooks through the stages."""
        self._running = self._validator.running
        self._rules = self._intake.rules
        self._may_be_compiling, self._backward_pass, self._tensor = probes()
        if self._aggregator.closed:
            return
        self._validator.logbooks += 1
        if self._aggregator.timeline.loop:
            self._intake.tracker = LogbookTracker(self._aggregator, end_step)
            self._validator.trackers += (self._intake.tracker,)

    def _admit(self, items: Items, call: CallOptions) -> None:
        if self._tensor is None and not is_compiling():  # torch may have been imported since
            self._may_be_compiling, self._backward_pass, self._tensor = probes()
        self._intake.admit(items, call)

    def _is_ready(self) -> bool:
        """Return whether the logbook takes calls, after leaving any interrupted hook."""
        aggregator = self._aggregator
        if (aggregator.closed or aggregator.origin.is_copy) and not aggregator.accepts_calls():
            return False
        if aggregator.loops.left:
            aggregator.loops.end_left()
        if self._intake.tracker is not None:
            self._intake.tracker.catch_up(self._validator.current)
        return True

    def _end_epoch(self, keep_step: bool = False) -> None:
        aggregator = self._aggregator
        with aggregator.lock:
            aggregator.loops.end_left()
            was_open = aggregator.timeline.open[-1:]
            if not self._is_ready():
                return
            if not was_open:
                problem = "No epoch is open.\nCall begin_epoch() first, or use flush() instead."
                aggregator.reporter.report(LogbookStateError(problem), "The call is ignored.")
            elif was_open[0] in aggregator.timeline.open:  # or an interrupted hook has ended it
                aggregator.end_epoch(was_open[0], keep_step=keep_step)

    def _check_nesting(self, stage: str) -> None:
        if any(epoch.stage == stage for epoch in self._aggregator.timeline.open):
            self._aggregator.reporter.warn_once(
                f"An epoch of stage `{printable(stage)}` begins inside another one, whose values "
                "will arrive late.\nCall end_epoch() first, or give this stage another name."
            )

    def _counter(self, name: str, number: SupportsIndex) -> int | None:
        """Return a step's or an epoch's `number`, or raise. In warn mode a bad one gives None."""
        try:
            return arguments.integer(name, number, least=0)
        except InvalidLogError as error:
            self._aggregator.reporter.report(error, f"The logbook's own {name} count is used.")
            return None
