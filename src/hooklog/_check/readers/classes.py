"""A class as its source defines it: its bases, its kind and its members."""

import ast
from collections.abc import Iterable
from functools import cache, cached_property

from hooklog._check import syntax
from hooklog._check.evaluator import values
from hooklog._check.evaluator.values import MISSING, UNKNOWN, Class, External, Function, Value
from hooklog._check.frameworks import (
    FRAMEWORKS,
    ClassKind,
    LogMethod,
    framework_of,
    home_made,
    kind_of,
)
from hooklog._check.readers.scope import Scope, likeliest, unless_changed
from hooklog._check.settings import Settings
from hooklog._check.source import Store

MAX_BASES = 60  # past this, those in the middle count as unknown

# The classes of these packages neither log nor call hooks.
_INERT = {"abc", "builtins", "hooklog", "huggingface_hub", "torch", "typing", "typing_extensions"}
_GUARD = External("hooklog.guard")
_MIXIN = External("hooklog.adapters.lightning.HookLogMixin")


class SourceClass(Class):
    """The class whose body is `scope`. `settings` name the bases of home-made trainers."""

    def __init__(self, scope: Scope, settings: Settings) -> None:
        assert scope.outer is not None
        self.scope, self.node, self.source = scope, scope.node, scope.source
        self.name, self._settings = self.node.name, settings
        self._head = scope.outer.evaluator(self.node)
        self._stores = self.source.stores_in[self.node]
        self._member = cache(self._find_member)
        self._attribute = cache(self._find_attribute)
        self.mro = self._find_mro()
        self.lineage = [base for base in self.mro if isinstance(base, SourceClass)]  # with source
        self.sources = {base.source for base in self.lineage}
        self._guard = self._guard_arguments()
        self._guarded = next((base for base in self.lineage if base._guard is not None), None)
        self._identify()
        self.has_unknown_base = not all(map(self._is_known, self.mro))
        self.has_mixin = self._logs_through_mixin()

    def _logs_through_mixin(self) -> bool:
        """The mixin passes calls on to a base after it that has its own `log`."""
        if _MIXIN not in self.mro:
            return False
        later = [it for it in self.mro[self.mro.index(_MIXIN) :] if isinstance(it, SourceClass)]
        return not any("log" in base.scope.bindings for base in later)

    @property
    def has_library_base(self) -> bool:
        """Whether a base lies outside the project and may log, even if the settings name it."""
        named = (it for it in self.mro if isinstance(it, External) and self.named_as(it))
        return self.has_unknown_base or any(named)

    def _find_mro(self) -> list[Value]:
        """The class and its bases, in Python's order for all but contrived hierarchies."""
        order: list[Value] = []
        for base in map(self._base, self.node.bases):
            if isinstance(base, SourceClass):
                order += base.mro
            else:
                order.append(base if isinstance(base, External) else UNKNOWN)
        order = list(dict.fromkeys(reversed(order)))[::-1]  # a shared base keeps its last place
        if len(order) > MAX_BASES:
            order[MAX_BASES // 2 : -MAX_BASES // 2] = [UNKNOWN]
        return [self, *order]

    def _base(self, node: ast.expr) -> Value:
        if isinstance(node, ast.IfExp) and values.truth(self._head.visit(node.test)) is None:
            return likeliest([self._base(node.body), self._base(node.orelse)])
        return self._head.visit(node)

    def _guard_arguments(self) -> dict[str | None, ast.expr] | None:
        """The arguments of the `@guard(...)` on this very class by name, if it has one."""
        for call in self.node.decorator_list:
            if isinstance(call, ast.Call) and self._head.visit(call.func) == _GUARD:
                given = {word.arg: word.value for word in call.keywords}
                return {"registry": call.args[0], **given} if call.args else given
        return None

    def _guard_argument(self, name: str) -> Value:
        node = (self._guard or {}).get(name)
        return self._head.visit(node) if node else UNKNOWN

    def _identify(self) -> None:
        """Set `kind` and `framework`."""
        if self._guarded:
            log = self._guarded._guard_argument("log")
            self.kind = ClassKind.MODULE
            self.framework = home_made(log if type(log) is str else "log")
            return
        names = [base.name for base in self.mro if isinstance(base, External)]
        for framework in FRAMEWORKS:
            if kind := _first(kind_of(it) for it in names if framework_of(it) is framework):
                self.kind, self.framework = kind, framework
                return
        self.kind = _first(map(self.named_as, self.mro))
        self.framework = home_made(self._settings.log)

    def _is_known(self, base: Value) -> bool:
        if not isinstance(base, External):
            return base is not UNKNOWN
        is_inert = base.name.partition(".")[0] in _INERT
        return is_inert or framework_of(base.name) is self.framework or bool(self.named_as(base))

    def named_as(self, base: Value) -> ClassKind | None:
        """The kind that the settings give to this very class, apart from its bases."""
        if isinstance(base, SourceClass):
            return self._settings.kind_of(f"{base.source.path.removesuffix('.py')}.{base.name}")
        return self._settings.kind_of(base.name) if isinstance(base, External) else None

    def registry(self) -> Value:
        """What `@guard(...)` or `hooklog_registry` names as its rules; MISSING if nothing does."""
        if self._guarded:
            return self._guarded._guard_argument("registry")
        held = self.attribute("hooklog_registry")
        return self.member("hooklog_registry") if held is MISSING else held

    def member(self, name: str, after: Class | None = None) -> Value:
        return values.fresh(self._member(name, after))

    def _find_member(self, name: str, after: Class | None) -> Value:
        framework, mro = self.framework, self.mro
        is_hook = name in framework.hooks and name not in framework.removed
        if after in mro:
            mro = mro[mro.index(after) + 1 :]
        for base in mro:
            if name in framework.log and (log := self._log_at(base, name)):
                return log
            if isinstance(base, SourceClass) and name in base.scope.bindings:
                return base._settled(name, values.force(base.scope.find(name)))
            if is_hook and _has_hook(base, name):
                break  # the framework's own hides that of a later base
        return MISSING

    def _log_at(self, base: Value, name: str) -> LogMethod | None:
        """The framework's logging method, if the search for `name` ends at `base`."""
        if self.framework.is_home_made:
            return self._home_made_log_at(base, name) if self.kind is ClassKind.MODULE else None
        if self.kind is ClassKind.DATA_MODULE:  # it has none, but a call is meant for one
            is_there = base is self.mro[-1] and not self.has_unknown_base
        else:
            is_there = isinstance(base, External) and kind_of(base.name) is ClassKind.MODULE
        return self.framework.log[name] if is_there else None

    def _home_made_log_at(self, base: Value, name: str) -> LogMethod | None:
        found = (it.scope.find(name) for it in getattr(base, "lineage", ()))
        specs = (syntax.positional(it.node.args) for it in found if isinstance(it, Function))
        log = LogMethod(next(specs, [])[1:])
        # The guard wraps each override that takes the levels, so such a one is no detour.
        if self._guarded:
            return log if base is self._guarded or "on_step" in log.positional else None
        named = (it for it in self.lineage if self.named_as(it) is ClassKind.MODULE)
        return log if base is next(named, self.mro[-1]) else None

    def _settled(self, name: str, value: Value) -> Value:
        """`value`, if an attribute that starts out so can be trusted to stay so."""
        if type(value) in (str, values.Pattern, values.DictValue, tuple):
            is_default = self.node.decorator_list and not name.isupper()  # as in a dataclass
            return UNKNOWN if is_default else unless_changed(value, name, self.source)
        if values.is_constant(value) or type(value) is External:  # flags exist to be changed
            return value if type(value) is bool and name.isupper() else UNKNOWN
        return value

    def attribute(self, name: str) -> Value:
        return values.fresh(self._attribute(name))

    def _find_attribute(self, name: str) -> Value:
        own = [(base, store) for base in self.lineage for store in base._stores.get(name, ())]
        is_set_outside = any(name in source.stored_on_others for source in self.sources)
        if not own:
            is_method = name in self.framework.log or name in self.methods()
            return UNKNOWN if is_set_outside and not is_method else MISSING
        base, store = own[0]
        return UNKNOWN if len(own) > 1 or is_set_outside else base._initial_value(name, store)

    def _initial_value(self, name: str, store: Store) -> Value:
        """The value of an attribute that is set once, if that is done plainly in `__init__`."""
        node = store.statement
        method = store.parents[-1]
        match node:
            case ast.Assign([ast.Attribute(), *_], value) | ast.AnnAssign(_, _, value) if value:
                if method.name == "__init__" and node in method.body:
                    evaluator = self.scope.inner(method).evaluator(node)
                    return self._settled(name, evaluator.visit(value))
        return UNKNOWN

    def methods(self) -> dict[str, Function]:
        return self._methods

    @cached_property
    def _methods(self) -> dict[str, Function]:
        names = dict.fromkeys(name for base in self.lineage for name in base.scope.bindings)
        members = {name: self._member(name, None) for name in names}
        return {name: member for name, member in members.items() if type(member) is Function}


def _first(kinds: Iterable[ClassKind | None]) -> ClassKind | None:
    found = set(kinds)
    return next((kind for kind in ClassKind if kind in found), None)


def _has_hook(base: Value, name: str) -> bool:
    framework = framework_of(base.name) if isinstance(base, External) else None
    return bool(framework and (kind := kind_of(base.name)) and framework.has_hook(kind, name))
