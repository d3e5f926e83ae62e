"""The Lightning preset that fits a project's declared requirement."""

import os
import re
from collections.abc import Iterator
from glob import escape, glob
from typing import NamedTuple

from hooklog._check import lightning
from hooklog._check.source import MAX_CODE_BYTES, SourceError, read_bytes, shown

Release = tuple[float, float]

_FILES = (
    "pyproject.toml",
    "setup.cfg",
    "setup.py",
    "requirements*.txt",
    "requirements*.in",
    "requirements/*.txt",
    "environment*.y*ml",
    "Pipfile",
    "PKG-INFO",
    "*.dist-info/METADATA",
    "*.egg-info/requires.txt",
)
_CLAUSE = r"(===?|~=|[<>!]=?|[\^~=]|) *v?(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?[\w.*+]*"
# As pip, conda, Poetry and Pipenv write it.
_REQUIREMENT = re.compile(
    r"""(?:^|["'\[:=-]) *(?<![\w.]-)(?:pytorch[-_.])?lightning *(?:\[[\w, -]*\])?"""
    r"""(?:["']? *= *(?:\{[^}\n]{0,200}?version *= *)?["']|[ (]*(?=[<>=~!]))"""
    rf"((?:{_CLAUSE}[ ,]*)+)",
    re.IGNORECASE,
)


class Target(NamedTuple):
    """`oldest` is the oldest release that the project supports on purpose, if it says so."""

    preset: str
    why: str
    oldest: Release | None = None


def detect_preset(root: str) -> Target:
    """The newest preset that the nearest requirement admits."""
    presets = lightning.presets()
    folder = root
    while True:
        found = list(_requirements(folder))
        if found:
            limit, oldest, path, text = min(found)
            fitting = [name for release, name in presets.items() if release <= limit]
            why = f"for `{text}` in {shown(path)}"
            if not fitting:
                return Target(presets[min(presets)], f"the oldest, {why}", limit)
            # A floor far below the ceiling is seldom kept up to date.
            return Target(fitting[-1], why, oldest if oldest[0] == limit[0] else None)
        if os.path.exists(os.path.join(folder, ".git")) or folder == os.path.dirname(folder):
            return Target(presets[max(presets)], "the newest: no requirement names a version")
        folder = os.path.dirname(folder)


def _requirements(folder: str) -> Iterator[tuple[Release, Release, str, str]]:
    """The newest and the oldest release that each admits, its file and its text."""
    for pattern in _FILES:
        for path in filter(os.path.isfile, sorted(glob(os.path.join(escape(folder), pattern)))):
            for match in (match for line in _lines(path) for match in _REQUIREMENT.finditer(line)):
                clauses = re.findall(_CLAUSE, match[1])
                floors = [
                    (int(c[1]), int(c[2] or 0)) for c in clauses if c[0][:1] not in ("<", "!")
                ]
                text = re.sub(r"""["'(]|^[\[:= -]+""", "", match[0]).strip(", ")
                yield min(_newest(*c) for c in clauses), max(floors, default=(0, 0)), path, text


def _lines(path: str) -> list[str]:
    """The lines that may require Lightning, without their comments."""
    try:
        data = read_bytes(path)[:MAX_CODE_BYTES]
    except SourceError:
        return []
    utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # PowerShell's `pip freeze >`
    lines = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").splitlines()
    start = "Requires-Dist" if path.endswith(("METADATA", "PKG-INFO")) else ""
    wanted = [line for line in lines if line.startswith(start) and "lightning" in line.lower()]
    return [line.partition("#")[0][:2000].strip() for line in wanted]


def _newest(operator: str, major: str, minor: str, patch: str) -> Release:
    """The newest (major, minor) that one clause admits."""
    any_ = float("inf")
    if operator in (">", ">=", "!="):
        return any_, any_
    if operator == "<" and not int(patch or 0):
        return (int(major), int(minor) - 1) if int(minor or 0) else (int(major) - 1, any_)
    if operator == "^" or (operator == "~=" and not patch) or (not minor and operator != "<="):
        return int(major), any_
    return int(major), int(minor or 0)
