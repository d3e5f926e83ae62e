"""The values that one epoch of a stage has collected."""

import sys
from collections.abc import Callable
from typing import Any

from hooklog._core.tracker import OpenEpoch
from hooklog._logbook.hold.accumulator import BUFFER_SIZE, Accumulator, Entry, Held
from hooklog._logbook.hold.clock import Clock
from hooklog._logbook.hold.device import has_double, to_double
from hooklog._logbook.hold.exact import Part, part_of, result, result_of
from hooklog._logbook.hold.keys import TIMES, KeyTable, Spec
from hooklog._logbook.hold.metrics import Metrics
from hooklog._logbook.hold.step import reduce_alone
from hooklog._logbook.record import Record
from hooklog._logbook.take_in.values import LazyScalar, Number, read_all

Parts = list[tuple[Spec, Part]]

# How many values of one key may wait on a device. The ends of steps read them long before, so
# only a loop that ends no steps gets this far.
MOST_UNREAD = 2048


class Series:
    """One name in one epoch."""

    def __init__(self, spec: Spec, owner: "Epoch") -> None:
        self.spec, self.owner = spec, owner
        self.name = spec.name
        self.step_key, self.epoch_key = spec.key_names()
        self.step = Accumulator(spec.reduce)
        self.epoch = Accumulator(spec.reduce)
        # The call that was last accepted for it, and its hook's legal calls at that time. A call
        # that is the same needs no further check.
        self.on_step: object = None
        self.on_epoch: object = None
        self.sync, self.reduce = spec.sync, spec.reduce
        self.hook: object = None
        self.verdicts: object = None
        # Where such calls put their floats, without a lock: appending to a list is atomic.
        self.buffer: list[Entry] = []
        self.buffered = owner.buffered
        self.capacity = BUFFER_SIZE
        self.on_device = False
        # Whether a single float in its buffer is the value of the step.
        self.is_plain = spec.reduce not in ("rate", "finitemean")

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
        self.clock = Clock()
        # The steps since each level was last delivered. They tell which rank's value is `last`.
        self.steps = self.window_steps = 0
        self.first_keys: frozenset[str] | None = None  # the step keys of its first step
        self.is_numbered = False  # end_step() was given the number of its last step
        self.series: dict[str, Series] = {}
        self.metrics = Metrics()
        self.restored_names: set[str] = set()
        self.counts_restored: Callable[[], bool] = bool  # on this rank: see Accumulator.restored
        self.delivered: dict[str, float] = {}  # its epoch values so far
        self.just_delivered: dict[str, float] = {}  # those that no step has followed
        # For each name, its latest window or share: its number, place, seconds and values.
        self.shares = 0
        self.latest: dict[str, tuple[int, Record, float, tuple[Spec, Held]]] = {}
        self.has_news = False  # a value has gone past the buffers since this was last set to False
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
        """Add a number of any kind, outside compiled code. The caller holds the lock."""
        self._drain_buffer(series)
        if isinstance(value, LazyScalar) or isinstance(weight, LazyScalar):
            self._add_lazy(series, value, weight)
        else:
            self._add_entries(series, [(value, weight)])

    def add_compiled(self, series: Series, value: Number, weight: Number) -> None:
        if series.name not in self.compiled:
            self.compiled[series.name] = series
        self._add_on_device(series, value, weight, None, None)

    def drain_buffers(self) -> None:
        for name in list(self.buffered):
            self._drain_buffer(self.buffered.pop(name))

    def take_step(self, weights: list[float] | None) -> dict[str, float]:
        """Return this step's single floats, and forget them. Their weights go to `weights`.

        If nobody needs the weights, a key's several floats are reduced and returned too.
        """
        values, buffered, at = {}, self.buffered, self.steps
        stepping = self.waiting["step"]
        for name in list(buffered):
            series = buffered.pop(name)
            buffer = series.buffer
            if not series.is_plain or (stepping and name in stepping):
                self._drain_buffer(series)
                continue
            if len(buffer) != 1:
                if weights is None and buffer and series.step_key and not series.on_device:
                    values[series.step_key] = self._take_batches(series)
                else:
                    self._drain_buffer(series)
                continue
            # The usual case, written out for speed: the step's only value for this key.
            entry = buffer.pop()
            if series.step_key is not None:
                values[series.step_key] = entry[0]
                if weights is not None:
                    weights.append(entry[1])
            if series.epoch_key is not None:
                accumulator = series.epoch
                if not accumulator.entries:
                    self.waiting["epoch"][name] = series
                accumulator.entries.append(entry)
                accumulator.at = at
        if at % BUFFER_SIZE == BUFFER_SIZE - 1:
            self._fold()
        self.window_steps = 0
        return values

    def take_rest_of_step(self) -> list[tuple[Spec, Held]]:
        """Return what `take_step` has left, and forget it."""
        holding = [it for it in (self.waiting["step"] | self.compiled).values() if it.step]
        held = self.held("step", holding)
        self.clear("step")
        return held

    def step_values(self, seconds: float) -> dict[str, float]:
        """Return this step's values so far. A key's only value stays in its buffer."""
        values = {}
        for name, series in list(self.buffered.items()):
            if len(series.buffer) != 1 or name in self.waiting["step"] or not series.is_plain:
                self._drain_buffer(series)
            elif series.step_key is not None:
                values[series.step_key] = series.buffer[0][0]
        holding = [it for it in (self.waiting["step"] | self.compiled).values() if it.step]
        if holding:
            held = self.held("step", holding)
            read_all(number for _, it in held for number in it.unread)
            values |= reduce_alone(held, seconds, is_window=False)
        return values

    def step_so_far(self, keys: set[str] | None) -> list[tuple[Spec, Held]]:
        """Return what this step holds, or its `keys`. A key's only value stays in its buffer."""
        held, now = [], self.window_steps
        for name, series in list(self.buffered.items()):
            if len(series.buffer) != 1 or name in self.waiting["step"] or not series.is_plain:
                self._drain_buffer(series)
            elif series.step_key is not None and (keys is None or series.step_key in keys):
                only = Held(series.spec.reduce, series.buffer[:1], [], [], now, False, [])
                held.append((series.spec, only))
        others = [it for it in (self.waiting["step"] | self.compiled).values() if it.step]
        return held + self.held(
            "step", [it for it in others if keys is None or it.step_key in keys]
        )

    def count_step(self) -> None:
        for series in self.compiled.values() if self.compiled else ():
            if series.step.at is None:
                series.step.at = self.window_steps
            if series.epoch.at is None:
                series.epoch.at = self.steps
        self.steps += 1
        self.window_steps += 1

    def share(self, held: list[tuple[Spec, Held]], place: Record, seconds: float) -> None:
        """Keep a window, or a step so far, for `shared`."""
        self.shares += 1
        for item in held:
            self.latest[item[0].name] = self.shares, place, seconds, item

    def shared(self, is_window: bool) -> dict[int, Record]:
        """Return each key's latest values on this rank, by the number of their share."""
        read_all(number for *_, (_, held) in self.latest.values() for number in held.unread)
        found: dict[int, Any] = {}
        for number, place, seconds, item in self.latest.values():
            if number not in found:
                found[number] = place._replace(values={})
            found[number].values.update(reduce_alone([item], seconds, is_window))
        return dict(sorted(found.items()))

    def fill_window(self) -> None:
        """Add this step's values to the window's."""
        self.drain_buffers()
        if self.steps % BUFFER_SIZE == BUFFER_SIZE - 1:
            self._fold()

    def holding(self, level: str) -> list[Series]:
        """Return the series that have undelivered values at `level`."""
        self.drain_buffers()
        return [
            it for it in (self.waiting[level] | self.compiled).values() if it.accumulator(level)
        ]

    def held(self, level: str, only: list[Series] | None = None) -> list[tuple[Spec, Held]]:
        """Return what each series holds at `level`, or `only` these. It waits for no device."""
        holding = self.holding(level) if only is None else only
        now = self.window_steps if level == "step" else self.steps
        accumulators = [series.accumulator(level) for series in holding]
        with_restored = any(it.restored for it in accumulators) and self.counts_restored()
        return [
            (series.spec, accumulator.held(now, with_restored))
            for series, accumulator in zip(holding, accumulators, strict=True)
        ]

    def parts(self, level: str, only: list[Series] | None = None) -> Parts:
        """Return this rank's partial result of each series at `level`, or of `only` these."""
        return parts_of(self.held(level, only))

    def clear(self, level: str) -> None:
        for series in (self.waiting[level] | self.compiled).values():
            series.accumulator(level).clear()
        self.waiting[level] = {}
        if level == "step":
            self.window_steps = 0
        else:
            self.steps = 0

    def keys_of_this_step(self, level: str) -> list[str]:
        """Return the keys at `level` that have got a value in the step under way."""
        now = self.window_steps if level == "step" else self.steps
        holding = [it for it in self.holding(level) if it.accumulator(level).at in (None, now)]
        return [str(series.spec.key(level)) for series in holding]

    def waiting_names(self) -> list[str]:
        holding = (*self.holding("step"), *self.holding("epoch"))
        return list(dict.fromkeys([*(series.name for series in holding), *self.metrics.logged]))

    def _fold(self) -> None:
        """Keep the memory of the epoch's values flat. It reads those on a device together."""
        full = [it.epoch for it in self.waiting["epoch"].values() if len(it.epoch.entries) > 16]
        read_all(number for accumulator in full for number in accumulator.lazy_scalars())
        for accumulator in full:
            accumulator.fold()

    def _take_batches(self, series: Series) -> float:
        """Return the step value of accumulated batches, which then count for the epoch alone."""
        entries = series.buffer.copy()
        del series.buffer[: len(entries)]
        if series.epoch_key is not None:
            series.epoch.add(entries, self.steps)
            self.waiting["epoch"][series.name] = series
        values, weights = map(list, zip(*entries, strict=True))
        return result_of(series.spec.reduce, values, weights, 0.0)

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
        values, weights = [entry[0] for entry in entries], [entry[1] for entry in entries]
        part = part_of(series.spec.reduce, values, weights, 0)
        if series.step_key is not None:
            series.step.add_part(part, len(entries), self.window_steps)
        if series.epoch_key is not None:
            series.epoch.add_part(part, len(entries), self.steps)
        self._mark(series)

    def _add_entries(self, series: Series, entries: list[Entry], newest: bool = True) -> None:
        if series.step_key is not None:
            series.step.add(entries, self.window_steps, newest=newest)
        if series.epoch_key is not None:
            series.epoch.add(entries, self.steps, newest=newest)
        self._mark(series)

    def _add_lazy(self, series: Series, value: Number, weight: Number) -> None:
        fullest = max(series.step, series.epoch, key=lambda it: len(it.entries))
        if len(fullest.entries) >= MOST_UNREAD:
            fullest.fold()
        if len(fullest.entries) >= MOST_UNREAD:
            numbers = [it.array if isinstance(it, LazyScalar) else it for it in (value, weight)]
            if all(map(_can_be_summed_in_place, numbers)):
                self._add_on_device(series, numbers[0], numbers[1], self.window_steps, self.steps)
                self._mark(series)
                return
            read_all(fullest.lazy_scalars()[: MOST_UNREAD // 2])  # these were computed long ago
        self._add_entries(series, [(value, weight)])
        series.step.has_lazy_entries = series.epoch.has_lazy_entries = True

    def _add_on_device(
        self, series: Series, value: Number, weight: Number, step: int | None, epoch: int | None
    ) -> None:
        value = to_double(value)
        series.on_device, series.is_plain, series.capacity = True, False, 0
        if series.step_key is not None:
            series.step.add_on_device(value, weight, step)
        if series.epoch_key is not None:
            series.epoch.add_on_device(value, weight, epoch)

    def _mark(self, series: Series) -> None:
        self.has_news |= series.spec.hook not in TIMES
        if series.step_key is not None:
            self.waiting["step"][series.name] = series
        if series.epoch_key is not None:
            self.waiting["epoch"][series.name] = series


def parts_of(held: list[tuple[Spec, Held]]) -> Parts:
    """Return the part of each of `held`, after one wait for the device."""
    read_all(number for _, it in held for number in it.unread)
    return [(spec, part) for spec, it in held if (part := it.part()) is not None]


def results(parts: Parts, level: str, seconds: float) -> dict[str, float]:
    """Return the value of each part, under its key at `level`. Rates are over `seconds`."""
    return {str(spec.key(level)): result(spec.reduce, part, seconds) for spec, part in parts}


def _can_be_summed_in_place(number: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return isinstance(number, float | int) or (type(number) is tensor and has_double(number))
