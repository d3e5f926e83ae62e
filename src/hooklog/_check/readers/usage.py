"""What a file's code uses anywhere: packages, and the names of methods."""

import ast
import re
from collections.abc import Collection, Iterator

from hooklog._check.source import SourceFile
from hooklog._check.syntax import dotted, last_name, strings

_DISPATCHER = re.compile(r"(getattr|hasattr|call\w*|_hook\w*)$")
_MAKES_A_NAME = r"getattr\(self, *f?[^)]*['\"]"  # as with `f"{stage}_step"`


def imports(source: SourceFile, packages: Collection[str]) -> bool:
    """Whether the file imports one of these top-level packages, or something from it."""
    nodes = source.nodes_near(*packages)
    names = [alias.name for it in nodes if isinstance(it, ast.Import) for alias in it.names]
    names += [str(it.module) for it in nodes if isinstance(it, ast.ImportFrom) and not it.level]
    return any(name.partition(".")[0] in packages for name in names)


def callers(name: str, source: SourceFile) -> Iterator[str]:
    """The names of the objects on which a file may call a method. If it is unclear, "self"."""
    labels = {arg for call in source.calls("log", "print") for arg in call.args[:1]}
    for node in source.nodes_near(re.escape(name), _MAKES_A_NAME):
        match node:
            case ast.Attribute(owner, attribute) if attribute == name:
                if (caller := last_name(getattr(owner, "func", owner))) != "super":
                    yield caller
            case ast.Call(function, args) if name in strings(args):
                if _DISPATCHER.search(dotted(function)):
                    yield "other"
            case ast.Name(text) | ast.Constant(str(text)) if node not in labels:
                if text == name or (text.startswith("_") and name.endswith(text)):
                    yield "self"
