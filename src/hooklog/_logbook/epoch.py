"""Stages, and the values that one epoch of a stage has collected."""

from hooklog._core.levels import Levels
from hooklog._logbook.exact import Part
from hooklog._logbook.keys import Keys, Spec
from hooklog._logbook.running import in_double
from hooklog._logbook.tally import HELD_UNREAD, Tally
from hooklog._logbook.values import Later, Number


class Counter:
    """A step axis. Steps count from 0; what is delivered between two carries the earlier one."""

    def __init__(self, now: int = 0, following: int = 0) -> None:
        self.now = now
        self.following = following

    def move_to(self, step: int) -> None:
        self.now, self.following = step, step + 1


class Stage:
    """What lasts from one epoch of a stage to the next."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.keys = Keys(name)
        self.steps = Counter()
        # One for each depth to which the stage has been nested in itself. They are used again,
        # because compiled code is specialised on them.
        self.epochs = [Epoch(self)]

    def epoch(self, depth: int) -> "Epoch":
        while len(self.epochs) <= depth:
            self.epochs.append(Epoch(self))
        return self.epochs[depth]


class Series:
    """One name in one epoch."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.call = (spec.hook, Levels(spec.on_step, spec.on_epoch), spec.reduce)
        self.step_key, self.epoch_key = spec.key_names()
        self.step = Tally(spec.reduce)
        self.epoch = Tally(spec.reduce)
        self.on_device = False

    def at(self, level: str) -> tuple[Tally, str | None]:
        return (self.step, self.step_key) if level == "step" else (self.epoch, self.epoch_key)


class Epoch:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.sync = True
        self.resumed = False
        self.steps = 0  # since its values were last delivered: tells which rank's is the `last`
        self.series: dict[str, Series] = {}
        # Ending a step looks at these alone. Compiled code cannot add to `stepping` at each
        # step without being compiled again, so its series stay in `on_device` for good.
        self.stepping: dict[str, Series] = {}
        self.on_device: dict[str, Series] = {}

    def declare(self, spec: Spec, site: str) -> Series:
        if spec.name not in self.series:
            self.stage.keys.add(spec, site)
            self.series[spec.name] = Series(spec)
        return self.series[spec.name]

    def add(self, series: Series, value: Number, weight: Number) -> None:
        if isinstance(value, Later) or isinstance(weight, Later):
            series.step.held = series.epoch.held = HELD_UNREAD
            self.add_on_host(series, _kept(value), _kept(weight))
        elif isinstance(value, float) and isinstance(weight, float):
            self.add_on_host(series, value, weight)
        else:
            self.add_on_device(series, value, weight)

    def add_on_host(self, series: Series, value: Number, weight: Number) -> None:
        at = self.steps
        if series.step_key is not None:
            series.step.add(value, weight, at)
            self.stepping[series.step_key] = series
        if series.epoch_key is not None:
            series.epoch.add(value, weight, at)

    def add_on_device(self, series: Series, value: Number, weight: Number) -> None:
        value = in_double(value)
        if not series.on_device:
            series.on_device = True
            self.on_device[series.step_key or series.spec.name] = series
        if series.step_key is not None:
            series.step.add_on_device(value, weight)
        if series.epoch_key is not None:
            series.epoch.add_on_device(value, weight)

    def take_step_values(self, first_rank: bool) -> dict[str, float]:
        waiting = self.stepping | self.on_device if self.on_device else self.stepping
        values = {}
        for key, series in waiting.items():
            value = series.step.step_value(first_rank, self.steps)
            if value is not None:
                values[key] = value
        for series in waiting.values():
            series.step.clear()
        self.stepping = {}
        return values

    def count_step(self) -> None:
        for series in self.on_device.values():
            running = series.epoch.running
            if running is not None and running.at is None:
                running.at = self.steps
        self.steps += 1

    def parts(self, level: str, first_rank: bool) -> list[tuple[Spec, Part]]:
        tallies = ((series.spec, series.at(level)[0]) for series in self.series.values())
        parts = ((spec, tally.part(first_rank, self.steps)) for spec, tally in tallies if tally)
        return [(spec, part) for spec, part in parts if part is not None]

    def clear_epoch_values(self) -> None:
        self.steps = 0
        for series in self.series.values():
            series.epoch.clear()

    def waiting_names(self) -> list[str]:
        return [name for name, series in self.series.items() if series.step or series.epoch]


def _kept(number: Number) -> Number:
    return number if isinstance(number, float | Later) else Later(number.clone())
