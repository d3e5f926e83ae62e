"""Handing records to the sinks."""

import math
from collections.abc import Iterable

from hooklog._core.text import printable
from hooklog._core.warn import Warner
from hooklog._logbook.errors import InvalidLogError
from hooklog._logbook.readings import Readings
from hooklog._logbook.record import Record, Sink


class Delivery:
    def __init__(self, sinks: Iterable[Sink], warn: Warner) -> None:
        self.sinks = list(sinks) if isinstance(sinks, Iterable) else []
        if not isinstance(sinks, Iterable) or not all(map(callable, self.sinks)):
            problem = "`sinks` is a list of callables that take a Record: sinks=[records.append]."
            raise InvalidLogError(None, "sinks", problem)
        # An adapter's way to its framework's monitors, which decide on every rank.
        self.on_every_rank: list[Sink] = []
        self.readings = Readings()
        self._warn = warn
        self._not_finite: set[tuple[str, str]] = set()

    def send(self, records: list[Record], to_sinks: bool) -> None:
        """Give every record to every sink, and only then raise what a sink raised."""
        errors: list[Exception] = []
        for record in records:
            self.readings.note(record)
            for sink in (*self.on_every_rank, *(self.sinks if to_sinks else ())):
                try:
                    # A copy each, so that a sink which edits it cannot affect the others.
                    sink(Record(*record[:-1], dict(record.values)))
                except Exception as error:
                    errors.append(error)
        try:
            for record in records:
                if not math.isfinite(sum(record.values.values())):
                    self._warn_not_finite(record)
        finally:
            _raise_all(errors)

    def _warn_not_finite(self, record: Record) -> None:
        for key, value in record.values.items():
            name = key.removesuffix(f"_{record.level}")
            if not math.isfinite(value) and (record.stage, name) not in self._not_finite:
                self._not_finite.add((record.stage, name))
                span = "over the epoch up to" if record.level == "epoch" else "at"
                self._warn(
                    printable(f"`{key}` is {value} {span} step {record.step} ({record.stage}). ")
                    + "It is delivered as it is; this key will not warn again."
                )


def _raise_all(errors: list[Exception]) -> None:
    """Raise the first, with the others as its context, so that the traceback shows them all."""
    if errors:
        try:
            _raise_all(errors[1:])
        finally:
            raise errors[0]
