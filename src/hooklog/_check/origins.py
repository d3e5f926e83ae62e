"""Where the models and the callbacks that a script gives its trainer come from."""

import ast
import re
from collections.abc import Sequence
from functools import cache

from hooklog._check.lightning import MONITORS, is_lightning
from hooklog._check.program import Scope
from hooklog._check.source import Source, statements, targets
from hooklog._check.values import UNKNOWN, Bound, External, Function, Table, Value, dotted, force

_ADDS = ("append", "extend", "insert", "update")
_SAME_OBJECT = re.compile(r".*\.(to|cuda|cpu|double|float|half|load_from_checkpoint)")


class Origins:
    """`makers` has their classes, or UNKNOWN. `calls` has each call on the way, with its file.

    A class, an object of it and a list of those are all one here, and order does not count.
    """

    def __init__(self, file: Scope, given: Sequence[Value] = ()) -> None:
        """Without `given`, it starts from each `fit` and each list of callbacks in `file`."""
        self.makers: list[Value] = []
        self.calls: list[tuple[ast.Call, Scope]] = []
        self._file, self._index = file, cache(_Index)
        if not given:
            fitted = [model for call in self.index.calls for model in self._fitted(call)]
            given = [*self.index.callbacks, *fitted]
        work = [(thing, file) for thing in given]
        seen = set()
        for thing, home in work:  # grows while it is read
            thing = force(thing)
            if isinstance(thing, ast.expr) and thing in seen:
                continue
            if isinstance(thing, ast.expr):
                seen.add(thing)
                work += [(part, home) for part in self._parts(thing, home)]
            elif type(thing) is Function and isinstance(thing.node, ast.FunctionDef):
                home = file.program.load(thing.source.path) or home
                body = [node for node, _ in statements(thing.node.body)]
                results = [it.value for it in body if isinstance(it, ast.Return) and it.value]
                work += [(part, home) for part in results] or [(UNKNOWN, home)]
            elif type(thing) is Bound and thing.args:  # a class method
                work.append((thing.args[0], home))
            elif type(thing) is Table:
                work += [(part, home) for part in thing.items.values()]
            else:
                self.makers.append(thing)

    @property
    def index(self) -> "_Index":
        return self._index(self._file.source)

    def _fitted(self, call: ast.Call) -> list[Value]:
        """The model of a `fit`. Another library's trainer may bring callbacks of its own."""
        if not isinstance(call.func, ast.Attribute) or call.func.attr != "fit":
            return []
        owner = call.func.value
        for made in self._named(owner, self._file) if isinstance(owner, ast.Name) else [owner]:
            maker = self._file.value(made.func) if isinstance(made, ast.Call) else None
            if type(maker) is External and not is_lightning(maker):
                return [] if maker.name.startswith("sklearn.") else [UNKNOWN]
        return call.args[:1] or [it.value for it in call.keywords if it.arg in ("model", None)]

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
            case ast.Call(func, [inner, *_]) if dotted(func) in ("torch.compile", "list"):
                return [inner]
            case ast.Call(ast.Attribute(inner) as func) if _SAME_OBJECT.fullmatch(dotted(func)):
                return [inner]
            case ast.Call(func):
                self.calls.append((node, file))
                return [func]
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
        for statement, _ in scope.bindings.get(node.id, ()):
            if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
                found.append(statement.value)
            else:
                found.append(scope.bound_by(statement, node.id))
        return found or [file.value(node)]

    def _arguments(self, scope: Scope, name: str) -> list[Value]:
        """What the script's own calls of one of its functions pass as `name`."""
        node, found = scope.node, list[Value]()
        if isinstance(node, ast.FunctionDef) and scope.source is self._file.source:
            names = [param.arg for param in (*node.args.posonlyargs, *node.args.args)]
            for call in self._index(scope.source).calls:
                if dotted(call.func) == node.name:
                    given: dict[str | None, ast.expr] = dict(zip(names, call.args, strict=False))
                    given |= {word.arg: word.value for word in call.keywords}
                    found.append(given.get(name, UNKNOWN))
        return found or [UNKNOWN]


class _Index:
    """The calls of a file, what it puts into each list or attribute, and its `callbacks`."""

    def __init__(self, source: Source) -> None:
        self.calls: list[ast.Call] = []
        self.put: dict[str, list[Value]] = {}
        nodes: list[ast.AST] = [source.tree]
        for node in nodes:  # grows while it is read; half of all nodes are leaves
            if type(node) in (ast.Name, ast.Constant, ast.Load, ast.arguments, ast.ImportFrom):
                continue
            nodes += ast.iter_child_nodes(node)
            if isinstance(node, ast.Call):
                self.calls.append(node)
                if isinstance(node.func, ast.Attribute) and node.func.attr in _ADDS:
                    self._put(node.func.value, *node.args)
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
                for target in targets(node):
                    if not isinstance(target, ast.Name):
                        self._put(target, node.value)
            elif isinstance(node, ast.keyword) and node.arg == "callbacks":
                self._put(ast.Constant(node.arg), node.value)
            elif isinstance(node, ast.List):
                if any(dotted(getattr(it, "func", it)).endswith(MONITORS) for it in node.elts):
                    self._put(ast.Constant("callbacks"), node)
            elif isinstance(node, ast.Dict):
                for key, value in zip(node.keys, node.values, strict=True):
                    if isinstance(key, ast.Constant):
                        self._put(key, value)
        self.callbacks = [
            it for name, put in self.put.items() if name.endswith("callbacks") for it in put
        ]

    def _put(self, place: ast.expr, *values: Value) -> None:
        match place:
            case ast.Constant("callbacks") | ast.Subscript(_, ast.Constant("callbacks")):
                name = ".callbacks"
            case _:
                name = dotted(place.value if isinstance(place, ast.Subscript) else place)
        self.put.setdefault(name, []).extend(values)
