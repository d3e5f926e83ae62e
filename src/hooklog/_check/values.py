"""What the checker can know of a value: a Python constant, a tuple of values, or one of these."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, Protocol

from hooklog._check.source import Def, Source

Value = Any
HOLE = "\0"
MAX_TEXT = 1000


class Mark(Enum):
    UNKNOWN = "nothing is known"
    MISSING = "there is no such name"
    RANK = "the number of this process"
    COUNTER = "a number that changes as the run goes on"


UNKNOWN, MISSING, RANK, COUNTER = Mark


@dataclass(frozen=True)
class Text:
    """A string that is known in part: each HOLE stands for any text."""

    pattern: str


ANY = Text(HOLE)


@dataclass(frozen=True)
class Setting:
    """A flag as the class sets it. Flags exist to be changed, so it decides no branch."""

    value: bool


@dataclass(frozen=True)
class RankTest:
    """A condition of which the true arm, the false arm or both leave some ranks out."""

    when_true: bool
    when_false: bool


@dataclass(frozen=True)
class External:
    """Something from outside the project, by its dotted name."""

    name: str


class Link:
    """An imported name. Following it may parse a file, so that waits until its value counts."""

    def __init__(self, follow: Callable[[], Value]) -> None:
        self._follow: Callable[[], Value] | None = follow
        self._value: Value = UNKNOWN  # which also ends a circle of links

    def follow(self) -> Value:
        follow, self._follow = self._follow, None
        if follow is not None:
            self._value = force(follow())
        return self._value


def fresh(value: Value) -> Value:
    """A value that outlives one function, as a copy that the function may change."""
    if type(value) is Link:
        return Link(lambda: fresh(value.follow()))
    return value.copy() if type(value) is Table else value


@dataclass(eq=False)
class Table:
    """A dict. Unless it is `exact`, a key with an unknown value may be absent."""

    items: dict[Value, Value] = field(default_factory=dict)
    exact: bool = True
    branches: int = 0  # how many were open when it was made

    def put(self, key: Value, value: Value) -> None:
        if not is_constant(key):
            key, self.exact = key if isinstance(key, Text) else ANY, False
        self.items[key] = value

    @property
    def is_open(self) -> bool:
        """Whether some key is unknown, and so may stand for any of the others."""
        return not self.exact and any(type(key) is Text for key in self.items)

    def copy(self) -> "Table":
        return Table(dict(self.items), self.exact, self.branches)

    def update(self, other: Value) -> None:
        if isinstance(other, Table):
            self.items.update(other.items)
            self.exact &= other.exact
        else:
            self.put(ANY, UNKNOWN)


class Names(Protocol):
    """Where code finds the names that it does not set itself."""

    def lookup(self, name: str) -> Value: ...

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value: ...


@dataclass(eq=False)
class Function:
    node: Def | ast.Lambda
    source: Source
    names: Names
    owner: "Class | None" = None

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "lambda")

    @cached_property
    def may_yield(self) -> bool:
        return "yield" in self.source.segment(self.node)

    @cached_property
    def decorators(self) -> list[str]:
        """As they are written, without arguments."""
        nodes = getattr(self.node, "decorator_list", ())
        return [dotted(node.func if isinstance(node, ast.Call) else node) for node in nodes]


@dataclass(frozen=True, eq=False)
class Bound:
    """A function with some of its arguments: a method, or a `functools.partial`."""

    function: Value
    args: tuple[Value, ...]
    options: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Log:
    """The trainer's own logging method, unbound. `positions` names the arguments after `self`."""

    positions: tuple[str, ...]
    many: bool = False


class Role(Enum):
    MODULE = "LightningModule"
    CALLBACK = "Callback"
    DATA = "LightningDataModule"
    OWN = "a class of a home-made trainer"
    OWN_CALLBACK = "a callback of a home-made trainer"


class Class(ABC):
    """A class, read from source or taken from a running program."""

    name: str

    @property
    @abstractmethod
    def role(self) -> Role | None: ...

    @abstractmethod
    def member(self, name: str, after: "Class | None" = None) -> Value:
        """What the class, or its bases past `after`, define as `name`; else MISSING."""

    @abstractmethod
    def attribute(self, name: str) -> Value:
        """What an instance holds as `name`; MISSING if that is up to the class."""

    @abstractmethod
    def methods(self) -> dict[str, Function]:
        """The methods in force that have source."""

    def may_log(self, function: Function) -> bool:
        """False only if `function` can be seen at a glance to lead to no log call."""
        return True


@dataclass(frozen=True)
class Instance:
    """An object of a known role, and perhaps of a known class. With `after`, a `super()`."""

    role: Role
    cls: Class | None = None
    after: Class | None = None


def force(value: Value) -> Value:
    return value.follow() if type(value) is Link else value


def is_constant(value: Value) -> bool:
    return value is None or type(value) in (str, bool, int, float)


def truth(value: Value) -> bool | None:
    if is_constant(value) or type(value) is tuple:
        return bool(value)
    if type(value) is Table and value.exact:
        return bool(value.items)
    return True if type(value) is Instance else None


def _all_same(values: Sequence[Value]) -> bool:
    a = values[0]
    return all(a is b or (type(a) is type(b) is not tuple and a == b) for b in values)


def join(*values: Value) -> Value:
    """The value that is any of `values`."""
    if values and _all_same(values):
        return values[0]
    if values and all(type(value) is Table for value in values):
        keys = dict.fromkeys(key for table in values for key in table.items)
        found = {key: [table.items.get(key, UNKNOWN) for table in values] for key in keys}
        items = {key: it[0] if _all_same(it) else UNKNOWN for key, it in found.items()}
        return Table(items, exact=False)
    return UNKNOWN


def pattern_of(value: Value) -> str:
    """`str(value)`, with holes."""
    if type(value) is Text:
        return value.pattern
    return str(value) if type(value) in (str, int) else HOLE


def text_of(pattern: str) -> str | Text:
    if len(pattern) > MAX_TEXT:
        return ANY
    return Text(re.sub(f"{HOLE}+", HOLE, pattern)) if HOLE in pattern else pattern


def matches(pattern: str, text: str) -> bool:
    """Whether filling the holes of `pattern` can give `text`."""
    first, *rest = pattern.split(HOLE)
    if not rest or not text.startswith(first):
        return text == pattern
    at = len(first)
    for part in rest[:-1]:
        at = text.find(part, at)
        if at < 0:
            return False
        at += len(part)
    return text[at:].endswith(rest[-1])


def dotted(node: ast.expr) -> str:
    """`a.b.c` for such an expression; the part after the last call or item for others."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])
