"""Which configuration is in force."""

import argparse
from pathlib import Path

from hooklog._core.document import read_document


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a rule file, in place of the nearest one"
    )
    parser.add_argument("--preset", metavar="NAME", help="a preset, in place of the nearest rules")


def find_config(start: Path) -> Path | None:
    """The nearest hooklog.toml, or pyproject.toml with a [tool.hooklog] table, from `start` up."""
    start = start.absolute()
    for folder in (start, *start.parents):
        own, project = folder / "hooklog.toml", folder / "pyproject.toml"
        if own.is_file():
            return own
        if project.is_file():
            tools = read_document(project).get("tool")
            if isinstance(tools, dict) and "hooklog" in tools:
                return project
    return None
