"""The values that one epoch of a stage has collected."""

from hooklog._core.levels import Levels
from hooklog._core.tracker import OpenEpoch
from hooklog._logbook.accumulator import BUFFER_SIZE, LAZY_BUFFER_SIZE, Accumulator, Entry, parts_of
from hooklog._logbook.device import to_double
from hooklog._logbook.exact import Part, part_of, result
from hooklog._logbook.keys import KeyTable, Spec
from hooklog._logbook.metrics import Metrics
from hooklog._logbook.values import LazyScalar, Number

Parts = list[tuple[Spec, Part]]


class Series:
    """One name in one epoch."""

    def __init__(self, spec: Spec, owner: "Epoch") -> None:
        self.spec, self.owner = spec, owner
        self.name = spec.name
        self.step_key, self.epoch_key = spec.key_names()
        self.step = Accumulator(spec.reduce)
        self.epoch = Accumulator(spec.reduce)
        # The call that was last accepted for it. One that is equal needs no further check.
        self.call: tuple[object, Levels, str, bool] | None = None
        # Where such calls put their floats, without a lock: appending to a list is atomic.
        self.buffer: list[Entry] = []
        self.capacity = BUFFER_SIZE
        self.on_device = False

    def accumulator(self, level: str) -> Accumulator:
        return self.step if level == "step" else self.epoch


class Epoch(OpenEpoch):
    """The values of one epoch.

    The object is used again for the stage's next epoch, since compiled code is specialised on it.
    """

    def __init__(self, stage: str, keys: KeyTable) -> None:
        super().__init__(stage)
        self.keys = keys
        self.sync = True
        self.counts = True
        self.is_aside = False  # an adapter opened it for a few values, so monitors ignore its end
        self.depth = 0  # how many epochs were open around it
        # The steps since each level was last delivered. They tell which rank's value is `last`.
        self.steps = self.window_steps = 0
        self.series: dict[str, Series] = {}
        self.metrics = Metrics()
        self.restored_names: set[str] = set()
        # The series with something in their buffer, and those with values at each level. A
        # boundary looks at these alone, so its cost does not grow with the keys of the past.
        self.buffered: dict[str, Series] = {}
        self.waiting: dict[str, dict[str, Series]] = {"step": {}, "epoch": {}}
        # Compiled code cannot add to those at each step without being compiled again.
        self.compiled: dict[str, Series] = {}

    def declare(self, spec: Spec, site: str) -> Series:
        """Return the series of `spec`. `site` is the line that logs it, for error messages."""
        if spec.name not in self.series:
            self.keys.add(spec, site)
            self.series[spec.name] = Series(spec, self)
        return self.series[spec.name]

    def add(self, series: Series, value: Number, weight: Number) -> None:
        """Add a number of any kind. The caller holds the lock."""
        self._drain_buffer(series)
        if isinstance(value, LazyScalar) or isinstance(weight, LazyScalar):
            series.step.limit = series.epoch.limit = LAZY_BUFFER_SIZE
            self._add_entries(series, [(_kept(value), _kept(weight))])
        elif isinstance(value, float | int) and isinstance(weight, float | int):
            self._add_entries(series, [(value, weight)])
        else:
            self._add_on_device(series, value, weight, self.window_steps, self.steps)
            self._mark(series)

    def add_compiled(self, series: Series, value: Number, weight: Number) -> None:
        if series.name not in self.compiled:
            self.compiled[series.name] = series
        self._add_on_device(series, value, weight, None, None)

    def drain_buffers(self) -> None:
        for name in list(self.buffered):
            self._drain_buffer(self.buffered.pop(name))

    def take_step_values(self, first_rank: bool) -> dict[str, float]:
        """Return this step's values, reduced on this rank alone, and forget them."""
        values, buffered, at = {}, self.buffered, self.steps
        stepping, waiting = self.waiting["step"], self.waiting["epoch"]
        for name in list(buffered):
            series = buffered.pop(name)
            if len(series.buffer) != 1 or name in stepping or series.on_device:
                self._drain_buffer(series)
                continue
            # The usual case, written out for speed: the step's only value for this key.
            entry = series.buffer.pop(0)
            if series.step_key is not None:
                values[series.step_key] = entry[0]
            if series.epoch_key is not None:
                accumulator = series.epoch
                accumulator.entries.append(entry)
                accumulator.at, waiting[name] = at, series
                if len(accumulator.entries) >= accumulator.limit:
                    accumulator.fold()
        if stepping or self.compiled:
            values |= self._reduce_step(first_rank)
            self.clear("step")
        self.window_steps = 0
        return values

    def step_values(self) -> dict[str, float]:
        """Return this step's values so far. A key's only value stays in its buffer."""
        values = {}
        for name, series in list(self.buffered.items()):
            if len(series.buffer) != 1 or name in self.waiting["step"] or series.on_device:
                self._drain_buffer(series)
            elif series.step_key is not None:
                values[series.step_key] = series.buffer[0][0]
        return values | self._reduce_step(True) if self.waiting["step"] or self.compiled else values

    def count_step(self) -> None:
        for series in self.compiled.values():
            if series.step.at is None:
                series.step.at = self.window_steps
            if series.epoch.at is None:
                series.epoch.at = self.steps
        self.steps += 1
        self.window_steps += 1

    def holding(self, level: str) -> list[Series]:
        """Return the series that have undelivered values at `level`."""
        self.drain_buffers()
        return [
            it for it in (self.waiting[level] | self.compiled).values() if it.accumulator(level)
        ]

    def parts(self, level: str, first_rank: bool, only: list[Series] | None = None) -> Parts:
        """Return this rank's partial result of each series at `level`, or of `only` these."""
        holding = self.holding(level) if only is None else only
        now = self.window_steps if level == "step" else self.steps
        parts = parts_of([series.accumulator(level) for series in holding], first_rank, now)
        return [
            (it.spec, part) for it, part in zip(holding, parts, strict=True) if part is not None
        ]

    def clear(self, level: str) -> None:
        for series in (self.waiting[level] | self.compiled).values():
            series.accumulator(level).clear()
        self.waiting[level] = {}
        if level == "step":
            self.window_steps = 0
        else:
            self.steps = 0

    def waiting_names(self) -> list[str]:
        holding = (*self.holding("step"), *self.holding("epoch"))
        return list(dict.fromkeys([*(series.name for series in holding), *self.metrics.logged]))

    def _reduce_step(self, first_rank: bool) -> dict[str, float]:
        holding = [it for it in (self.waiting["step"] | self.compiled).values() if it.step]
        values = {}
        for spec, part in self.parts("step", first_rank, holding):
            series = self.series[spec.name]
            # A step's only value is delivered as it is, whatever its weight.
            only = series.step.only_entry()
            values[str(series.step_key)] = float(only[0]) if only else result(spec.reduce, part)
        return values

    def _drain_buffer(self, series: Series) -> None:
        # Another thread may append meanwhile, so only what was copied is deleted.
        entries = series.buffer.copy()
        if entries:
            del series.buffer[: len(entries)]
            if len(entries) >= BUFFER_SIZE and not series.on_device:
                self._add_part(series, entries)
            else:  # once a series has values on a device, no call uses its buffer any more
                self._add_entries(series, entries, newest=not series.on_device)

    def _add_part(self, series: Series, entries: list[Entry]) -> None:
        """Reduce many floats once for both levels."""
        values, weights = zip(*entries, strict=True)
        part = part_of(series.spec.reduce, values, weights, 0)
        if series.step_key is not None:
            series.step.add_part(part, self.window_steps)
        if series.epoch_key is not None:
            series.epoch.add_part(part, self.steps)
        self._mark(series)

    def _add_entries(self, series: Series, entries: list[Entry], newest: bool = True) -> None:
        if series.step_key is not None:
            series.step.add(entries, self.window_steps, newest=newest)
        if series.epoch_key is not None:
            series.epoch.add(entries, self.steps, newest=newest)
        self._mark(series)

    def _add_on_device(
        self, series: Series, value: Number, weight: Number, step: int | None, epoch: int | None
    ) -> None:
        value = to_double(value)
        series.on_device, series.capacity = True, 0
        if series.step_key is not None:
            series.step.add_on_device(value, weight, step)
        if series.epoch_key is not None:
            series.epoch.add_on_device(value, weight, epoch)

    def _mark(self, series: Series) -> None:
        if series.step_key is not None:
            self.waiting["step"][series.name] = series
        if series.epoch_key is not None:
            self.waiting["epoch"][series.name] = series


def results(parts: Parts, level: str) -> dict[str, float]:
    """Return the value of each part, under its key at `level`."""
    return {str(spec.key(level)): result(spec.reduce, part) for spec, part in parts}


def _kept(number: Number) -> Number:
    return number if isinstance(number, float | int | LazyScalar) else LazyScalar(number.clone())
