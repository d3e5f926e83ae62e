"""The files of a project as modules: finding, parsing and looking into them, all on demand."""

import ast
import builtins
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

from hooklog._check.evaluator.builtin import external
from hooklog._check.evaluator.scope import Scope, Situation
from hooklog._check.evaluator.values import UNKNOWN, External, Lazy, Value, force
from hooklog._check.frameworks import PACKAGES, kind_of
from hooklog._check.policy import Settings
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.notebook import notebook_source
from hooklog._check.source import TOO_DEEP, SourceError, SourceFile, python_source, read_bytes

# Never looked for in the project, where a `lightning.py` or a `typing.py` is some package's part.
_OUTSIDE = {"hooklog", "numpy", "torch", *sys.stdlib_module_names, *PACKAGES}


class Program:
    """A project's modules. `elsewhere` has the folders of other checked packages, by name."""

    def __init__(self, root: str, settings: Settings, elsewhere: Mapping[str, set[str]]) -> None:
        self.root, self.settings, self._elsewhere = root, settings, elsewhere
        self.files: dict[str, Scope | None] = {}
        self.failures: dict[str, SourceError] = {}
        self._roots = cache(self._find_roots)
        self._top = cache(self._find_top)
        self.module = cache(self._find_module)

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Within this, a file that cannot be read, or nests too deeply, goes into `failures`."""
        try:
            yield
        except SourceError as error:
            self.failures[path] = error
        except RecursionError:
            self.failures[path] = SourceError(*TOO_DEEP)

    def load(self, path: str) -> Scope | None:
        """The scope of a file; None if it is in `failures`."""
        if path not in self.files:
            self.files[path] = None
            with self.reading(path):
                parse = notebook_source if path.lower().endswith(".ipynb") else python_source
                source = parse(path, read_bytes(path))
                self.files[path] = Scope(source.tree, _File(self, source), None, Situation())
        return self.files[path]

    def resolve(self, path: str, name: str) -> Value:
        """What a dotted name such as `package.module.Class` stands for, in the file at `path`."""
        home, _, last = name.rpartition(".")
        is_name = all(map(str.isidentifier, name.split(".")))
        module = self.import_module(path, home) if is_name else None
        return force(module.lookup(last)) if isinstance(module, Module) else External(name)

    def import_module(self, path: str, name: str | None, level: int = 0) -> Value:
        """The module that the file at `path` imports by this name, after `level` dots."""
        parts = name.split(".") if name else []
        folder = os.path.dirname(path)
        if level:
            module = self.module(os.path.normpath(folder + "/.." * (level - 1)))
        else:
            module = self._top(parts.pop(0), folder)
        for part in parts:
            module = module and module.submodule(part)
        return module or (UNKNOWN if level else External(name or ""))

    def _find_module(self, stem: str) -> "Module | None":
        """The module whose path, without `.py`, is `stem`."""
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(path):
                return Module(self, stem, path)
        return Module(self, stem, None) if os.path.isdir(stem) else None

    def _find_top(self, name: str, folder: str) -> "Module | None":
        """What `import name` gives a file in `folder`. A name space package comes last."""
        others = self._elsewhere.get(name, set())
        # A script may be run from inside a package, so its own folder is tried in any case.
        roots = [*self._roots(folder), *(others if len(others) == 1 else ()), folder]
        found = [] if name in _OUTSIDE else [self.module(os.path.join(it, name)) for it in roots]
        return min(filter(None, found), key=lambda module: module.path is None, default=None)

    def _find_roots(self, folder: str) -> list[str]:
        """The folders from `folder` up to the repository's that are no package, and their `src`."""
        is_package = os.path.isfile(os.path.join(folder, "__init__.py")) and folder != self.root
        here = [] if is_package else filter(os.path.isdir, (folder, os.path.join(folder, "src")))
        parent = os.path.dirname(folder)
        is_top = parent == folder or os.path.exists(os.path.join(folder, ".git"))
        return [*here, *([parent] if is_top else self._roots(parent))]


class Module(NamedTuple):
    """A module or package of the project. A name space package has no `path`."""

    program: Program
    stem: str
    path: str | None

    def submodule(self, name: str) -> "Module | None":
        """The module of this name in the package, if there is one."""
        return self.program.module(os.path.join(self.stem, name))

    def lookup(self, name: str) -> Value:
        """The value of `module.name`."""
        scope = self.program.load(self.path) if self.path else None
        found = scope.lookup(name) if scope else UNKNOWN
        return (self.submodule(name) or UNKNOWN) if found is UNKNOWN else found


class _File:
    """The `Home` of the code in one of the project's files."""

    def __init__(self, program: Program, source: SourceFile) -> None:
        self._program, self.source = program, source
        self._starred: dict[str, Value] = {}

    def lookup(self, name: str) -> Value:
        if hasattr(builtins, name):
            return External(f"builtins.{name}")
        if name not in self._starred:
            self._starred[name] = UNKNOWN  # for imports that go round in a circle
            for star in self.source.outline(self.source.tree).bindings.get("*", ()):
                found = self._through_star(star.origin, name)
                self._starred[name] = self._starred[name] if found is UNKNOWN else found
        return self._starred[name]

    def _through_star(self, node: Value, name: str) -> Value:
        module = self._program.import_module(self.source.path, node.module, node.level)
        if isinstance(module, External) and kind_of(f"{module.name}.{name}"):
            return External(f"{module.name}.{name}")
        return module.lookup(name) if isinstance(module, Module) else UNKNOWN

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        path = self.source.path
        if isinstance(statement, ast.Import):
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            return self._program.import_module(path, name)
        module = self._program.import_module(path, statement.module, statement.level)
        if not isinstance(module, Module):
            return UNKNOWN if module is UNKNOWN else external(f"{module.name}.{alias.name}")
        if module.path == path:  # `from . import x` in the package itself
            return module.submodule(alias.name) or UNKNOWN
        return Lazy(partial(module.lookup, alias.name))

    def class_of(self, scope: Scope) -> Value:
        return SourceClass(scope, self._program.settings)
