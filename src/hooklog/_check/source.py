"""One file of code: reading it within limits, and places in it."""

import ast
import io
import os
import re
import symtable
import sys
import tokenize
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from hooklog._core.errors import HookLogError

MAX_CODE_BYTES = 2 * 2**20
MAX_FILE_BYTES = 64 * 2**20  # a notebook is mostly its outputs
TOO_DEEP = "its code nests too deeply", "Split the longest expression or chain of `elif`."

Def = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Def | ast.ClassDef
Located = ast.stmt | ast.expr
_IGNORE = re.compile(r"#\s*hooklog:\s*ignore\b(?:\s*\[([^]]*)\]|(?!\s*\[))", re.IGNORECASE)


class SourceError(HookLogError):
    """A file cannot be read or parsed."""

    def __init__(self, problem: str, fix: str, line: int = 1, cell: int | None = None) -> None:
        self.problem, self.fix, self.line, self.cell = problem, fix, line, cell
        super().__init__(f"{problem}. {fix}")


class Place(NamedTuple):
    """`line` and `column` count from 1; in a notebook, within `cell`."""

    path: str
    line: int = 1
    column: int = 1
    cell: int | None = None
    text: str = ""


class Store(NamedTuple):
    """A statement that sets or changes an attribute of `receiver`."""

    receiver: str
    statement: ast.stmt
    parents: tuple[Definition, ...]


def shown(path: str) -> str:
    """Relative, if it lies under the current folder."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def read_bytes(path: str) -> bytes:
    """The file's content, cut off just past the limit."""
    try:
        with open(path, "rb") as file:
            start = file.read(2**16)  # most files end here, and read(n) allocates n bytes
            return start + file.read(MAX_FILE_BYTES) if len(start) == 2**16 else start
    except OSError as error:
        raise SourceError(f"it cannot be read ({error.strerror})", "Check its rights.") from None


def decode(data: bytes) -> str:
    """As Python does, by the byte-order mark or the coding line."""
    check_size(len(data), MAX_CODE_BYTES)
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, ValueError, LookupError) as error:
        raise SourceError(f"it is not text ({error})", "Save it as UTF-8.") from None


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise SourceError(f"it is larger than {limit >> 20} MiB", "Split it, or exclude it.")


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in other people's strings
            if sys.version_info < (3, 11) and len(text) > 20_000:
                # Its ast.parse crashes on a very long `a + b + ...`, which symtable refuses.
                with suppress(SyntaxError):
                    symtable.symtable(text, "", "exec")
            return ast.parse(text)
    except (RecursionError, MemoryError):
        raise SourceError(*TOO_DEEP) from None
    except (SyntaxError, ValueError) as error:
        raise SourceError(
            f"it cannot be parsed ({getattr(error, 'msg', error)})",
            "Mend the syntax, or run hooklog on a Python that is as new as the code.",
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


_BLOCKS = {
    kind
    for kind in ast.stmt.__subclasses__()
    if {"body", "cases"} & {*kind._fields} and "name" not in kind._fields
}


def targets(statement: ast.stmt) -> list[ast.expr]:
    """The names, attributes and items that a statement assigns to."""
    if isinstance(statement, ast.Assign | ast.Delete):
        found = [*statement.targets]
    elif isinstance(statement, ast.AugAssign | ast.For | ast.AsyncFor):
        found = [statement.target]
    elif isinstance(statement, ast.AnnAssign):
        found = [statement.target] if statement.value else []
    elif isinstance(statement, ast.With | ast.AsyncWith):
        found = [item.optional_vars for item in statement.items if item.optional_vars]
    else:
        return []
    for target in found:  # grows while it is read
        if isinstance(target, ast.Tuple | ast.List):
            found += target.elts
        elif isinstance(target, ast.Starred):
            found.append(target.value)
    return found


class Source:
    """Parsed code. For a notebook, `cells` has the first line and the number of each cell."""

    def __init__(self, path: str, text: str, cells: Sequence[tuple[int, int]] = ()) -> None:
        self.path, self.text, self.cells = path, text, cells
        self.tree = parse(text)
        self.definitions: list[tuple[Definition, tuple[Definition, ...]]] = []
        self.stores: dict[str, list[Store]] = {}
        self._has: dict[str, bool] = {}
        self._index(self.tree.body, ())

    def _index(self, body: list[ast.stmt], parents: tuple[Definition, ...]) -> None:
        for node, _ in statements(body):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self.definitions.append((node, parents))
                self._index(node.body, (*parents, node))
            for target in targets(node):
                if isinstance(target, ast.Attribute):
                    store = Store(getattr(target.value, "id", ""), node, parents)
                    self.stores.setdefault(target.attr, []).append(store)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def around(self, line: int) -> tuple[Definition, ...]:
        """The definitions that hold this line, the outermost first."""
        index = bisect_right(self.definitions, line, key=lambda found: found[0].lineno)
        node, parents = self.definitions[index - 1] if index else (None, ())
        return tuple(it for it in (*parents, node) if it and line <= (it.end_lineno or 0))

    def has(self, text: str) -> bool:
        if text not in self._has:
            self._has[text] = text in self.text
        return self._has[text]

    def segment(self, node: Located) -> str:
        return "\n".join(self.lines[node.lineno - 1 : node.end_lineno])

    def changes(self, name: str) -> bool:
        """Whether the file may change the content of a list or dict of this name."""
        change = (
            r"(\[.*\] *[-+|]?=[^=]|\.(update|pop|setdefault|append|extend|insert|add|remove)\()"
        )
        return re.search(re.escape(name) + change, self.text) is not None

    def place(self, node: Located) -> Place:
        line, text, cell = node.lineno, self.lines[node.lineno - 1], None
        column = len(text.encode(errors="replace")[: node.col_offset].decode(errors="ignore")) + 1
        if self.cells:
            first, cell = self.cells[bisect_right(self.cells, line, key=lambda c: c[0]) - 1]
            line -= first - 1
        return Place(self.path, line, column, cell, text)

    def ignores(self, code: str, node: Located) -> bool:
        """Whether a comment on the call, or on the head of the `def`, silences `code`."""
        last = node.end_lineno or node.lineno
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            last = max(node.lineno, node.body[0].lineno - 1)
        comments = [self._ignored.get(line) for line in range(node.lineno, last + 1)]
        return any(codes is not None and (not codes or code in codes) for codes in comments)

    @cached_property
    def _ignored(self) -> dict[int, list[str]]:
        found = {}
        if _IGNORE.search(self.text):
            try:
                for token in tokenize.generate_tokens(io.StringIO(self.text).readline):
                    if token.type == tokenize.COMMENT and (match := _IGNORE.search(token.string)):
                        found[token.start[0]] = re.findall(r"\w+", (match[1] or "").upper())
            except (tokenize.TokenError, SyntaxError):  # stricter than the parser, at the margins
                pass
        return found
