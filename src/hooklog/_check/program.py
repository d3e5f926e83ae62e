"""The files of a project as modules: finding, parsing and looking into them, all on demand."""

import ast
import builtins
import os
import sys
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial

from hooklog._check import lightning
from hooklog._check.classes import SourceClass, likeliest
from hooklog._check.expressions import Evaluator
from hooklog._check.notebook import notebook_source
from hooklog._check.settings import Settings
from hooklog._check.source import Source, SourceError, decode, read_bytes, statements, targets
from hooklog._check.values import (
    MISSING,
    UNKNOWN,
    Class,
    External,
    Function,
    Link,
    Table,
    Value,
    fresh,
    truth,
)

# Never looked for in the project, where a `lightning.py` or a `typing.py` is some package's part.
_OUTSIDE = {*lightning.PACKAGES, "hooklog", "numpy", "torch", *sys.stdlib_module_names}


class Program:
    """`elsewhere` has the folders in which other checked packages lie, by the package's name."""

    def __init__(self, root: str, settings: Settings, elsewhere: Mapping[str, set[str]]) -> None:
        self.root, self.settings, self._elsewhere = root, settings, elsewhere
        self.files: dict[str, Scope | None] = {}
        self.failures: dict[str, SourceError] = {}
        self._tops: dict[tuple[str, str], Value] = {}
        self._roots, self.module = cache(self._find_roots), cache(self._find_module)

    def load(self, path: str) -> "Scope | None":
        if path not in self.files:
            self.files[path] = None
            try:
                if path.lower().endswith(".ipynb"):
                    source = notebook_source(path, read_bytes(path))
                else:
                    source = Source(path, decode(read_bytes(path)))
            except SourceError as error:
                self.failures[path] = error
            else:
                self.files[path] = Scope(self, source, source.tree.body)
        return self.files[path]

    def _find_module(self, stem: str) -> "Module | None":
        """The module whose path, without `.py`, is `stem`."""
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(path):
                return Module(self, stem, path)
        return Module(self, stem, None) if os.path.isdir(stem) else None

    def top(self, name: str, folder: str) -> Value:
        """What `import name` gives a file in `folder`."""
        if name in _OUTSIDE:
            return External(name)
        if (name, folder) not in self._tops:
            others = self._elsewhere.get(name, set())
            # A script may be run from inside a package, so its own folder comes last in any case.
            roots = [*self._roots(folder), *(others if len(others) == 1 else ()), folder]
            found = [self.module(os.path.join(root, name)) for root in roots]
            modules = sorted(filter(None, found), key=lambda module: module.path is None)
            self._tops[name, folder] = modules[0] if modules else External(name)
        return self._tops[name, folder]

    def _find_roots(self, folder: str) -> list[str]:
        """The folders from `folder` up to the repository's that are no package, and their `src`."""
        is_package = os.path.isfile(os.path.join(folder, "__init__.py")) and folder != self.root
        here = [] if is_package else filter(os.path.isdir, (folder, os.path.join(folder, "src")))
        parent = os.path.dirname(folder)
        is_top = parent == folder or os.path.exists(os.path.join(folder, ".git"))
        return [*here, *([parent] if is_top else self._roots(parent))]


class Module:
    """A module or package of the project. A name space package has no `path`."""

    def __init__(self, program: Program, stem: str, path: str | None) -> None:
        self.program, self.stem, self.path = program, stem, path

    def submodule(self, name: str) -> "Module | None":
        return self.program.module(os.path.join(self.stem, name))

    def lookup(self, name: str) -> Value:
        scope = self.program.load(self.path) if self.path else None
        found = scope.find(name) if scope else MISSING
        return (self.submodule(name) or UNKNOWN) if found is MISSING else found


class Scope:
    """The names that a file, a class body or a function around a class defines."""

    def __init__(
        self,
        program: Program,
        source: Source,
        body: Sequence[ast.stmt],
        outer: "Scope | None" = None,
        node: ast.stmt | None = None,
    ) -> None:
        self.program, self.source, self.body = program, source, body
        self.outer, self.node = outer, node
        self._values: dict[tuple[str, int], Value] = {}
        self._inner: dict[ast.stmt, Scope] = {}

    def inner(self, *nodes: ast.stmt) -> "Scope":
        """The scope of the last of these nested definitions."""
        scope = self
        for node in nodes:
            if node not in scope._inner:
                body = getattr(node, "body", ())
                scope._inner[node] = Scope(self.program, self.source, body, scope, node)
            scope = scope._inner[node]
        return scope

    @cached_property
    def cls(self) -> SourceClass | None:
        return SourceClass(self, self.node) if isinstance(self.node, ast.ClassDef) else None

    @cached_property
    def around(self) -> "Scope":
        """Where a function that is defined here finds its names: never in a class body."""
        return self.outer.around if self.outer and self.cls else self

    @cached_property
    def bindings(self) -> dict[str, list[tuple[ast.stmt, bool]]]:
        """The statements that set each name, and whether each stands under an `if` or the like."""
        found: dict[str, list[tuple[ast.stmt, bool]]] = {}
        for item in statements(self.body):
            node = item[0]
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [_bound_name(alias) for alias in node.names]
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names = [node.name]
            else:
                names = [target.id for target in targets(node) if isinstance(target, ast.Name)]
            for name in names:
                found.setdefault(name, []).append(item)
        return found

    @cached_property
    def parameters(self) -> set[str]:
        spec: ast.arguments | None = getattr(self.node, "args", None)
        if spec is None:
            return set()
        params = (*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg)
        return {param.arg for param in params if param}

    def lookup(self, name: str, before: int = sys.maxsize) -> Value:
        found = self.find(name, before)
        if found is not MISSING:
            return found
        if self.outer:
            return self.outer.around.lookup(name)
        return External(f"builtins.{name}") if hasattr(builtins, name) else UNKNOWN

    def find(self, name: str, before: int = sys.maxsize) -> Value:
        """What this very scope has bound `name` to, above line `before`; else MISSING."""
        if (name, before) not in self._values:
            self._values[name, before] = MISSING  # for imports that go round in a circle
            self._values[name, before] = self._find(name, before)
        return fresh(self._values[name, before])

    def _find(self, name: str, before: int) -> Value:
        if name in self.parameters:
            return UNKNOWN
        found = self.bindings.get(name, [])
        end = bisect_left(found, before, key=lambda item: item[0].lineno)
        if not end:
            return self._starred(name)
        last = next((index for index in reversed(range(end)) if not found[index][1]), 0)
        values = [self.bound_by(node, name) for node, _ in found[last:end]]
        if len(values) > 1:
            return Link(partial(likeliest, values))
        value, node = values[0], found[last][0]
        if isinstance(node, ast.Assign | ast.AnnAssign) and type(value) not in (Link, External):
            declared = self.source.has("global ") and self.source.has(f"global {name}")
            changed = type(value) in (Table, tuple) and (
                not truth(value) or self.source.changes(name)
            )
            if declared or changed or (last and not isinstance(value, Class)):
                return UNKNOWN
        return value

    def bound_by(self, node: ast.stmt, name: str) -> Value:
        if isinstance(node, ast.Import | ast.ImportFrom):
            return self.imported(node, next(a for a in node.names if _bound_name(a) == name))
        if isinstance(node, ast.ClassDef):
            return self.inner(node).cls
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return Function(node, self.source, self.around, self.cls)
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            return UNKNOWN
        evaluator = self.evaluator(node)
        value = evaluator.lazy(node.value)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            evaluator.assign(target, value)
        return evaluator.locals.get(name, UNKNOWN)

    def _starred(self, name: str) -> Value:
        stars = () if hasattr(builtins, name) else self.bindings.get("*", ())
        for node, _ in reversed(stars):
            assert isinstance(node, ast.ImportFrom)
            module = self.module(node.module, node.level)
            if isinstance(module, External) and lightning.role_of(f"{module.name}.{name}"):
                return External(f"{module.name}.{name}")
            scope = isinstance(module, Module) and module.path and self.program.load(module.path)
            if scope and (found := scope.find(name)) is not MISSING:
                return found
        return MISSING

    def evaluator(self, node: ast.stmt | ast.expr) -> Evaluator:
        """For an expression that runs when the scope's body gets to `node`."""
        return Evaluator(_Above(self, node.lineno))

    def value(self, node: ast.expr) -> Value:
        """Of an expression anywhere in this file."""
        return self.inner(*self.source.around(node.lineno)).evaluator(node).value(node)

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        if isinstance(statement, ast.Import):
            return self.module(alias.name if alias.asname else _bound_name(alias), 0)
        module = self.module(statement.module, statement.level)
        if isinstance(module, External):
            return lightning.external(f"{module.name}.{alias.name}")
        if not isinstance(module, Module):
            return UNKNOWN
        if module.path == self.source.path:  # `from . import x` in the package itself
            return module.submodule(alias.name) or UNKNOWN
        return Link(partial(module.lookup, alias.name))

    def module(self, name: str | None, level: int) -> Value:
        parts = name.split(".") if name else []
        folder = os.path.dirname(self.source.path)
        if level:
            module = self.program.module(os.path.normpath(folder + "/.." * (level - 1)))
        else:
            module = self.program.top(parts.pop(0), folder)
        for part in parts:
            module = module.submodule(part) if isinstance(module, Module) else None
        return module or (UNKNOWN if level else External(name or ""))


class _Above:
    def __init__(self, scope: Scope, line: int) -> None:
        self.lookup, self.imported = partial(scope.lookup, before=line), scope.imported


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
