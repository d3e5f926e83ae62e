"""The values that one epoch of a stage has collected.

A float first lands in the buffer of its `Series`, which needs no lock. From there:

- Usually it is its key's only value when the step ends. `take_floats` then makes it the step value
  as it is, and adds it to the key's `Tally` for the epoch.
- In any other case `drain` moves it to a tally for each level, and `take` hands those over when the
  step, the window or the epoch ends.

A number that may be on a device skips the buffer (`add`). Compiled code, which can keep no Python
list, reduces its values on the device (`add_on_device`), and `drain` takes the result.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from hooklog._core.tracker import OpenEpoch
from hooklog._logbook.hold.clock import Clock
from hooklog._logbook.hold.device import DeviceBuffer, keeps_precision, to_double
from hooklog._logbook.hold.exact import ALWAYS_COMPUTED, part_of, result_of
from hooklog._logbook.hold.keys import TIMES, KeyTable, Spec
from hooklog._logbook.hold.metrics import Metrics
from hooklog._logbook.hold.parts import Parts, parts_of
from hooklog._logbook.hold.tally import BUFFER_SIZE, Entry, Tally, read_tallies
from hooklog._logbook.values import LazyScalar, Number, read_all

# How many values of one key may wait on a device. The ends of steps read them long before, so
# only a loop that ends no steps gets this far.
MOST_UNREAD = 2048


class Series:
    """One name in one epoch.

    Attributes:
        keys: Its key at each level at which it is logged.
        buffer: Where repeated calls put their floats, up to `capacity`. Appending is atomic.
        buffered: The `buffered` of its epoch.
        device: Where compiled code puts its values.
        is_plain: Whether a single float in `buffer` is the value of the step.
    """

    def __init__(self, spec: Spec, epoch: "Epoch") -> None:
        self.spec = spec
        self.epoch = epoch
        self.name = spec.name
        self.keys = spec.keys()
        self.step_key = self.keys.get("step")
        self.epoch_key = self.keys.get("epoch")
        self.buffer: list[Entry] = []
        self.buffered = epoch.buffered
        self.capacity = BUFFER_SIZE
        self.device: DeviceBuffer | None = None
        self.is_plain = spec.reduce not in ALWAYS_COMPUTED
        # The call that was last accepted for it, and its hook's legal calls at that time. A call
        # that is the same needs no further check.
        self.on_step: bool | None = None
        self.on_epoch: bool | None = None
        self.sync = spec.sync
        self.reduce = spec.reduce
        self.hook: object = None
        self.verdicts: object = None

    def append(self, value: Number, weight: Number) -> bool:
        """Put two Python numbers into the buffer. Return False if it has no room."""
        if len(self.buffer) >= self.capacity:
            return False
        self.buffer.append((value, weight))
        self.buffered[self.name] = self
        return True


class Epoch(OpenEpoch):
    """The values of one epoch.

    The object is used again for the stage's next epoch, since compiled code is specialised on it.

    Attributes:
        sync: Whether the other ranks take part in it.
        counts: Whether it is a real epoch, and not only an `end` hook that had no batch.
        is_aside: An adapter opened it for a few values, so monitors ignore its end.
        depth: How many epochs were open around it.
        steps: The steps since the epoch values were last delivered.
        window_steps: The steps since the step values were last delivered.
        first_keys: The step keys of its first step, once that has ended.
        is_numbered: Whether `end_step` was given the number of its last step.
        buffered: The series with something in their buffer.
        tallies: The undelivered values, by level and name. A boundary looks only at these and at
            `buffered`, so its cost does not grow with the keys of the past.
        restored_names: The names that had values in a loaded state.
        counts_restored: Tells whether this rank counts the values of a loaded state.
        delivered: The epoch values that it has delivered so far.
        just_delivered: Those of them that no step has followed.
    """

    def __init__(self, stage: str, keys: KeyTable) -> None:
        super().__init__(stage)
        self.keys = keys
        self.sync = True
        self.counts = True
        self.is_aside = False
        self.is_numbered = False
        self.depth = 0
        self.steps = 0
        self.window_steps = 0
        self.clock = Clock()
        self.first_keys: frozenset[str] | None = None
        self.series: dict[str, Series] = {}
        self.buffered: dict[str, Series] = {}
        self.tallies: dict[str, dict[str, Tally]] = {"step": {}, "epoch": {}}
        self.metrics = Metrics()
        self.restored_names: set[str] = set()
        self.counts_restored: Callable[[], bool] | None = None
        self.delivered: dict[str, float] = {}
        self.just_delivered: dict[str, float] = {}
        self._with_device: dict[str, Series] = {}
        self._has_logged = False

    # Adding values

    def declare(self, spec: Spec, site: str) -> Series:
        """Return the series of `spec`, or raise KeyConflictError. `site` is the line that logs."""
        if spec.name not in self.series or self.series[spec.name].spec != spec:
            self.keys.add(spec, site)
            self.series[spec.name] = Series(spec, self)
        return self.series[spec.name]

    def tally(self, series: Series, level: str) -> Tally:
        """Return the tally of `series` at `level`, a new one if need be."""
        tallies = self.tallies[level]
        if series.name not in tallies:
            tallies[series.name] = Tally(series.spec, series.keys[level], [])
        return tallies[series.name]

    def add(self, series: Series, value: Number, weight: Number) -> None:
        """Add a number of any kind, outside compiled code. The caller holds the lock."""
        is_lazy = isinstance(value, LazyScalar) or isinstance(weight, LazyScalar)
        if is_lazy and (full := self._full_tally(series)):
            numbers = [getattr(number, "array", number) for number in (value, weight)]
            if all(map(keeps_precision, numbers)):
                self.add_on_device(series, *numbers)
                return
            read_all(full.unread()[: MOST_UNREAD // 2])  # these were computed long ago
        self._drain(series)
        self._store(series, [(value, weight)], is_lazy)

    def add_on_device(self, series: Series, value: Number, weight: Number) -> None:
        """Add a value to a running reduction on its device. Compiled code can trace this."""
        value = to_double(value)
        if series.device is None:
            series.device = DeviceBuffer(series.spec.reduce, value)
            series.is_plain = False
            series.capacity = 0  # floats in the buffer would get ahead of older values
            self._with_device[series.name] = series
        series.device.add(value, weight)

    def drain(self) -> None:
        """Move the values of all buffers to the tallies."""
        if self.buffered:
            for name in list(self.buffered):
                self._drain(self.buffered.pop(name))
        if self._with_device:
            for series in self._with_device.values():
                self._drain(series)

    def _drain(self, series: Series) -> None:
        # Another thread may append meanwhile, so only what was copied is deleted.
        if entries := series.buffer.copy():
            del series.buffer[: len(entries)]
            self._store(series, entries, is_lazy=False)
        if series.device is not None and series.device.filled:
            self._store(series, [series.device.take()], is_lazy=True)

    def _store(self, series: Series, entries: list[Entry], is_lazy: bool) -> None:
        """Add `entries` to the tallies of `series`. If `is_lazy`, some may be on a device."""
        if series.spec.hook not in TIMES:
            self._has_logged = True
        part = None
        if len(entries) >= BUFFER_SIZE:  # fold them once for both levels
            values, weights = zip(*entries, strict=True)
            part = part_of(series.spec.reduce, values, weights, at=0)
        for level in series.keys:
            tally = self.tally(series, level)
            if part is None:
                tally.add(entries, self._now(level))
            else:
                tally.add_part(part, len(entries), self._now(level))
            if is_lazy:
                tally.has_lazy_entries = True

    def _full_tally(self, series: Series) -> Tally | None:
        """Return a tally of `series` in which too many values wait on a device."""
        for tallies in self.tallies.values():
            if (tally := tallies.get(series.name)) and len(tally.entries) >= MOST_UNREAD:
                tally.fold()
                if len(tally.entries) >= MOST_UNREAD:
                    return tally
        return None

    # Ending steps

    def take_floats(self, weights: list[float] | None) -> dict[str, float]:
        """Take the keys whose only value in this step is a float. This is the usual case.

        Their weights are appended to `weights`. If nobody needs those, a key's several floats are
        reduced and taken too. All other values go to the tallies.
        """
        values: dict[str, float] = {}
        buffered = self.buffered
        step_tallies, epoch_tallies = self.tallies["step"], self.tallies["epoch"]
        for name in list(buffered):
            series = buffered.pop(name)
            if not series.is_plain or (step_tallies and name in step_tallies):
                self._drain(series)
            elif len(series.buffer) != 1:
                values |= self._take_batches(series, needs_weights=weights is not None)
            else:
                entry = series.buffer.pop()  # a value and its weight
                if series.step_key is not None:
                    values[series.step_key] = entry[0]
                    if weights is not None:
                        weights.append(entry[1])
                if series.epoch_key is not None:
                    try:
                        tally = epoch_tallies[name]
                    except KeyError:
                        tally = self.tally(series, "epoch")
                    tally.entries.append(entry)
                    tally.at = self.steps
        if self._with_device:
            self.drain()
        self.window_steps = 0
        return values

    def _take_batches(self, series: Series, needs_weights: bool) -> dict[str, float]:
        """Return the step value of accumulated batches, or leave them to the tallies."""
        if needs_weights or series.step_key is None or not (entries := series.buffer.copy()):
            self._drain(series)
            return {}
        del series.buffer[: len(entries)]
        if series.epoch_key is not None:
            self.tally(series, "epoch").add(entries, self.steps)
        values, weights = zip(*entries, strict=True)
        value = result_of(series.reduce, values, weights, seconds=0.0, is_window=False)
        return {series.step_key: value}

    def take(self, level: str) -> list[Tally]:
        """Return the tallies at `level`, and begin new ones. It drains no buffer."""
        taken = list(self.tallies[level].values())
        self.tallies[level] = {}
        if level == "step":
            self.window_steps = 0
        else:
            self.steps = 0
        return self.counted(taken)

    def count_step(self) -> None:
        """Count a step. Now and then, fold the epoch's values to keep the memory flat."""
        self.steps += 1
        self.window_steps += 1
        if self.steps % BUFFER_SIZE == 0:
            long = [tally for tally in self.tallies["epoch"].values() if len(tally.entries) > 16]
            read_tallies(long)
            for tally in long:
                tally.fold()

    # Looking at the values

    def tallies_at(self, level: str) -> list[Tally]:
        """Return the tallies at `level`, with all values so far."""
        self.drain()
        return list(self.tallies[level].values())

    def parts(self, level: str, only: str | None = None) -> Parts:
        """Return this rank's partial result of each name at `level`, or of `only` that one."""
        tallies = [tally for tally in self.tallies_at(level) if only in (None, tally.spec.name)]
        return parts_of(self.counted([tally.copy() for tally in tallies]))

    def step_so_far(self) -> tuple[dict[str, Entry], list[Tally]]:
        """Return the single floats by key, which stay in their buffers, and the other values."""
        singles = {}
        tallies = self.tallies["step"]
        for series in (self.buffered | self._with_device).values():
            if len(series.buffer) != 1 or not series.is_plain or series.name in tallies:
                self._drain(series)
            elif series.step_key is not None:
                singles[series.step_key] = series.buffer[0]
        if not tallies:
            return singles, []
        return singles, self.counted([tally.copy() for tally in tallies.values()])

    def keys_of_this_step(self, level: str) -> list[str]:
        """Return the keys at `level` that have got a value in the step under way."""
        return [tally.key for tally in self.tallies_at(level) if tally.at == self._now(level)]

    def waiting_names(self) -> list[str]:
        """Return the names that have undelivered values."""
        self.drain()
        return list(self.tallies["step"] | self.tallies["epoch"] | self.metrics.logged)

    def has_epoch_values(self, name: str) -> bool:
        if name in self.series:
            self._drain(self.series[name])
        return name in self.tallies["epoch"] or name in self.metrics.logged

    def has_logged(self) -> bool:
        """Return whether anything but a time has been logged since `forget_logged`."""
        if self._has_logged:
            return True
        if any(series.spec.hook not in TIMES for series in list(self.buffered.values())):
            return True
        return any(series.device and series.device.filled for series in self._with_device.values())

    def forget_logged(self, lock: AbstractContextManager[object]) -> None:
        """Reset `has_logged`. It takes the logbook's `lock` only if there is something to drain."""
        if self.buffered or self._with_device:
            with lock:
                self.drain()
        self._has_logged = False

    def counted(self, tallies: list[Tally]) -> list[Tally]:
        """Take the restored values out of `tallies`, if it is another rank that counts them."""
        if self.counts_restored is not None:
            for tally in tallies:
                if tally.restored and not self.counts_restored():
                    tally.restored = None
        return tallies

    def _now(self, level: str) -> int:
        """Return how many steps have ended since the values at `level` were last delivered."""
        return self.window_steps if level == "step" else self.steps
