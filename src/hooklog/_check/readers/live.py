"""The classes of a running program, as the checker sees them: real bases, real attributes."""

import ast
import builtins
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from enum import Enum
from functools import cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from hooklog._check.evaluator.builtin import external
from hooklog._check.evaluator.expressions import MAX_ITEMS
from hooklog._check.evaluator.values import (
    MISSING,
    UNKNOWN,
    Bound,
    Class,
    DictValue,
    Function,
    Lazy,
    LogbookValue,
    MetricValue,
    RegistryValue,
    Value,
    is_constant,
    text_of,
)
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, ClassKind, Framework, LogMethod, home_made
from hooklog._check.place import Place
from hooklog._check.source import MAX_CODE_BYTES, SourceError, SourceFile, check_size
from hooklog._check.syntax import Def, dotted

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
    """Reads the source of live functions. It imports nothing, and runs none of their code."""

    def __init__(self) -> None:
        # The object that has the logging method, and its value wherever other objects hold it.
        self.module: tuple[object, Value] = (MISSING, UNKNOWN)
        self._sources: dict[str, SourceFile | None] = {}
        self._definitions: dict[tuple[str, str, int], Def] = {}
        self._changes: dict[tuple[int, str], bool] = {}
        self._functions: dict[tuple[FunctionType, Class | None], Value] = {}
        self._classes: dict[type, LiveClass] = {}

    def cls(self, python_type: type) -> "LiveClass":
        """A class as such, without an instance or a kind."""
        if python_type not in self._classes:
            self._classes[python_type] = LiveClass(self, python_type)
        return self._classes[python_type]

    @property
    def files(self) -> list[SourceFile]:
        """The files that were read so far."""
        return [source for source in self._sources.values() if source]

    def function(self, outer: FunctionType, owner: Class | None = None) -> Value:
        """A live function with its source; UNKNOWN if it has none."""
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

    def _source(self, function: FunctionType) -> SourceFile | None:
        path = function.__code__.co_filename
        if path not in self._sources:
            self._sources[path] = None
            text = "".join(linecache.getlines(path, function.__globals__))
            with suppress(SourceError):
                check_size(len(text), MAX_CODE_BYTES)
                source = self._sources[path] = SourceFile(path, text)
                for node, _ in source.definitions:
                    if not isinstance(node, ast.ClassDef):
                        first = min(part.lineno for part in (node, *node.decorator_list))
                        self._definitions[path, node.name, first] = node
        return self._sources[path]

    def value(self, thing: object, depth: int = 0) -> Value:
        """What the evaluator can know of a live object, which lies `depth` containers deep."""
        if isinstance(thing, Enum) and isinstance(thing, str):
            thing = thing.value
        if is_constant(thing):
            return text_of(thing) if type(thing) is str else thing
        if isinstance(thing, ModuleType | type | FunctionType | BuiltinFunctionType):
            return self._code(thing)
        if type(thing) in (tuple, list, dict):
            return self._container(thing, depth + 1) if depth < 2 else UNKNOWN
        return self.lasting_value(thing)

    def lasting_value(self, thing: Any) -> Value:
        """The value of an object that stays in its place through a run; else UNKNOWN."""
        if thing is self.module[0]:
            return self.module[1]
        if has_base(thing, "hooklog", "Logbook"):
            return LogbookValue(RegistryValue(copy(thing.validator.registry)))
        if has_base(thing, "torchmetrics", "MetricCollection"):
            homes = [type(it).__module__.split(".")[:2] for it in thing.children()]
            plain = all(home in (["torchmetrics", it] for it in _SCALAR_METRICS) for home in homes)
            return MetricValue(tuple(thing.keys()), gives_numbers=plain)
        is_metric = hasattr(type(thing), "compute") and hasattr(type(thing), "reset")
        return MetricValue() if is_metric else UNKNOWN

    def _code(self, thing: ModuleType | type | FunctionType | BuiltinFunctionType) -> Value:
        if isinstance(thing, ModuleType):
            return external(thing.__name__) if is_library(thing) else _Holder(self, vars(thing))
        if is_library(thing):
            return external(f"{thing.__module__}.{thing.__name__}")
        if isinstance(thing, type):
            return self.cls(thing)
        return Lazy(lambda: self.function(thing)) if type(thing) is FunctionType else UNKNOWN

    def _container(self, thing: Any, depth: int) -> Value:
        if not 0 < len(thing) <= MAX_ITEMS:
            return UNKNOWN
        if not isinstance(thing, dict):
            return tuple(self.value(item, depth) for item in thing)
        found = DictValue()
        for key, item in thing.items():
            found.put(self.value(key, 2), self.value(item, depth))
        return found

    def calls(self, *names: str) -> list[str]:
        """The calls by one of these names in the code that was read, each as `owner.name`."""
        return [dotted(call.func) for source in self.files for call in source.calls(*names)]

    def is_set_by(self, name: str) -> set[str]:
        """The functions, of the code that was read, that set an attribute of this name."""
        stores = [store for source in self.files for store in source.stores.get(name, ())]
        return {store.parents[-1].name for store in stores if store.parents}

    def may_change(self, name: str) -> bool:
        """Whether code that was read sets an attribute of this name after `__init__`."""
        key = len(self._sources), name  # a file that is read later may change the answer
        if key not in self._changes:
            is_mutated = any(source.changes(name) for source in self.files)
            self._changes[key] = is_mutated or bool(self.is_set_by(name) - {"__init__"})
        return self._changes[key]


class _Holder:
    """A module, or the hyperparameters."""

    def __init__(self, live: Live, names: Mapping[str, object]) -> None:
        self._live, self._names = live, names

    def lookup(self, name: str) -> Value:
        known = name in self._names and not self._live.may_change(name)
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
        if is_data and (name in self.source.rebound or self._live.may_change(name)):
            return UNKNOWN
        return self._live.value(thing)

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        if isinstance(statement, ast.Import):
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            return self._live.value(sys.modules.get(name, UNKNOWN))
        module = None if statement.level else sys.modules.get(statement.module or "")
        return self._live.value(vars(module).get(alias.name, UNKNOWN)) if module else UNKNOWN


class LiveClass(Class):
    """A live class. With an `instance`, its attributes count too.

    `kind` and `framework` say who calls its hooks; the default is a home-made trainer.
    """

    def __init__(
        self,
        live: Live,
        python_type: type,
        instance: object = None,
        kind: ClassKind | None = None,
        framework: Framework | None = None,
        *,
        follows_log: bool = False,
    ) -> None:
        self.live, self.python_type, self.name = live, python_type, python_type.__name__
        self.kind, self.framework = kind, framework or home_made()
        self._follows_log = follows_log
        self.attributes = _attributes_of(instance)
        # DDP leaves `forward` on the instance, bound to what the class has anyway.
        self._held: Mapping[str, object] = {
            name: held
            for name, held in getattr(instance, "__dict__", {}).items()
            if not (inspect.ismethod(held) and held.__func__ is getattr(python_type, name, None))
        }

    @property
    def place(self) -> Place:
        """Where the class stands, as far as its methods tell."""
        methods = self.methods().values()
        return next((it.source.place(it.node.lineno) for it in methods), Place(self.name))

    def _is_given_log(self, name: str) -> bool:
        """Whether `name` is the module's logging method, which the framework gives a callback."""
        is_given = self.kind is ClassKind.CALLBACK and self.framework.callbacks_get_log
        return is_given and name in self.framework.log

    def member(self, name: str, after: Class | None = None) -> Value:
        mro = self.python_type.__mro__
        start = after.python_type if isinstance(after, LiveClass) else None
        bases = mro[mro.index(start) + 1 :] if start in mro else mro
        base = next((base for base in bases if name in vars(base)), None)
        if base is None or self._is_given_log(name):
            return MISSING if after else self._of_logbook(name)
        if is_library(base):
            return self.framework.log.get(name, MISSING)
        member = self._defined_in(base, name)
        return member if self._follows_log else self._as_log(name, member)

    def _of_logbook(self, name: str) -> Value:
        """A hook that calls a logging method which its trainer lacks was given the logbook."""
        is_trainer = self.kind is ClassKind.MODULE and not self.framework.preset
        if is_trainer and name in LOGBOOK.log:
            return Bound(LOGBOOK.log[name], (LogbookValue(),))
        return MISSING

    def _defined_in(self, base: type, name: str) -> Value:
        raw = vars(base)[name]
        function = _function_of(raw)
        if function is None:
            return UNKNOWN if self.live.may_change(name) else self.live.value(raw)
        found = self.live.function(function, self.live.cls(base))
        is_as_written = found is UNKNOWN or raw is function or found.decorators
        return found if is_as_written else UNKNOWN

    def _as_log(self, name: str, member: Value) -> Value:
        """A home-made trainer's logging method is judged where it is called, and not followed."""
        if (
            self.kind is not ClassKind.MODULE
            or self.framework.preset
            or name not in self.framework.log
        ):
            return member
        spec = member.node.args if type(member) is Function else None
        return LogMethod([it.arg for it in (*spec.posonlyargs, *spec.args)][1:] if spec else [])

    def attribute(self, name: str) -> Value:
        held = self._held.get("_hparams" if name == "hparams" else name, MISSING)
        if (lasting := self._lasting(name)) is not UNKNOWN:
            return lasting
        if held is MISSING or self._is_given_log(name):
            return MISSING
        if self.live.may_change(name) or "setattr" in self.live.calls("setattr"):
            return UNKNOWN
        if name == "hparams" and isinstance(held, dict):
            return _Holder(self.live, held)
        return self.live.value(held)

    def _lasting(self, name: str) -> Value:
        found = self.live.lasting_value(self.attributes.get(name))
        # A metric that a hook replaces may have other keys afterwards.
        is_replaced = type(found) is MetricValue and self.live.is_set_by(name) - {
            "__init__",
            "setup",
        }
        return UNKNOWN if is_replaced else found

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
        for base in reversed(self.python_type.__mro__):
            for name in vars(base):
                found.pop(name, None)
            found |= {} if is_library(base) else _code_in(base)
        for name, held in self._held.items():
            if callable(held) and hasattr(self.python_type, name) and not self._is_given_log(name):
                found[name] = getattr(held, "__code__", None)
        if self._follows_log:  # where `__init__` has put the trainer shows in the live objects
            found.pop("__init__", None)
        return found

    def unread(self) -> dict[str, CodeType | None]:
        """The methods that have no source. Those that Python writes itself do not log."""
        read = self.methods()
        return {
            name: code
            for name, code in self.code.items()
            if name not in read and not (name.startswith("__") and name != "__init__")
        }


def _attributes_of(instance: Any) -> dict[str, object]:
    """A torch module keeps its submodules apart from its other attributes."""
    submodules = vars(instance).get("_modules", {}) if has_base(instance, "torch", "Module") else {}
    return {**getattr(instance, "__dict__", {}), **submodules}


def _code_in(base: type) -> dict[str, CodeType | None]:
    found = {}
    for name, raw in vars(base).items():
        if function := _function_of(raw):
            found[name] = getattr(inspect.unwrap(function), "__code__", None)
        elif callable(raw) and not isinstance(raw, type):
            found[name] = None
    return found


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
