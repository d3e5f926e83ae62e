"""Finding rule files and presets, and following `extends`."""

import os
from pathlib import Path

from hooklog._core.document import SUFFIXES, read_document
from hooklog._core.errors import RuleError
from hooklog._core.fileformat import RuleFile, extend_loop, key_prefix, parse_file
from hooklog._core.rule import Rule, normal_name
from hooklog._core.stage import Loop
from hooklog._core.text import did_you_mean

MAX_CHAIN = 32
_PRESETS = Path(__file__).with_name("presets")


def preset_names() -> list[str]:
    return sorted(name.removesuffix(".toml") for name in os.listdir(_PRESETS))


def preset_path(name: str, named_in: Path | None = None) -> Path:
    names, wanted = preset_names(), normal_name(str(name))
    if wanted not in names:
        problem = f"there is no preset `{name}`.{did_you_mean(wanted, names)}"
        hint = f"The presets are {', '.join(names)}; a file's path ends in .toml or .json."
        raise RuleError(f"{problem} {hint}", named_in, "extends" if named_in else None)
    return _PRESETS / f"{wanted}.toml"


def read_rule_file(path: Path) -> RuleFile:
    """Read one file, without what it extends."""
    data = read_document(path)
    if not key_prefix(path):
        return parse_file(data, path)
    tools = data.get("tool")
    if not (isinstance(tools, dict) and isinstance(tools.get("hooklog"), dict)):
        raise RuleError("it has no [tool.hooklog] table. Add one, or name another file.", path)
    return parse_file(tools["hooklog"], path)


def load_chain(path: Path, base: str | None = None) -> tuple[Loop, dict[str, Rule]]:
    """Return a file's loop, and the rules that it gives by name, with all that it extends.

    If the chain of files names no preset, it lies over the preset `base`.
    """
    loop, rules = Loop(), dict[str, Rule]()
    for link, file in reversed(_read_chain(path, base)):
        inherited = {*rules, *loop.places, *loop.before, *loop.after}
        for name in file.remove:
            if name not in inherited:
                hint = did_you_mean(name, inherited) or " Take it off the list, or set `extends`."
                raise RuleError(f"`{name}` is not an inherited hook.{hint}", link, "remove")
            rules.pop(name, None)
        rules.update(file.hooks)
        loop = extend_loop(loop.without(set(file.remove)), file, link)
    return loop, rules


def _read_chain(path: Path, base: str | None) -> list[tuple[Path, RuleFile]]:
    chain: list[tuple[Path, RuleFile]] = []
    link: Path | None = path
    while link is not None:
        file = read_rule_file(link)
        chain.append((link, file))
        if file.extends is not None:
            link = _parent(file.extends, [seen for seen, _ in chain])
        else:
            link = preset_path(base) if base and link.parent != _PRESETS else None
    return chain


def _parent(extends: str, chain: list[Path]) -> Path:
    child = chain[-1]
    if not extends.lower().endswith(SUFFIXES):
        return preset_path(extends, child)
    parent = child.parent / extends
    if not os.path.exists(parent):
        problem = f"there is no file {parent}. The path is relative to the file that names it."
    elif any(parent.samefile(seen) for seen in chain):
        loop = " -> ".join(link.name for link in (*chain, parent))
        problem = f"the files form a loop: {loop}. Remove one `extends`."
    elif len(chain) >= MAX_CHAIN:
        problem = f"more than {MAX_CHAIN} files extend each other. Merge some."
    else:
        return parent
    raise RuleError(problem, child, "extends")
