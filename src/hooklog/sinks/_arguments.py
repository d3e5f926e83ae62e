"""Checking the arguments of a sink."""

import os
from pathlib import Path

from hooklog import InvalidLogError
from hooklog.integration import printable


def bad_argument(option: str, wanted: str, given: object, fix: str) -> InvalidLogError:
    shown = printable(f"{given!r:.80}")
    return InvalidLogError(None, option, f"`{option}` must be {wanted}, got {shown}.\n{fix}")


def local_path(given: object) -> Path | None:
    """Return where `given` leads, whatever the working folder becomes. None if it is no path."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or "://" in text or "\0" in text:
        return None
    return Path(os.path.realpath(text))


def can_be_folder(folder: Path) -> bool:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path)).is_dir()
