"""A class as its source defines it: its bases, its kind and its members."""

import ast
from functools import cache, cached_property

from hooklog._check import syntax
from hooklog._check.evaluator import values
from hooklog._check.evaluator.scope import Scope
from hooklog._check.evaluator.values import MISSING, UNKNOWN, Class, External, Function, Value
from hooklog._check.frameworks import (
    FRAMEWORKS,
    ClassKind,
    Framework,
    LogMethod,
    framework_of,
    home_made,
    kind_of,
)
from hooklog._check.policy import Settings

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
        self.place = self.source.place(self.node.lineno, self.node.col_offset)
        self._member = cache(self._find_member)
        self._attribute = cache(self._find_attribute)
        self.mro = self._find_mro(scope.outer)
        self.lineage = [base for base in self.mro if isinstance(base, SourceClass)]  # with source
        self.sources = {base.source for base in self.lineage}
        self._guard = self._own_guard(scope.outer)
        self._guarded = next((base for base in self.lineage if base._guard), None)
        self.kind, self.framework = self._identify()
        self.has_unknown_base = not all(map(self._is_known, self.mro))
        if _MIXIN in self.mro:  # it passes calls on to a base after it that has its own `log`
            later = self.mro[self.mro.index(_MIXIN) :]
            self.has_mixin = not any(it in later and it.defines("log") for it in self.lineage)

    def _find_mro(self, outer: Scope) -> list[Value]:
        """The class and its bases, in Python's order for all but contrived hierarchies."""
        order: list[Value] = []
        for node in self.node.bases:
            base = outer.visit(node)
            if isinstance(node, ast.IfExp) and base is UNKNOWN:  # as in `Base if found else object`
                base = outer.visit(node.body)
            if isinstance(base, SourceClass):
                order += base.mro
            else:
                order.append(base if isinstance(base, External) else UNKNOWN)
        order = list(dict.fromkeys(reversed(order)))[::-1]  # a shared base keeps its last place
        if len(order) > MAX_BASES:
            order[MAX_BASES // 2 : -MAX_BASES // 2] = [UNKNOWN]
        return [self, *order]

    def _own_guard(self, outer: Scope) -> values.Arguments | None:
        """The arguments of the `@guard(...)` on this very class, if it has one."""
        for call in self.node.decorator_list:
            if isinstance(call, ast.Call) and outer.reference(call.func) == _GUARD:
                return outer.arguments_of(call)
        return None

    def _identify(self) -> tuple[ClassKind | None, Framework]:
        if self._guarded and self._guarded._guard:
            log = self._guarded._guard.get(None, "log")
            return ClassKind.MODULE, home_made(values.known_text(log) or "log")
        names = [base.name for base in self.mro if isinstance(base, External)]
        for framework in FRAMEWORKS:
            if kind := _first({kind_of(it) for it in names if framework_of(it) is framework}):
                return kind, framework
        return _first(set(map(self.named_as, self.mro))), home_made(self._settings.log)

    def _is_known(self, base: Value) -> bool:
        if not isinstance(base, External):
            return base is not UNKNOWN
        is_inert = base.name.partition(".")[0] in _INERT
        return is_inert or framework_of(base.name) is self.framework or bool(self.named_as(base))

    @property
    def has_library_base(self) -> bool:
        """Whether a base lies outside the project and may log, even if the settings name it."""
        named = (it for it in self.mro if isinstance(it, External) and self.named_as(it))
        return self.has_unknown_base or any(named)

    def named_as(self, base: Value) -> ClassKind | None:
        """The kind that the settings give to this very class, apart from its bases."""
        if isinstance(base, SourceClass):
            return self._settings.kind_of(f"{base.source.path.removesuffix('.py')}.{base.name}")
        return self._settings.kind_of(base.name) if isinstance(base, External) else None

    def defines(self, name: str) -> bool:
        """Whether the body of this very class sets a name."""
        return name in self.scope.outline.bindings

    def registry(self) -> Value:
        """What `@guard(...)` or `hooklog_registry` names as its rules; MISSING if nothing does."""
        if self._guarded and self._guarded._guard:
            return self._guarded._guard.get(0, "registry")
        name = "hooklog_registry"
        is_set = self.attribute(name) is not MISSING or self.member(name) is not MISSING
        return self.on_instance(name) if is_set else MISSING

    @cached_property
    def _own_members(self) -> dict[str, Value]:
        return {name: values.force(self.scope.find(name)) for name in self.scope.outline.bindings}

    @cached_property
    def methods(self) -> dict[str, Function]:  # type: ignore[override]
        members: dict[str, Value] = {}
        for base in reversed(self.lineage):
            members.update(base._own_members)
        # A framework's base may hide its own hooks and logging methods in the bases after it.
        for name in members.keys() & {*self.framework.hooks, *self.framework.log}:
            members[name] = self.member(name)
        return {name: member for name, member in members.items() if type(member) is Function}

    def member(self, name: str, after: Class | None = None) -> Value:
        return self._member(name, after)

    def _find_member(self, name: str, after: Class | None) -> Value:
        framework, mro = self.framework, self.mro
        is_hook = name in framework.hooks and name not in framework.removed
        for base in mro[mro.index(after) + 1 :] if after in mro else mro:
            if name in framework.log and (log := self._log_at(base, name)):
                return log
            if isinstance(base, SourceClass) and base.defines(name):
                return base._trusted(name, base._own_members[name])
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

    def _trusted(self, name: str, value: Value) -> Value:
        """`value`, if an attribute that starts out so can be trusted to stay so."""
        if type(value) in (values.DictValue, tuple):
            is_trusted = values.truth(value) and not self.source.changes(name)
        elif type(value) in (str, values.Pattern):
            is_trusted = True
        elif values.is_constant(value) or type(value) is External:  # flags exist to be changed
            is_trusted = type(value) is bool and name.isupper()
        else:
            return value
        is_default = self.node.decorator_list and not name.isupper()  # as in a dataclass
        return value if is_trusted and not is_default else UNKNOWN

    def attribute(self, name: str) -> Value:
        return self._attribute(name)

    def _find_attribute(self, name: str) -> Value:
        """An attribute is known if it is set once, by a plain statement of `__init__`."""
        stores = [
            (base, store)
            for base in self.lineage
            for store in base.source.stores_on_self.get((base.node, name), ())
        ]
        is_set_outside = any(name in source.stored_on_others for source in self.sources)
        if not stores:
            is_method = name in self.framework.log or name in self.methods
            return UNKNOWN if is_set_outside and not is_method else MISSING
        base, store = stores[0]
        method = store.parents[-1]
        is_in_init = method.name == "__init__" and store.statement in method.body
        if len(stores) > 1 or is_set_outside or not is_in_init:
            return UNKNOWN
        match store.statement:
            case ast.Assign([ast.Attribute(), *_], value) | ast.AnnAssign(
                _, _, ast.expr() as value
            ):
                return base._trusted(name, base.scope.inner(method).visit(value))
        return UNKNOWN


def _first(kinds: set[ClassKind | None]) -> ClassKind | None:
    return next((kind for kind in ClassKind if kind in kinds), None)


def _has_hook(base: Value, name: str) -> bool:
    framework = framework_of(base.name) if isinstance(base, External) else None
    return bool(framework and (kind := kind_of(base.name)) and framework.has_hook(kind, name))
