"""The names that a file, a class body or a function defines, worked out on demand."""

import ast
import builtins
import sys
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Protocol

from hooklog._check.evaluator.expressions import Evaluator
from hooklog._check.evaluator.values import (
    LOGBOOK_CLASS,
    MISSING,
    UNKNOWN,
    Class,
    DictValue,
    External,
    Function,
    Lazy,
    LogbookValue,
    RegistryValue,
    Value,
    force,
    fresh,
    join,
    truth,
)
from hooklog._check.frameworks import framework_of
from hooklog._check.source import Def, Definition, SourceFile, dotted, statements, targets


class Importer(Protocol):
    """What a scope needs from the program around it."""

    def imported(self, path: str, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        """The value that one name of an import statement gets, in the file at `path`."""

    def starred(self, path: str, node: ast.ImportFrom, name: str) -> Value:
        """The value that `from ... import *` gives `name`; else MISSING."""

    def class_of(self, scope: "Scope") -> Class:
        """The class whose body is `scope`."""


class Scope:
    """One file, class body or function. `node` is the definition, and `outer` what holds it."""

    def __init__(
        self,
        importer: Importer,
        source: SourceFile,
        body: Sequence[ast.stmt],
        outer: "Scope | None" = None,
        node: ast.stmt | None = None,
    ) -> None:
        self.importer, self.source, self.body = importer, source, body
        self.outer, self.node = outer, node
        self._values: dict[tuple[str, int], Value] = {}
        self._right_sides: dict[ast.stmt, Value] = {}
        self._inner: dict[ast.stmt, Scope] = {}

    def inner(self, *nodes: ast.stmt) -> "Scope":
        """The scope of the last of these nested definitions."""
        scope = self
        for node in nodes:
            if node not in scope._inner:
                body = getattr(node, "body", ())
                scope._inner[node] = Scope(self.importer, self.source, body, scope, node)
            scope = scope._inner[node]
        return scope

    @cached_property
    def cls(self) -> Class | None:
        """The class, if this is the body of one."""
        return self.importer.class_of(self) if isinstance(self.node, ast.ClassDef) else None

    @cached_property
    def around(self) -> "Scope":
        """Where a function that is defined here finds its names: never in a class body."""
        return self.outer.around if self.outer and self.cls else self

    @cached_property
    def bindings(self) -> dict[str, list[tuple[ast.stmt, bool]]]:
        """The statements that set each name, and whether each stands under an `if` or the like."""
        found: dict[str, list[tuple[ast.stmt, bool]]] = {}
        for item in statements(self.body):
            node = item[0]
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [_bound_name(alias) for alias in node.names]
            elif isinstance(node, Definition):
                names = [node.name]
            else:
                names = [target.id for target in targets(node) if isinstance(target, ast.Name)]
            for name in names:
                found.setdefault(name, []).append(item)
        return found

    @cached_property
    def parameters(self) -> dict[str, ast.expr | None]:
        """The parameters with their annotations, if this is a function."""
        spec: ast.arguments | None = getattr(self.node, "args", None)
        if spec is None:
            return {}
        params = (*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg)
        return {param.arg: param.annotation for param in params if param}

    def lookup(self, name: str, before: int = sys.maxsize) -> Value:
        """The value of a name here or further out, as it is above line `before`."""
        found = self.find(name, before)
        if found is not MISSING:
            return found
        if self.outer:
            return self.outer.around.lookup(name)
        return External(f"builtins.{name}") if hasattr(builtins, name) else UNKNOWN

    def find(self, name: str, before: int = sys.maxsize) -> Value:
        """What this very scope has bound `name` to, above line `before`; else MISSING."""
        if (name, before) not in self._values:
            self._values[name, before] = MISSING  # for imports that go round in a circle
            self._values[name, before] = self._find(name, before)
        return fresh(self._values[name, before])

    def _find(self, name: str, before: int) -> Value:
        if name in self.parameters:
            return self._parameter(self.parameters[name])
        found = self.bindings.get(name, [])
        end = bisect_left(found, before, key=lambda item: item[0].lineno)
        if not end:
            return self._starred(name)
        last = next((index for index in reversed(range(end)) if not found[index][1]), 0)
        values = [self.bound_by(*binding, name) for binding in found[last:end]]
        if len(values) > 1:
            return Lazy(partial(likeliest, values))
        if not isinstance(found[last][0], ast.Assign | ast.AnnAssign):
            return values[0]
        return self._variable(name, values[0], is_reassigned=last > 0)

    def _parameter(self, annotation: ast.expr | None) -> Value:
        # Other annotations are not worth parsing a file for.
        if annotation and self.outer and dotted(annotation).endswith("Logbook"):
            cls = self.outer.evaluator(annotation).value(annotation)
            return LogbookValue() if cls == LOGBOOK_CLASS else UNKNOWN
        return UNKNOWN

    def _variable(self, name: str, value: Value, is_reassigned: bool) -> Value:
        """The value that was assigned to a name, if it can be trusted to stay so."""
        if type(value) in (Lazy, External):
            return value
        if name in self.source.rebound or (is_reassigned and not isinstance(value, Class)):
            return UNKNOWN
        if type(value) is RegistryValue:
            self._register_hooks(name, value)
        is_container = type(value) in (DictValue, tuple)
        may_change = is_container and (not truth(value) or self.source.changes(name))
        return UNKNOWN if may_change else value

    def _register_hooks(self, name: str, registry: RegistryValue) -> None:
        plain = {getattr(node, "value", None) for node in self.body}
        for call in self.source.calls("register"):
            if dotted(call.func) == f"{name}.register":
                evaluator = self.evaluator(call)
                evaluator.locals[name] = registry
                evaluator.lazy(call)
                registry.rules = registry.rules if call in plain else None

    def bound_by(self, node: ast.stmt, is_nested: bool, name: str) -> Value:
        """The value that one of `bindings` gives to `name`."""
        if isinstance(node, ast.Import | ast.ImportFrom):
            return self.imported(node, next(a for a in node.names if _bound_name(a) == name))
        if isinstance(node, ast.ClassDef):
            return self.inner(node).cls
        if isinstance(node, Def):
            return Function(node, self.source, self.around, self.cls, is_nested)
        return (
            self._assigned(node, name) if isinstance(node, ast.Assign | ast.AnnAssign) else UNKNOWN
        )

    def _assigned(self, node: ast.Assign | ast.AnnAssign, name: str) -> Value:
        evaluator = self.evaluator(node)
        # Worked out once, so that all who use a registry see what is registered with it.
        if node not in self._right_sides:
            self._right_sides[node] = evaluator.lazy(node.value) if node.value else UNKNOWN
        value = self._right_sides[node]
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            evaluator.assign(target, value)
        return evaluator.locals.get(name, UNKNOWN)

    def _starred(self, name: str) -> Value:
        stars = () if hasattr(builtins, name) else self.bindings.get("*", ())
        for node, _ in reversed(stars):
            assert isinstance(node, ast.ImportFrom)
            if (found := self.importer.starred(self.source.path, node, name)) is not MISSING:
                return found
        return MISSING

    def evaluator(self, node: ast.stmt | ast.expr) -> Evaluator:
        """An evaluator for an expression that runs when the scope's body gets to `node`."""
        return Evaluator(_Above(self, node.lineno))

    def value(self, node: ast.expr) -> Value:
        """The value of an expression anywhere in this file."""
        return self.inner(*self.source.around(node.lineno)).evaluator(node).value(node)

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        """The value that one name of an import statement gets."""
        return self.importer.imported(self.source.path, statement, alias)


class _Above:
    """A scope as it is before one of its lines."""

    def __init__(self, scope: Scope, line: int) -> None:
        self.source, self.imported = scope.source, scope.imported
        self.lookup = partial(scope.lookup, before=line)


def likeliest(values: list[Value]) -> Value:
    """The value of a name that is set in several ways, as by `try: import ... except: ...`."""
    values = [force(value) for value in values]
    preferred = [it for it in values if _is_of_a_framework(it)]
    preferred += [it for it in values if isinstance(it, Class | External) or hasattr(it, "lookup")]
    return preferred[0] if preferred else join(*values)


def _is_of_a_framework(value: Value) -> bool:
    if isinstance(value, External):
        return framework_of(value.name) is not None
    return isinstance(value, Class) and value.kind is not None


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
