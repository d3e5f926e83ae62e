"""Small questions about a piece of Python's syntax tree."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import Any

Def = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Def | ast.ClassDef

_NODES: list[type[ast.AST]] = [*ast.stmt.__subclasses__(), ast.ExceptHandler, ast.match_case]
# The fields that hold further statements of the same scope, for each type of node.
_BLOCKS = {
    kind: [it for it in kind._fields if it in ("body", "handlers", "cases", "orelse", "finalbody")]
    for kind in _NODES
    if not issubclass(kind, Definition)
}
_ADDERS = ("append", "extend", "insert", "update")
_MUTATORS = {*_ADDERS, "pop", "setdefault", "add", "remove", "clear", "register"}
# The functions that are taken to leave their arguments as they are.
_READERS = re.compile(r"(.*\.)?(log|log_dict|join)|.*logger\.log_metrics|print|len|isinstance|dict")
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def statements(body: Sequence[ast.AST]) -> list[Any]:
    """The statements and clauses of one scope in order, with those of its nested blocks."""
    found = []
    stack = [*reversed(body)]
    while stack:
        found.append(node := stack.pop())
        for field in reversed(_BLOCKS.get(type(node), ())):
            stack += reversed(getattr(node, field))
    return found


def body(function: Definition | ast.Lambda | ast.Module) -> list[ast.stmt]:
    """The statements of a function, a class or a file, without a docstring before them."""
    if isinstance(function, ast.Lambda):
        return [ast.copy_location(ast.Return(function.body), function.body)]
    first = function.body[0] if len(function.body) > 1 else None
    has_docstring = type(first) is ast.Expr and type(first.value) is ast.Constant
    return function.body[1:] if has_docstring else function.body


def targets(statement: ast.AST) -> list[ast.expr]:
    """The names, attributes and items that an assignment or a `for` sets."""
    if type(statement) is ast.Assign:
        return unpacked(statement.targets)
    if type(statement) is ast.AugAssign or type(statement) is ast.For:
        return unpacked([statement.target])
    return [statement.target] if type(statement) is ast.AnnAssign and statement.value else []


def unpacked(targets: Sequence[ast.expr]) -> list[ast.expr]:
    """Some targets of an assignment, with the parts of those that unpack a sequence."""
    found = [*targets]
    for part in found:  # grows while it is read
        if type(part) is ast.Starred:
            found.append(part.value)
        elif type(part) is ast.Tuple or type(part) is ast.List:
            found += part.elts
    return found


def parts(node: ast.AST) -> Iterable[ast.AST]:
    """The nodes whose values an expression or a simple statement uses."""
    if type(node) is ast.Call:
        function = node.func.value if type(node.func) is ast.Attribute else node.func
        return function, *passed(node)
    if type(node) is ast.Assign:
        stores = (target for target in node.targets if type(target) is not ast.Name)
        return node.value, *(part for target in stores for part in ast.iter_child_nodes(target))
    if type(node) is ast.BinOp:  # the commonest, and `iter_child_nodes` is slow
        return node.left, node.right
    return ast.iter_child_nodes(node)


def passed(node: ast.Call | ast.Assign) -> list[ast.expr]:
    """The arguments of a call, or the value of an assignment."""
    if isinstance(node, ast.Assign):
        return [node.value]
    return [*node.args, *(keyword.value for keyword in node.keywords)]


def root(node: ast.expr) -> ast.expr:
    """`a` of `a.b[c].d`."""
    while type(node) in (ast.Attribute, ast.Subscript, ast.Starred):
        node = node.value  # type: ignore[attr-defined]
    return node


def changed_by(node: ast.AST) -> list[ast.expr]:
    """The dicts and lists that a node may change, or makes reachable under another name."""
    match node:
        case ast.Call(ast.Attribute(ast.Attribute() | ast.Call() as owner, "update"), args):
            return [owner, *args]  # it may be no dict, but an object that adds to its argument
        case ast.Call(ast.Attribute(owner, name)) if name in _MUTATORS and dotted(owner) != "self":
            return [_container(owner)]
        case ast.Call(function, args, keywords) if not _READERS.fullmatch(dotted(function)):
            return [*args, *(keyword.value for keyword in keywords if keyword.arg)]
        case ast.Assign([ast.Subscript(owner), *_]):
            return [_container(owner)]
        case ast.Subscript(owner, _, ast.Store() | ast.Del()):
            return [_container(owner)]
        case ast.Assign(_, ast.Name() as alias):
            return [alias]
        case ast.Assign(_, ast.IfExp(_, one, other)):
            return [one, other]
        case ast.Assign(_, ast.BoolOp(_, items)) | ast.Tuple(items, ast.Load()) | ast.List(items):
            return items
        case ast.Dict(keys, items):
            return [item for key, item in zip(keys, items, strict=True) if key]
    return []


def _container(container: ast.expr) -> ast.expr:
    """`a` of `a[b][c]`."""
    while isinstance(container, ast.Subscript):
        container = container.value
    return container


def dotted(node: ast.expr) -> str:
    """`a.b.c` for such an expression; the part after the last call or item for others."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])


def last_name(node: ast.AST) -> str:
    """The identifier that a node ends in or defines: `c` of `a.b.c`, of `c=1` or of `def c`."""
    for field in ("attr", "id", "arg", "name"):
        if isinstance(name := getattr(node, field, None), str):
            return name
    return ""


def bound_name(alias: ast.alias) -> str:
    """The variable that one name of an import statement sets."""
    return alias.asname or alias.name.partition(".")[0]


def strings(nodes: Iterable[ast.AST | None]) -> list[str]:
    """The values of those nodes that are string literals."""
    return [it.value for it in nodes if isinstance(it, ast.Constant) and isinstance(it.value, str)]


def positional(spec: ast.arguments) -> list[str]:
    """The parameters that can be given by position."""
    return [param.arg for param in (*spec.posonlyargs, *spec.args)]


def annotations(spec: ast.arguments) -> dict[str, ast.expr | None]:
    """All parameters, each with its annotation."""
    params = (*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg)
    return {param.arg: param.annotation for param in params if param}


def defaults(spec: ast.arguments) -> dict[str, ast.expr]:
    """The parameters that have a default, each with it."""
    names = [*positional(spec), *(param.arg for param in spec.kwonlyargs)]
    pairs = zip(reversed(names), reversed([*spec.defaults, *spec.kw_defaults]), strict=False)
    return {name: default for name, default in pairs if default}


def named_values(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """What a node gives to a variable, an attribute, a key, a parameter or a command's option."""
    match node:
        case ast.Call(ast.Attribute(_, "add_argument"), flags, options):
            return [(" ".join(strings(flags)), it.value) for it in options if it.arg == "default"]
        case ast.Call(ast.Attribute(owner, method), [*_, value]) if method in _ADDERS:
            return [(last_name(owner), value)]
        case ast.keyword(str(name), value):
            return [(name, value)]
        case (
            ast.For(_, value)
            | ast.Assign(_, value)
            | ast.AugAssign(_, _, value)
            | ast.AnnAssign(_, _, ast.expr() as value)
        ):
            return [(_name_of(target), value) for target in targets(node)]
        case ast.Dict(keys, values):
            return [("".join(strings([key])), it) for key, it in zip(keys, values, strict=True)]
        case ast.arguments():
            return list(defaults(node).items())
    return []


def _name_of(target: ast.expr) -> str:
    if isinstance(target, ast.Subscript):
        return "".join(strings([target.slice])) or last_name(target.value)
    return last_name(target)
