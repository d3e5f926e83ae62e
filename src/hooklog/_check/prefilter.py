"""Which files are worth parsing. Searching bytes is a hundred times cheaper than parsing them.

A file counts if it logs, monitors or defines a dead hook; then, round by round, if it names a
function or a mixin that was found to log.
"""

import ast
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping

from hooklog._check.monitors import MENTION
from hooklog._check.program import Program, Scope

_NOT_A_MODULE = ("torch", "np", "numpy", "jnp", "math", "tf", "mx", "wandb", "console")
_DEF = re.compile(rb"def +(\w+)")
_MONITOR = re.compile(MENTION.encode())


class Prefilter:
    def __init__(self, program: Program, is_suspect: Callable[[str], bool]) -> None:
        """`is_suspect` tells whether a method of some name may be a dead hook."""
        self._program, self._is_suspect = program, is_suspect
        self._suspects: dict[bytes, bool] = {}
        names = "|".join(map(re.escape, {"log", "log_dict", program.settings.log}))
        others = "".join(rf"(?<!\b{name}\.)" for name in _NOT_A_MODULE)
        # A call with arguments, or the method as a value. Each pattern starts with a literal,
        # which is what makes `re` fast.
        self._log = rf"\.{others}(?:{names})\b(?:\s*\((?!\))|(?<!\)\.log) *[,)\n\r])"

    def select(self, files: Mapping[str, bytes], always: Iterable[str]) -> list[Scope]:
        """The parsed files that may hold a fault."""
        log = re.compile(self._log.encode())
        first = {*always, *(path for path, data in files.items() if self._counts(data, log))}
        rest = {path: data for path, data in files.items() if path not in first}
        chosen = self._load(path for path in files if path in first)
        methods: set[str] = set()
        others: set[str] = set()
        searches = [(self._log, chosen)]
        while True:
            found = [self._loggers(file, mark) for mark, among in searches for file in among]
            new_methods = {name for names, _ in found for name in names} - methods
            new_others = {name for _, names in found for name in names} - others
            if not new_methods and not new_others:
                return chosen
            methods |= new_methods
            others |= new_others
            wanted = _callers(rest, new_methods, new_others)
            added = self._load(wanted)
            for path in wanted:
                del rest[path]
            searches = [(_mark(new_methods, new_others), chosen), (_mark(methods, others), added)]
            chosen = chosen + added

    def _load(self, paths: Iterable[str]) -> list[Scope]:
        return list(filter(None, map(self._program.load, paths)))

    def _counts(self, data: bytes, log: re.Pattern[bytes]) -> bool:
        if log.search(data) or data.startswith((b"\xff\xfe", b"\xfe\xff")):
            return True
        if b"guard(" in data and b"hooklog" in data:
            return True
        if (b"monitor" in data or b"EarlyStopping" in data) and _MONITOR.search(data):
            return True
        for name in set(_DEF.findall(data)) if b"class " in data else ():
            if name not in self._suspects:
                self._suspects[name] = self._is_suspect(name.decode())
            if self._suspects[name]:
                return True
        return False

    def _loggers(self, file: Scope, mark: str) -> tuple[set[str], set[str]]:
        """The methods that hold `mark`; and such functions and mixins, which others name."""
        text, rows, row, at = file.source.text, [], 1, 0
        for match in re.finditer(mark, text):
            row, at = row + text.count("\n", at, match.start()), match.start()
            rows.append(row)
        methods, others = set(), set()
        for node, parents in file.source.definitions if rows else ():
            if not _any_between(rows, node.lineno, node.end_lineno or 0):
                continue
            if isinstance(node, ast.ClassDef):
                cls = file.inner(*parents, node).cls
                if cls and (cls.role is None or cls.guard):
                    others.add(node.name)
            elif not parents:
                if node.args.args or node.args.kwonlyargs:
                    others.add(node.name)
            elif not node.name.startswith("__"):
                methods.add(node.name)
        return methods, others


def _any_between(rows: list[int], first: int, last: int) -> bool:
    index = bisect_left(rows, first)
    return index < len(rows) and rows[index] <= last


def _method_mark(methods: set[str]) -> str:
    receivers = "|".join(rf"(?<={re.escape(end)}\.)" for end in ("self", ")", "module", "model"))
    calls = rf"\.(?:{receivers})(?:{'|'.join(sorted(methods))})\b" if methods else "(?!)"
    return calls + r"|self\(" * ("forward" in methods)


def _mark(methods: set[str], others: set[str]) -> str:
    return _method_mark(methods) + "".join(rf"|\b{name}\b" for name in sorted(others))


def _callers(files: Mapping[str, bytes], methods: set[str], others: set[str]) -> list[str]:
    calls = re.compile(_method_mark(methods).encode())
    words = [name.encode() for name in others]
    named = re.compile(rb"\b(?:%b)\b" % b"|".join(words))
    return [
        path
        for path, data in files.items()
        if (methods and calls.search(data))
        or (any(word in data for word in words) and named.search(data))
    ]
