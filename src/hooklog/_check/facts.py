"""What the readers find and the codes judge."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import product
from typing import NamedTuple

from packaging.version import Version

from hooklog._check.evaluator.values import (
    HOLE,
    UNKNOWN,
    Class,
    Function,
    LogbookValue,
    Value,
    is_constant,
)
from hooklog._check.finding import CheckFinding, Link, Place
from hooklog._check.frameworks import Framework, LogMethod
from hooklog._core.errors import HookLogError
from hooklog._core.levels import Levels
from hooklog._core.monitors import Logged
from hooklog._core.validator import Validator


class BranchKind(IntEnum):
    """Why a call may not raise although it is faulty, from the weakest reason to the strongest."""

    LIKELY = 0  # a collection may be empty, or an unknown `with` may catch the error
    IN_HOOK = 1  # a condition in the hook itself
    IN_HELPER = 2  # one in a helper, which may be what tells its callers apart
    IN_LOG = 3  # one in an overridden `log`, which is there to keep bad calls out
    CAUGHT = 4  # it runs, but its error is handled


class Branch(NamedTuple):
    """An unknown condition on the way to a call. With `some_ranks`, it tests the rank."""

    kind: BranchKind
    origin: object  # the same for all calls under this condition
    some_ranks: bool = False
    is_test: bool = False  # an `if` or the like, but not on the rank or in an overridden `log`


def run_together(a: Sequence[Branch], b: Sequence[Branch]) -> bool:
    """Whether the code under one list of branches runs whenever that under the other does."""
    return set(a) <= set(b) or set(b) <= set(a)


@dataclass(eq=False)
class LogCall:
    """One key of one call of a logging method, as one hook reaches it."""

    framework: Framework
    method: LogMethod
    validator: Validator | None  # None if the rules are unknown
    arguments: Mapping[str, Value]  # by name; a surplus positional one by a number
    complete: bool  # no `*args` or `**options` hides further arguments
    path: tuple[Link, ...]  # from the hook's `def` to the call
    branches: tuple[Branch, ...]
    origin: Place  # of the innermost call: past `place` if `log` is overridden
    cls: Class | None = None  # of the object that logs, unless that is a logbook
    hook: str | None = None  # None if unknown
    stage: str | None = None  # as a logbook's `hook`, `epoch` or `steps` names it
    is_under_a_test: bool = False  # its hook or epoch may run without it
    key: str = HOLE  # may have holes
    value: Value = UNKNOWN

    def option(self, name: str) -> Value:
        """The value of an argument: None if it is left out, UNKNOWN if it may be hidden."""
        return self.arguments.get(name, None if self.complete else UNKNOWN)

    @property
    def place(self) -> Place:
        """Where the call stands."""
        return self.path[-1].place

    @property
    def has_mixin(self) -> bool:
        """Whether hooklog reduces the value in Lightning's place."""
        return self.cls is not None and self.cls.has_mixin

    @property
    def condition(self) -> BranchKind | None:
        """The strongest kind among its branches; None if it runs whenever its hook does."""
        return max((branch.kind for branch in self.branches), default=None)

    @property
    def may_raise(self) -> bool:
        """Whether a fault of the call would surface, if its conditions hold."""
        return self.condition is None or self.condition < BranchKind.IN_LOG

    def finding(self, code: str, message: str, fix: str, certain: bool = True) -> CheckFinding:
        """A finding at the call. It is certain only if no condition stands before the call."""
        certain = certain and not self.branches
        return CheckFinding(code, self.place, message, fix, self.hook, self.path, certain)

    @cached_property
    def verdicts(self) -> list[tuple[Levels, HookLogError | None]]:
        """The validator's verdict on each call that this may be; none if its hook is unknown."""
        if self.validator is None or self.hook is None or not self.validator.registry:
            return []
        given = map(self.option, ("on_step", "on_epoch"))
        choices = [[it] if is_constant(it) else [None, True, False] for it in given]
        # A hook of several stages has a rule in each.
        shared = self.validator.registry.loop.places.get(self.hook, {})
        stages = [self.stage] if self.stage in shared or not shared else [*shared]
        calls = product(stages, *choices)
        return [self.validator.judge(self.hook, *options, stage=stage) for stage, *options in calls]

    @property
    def fault(self) -> HookLogError | None:
        """The validator's error, if there is one whatever the unknown options are."""
        faults = [fault for _, fault in self.verdicts]
        return faults[0] if faults and all(faults) else None

    @property
    def is_allowed(self) -> bool:
        """Whether its hook is known, and may let it log."""
        return bool(self.verdicts) and not self.fault

    @property
    def levels(self) -> Levels | None:
        """The levels at which it logs, if the validator lets it and they are known."""
        found = {levels for levels, fault in self.verdicts if fault is None}
        return found.pop() if len(found) == 1 else None


class MetricRead(NamedTuple):
    """Code reads a key of the dict that monitors read."""

    key: str  # may have holes
    path: tuple[Link, ...]


class MonitorCall(NamedTuple):
    """A call of a logbook's `monitor`."""

    book: LogbookValue
    key: Value
    stage: Value
    mode: Value
    link: Link
    branches: tuple[Branch, ...]


@dataclass(eq=False)
class Trace:
    """All that one method leads to. `hook` is None if it is not called as one."""

    hook: str | None
    calls: list[LogCall] = field(default_factory=list)
    other_keys: set[str] = field(default_factory=set)  # may reach a monitor in unseen ways
    tracker_keys: set[str] = field(default_factory=set)  # given straight to a tracker
    reads: list[MetricRead] = field(default_factory=list)
    monitors: list[MonitorCall] = field(default_factory=list)
    logbook_keys: list[Logged] = field(default_factory=list)  # which a logbook makes by itself
    visited: set[ast.AST] = field(default_factory=set)  # the functions that it went through
    taken: set[str] = field(default_factory=set)  # patterns of the attributes used as values
    cut_short: bool = False  # it went past one of the evaluator's limits


class ClassFacts(NamedTuple):
    """A class whose hooks a framework calls, with its rules."""

    cls: Class
    validator: Validator


@dataclass(eq=False)
class Facts:
    """All that is known of one project, or of one live run."""

    classes: Sequence[ClassFacts]
    traces: Sequence[Trace]
    callers: Callable[[Function], set[str]]  # the objects on which code may call it, as "self"
    oldest_release: Version | None = None  # of the framework, if it is supported on purpose
    distributed: bool = True

    @cached_property
    def calls(self) -> list[LogCall]:
        """The calls of all traces."""
        return [call for trace in self.traces for call in trace.calls]
