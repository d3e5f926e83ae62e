"""The logbook of an adapter, whose loop belongs to a framework."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.reporter import OnViolation
from hooklog._core.stage import Loop, Stage
from hooklog._core.validator import Validator
from hooklog._logbook import state, state_format
from hooklog._logbook.book import Logbook
from hooklog._logbook.delivery import check_sinks
from hooklog._logbook.epoch import results
from hooklog._logbook.monitor import Monitors
from hooklog._logbook.readings import Readings
from hooklog._logbook.record import Level, Record, Sink
from hooklog._logbook.timeline import Timeline


class AdapterLogbook(Logbook):
    """A logbook with what an adapter needs to follow a framework's loop.

    Args:
        rules: The registry.
        publish: Gets each record on every rank, before the sinks do. It hands the values to the
            framework's own loggers and monitors.
        packages: The framework's top-level packages, which warnings skip on their way to the
            user's line.
        stages: Where the framework's hooks stand, so that they end steps and epochs. The rules
            stay those of the registry.
        same_hook: Hooks that may log the keys of another hook, each with that hook.
        sinks: As for `Logbook`.
        on_violation: As for `Logbook`.
        group: As for `Logbook`.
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
    ) -> None:
        self._stages = stages
        super().__init__(rules, sinks=sinks, on_violation=on_violation, group=group)
        self._aggregator.delivery.on_every_rank.append(publish)
        self._intake.same_hook = dict(same_hook or {})
        self.validator.reporter.packages.update(packages)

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

    def configure(
        self, rules: Registry, *, on_violation: OnViolation, sinks: Iterable[Sink], group: Any
    ) -> None:
        """Change the settings of a logbook that users may hold already. Its stages stay.

        The arguments and the errors are those of `Logbook`.
        """
        checked, listed = Validator(rules, on_violation=on_violation), check_sinks(sinks)
        self.validator.registry, self.validator.on_violation = rules, checked.on_violation
        self._verdicts = self._intake.verdicts = rules.verdicts
        self._aggregator.delivery.sinks, self._aggregator.ranks.group = listed, group

    def end_epoch(self, *, keep_step: bool = False, aside: bool = False) -> None:
        """As for `Logbook`.

        Args:
            keep_step: An unfinished step goes on in the next epoch.
            aside: End it like an `aside`, in which no monitor misses its key.
        """
        self._aggregator.timeline.current.is_aside |= aside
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
            epoch = self._aggregator.timeline.current
            if level == "step":
                return epoch.step_values()
            return results(epoch.parts(level, first_rank=True), level)

    def declared(self, stage: str, level: Level) -> dict[str, str | None]:
        """Return each name logged in `stage` so far, with its key at `level` or None."""
        found = self._aggregator.timeline.stages.get(stage)
        specs = [spec for spec, _ in found.keys.by_key.values()] if found else []
        return {spec.name: spec.key(level) for spec in specs}

    def forward(self, record: Record) -> None:
        """Give the sinks a record that the framework itself reduced. Call it on one rank."""
        self._aggregator.delivery.forward(record)

    def gather(self, content: Any) -> list[Any]:
        """Return each rank's `content`, which JSON must be able to hold. It is a collective."""
        return self._aggregator.ranks.exchange("gather an adapter's values", content)

    @contextmanager
    def without_sinks(self) -> Iterator[None]:
        """Return a context whose records reach no sink, for steps that the sinks have had."""
        delivery = self._aggregator.delivery
        sinks, delivery.sinks = delivery.sinks, []
        try:
            yield
        finally:
            delivery.sinks = sinks

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Return a context for a framework's trial run. It reaches no sink and leaves no trace."""
        aggregator, delivery = self._aggregator, self._aggregator.delivery
        kept = aggregator.timeline, delivery.readings, delivery.monitors
        aggregator.timeline = Timeline(aggregator.timeline.loop)
        delivery.readings, delivery.monitors = Readings(), Monitors()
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
        epoch.repeated_hook, epoch.restored_names = hook, {*restored, *delivered}
        try:
            yield
        finally:
            epoch.repeated_hook, epoch.restored_names = None, restored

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
        """Return a state that loads on any rank, for a framework that resumes between steps.

        Without `sync` it starts no collective, and holds this rank's values alone.
        """
        whole = state.combine([state_format.unpack(self.state_dict(sync=sync))], self._aggregator)
        state.drop_step_values(whole)
        return state_format.pack(whole)

    def _loop(self) -> Loop:
        return super()._loop() if self._stages is None else Loop(self._stages)

    def _connect(self, end_step: Callable[[], None] | None = None) -> None:
        super()._connect(self.end_step)  # so that a subclass sees the steps that hooks end

    def _check_nesting(self, stage: str) -> None:
        """A framework may nest a stage in itself on purpose."""
