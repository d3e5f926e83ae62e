"""What a file's code uses anywhere: packages, and the names of methods."""

import ast
import re
from collections.abc import Collection

from hooklog._check.source import SourceFile
from hooklog._check.syntax import dotted, last_name, strings

_DISPATCHER = re.compile(r"(getattr|hasattr|call\w*|_hook\w*)$")


def imports(source: SourceFile, packages: Collection[str]) -> bool:
    """Whether the file imports one of these top-level packages, or something from it."""
    nodes = source.nodes_near(*packages)
    names = [alias.name for it in nodes if isinstance(it, ast.Import) for alias in it.names]
    names += [str(it.module) for it in nodes if isinstance(it, ast.ImportFrom) and not it.level]
    return any(name.partition(".")[0] in packages for name in names)


def is_called_from_outside(name: str, source: SourceFile) -> bool:
    """Whether the file may call a method of this name on an object other than `self`."""
    nodes = source.nodes_near(re.escape(name))
    by_name = [it.func for it in nodes if isinstance(it, ast.Call) and name in strings(it.args)]
    is_dispatched = any(_DISPATCHER.search(dotted(func)) for func in by_name)
    return is_dispatched or any(_owner_of(name, it) not in (None, "self", "super") for it in nodes)


def is_called_from_inside(name: str, source: SourceFile) -> bool:
    """Whether a file that holds the method's class, or a relative of it, may call the method."""
    labels = {arg for call in source.calls("log", "print") for arg in call.args[:1]}
    for node in set(source.nodes_near(re.escape(name))) - labels:
        is_named = name in (getattr(node, "id", None), *strings([node]))
        if is_named or _owner_of(name, node) not in (None, "super"):
            return True
    # A `getattr` may make the name, as with `f"{stage}_step"`.
    wanted = [it for call in source.calls("getattr") for arg in call.args for it in ast.walk(arg)]
    return any(text.startswith("_") and name.endswith(text) for text in strings(wanted))


def _owner_of(name: str, node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and node.attr == name:
        return last_name(getattr(node.value, "func", node.value))
    return None
