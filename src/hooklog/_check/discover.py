"""Finding the files to check, and the project that each belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from hooklog._core.errors import HookLogError
from hooklog._core.text import printable

_SUFFIX = re.compile(r"\.(py|ipynb|ya?ml)$", re.IGNORECASE)
_SKIPPED = {".git", ".hg", ".ipynb_checkpoints", ".nox", ".tox", ".venv", "venv", "__pycache__"}
_SKIPPED |= {"node_modules", "site-packages", "dist-packages"}
_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
# The files that make their folder a project. In a package, a setup.py is just a module.
_PROJECT_IN_PACKAGE = re.compile(
    r"\.git|hooklog\.toml|pyproject\.toml|setup\.cfg|Pipfile|PKG-INFO|.*\.dist-info"
)
_PROJECT = re.compile(
    rf"{_PROJECT_IN_PACKAGE.pattern}|setup\.py|requirements.*\.(txt|in)|environment.*\.ya?ml"
)


class Patterns:
    """Lines as in a .gitignore, for the paths under `folder`."""

    def __init__(self, folder: str | Path, lines: Iterable[str]) -> None:
        valid: list[Any] = []
        for line in lines:
            with suppress(ValueError, re.error):  # git passes over a bad pattern too
                valid += GitIgnoreSpec.from_lines([line]).patterns
        self._folder = os.path.join(folder, "")
        self._spec = GitIgnoreSpec(valid)

    def verdict(self, path: str) -> bool | None:
        """Whether `path` is left out; None if no pattern speaks of it. A folder ends in `/`."""
        is_below = path.startswith(self._folder)
        return self._spec.check_file(path.removeprefix(self._folder)).include if is_below else None


def is_under(path: str, tops: set[str]) -> bool:
    """Whether `path` is one of `tops`, or lies in one."""
    parent = os.path.dirname(path)
    return path in tops or (parent != path and is_under(parent, tops))


def discover(paths: Sequence[str]) -> dict[str, list[str]]:
    """The files in `paths` with the other files of their projects, by the project's folder.

    Those that belong to no project stand under "". Raises HookLogError if a path does not exist.
    """
    known: dict[str, str] = {}
    files = sorted({file for path in paths for file in _files_in(path)}, key=os.path.islink)
    roots = {file: _root_of(os.path.dirname(file), known) for file in files}
    asked = set(map(os.path.abspath, paths))
    for root in set(roots.values()):
        if root and not is_under(root, asked):
            roots |= {
                it: root for it in _walk(root) if _root_of(os.path.dirname(it), known) == root
            }
    # Of several ways to one file, the first counts.
    unique = {os.path.realpath(it) if os.path.islink(it) else it: it for it in reversed(roots)}
    projects = defaultdict(list)
    for file in sorted(unique.values()):
        projects[roots[file]].append(file)
    return projects


def _files_in(given: str) -> Iterable[str]:
    path = os.path.abspath(given)
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _walk(path)
    raise HookLogError(f"there is no file or folder `{printable(given)}`. Check its spelling.")


def _root_of(folder: str, known: dict[str, str]) -> str:
    if folder not in known:
        parent = os.path.dirname(folder)
        names = os.listdir(folder) if os.access(folder, os.R_OK) else []
        marks = _PROJECT_IN_PACKAGE if "__init__.py" in names else _PROJECT
        if any(map(marks.fullmatch, names)):
            known[folder] = folder
        else:
            known[folder] = "" if parent == folder else _root_of(parent, known)
    return known[folder]


def _ignore_files(folder: str | Path) -> Iterator[Patterns]:
    for name in (".git/info/exclude", ".gitignore"):
        with suppress(OSError):
            text = Path(folder, name).read_text("utf-8-sig", "surrogateescape")
            yield Patterns(folder, text.splitlines())


def _ignored_above(top: str) -> list[Patterns]:
    """The patterns of the repository around `top`, but for those that would hide all of it."""
    found: list[Patterns] = []
    for folder in Path(top).parents:
        found[:0] = [it for it in _ignore_files(folder) if not it.verdict(f"{top}/")]
        if (folder / ".git").exists():
            return found
    return []


def _walk(top: str) -> Iterator[str]:
    ignores = {os.path.dirname(top): _ignored_above(top)}
    for folder, subfolders, names in os.walk(top):
        entries = {*subfolders, *names}
        outer = [] if ".git" in entries else ignores[os.path.dirname(folder)]
        patterns = ignores[folder] = [*outer, *_ignore_files(folder)]
        if folder != top and entries & _ENVIRONMENT:
            subfolders.clear()
            continue
        subfolders[:] = [it for it in subfolders if not _is_ignored(f"{folder}/{it}/", patterns)]
        for name in filter(_SUFFIX.search, names):
            path = os.path.join(folder, name)
            if os.path.isfile(path) and not _is_ignored(path, patterns):
                yield path


def _is_ignored(path: str, ignores: list[Patterns]) -> bool:
    if path.endswith("/") and os.path.basename(path[:-1]) in _SKIPPED:
        return True
    verdicts = (patterns.verdict(path) for patterns in reversed(ignores))
    return next((verdict for verdict in verdicts if verdict is not None), False)
