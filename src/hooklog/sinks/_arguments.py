"""Checking the arguments of a sink."""

import os
from pathlib import Path

from hooklog import InvalidLogError
from hooklog.integration import printable


def bad_argument(option: str, wanted: str, given: object, fix: str) -> InvalidLogError:
    """Return the error for an argument `option` that should have been `wanted`."""
    shown = printable(f"{given!r:.80}")
    return InvalidLogError(None, option, f"`{option}` must be {wanted}, got {shown}.\n{fix}")


def local_path(given: object, *, is_folder: bool) -> Path | None:
    """Return `given` as an absolute path, or None if no such file or folder can be there."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or "://" in text or "\0" in text:
        return None
    path = Path(os.path.realpath(text))
    existing = next(filter(os.path.exists, (path, *path.parents)))
    if existing == path and not is_folder:
        return path if path.is_file() else None
    return path if existing.is_dir() else None
