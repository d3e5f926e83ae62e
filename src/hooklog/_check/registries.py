"""The registry that a class names in its own code: `@guard(registry)`, `hooklog_registry`."""

import ast
import os
from pathlib import Path

from hooklog._check.classes import SourceClass
from hooklog._check.program import Module, Scope
from hooklog._check.source import statements
from hooklog._check.values import External, Value, dotted, is_constant
from hooklog._core.errors import HookLogError
from hooklog._core.fileformat import normal_name
from hooklog._core.registry import Registry
from hooklog._core.rule import SHAPES, Rule

_MAX_HOPS = 10


class _Unreadable(Exception):
    """The registry is made in a way that only running the code would tell."""


def names_a_registry(cls: SourceClass) -> bool:
    name = "hooklog_registry"
    return cls.guard is not None or any(
        name in base.scope.bindings or name in base.source.stores for base in cls.lineage
    )


def registry_of(cls: SourceClass) -> Registry | None:
    """The rules of the class's own registry, if plain statements make it."""
    try:
        if cls.guard:
            base, call = cls.guard
            nodes = [*call.args, *(word.value for word in call.keywords if word.arg == "registry")]
            return _read(nodes[0], base.scope.outer or base.scope)
        if not any("hooklog_registry" in source.stores for source in cls.sources):
            scope = next(b.scope for b in cls.lineage if "hooklog_registry" in b.scope.bindings)
            return _named("hooklog_registry", scope, 0)
    except (_Unreadable, HookLogError, ValueError, TypeError, LookupError):
        pass
    return None


def _read(node: ast.expr, scope: Scope, hops: int = 0) -> Registry:
    if isinstance(node, ast.Name):
        return _named(node.id, scope, hops + 1)
    if not isinstance(node, ast.Call) or node.keywords:
        raise _Unreadable
    maker = _hooklog_name(node.func, scope)
    if maker == "Registry.preset":
        return Registry.preset(_constant(node.args[0], scope))
    if maker == "Registry.load":
        path = Path(os.path.dirname(scope.source.path), _constant(node.args[0], scope))
        if path.is_file():
            return Registry.load(path)
    if maker == "Registry" and not node.args:
        return Registry()
    if maker == "Registry" and isinstance(table := node.args[0], ast.Dict):
        pairs = zip(table.keys, table.values, strict=True)
        return Registry({_constant(key, scope): _rule(rule, scope) for key, rule in pairs})
    raise _Unreadable


def _named(name: str, start: Scope, hops: int) -> Registry:
    scope: Scope | None = start
    while scope and name not in scope.bindings:
        scope = scope.outer
    if scope is None or len(scope.bindings[name]) > 1 or hops > _MAX_HOPS:
        raise _Unreadable
    statement = scope.bindings[name][0][0]
    if isinstance(statement, ast.ImportFrom):
        module = scope.module(statement.module, statement.level)
        home = isinstance(module, Module) and module.path and scope.program.load(module.path)
        if not home:
            raise _Unreadable
        alias = next(alias for alias in statement.names if (alias.asname or alias.name) == name)
        registry = _named(alias.name, home, hops + 1)
    elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
        registry = _read(statement.value, scope, hops)
    else:
        raise _Unreadable
    calls = [getattr(node, "value", None) for node, nested in statements(scope.body) if not nested]
    calls = [c for c in calls if isinstance(c, ast.Call) and dotted(c.func) == f"{name}.register"]
    if len(calls) != scope.source.text.count(f"{name}.register("):
        raise _Unreadable
    for call in calls:
        assert call is not None
        registry.register(_constant(call.args[0], scope), _rule(call.args[1], scope), replace=True)
    return registry


def _hooklog_name(node: ast.expr, scope: Scope) -> str:
    value = scope.evaluator(node).value(node)
    return value.name.removeprefix("hooklog.") if isinstance(value, External) else ""


def _constant(node: ast.expr | None, scope: Scope) -> Value:
    if node is None:
        raise _Unreadable
    value = scope.evaluator(node).value(node)
    if not all(map(is_constant, value if type(value) is tuple else [value])):
        raise _Unreadable
    return value


def _rule(node: ast.expr, scope: Scope) -> Rule:
    if not isinstance(node, ast.Call):
        raise _Unreadable
    maker = _hooklog_name(node.func, scope)
    make = Rule if maker == "Rule" else SHAPES[normal_name(maker.removeprefix("Rule."))]
    options = {str(word.arg): _constant(word.value, scope) for word in node.keywords}
    return make(*(_constant(arg, scope) for arg in node.args), **options)
