"""What the checker can know of a value: a Python constant, a tuple of values, or one of these.

A value never changes once it is made, but for a registry, with which code may register hooks.
"""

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

from hooklog._check import syntax
from hooklog._check.finding import NO_PLACE, Link
from hooklog._check.frameworks import ClassKind, Framework, LogMethod
from hooklog._check.source import SourceFile
from hooklog._core.registry import Registry

Value = Any
HOLE = "\0"  # in a string, it stands for any text
MAX_TEXT = 1000
MAX_ITEMS = 32  # a longer sequence counts as unknown

_PLAIN_DECORATOR = re.compile(
    r"torch\..*|(.*\.)?(override|final|no_grad|inference_mode|autocast|staticmethod|classmethod"
    r"|abstractmethod|(cached_)?property|setter|wraps|contextmanager|rank_zero_only|beartype)"
)


class Sentinel(Enum):
    """Values of which only the nature is known."""

    UNKNOWN = "nothing is known"
    MISSING = "there is no such name"
    COUNTER = "a number that changes as the run goes on"


UNKNOWN, MISSING, COUNTER = Sentinel


@dataclass(frozen=True)
class Pattern:
    """A string that is known in part: `text` has holes."""

    text: str


@dataclass(frozen=True)
class RankTest:
    """A condition whose outcomes in `splits` are those of only some ranks."""

    splits: tuple[bool, ...]


@dataclass(frozen=True)
class External:
    """Something from outside the project, by its dotted name."""

    name: str


ANY = Pattern(HOLE)
RANK = RankTest((True, False))  # the number of the process, or whether that is 0
TRAINER = External("<trainer>")
INHERITED = External("<inherited>")  # a framework's own method, called through super()


@dataclass(frozen=True)
class Lazy:
    """An imported name. `follow` gives its value, at the cost of parsing a file."""

    follow: Callable[[], Value]


@dataclass(eq=False)
class DictValue:
    """A dict. Unless it is `exact`, a key with an unknown value may be absent."""

    items: dict[Value, Value] = field(default_factory=dict)
    exact: bool = True

    def get(self, key: Value, default: Value = None) -> Value:
        """What `dict.get` would give."""
        if not is_constant(key):
            return UNKNOWN
        return self.items.get(key, default if self.exact else UNKNOWN)

    def put(self, key: Value, value: Value) -> "DictValue":
        """Do `self[key] = value`, while the dict is being made."""
        if not is_constant(key):
            key = key if isinstance(key, Pattern) else ANY
            replaced = [it for it in self.items if matches(key.text, pattern_of(it))]
            self.items.update(dict.fromkeys(replaced, UNKNOWN))
            self.exact = False
        self.items[key] = value
        return self

    def with_open_inner_dicts(self) -> "DictValue":
        """This dict with any key in its inner dicts, which code may fill under other names."""
        inner = {
            key: merged(it, UNKNOWN) for key, it in self.items.items() if type(it) is DictValue
        }
        return DictValue(self.items | inner, self.exact) if inner else self


def merged(*parts: Value) -> DictValue:
    """A new dict with the items of all `parts`. An unknown one may have any key."""
    whole = DictValue()
    for part in parts:
        if type(part) is not DictValue:
            part = DictValue({ANY: UNKNOWN}, exact=False)
        for key in () if part.exact else part.items:
            whole.put(key, UNKNOWN)
        whole.items.update(part.items)
        whole.exact &= part.exact
    return whole


@dataclass(frozen=True)
class Arguments:
    """The arguments of a call. Unless they are `complete`, a `*` or a `**` hides further ones."""

    positional: tuple[Value, ...] = ()
    named: Mapping[str, Value] = field(default_factory=dict)
    complete: bool = True

    def __hash__(self) -> int:
        return hash((self.positional, *self.named.items()))

    def get(self, index: int | None, name: str = "", default: Value = UNKNOWN) -> Value:
        """The argument at a position or of a name; `default` if it is left out for sure."""
        if index is not None and index < len(self.positional):
            return self.positional[index]
        return self.named.get(name, default if self.complete else UNKNOWN)

    def by_name(self, names: list[str]) -> dict[str, Value]:
        """All arguments, for a function whose positional parameters have these names."""
        return {**self.named, **dict(zip(names, self.positional, strict=False))}

    def then(self, later: "Arguments") -> "Arguments":
        """These arguments, as a method or a `partial` holds them, with those of its call."""
        positional = self.positional + later.positional if self.complete else self.positional
        named = {**self.named, **later.named}
        return Arguments(positional, named, self.complete and later.complete)


@dataclass(frozen=True)
class Bound:
    """A function with some of its arguments: a method, or a `functools.partial`."""

    function: Value
    arguments: Arguments


def bound(function: Value, owner: Value) -> Bound:
    """`function` as a method of `owner`."""
    return Bound(function, Arguments((owner,)))


@dataclass(eq=False)
class RegistryValue:
    """A `Registry` of the checked code. `rules` is None if only running the code would tell."""

    rules: Registry | None = None


@dataclass(eq=False)
class LogbookValue:
    """A `Logbook` of the checked code, with its registry."""

    registry: RegistryValue = field(default_factory=RegistryValue)
    is_made_here: bool = False  # else it may come from code outside the project


@dataclass(eq=False)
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


class Home(Protocol):
    """The file of a piece of code, which has the names that the code does not set itself."""

    source: SourceFile

    def lookup(self, name: str) -> Value:
        """The value of a name, which may be `Lazy`."""

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        """The value that one name of an import statement gets."""

    def class_of(self, scope: Any) -> Value:
        """The class whose body is this `Scope`."""


class Function:
    """A function that has source. It stands in the `Scope` `outer`, and in the class `owner`."""

    def __init__(
        self, node: syntax.Def | ast.Lambda, home: Home, outer: Any, owner: "Class | None"
    ) -> None:
        self.node, self.home, self.outer, self.owner = node, home, outer, owner
        self.source = home.source
        self.name: str = getattr(node, "name", "lambda")
        decorators = getattr(node, "decorator_list", ())
        self.decorators = [syntax.dotted(getattr(it, "func", it)) for it in decorators]

    @cached_property
    def is_wrapped(self) -> bool:
        """Whether a decorator may change when it is called, or with which arguments."""
        return not all(map(_PLAIN_DECORATOR.fullmatch, self.decorators))

    @cached_property
    def is_opaque(self) -> bool:
        """Whether its body does not tell what a call does: it is wrapped, or left to a subclass."""
        is_abstract = isinstance(syntax.body(self.node)[0], ast.Raise)
        is_abstract |= self.has_decorator("abstractmethod")
        return is_abstract or (self.is_wrapped and self.name != "__init__")

    @property
    def is_plain(self) -> bool:
        """Whether it is a method as it is written: not wrapped, no property, and under no `if`."""
        return not (self.is_wrapped or self.has_decorator("property") or self.is_conditional)

    @property
    def is_conditional(self) -> bool:
        """Whether it is defined under an `if` or the like."""
        parents = self.source.around(self.node.lineno)[:-1]
        return bool(parents) and self.node not in parents[-1].body

    @property
    def head(self) -> Link:
        """Where its `def` stands."""
        return self.source.link(self.name, self.node)

    def has_decorator(self, name: str) -> bool:
        """Whether the name of one of its decorators ends in `name`."""
        return any(decorator.endswith(name) for decorator in self.decorators)


class Class(ABC):
    """A class, read from source or taken from a running program."""

    name: str
    kind: ClassKind | None  # the part that it plays in its framework, if any
    framework: Framework  # which calls its hooks
    methods: dict[str, Function]  # those in force that have source
    place = NO_PLACE
    has_subclass = False
    has_unknown_base = False  # it inherits from a class whose code cannot be read
    has_mixin = False  # its calls of `log` end in hooklog's mixin for Lightning

    @abstractmethod
    def member(self, name: str, after: "Class | None" = None) -> Value:
        """What the class, or its bases past `after`, define as `name`; else MISSING."""

    @abstractmethod
    def attribute(self, name: str) -> Value:
        """What an instance holds as `name`; MISSING if that is up to the class."""

    def on_instance(self, name: str, after: "Class | None" = None) -> Value:
        """The attribute, or else the member; UNKNOWN if there is neither."""
        found = MISSING if after else self.attribute(name)
        found = self.member(name, after) if found is MISSING else found
        return UNKNOWN if found is MISSING else found


@dataclass(frozen=True)
class Instance:
    """An object of a known kind or a known class. With `after`, it stands for `super()`."""

    kind: ClassKind | None
    cls: Class | None = None
    after: Class | None = None


def force(value: Value) -> Value:
    """The value itself, if it is a lazy one."""
    for _ in range(100):  # imports may go round in a circle
        if type(value) is not Lazy:
            return value
        value = value.follow()
    return UNKNOWN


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


def splits_ranks(test: Value, outcome: bool) -> bool:
    """Whether only some ranks get this outcome of a test."""
    return type(test) is RankTest and outcome in test.splits


def can_log(value: Value) -> bool:
    """Whether code that is given `value` can log with it."""
    if type(value) is Bound:
        return type(value.function) is LogMethod or "log" in getattr(value.function, "name", "")
    if type(value) is DictValue:
        value = tuple(value.items.values())
    if type(value) is tuple:
        return any(type(item) is not tuple and can_log(item) for item in value)
    return type(value) in (Instance, LogbookValue) or value == TRAINER


def join(a: Value, b: Value) -> Value:
    """The value that is either of two."""
    if a is b or (type(a) is type(b) is not tuple and a == b):
        return a
    if type(a) is not DictValue or type(b) is not DictValue:
        return UNKNOWN
    keys = a.items | b.items
    items = {key: join(a.items.get(key, UNKNOWN), b.items.get(key, UNKNOWN)) for key in keys}
    return DictValue(items, exact=a.exact and b.exact and a.items.keys() == b.items.keys())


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
    parts = pattern.split(HOLE)
    if not (text.startswith(parts[0]) and text.endswith(parts[-1])):
        return False  # which spares most patterns a regex
    return fnmatchcase(text, glob.escape(pattern).replace(HOLE, "*"))
