"""The names that a file, a class body or a function defines, worked out on demand."""

import ast
import builtins
import sys
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Any

from hooklog._check import syntax
from hooklog._check.evaluator import values
from hooklog._check.evaluator.expressions import Evaluator
from hooklog._check.evaluator.values import MISSING, UNKNOWN, Class, External, Value
from hooklog._check.frameworks import framework_of
from hooklog._check.source import SourceFile

if TYPE_CHECKING:
    from hooklog._check.readers.classes import SourceClass
    from hooklog._check.readers.program import Program


class Scope:
    """One file, class body or function. `node` is its tree, and `outer` what holds it."""

    def __init__(
        self, program: "Program", source: SourceFile, node: Any, outer: "Scope | None" = None
    ) -> None:
        self.program, self.source, self.node, self.outer = program, source, node, outer
        self.imported = partial(program.imported, source.path)
        self.parameters = syntax.annotations(node.args) if isinstance(node, syntax.Def) else {}
        self._unconditional = set(node.body)
        self._values: dict[tuple[str, int], Value] = {}
        self._right_sides: dict[ast.expr, Value] = {}
        self._inner: dict[ast.stmt, Scope] = {}

    def inner(self, *nodes: ast.stmt) -> "Scope":
        """The scope of the last of these nested definitions."""
        scope = self
        for node in nodes:
            if node not in scope._inner:
                scope._inner[node] = Scope(self.program, self.source, node, scope)
            scope = scope._inner[node]
        return scope

    @cached_property
    def cls(self) -> "SourceClass | None":
        """The class, if this is the body of one."""
        self.cls = None  # until it is made, for bases that go round in a circle
        return self.program.class_of(self) if isinstance(self.node, ast.ClassDef) else None

    @property
    def around(self) -> "Scope":
        """Where a function that is defined here finds its names: never in a class body."""
        return self.outer.around if self.outer and isinstance(self.node, ast.ClassDef) else self

    @cached_property
    def bindings(self) -> dict[str, list[Any]]:
        """The statements that set each name."""
        found = defaultdict(list)
        for node in syntax.statements(self.node.body):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [syntax.bound_name(alias) for alias in node.names]
            elif isinstance(node, syntax.Definition):
                names = [node.name]
            else:
                names = [it.id for it in syntax.targets(node) if isinstance(it, ast.Name)]
            for name in names:
                found[name].append(node)
        return dict(found)

    def function(self, node: Any) -> values.Function:
        """The function that a `def` in this scope makes."""
        is_conditional = node not in self._unconditional
        return values.Function(node, self.source, self.around, self.cls, is_conditional)

    def evaluator(self, node: ast.stmt | ast.expr) -> Evaluator:
        """An evaluator for an expression that runs when the scope's body gets to `node`."""
        return Evaluator(_Above(self, node.lineno))

    def value(self, node: ast.expr) -> Value:
        """The value of an expression anywhere in this file."""
        return self.inner(*self.source.around(node.lineno)).evaluator(node).visit(node)

    def lookup(self, name: str, before: int = sys.maxsize) -> Value:
        """The value of a name here or further out, as it is above line `before`."""
        if (found := self.find(name, before)) is not MISSING:
            return found
        if self.outer:
            return self.outer.around.lookup(name)
        return External(f"builtins.{name}") if hasattr(builtins, name) else UNKNOWN

    def find(self, name: str, before: int = sys.maxsize) -> Value:
        """What this very scope has bound `name` to, above line `before`; else MISSING."""
        if (name, before) not in self._values:
            self._values[name, before] = MISSING  # for imports that go round in a circle
            self._values[name, before] = self._find(name, before)
        return values.fresh(self._values[name, before])

    def _find(self, name: str, before: int) -> Value:
        if name in self.parameters:
            return self._annotated(self.parameters[name])
        nodes = self.bindings.get(name, [])
        end = bisect_left(nodes, before, key=lambda node: node.lineno)
        if not end:
            return self._starred(name)
        # The last statement that is sure to run counts, and so may those after it.
        last = end - 1
        while last > 0 and nodes[last] not in self._unconditional:
            last -= 1
        if end - last > 1:
            return likeliest([self._bound_by(node, name) for node in nodes[last:end]])
        return self._bound_by(nodes[last], name)

    def _annotated(self, annotation: ast.expr | None) -> Value:
        # Other annotations are not worth parsing a file for.
        if annotation and self.outer and syntax.last_name(annotation) == "Logbook":
            cls = self.outer.evaluator(annotation).visit(annotation)
            return values.LogbookValue() if cls == values.LOGBOOK_CLASS else UNKNOWN
        return UNKNOWN

    def _bound_by(self, node: ast.stmt, name: str) -> Value:
        if isinstance(node, ast.Import | ast.ImportFrom):
            return self.imported(node, next(a for a in node.names if syntax.bound_name(a) == name))
        if isinstance(node, ast.ClassDef):
            return self.inner(node).cls
        if isinstance(node, syntax.Def):
            return self.function(node)
        if isinstance(node, ast.With) and len(self.bindings[name]) == 1:
            for item in node.items:
                if getattr(item.optional_vars, "id", None) == name:
                    manager = self.evaluator(node).visit(item.context_expr)
                    return manager if type(manager) is values.LogbookValue else UNKNOWN
        if isinstance(node, ast.Assign | ast.AnnAssign):
            return self._assigned(node, name)
        return UNKNOWN

    def _assigned(self, node: Any, name: str) -> Value:
        """The value that `node` assigns to a name, if it can be trusted to stay so."""
        evaluator = self.evaluator(node)
        # Worked out once, so that all who use a registry see what is registered with it.
        if node.value not in self._right_sides:
            self._right_sides[node.value] = evaluator.visit(node.value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            evaluator.assign(target, self._right_sides[node.value])
        value = evaluator.locals.get(name, UNKNOWN)
        if isinstance(value, Class | External):
            return value
        if name in self.source.rebound or node is not self.bindings[name][0]:
            return UNKNOWN
        if type(value) is values.RegistryValue:
            self._register_hooks(name, value)
        return unless_changed(value, name, self.source)

    def _register_hooks(self, name: str, registry: values.RegistryValue) -> None:
        plain = {getattr(node, "value", None) for node in self._unconditional}
        for call in self.source.calls("register"):
            if syntax.dotted(call.func) == f"{name}.register":
                evaluator = self.evaluator(call)
                evaluator.locals[name] = registry
                evaluator.visit(call)
                registry.rules = registry.rules if call in plain else None

    def _starred(self, name: str) -> Value:
        if hasattr(builtins, name):
            return MISSING
        for node in reversed(self.bindings.get("*", ())):
            if (found := self.program.starred(self.source.path, node, name)) is not MISSING:
                return found
        return MISSING


class _Above:
    """A scope as it is before one of its lines."""

    def __init__(self, scope: Scope, line: int) -> None:
        self.source, self.imported = scope.source, scope.imported
        self.lookup = partial(scope.lookup, before=line)


def unless_changed(value: Value, name: str, source: SourceFile) -> Value:
    """`value`, but UNKNOWN for a list or a dict that is yet to be filled, or may be changed."""
    is_container = type(value) in (values.DictValue, tuple)
    return UNKNOWN if is_container and (not values.truth(value) or source.changes(name)) else value


def likeliest(choices: list[Value]) -> Value:
    """The value of a name that is set in several ways, as by `try: import ... except: ...`."""
    choices = list(map(values.force, choices))
    preferred = [it for it in choices if _is_of_a_framework(it)]
    preferred += [it for it in choices if isinstance(it, Class | External) or hasattr(it, "lookup")]
    return preferred[0] if preferred else reduce(values.join, choices)


def _is_of_a_framework(value: Value) -> bool:
    if isinstance(value, External):
        return framework_of(value.name) is not None
    return isinstance(value, Class) and value.kind is not None
