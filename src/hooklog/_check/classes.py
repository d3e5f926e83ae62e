"""A class as its source defines it: its bases, its role and its members."""

import ast
import re
from functools import cached_property
from typing import TYPE_CHECKING

from hooklog._check import lightning
from hooklog._check.source import Source, Store
from hooklog._check.values import (
    MISSING,
    UNKNOWN,
    Bound,
    Class,
    External,
    Function,
    Link,
    Log,
    Role,
    Setting,
    Table,
    Text,
    Value,
    force,
    fresh,
    join,
    truth,
)

if TYPE_CHECKING:
    from hooklog._check.program import Scope

_INERT = (
    "abc.",
    "builtins.",
    "hooklog.",
    "huggingface_hub.",
    "torch.",
    "typing.",
    "typing_extensions.",
)
_GUARD = External("hooklog.guard")
_ATTRIBUTE = re.compile(r"\.(?<!torch\.)(\w+)")
_LET_GO = re.compile(r"(?:self|trainer)[,)\n]")
MAX_BASES = 60  # past this, those in the middle count as unknown


class SourceClass(Class):
    def __init__(self, scope: "Scope", node: ast.ClassDef) -> None:
        assert scope.outer is not None
        self.scope, self.node, self.name, self.source = scope, node, node.name, scope.source
        self._head = scope.outer.evaluator(node)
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
        return [base for base in self.mro if isinstance(base, SourceClass)]

    @cached_property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(base.source for base in self.lineage))

    @cached_property
    def has_unknown_base(self) -> bool:
        return not all(
            isinstance(base, SourceClass)
            or lightning.is_lightning(base)
            or self._role_of(base)
            or (isinstance(base, External) and base.name.startswith(_INERT))
            for base in self.mro
        )

    @cached_property
    def guard(self) -> tuple["SourceClass", ast.Call] | None:
        """The nearest class with hooklog's `@guard`, and that call."""
        for base in self.lineage:
            for call in base.node.decorator_list:
                if isinstance(call, ast.Call) and base._head.lazy(call.func) == _GUARD:
                    return base, call
        return None

    @cached_property
    def role(self) -> Role | None:
        roles = [self._role_of(base) for base in self.mro]
        if self.guard:
            return Role.OWN
        return next((role for role in Role if role in roles), None)

    def _role_of(self, base: Value) -> Role | None:
        settings = self.scope.program.settings
        if isinstance(base, External):
            return lightning.role_of(base.name) or settings.role_of(base.name)
        if isinstance(base, SourceClass) and (settings.bases or settings.callbacks):
            return settings.role_of(base.name, base.source.path)
        return None

    @cached_property
    def _own_log(self) -> tuple[str, "SourceClass | None"]:
        """For a home-made trainer: the name of its logging method, and the class that has it."""
        if self.guard:
            base, call = self.guard
            names = [base._head.value(word.value) for word in call.keywords if word.arg == "log"]
            return str(names[0]) if names else "log", base
        named = [base for base in self.lineage if self._role_of(base) is Role.OWN]
        return self.scope.program.settings.log, named[0] if named else None

    def member(self, name: str, after: Class | None = None) -> Value:
        mro = self.mro
        for base in mro[mro.index(after) + 1 :] if after in mro else mro:
            if self.role is Role.OWN and (log := self._own_log_at(base, name)):
                return log
            if isinstance(base, SourceClass):
                if name in base.scope.bindings:
                    return base._settled(name, base.scope.find(name))
            elif isinstance(base, External) and (role := lightning.role_of(base.name)):
                if name in lightning.LOGS and role is Role.MODULE:
                    return lightning.LOGS[name]
                ever, removed = lightning.history()
                if name in ever and name not in removed and lightning.calls(role, name):
                    return MISSING  # Lightning's own hides that of a later base
        if name in lightning.LOGS and self.role is Role.DATA and not self.has_unknown_base:
            return lightning.LOGS[name]
        return MISSING

    def _own_log_at(self, base: Value, name: str) -> Log | None:
        """A home-made trainer's logging method, if the search for `name` ends at `base`."""
        wanted, home = self._own_log
        if name != wanted:
            return None
        lineage = base.lineage if isinstance(base, SourceClass) else []
        found = [cls.scope.find(name) for cls in lineage if name in cls.scope.bindings]
        spec = found[0].node.args if found and isinstance(found[0], Function) else None
        log = Log(tuple(it.arg for it in [*spec.posonlyargs, *spec.args][1:]) if spec else ())
        # The guard wraps each override that takes the levels, so such a one is no detour.
        ends = base is (home or self.mro[-1]) or (self.guard and "on_step" in log.positions)
        return log if ends else None

    def _settled(self, name: str, value: Value) -> Value:
        """`value`, if an attribute that starts out so can be trusted to stay so."""
        if type(value) is Link:
            return Link(lambda: self._settled(name, force(value)))
        if isinstance(value, Function | Class | Bound | Log):
            return value
        if self.node.decorator_list and not name.isupper():  # the default of a dataclass
            return UNKNOWN
        if type(value) is bool:
            return value if name.isupper() else Setting(value)
        if type(value) in (Table, tuple):
            return value if truth(value) and not self.source.changes(name) else UNKNOWN
        return value if type(value) in (str, Text) else UNKNOWN

    def attribute(self, name: str) -> Value:
        if name not in self._attributes:
            self._attributes[name] = self._attribute(name)
        return fresh(self._attributes[name])

    def _attribute(self, name: str) -> Value:
        stores = [store for source in self.sources for store in source.stores.get(name, ())]
        if not stores:
            return MISSING
        owners: dict[ast.stmt, SourceClass] = {base.node: base for base in self.lineage}
        own = [store for store in stores if store.receiver == "self" and _owner(store) in owners]
        foreign = any(store.receiver != "self" for store in stores)
        if not own:
            is_method = name in lightning.LOGS or isinstance(self.member(name), Function | Log)
            return UNKNOWN if foreign and not is_method else MISSING
        statement, parents = own[0].statement, own[0].parents
        if (
            len(own) > 1
            or foreign
            or not isinstance(statement, ast.Assign | ast.AnnAssign)
            or parents[-1].name != "__init__"
            or statement not in parents[-1].body
            or isinstance(getattr(statement, "targets", [None])[0], ast.Tuple | ast.List)
            or not isinstance(statement.value, _SIMPLE)
        ):
            return UNKNOWN
        owner = owners[_owner(own[0])]
        evaluator = owner.scope.inner(parents[-1]).evaluator(statement)
        return owner._settled(name, evaluator.lazy(statement.value))

    def may_log(self, function: Function) -> bool:
        mine = self.role is Role.MODULE and function.owner in self.mro
        return not mine or function.name in self._loggers

    @cached_property
    def _loggers(self) -> set[str]:
        """The methods that log or hand the object on, and those that name such a method."""
        names = ["", *lightning.LOGS]
        methods = [method for base in self.lineage for method in base._mentions]
        callers: dict[str, list[str]] = {}
        for name, words in methods:
            for word in words:
                callers.setdefault(word, []).append(name)
        for name in names:  # grows while it is read
            names += callers.pop(name, ())
        return set(names)

    @cached_property
    def _mentions(self) -> list[tuple[str, set[str]]]:
        """For each member, the attributes in its text; "" if it lets an object go that can log."""
        found = []
        for name, bindings in self.scope.bindings.items():
            for node, _ in bindings:
                if isinstance(node, ast.FunctionDef):
                    lines = self.source.lines[node.body[0].lineno - 1 : node.end_lineno]
                    text = "\n".join(lines) + "\n"
                    words = {*_ATTRIBUTE.findall(text), *["forward"] * ("self(" in text)}
                    if _LET_GO.search(text):
                        words.add("")
                    found.append((name, words))
                else:  # another name for a method
                    found.append((name, set(re.findall(r"\w+", self.source.segment(node)))))
        return found

    def methods(self) -> dict[str, Function]:
        return self._methods

    @cached_property
    def _methods(self) -> dict[str, Function]:
        names = dict.fromkeys(name for base in self.lineage for name in base.scope.bindings)
        members = {name: self.member(name) for name in names}
        return {name: member for name, member in members.items() if type(member) is Function}


_SIMPLE = (ast.Constant, ast.JoinedStr, ast.Name, ast.Dict, ast.Tuple, ast.List, ast.Call)


def likeliest(values: list[Value]) -> Value:
    """Of a name that is set in several ways, as in `try: import ... except: Base = object`."""
    values = [force(value) for value in values]
    for value in values:
        if lightning.is_lightning(value) or (isinstance(value, Class) and value.role):
            return value
    kinds = [it for it in values if isinstance(it, Class | External) or hasattr(it, "lookup")]
    return kinds[0] if kinds else join(*values)


def _owner(store: Store) -> ast.stmt:
    classes = [node for node in store.parents if isinstance(node, ast.ClassDef)]
    return classes[-1] if classes else store.statement
