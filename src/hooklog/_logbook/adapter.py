"""The logbook of an adapter, whose loop belongs to a framework."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.reporter import OnViolation
from hooklog._logbook import state
from hooklog._logbook.book import Logbook
from hooklog._logbook.delivery import Delivery
from hooklog._logbook.exact import result
from hooklog._logbook.record import Level, Record, Sink


class AdapterLogbook(Logbook):
    """A logbook with what an adapter needs to follow a framework's loop.

    Args:
        rules: The registry.
        publish: Gets each record on every rank, before the sinks do. It hands the values to the
            framework's own loggers and monitors.
        packages: The framework's top-level packages, which warnings skip on their way to the
            user's line.
        sinks, on_violation, group: As for `Logbook`.
    """

    def __init__(
        self,
        rules: Registry,
        *,
        publish: Sink,
        packages: Iterable[str] = (),
        sinks: Iterable[Sink] = (),
        on_violation: OnViolation = "raise",
        group: Any = None,
    ) -> None:
        super().__init__(rules, sinks=sinks, on_violation=on_violation, group=group)
        self._delivery.on_every_rank.append(publish)
        self.validator.reporter.packages.update(packages)

    @property
    def stage(self) -> str:
        """The stage of the innermost open epoch."""
        return self._timeline.current.stage.name

    @property
    def depth(self) -> int:
        """How many epochs are open."""
        return len(self._timeline.open)

    def abandon(self, depth: int = 0) -> None:
        """After an exception: end the epochs beyond `depth` on this rank alone."""
        self._abandon(depth)

    def report(self, error: HookLogError, outcome: str) -> None:
        """Raise `error`. In warn mode, warn of it and of the `outcome`: what happens instead."""
        self._reporter._report(error, outcome)

    def warn(self, message: str, fault: Hashable = None) -> None:
        """Warn once, at the user's line. `fault` tells faults apart if the text varies."""
        self.validator.reporter.warn(message, fault)

    def pending(self, level: Level) -> dict[str, float]:
        """Return what the open epoch holds at `level` on this rank, reduced so far."""
        epoch = self._timeline.current
        if level == "step" and not (epoch.stepping or epoch.on_device):
            return {}
        return {
            str(spec.key_names()[level == "epoch"]): result(spec.reduce, part)
            for spec, part in epoch.parts(level, first_rank=True)
        }

    def declared(self, stage: str, level: Level) -> dict[str, str | None]:
        """Return each name logged in `stage` so far, with its key at `level` or None."""
        found = self._timeline.stages.get(stage)
        specs = [spec for spec, _ in found.keys.by_key.values()] if found else []
        return {spec.name: spec.key_names()[level == "epoch"] for spec in specs}

    def forward(self, record: Record) -> None:
        """Give the sinks a record that the framework itself reduced. Call it on one rank."""
        quiet: Any = lambda *_: None  # noqa: E731
        Delivery(self._delivery.sinks, quiet).send([record], to_sinks=True)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """A context for a framework's trial run: no sink hears of it, and it leaves no trace."""
        from hooklog._logbook.readings import Readings
        from hooklog._logbook.timeline import Timeline

        kept = self._timeline, self._delivery.readings, self._delivery.sinks
        self._timeline, self._delivery.readings, self._delivery.sinks = Timeline(), Readings(), []
        try:
            yield
        finally:
            self._timeline, self._delivery.readings, self._delivery.sinks = kept

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Return what `state_dict(sync=True)` would have given, from each rank's own state."""
        for saved in states:
            state._validate(saved)
        return state.combine(states, self._on_rank_conflict)

    def portable_state(self, *, sync: bool) -> dict[str, Any]:
        """Return a state that loads on any rank, for a framework that resumes between steps.

        Without `sync` it starts no collective, and holds this rank's values alone.
        """
        saved = self.state_dict(sync=True) if sync else self.merge_states([self.state_dict()])
        for stage in saved["stages"].values():
            for epoch in stage["epochs"]:
                epoch["step"] = []
        return saved
