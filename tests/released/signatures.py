"""A package's public API as griffe reads it, one line for each name, and a comparison of two.

`python -m tests.released.signatures` prints the lines for the hooklog that is importable.
"""

import ast
import pkgutil
import re
from pathlib import Path

import griffe

import hooklog

PROTOCOLS = {"__init__", "__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
# Members whose signature is the framework's business.
FRAMEWORKS = re.compile(
    r"hooklog\.adapters\..*\.(on_\w+|setup|set_model|callback_handler|log|log_dict)"
)


def dump(source):
    package = griffe.load("hooklog", search_paths=[source], allow_inspection=False)
    return sorted(set(_module_lines(package)))


def breaks(old, new):
    """What would stop a program written against the lines `old` from working with `new`."""
    found = griffe.find_breaking_changes(_as_module(old), _as_module(new))
    return [f"{breakage.obj.name}: {breakage.kind.value}" for breakage in found]


def _module_lines(module):
    for name in module.exports or ():
        yield from _lines(f"{module.path}.{name}", module[str(name)])
    for member in module.members.values():
        if not member.is_alias and member.is_module and not member.name.startswith("_"):
            yield from _module_lines(member)


def _lines(path, member):
    if member.is_alias and not member.target_path.startswith("hooklog."):
        yield path
    elif member.is_function:
        parameters = [
            griffe.Parameter(each.name, kind=each.kind, default=_default(each))
            for each in member.parameters
        ]
        yield griffe.Function(path, parameters=griffe.Parameters(*parameters)).signature()
    else:
        yield path
        for name, inner in member.all_members.items() if member.is_class else ():
            is_public = name in PROTOCOLS or not name.startswith("_")
            if is_public and not FRAMEWORKS.fullmatch(f"{path}.{name}"):
                yield from _lines(f"{path}.{name}", inner)
        if member.is_class:
            yield from (f"{path}.{name}" for name in _unpacked_attributes(member))


def _unpacked_attributes(cls):
    """Those of `self.a, self.b = a, b`, which griffe does not see."""
    for node in ast.walk(ast.parse(cls.source)):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()) if node.attr[0] != "_":
                yield node.attr


def _default(parameter):
    """A named constant stands for its value, so that it can be renamed but not changed."""
    default = parameter.default
    if isinstance(default, griffe.ExprName) and default.canonical_path.startswith("hooklog."):
        return repr(pkgutil.resolve_name(default.canonical_path))
    return default


def _as_module(lines):
    module = griffe.Module("api")
    for line in lines:
        path, bracket, rest = line.partition("(")
        code = f"def member({rest}: ..." if bracket else "member = ..."
        member = griffe.visit("api", filepath=None, code=code)["member"]
        member.name, member.public = path, True
        module.members[path] = member
    return module


if __name__ == "__main__":
    print(*dump(Path(hooklog.__file__).parents[1]), sep="\n")
