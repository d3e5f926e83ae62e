"""The Lightning preset that fits a project's declared requirement."""

import fnmatch
import json
import os
import re
from collections.abc import Iterator
from glob import escape, glob
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from hooklog._check.finding import display_path
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.source import MAX_CODE_BYTES, SourceError, read_bytes

_FILES = (
    "pyproject.toml",
    "setup.cfg",
    "setup.py",
    "requirements*.txt",
    "requirements*.in",
    "requirements/*.txt",
    "*env*.y*ml",
    "conda*.y*ml",
    "Pipfile",
    "PKG-INFO",
    "*.dist-info/METADATA",
    "*.egg-info/requires.txt",
)
_CLAUSE = r"(===?|~=|[<>!]=?|[\^~=]|) *v?(\d{1,9}(?:\.\d{1,9}){0,2})(\.\*)?[\w.*+]*"
# As pip, conda, Poetry and Pipenv write it.
_REQUIREMENT = re.compile(
    r"""(?:^|["'\[:=-]) *(?<![\w.]-)(?:pytorch[-_.])?lightning *(?:\[[\w, -]*\])?"""
    r"""(?:["']? *= *(?:\{[^}\n]{0,200}?version *= *)?["']|[ (]*(?=[<>=~!]))"""
    rf"((?:{_CLAUSE}[ ,]*)+)",
    re.IGNORECASE,
)
_BEFORE_PRESETS = [Version(it) for it in ("0.9", "0.10", "1.0", "1.1", "1.2", "1.3", "1.4")]


class PresetChoice(NamedTuple):
    """A preset, and why. `oldest` is the oldest release that is supported on purpose, if known."""

    preset: str
    why: str
    oldest: Version | None = None


def detect_preset(root: str) -> PresetChoice:
    """The newest preset that the nearest requirement admits."""
    folder = root
    while True:
        if found := list(_requirements(folder)):
            return _target(*min(found))
        if os.path.exists(os.path.join(folder, ".git")) or folder == os.path.dirname(folder):
            newest = LIGHTNING.releases[max(LIGHTNING.releases)]
            return PresetChoice(newest, "the newest: no requirement names a version")
        folder = os.path.dirname(folder)


def _target(newest: Version, oldest: Version, path: str, text: str) -> PresetChoice:
    presets = LIGHTNING.releases
    why = f"for `{text}` in {display_path(path)}"
    if newest not in presets:
        return PresetChoice(presets[min(presets)], f"the oldest, {why}", newest)
    # A floor far below the ceiling is seldom kept up to date.
    return PresetChoice(presets[newest], why, oldest if oldest.major == newest.major else None)


def _requirements(folder: str) -> Iterator[tuple[Version, Version, str, str]]:
    """The newest and the oldest release that each admits, its file and its text."""
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    paths = []
    for pattern in _FILES:
        first, *rest = pattern.split("/")
        for name in fnmatch.filter(names, first):  # `glob` would list the folder for each pattern
            paths += glob(os.path.join(escape(folder), escape(name), *rest))
    for path in filter(os.path.isfile, paths):
        for match in (match for line in _lines(path) for match in _REQUIREMENT.finditer(line)):
            admitted = _admitted(re.findall(_CLAUSE, match[1]))
            text = re.sub(r"""["'(]|^[\[:= -]+""", "", match[0]).strip(", ")
            yield admitted[-1], admitted[0], path, text


def _admitted(clauses: list[tuple[str, str, str]]) -> list[Version]:
    """The releases of which the clauses admit some patch; else the nearest to those they name."""
    specifiers = SpecifierSet(",".join(_specifier(*clause) for clause in clauses))
    releases = [*_BEFORE_PRESETS, *LIGHTNING.releases]
    patches = {0, *(Version(it).micro + step for _, it, _ in clauses for step in (0, 1))}
    found = [it for it in releases if any(f"{it}.{patch}" in specifiers for patch in patches)]
    return found or [releases[0] if Version(clauses[0][1]) < releases[0] else releases[-1]]


def _specifier(operator: str, number: str, wildcard: str) -> str:
    """One clause of conda's, Poetry's or pip's, as pip writes it."""
    parts = number.split(".")
    if operator in ("^", "~", "~="):
        fixed = {"^": 1, "~": 2, "~=": max(1, len(parts) - 1)}[operator]
        return f">={number},=={'.'.join(parts[:fixed])}.*"
    if operator in ("", "=", "==", "==="):
        return f"=={number}.*"
    return operator + number + (wildcard if operator == "!=" else "")


def _lines(path: str) -> list[str]:
    """The lines that may require Lightning, without their comments."""
    try:
        data = read_bytes(path)[:MAX_CODE_BYTES]
    except SourceError:
        return []
    # PowerShell writes `pip freeze >` as UTF-16.
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    start = "Requires-Dist" if path.endswith(("METADATA", "PKG-INFO")) else ""
    wanted = [line for line in lines if line.startswith(start) and "lightning" in line.lower()]
    return [line.partition("#")[0][:2000].strip() for line in wanted]
