"""A class as its source defines it: its bases, its kind and its members."""

import ast
from collections.abc import Iterable
from functools import cached_property

from hooklog._check.evaluator.values import (
    MISSING,
    UNKNOWN,
    Bound,
    Class,
    DictValue,
    External,
    Flag,
    Function,
    Lazy,
    LogbookValue,
    Pattern,
    RegistryValue,
    Value,
    force,
    fresh,
    truth,
)
from hooklog._check.frameworks import (
    FRAMEWORKS,
    ClassKind,
    Framework,
    LogMethod,
    framework_of,
    home_made,
    kind_of,
)
from hooklog._check.readers.scope import Scope, likeliest
from hooklog._check.settings import Settings
from hooklog._check.source import SourceFile, Store

MAX_BASES = 60  # past this, those in the middle count as unknown

# The classes of these packages neither log nor call hooks.
_INERT = {"abc", "builtins", "hooklog", "huggingface_hub", "torch", "typing", "typing_extensions"}
_GUARD = External("hooklog.guard")
_SIMPLE = (ast.Constant, ast.JoinedStr, ast.Name, ast.Dict, ast.Tuple, ast.List, ast.Call)


class SourceClass(Class):
    """The class whose body is `scope`. `settings` name the bases of home-made trainers."""

    def __init__(self, scope: Scope, settings: Settings) -> None:
        assert scope.outer is not None and isinstance(scope.node, ast.ClassDef)
        self.scope, self.node, self.source = scope, scope.node, scope.source
        self.name, self._settings = self.node.name, settings
        self._head = scope.outer.evaluator(self.node)
        self._stores = self.source.stores_on_self.get(self.node, {})
        self._members: dict[tuple[str, Class | None], Value] = {}
        self._mro: list[Value] | None = None
        self._attributes: dict[str, Value] = {}

    @property
    def mro(self) -> list[Value]:
        """The class and its bases, in Python's order for all but contrived hierarchies."""
        if self._mro is None:
            self._mro = [self]  # for bases that go round in a circle
            order: list[Value] = []
            for base in map(self._base, self.node.bases):
                if isinstance(base, SourceClass):
                    order += base.mro
                else:
                    order.append(base if isinstance(base, External) else UNKNOWN)
            order = [base for base in dict.fromkeys(reversed(order)) if base is not self][::-1]
            if len(order) > MAX_BASES:
                order[MAX_BASES // 2 : -MAX_BASES // 2] = [UNKNOWN]
            self._mro = [self, *order]
        return self._mro

    def _base(self, node: ast.expr) -> Value:
        if isinstance(node, ast.IfExp) and truth(self._head.value(node.test)) is None:
            return likeliest([self._base(node.body), self._base(node.orelse)])
        return self._head.value(node)

    @cached_property
    def lineage(self) -> list["SourceClass"]:
        """The class, and those of its bases that have source."""
        return [base for base in self.mro if isinstance(base, SourceClass)]

    @cached_property
    def sources(self) -> list[SourceFile]:
        """The files of its lineage."""
        return list(dict.fromkeys(base.source for base in self.lineage))

    @cached_property
    def has_unknown_base(self) -> bool:
        return not all(map(self._is_known, self.mro))

    def _is_known(self, base: Value) -> bool:
        if not isinstance(base, External):
            return base is not UNKNOWN
        is_inert = base.name.partition(".")[0] in _INERT
        return is_inert or framework_of(base.name) is self.framework or bool(self.named_as(base))

    @property
    def kind(self) -> ClassKind | None:
        return self._identity[0]

    @property
    def framework(self) -> Framework:
        return self._identity[1]

    @cached_property
    def _identity(self) -> tuple[ClassKind | None, Framework]:
        if self._guard:
            name = self._guard_argument("log", None)
            return ClassKind.MODULE, home_made(name if type(name) is str else "log")
        names = [base.name for base in self.mro if isinstance(base, External)]
        for framework in FRAMEWORKS:
            if kind := _first(kind_of(it) for it in names if framework_of(it) is framework):
                return kind, framework
        return _first(map(self.named_as, self.mro)), home_made(self._settings.log)

    def named_as(self, base: Value) -> ClassKind | None:
        """The kind that the settings give to this very class, apart from its bases."""
        if isinstance(base, SourceClass):
            return self._settings.kind_of(base.name, base.source.path)
        return self._settings.kind_of(base.name) if isinstance(base, External) else None

    @cached_property
    def _guard(self) -> tuple["SourceClass", ast.Call] | None:
        """The nearest class with hooklog's `@guard`, and that call."""
        for base in self.lineage:
            for call in base.node.decorator_list:
                if isinstance(call, ast.Call) and base._head.lazy(call.func) == _GUARD:
                    return base, call
        return None

    def _guard_argument(self, name: str, position: int | None) -> Value:
        assert self._guard is not None
        base, call = self._guard
        given = [word.value for word in call.keywords if word.arg == name]
        given += [arg for index, arg in enumerate(call.args) if index == position]
        return base._head.value(given[0]) if given else UNKNOWN

    def registry(self) -> Value:
        """What `@guard(...)` or `hooklog_registry` names as its rules; MISSING if nothing does."""
        if self._guard:
            return self._guard_argument("registry", 0)
        held = self.attribute("hooklog_registry")
        return force(self.member("hooklog_registry") if held is MISSING else held)

    def member(self, name: str, after: Class | None = None) -> Value:
        if (name, after) not in self._members:
            self._members[name, after] = self._member(name, after)
        return fresh(self._members[name, after])

    def _member(self, name: str, after: Class | None) -> Value:
        mro, is_log = self.mro, name in self.framework.log
        for base in mro[mro.index(after) + 1 :] if after in mro else mro:
            if is_log and (log := self._log_at(base, name)):
                return log
            if isinstance(base, SourceClass) and name in base.scope.bindings:
                return base._settled(name, base.scope.find(name))
            if isinstance(base, External) and self._has_own_hook(base, name):
                break  # the framework's own hides that of a later base
        return MISSING

    def _has_own_hook(self, base: External, name: str) -> bool:
        framework, kind = self.framework, kind_of(base.name)
        is_hook = name in framework.hooks and name not in framework.removed
        return is_hook and kind is not None and framework.has_hook(kind, name)

    def _log_at(self, base: Value, name: str) -> LogMethod | None:
        """The framework's logging method, if the search for `name` ends at `base`."""
        if not self.framework.preset:
            return self._home_made_log_at(base, name) if self.kind is ClassKind.MODULE else None
        if self.kind is ClassKind.DATA_MODULE:  # it has none, but a call is meant for one
            is_last = base is self.mro[-1] and not self.has_unknown_base
            return self.framework.log[name] if is_last else None
        is_module = isinstance(base, External) and kind_of(base.name) is ClassKind.MODULE
        return self.framework.log[name] if is_module else None

    def _home_made_log_at(self, base: Value, name: str) -> LogMethod | None:
        log = LogMethod(_parameters(base, name))
        # The guard wraps each override that takes the levels, so such a one is no detour.
        if self._guard:
            return log if base is self._guard[0] or "on_step" in log.positional else None
        named = [it for it in self.lineage if self.named_as(it) is ClassKind.MODULE]
        return log if base is [*named, self.mro[-1]][0] else None

    def _settled(self, name: str, value: Value) -> Value:
        """`value`, if an attribute that starts out so can be trusted to stay so."""
        if type(value) is Lazy:
            return Lazy(lambda: self._settled(name, force(value)))
        if isinstance(value, Function | Class | Bound | LogMethod | LogbookValue | RegistryValue):
            return value
        if self.node.decorator_list and not name.isupper():  # the default of a dataclass
            return UNKNOWN
        return self._settled_data(name, value)

    def _settled_data(self, name: str, value: Value) -> Value:
        if type(value) is bool:
            return value if name.isupper() else Flag(value)
        if type(value) in (DictValue, tuple):
            return value if truth(value) and not self.source.changes(name) else UNKNOWN
        return value if type(value) in (str, Pattern) else UNKNOWN

    def attribute(self, name: str) -> Value:
        if name not in self._attributes:
            self._attributes[name] = self._attribute(name)
        return fresh(self._attributes[name])

    def _attribute(self, name: str) -> Value:
        own = [(it, store) for it in self.lineage for store in it._stores.get(name, ())]
        is_set_outside = any(name in source.stored_on_others for source in self.sources)
        if not own:
            return UNKNOWN if is_set_outside and not self._is_method(name) else MISSING
        if len(own) > 1 or is_set_outside:
            return UNKNOWN
        owner, store = own[0]
        return owner._initial_value(name, store)

    def _is_method(self, name: str) -> bool:
        return name in self.framework.log or isinstance(self.member(name), Function)

    def _initial_value(self, name: str, store: Store) -> Value:
        """The value of an attribute that is set once, if that is done plainly in `__init__`."""
        statement, method = store.statement, store.parents[-1]
        match statement:
            case ast.Assign([ast.Attribute(), *_], value) | ast.AnnAssign(value=value):
                is_plain = method.name == "__init__" and statement in method.body
                if is_plain and isinstance(value, _SIMPLE):
                    evaluator = self.scope.inner(method).evaluator(statement)
                    return self._settled(name, evaluator.lazy(value))
        return UNKNOWN

    def methods(self) -> dict[str, Function]:
        return self._methods

    @cached_property
    def _methods(self) -> dict[str, Function]:
        names = dict.fromkeys(name for base in self.lineage for name in base.scope.bindings)
        members = {name: self.member(name) for name in names}
        return {name: member for name, member in members.items() if type(member) is Function}

    def names_added_to(self, base: "SourceClass") -> set[str]:
        """The members and attributes that may have other values here than in `base`."""
        added = [cls for cls in self.lineage if cls not in base.lineage]
        names = {name for cls in added for name in (*cls.scope.bindings, *cls._stores)}
        for source in {*self.sources} - {*base.sources}:
            names |= source.stored_on_others
        return names


def _first(kinds: Iterable[ClassKind | None]) -> ClassKind | None:
    found = set(kinds)
    return next((kind for kind in ClassKind if kind in found), None)


def _parameters(cls: Value, method: str) -> list[str]:
    """The positional parameters of a class's method after `self`, if it has source."""
    lineage = cls.lineage if isinstance(cls, SourceClass) else []
    found = [base.scope.find(method) for base in lineage if method in base.scope.bindings]
    if not found or not isinstance(found[0], Function):
        return []
    return [param.arg for param in (*found[0].node.args.posonlyargs, *found[0].node.args.args)][1:]
