"""Handing records to the sinks.

A record is first *noted*: it gets its derived values, and `read` can see it. Then it is given to an
adapter's publishers, and to the sinks.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._core.text import printable
from hooklog._logbook.deliver.derived import DerivedKeys
from hooklog._logbook.deliver.monitor import Monitors
from hooklog._logbook.deliver.readings import Readings
from hooklog._logbook.errors import InvalidLogError, UnknownKeyError
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.record import Reading, Record, Sink, new_record

_MOST_ERRORS = 10  # a broken sink raises for each of the steps that are delivered together


class Delivery:
    """Delivers records. Whatever goes wrong on the way is kept until `finish`.

    Attributes:
        sinks: The user's.
        publishers: An adapter's way to its framework's loggers and monitors.
        muted: Whether what happens now is kept from the sinks.
        last_step: The latest step record, for a progress bar.
        last_local_step: The latest with this rank's own values.
        not_finite: The stages and names whose NaN or infinity is no news.
    """

    def __init__(self, sinks: Iterable[Sink], reporter: Reporter) -> None:
        self.sinks = check_sinks(sinks)
        self.publishers: list[Sink] = []
        self.reporter = reporter
        self.readings = Readings()
        self.derived = DerivedKeys()
        self.monitors = Monitors()
        self.muted = False
        self.last_step: Record | None = None
        self.last_local_step: Record | None = None
        self.not_finite: set[tuple[str, str]] = set()
        self._timed: set[tuple[str, str]] = set()  # stages, with names that depend on the clock
        self._loaded: list[Reading] | None = None  # the last values in a loaded state
        self._postponed: list[Callable[[], object]] = []
        self._errors: list[BaseException] = []

    def postpone(self, action: Callable[..., object], *arguments: object) -> None:
        """Call `action`, which may raise or warn, in the next `finish`."""
        self._postponed.append(partial(action, *arguments))

    def postpone_warning(self, message: str, fault: str | None = None) -> None:
        self.postpone(self.reporter.warn_once, message, fault)

    def postpone_error(self, error: BaseException, outcome: str) -> None:
        if isinstance(error, HookLogError):
            self.postpone(self.reporter.report, error, outcome)
        else:
            self._errors.append(error)

    def note(self, record: Record, earlier: Mapping[str, float] | None = None) -> None:
        """Add the derived values, which may use `earlier` ones too, and let `read` have all."""
        self._complete(record, earlier)
        self.readings.note(record)

    def note_copies(self, records: Iterable[Record]) -> None:
        """Like `note`, for records that must stay as they are."""
        for record in records:
            self.note(record._replace(values=dict(record.values)))

    def preview(self, record: Record) -> None:
        """Give the publishers an epoch's values so far. They are delivered later."""
        self.derived.add_to(record.values, record.level, {})  # type: ignore[arg-type]
        if record.values:
            self.give(record, self.publishers)

    def to_sinks(self, record: Record, muted: bool) -> None:
        if not muted:
            self.give(record, self.sinks)

    @contextmanager
    def without_shared_files(self, is_needed: bool) -> Iterator[None]:
        """Return a context for what a rank other than the first could not get reduced.

        A sink whose file is the same on all ranks is left to the first.
        """
        sinks = self.sinks
        if is_needed:
            self.sinks = [sink for sink in sinks if not hasattr(type(sink), "_has_one_writer")]
        try:
            yield
        finally:
            if is_needed:
                self.sinks = sinks

    def announce_step(self, step: int) -> None:
        """Say that a step has ended whose record may come late. RunRecorder dates snapshots so."""
        if not self.muted:
            _tell(self.sinks, "_note_ended_step", step)

    def announce_rate(self, stage: str, spec: Spec) -> None:
        """If `spec` is a rate, say that its keys depend on the clock, before a record has them."""
        if spec.reduce == "rate":
            for key in spec.keys().values():
                self._announce_timed(stage, spec.name, key)

    def _announce_timed(self, stage: str, name: str, key: str) -> None:
        self._timed.update([(stage, name), (stage, key)])
        _tell(self.sinks, "_note_timed", stage, key)

    def _announce_derived_from_times(self, stage: str, keys: Iterable[str]) -> None:
        for key in keys:
            if derived := self.derived.find(key)[0]:
                for source in derived.keys:
                    if source.startswith("time/") or (stage, source) in self._timed:
                        self._announce_timed(stage, derived.name, key)

    def announce_resume(self) -> None:
        """Say that a state has been loaded, and what its last values were."""
        self._loaded = [reading for _, reading in self.readings.all()]
        _tell(self.sinks, "_note_resume", self._loaded)

    def use_sinks(self, sinks: list[Sink]) -> None:
        """Replace the sinks. New ones learn of a state that has been loaded."""
        if self._loaded is not None:
            _tell([sink for sink in sinks if sink not in self.sinks], "_note_resume", self._loaded)
        self.sinks = sinks

    def send_step(self, record: Record, to_sinks: bool) -> None:
        """Deliver the step of a single process: `note`, and `give` to all, but quicker."""
        if self.derived.by_name or not math.isfinite(sum(record.values.values())):
            self._complete(record)
        self.readings.note(record)
        self.last_step = self.last_local_step = record
        if self.publishers:
            self.give(record, self.publishers)
        if to_sinks and not self.muted:
            self.give(record, self.sinks)

    def send_merged(self, record: Record, muted: bool) -> None:
        """On the first rank: deliver a step of all ranks. `read` keeps this rank's own."""
        self._complete(record)
        self.last_step = record
        self.give(record, self.publishers)
        self.to_sinks(record, muted)

    def give(self, record: Record, sinks: list[Sink]) -> None:
        """Give `record` to each of `sinks`, whatever they raise, Ctrl-C included."""
        level, stage, step, stage_step, epoch, values = record
        for sink in sinks:
            try:
                # A copy each, so that a sink which edits it cannot affect the others.
                sink(new_record((level, stage, step, stage_step, epoch, dict(values))))
            except BaseException as error:
                self._errors.append(error)

    def finish(self) -> None:
        """Give the warnings, and raise the errors, now that every sink has had its records."""
        while self._postponed:
            try:
                self._postponed.pop(0)()
            except Exception as error:
                self._errors.append(error)
        if self._errors:
            errors, self._errors = self._errors, []
            _raise_all(errors[:_MOST_ERRORS] + list(filter(_stops, errors[_MOST_ERRORS:])))

    def check_monitors(self, stage: str, complete: bool) -> None:
        """Tell the monitors that an epoch has ended. If it was `complete`, each needs a value."""
        for key in self.monitors.end_epoch(stage):
            if complete:
                known = self.readings.keys_of(stage, "epoch")
                error = UnknownKeyError(key, known, stage, monitored=True)
                self.reporter.report(error, "The monitor stays as it is.")

    def _complete(self, record: Record, earlier: Mapping[str, float] | None = None) -> None:
        """Add the derived values to `record`, and warn of those that are not finite."""
        values: dict[str, float] = record.values  # type: ignore[assignment]
        if self.derived.by_name:
            for error in self.derived.add_to(values, record.level, earlier or {}):
                self.postpone_error(error, "The record is delivered without the derived value.")
            if any(hasattr(type(sink), "_note_timed") for sink in self.sinks):
                self._announce_derived_from_times(record.stage, values)
        if not math.isfinite(sum(values.values())):
            self._warn_not_finite(record)

    def _warn_not_finite(self, record: Record) -> None:
        for key, value in record.values.items():
            name = key.removesuffix(f"_{record.level}")
            if not math.isfinite(value) and (record.stage, name) not in self.not_finite:
                self.not_finite.add((record.stage, name))
                span = "over the epoch up to" if record.level == "epoch" else "at"
                self.postpone(
                    self.reporter.warn,
                    printable(f"`{key}` is {value} {span} step {record.step} ({record.stage}). ")
                    + "It is delivered as it is; this key will not warn again.",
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


def _tell(sinks: list[Sink], method: str, *arguments: object) -> None:
    """Call a private `method` of those of hooklog's own sinks that have it."""
    for sink in sinks:
        if hasattr(type(sink), method):
            getattr(sink, method)(*arguments)


def _stops(error: BaseException) -> bool:
    """Return whether `error` is meant to stop the program, as Ctrl-C is."""
    return not isinstance(error, Exception)


def _raise_all(errors: list[BaseException]) -> None:
    """Raise the first, with the others as its context, so that the traceback shows them all.

    Ctrl-C goes first, or an `except Exception` would swallow it.
    """
    if errors:
        first, *others = sorted(errors, key=_stops, reverse=True)
        try:
            _raise_all(others)
        finally:
            raise first
