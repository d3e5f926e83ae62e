"""Where the models and the callbacks that a script gives its trainer come from.

Only their classes matter, so an object or a list of objects stands for its classes.
"""

import ast
from collections.abc import Sequence

from hooklog._check.evaluator import values
from hooklog._check.evaluator.scope import Scope
from hooklog._check.evaluator.values import UNKNOWN, Class, External, Function, Value
from hooklog._check.frameworks import LIGHTNING, framework_of
from hooklog._check.syntax import Def, annotations, dotted, named_values, positional

_SAME_OBJECT = ("to", "cuda", "cpu", "double", "float", "half", "load_from_checkpoint")


def models_of(file: Scope) -> list[Value]:
    """The classes of what a file passes to `fit`."""
    return classes_of([it for call in file.source.calls("fit") for it in _fitted(call, file)], file)


def callbacks_of(file: Scope) -> list[Value]:
    """The classes in a file's lists of callbacks, and in other lists that hold a monitor."""
    monitors = set(file.source.calls(*LIGHTNING.monitor_classes))
    nodes = file.source.nodes_near(*LIGHTNING.monitor_classes)
    lists = [it for it in nodes if isinstance(it, ast.List) and monitors & {*it.elts}]
    return classes_of([*lists, *_given_to("callbacks", file)], file)


def classes_of(given: Sequence[Value], file: Scope) -> list[Value]:
    """The classes of expressions of a file, or of the results of functions; else UNKNOWN."""
    found: list[Value] = []
    seen = set()
    work = [(thing, file) for thing in given]
    for thing, home in work:  # grows while it is read
        if isinstance(thing, ast.expr):
            if thing not in seen:
                seen.add(thing)
                work += [(part, home) for part in _parts(thing, home)]
        elif type(thing) is Function:
            returned = [node for node, _ in thing.source.outline(thing.node).returns if node]
            work += [(it, thing.outer) for it in returned]
            if not returned:
                found.append(UNKNOWN)
        elif type(thing) is values.Bound:  # a class method
            found.append(thing.arguments.get(0))
        elif type(thing) is values.DictValue:
            found += thing.items.values()
        else:
            found.append(thing)
    return found


def _fitted(call: ast.Call, file: Scope) -> list[Value]:
    """The model of a `fit`, or another library's trainer, which may bring its own callbacks."""
    owners = classes_of([call.func.value], file) if isinstance(call.func, ast.Attribute) else []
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
            return _given_to(name, file) or [UNKNOWN]
    return [file.value(node)]


def _given_to(name: str, file: Scope) -> list[ast.expr]:
    """All that the file puts into any variable, attribute, option or list of this name."""
    nodes = file.source.nodes_near(name)
    return [value for node in nodes for target, value in named_values(node) if target == name]


def _bound_to(node: ast.Name, file: Scope) -> list[Value]:
    """All that a variable or a parameter may be given anywhere in the file."""
    found: list[Value] = [*_given_to(node.id, file)]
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
