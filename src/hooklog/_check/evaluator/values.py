"""What the checker can know of a value: a Python constant, a tuple of values, or one of these."""

import ast
import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Protocol

from hooklog._check.frameworks import ClassKind, Framework, LogMethod
from hooklog._check.place import Link
from hooklog._check.source import SourceFile
from hooklog._check.syntax import Def, dotted, statements
from hooklog._core.registry import Registry

Value = Any
HOLE = "\0"  # in a string, it stands for any text
MAX_TEXT = 1000

_PLAIN_DECORATOR = re.compile(
    r"torch\..*|(.*\.)?(override|final|no_grad|inference_mode|autocast|staticmethod|classmethod"
    r"|abstractmethod|(cached_)?property|setter|wraps|contextmanager|rank_zero_only|beartype)"
)


class Sentinel(Enum):
    """Values of which only the nature is known."""

    UNKNOWN = "nothing is known"
    MISSING = "there is no such name"
    RANK = "the number of this process"
    COUNTER = "a number that changes as the run goes on"


UNKNOWN, MISSING, RANK, COUNTER = Sentinel


@dataclass(frozen=True)
class Pattern:
    """A string that is known in part: `text` has holes."""

    text: str


@dataclass(frozen=True)
class RankTest:
    """A condition of which the true arm, the false arm or both leave some ranks out."""

    when_true: bool
    when_false: bool


@dataclass(frozen=True)
class External:
    """Something from outside the project, by its dotted name."""

    name: str


ANY = Pattern(HOLE)
LOGBOOK_CLASS = External("hooklog.Logbook")
TRAINER = External("<trainer>")
INHERITED = External("<inherited>")  # a framework's own method, called through super()


class Lazy:
    """An imported name. Following it parses a file, which few calls are worth."""

    def __init__(self, follow: Callable[[], Value]) -> None:
        self._follow: Callable[[], Value] | None = follow
        self._value: Value = UNKNOWN  # which also ends a circle of imports

    def follow(self) -> Value:
        """Work the value out, once."""
        follow = self._follow
        self._follow = None
        if follow is not None:
            self._value = force(follow())
        return fresh(self._value)


@dataclass(eq=False)
class DictValue:
    """A dict. Unless it is `exact`, a key with an unknown value may be absent."""

    items: dict[Value, Value] = field(default_factory=dict)
    exact: bool = True
    branches: int = 0  # how many were open when it was made

    @property
    def is_open(self) -> bool:
        """Whether some key is unknown, and so may stand for any of the others."""
        return not self.exact and any(type(key) is Pattern for key in self.items)

    def put(self, key: Value, value: Value) -> None:
        """Do `self[key] = value`."""
        if not is_constant(key):
            key = key if isinstance(key, Pattern) else ANY
            self.exact = False
        self.items[key] = value

    def update(self, *others: Value) -> "DictValue":
        """Do `self |= other` for each. After an unknown one, any key may be there."""
        for other in others:
            if isinstance(other, DictValue):
                self.items.update(other.items)
                self.exact &= other.exact
            else:
                self.put(ANY, UNKNOWN)
        return self


@dataclass(eq=False)
class RegistryValue:
    """A `Registry` of the checked code. `rules` is None if only running the code would tell."""

    rules: Registry | None = None


@dataclass(eq=False)
class LogbookValue:
    """A `Logbook` of the checked code, with its registry."""

    registry: RegistryValue = field(default_factory=RegistryValue)
    is_made_here: bool = False  # else it may come from code outside the project


@dataclass(frozen=True)
class Hook:
    """The hook in which code runs."""

    name: str | None
    stage: str | None = None
    is_named: bool = False  # the code names it, as opposed to a method's being called after it


@dataclass(frozen=True)
class EpochValue:
    """What a logbook's `epoch` or `steps` returns: a `with` or a `for` runs in that stage."""

    stage: str | None


@dataclass(frozen=True)
class MetricValue:
    """A live metric object. A collection has the keys of its `members`."""

    members: tuple[str, ...] = ()
    gives_numbers: bool = False  # no member computes a dict, whose keys would replace its own

    def lookup(self, name: str) -> Value:
        """An attribute. These two methods give what calling the metric gives."""
        return self if name in ("compute", "forward") else UNKNOWN

    def as_dict(self) -> Value:
        """The members by their keys, if it is a collection."""
        return DictValue(dict.fromkeys(self.members, MetricValue())) if self.members else UNKNOWN

    def result(self) -> Value:
        """What it computes."""
        return DictValue(dict.fromkeys(self.members, UNKNOWN)) if self.gives_numbers else UNKNOWN


class Names(Protocol):
    """Where code finds the names that it does not set itself."""

    source: SourceFile

    def lookup(self, name: str) -> Value:
        """The value of a name, which may be `Lazy`."""

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        """The value that one name of an import statement gets."""


@dataclass(eq=False)
class Function:
    """A function that has source. `owner` is the class in whose body it stands."""

    node: Def | ast.Lambda
    source: SourceFile
    names: Names
    owner: "Class | None" = None
    conditional: bool = False  # it is defined under an `if` or the like

    def __post_init__(self) -> None:
        self.name: str = getattr(self.node, "name", "lambda")
        nodes = getattr(self.node, "decorator_list", ())
        self.decorators = [dotted(getattr(node, "func", node)) for node in nodes]

    @cached_property
    def is_generator(self) -> bool:
        """Whether it has a `yield` statement."""
        body = statements(self.node.body) if isinstance(self.node, Def) else ()
        return any(type(getattr(it, "value", None)) in (ast.Yield, ast.YieldFrom) for it in body)

    @property
    def is_method(self) -> bool:
        """Whether its first argument is an instance or a class."""
        return self.owner is not None and "staticmethod" not in self.decorators

    @property
    def is_wrapped(self) -> bool:
        """Whether a decorator may change when it is called, or with which arguments."""
        return not all(map(_PLAIN_DECORATOR.fullmatch, self.decorators))

    @property
    def head(self) -> Link:
        """Where its `def` stands."""
        return self.source.link(self.name, self.node)

    def has_decorator(self, name: str) -> bool:
        """Whether the name of one of its decorators ends in `name`."""
        return any(decorator.endswith(name) for decorator in self.decorators)


@dataclass(frozen=True, eq=False)
class Bound:
    """A function with some of its arguments: a method, or a `functools.partial`."""

    function: Value
    args: tuple[Value, ...]
    options: Mapping[str, Value] = field(default_factory=dict)

    def joined(self, args: list[Value], options: DictValue) -> tuple[list[Value], DictValue]:
        """Its arguments and options together with those of a call."""
        items = {**self.options, **options.items}
        if MISSING in self.args[-1:]:  # the places of further arguments are unknown
            args = []
        return [*self.args, *args], DictValue(items, options.exact and ANY not in items)


class Class(ABC):
    """A class, read from source or taken from a running program."""

    name: str
    kind: ClassKind | None  # the part that it plays in its framework, if any
    framework: Framework  # which calls its hooks
    has_unknown_base = False  # it inherits from a class whose code cannot be read
    has_mixin = False  # its calls of `log` end in hooklog's mixin for Lightning

    @abstractmethod
    def member(self, name: str, after: "Class | None" = None) -> Value:
        """What the class, or its bases past `after`, define as `name`; else MISSING."""

    @abstractmethod
    def attribute(self, name: str) -> Value:
        """What an instance holds as `name`; MISSING if that is up to the class."""

    @abstractmethod
    def methods(self) -> dict[str, Function]:
        """The methods in force that have source."""

    def lookup_on_instance(self, name: str, after: "Class | None") -> Value:
        """The attribute, or else the member."""
        held = MISSING if after else self.attribute(name)
        return self.member(name, after) if held is MISSING else held


@dataclass(frozen=True)
class Instance:
    """An object of a known kind or a known class. With `after`, it stands for `super()`."""

    kind: ClassKind | None
    cls: Class | None = None
    after: Class | None = None


def force(value: Value) -> Value:
    """The value itself, if it is a lazy one."""
    return value.follow() if type(value) is Lazy else value


def fresh(value: Value) -> Value:
    """A value that outlives one function, as a copy that the function may change."""
    return DictValue(branches=value.branches).update(value) if type(value) is DictValue else value


def may_change(value: Value) -> bool:
    """Whether a value is a dict, or holds one."""
    return any(map(may_change, value)) if type(value) is tuple else type(value) is DictValue


def is_constant(value: Value) -> bool:
    """Whether `value` is None, a string, a bool or a number."""
    return value is None or type(value) in (str, bool, int, float)


def truth(value: Value) -> bool | None:
    """`bool(value)`, or None if that is not known."""
    if is_constant(value) or type(value) is tuple:
        return bool(value)
    if type(value) is DictValue and value.exact:
        return bool(value.items)
    return True if type(value) is Instance else None


def can_log(value: Value) -> bool:
    """Whether code that is given `value` can log with it."""
    if type(value) is Bound:
        return type(value.function) is LogMethod or "log" in getattr(value.function, "name", "")
    if type(value) is tuple:
        return any(type(item) is Instance for item in value)
    return type(value) in (Instance, LogbookValue) or (type(value) is External and value == TRAINER)


def join(a: Value, b: Value) -> Value:
    """The value that is either of two."""
    if _is_same(a, b):
        return a
    if type(a) is not DictValue or type(b) is not DictValue:
        return UNKNOWN
    shared = {key: it for key, it in a.items.items() if _is_same(it, b.items.get(key, UNKNOWN))}
    return DictValue(dict.fromkeys(a.items | b.items, UNKNOWN) | shared, exact=False)


def is_alike(a: Value, b: Value) -> bool:
    """Whether code would do the same with either of two values of an attribute."""
    if type(a) is type(b) is DictValue:
        return (a.exact, list(a.items.items())) == (b.exact, list(b.items.items()))
    if a in (UNKNOWN, MISSING):
        return b in (UNKNOWN, MISSING)
    return type(a) is type(b) and a == b


def _is_same(a: Value, b: Value) -> bool:
    if a is b:
        return True
    return type(a) is type(b) and type(a) is not tuple and bool(a == b)


def pattern_of(value: Value) -> str:
    """`str(value)`, with holes."""
    if type(value) is Pattern:
        return value.text
    return str(value) if type(value) in (str, int) else HOLE


def known_text(value: Value) -> str | None:
    """`value`, if it is a string that is fully known."""
    return value if type(value) is str else None


def text_of(pattern: str) -> str | Pattern:
    """The value for a string that may have holes."""
    if len(pattern) > MAX_TEXT:
        return ANY
    return Pattern(re.sub(f"{HOLE}+", HOLE, pattern)) if HOLE in pattern else pattern


def matches(pattern: str, text: str) -> bool:
    """Whether filling the holes of `pattern` can give `text`."""
    return fnmatchcase(text, glob.escape(pattern).replace(HOLE, "*"))
