"""Monitors, and the keys that they can see."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hooklog._check.evaluator.values import COUNTER, HOLE, matches
from hooklog._check.facts import LogCall, Trace
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, Framework
from hooklog._check.place import Step
from hooklog._core.levels import Levels, key_names


class Key(NamedTuple):
    """A name that may reach a monitor, before any suffix of the framework's."""

    pattern: str
    call: LogCall | None = None
    last_batch: bool = False  # it never holds more than the last batch's value

    @property
    def stage(self) -> str | None:
        """The loop in which it is logged, if that is known."""
        return self.call.framework.stage_of(self.call.hook) if self.call else None


class LoggedKeys:
    """The keys that some traces may give the monitors of a fit."""

    def __init__(self, framework: Framework, traces: Iterable[Trace] = ()) -> None:
        self.framework = framework
        self.tracker_keys: set[str] = set()  # these reach no monitor
        self.files: set[str] = set()  # where the calls stand
        self._exact: dict[str, list[Key]] = {}
        self._partial: dict[str, list[Key]] = {}
        for trace in dict.fromkeys(traces):
            self.tracker_keys |= trace.tracker_keys
            self.files.update(step.place.path for call in trace.calls for step in call.path)
            self.add(*keys_of(trace))

    def __iter__(self) -> Iterator[Key]:
        for keys in (*self._exact.values(), *self._partial.values()):
            yield from keys

    def add(self, *keys: Key) -> None:
        """Add keys, but for those of the stages that no monitor sees."""
        for key in keys:
            if key.stage not in self.framework.monitors.unseen_stages:
                group = self._partial if HOLE in key.pattern else self._exact
                group.setdefault(key.pattern, []).append(key)

    @property
    def names(self) -> list[str]:
        """The keys that are fully known."""
        return sorted(self._exact)

    def matching(self, monitor: str) -> list[Key]:
        """The keys that can be `monitor`, if there are as many loaders as it needs."""
        names = {monitor, re.sub(self.framework.monitors.suffix, "", monitor)}
        found = [key for name in names for key in self._exact.get(name, ())]
        for pattern, keys in self._partial.items():
            if any(matches(pattern, name) for name in names):
                found += keys
        return found


@dataclass(eq=False)
class SourceMonitor:
    """Something that decides on the value of `key`, with the keys that it is held against."""

    owner: str  # as a message names it
    key: str
    step: Step
    each_epoch: bool = False  # it decides once an epoch, and means the epoch's value
    tentative: bool = False  # it is only named like a monitor, or may be overridden or turned off
    hook: str | None = None
    keys: LoggedKeys = field(default_factory=lambda: LoggedKeys(LIGHTNING))
    unseen_code: str = ""  # what else may log the key, as the subject of a sentence
    meant: Sequence[str] = ()  # the keys that it seems to be a misspelling of

    @property
    def is_built_in(self) -> bool:
        """Whether the framework logs the key by itself."""
        return bool(re.fullmatch(self.keys.framework.monitors.built_in, self.key))

    @property
    def is_logged(self) -> bool:
        """Whether the framework or a call is seen to log this very key."""
        found = self.keys.matching(self.key)
        return self.is_built_in or any(HOLE not in key.pattern for key in found)


def keys_of(trace: Trace) -> Iterator[Key]:
    """Each name that the calls of a trace may give a monitor."""
    yield from map(Key, trace.other_keys)
    for call in trace.calls:
        if call.framework is not LOGBOOK:
            yield from _keys_of_call(call)


def _keys_of_call(call: LogCall) -> list[Key]:
    step_key, epoch_key = key_names(call.key, call.levels or Levels(True, True))
    keys = [Key(name, call) for name in {call.key, epoch_key}] if epoch_key else []
    stage = call.framework.stage_of(call.hook)
    if step_key and (not call.levels or stage not in call.framework.monitors.unseen_step_stages):
        counts = COUNTER in (call.option("value"), call.value) or _is_counter(call.key)
        keys.append(Key(step_key, call, last_batch=bool(call.levels) and not counts))
    return keys


def _is_counter(key: str) -> bool:
    """Whether a key is named like a step's number, which a monitor follows to keep the latest."""
    named = re.fullmatch(r"(.*[_/])?(steps?|epochs?|iter\w*|samples|tokens)", key)
    return named is not None and "loss" not in key
