"""The Lightning preset that fits a project's declared requirement."""

import os
import re
from collections.abc import Iterator
from glob import escape, glob

from hooklog._check import lightning
from hooklog._check.source import MAX_CODE_BYTES, SourceError, read_bytes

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
    r"""(?:^|["'\[:-]) *(?<![\w.]-)(?:pytorch[-_.])?lightning *(?:\[[\w, -]*\])?"""
    r"""(?:["']? *= *(?:\{[^}\n]{0,200}?version *= *)?["']|[ (]*(?=[<>=~!]))"""
    rf"((?:{_CLAUSE}[ ,]*)+)",
    re.IGNORECASE,
)


def detect_preset(root: str) -> tuple[str, str]:
    """The newest preset that the nearest requirement admits, and why it is that one."""
    presets = lightning.presets()
    folder = root
    while True:
        found = list(_requirements(folder))
        if found:
            limit, path, text = min(found)
            fitting = [name for release, name in presets.items() if release <= limit]
            why = f"for `{text}` in {os.path.relpath(path)}"
            return (fitting[-1], why) if fitting else (presets[min(presets)], f"the oldest, {why}")
        if os.path.exists(os.path.join(folder, ".git")) or folder == os.path.dirname(folder):
            return presets[max(presets)], "the newest, since no requirement names a version"
        folder = os.path.dirname(folder)


def _requirements(folder: str) -> Iterator[tuple[tuple[float, float], str, str]]:
    for pattern in _FILES:
        for path in filter(os.path.isfile, sorted(glob(os.path.join(escape(folder), pattern)))):
            try:
                data = read_bytes(path)[:MAX_CODE_BYTES]
            except SourceError:
                continue
            utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # PowerShell's `pip freeze >`
            text = data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
            for line in text.splitlines():
                if path.endswith(("METADATA", "PKG-INFO")) and not line.startswith("Requires-Dist"):
                    continue
                if "lightning" in line.lower():
                    for match in _REQUIREMENT.finditer(line.partition("#")[0][:2000].strip()):
                        limit = min(_newest(*clause) for clause in re.findall(_CLAUSE, match[1]))
                        yield limit, path, re.sub(r"""["'(]|^[\[: -]+""", "", match[0]).strip(", ")


def _newest(operator: str, major: str, minor: str, patch: str) -> tuple[float, float]:
    """The newest (major, minor) that one clause admits."""
    any_ = float("inf")
    if operator in (">", ">=", "!="):
        return any_, any_
    if operator == "<" and not int(patch or 0):
        return (int(major), int(minor) - 1) if int(minor or 0) else (int(major) - 1, any_)
    if operator == "^" or (operator == "~=" and not patch) or (not minor and operator != "<="):
        return int(major), any_
    return int(major), int(minor or 0)
