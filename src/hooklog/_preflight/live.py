"""The classes of a running program, as the checker sees them: real bases, real attributes."""

import ast
import builtins
import inspect
import linecache
import sys
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from enum import Enum
from functools import cache, cached_property
from inspect import isclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from hooklog._check.evaluator.builtin import external
from hooklog._check.evaluator.values import (
    MAX_ITEMS,
    MISSING,
    UNKNOWN,
    Class,
    DictValue,
    Function,
    Instance,
    Lazy,
    LogbookValue,
    MetricValue,
    RegistryValue,
    Value,
    bound,
    is_constant,
    text_of,
)
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, ClassKind, Framework, LogMethod, home_made
from hooklog._check.source import MAX_CODE_BYTES, SourceError, SourceFile, check_size
from hooklog._check.syntax import Def, dotted, positional

_LIBRARIES = {*LIGHTNING.packages, "lightning_fabric", "lightning_utilities", "hooklog", "torch"}
_SCALAR_METRICS = ("aggregation", "classification", "regression")  # modules of torchmetrics


def is_library(thing: object) -> bool:
    """Whether a module, class or function is one whose code need not be read."""
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    package = str(name).partition(".")[0]
    if package in sys.stdlib_module_names:  # unless it is the user's own `code.py` or the like
        path = getattr(sys.modules.get(package), "__file__", None)
        return path is None or path.startswith(inspect.__file__.removesuffix("inspect.py"))
    return package in _LIBRARIES


def has_base(thing: object, package: str, *names: str) -> bool:
    """`isinstance`, for classes of a package that the checker may not import."""
    return any(
        base.__name__ in names and str(base.__module__).partition(".")[0] == package
        for base in type(thing).__mro__
    )


class Live:
    """Turns the objects of one run into the evaluator's values, and runs none of their code.

    `module` is the object that has the logging method. With `follows_log`, a home-made logging
    method is read like any other. `parsed` keeps the files, by path, from one check to the next.
    """

    def __init__(
        self, framework: Framework, module: object, follows_log: bool, parsed: dict[str, SourceFile]
    ) -> None:
        self.framework, self.follows_log, self._parsed = framework, follows_log, parsed
        self.files: list[SourceFile] = []  # those that were read so far
        self._definitions: dict[str, dict[tuple[str, int], tuple[Def, SourceFile]]] = {}
        self.function = cache(self._function)
        self.cls = cache(lambda python_type: LiveClass(self, python_type))
        self._module = module
        self.module = LiveClass(self, type(module), module, ClassKind.MODULE)

    def value(self, thing: Any, depth: int = 0) -> Value:
        """What the evaluator can know of a live object, which lies `depth` containers deep."""
        if isinstance(thing, Enum) and isinstance(thing, str):
            thing = thing.value
        if is_constant(thing):
            return text_of(thing) if type(thing) is str else thing
        if isinstance(thing, ModuleType | type | FunctionType | BuiltinFunctionType):
            return self._code(thing)
        if type(thing) in (tuple, list, dict):
            return self._container(thing, depth + 1)
        if thing is self._module:
            return Instance(ClassKind.MODULE, self.module)
        if has_base(thing, "hooklog", "Logbook"):
            return LogbookValue(RegistryValue(copy(thing.validator.registry)))
        return _metric(thing)

    def calls(self, *names: str) -> list[str]:
        """The calls by one of these names in the code that was read, each as `owner.name`."""
        return [dotted(call.func) for source in self.files for call in source.calls(*names)]

    def is_set_outside(self, name: str, *functions: str) -> bool:
        """Whether a function that was read, other than these, sets an attribute of this name."""
        stores = (store for source in self.files for store in source.stores.get(name, ()))
        return any(store.parents[-1].name not in functions for store in stores if store.parents)

    def may_change(self, name: str, held: object = None) -> bool:
        """Whether code that was read changes an attribute, or what it holds, after `__init__`."""
        is_filled = isinstance(held, dict | list) and any(it.changes(name) for it in self.files)
        return is_filled or self.is_set_outside(name, "__init__")

    def _code(self, thing: ModuleType | type | FunctionType | BuiltinFunctionType) -> Value:
        if isinstance(thing, ModuleType):
            return external(thing.__name__) if is_library(thing) else _Namespace(self, vars(thing))
        if is_library(thing):
            return external(f"{thing.__module__}.{thing.__name__}")
        return self.cls(thing) if isinstance(thing, type) else Lazy(lambda: self.function(thing))

    def _container(self, thing: Any, depth: int) -> Value:
        if depth > 2 or not 0 < len(thing) <= MAX_ITEMS:
            return UNKNOWN
        if not isinstance(thing, dict):
            return tuple(self.value(item, depth) for item in thing)
        found = DictValue()
        for key, item in thing.items():
            found.put(self.value(key, depth), self.value(item, depth))
        return found

    def _function(self, outer: Any, owner: Class | None = None) -> Value:
        """A live function with its source; UNKNOWN if it has none."""
        inner = inspect.unwrap(outer)
        if not isinstance(inner, FunctionType):
            return UNKNOWN
        code = inner.__code__
        if code.co_filename not in self._definitions:
            self._read(code.co_filename, inner.__globals__)
        found = self._definitions[code.co_filename].get((code.co_name, code.co_firstlineno))
        if found is None:
            return UNKNOWN
        function = Function(found[0], _Globals(self, inner, found[1]), None, owner)
        if inner is not outer and not function.decorators:
            function.decorators = ["wrapped after its definition"]
        return function

    def _read(self, path: str, names: dict[str, Any]) -> None:
        self._definitions[path] = {}
        text = "".join(linecache.getlines(path, names))
        with suppress(SourceError):
            check_size(len(text), MAX_CODE_BYTES)
            source = self._parsed[path] = self._parsed.get(path) or SourceFile(path, text)
            self.files.append(source)
            for node, _ in source.definitions:
                if not isinstance(node, ast.ClassDef):
                    first_line = min(part.lineno for part in (node, *node.decorator_list))
                    self._definitions[path][node.name, first_line] = node, source


class _Namespace:
    """A Python module, or the hyperparameters."""

    def __init__(self, live: Live, names: Mapping[str, object]) -> None:
        self._live, self._names = live, names

    def lookup(self, name: str) -> Value:
        known = name in self._names and not self._live.may_change(name, self._names[name])
        return self._live.value(self._names[name]) if known else UNKNOWN


class _Globals:
    """The names that a live function sees."""

    def __init__(self, live: Live, function: FunctionType, source: SourceFile) -> None:
        self._live, self._function, self.source = live, function, source

    def lookup(self, name: str) -> Value:
        function = self._function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        try:
            thing = cells[name].cell_contents if name in cells else function.__globals__[name]
        except (KeyError, ValueError):
            return external(f"builtins.{name}") if hasattr(builtins, name) else UNKNOWN
        is_data = is_constant(thing) or type(thing) in (list, dict)
        if is_data and (name in self.source.rebound or self._live.may_change(name, thing)):
            return UNKNOWN
        return self._live.value(thing)

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        if isinstance(statement, ast.Import):
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            return self._live.value(sys.modules.get(name, UNKNOWN))
        module = None if statement.level else sys.modules.get(statement.module or "")
        return self._live.value(vars(module).get(alias.name, UNKNOWN)) if module else UNKNOWN

    def class_of(self, scope: object) -> None:
        """A class that a function defines is not known."""


class LiveClass(Class):
    """A live class. With an `instance`, which plays the part `kind`, its attributes count too."""

    def __init__(
        self, live: Live, python_type: type, instance: object = None, kind: ClassKind | None = None
    ) -> None:
        self.live, self.python_type, self.name = live, python_type, python_type.__name__
        self.kind = kind
        self.framework = live.framework if kind else home_made()
        # Lightning gives each callback the module's logging methods, in place of its own.
        is_given = kind is ClassKind.CALLBACK and self.framework is LIGHTNING
        self._given = self.framework.log if is_given else {}
        self._is_trainer = kind is ClassKind.MODULE and self.framework.is_home_made
        self._own_log = self.framework.log if self._is_trainer and not live.follows_log else {}
        self.attributes = _attributes_of(instance)
        for name in self._given:
            self.attributes.pop(name, None)
        logs = [base for base in python_type.__mro__ if "log" in vars(base)]
        # The mixin passes calls on to a base after it that has its own `log`.
        last_two = [base.__module__.partition(".")[0] for base in logs[-2:]]
        self.has_mixin = len(last_two) == 2 and last_two[0] == "hooklog"

    def member(self, name: str, after: Class | None = None) -> Value:
        bases = self.python_type.__mro__
        if isinstance(after, LiveClass) and after.python_type in bases:
            bases = bases[bases.index(after.python_type) + 1 :]
        base = next((base for base in bases if name in vars(base)), None)
        if base is None or name in self._given:
            # A hook that calls a logging method which its trainer lacks was given the logbook.
            if self._is_trainer and name in LOGBOOK.log and not after:
                return bound(LOGBOOK.log[name], LogbookValue())
            return MISSING
        if is_library(base):
            return self.framework.log.get(name, MISSING)
        member = self._defined_in(base, name)
        if name in self._own_log:  # which is judged where it is called, and not followed
            return LogMethod(positional(member.node.args)[1:] if type(member) is Function else [])
        return member

    def attribute(self, name: str) -> Value:
        held = self.attributes.get("_hparams" if name == "hparams" else name, MISSING)
        if held is MISSING:
            return MISSING
        is_hparams = name == "hparams" and isinstance(held, dict)
        value = _Namespace(self.live, held) if is_hparams else self.live.value(held)
        if type(value) is MetricValue:  # one that a hook replaces may have other keys afterwards
            return UNKNOWN if self.live.is_set_outside(name, "__init__", "setup") else value
        may_change = self.live.may_change(name, held) or "setattr" in self.live.calls("setattr")
        return UNKNOWN if may_change and type(value) not in (Instance, LogbookValue) else value

    @cached_property
    def callables(self) -> dict[str, object]:
        """The user's methods in force, and what is set on the instance in the place of one."""
        members: dict[str, object] = {}
        for base in reversed(self.python_type.__mro__):
            for name, raw in vars(base).items():
                members[name] = None if is_library(base) else _function_of(raw)
        for name, held in self.attributes.items():
            if hasattr(self.python_type, name):
                members[name] = held
        if self.live.follows_log:  # where `__init__` has put the trainer shows in the live objects
            members.pop("__init__", None)
        return {name: it for name, it in members.items() if callable(it) and not isclass(it)}

    def unread(self) -> list[str]:
        """The methods that have no source. Those that Python writes itself do not log."""
        names = [name for name in self.callables if name not in self.methods]
        return [name for name in names if name == "__init__" or not name.startswith("__")]

    @cached_property
    def methods(self) -> dict[str, Function]:  # type: ignore[override]
        members = {it: self.member(it) for it in self.callables if it not in self.attributes}
        return {name: member for name, member in members.items() if type(member) is Function}

    def _defined_in(self, base: type, name: str) -> Value:
        raw = vars(base)[name]
        function = _function_of(raw)
        if not isinstance(function, FunctionType):
            return UNKNOWN if self.live.may_change(name, raw) else self.live.value(raw)
        found = self.live.function(function, self.live.cls(base))
        if found is not UNKNOWN and raw is not function and not found.decorators:
            return UNKNOWN  # `x = property(get_x)` does not show in the source of `get_x`
        return found


def _metric(thing: Any) -> Value:
    if has_base(thing, "torchmetrics", "MetricCollection"):
        homes = [type(it).__module__.split(".")[:2] for it in thing.children()]
        plain = all(home in (["torchmetrics", it] for it in _SCALAR_METRICS) for home in homes)
        return MetricValue(tuple(thing.keys()), gives_numbers=plain)
    is_metric = hasattr(type(thing), "compute") and hasattr(type(thing), "reset")
    return MetricValue() if is_metric else UNKNOWN


def _attributes_of(instance: Any) -> dict[str, Any]:
    held = dict(getattr(instance, "__dict__", {}))
    if has_base(instance, "torch", "Module"):
        held |= held.get("_modules", {})
        held.pop("training", None)  # `train()` and `eval()` change it
    # DDP leaves `forward` on the instance, bound to what the class has anyway.
    return {
        name: it
        for name, it in held.items()
        if not (inspect.ismethod(it) and it.__func__ is getattr(type(instance), name, None))
    }


def _function_of(raw: object) -> Any:
    if isinstance(raw, property):
        return raw.fget
    return raw.__func__ if isinstance(raw, staticmethod | classmethod) else raw
