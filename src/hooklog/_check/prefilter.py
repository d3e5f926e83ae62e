"""Which files are worth parsing. Searching bytes is a hundred times cheaper than parsing them.

A file counts if it logs, monitors or defines a dead hook; then, round by round, if it names a
method, a function or a mixin that was found to log. Each pattern here starts with a literal,
which is what makes `re` fast.
"""

import ast
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import accumulate

from hooklog._check.monitors import may_monitor
from hooklog._check.program import Program, Scope
from hooklog._check.source import TOO_DEEP, SourceError

_LIBRARIES = ("torch", "np", "numpy", "jnp", "math", "tf", "mx", "wandb", "console", "experiment")
_METHOD = re.compile(rb"\.(?:(?<=self\.)|(?<=\)\.)|(?<=module\.)|(?<=model\.)|(?<=trainer\.))\w+")
_IMPORTED = re.compile(rb"import +(\([^)]{0,4000}|.*)")
_DEF = re.compile(rb"def +(\w+)")
_GUARDED_LOG = re.compile(rb"""log *= *["'](\w+)""")
_WORD = re.compile(rb"\w+")
_RECEIVER = re.compile(r"(?<![\w.])(\w+)(?:\([\w, ]*\)|\.lightning_module)?$")
_ARGUMENTS = re.compile(r"\([^)]{0,500}\)?")

_Mark = tuple[int, set[str]]  # a place in the text, and the objects that are used there


def select(
    program: Program,
    files: Mapping[str, bytes],
    always: Iterable[str],
    is_suspect: Callable[[str], object],
) -> list[Scope]:
    """The files that may hold a fault, parsed. `is_suspect` knows the names of dead hooks."""
    guards = [data for data in files.values() if b"guard(" in data]
    named = {name.decode() for data in guards for name in _GUARDED_LOG.findall(data)}
    logs = {"log", "log_dict", program.settings.log, *named}
    log_call = re.compile(_log_call(logs).encode())
    defined = {path: set(_DEF.findall(data)) for path, data in files.items() if b"class " in data}
    dead = {name for name in set().union(*defined.values()) if is_suspect(name.decode())}
    first = {*always, *(path for path, names in defined.items() if names & dead)}
    first |= {path for path, data in files.items() if log_call.search(data) or _counts(data)}

    read = cache(lambda path: (scope := program.load(path)) and _File(scope))
    work = [
        (path, name)
        for path in sorted(first)
        for name in ("", *(f"def {name.decode()}" for name in dead & defined.get(path, set())))
    ]
    users, done = cache(lambda: _users(files)), set(work)
    for path, name in work:  # grows while it is read
        try:
            file = read(path)
            found = [*file.holders(file.uses(name) if name else file.logs(logs))] if file else []
        except RecursionError:
            program.failures[path] = SourceError(*TOO_DEEP)
            continue
        for holder in found:
            paths = [path, *(() if holder[1:] in logs else users().pop(holder.encode(), ()))]
            if not holder.startswith("."):  # it may be reached through its module
                stem = os.path.basename(path.removesuffix(".py").removesuffix(f"{os.sep}__init__"))
                importers = users().get(os.fsencode(stem), ())
                paths += [other for other in importers if holder.encode() in files[other]]
            work += sorted({(other, holder) for other in paths} - done)
            done.update((other, holder) for other in paths)
    return list(filter(None, map(program.load, sorted({path for path, _ in work}))))


def _log_call(methods: set[str]) -> str:
    """A call with arguments, or the method as a value."""
    names = "|".join(map(re.escape, sorted(methods)))
    others = "".join(rf"(?<!\b{library}\.log)" for library in _LIBRARIES)
    return rf"\.(?:{names})\b{others}(?:\s*\((?!\))|(?<!\)\.log) *[,)\n\r])"


def _counts(data: bytes) -> bool:
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # which hides what it holds
    return is_utf16 or may_monitor(data)


def _users(files: Mapping[str, bytes]) -> dict[bytes, list[str]]:
    """The files that use each `.method`, and that import each `name`."""
    users: dict[bytes, list[str]] = {}
    for path, data in files.items():
        if b"def " in data or b"class " in data:
            tokens = {*_METHOD.findall(data), *_WORD.findall(b" ".join(_IMPORTED.findall(data)))}
            for token in tokens | {b".forward"} if b"self(" in data else tokens:
                users.setdefault(token, []).append(path)
    return users


class _File:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.text = scope, scope.source.text

    @cached_property
    def _line_ends(self) -> list[int]:
        return list(accumulate(len(line) + 1 for line in self.scope.source.lines))

    @cached_property
    def _attributes(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for match in re.finditer(r"\.\w+", self.text):
            found.setdefault(match[0], []).append(match.start())
        return found

    def _received(self, at: int) -> _Mark:
        return at, set(_RECEIVER.findall(self.text[max(0, at - 50) : at]))

    def logs(self, methods: set[str]) -> list[_Mark]:
        return [self._received(it.start()) for it in re.finditer(_log_call(methods), self.text)]

    def uses(self, name: str) -> Iterator[_Mark]:
        """Each use of a `.method` with its receiver, or of a function with its arguments."""
        if name.startswith("."):
            yield from map(self._received, self._attributes.get(name, ()))
            name = "self(" if name == ".forward" else ""
        for match in re.finditer(re.escape(name), self.text) if name else ():
            call = _ARGUMENTS.match(self.text, match.end())
            given = re.findall(r"(?<![\w.])(\w+)\s*[,)]", call[0]) if call else []
            yield match.start(), {"self"} if name.startswith(("def ", "self(")) else set(given)

    def holders(self, marks: Iterable[_Mark]) -> Iterator[str]:
        """The `.methods`, functions and mixins that do what is marked with an object given."""
        found: dict[str, None] = {}
        for at, objects in marks:
            row = bisect_right(self._line_ends, at) + 1
            nodes = self.scope.source.around(row)
            cls = None
            for depth, node in enumerate(nodes, 1):
                if isinstance(node, ast.ClassDef):
                    cls = self.scope.inner(*nodes[:depth]).cls
                    counts = depth == len(nodes) and row <= node.body[0].lineno  # as a base
                else:
                    params = [param.arg for param in (*node.args.args, *node.args.kwonlyargs)]
                    counts = bool(cls and cls.role) or not objects.isdisjoint(["super", *params])
                    if counts and not node.name.startswith("__") and (cls or depth == 1):
                        found[f".{node.name}" if cls else node.name] = None
                if counts and cls and cls.role is None:
                    found[cls.name] = None
        return iter(found)
