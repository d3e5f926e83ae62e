"""What a callback may log or write, read from its source.

Keras and Ignite have one kind of callback for producers and consumers alike, so nothing else
tells the two apart before they run. Where the source does not say, the answer is "anything".
"""

import ast
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType

from hooklog._logbook.book import Logbook

ANY = None  # stands for a key that is computed
_ARRAY_LIBRARIES = ("jax", "numpy", "tensorflow", "torch")
_LARGEST_CONTAINER = 100  # a larger one holds data, not callables
_MOST_OBJECTS = 2000  # which bounds the time that a callback into a large code base costs


@dataclass
class Usage:
    logged: set[str | None] = field(default_factory=set)  # names given to a logbook
    stored: set[str | None] = field(default_factory=set)  # keys put in the framework's dictionary
    names: set[str] = field(default_factory=set)  # variables and attributes
    strings: set[str] = field(default_factory=set)
    # Code that does both may have an installed package write for it.
    calls_a_package: bool = False
    passes_on: bool = False

    @property
    def writes(self) -> bool:
        return bool(self.logged or self.stored)

    def give_up(self) -> None:
        self.logged.add(ANY)
        self.stored.add(ANY)


class Source:
    """Reads users' functions. Installed packages are passed over, except those of `own`."""

    def __init__(self, framework: str, own: Iterable[object]) -> None:
        self._never = {framework, "hooklog", *_ARRAY_LIBRARIES, *sys.stdlib_module_names}
        self._own = {_package(item) for item in own}
        self._files: dict[str, ast.AST] = {}

    def usage(self, *roots: object) -> Usage:
        """Of `roots`, and of all that they reach through the names in their code."""
        usage = Usage(names={"__call__", "__wrapped__"})
        found: dict[int, object] = {}
        new = list(roots)
        while new := list({id(item): item for item in new if id(item) not in found}.values()):
            found.update((id(item), item) for item in new)
            if len(found) > _MOST_OBJECTS:
                usage.give_up()
                break
            for item in new:
                if type(item) is MethodType and item.__func__ in (Logbook.log, Logbook.log_dict):
                    usage.logged.add(ANY)
                elif type(item) is FunctionType and self._is_users(item):
                    self._read(item.__code__, usage)
                elif type(item) is FunctionType and _package(item) not in self._never:
                    usage.calls_a_package = True
            new = [part for item in found.values() for part in self._parts(item, usage.names)]
        return usage

    def _is_users(self, function: FunctionType) -> bool:
        # Not `__module__`, which a decorator copies from the function that it wraps.
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        path = function.__code__.co_filename
        installed = "site-packages" in path or "dist-packages" in path
        return package not in self._never and (package in self._own or not installed)

    def _parts(self, item: object, names: set[str]) -> Iterator[object]:
        if type(item) is FunctionType:
            for cell in item.__closure__ or ():
                try:
                    yield cell.cell_contents
                except ValueError:  # not assigned yet
                    continue
            yield from (*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values())
            if self._is_users(item):
                yield from (item.__globals__[name] for name in item.__globals__.keys() & names)
        elif type(item) is MethodType:
            yield from (item.__func__, item.__self__)
        elif type(item) is partial:
            yield from (item.func, *item.args, *item.keywords.values())
        elif type(item) is staticmethod or type(item) is classmethod:
            yield item.__func__
        elif type(item) is list or type(item) is tuple or type(item) is dict:
            if len(item) <= _LARGEST_CONTAINER:
                yield from item.values() if isinstance(item, dict) else item
        elif type(item) not in (str, int, float, bool, type(None)):
            for owner in (*(item if isinstance(item, type) else type(item)).__mro__, item):
                space = getattr(owner, "__dict__", {})
                yield from [space[name] for name in names.intersection(space)]

    def _read(self, code: CodeType, usage: Usage) -> None:
        path = code.co_filename
        if path not in self._files:
            try:
                self._files[path] = ast.parse("".join(linecache.getlines(path)))
            except (SyntaxError, ValueError, RecursionError):
                self._files[path] = ast.Pass()
        usage.names.update(code.co_names)
        definitions = list(_definitions(self._files[path], code))
        if not definitions:
            usage.give_up()
        for tree in definitions:
            _note(list(ast.walk(tree)), usage)


def _package(item: object) -> str:
    return str(getattr(item, "__module__", "")).partition(".")[0]


def _definitions(tree: ast.AST, code: CodeType) -> Iterator[ast.AST]:
    """Several lambdas may share a line."""
    line, around = code.co_firstlineno, [tree]
    while around:
        for node in ast.iter_child_nodes(around.pop()):
            first = getattr([*getattr(node, "decorator_list", ()), node][0], "lineno", line)
            is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
            if is_function and (first, getattr(node, "name", "<lambda>")) == (line, code.co_name):
                yield node
            if first <= line <= getattr(node, "end_lineno", line):
                around.append(node)


def _note(nodes: list[ast.AST], usage: Usage) -> None:
    given = {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Name() | ast.Attribute() | ast.BoolOp()):
                given.add(name)
            case ast.Assign([ast.Name(name)], ast.IfExp()):
                given.add(name)

    def is_frameworks(target: ast.AST) -> bool:
        """Whether `target` may be `logs` or `state.metrics`, and not the callback's own store."""
        if isinstance(target, ast.Name):
            return target.id in given
        return isinstance(target, ast.Attribute) and target.attr in ("logs", "metrics")

    calls = [node for node in nodes if isinstance(node, ast.Call)]
    called = {call.func for call in calls}
    passed = [arg for call in calls for arg in (*call.args, *(k.value for k in call.keywords))]
    usage.passes_on |= any(
        is_frameworks(arg) or getattr(arg, "id", getattr(arg, "attr", "")).endswith("book")
        for arg in passed
    )
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(attr="log"), args, keywords):
                options = {keyword.arg for keyword in keywords}
                starred = any(isinstance(arg, ast.Starred) for arg in args)
                if len(args) > 1 or starred or options & {"value", None}:  # not np.log(x)
                    usage.logged.add(_literal(args[0]) if args else ANY)
            case ast.Attribute(attr=name) if name == "log_dict" or (
                name == "log" and node not in called
            ):
                usage.logged.add(ANY)
            case ast.Call(ast.Name("getattr"), [_, key, *_]) if _literal(key) in (ANY, "log"):
                usage.logged.add(ANY)
            case ast.Subscript(target, key, ast.Store()) if is_frameworks(target):
                usage.stored.add(_literal(key))
            case ast.Attribute(target, "update" | "setdefault" | "__setitem__") | ast.AugAssign(
                target, ast.BitOr()
            ) if is_frameworks(target):
                usage.stored.add(ANY)
            case ast.Name(name) | ast.Attribute(attr=name):
                usage.names.add(name)
            case ast.Constant(str(text)) | ast.keyword(str(text)):
                usage.strings.add(text)


def _literal(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ANY
