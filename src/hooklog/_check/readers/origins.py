"""Where the models and the callbacks that a script gives its trainer come from."""

import ast
import re
from collections.abc import Sequence
from functools import cache, cached_property

from hooklog._check.evaluator.values import (
    UNKNOWN,
    Bound,
    DictValue,
    External,
    Function,
    Value,
    force,
)
from hooklog._check.frameworks import LIGHTNING, framework_of
from hooklog._check.readers.program import Program
from hooklog._check.readers.scope import Scope
from hooklog._check.source import SourceFile, dotted, last_name, statements, targets

_ADDS = ("append", "extend", "insert", "update")
_SAME_OBJECT = re.compile(r".*\.(to|cuda|cpu|double|float|half|load_from_checkpoint)")
_LEAVES = (ast.Name, ast.Constant, ast.Load, ast.arguments, ast.ImportFrom)


class Origins:
    """Follows objects of one file back to their classes. Each method gives those, or UNKNOWN.

    A class, an object of it and a list of those are all one here, and order does not count.
    """

    def __init__(self, program: Program, file: Scope) -> None:
        self._program, self._file, self._index = program, file, cache(_Index)

    def models(self) -> list[Value]:
        """The classes of what the file passes to `fit`."""
        return self.classes(
            [it for call in self._file.source.calls("fit") for it in self._fitted(call)]
        )

    @cached_property
    def callbacks(self) -> list[Value]:
        """The classes in the file's lists of callbacks."""
        put = self._index(self._file.source).put
        return self.classes([it for name in put if name.endswith("callbacks") for it in put[name]])

    def classes(self, given: Sequence[Value]) -> list[Value]:
        """The classes of expressions of the file, or of the results of functions."""
        found, seen = [], set()
        work = [(thing, self._file) for thing in given]
        for thing, home in work:  # grows while it is read
            if isinstance(thing := force(thing), ast.expr):
                work += [] if thing in seen else [(it, home) for it in self._parts(thing, home)]
                seen.add(thing)
            elif (parts := self._contents(thing, home)) is not None:
                work += parts
            else:
                found.append(thing)
        return found

    def _contents(self, value: Value, home: Scope) -> list[tuple[Value, Scope]] | None:
        """What a function returns or a dict holds, each with its file; None for other values."""
        if type(value) is Function and isinstance(value.node, ast.FunctionDef):
            home = self._program.load(value.source.path) or home
            return [(result, home) for result in _results(value.node)]
        if type(value) is Bound and value.args:  # a class method
            return [(value.args[0], home)]
        return [(it, home) for it in value.items.values()] if type(value) is DictValue else None

    def _fitted(self, call: ast.Call) -> list[Value]:
        """The model of a `fit`, or another library's trainer, which may bring its own callbacks."""
        if not isinstance(call.func, ast.Attribute):
            return []
        if trainer := self._other_trainer(call.func.value):
            return [] if trainer.name.startswith("sklearn.") else [trainer]
        return call.args[:1] or [it.value for it in call.keywords if it.arg in ("model", None)]

    def _other_trainer(self, owner: ast.expr) -> External | None:
        for made in self._named(owner, self._file) if isinstance(owner, ast.Name) else [owner]:
            maker = self._file.value(made.func) if isinstance(made, ast.Call) else None
            if type(maker) is External and framework_of(maker.name) is not LIGHTNING:
                return maker
        return None

    def _parts(self, node: ast.expr, file: Scope) -> list[Value]:
        match node:
            case ast.Constant():
                return []
            case ast.List(parts) | ast.Tuple(parts) | ast.Dict(_, parts) | ast.BoolOp(_, parts):
                return parts
            case ast.BinOp(one, _, other) | ast.IfExp(_, one, other):
                return [one, other]
            case ast.Starred(inner) | ast.Subscript(inner):
                return [inner]
            case ast.Call():
                return _parts_of_call(node)
            case ast.Name(name):
                put = self._index(file.source).put if file.source.changes(name) else {}
                return [*self._named(node, file), *put.get(name, ())]
            case ast.Attribute(ast.Name("self")):
                return self._index(file.source).put.get(dotted(node), [UNKNOWN])
        return [file.value(node)]

    def _named(self, node: ast.Name, file: Scope) -> list[Value]:
        """All that the name may be bound to."""
        scope = file.inner(*file.source.around(node.lineno))
        while scope.outer and node.id not in {*scope.bindings, *scope.parameters}:
            scope = scope.outer.around
        found = self._arguments(scope, node.id) if node.id in scope.parameters else []
        for statement, is_nested in scope.bindings.get(node.id, ()):
            if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
                found.append(statement.value)
            else:
                found.append(scope.bound_by(statement, is_nested, node.id))
        return found or [file.value(node)]

    def _arguments(self, scope: Scope, name: str) -> list[Value]:
        """What the script's own calls of one of its functions pass as `name`."""
        node, found = scope.node, list[Value]()
        if isinstance(node, ast.FunctionDef) and scope.source is self._file.source:
            for call in scope.source.calls(node.name):
                given: dict[str | None, ast.expr] = {it.arg: it.value for it in call.keywords}
                given.update(zip(scope.parameters, call.args, strict=False))
                found.append(
                    given.get(name, UNKNOWN) if dotted(call.func) == node.name else UNKNOWN
                )
        return found or [UNKNOWN]


def _results(function: ast.FunctionDef) -> list[Value]:
    body = [node for node, _ in statements(function.body)]
    return [it.value for it in body if isinstance(it, ast.Return) and it.value] or [UNKNOWN]


def _parts_of_call(node: ast.Call) -> list[Value]:
    name = dotted(node.func)
    if name in ("torch.compile", "list", "tuple"):
        return [*node.args[:1]]
    if isinstance(node.func, ast.Attribute) and _SAME_OBJECT.fullmatch(name):
        return [node.func.value]
    return [node.func]


class _Index:
    """What a file puts into each list, dict or attribute, by its name."""

    def __init__(self, source: SourceFile) -> None:
        self.put: dict[str, list[Value]] = {}
        nodes: list[ast.AST] = [source.tree]
        for node in nodes:  # grows while it is read; half of all nodes are leaves
            if type(node) not in _LEAVES:
                nodes += ast.iter_child_nodes(node)
                self._add(node)

    def _add(self, node: ast.AST) -> None:
        match node:
            case ast.Call(ast.Attribute(owner, method), args) if method in _ADDS:
                self._put(owner, *args)
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
                for target in filter(lambda it: type(it) is not ast.Name, targets(node)):
                    self._put(target, node.value)
            case ast.keyword("callbacks", value):
                self._put(ast.Constant("callbacks"), value)
            case ast.List(items) if any(map(self._is_monitor, items)):
                self._put(ast.Constant("callbacks"), node)
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    self._put(ast.Constant(getattr(key, "value", None)), value)

    def _is_monitor(self, node: ast.expr) -> bool:
        return last_name(getattr(node, "func", node)) in LIGHTNING.monitors.classes

    def _put(self, place: ast.expr, *values: Value) -> None:
        match place:
            case ast.Constant("callbacks") | ast.Subscript(_, ast.Constant("callbacks")):
                name = ".callbacks"
            case _:
                name = dotted(place.value if isinstance(place, ast.Subscript) else place)
        self.put.setdefault(name, []).extend(values)
