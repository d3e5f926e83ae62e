"""Finding rule files and presets, and following `extends`."""

import os
from pathlib import Path

from hooklog._core.errors import RuleError
from hooklog._core.rule import Rule, normal_name
from hooklog._core.rule_files.document import SUFFIXES, read_document
from hooklog._core.rule_files.schema import RuleFile, extend_loop, key_prefix, parse_file
from hooklog._core.stage import Loop
from hooklog._core.text import did_you_mean

MAX_CHAIN = 32
_PRESETS = Path(__file__).parents[1] / "presets"


def preset_names() -> list[str]:
    return sorted(name.removesuffix(".toml") for name in os.listdir(_PRESETS))


def preset_path(name: str, named_in: Path | None = None) -> Path:
    """Return the file of the preset `name`, which the rule file `named_in` may have asked for."""
    names = preset_names()
    wanted = normal_name(str(name))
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
    loop = Loop()
    rules: dict[str, Rule] = {}
    for link, file in reversed(_read_chain(path, base).items()):
        inherited = {*rules, *loop.places, *loop.before, *loop.after}
        for name in file.remove:
            if name not in inherited:
                hint = did_you_mean(name, inherited) or " Take it off the list, or set `extends`."
                raise RuleError(f"`{name}` is not an inherited hook.{hint}", link, "remove")
            rules.pop(name, None)
        rules.update(file.hooks)
        loop = extend_loop(loop.without(set(file.remove)), file, link)
    return loop, rules


def _read_chain(path: Path, base: str | None) -> dict[Path, RuleFile]:
    """Return the file at `path`, then the one that it extends, and so on."""
    chain: dict[Path, RuleFile] = {}
    while True:
        file = chain[path] = read_rule_file(path)
        if file.extends is None:
            if not base or path.parent == _PRESETS:
                return chain
            path = preset_path(base)
        elif file.extends.lower().endswith(SUFFIXES):
            parent = path.parent / file.extends
            _check_parent(parent, list(chain))
            path = parent
        else:
            path = preset_path(file.extends, path)


def _check_parent(parent: Path, chain: list[Path]) -> None:
    """Raise a RuleError if the last file of `chain` cannot extend `parent`."""
    if not os.path.exists(parent):
        problem = f"there is no file {parent}. The path is relative to the file that names it."
    elif any(parent.samefile(seen) for seen in chain):
        cycle = " -> ".join(link.name for link in (*chain, parent))
        problem = f"the files form a loop: {cycle}. Remove one `extends`."
    elif len(chain) >= MAX_CHAIN:
        problem = f"more than {MAX_CHAIN} files extend each other. Merge some."
    else:
        return
    raise RuleError(problem, chain[-1], "extends")
