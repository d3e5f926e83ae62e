"""One file of Python code: reading it within limits, and looking things up in its syntax tree."""

import ast
import io
import math
import os
import re
import symtable
import sys
import tokenize
import warnings
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import decode_source
from typing import NamedTuple

from hooklog._check import syntax
from hooklog._check.finding import Link, Place
from hooklog._check.outline import Outline
from hooklog._check.syntax import Definition, last_name
from hooklog._core.errors import HookLogError

MAX_CODE_BYTES = 2 * 2**20
MAX_FILE_BYTES = 64 * 2**20  # a notebook is mostly its outputs
TOO_DEEP = "its code nests too deeply", "Split the longest expression or chain of `elif`."

_DEFINITIONS = {ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef}
_Parents = tuple[Definition, ...]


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
            return file.read(min(os.path.getsize(path), MAX_FILE_BYTES) + 1)
    except OSError as error:
        problem = f"it cannot be read ({error.strerror})"
        raise SourceError(problem, "Make it readable, or exclude it.") from None


def check_size(size: int, limit: int) -> None:
    """Raise SourceError if a file of `size` bytes is over `limit`."""
    if size > limit:
        raise SourceError(f"it is larger than {limit >> 20} MiB", "Split it, or exclude it.")


def python_source(path: str, data: bytes) -> "SourceFile":
    """A Python file, decoded as Python does it. Raises SourceError."""
    check_size(len(data), MAX_CODE_BYTES)
    try:
        text = decode_source(data)
    except (SyntaxError, ValueError, LookupError) as error:
        raise SourceError(f"its text cannot be decoded ({error})", "Save it as UTF-8.") from None
    return SourceFile(path, text)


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


class SourceFile:
    """Parsed code. For a notebook, `cells` has the first line and the number of each cell."""

    def __init__(self, path: str, text: str, cells: Sequence[tuple[int, int]] = ()) -> None:
        self.path, self.text, self.cells = path, text, cells
        self.tree = parse(text)
        self.lines = text.split("\n")
        self.definitions: list[tuple[Definition, _Parents]] = []
        self.stores: dict[str, list[Store]] = defaultdict(list)  # by the attribute's name
        self.stores_on_self: dict[tuple[Definition, str], list[Store]] = defaultdict(list)  # class
        self.stored_on_others: set[str] = set()  # the attributes set on objects other than `self`
        self.rebound: set[str] = set()  # the names in `global` and `nonlocal` statements
        self.outline = cache(Outline)
        self.nodes_near = cache(self._find_nodes_near)
        self.calls = cache(self._find_calls)
        self.changes = cache(self._find_change)
        self._index(self.tree.body, ())

    def _index(self, body: list[ast.stmt], parents: _Parents) -> None:
        for node in syntax.statements(body):
            kind = type(node)
            if kind in _DEFINITIONS:
                self.definitions.append((node, parents))
                self._index(node.body, (*parents, node))
            elif kind is ast.Global or kind is ast.Nonlocal:
                self.rebound.update(node.names)
            for target in syntax.targets(node):
                if type(target) is ast.Attribute:
                    self._add_store(target, Store(node, parents))

    def _add_store(self, target: ast.Attribute, store: Store) -> None:
        self.stores[target.attr].append(store)
        classes = [it for it in store.parents if isinstance(it, ast.ClassDef)]
        if getattr(target.value, "id", "") != "self":
            self.stored_on_others.add(target.attr)
        elif classes:
            self.stores_on_self[classes[-1], target.attr].append(store)

    def around(self, line: int) -> _Parents:
        """The definitions that hold this line, the outermost first."""
        index = bisect_right(self.definitions, line, key=lambda found: found[0].lineno)
        node, parents = self.definitions[index - 1] if index else (None, ())
        return tuple(it for it in (*parents, node) if it and line <= (it.end_lineno or 0))

    def _find_nodes_near(self, *patterns: str) -> list[ast.AST]:
        """The nodes that span a line on which one of the regexes matches, without docstrings.

        This is a short cut for `ast.walk`. The caller still has to look at each node.
        """
        rows = []
        row = 1
        offset = 0
        for start in sorted(it.start() for p in patterns for it in re.finditer(p, self.text)):
            row += self.text.count("\n", offset, start)
            offset = start
            rows.append(row)
        return _nodes_on(self.tree, rows) if rows else []

    def _find_calls(self, *names: str) -> list[ast.Call]:
        """The calls of a function, class or method with one of these names."""
        nodes = self.nodes_near(*(rf"{re.escape(name)}\b" for name in names))
        return [it for it in nodes if isinstance(it, ast.Call) and last_name(it.func) in names]

    def mentions(self, name: str) -> bool:
        """Whether the code has this identifier, or this very string."""
        nodes = self.nodes_near(re.escape(name))
        return any(name in (last_name(node), getattr(node, "value", None)) for node in nodes)

    def _find_change(self, name: str) -> bool:
        """Whether the file may change the content of a list or dict of this name."""
        nodes = self.nodes_near(rf"{re.escape(name)}\b")
        return any(last_name(it) == name for node in nodes for it in syntax.changed_by(node))

    def text_of(self, body: Sequence[ast.stmt]) -> str:
        """The text from the first of some statements to the end of the last one's line."""
        first, *rest = self.lines[body[0].lineno - 1 : body[-1].end_lineno]
        return "\n".join([first[_column(first, body[0].col_offset) :], *rest])

    def place(self, line: int, byte_offset: int = 0) -> Place:
        """The place that the syntax tree gives as `lineno` and `col_offset`."""
        text = self.lines[line - 1]
        cell = None
        column = _column(text, byte_offset) + 1
        if self.cells:
            first, cell = self.cells[bisect_right(self.cells, line, key=lambda c: c[0]) - 1]
            line -= first - 1
        return Place(self.path, line, column, cell, text)

    def link(self, name: str, node: ast.stmt | ast.expr) -> Link:
        """The link that spans an expression, or the head of a definition."""
        last = node.end_lineno or node.lineno
        if isinstance(node, Definition):
            last = max(node.lineno, node.body[0].lineno - 1)
        place = self.place(node.lineno, node.col_offset)
        return Link(name, place, place.line + last - node.lineno)

    def comments(self) -> Iterator[tuple[Place, str]]:
        """Each comment with its place."""
        with suppress(tokenize.TokenError, SyntaxError):  # it is stricter than the parser
            for token in tokenize.generate_tokens(io.StringIO(self.text).readline):
                if token.type == tokenize.COMMENT:
                    line, column = token.start
                    yield self.place(line)._replace(column=column + 1), token.string


def _column(line: str, byte_offset: int) -> int:
    """The index in a line for an offset of the syntax tree, which counts bytes of UTF-8."""
    return len(line.encode(errors="replace")[:byte_offset].decode(errors="ignore"))


def _nodes_on(tree: ast.AST, rows: Sequence[int]) -> list[ast.AST]:
    nodes = [tree]
    for node in nodes:  # grows while it is read
        if type(node) is ast.Expr and type(node.value) is ast.Constant:
            continue
        for child in ast.iter_child_nodes(node):
            start = (getattr(child, "decorator_list", None) or [child])[0]
            first = getattr(start, "lineno", 1)
            last = getattr(child, "end_lineno", math.inf)
            if child._fields and bisect_left(rows, first) < bisect_right(rows, last):
                nodes.append(child)
    return nodes
