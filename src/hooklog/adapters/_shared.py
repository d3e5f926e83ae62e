"""What the adapters need of the logbook beyond its public face."""

from collections.abc import Iterable
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.validator import OnViolation
from hooklog._logbook import state
from hooklog._logbook.book import Logbook
from hooklog._logbook.delivery import Delivery
from hooklog._logbook.exact import result
from hooklog._logbook.record import Level, Record, Sink


def open_logbook(
    preset: str,
    registry: Registry | None,
    on_violation: OnViolation,
    sinks: Iterable[Sink],
    *,
    publish: Sink,
    packages: Iterable[str] = (),
) -> Logbook:
    """A logbook whose records go to `publish` on every rank, before they go to `sinks`.

    Warnings skip the frames of `packages` on their way to the user's line.
    """
    rules = Registry.preset(preset) if registry is None else registry
    book = Logbook(rules, sinks=sinks, on_violation=on_violation)
    book._delivery.on_every_rank.append(publish)
    book.validator._warn.packages.update(packages)
    return book


def follow(book: Logbook, *, step: int | None = None, epoch: int | None = None) -> None:
    """Put the framework's own counters on the records to come, without ending a step."""
    if step is not None:
        book._timeline.steps.move_to(step)
    if epoch is not None:
        book._timeline.epochs.move_to(epoch)


def abandon(book: Logbook, depth: int = 0) -> None:
    """After an exception: end the epochs beyond `depth` on this rank alone, dropping nothing."""
    book._abandon(depth)


def forward(sinks: Iterable[Sink], record: Record) -> None:
    """Give each of `sinks` a record that the framework itself reduced, without any warning."""
    Delivery(sinks, lambda *_: None).send([record], to_sinks=True)  # type: ignore[arg-type]


def report(book: Logbook, error: HookLogError, outcome: str) -> None:
    """Raise `error`; in warn mode, warn of it and of what happens instead."""
    book.validator._report(error, outcome)


def warn(book: Logbook, message: str) -> None:
    """Warn once, at the user's line."""
    book.validator._warn(message)


def depth_of(book: Logbook) -> int:
    """How many epochs are open."""
    return len(book._timeline.open)


def undelivered(book: Logbook, level: Level) -> dict[str, float]:
    """What the open epoch holds at `level` on this rank, reduced so far. Nothing is reset."""
    epoch = book._timeline.current
    if level == "step" and not (epoch.stepping or epoch.on_device):
        return {}
    return {
        str(spec.key_names()[level == "epoch"]): result(spec.reduce, part)
        for spec, part in epoch.parts(level, first_rank=True)
    }


def declared(book: Logbook, stage: str, level: Level) -> dict[str, str | None]:
    """Each name logged in `stage` so far, with its key at `level`, or None if it has none."""
    found = book._timeline.stages.get(stage)
    specs = [spec for spec, _ in found.keys.by_key.values()] if found else []
    return {spec.name: spec.key_names()[level == "epoch"] for spec in specs}


def configure(
    book: Logbook, registry: Registry, on_violation: OnViolation, sinks: Iterable[Sink]
) -> None:
    """Change the settings of a logbook that users may hold already."""
    checked = Logbook(registry, sinks=sinks, on_violation=on_violation)
    book._delivery.sinks = checked._delivery.sinks
    for name in ("registry", "on_violation", "_verdicts"):
        setattr(book.validator, name, getattr(checked.validator, name))


def stage_of(book: Logbook) -> str:
    """The stage of the innermost open epoch."""
    return book._timeline.current.stage.name


def pooled(book: Logbook, states: list[dict[str, Any]]) -> dict[str, Any]:
    """What `state_dict(sync=True)` would have given, from the states that ranks saved alone."""
    for saved in states:
        state._validate(saved)
    return state.combine(states, book._on_rank_conflict)


def epoch_state(book: Logbook, sync: bool) -> dict[str, Any]:
    """A state that loads on any rank, for a framework that never resumes in the middle of a step.

    Without `sync` it starts no collective, and holds this rank's values alone.
    """
    saved = book.state_dict(sync=True) if sync else pooled(book, [book.state_dict()])
    for stage in saved["stages"].values():
        for epoch in stage["epochs"]:
            epoch["step"] = []
    return saved
