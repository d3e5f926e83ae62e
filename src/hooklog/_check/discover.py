"""Finding the files to check, and the project that each belongs to."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hooklog._check.source import SourceError, read_bytes
from hooklog._core.errors import HookLogError
from hooklog._core.text import printable

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_SKIPPED = {".git", ".hg", ".ipynb_checkpoints", ".nox", ".tox", ".venv", "venv", "__pycache__"}
_SKIPPED |= {"node_modules", "site-packages", "dist-packages"}
YAML = (".yaml", ".yml")
_SUFFIXES = (".py", ".ipynb", *YAML)
_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_PROJECT = re.compile(
    r"\.git|hooklog\.toml|pyproject\.toml|setup\.cfg|Pipfile|PKG-INFO|.*\.dist-info"
    r"|(setup\.py|requirements.*\.(txt|in)|environment.*\.ya?ml)"
)


class PathError(HookLogError):
    """A path to check does not exist."""

    def __init__(self, path: str) -> None:
        self.path = path
        super().__init__(f"there is no file or folder `{printable(path)}`. Check the path.")


class Patterns(NamedTuple):
    """Lines as in a .gitignore, for the paths under `folder`."""

    folder: str
    spec: "GitIgnoreSpec"

    @classmethod
    def of(cls, folder: str, lines: Iterable[str]) -> "Patterns":
        """The patterns of these lines, without those that are not valid."""
        from pathspec import GitIgnoreSpec  # many runs need none

        valid: list[Any] = []
        for line in lines:
            try:
                valid += GitIgnoreSpec.from_lines([line]).patterns
            except (ValueError, re.error):  # git passes over a bad pattern too
                continue
        return cls(os.path.join(folder, ""), GitIgnoreSpec(valid))

    def verdict(self, path: str) -> bool | None:
        """Whether `path` is left out; None if no pattern speaks of it. A folder ends in `/`."""
        if not path.startswith(self.folder):
            return None
        return self.spec.check_file(path[len(self.folder) :]).include


class Found(NamedTuple):
    """A file to read."""

    path: str
    root: str | None  # of its project, if anything marks one
    named: bool = False  # it was given as such, not found in a folder
    asked: bool = True  # it is to be checked, not just a part of the same project


def discover(paths: Sequence[str]) -> list[Found]:
    """The files in `paths`, and the other files of their projects. Raises PathError."""
    roots: dict[str, str | None] = {}
    files = [file for given in paths for file in _files_in(given, roots)]
    covered = tuple(os.path.join(os.path.abspath(path), "") for path in paths)
    for root in {file.root for file in files}:
        if root and not os.path.join(root, "").startswith(covered):
            files += [it._replace(asked=False) for it in _walk(root, root) if it.root == root]
    return _without_duplicates(files)


def _without_duplicates(files: list[Found]) -> list[Found]:
    found: dict[str, Found] = {}
    for file in sorted(files, key=_preference):
        is_link = os.path.islink(file.path)
        found.setdefault(os.path.realpath(file.path) if is_link else file.path, file)
    return list(found.values())


def _preference(file: Found) -> tuple[bool, bool, bool, str]:
    """Of several ways to one file, the first counts."""
    return not file.named, not file.asked, os.path.islink(file.path), file.path


def _files_in(given: str, roots: dict[str, str | None]) -> Iterable[Found]:
    path = os.path.abspath(given)
    if os.path.isdir(path):
        return _walk(path, _root_of(os.path.dirname(path), roots))
    if os.path.isfile(path):
        return [Found(path, _root_of(os.path.dirname(path), roots), named=True)]
    raise PathError(given)


def _is_root(names: Sequence[str]) -> bool:
    marks = [match for match in map(_PROJECT.fullmatch, names) if match]
    # Inside a package, a setup.py is just a module, and a requirements.txt is data.
    return any(not match[1] for match in marks) if "__init__.py" in names else bool(marks)


def _root_of(folder: str, roots: dict[str, str | None]) -> str | None:
    if folder not in roots:
        parent = os.path.dirname(folder)
        if _is_root([entry.name for entry in _entries(folder)]):
            roots[folder] = folder
        else:
            roots[folder] = None if parent == folder else _root_of(parent, roots)
    return roots[folder]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def _ignore_files(folder: str) -> Iterator[Patterns]:
    for name in (".git/info/exclude", ".gitignore"):
        path = os.path.join(folder, name)
        try:
            data = read_bytes(path) if os.path.isfile(path) else b""
        except SourceError:
            continue
        if data:
            yield Patterns.of(folder, data.decode("utf-8-sig", "surrogateescape").splitlines())


def _ignored_above(top: str) -> list[Patterns]:
    """The patterns of the repository around `top`, but for those that would hide all of it."""
    folders: list[str] = []
    folder = top
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return []
        folder = os.path.dirname(folder)
        folders.insert(0, folder)
    found = [patterns for folder in folders for patterns in _ignore_files(folder)]
    return [patterns for patterns in found if not patterns.verdict(f"{top}/")]


def _ignored_in(folder: str, names: list[str], outer: list[Patterns]) -> list[Patterns]:
    if ".git" in names:  # a repository of its own
        return list(_ignore_files(folder))
    return [*outer, *_ignore_files(folder)] if ".gitignore" in names else outer


def _walk(top: str, top_root: str | None) -> Iterator[Found]:
    """Links to folders are not followed, as git does not follow them."""
    stack = [(top, top_root, _ignored_above(top))]
    while stack:
        folder, root, ignores = stack.pop()
        entries = _entries(folder)
        names = [entry.name for entry in entries]
        if folder != top and _ENVIRONMENT.intersection(names):
            continue
        ignores = _ignored_in(folder, names, ignores)
        root = folder if _is_root(names) else root
        for entry in entries:
            if _is_wanted_folder(entry, ignores):
                stack.append((entry.path, root, ignores))
            elif _is_wanted_file(entry, ignores):
                yield Found(entry.path, root)


def _is_wanted_folder(entry: os.DirEntry[str], ignores: list[Patterns]) -> bool:
    is_folder = entry.is_dir(follow_symlinks=False)
    return is_folder and entry.name not in _SKIPPED and not _ignored(f"{entry.path}/", ignores)


def _is_wanted_file(entry: os.DirEntry[str], ignores: list[Patterns]) -> bool:
    if not entry.name.lower().endswith(_SUFFIXES):
        return False
    is_file = os.path.isfile(entry.path) if entry.is_symlink() else entry.is_file()
    return is_file and not _ignored(entry.path, ignores)


def _ignored(path: str, ignores: list[Patterns]) -> bool:
    verdicts = (patterns.verdict(path) for patterns in reversed(ignores))
    return next((verdict for verdict in verdicts if verdict is not None), False)
