"""What a callback may log or write, read from its source.

Keras and Ignite have one kind of callback for producers and consumers alike, so nothing else
tells the two apart before they run. What this misses, `_handover.Order` notices in the run.
"""

import ast
import dis
import gc
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from hooklog._logbook.book import Logbook

ANY = None  # stands for a key that is computed
_ARRAY_LIBRARIES = ("jax", "numpy", "tensorflow", "torch")
_CONTAINERS = (list, tuple, dict, set)
_CALLED_UNNAMED = ("__call__", "__wrapped__", "__enter__", "__exit__", "__setitem__")
_LARGEST_CONTAINER = 100  # a larger one holds data, not callables
_MOST_OBJECTS = 2000  # which bounds the time that a callback into a large code base costs


@dataclass
class Usage:
    logged: set[str | None] = field(default_factory=set)  # names given to a logbook
    stored: set[str | None] = field(default_factory=set)  # keys put in the framework's dictionary
    names: set[str] = field(default_factory=set)  # variables and attributes
    strings: set[str] = field(default_factory=set)
    kinds: set[type] = field(default_factory=set)  # of the objects within reach
    modules: set[str] = field(
        default_factory=set
    )  # that a function will import, and so were not read
    passes_on: bool = False  # the dictionary or a logbook is an argument of some call
    unsure: bool = False  # one of the two has gone where the reading does not follow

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
        usage = Usage(names=set(_CALLED_UNNAMED))
        found: dict[int, object] = {}
        unread: list[FunctionType] = []
        new = list(roots)
        while new := list({id(item): item for item in new if id(item) not in found}.values()):
            found.update((id(item), item) for item in new)
            if len(found) > _MOST_OBJECTS:
                usage.give_up()
                break
            named = len(usage.names)
            for item in new:
                if type(item) is MethodType and item.__func__ in (Logbook.log, Logbook.log_dict):
                    usage.logged.add(ANY)
                elif type(item) is FunctionType and self._is_users(item):
                    self._read(item.__code__, usage)
                elif type(item) is FunctionType and _package(item) not in self._never:
                    unread.append(item)
            to_open = found.values() if len(usage.names) > named else new
            new = [part for item in to_open for part in self._parts(item, usage.names)]
            new += map(sys.modules.get, usage.modules)
        usage.kinds = set(map(type, found.values()))
        usage.modules = {name for name in usage.modules if _top(name) not in self._never}
        usage.modules -= sys.modules.keys()
        uses_book = usage.logged or usage.names & {"read", "summary", "validator"}
        usage.unsure |= (
            (usage.passes_on and bool(unread or usage.modules))
            or _hold_a_logbook(unread, found.values())
            or (Logbook in usage.kinds and not uses_book)
        )
        return usage

    def _is_users(self, function: FunctionType) -> bool:
        # Not `__module__`, which a decorator copies from the function that it wraps.
        package = _top(function.__globals__.get("__name__"))
        path = function.__code__.co_filename
        installed = "site-packages" in path or "dist-packages" in path
        return package not in self._never and (package in self._own or not installed)

    def _parts(self, item: object, names: set[str]) -> Iterator[object]:
        kind = type(item)
        if type(item) is FunctionType:
            yield from (item.__closure__, item.__defaults__, item.__kwdefaults__)
            if self._is_users(item):
                yield from (item.__globals__[name] for name in item.__globals__.keys() & names)
        elif kind not in (str, int, float, bool, type(None)):
            classes: Any = item if issubclass(kind, type) else kind
            if issubclass(kind, type) and classes.__name__ in names:  # so it may be called
                names = {*names, "__init__"}
            for space in map(_attributes, (*classes.__mro__[:-1], item)):
                yield from [space[name] for name in space.keys() & names]
            # Bound methods, cells, properties and slots hold their parts under no name.
            if issubclass(kind, _CONTAINERS):
                yield from gc.get_referents(item) if len(item) <= _LARGEST_CONTAINER else ()  # type: ignore[arg-type]
            elif kind in (partial, staticmethod, classmethod) or not kind.__dictoffset__:
                parts = gc.get_referents(item)
                yield from parts if len(parts) <= _LARGEST_CONTAINER else ()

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
            _note_compiled(code, usage)
        for tree in definitions:
            _note(list(ast.walk(tree)), usage)


def _top(module: object) -> str:
    return str(module).partition(".")[0]


def _package(item: object) -> str:
    return _top(getattr(item, "__module__", ""))


def _attributes(item: object) -> dict[str, Any]:
    """Without running a `__getattr__`."""
    try:
        return object.__getattribute__(item, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _hold_a_logbook(functions: list[FunctionType], objects: Iterable[object]) -> bool:
    """Whether the modules of `functions`, or those of `objects` that their packages made, do."""
    packages = set(map(_package, functions))
    spaces = [function.__globals__ for function in functions]
    spaces += [_attributes(item) for item in objects if _package(type(item)) in packages]
    held = (value for space in spaces for value in list(space.values()))
    owners = (value.__self__ if type(value) is MethodType else value for value in held)
    return any(_package(type(owner)) == "hooklog" for owner in owners)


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
            case ast.Assign([ast.Attribute()], ast.Name("logs")):
                usage.unsure = True
            case ast.ImportFrom(module, aliases):
                usage.modules.add(f"{'.' * node.level}{module}")
                usage.names.update(alias.name for alias in aliases)
            case ast.Import(aliases):
                usage.modules.update(alias.name for alias in aliases)
            case ast.Name(name) | ast.Attribute(attr=name):
                usage.names.add(name)
            case ast.Constant(str(text)) | ast.keyword(str(text)):
                usage.strings.add(text)


def _note_compiled(code: CodeType, usage: Usage) -> None:
    """Code typed at a prompt or made by `exec` shows its words, but not how it uses them."""
    words: set[str] = set()
    for operation in dis.get_instructions(code):
        operands = operation.argval if type(operation.argval) is tuple else (operation.argval,)
        words.update(word for word in (operation.opname, *operands) if type(word) is str)
        if type(operation.argval) is CodeType:
            _note_compiled(operation.argval, usage)
        elif operation.opname == "IMPORT_NAME":
            usage.modules.add(operation.argval)
        elif operation.opname == "INPLACE_OR" or operation.argrepr == "|=":
            words.add("update")
    usage.names |= words
    usage.strings |= words
    usage.passes_on |= bool(words & {"logs", "metrics"})
    if words & {"log", "log_dict", "getattr"}:
        usage.logged.add(ANY)
    if words & {"STORE_SUBSCR", "update", "setdefault", "__setitem__"}:
        usage.stored.add(ANY)


def _literal(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ANY
