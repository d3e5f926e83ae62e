"""Which files are worth parsing. Searching bytes is a hundred times cheaper than parsing them.

A file counts if it logs, monitors or defines a dead hook; then, round by round, if it names a
method, a function or a mixin that was found to log. Each pattern here starts with a literal,
which is what makes `re` fast.
"""

import ast
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping

from hooklog._check.monitors import may_monitor
from hooklog._check.program import Program, Scope

_LIBRARIES = ("torch", "np", "numpy", "jnp", "math", "tf", "mx", "wandb", "console", "experiment")
_RECEIVER = r"\.(?:(?<=self\.)|(?<=\)\.)|(?<=module\.)|(?<=model\.)|(?<=trainer\.))"
_METHOD = re.compile(rf"{_RECEIVER}\w+".encode())
_IMPORTED = re.compile(rb"import +(\([^)]{0,4000}|.*)")
_DEF = re.compile(rb"def +(\w+)")
_ARGUMENTS = re.compile(r"\([^)]{0,500}\)?")
_GUARDED_LOG = re.compile(rb"""log *= *["'](\w+)""")
_WORD = re.compile(rb"\w+")


def select(
    program: Program,
    files: Mapping[str, bytes],
    always: Iterable[str],
    is_suspect: Callable[[str], object],
) -> list[Scope]:
    """The files that may hold a fault, parsed. `is_suspect` knows the names of dead hooks."""
    guards = [data for data in files.values() if b"guard(" in data]
    named = {name.decode() for data in guards for name in _GUARDED_LOG.findall(data)}
    log = _log_call({"log", "log_dict", program.settings.log, *named})
    log_bytes = re.compile(log.encode())
    defined = {path: set(_DEF.findall(data)) for path, data in files.items() if b"class " in data}
    dead = {name for name in set().union(*defined.values()) if is_suspect(name.decode())}
    first = {*always, *(path for path, names in defined.items() if names & dead)}
    first |= {path for path, data in files.items() if log_bytes.search(data) or _counts(data)}
    chosen = {path: program.load(path) for path in files if path in first}

    work = [
        (file, name)
        for path, file in chosen.items()
        for mark in (log, *(rf"def {name.decode()}\b" for name in dead & defined.get(path, set())))
        if file
        for name in _holders(file, mark)
    ]
    users = _users(files) if work else {}
    done: set[tuple[str, str]] = set()
    while work:
        home, name = work.pop()
        paths = users.pop(name.encode(), []) if name not in (".log", ".log_dict") else []
        if not name.startswith("."):  # it may be reached through its module
            stem = os.path.basename(home.source.path.removesuffix(".py").removesuffix("/__init__"))
            paths += [
                path for path in users.get(os.fsencode(stem), ()) if name.encode() in files[path]
            ]
        for path in (home.source.path, *paths):
            if (path, name) not in done:
                done.add((path, name))
                file = chosen[path] = program.load(path)
                work += [(file, found) for found in _holders(file, _use(name))] if file else []
    return [file for _, file in sorted(chosen.items()) if file]


def _log_call(methods: set[str]) -> str:
    """A call with arguments, or the method as a value."""
    names = "|".join(map(re.escape, sorted(methods)))
    others = "".join(rf"(?<!\b{library}\.log)" for library in _LIBRARIES)
    return rf"\.(?:{names})\b{others}(?:\s*\((?!\))|(?<!\)\.log) *[,)\n\r])"


def _counts(data: bytes) -> bool:
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):  # UTF-16, which hides what it holds
        return True
    return may_monitor(data)


def _users(files: Mapping[str, bytes]) -> dict[bytes, list[str]]:
    """The files that use each `.method`, and that import each `name`."""
    users: dict[bytes, list[str]] = {}
    for path, data in files.items():
        if b"def " in data or b"class " in data:
            tokens = {*_METHOD.findall(data), *_WORD.findall(b" ".join(_IMPORTED.findall(data)))}
            for token in tokens | {b".forward"} if b"self(" in data else tokens:
                users.setdefault(token, []).append(path)
    return users


def _use(name: str) -> str:
    return rf"{re.escape(name)}\b" + r"|self\(" * (name == ".forward")


def _holders(file: Scope, mark: str) -> Iterator[str]:
    """The `.methods`, functions and mixins that do what `mark` finds, with an object given."""
    text, rows, row, at = file.source.text, [], 1, 0
    objects = []
    for match in re.finditer(mark, text):
        row, at = row + text.count("\n", at, match.start()), match.start()
        rows.append(row)
        objects.append(_objects(text, match))
    mixins = set()
    for node, parents in file.source.definitions if rows else ():
        last = node.body[0].lineno - 1 if isinstance(node, ast.ClassDef) else node.end_lineno or 0
        inside = objects[bisect_left(rows, node.lineno) : bisect_right(rows, last)]
        if not inside:
            continue
        if isinstance(node, ast.ClassDef):
            mixins.add((*parents, node))
        elif not node.name.startswith("__"):
            params = {"super", *(param.arg for param in (*node.args.args, *node.args.kwonlyargs))}
            is_method = bool(parents) and isinstance(parents[-1], ast.ClassDef)
            cls = file.inner(*parents).cls if is_method else None
            if (cls and cls.role) or any(params & words for words in inside):
                if is_method or not parents:
                    yield "." * is_method + node.name
                mixins.add(parents)
    classes = [file.inner(*nodes).cls for nodes in mixins]
    yield from (cls.name for cls in classes if cls and cls.role is None)


def _objects(text: str, match: re.Match[str]) -> set[str]:
    """The receiver of a method; the arguments of a function."""
    if match[0].startswith(("def ", "self(")):
        return {"self"}
    if match[0].startswith("."):
        before = text[max(0, match.start() - 50) : match.start()]
        return set(re.findall(r"(?<![\w.])(\w+)(?:\([\w, ]*\)|\.lightning_module)?$", before))
    call = _ARGUMENTS.match(text, match.end())
    return set(re.findall(r"(?<![\w.])(\w+)\s*[,)]", call[0])) if call else set()
