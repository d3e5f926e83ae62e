"""Where the models and the callbacks that a script gives its trainer come from.

A class, an object of it and a list of those are all one here, and order does not count.
"""

import ast
from collections.abc import Sequence
from functools import cached_property

from hooklog._check.evaluator import values
from hooklog._check.evaluator.values import UNKNOWN, Class, External, Function, Value
from hooklog._check.frameworks import LIGHTNING, framework_of
from hooklog._check.readers.program import Program
from hooklog._check.readers.scope import Scope
from hooklog._check.syntax import Def, annotations, dotted, positional, statements

_SAME_OBJECT = ("to", "cuda", "cpu", "double", "float", "half", "load_from_checkpoint")


class Origins:
    """Follows the objects of one file back to their classes, or to UNKNOWN."""

    def __init__(self, program: Program, file: Scope) -> None:
        self._program, self._file = program, file

    @cached_property
    def models(self) -> list[Value]:
        """The classes of what the file passes to `fit`."""
        calls = self._file.source.calls("fit")
        return self.classes([it for call in calls for it in self._fitted(call)])

    @cached_property
    def callbacks(self) -> list[Value]:
        """The classes in the file's lists of callbacks, and in other lists that hold a monitor."""
        source = self._file.source
        monitors = set(source.calls(*LIGHTNING.monitor_classes))
        nodes = source.nodes_near(*LIGHTNING.monitor_classes)
        lists = [it for it in nodes if isinstance(it, ast.List) and monitors & {*it.elts}]
        return self.classes([*lists, *source.given_to("callbacks")])

    def classes(self, given: Sequence[Value]) -> list[Value]:
        """The classes of expressions of the file, or of the results of functions."""
        found: list[Value] = []
        seen = set()
        work = [(thing, self._file) for thing in given]
        for thing, home in work:  # grows while it is read
            if isinstance(thing, ast.expr):
                if thing not in seen:
                    seen.add(thing)
                    work += [(part, home) for part in _parts(thing, home)]
            elif type(thing) is Function and isinstance(thing.node, ast.FunctionDef):
                home = self._program.load(thing.source.path) or home
                returns = [it for it in statements(thing.node.body) if isinstance(it, ast.Return)]
                work += [(it.value, home) for it in returns if it.value] or [(UNKNOWN, home)]
            elif type(thing) is values.Bound:  # a class method
                found += thing.args[:1] or [UNKNOWN]
            elif type(thing) is values.DictValue:
                found += thing.items.values()
            else:
                found.append(thing)
        return found

    def _fitted(self, call: ast.Call) -> list[Value]:
        """The model of a `fit`, or another library's trainer, which may bring its own callbacks."""
        owners = self.classes([call.func.value]) if isinstance(call.func, ast.Attribute) else []
        for owner in owners:
            if type(owner) is External and framework_of(owner.name) is not LIGHTNING:
                return [] if owner.name.startswith("sklearn.") else [owner]
        return call.args[:1] or [it.value for it in call.keywords if it.arg in ("model", None)]


def _parts(node: ast.expr, file: Scope) -> list[Value]:
    """The expressions and values that `node` may stand for."""
    match node:
        case ast.Constant():
            return []
        case ast.List(parts) | ast.Tuple(parts) | ast.Dict(_, parts) | ast.BoolOp(_, parts):
            return parts
        case ast.BinOp(one, _, other) | ast.IfExp(_, one, other):
            return [one, other]
        case ast.Call(func, args) if dotted(func) in ("torch.compile", "list", "tuple"):
            return args[:1]
        case ast.Call(ast.Attribute(owner, method)) if method in _SAME_OBJECT:
            return [owner]
        case ast.Call(inner) | ast.Starred(inner) | ast.Subscript(inner):
            return [inner]
        case ast.Name():
            return _bound_to(node, file)
        case ast.Attribute(ast.Name("self"), name):
            return file.source.given_to(name) or [UNKNOWN]
    return [file.value(node)]


def _bound_to(node: ast.Name, file: Scope) -> list[Value]:
    """All that a variable or a parameter may be given anywhere in the file."""
    found: list[Value] = [*file.source.given_to(node.id)]
    for function in file.source.around(node.lineno):
        if isinstance(function, Def) and node.id in annotations(function.args):
            found += _arguments(function, node.id, file) or [UNKNOWN]
    value = file.value(node)
    if not found or isinstance(value, Class | External | Function):
        found.append(value)
    return found


def _arguments(function: Def, name: str, file: Scope) -> list[Value]:
    """What the file's own calls of a function pass as `name`, by position."""
    calls = [it for it in file.source.calls(function.name) if isinstance(it.func, ast.Name)]
    given = [dict(zip(positional(function.args), it.args, strict=False)) for it in calls]
    return [arguments.get(name, UNKNOWN) for arguments in given]
