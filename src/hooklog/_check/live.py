"""The classes of a running program, as the checker sees them: real bases, real attributes."""

import ast
import builtins
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from types import CodeType, FunctionType, ModuleType

from hooklog._check import lightning
from hooklog._check.expressions import MAX_ITEMS
from hooklog._check.source import MAX_CODE_BYTES, Def, Source, SourceError, check_size
from hooklog._check.values import (
    MISSING,
    UNKNOWN,
    Class,
    Function,
    Link,
    Role,
    Table,
    Value,
    is_constant,
    text_of,
)

_LIBRARIES = {*lightning.PACKAGES, "lightning_fabric", "lightning_utilities", "hooklog", "torch"}


def is_library(thing: object) -> bool:
    """Whether a module, class or function is one whose code need not be read."""
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    package = str(name).partition(".")[0]
    if package in sys.stdlib_module_names:  # unless it is the user's own `code.py` or the like
        path = getattr(sys.modules.get(package), "__file__", None)
        return path is None or path.startswith(inspect.__file__.removesuffix("inspect.py"))
    return package in _LIBRARIES


class Live:
    """Reads the source of live functions. It imports nothing, and runs none of their code."""

    def __init__(self) -> None:
        self.sources: dict[str, Source | None] = {}
        self._definitions: dict[tuple[str, str, int], Def] = {}
        self._changes: dict[tuple[Source, str], bool] = {}
        self._functions: dict[tuple[FunctionType, Class | None], Value] = {}
        self._classes: dict[type, LiveClass] = {}

    def cls(self, kind: type) -> "LiveClass":
        if kind not in self._classes:
            self._classes[kind] = LiveClass(self, kind)
        return self._classes[kind]

    def function(self, outer: FunctionType, owner: Class | None = None) -> Value:
        """UNKNOWN if it has no source."""
        if (outer, owner) not in self._functions:
            self._functions[outer, owner] = self._function(outer, owner)
        return self._functions[outer, owner]

    def _function(self, outer: FunctionType, owner: Class | None) -> Value:
        inner = inspect.unwrap(outer)
        source = self._source(inner) if isinstance(inner, FunctionType) else None
        if source is None:
            return UNKNOWN
        code = inner.__code__
        node = self._definitions.get((source.path, code.co_name, code.co_firstlineno))
        if node is None:
            return UNKNOWN
        found = Function(node, source, _Globals(self, inner, source), owner)
        if inner is not outer and not found.decorators:
            found.decorators = ["wrapped after its definition"]
        return found

    def _source(self, function: FunctionType) -> Source | None:
        path = function.__code__.co_filename
        if path not in self.sources:
            self.sources[path] = None
            text = "".join(linecache.getlines(path, function.__globals__))
            with suppress(SourceError):
                check_size(len(text), MAX_CODE_BYTES)
                source = self.sources[path] = Source(path, text)
                for node, _ in source.definitions:
                    if not isinstance(node, ast.ClassDef):
                        first = min(part.lineno for part in (node, *node.decorator_list))
                        self._definitions[path, node.name, first] = node
        return self.sources[path]

    def value(self, thing: object, depth: int = 0) -> Value:
        if isinstance(thing, Enum) and isinstance(thing, str):
            thing = thing.value
        if is_constant(thing):
            return text_of(thing) if type(thing) is str else thing
        if isinstance(thing, ModuleType):
            return (
                lightning.external(thing.__name__)
                if is_library(thing)
                else _Holder(self, vars(thing))
            )
        if isinstance(thing, type | FunctionType) or inspect.isbuiltin(thing):
            if is_library(thing):
                return lightning.external(f"{thing.__module__}.{thing.__name__}")
            if isinstance(thing, type):
                return self.cls(thing)
            return Link(lambda: self.function(thing)) if type(thing) is FunctionType else UNKNOWN
        if type(thing) in (tuple, list, dict) and depth < 2:
            assert isinstance(thing, tuple | list | dict)
            if 0 < len(thing) <= MAX_ITEMS and not isinstance(thing, dict):
                return tuple(self.value(item, depth + 1) for item in thing)
            if 0 < len(thing) <= MAX_ITEMS and isinstance(thing, dict):
                table = Table()
                for key, item in thing.items():
                    table.put(self.value(key, 2), self.value(item, depth + 1))
                return table
        return UNKNOWN

    def says(self, *texts: str) -> bool:
        """Whether code that was read holds one of `texts`."""
        return any(source.has(text) for source in self.sources.values() if source for text in texts)

    def may_change(self, name: str) -> bool:
        """Whether code that was read sets an attribute of this name after `__init__`."""
        sources = [source for source in self.sources.values() if source]
        for source in sources:
            if (source, name) not in self._changes:
                places = [store.parents for store in source.stores.get(name, ()) if store.parents]
                later = any(place[-1].name != "__init__" for place in places)
                self._changes[source, name] = later or source.changes(name)
        return any(self._changes[source, name] for source in sources)


class _Holder:
    """A module, or the hyperparameters."""

    def __init__(self, live: Live, names: Mapping[str, object]) -> None:
        self._live, self._names = live, names

    def lookup(self, name: str) -> Value:
        known = name in self._names and not self._live.may_change(name)
        return self._live.value(self._names[name]) if known else UNKNOWN


class _Globals:
    def __init__(self, live: Live, function: FunctionType, source: Source) -> None:
        self._live, self._function, self._source = live, function, source

    def lookup(self, name: str) -> Value:
        function, text = self._function, self._source.text
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        try:
            thing = cells[name].cell_contents if name in cells else function.__globals__[name]
        except (KeyError, ValueError):
            return lightning.external(f"builtins.{name}") if hasattr(builtins, name) else UNKNOWN
        if is_constant(thing) or type(thing) in (list, dict):
            rebound = any(
                name in line
                for line in self._source.lines
                if "global " in line or "nonlocal " in line
            )
            if rebound or (name in text and self._live.may_change(name)):
                return UNKNOWN
        return self._live.value(thing)

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        if isinstance(statement, ast.Import):
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            return self._live.value(sys.modules.get(name, UNKNOWN))
        module = None if statement.level else sys.modules.get(statement.module or "")
        return self._live.value(vars(module).get(alias.name, UNKNOWN)) if module else UNKNOWN


class LiveClass(Class):
    """With an `instance`, its attributes count too."""

    def __init__(
        self, live: Live, kind: type, instance: object = None, role: Role | None = None
    ) -> None:
        self.live, self.kind, self.name, self._role = live, kind, kind.__name__, role
        # DDP leaves `forward` on the instance, bound to what the class has anyway.
        self._held: Mapping[str, object] = {
            name: held
            for name, held in getattr(instance, "__dict__", {}).items()
            if not (inspect.ismethod(held) and held.__func__ is getattr(kind, name, None))
        }

    @property
    def role(self) -> Role | None:
        return self._role

    def member(self, name: str, after: Class | None = None) -> Value:
        if name in lightning.LOGS and self.role is Role.CALLBACK:
            return MISSING
        mro = self.kind.__mro__
        start = after.kind if isinstance(after, LiveClass) else None
        for base in mro[mro.index(start) + 1 :] if start in mro else mro:
            if name in vars(base):
                if is_library(base):
                    return lightning.LOGS.get(name, MISSING)
                raw = vars(base)[name]
                function = _function_of(raw)
                if function is None:
                    return UNKNOWN if self.live.may_change(name) else self.live.value(raw)
                found = self.live.function(function, self.live.cls(base))
                marked = found is UNKNOWN or raw is function or found.decorators
                return found if marked else UNKNOWN
        return MISSING

    def attribute(self, name: str) -> Value:
        held = self._held.get("_hparams" if name == "hparams" else name, MISSING)
        if held is MISSING or (name in lightning.LOGS and self.role is Role.CALLBACK):
            return MISSING
        if self.live.may_change(name) or self.live.says("setattr("):
            return UNKNOWN
        if name == "hparams" and isinstance(held, dict):
            return _Holder(self.live, held)
        return self.live.value(held)

    def methods(self) -> dict[str, Function]:
        return self._methods

    @cached_property
    def _methods(self) -> dict[str, Function]:
        members = {name: self.member(name) for name in self.code if name not in self._held}
        return {name: member for name, member in members.items() if type(member) is Function}

    @cached_property
    def code(self) -> dict[str, CodeType | None]:
        """The user's methods in force, and what is set on the instance in the place of one."""
        found: dict[str, CodeType | None] = {}
        for base in reversed(self.kind.__mro__):
            for name, raw in vars(base).items():
                found.pop(name, None)
                if not is_library(base) and (function := _function_of(raw)):
                    found[name] = getattr(inspect.unwrap(function), "__code__", None)
                elif not is_library(base) and callable(raw) and not isinstance(raw, type):
                    found[name] = None
        for name, held in self._held.items():
            ours = name in lightning.LOGS and self.role is Role.CALLBACK
            if callable(held) and hasattr(self.kind, name) and not ours:
                found[name] = getattr(held, "__code__", None)
        return found

    def unread(self) -> dict[str, CodeType | None]:
        """The methods that have no source. Those that Python writes itself do not log."""
        read = self.methods()
        return {
            name: code
            for name, code in self.code.items()
            if name not in read and not (name.startswith("__") and name != "__init__")
        }


def _function_of(raw: object) -> FunctionType | None:
    if isinstance(raw, property):
        raw = raw.fget
    elif isinstance(raw, staticmethod | classmethod):
        raw = raw.__func__
    return raw if isinstance(raw, FunctionType) else None


def strings(code: CodeType | None) -> Iterator[str]:
    """The string constants of compiled code."""
    constants = list(code.co_consts) if code else []
    for constant in constants:  # grows while it is read
        if isinstance(constant, CodeType | tuple):
            constants += constant.co_consts if isinstance(constant, CodeType) else constant
        elif isinstance(constant, str):
            yield constant
