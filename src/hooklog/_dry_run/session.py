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
