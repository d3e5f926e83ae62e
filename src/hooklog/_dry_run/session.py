"""The dry run, as one of the user's processes sees it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(eq=False)
class Session:
    """The temporary folder, the length of the loops, and the runs of this process."""

    folder: Path
    batches: int
    epochs: int
    start: str = field(default_factory=os.getcwd)  # Hydra may change the current folder later
    observer: Any = None  # of the innermost run in progress
    has_run: bool = False

    def to_write(self, path: Any) -> Any:
        """The place in the temporary folder that stands for `path`, if that is a path."""
        if not isinstance(path, str | os.PathLike):
            return path
        copy = self._copy_of(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return str(copy)

    def to_read(self, path: Any) -> Any:
        """What the dry run wrote in place of `path`, or else `path`."""
        if not isinstance(path, str | os.PathLike):
            return path
        copy = self._copy_of(path)
        was_written = copy.is_file() or any(file.is_file() for file in copy.glob("*"))
        return str(copy) if was_written else path

    def _copy_of(self, path: "str | os.PathLike[str]") -> Path:
        real = Path(os.path.abspath(os.path.expanduser(path)))
        if real.is_relative_to(self.folder):
            return real
        return self.folder / "files" / real.relative_to(real.anchor)
