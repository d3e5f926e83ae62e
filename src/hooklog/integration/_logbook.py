"""The logbook of an adapter, whose loop belongs to a framework."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.reporter import OnViolation
from hooklog._core.stage import Loop, Stage
from hooklog._core.validator import Validator
from hooklog._logbook.book import Logbook
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.ranks import Ranks, process_group
from hooklog._logbook.deliver.delivery import check_sinks
from hooklog._logbook.deliver.monitor import Monitors
from hooklog._logbook.deliver.readings import Readings
from hooklog._logbook.hold.parts import results
from hooklog._logbook.hold.tally import Step, Tally, step_values
from hooklog._logbook.hold.timeline import Timeline
from hooklog._logbook.record import Level, Record, Sink
from hooklog._logbook.save import state, state_format
from hooklog._logbook.take_in import arguments, steps


class AdapterLogbook(Logbook):
    """A logbook with what an adapter needs to follow a framework's loop.

    Args:
        rules: The registry.
        publish: Hands records to the framework's own loggers and monitors. It gets epoch values
            and summaries at once on every rank, and step values when the sinks do.
        packages: The framework's top-level packages, which warnings skip on their way to the
            user's line.
        stages: Where the framework's hooks stand, so that they end steps and epochs. The rules
            stay those of the registry.
        same_hook: Hooks that may log the keys of another hook, each with that hook.
        sinks: As for `Logbook`.
        on_violation: As for `Logbook`.
        group: As for `Logbook`.
        window: As for `Logbook`.
        alone: Whether to ignore the process group, for a trainer that uses only this process.
    """

    def __init__(
        self,
        rules: Registry,
        *,
        publish: Sink,
        packages: Iterable[str] = (),
        stages: Mapping[str, Stage] | None = None,
        same_hook: Mapping[str, str] | None = None,
        sinks: Iterable[Sink] = (),
        on_violation: OnViolation = "raise",
        group: Any = None,
        window: int | None = None,
        alone: bool = False,
    ) -> None:
        self._stages = stages
        self._packages = list(packages)
        self._alone = alone
        super().__init__(rules, sinks=sinks, on_violation=on_violation, group=group, window=window)
        self._aggregator.delivery.publishers.append(publish)
        self._intake.same_hook = dict(same_hook or {})

    @property
    def stage(self) -> str:
        """The stage of the innermost open epoch."""
        return self._aggregator.timeline.current.stage

    @property
    def depth(self) -> int:
        """How many epochs are open."""
        return len(self._aggregator.timeline.open)

    @property
    def step_number(self) -> int:
        """The step that records carry now."""
        return self._aggregator.timeline.steps.now

    @property
    def epoch_number(self) -> int:
        """The number of the training epoch that records carry now."""
        return self._aggregator.timeline.epochs.now

    @property
    def distributed(self) -> bool:
        """Whether the process group has several ranks."""
        return self._aggregator.ranks.are_several()

    def is_training(self, stage: str | None = None) -> bool:
        """Return whether `stage`, or else the open one, advances the step axis."""
        return self._aggregator.timeline.stage(stage or self.stage).is_training

    def step_has_values(self) -> bool:
        """Return whether the step under way has step values, or a batch of `steps` has logged."""
        with self._aggregator.lock:
            driver = self._aggregator.loops.of(self.stage)
            keys = self._aggregator.timeline.current.keys_of_this_step("step")
            return bool(keys) or (driver is not None and driver.batch_has_run())

    def is_last_batch(self) -> bool | None:
        """Return whether `steps` has given the open stage's last batch, or None outside it."""
        driver = self._aggregator.loops.of(self.stage)
        return None if driver is None else driver.is_last_batch

    def configure(
        self,
        rules: Registry,
        *,
        on_violation: OnViolation,
        sinks: Iterable[Sink],
        group: Any,
        window: int | None = None,
    ) -> None:
        """Change the settings of a logbook that users may hold already. Its stages stay.

        The arguments and the errors are those of `Logbook`.
        """
        aggregator, validator = self._aggregator, self.validator
        checked = Validator(rules, on_violation=on_violation)
        listed = check_sinks(sinks)
        group = process_group(group)
        window = None if window is None else arguments.integer("window", window, least=1)
        if group is not aggregator.ranks.group or bool(window) != aggregator.timeline.has_window:
            aggregator.router.disconnect(cause=None)
            aggregator.ranks.forget_store()
        elif listed != aggregator.delivery.sinks:
            aggregator.router.wait_for_steps(waits.HELD)
        # A validator refuses other stages while logbooks follow it. This one keeps its own.
        logbooks, validator.logbooks = validator.logbooks, 0
        validator.registry = rules
        validator.on_violation = checked.on_violation
        validator.logbooks = logbooks
        aggregator.ranks.group = group
        aggregator.router.window = window
        aggregator.timeline.has_window = bool(window)
        aggregator.delivery.use_sinks(listed)
        aggregator.delivery.finish()

    def flush(self, *, keep: bool = False) -> None:
        """As for `Logbook`. With `keep`, only `publish` gets the values, and they are not reset."""
        aggregator = self._aggregator
        with aggregator.lock:
            if self._is_ready():
                aggregator.flush(aggregator.timeline.current, "preview" if keep else "flush")

    def end_window(self) -> None:
        """End the open window now, full or not. It needs a step that has ended."""
        aggregator = self._aggregator
        with aggregator.lock:
            epoch = aggregator.timeline.current
            if self._is_ready() and aggregator.router.window and epoch.window_steps:
                aggregator.send_step_values(epoch)
                aggregator.delivery.finish()

    def share_step(self, keys: Iterable[str] | None = None) -> None:
        """Let `shared_values` on any rank have the step under way, or only its `keys`.

        It waits for no rank. All ranks must call it at the same points. A window shares itself.
        """
        aggregator = self._aggregator
        with aggregator.lock:
            epoch = aggregator.timeline.current
            wanted = None if keys is None else set(keys)
            singles, tallies = ({}, []) if wanted == set() else epoch.step_so_far()
            for key, entry in singles.items():
                tallies.append(Tally(epoch.keys.by_key[key], key, [entry], epoch.window_steps))
            tallies = [tally for tally in tallies if wanted is None or tally.key in wanted]
            record = aggregator.timeline.record("step", epoch, {})
            step = Step(record, [], tallies, epoch.keys, epoch.clock.seconds("step"), epoch.sync)
            if epoch.sync and (exchange := aggregator.router.connect()):
                exchange.share(step)
            else:
                aggregator.router.shared_steps(epoch.stage, sync=False).add(step)

    def shared_values(self) -> dict[str, float]:
        """Return the open epoch's last window or, with no window, each key's last shared value.

        They are reduced over the ranks. Any rank may ask alone, and only this call waits.
        """
        aggregator = self._aggregator
        with aggregator.lock:
            epoch = aggregator.timeline.current
            shared = aggregator.router.shared_steps(epoch.stage, epoch.sync)
            values: dict[str, float] = {}
            for number, record in shared.read().items():
                if number == shared.count or not aggregator.router.window:
                    values.update(record.values)
            return self._with_derived(values, "step")

    def last_step(self) -> dict[str, float]:
        """Return this rank's values of the step that has just ended, or the window that it ended.

        A window's are reduced over the ranks, as for `shared_values`.
        """
        aggregator = self._aggregator
        with aggregator.lock:
            epoch = aggregator.timeline.current
            if aggregator.router.window:
                return {} if epoch.window_steps else self.shared_values()
            aggregator.read_steps([])
            record = aggregator.delivery.last_local_step
            stage_step = aggregator.timeline.stages[epoch.stage].steps.now
            if record is None or (record.stage, record.stage_step) != (epoch.stage, stage_step):
                return {}
            return dict(record.values)

    def tell_of_repeats(self, loader: Any, count: int | None = None) -> None:
        """Warn once if an evaluation's sampler repeats samples to even out the ranks.

        Args:
            loader: Its data loader.
            count: How many it repeats, where only the framework knows.
        """
        steps.tell_of_repeats(self._aggregator.reporter, loader, count)

    def end_epoch(self, *, keep_step: bool = False, aside: bool = False) -> None:
        """As for `Logbook`.

        Args:
            keep_step: An unfinished step or window goes on in the next epoch.
            aside: End it like an `aside`, in which no monitor misses its key.
        """
        if aside:
            self._aggregator.timeline.current.is_aside = True
        self._end_epoch(keep_step)

    @contextmanager
    def aside(self, stage: str, *, sync: bool = True) -> Iterator[None]:
        """Like `epoch`, for a few values that are delivered by themselves.

        It is no epoch of the run, so a monitor of `stage` does not miss its key in it.
        """
        with self.epoch(stage, sync=sync):
            self._aggregator.timeline.current.is_aside = True
            yield

    def abandon(self, depth: int = 0) -> None:
        """After an exception: end the epochs beyond `depth` on this rank alone."""
        with self._aggregator.lock:
            self._aggregator.loops.drop(depth)
            self._aggregator.abandon(self._aggregator.timeline.open[depth:])
            if self._intake.tracker is not None:
                self._intake.tracker.start_over()

    def report(self, error: HookLogError, outcome: str) -> None:
        """Raise `error`. In warn mode, warn of it and of the `outcome`: what happens instead."""
        self._aggregator.reporter.report(error, outcome)

    def warn(self, message: str, fault: Hashable = None) -> None:
        """Warn of `message` once, at the user's line. `fault` identifies it if its text varies."""
        self._aggregator.reporter.warn(message, fault)

    def pending(self, level: Level) -> dict[str, float]:
        """Return the numbers that the open epoch holds at `level` on this rank, reduced so far."""
        with self._aggregator.lock:
            timeline = self._aggregator.timeline
            epoch = timeline.current
            if level == "step":
                singles, tallies = epoch.step_so_far()
                values = {}
                for key, (value, _) in singles.items():
                    values[key] = value
                if tallies:
                    values |= step_values(tallies, timeline.seconds(epoch, level), is_window=False)
            else:
                values = results(epoch.parts(level), level, timeline.seconds(epoch, level))
            return self._with_derived(values, level) if values else values

    def declared(self, stage: str, level: Level) -> dict[str, str | None]:
        """Return each name logged in `stage` so far, with its key at `level` or None."""
        stages = self._aggregator.timeline.stages
        if stage not in stages:
            return {}
        return {spec.name: spec.key(level) for spec in stages[stage].keys.by_key.values()}

    def forward(self, record: Record) -> None:
        """Give the sinks a record that the framework itself reduced. Call it on one rank."""
        with self._aggregator.lock:
            self._aggregator.router.release()
            self._aggregator.router.to_sinks(record)
            self._aggregator.delivery.finish()

    def gather(self, content: Any, *, patience: float | None = None) -> list[Any]:
        """Return each rank's `content`, which JSON must be able to hold. All ranks must call it.

        Args:
            content: This rank's.
            patience: Seconds after which a rank that has not come gives None, as after a signal.
        """
        with self._aggregator.lock:
            return self._aggregator.gather("gather an adapter's values", content, patience)

    def post(self, name: str, content: Any) -> None:
        """Leave `content` for `posted`, in place of this rank's last of that name. Nobody waits."""
        with self._aggregator.lock:
            if exchange := self._aggregator.router.connect():
                exchange.mailbox.put(f"named/{exchange.mailbox.rank}/{name}", content)

    def posted(self, name: str) -> list[Any]:
        """Return what each rank has last given `post`, or None. One process gets an empty list."""
        with self._aggregator.lock:
            if (exchange := self._aggregator.router.connect()) is None:
                return []
            mailbox = exchange.mailbox
            return [mailbox.get(f"named/{rank}/{name}") for rank in range(mailbox.size)]

    @contextmanager
    def without_sinks(self) -> Iterator[None]:
        """Return a context whose records reach no sink, for steps that the sinks have had."""
        router, delivery = self._aggregator.router, self._aggregator.delivery
        router.wait_for_steps(0)  # a step is muted or not when it is posted
        was_muted, delivery.muted = delivery.muted, True
        try:
            yield
        finally:
            try:
                router.wait_for_steps(0)
            finally:
                delivery.muted = was_muted

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Return a context for a framework's trial run. It reaches no sink and leaves no trace."""
        aggregator = self._aggregator
        delivery = aggregator.delivery
        aggregator.router.release()
        kept = aggregator.timeline, delivery.readings, delivery.monitors
        aggregator.timeline = Timeline(aggregator.timeline.loop, aggregator.timeline.has_window)
        delivery.readings = Readings()
        delivery.monitors = Monitors()
        aggregator.stop_quick_path()
        try:
            with self.without_sinks():
                yield
        finally:
            aggregator.timeline, delivery.readings, delivery.monitors = kept
            aggregator.stop_quick_path()

    @contextmanager
    def forget_repeats(self, hook: str) -> Iterator[None]:
        """Return a context for a `hook` that a resumed run fires again, such as its first.

        What it logs under a key that the loaded state has for the stage is dropped, since that
        value has been counted.
        """
        epoch = self._aggregator.timeline.current
        restored = epoch.restored_names
        delivered = self._aggregator.delivery.readings.keys_of(epoch.stage, "epoch")
        epoch.repeated_hook = hook
        epoch.restored_names = {*restored, *delivered}
        try:
            yield
        finally:
            epoch.repeated_hook = None
            epoch.restored_names = restored

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Return what `state_dict(sync=True)` would have given, from each rank's own state.

        Raises:
            LogbookStateError: One of `states` is damaged.
        """
        plain = [state_format.unpack(saved) for saved in states]
        for saved in plain:
            state_format.validate(saved)
        return state_format.pack(state.combine(plain, self._aggregator))

    def portable_state(self, *, sync: bool) -> dict[str, Any]:
        """Return a state with no step values, for a framework that resumes between steps.

        Without `sync` it waits for no rank, and holds this rank's values alone.
        """
        whole = state.combine([state.save(self._aggregator, sync)], self._aggregator)
        for stage in whole["stages"].values():
            for epoch in stage["epochs"]:
                epoch["step"] = []
        return state_format.pack(whole)

    def _with_derived(self, values: dict[str, float], level: str) -> dict[str, float]:
        derived = self._aggregator.delivery.derived
        if derived.by_name:
            derived.add_to(values, level, {})  # its errors are raised when the record is delivered
        return values

    def _ranks(self, group: Any) -> Ranks:
        """Take no number among the logbooks yet, since a rank may make one that it never uses."""
        reporter = self.validator.reporter
        reporter.packages.update(self._packages)
        ranks = Ranks(group, reporter.user_frame()[0], self._alone)
        ranks.outlives_group = True
        return ranks

    def _loop(self) -> Loop:
        return super()._loop() if self._stages is None else Loop(self._stages)

    def _connect(self, end_step: Callable[[], None] | None = None) -> None:
        super()._connect(self.end_step)  # so that a subclass sees the steps that hooks end

    def _check_nesting(self, stage: str) -> None:
        """Give no warning, since a framework may nest a stage in itself on purpose."""
