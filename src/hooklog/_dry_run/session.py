"""The dry run, as one of the user's processes sees it."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_UNCUT_STEPS = 100  # after these, a loop that cannot be cut short is ended


@dataclass(eq=False)
class Session:
    """The temporary folder, the length of the loops, and the runs of this process."""

    folder: Path
    batches: int
    epochs: int
    start: str = field(default_factory=os.getcwd)  # Hydra may change the current folder later
    observer: Any = None  # of the innermost run in progress
    has_run: bool = False
    books: list[Any] = field(default_factory=list)  # the logbooks that no framework's run has made
    draws: Counter[int] = field(default_factory=Counter)  # this epoch's batches, by iterator
    begin_loop: Callable[[], object] = lambda: None  # starts the run of `books`

    def is_in_own_loop(self) -> bool:
        """Whether the script has a logbook, and no framework's trainer is at work."""
        if self.observer is not None:
            return bool(self.observer.run.framework == "Logbook")
        packages = [book.validator.reporter.packages for book in self.books]
        return any(names.isdisjoint({"keras", "transformers"}) for names in packages)

    def current(self) -> Any:
        """The innermost run in progress. That of the script's logbooks begins here."""
        if self.observer is None and self.is_in_own_loop():
            self.begin_loop()
        return self.observer
