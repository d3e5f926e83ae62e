"""Which configuration is in force."""

import argparse
from contextlib import suppress
from pathlib import Path

from hooklog._core.errors import RuleError
from hooklog._core.rule_files.document import MAX_BYTES, read_document


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add `--config` and `--preset`."""
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a rule file, in place of the nearest one"
    )
    parser.add_argument("--preset", metavar="NAME", help="a preset, in place of the nearest rules")


def find_config(start: Path) -> Path | None:
    """Return the nearest hooklog.toml, or pyproject.toml with [tool.hooklog], from `start` up."""
    start = start.absolute()
    for folder in (start, *start.parents):
        own, project = folder / "hooklog.toml", folder / "pyproject.toml"
        if own.is_file():
            return own
        if project.is_file() and _is_ours(project):
            return project
    return None


def _is_ours(project: Path) -> bool:
    try:
        tools = read_document(project).get("tool")
    except RuleError:
        # A broken one, such as a template's, counts only if it was meant for us.
        with suppress(OSError), project.open("rb") as file:
            if b"tool.hooklog" in file.read(MAX_BYTES):
                raise
        return False
    return isinstance(tools, dict) and "hooklog" in tools
