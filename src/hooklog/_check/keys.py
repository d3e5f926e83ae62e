"""Turns traces into the facts for the judge of monitors: which keys a monitor can see."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hooklog._check.evaluator.values import COUNTER, HOLE, UNKNOWN, MetricValue, matches
from hooklog._check.facts import LogCall, Trace
from hooklog._check.finding import Link
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, Framework
from hooklog._core.levels import Levels, key_names
from hooklog._core.monitors import Level, Logged, Obstacle, Watch

LOADER_SUFFIX = re.compile(r"/dataloader_idx_\d{1,9}$")
BUILT_IN = re.compile(r"epoch|step|lr[-/].*|.*_per_sec")  # Lightning logs these by itself
_COUNTER_NAME = re.compile(r"(.*[_/])?(steps?|epochs?|iter\w*|samples|tokens)")
_MAYBE_A_METRIC = Obstacle(
    "which is logged for each step only, unless its value is a metric object",
    "Log it with on_epoch=True.",
    certain=False,
)


class Key(NamedTuple):
    """A name that may reach a monitor, before any suffix of the framework's."""

    pattern: str
    call: LogCall | None = None
    stage: str | None = None
    level: Level | None = None  # "step" if it never holds more than one batch's value
    conditional: bool = False
    obstacle: Obstacle | None = None

    @property
    def source(self) -> str:
        """The method that logs it, if that is known."""
        return self.call.path[0].name if self.call else ""

    def logged_as(self, name: str) -> Logged:
        """The fact that it is logged under `name`, which its pattern matches."""
        return Logged(name, self.stage, self.level, self.source, obstacle=self.obstacle)


class LoggedKeys:
    """The keys that some traces may give the monitors of Lightning, or those of a logbook."""

    def __init__(self, framework: Framework, traces: Iterable[Trace] = ()) -> None:
        self.framework = framework
        self.tracker_keys: set[str] = set()  # given straight to a logger
        self.step_keys: set[str] = set()  # the step values of a validation
        self.files: set[str] = set()  # where the calls stand
        self._exact: dict[str, list[Key]] = {}
        self._partial: dict[str, list[Key]] = {}  # those with holes
        for trace in dict.fromkeys(traces):
            self.tracker_keys |= trace.tracker_keys
            self.files.update(link.place.path for call in trace.calls for link in call.path)
            self.add(*keys_of(trace, framework))

    def __iter__(self) -> Iterator[Key]:
        for keys in (*self._exact.values(), *self._partial.values()):
            yield from keys

    def add(self, *keys: Key) -> None:
        """Add keys, but for those that no monitor of the framework sees."""
        is_lightning = self.framework is LIGHTNING
        for key in keys:
            if is_lightning and key.stage in ("test", "predict"):
                continue
            if is_lightning and key.stage == "validate" and key.level == "step":
                self.step_keys.add(key.pattern)
            else:
                table = self._partial if HOLE in key.pattern else self._exact
                table.setdefault(key.pattern, []).append(key)

    @property
    def names(self) -> list[str]:
        """The keys that are fully known."""
        return sorted(self._exact)

    def facts(self) -> list[Logged]:
        """The ways in which the fully known keys are logged."""
        return [key.logged_as(name) for name, keys in self._exact.items() for key in keys]

    def matching(self, monitor: str) -> list[Key]:
        """The keys that can be `monitor`, if there are as many loaders as it needs."""
        names = {monitor}
        if self.framework is LIGHTNING:
            names.add(LOADER_SUFFIX.sub("", monitor))
        found = [key for name in names for key in self._exact.get(name, ())]
        for pattern, keys in self._partial.items():
            if any(matches(pattern, name) for name in names):
                found += keys
        return found


@dataclass(eq=False)
class SourceMonitor:
    """A monitor in the source, with the keys and the other monitors that it is compared with."""

    watch: Watch
    link: Link
    tentative: bool = False  # it is only named like a monitor, or may be overridden or turned off
    hook: str | None = None
    rivals: list[Watch] = field(default_factory=list)  # the earlier monitors of its run
    keys: LoggedKeys = field(default_factory=lambda: LoggedKeys(LIGHTNING))
    unseen_code: str = ""  # what else may log the key, as the subject of a sentence
    meant: Sequence[str] = ()  # the keys that it seems to be a misspelling of

    @property
    def key(self) -> str:
        """The key that it monitors."""
        return self.watch.key

    @property
    def is_built_in(self) -> bool:
        """Whether the framework logs the key by itself."""
        return self.keys.framework is LIGHTNING and bool(BUILT_IN.fullmatch(self.key))

    @property
    def is_logged(self) -> bool:
        """Whether the framework or a call is seen to log this very key."""
        found = self.keys.matching(self.key)
        return self.is_built_in or any(HOLE not in key.pattern for key in found)


def hidden(
    key: str, names: Collection[str], logger_keys: Collection[str], step_keys: Collection[str]
) -> list[Logged]:
    """How Lightning logs `key`, if it does although it is not among the `names` that monitors see.

    `logger_keys` are given straight to a logger, and `step_keys` are of a validation step.
    """
    stem = LOADER_SUFFIX.sub("", key)
    with_other_suffix = sorted(f"`{it}`" for it in names if LOADER_SUFFIX.sub("", it) == stem)
    if key in names:
        return []
    if any(LOADER_SUFFIX.sub("", it) == stem for it in step_keys):
        why = "which is a step value of the validation. Those reach the loggers only"
        epoch_key = key.replace(stem, stem.removesuffix("_step"))
        fix = f"Log it with on_epoch=True, and use `{epoch_key}`."
    elif key in logger_keys:
        why = "which is given straight to the logger, where no monitor sees it"
        fix = f"Log it with self.log({key!r}, value), which reaches the logger too."
    elif with_other_suffix:
        why = (
            "which has the wrong suffix: Lightning adds `/dataloader_idx_N`, counting from 0, "
            "only when there are several validation loaders"
        )
        fix = f"Use {' or '.join(with_other_suffix)}."
    else:
        return []
    return [Logged(key, obstacle=Obstacle(why, fix))]


def keys_of(trace: Trace, framework: Framework) -> Iterator[Key]:
    """Each name that a trace may give a monitor of Lightning, or one of a logbook."""
    yield from map(Key, trace.other_keys)
    is_logbook = framework is LOGBOOK
    if is_logbook:
        yield from (Key(it.key, None, it.stage, it.level) for it in trace.logbook_keys)
    calls = [call for call in trace.calls if (call.framework is LOGBOOK) == is_logbook]
    counts = Counter(call.key for call in calls)
    for call in calls:
        # Two calls of one key may be the two arms of one test.
        conditional = counts[call.key] == 1 and call.is_under_a_test
        keys = _logbook_keys(call) if is_logbook else _lightning_keys(call)
        yield from (key._replace(conditional=conditional) for key in keys)


def _lightning_keys(call: LogCall) -> Iterator[Key]:
    stage = call.framework.stage_of(call.hook)
    levels = call.levels or Levels(on_step=True, on_epoch=True)
    step_key, epoch_key = key_names(call.key, levels)
    if epoch_key:
        yield from (Key(name, call, stage) for name in {call.key, epoch_key})
    if step_key:
        # A checkpoint may follow a counter on purpose, to keep the latest.
        is_counter = COUNTER in (call.option("value"), call.value)
        is_counter |= bool(_COUNTER_NAME.fullmatch(call.key)) and "loss" not in call.key
        is_of_one_batch = call.levels and (stage == "validate" or not is_counter)
        yield Key(step_key, call, stage, "step" if is_of_one_batch else None)


def _logbook_keys(call: LogCall) -> Iterator[Key]:
    places = call.validator.registry.loop.places if call.validator else {}
    stages = [call.stage] if call.stage else list(places.get(call.hook or "", [None]))
    for stage in stages:
        levels = _logbook_levels(replace(call, stage=stage))
        if levels.on_epoch:
            names = [call.key, f"{call.key}_epoch"] if levels.on_step else [call.key]
            yield from (Key(name, call, stage, "epoch") for name in names)
        elif _has_default_levels(call) and call.value is UNKNOWN:
            yield Key(call.key, call, stage, obstacle=_MAYBE_A_METRIC)
        else:
            yield Key(call.key, call, stage, "step")


def _has_default_levels(call: LogCall) -> bool:
    return call.option("on_step") is None and call.option("on_epoch") is None


def _logbook_levels(call: LogCall) -> Levels:
    """The levels at which a call may log. Without rules, the stage gives the defaults."""
    if _has_default_levels(call) and type(call.value) is MetricValue:
        return Levels(on_step=False, on_epoch=True)
    has_no_rules = call.validator is not None and not call.validator.registry
    is_step_by_default = has_no_rules and call.stage == "train" and call.option("on_epoch") is None
    is_step_only = is_step_by_default or call.option("on_epoch") is False
    return call.levels or Levels(on_step=True, on_epoch=not is_step_only)
