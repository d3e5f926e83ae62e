"""One file of Python code: reading it within limits, and looking things up in its syntax tree."""

import ast
import io
import math
import re
import symtable
import sys
import tokenize
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from hooklog._check.place import Place, Step
from hooklog._core.errors import HookLogError

MAX_CODE_BYTES = 2 * 2**20
MAX_FILE_BYTES = 64 * 2**20  # a notebook is mostly its outputs
TOO_DEEP = "its code nests too deeply", "Split the longest expression or chain of `elif`."

Def = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Def | ast.ClassDef
_Parents = tuple[Definition, ...]
Located = ast.stmt | ast.expr

_MUTATORS = ("update", "pop", "setdefault", "append", "extend", "insert", "add", "remove")
_BLOCKS = {
    kind
    for kind in ast.stmt.__subclasses__()
    if {"body", "cases"} & {*kind._fields} and "name" not in kind._fields
}


class SourceError(HookLogError):
    """A file cannot be read or parsed. The checker reports it as HL000."""

    def __init__(self, problem: str, fix: str, line: int = 1, cell: int | None = None) -> None:
        self.problem, self.fix, self.line, self.cell = problem, fix, line, cell
        super().__init__(f"{problem}. {fix}")


class Store(NamedTuple):
    """A statement that sets an attribute, with the definitions around it."""

    statement: ast.stmt
    parents: _Parents


def read_bytes(path: str) -> bytes:
    """The file's content, cut off just past the limit. Raises SourceError."""
    try:
        with open(path, "rb") as file:
            start = file.read(2**16)  # most files end here, and read(n) allocates n bytes
            return start + file.read(MAX_FILE_BYTES) if len(start) == 2**16 else start
    except OSError as error:
        problem = f"it cannot be read ({error.strerror})"
        raise SourceError(problem, "Check its permissions, or exclude it.") from None


def decode(data: bytes) -> str:
    """Python source as text, by its byte-order mark or coding line. Raises SourceError."""
    check_size(len(data), MAX_CODE_BYTES)
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, ValueError, LookupError) as error:
        raise SourceError(f"its text cannot be decoded ({error})", "Save it as UTF-8.") from None


def check_size(size: int, limit: int) -> None:
    """Raise SourceError if a file of `size` bytes is over `limit`."""
    if size > limit:
        raise SourceError(f"it is larger than {limit >> 20} MiB", "Split it, or exclude it.")


def parse(text: str) -> ast.Module:
    """The syntax tree of `text`. Raises SourceError."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in other people's strings
            if sys.version_info < (3, 11) and len(text) > 20_000:
                # Its ast.parse crashes on a very long `a + b + ...`, which symtable refuses.
                with suppress(SyntaxError):
                    symtable.symtable(text, "", "exec")
            return ast.parse(text)
    except RecursionError:
        raise SourceError(*TOO_DEEP) from None
    except MemoryError:
        raise SourceError("Python's parser ran out of memory", "Split it, or exclude it.") from None
    except (SyntaxError, ValueError) as error:
        raise SourceError(
            f"it cannot be parsed ({getattr(error, 'msg', error)})",
            "Fix the syntax error, or run hooklog on a Python that is as new as the code.",
            getattr(error, "lineno", None) or 1,
        ) from None


def statements(body: Sequence[ast.stmt]) -> Iterator[tuple[ast.stmt, bool]]:
    """The statements of one scope in order, each with whether it stands in a nested block."""
    stack = [(statement, False) for statement in reversed(body)]
    while stack:
        item = stack.pop()
        yield item
        node = item[0]
        if type(node) in _BLOCKS:
            inner = [*getattr(node, "body", ())]
            for part in getattr(node, "handlers", None) or getattr(node, "cases", ()):
                inner += part.body
            inner += [*getattr(node, "orelse", ()), *getattr(node, "finalbody", ())]
            stack += [(statement, True) for statement in reversed(inner)]


def _whole_targets(statement: ast.stmt) -> list[ast.expr]:
    kind = type(statement)
    if kind is ast.Expr:  # the commonest statement that assigns nothing
        return []
    if isinstance(statement, ast.Assign | ast.Delete):
        return [*statement.targets]
    if isinstance(statement, ast.AugAssign | ast.For | ast.AsyncFor):
        return [statement.target]
    if isinstance(statement, ast.AnnAssign) and statement.value:
        return [statement.target]
    return [item.optional_vars for item in getattr(statement, "items", ()) if item.optional_vars]


def targets(statement: ast.stmt) -> list[ast.expr]:
    """The names, attributes and items that a statement assigns to."""
    found = _whole_targets(statement)
    for target in found:  # grows while it is read
        if isinstance(target, ast.Tuple | ast.List):
            found += target.elts
        elif isinstance(target, ast.Starred):
            found.append(target.value)
    return found


def dotted(node: ast.expr) -> str:
    """`a.b.c` for such an expression; the part after the last call or item for others."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])


def last_name(node: ast.AST) -> str | None:
    """The identifier that a node ends in or defines: `c` of `a.b.c`, of `c=1` or of `def c`."""
    for field in ("attr", "id", "arg", "name"):
        if isinstance(name := getattr(node, field, None), str):
            return name
    return None


def any_inside(nodes: Sequence[Located], outer: Located) -> bool:
    """Whether one of `nodes`, which are sorted by line, starts on one of the lines of `outer`."""
    index = bisect_left(nodes, outer.lineno, key=_line)
    return index < len(nodes) and nodes[index].lineno <= (outer.end_lineno or outer.lineno)


def _line(node: Located) -> int:
    return node.lineno


class SourceFile:
    """Parsed code. For a notebook, `cells` has the first line and the number of each cell."""

    def __init__(self, path: str, text: str, cells: Sequence[tuple[int, int]] = ()) -> None:
        self.path, self.text, self.cells = path, text, cells
        self.tree = parse(text)
        self.definitions: list[tuple[Definition, _Parents]] = []
        self.stores: dict[str, list[Store]] = {}
        self.stores_on_self: dict[Definition, dict[str, list[Store]]] = {}  # by class, and by name
        self.stored_on_others: set[str] = set()  # the attributes set on objects other than `self`
        self.rebound: set[str] = set()  # the names in `global` and `nonlocal` statements
        self._subscripted: set[str | None] = set()
        self._found: dict[tuple[str, ...], list[ast.AST]] = {}
        self._calls: dict[tuple[str, ...], list[ast.Call]] = {}
        self._index(self.tree.body, ())

    def _index(self, body: list[ast.stmt], parents: _Parents) -> None:
        for node, _ in statements(body):
            if isinstance(node, Definition):
                self.definitions.append((node, parents))
                self._index(node.body, (*parents, node))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.rebound.update(node.names)
            for target in targets(node):
                if isinstance(target, ast.Attribute):
                    self._add_store(target, node, parents)
                elif isinstance(target, ast.Subscript):
                    self._subscripted.add(last_name(target.value))

    def _add_store(self, target: ast.Attribute, node: ast.stmt, parents: _Parents) -> None:
        store = Store(node, parents)
        self.stores.setdefault(target.attr, []).append(store)
        classes = [parent for parent in parents if isinstance(parent, ast.ClassDef)]
        if getattr(target.value, "id", "") != "self":
            self.stored_on_others.add(target.attr)
        elif classes:
            self.stores_on_self.setdefault(classes[-1], {}).setdefault(target.attr, []).append(
                store
            )

    @cached_property
    def lines(self) -> list[str]:
        """The text, split as Python counts its lines."""
        return self.text.split("\n")

    def around(self, line: int) -> _Parents:
        """The definitions that hold this line, the outermost first."""
        index = bisect_right(self.definitions, line, key=lambda found: found[0].lineno)
        node, parents = self.definitions[index - 1] if index else (None, ())
        return tuple(it for it in (*parents, node) if it and line <= (it.end_lineno or 0))

    def nodes_near(self, *patterns: str) -> list[ast.AST]:
        """The nodes that span a line on which one of the regexes matches, without docstrings.

        This is a short cut for `ast.walk`. The caller still has to look at each node.
        """
        if patterns not in self._found:
            rows, row, offset = [], 1, 0
            # One search for each is faster, since `re` is quick only after a literal start.
            for start in sorted(it.start() for p in patterns for it in re.finditer(p, self.text)):
                row, offset = row + self.text.count("\n", offset, start), start
                rows.append(row)
            self._found[patterns] = _nodes_on(self.tree, rows) if rows else []
        return self._found[patterns]

    def calls(self, *names: str) -> list[ast.Call]:
        """The calls of a function, class or method with one of these names, sorted by line."""
        if names not in self._calls:
            nodes = self.nodes_near(*(rf"{re.escape(name)}\b" for name in names))
            calls = [node for node in nodes if isinstance(node, ast.Call)]
            self._calls[names] = sorted(
                (it for it in calls if last_name(it.func) in names), key=_line
            )
        return self._calls[names]

    @cached_property
    def yields(self) -> list[ast.expr]:
        """Its `yield` expressions, sorted by line."""
        found = [it for it in self.nodes_near("yield") if isinstance(it, ast.Yield | ast.YieldFrom)]
        return sorted(found, key=_line)

    def mentions(self, name: str) -> bool:
        """Whether the code has this identifier, or this very string."""
        nodes = self.nodes_near(re.escape(name))
        return any(name in (last_name(node), getattr(node, "value", None)) for node in nodes)

    def changes(self, name: str) -> bool:
        """Whether the file may change the content of a list or dict of this name."""
        return name in self._subscripted or name in self._mutated

    @cached_property
    def _mutated(self) -> set[str | None]:
        methods = [call.func for call in self.calls(*_MUTATORS)]
        return {last_name(it.value) for it in methods if isinstance(it, ast.Attribute)}

    def place(self, line: int, byte_offset: int = 0) -> Place:
        """The place that the syntax tree gives as `lineno` and `col_offset`."""
        text, cell = self.lines[line - 1], None
        column = len(text.encode(errors="replace")[:byte_offset].decode(errors="ignore")) + 1
        if self.cells:
            first, cell = self.cells[bisect_right(self.cells, line, key=lambda c: c[0]) - 1]
            line -= first - 1
        return Place(self.path, line, column, cell, text)

    def row(self, place: Place) -> int:
        """The line of a place in `text`, which in a notebook is not its line in the cell."""
        first = next((first for first, cell in self.cells if cell == place.cell), 1)
        return place.line + first - 1

    def step(self, name: str, node: Located) -> Step:
        """The step that spans an expression, or the head of a definition."""
        last = node.end_lineno or node.lineno
        if isinstance(node, Definition):
            last = max(node.lineno, node.body[0].lineno - 1)
        place = self.place(node.lineno, node.col_offset)
        return Step(name, place, place.line + last - node.lineno)

    def comments(self) -> Iterator[tuple[Place, str]]:
        """Each comment with its place."""
        with suppress(tokenize.TokenError, SyntaxError):  # it is stricter than the parser
            for token in tokenize.generate_tokens(io.StringIO(self.text).readline):
                if token.type == tokenize.COMMENT:
                    line, column = token.start
                    yield self.place(line)._replace(column=column + 1), token.string


def _nodes_on(tree: ast.AST, rows: Sequence[int]) -> list[ast.AST]:
    nodes = [tree]
    for node in nodes:  # grows while it is read
        if type(node) is ast.Expr and type(node.value) is ast.Constant:
            continue
        for child in ast.iter_child_nodes(node):
            start = (getattr(child, "decorator_list", None) or [child])[0]
            first, last = getattr(start, "lineno", 1), getattr(child, "end_lineno", math.inf)
            if child._fields and bisect_left(rows, first) < bisect_right(rows, last):
                nodes.append(child)
    return nodes
