"""Handing records to the monitors and the sinks."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._core.text import printable
from hooklog._logbook.derived import Derived
from hooklog._logbook.errors import InvalidLogError, UnknownKeyError
from hooklog._logbook.monitor import Monitors
from hooklog._logbook.readings import Readings
from hooklog._logbook.record import Record, Sink, new_record


class Delivery:
    """Delivers records. Whatever goes wrong on the way is raised once every sink has them all."""

    def __init__(self, sinks: Iterable[Sink], reporter: Reporter) -> None:
        self.sinks = check_sinks(sinks)
        # An adapter's way to its framework's monitors, which decide on every rank.
        self.on_every_rank: list[Sink] = []
        self.reporter = reporter
        self.readings = Readings()
        self.derived: list[Derived] = []
        self.monitors = Monitors()
        self._postponed: list[Callable[[], object]] = []
        self._not_finite: set[tuple[str, str]] = set()

    def postpone(self, action: Callable[..., object], *arguments: object) -> None:
        """Call `action`, which may raise or warn, at the end of the next `send`."""
        self._postponed.append(partial(action, *arguments))

    def postpone_warning(self, message: str, fault: str | None = None) -> None:
        self.postpone(self.reporter.warn_once, message, fault)

    def postpone_error(self, error: BaseException, outcome: str) -> None:
        if isinstance(error, HookLogError):
            self.postpone(self.reporter.report, error, outcome)
        else:
            self.postpone(_raise_all, [error])

    def send(self, records: Sequence[Record], to_sinks: bool, complete: bool = True) -> None:
        """Deliver `records`. Monitors see only those that are `complete`, and not cut short."""
        errors: list[BaseException] = []
        sinks = self.on_every_rank + self.sinks if to_sinks else self.on_every_rank
        for record in records:
            self._note(record, complete)
            errors += _give(record, sinks)
        while self._postponed:
            try:
                self._postponed.pop(0)()
            except Exception as error:
                errors.append(error)
        if errors:
            _raise_all(errors)

    def forward(self, record: Record) -> None:
        """Give `record` to the sinks as it is."""
        _raise_all(_give(record, self.sinks))

    def check_monitors(self, stage: str, complete: bool) -> None:
        """Tell the monitors that an epoch has ended. If it was `complete`, each needs a value."""
        missing = self.monitors.end_epoch(stage)
        for key in missing if complete else ():
            known = self.readings.keys_of(stage, "epoch")
            error = UnknownKeyError(key, known, stage, monitored=True)
            self.reporter.report(error, "The monitor stays as it is.")

    def _note(self, record: Record, complete: bool) -> None:
        values: dict[str, float] = record.values  # type: ignore[assignment]
        for derived in self.derived:
            try:
                derived.add_to(values, record.level)
            except Exception as error:
                self.postpone_error(error, "The record is delivered without the derived value.")
        self.readings.note(record)
        if record.level == "epoch" and complete:
            self.monitors.update(record)
        if not math.isfinite(sum(values.values())):
            self.postpone(self._warn_not_finite, record)

    def _warn_not_finite(self, record: Record) -> None:
        for key, value in record.values.items():
            name = key.removesuffix(f"_{record.level}")
            if not math.isfinite(value) and (record.stage, name) not in self._not_finite:
                self._not_finite.add((record.stage, name))
                span = "over the epoch up to" if record.level == "epoch" else "at"
                self.reporter.warn(
                    printable(f"`{key}` is {value} {span} step {record.step} ({record.stage}). ")
                    + "It is delivered as it is; this key will not warn again."
                )


def check_sinks(sinks: Iterable[Sink]) -> list[Sink]:
    """Return `sinks` as a list, or raise InvalidLogError."""
    listed = list(sinks) if isinstance(sinks, Iterable) else []
    if not isinstance(sinks, Iterable) or not all(map(callable, listed)):
        problem = "`sinks` must be a list of callables that take a Record: sinks=[records.append]."
        raise InvalidLogError(None, "sinks", problem)
    for sink in listed:
        if isinstance(sink, type) and any("__call__" in vars(base) for base in sink.__mro__):
            problem = (
                f"`sinks` has the class {sink.__name__}. Pass an instance: {sink.__name__}(...)."
            )
            raise InvalidLogError(None, "sinks", problem)
    return listed


def _give(record: Record, sinks: list[Sink]) -> list[BaseException]:
    """Give `record` to each sink, and return what they raised, Ctrl-C included."""
    errors = []
    place = record[:-1]
    for sink in sinks:
        try:
            # A copy each, so that a sink which edits it cannot affect the others.
            sink(new_record((*place, dict(record.values))))
        except BaseException as error:
            errors.append(error)
    return errors


def _raise_all(errors: list[BaseException]) -> None:
    """Raise the first, with the others as its context, so that the traceback shows them all.

    Ctrl-C goes first, or an `except Exception` would swallow it.
    """
    if errors:
        first, *others = sorted(errors, key=lambda error: isinstance(error, Exception))
        try:
            _raise_all(others)
        finally:
            raise first
