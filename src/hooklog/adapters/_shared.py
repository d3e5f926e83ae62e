"""What the adapters need of the logbook beyond its public face."""

from collections.abc import Iterable

from hooklog._core.registry import Registry
from hooklog._core.validator import OnViolation
from hooklog._logbook.book import Logbook
from hooklog._logbook.delivery import Delivery
from hooklog._logbook.record import Record, Sink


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
