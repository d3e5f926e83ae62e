"""Keeps the attempts of `auto_find_batch_size` that run out of memory from the sinks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from accelerate.utils.memory import should_reduce_batch_size

from hooklog import Record
from hooklog.adapters import _rank_files
from hooklog.integration import AdapterLogbook

# Nothing shows that an attempt will succeed until it ends, and sinks cannot wait that long.
_MAX_HELD_STEPS = 100
_FILE = "hooklog_held.json"


class Trials:
    """Holds the records of an attempt's first steps.

    Args:
        book: The logbook.
        set_sinks: Called whenever `held` starts or stops taking the place of the sinks.
    """

    def __init__(self, book: AdapterLogbook, set_sinks: Callable[[], None]) -> None:
        self._book, self._set_sinks = book, set_sinks
        self.held: list[Record] | None = None
        self._steps = 0
        self._files: list[Path] = []

    @contextmanager
    def attempt(self, has_sinks: bool) -> Iterator[None]:
        """A context for one attempt. If that runs out of memory, the logbook is rolled back."""
        start = self._book.state_dict()
        self.held, self._steps = [], 0
        self._set_sinks()
        try:
            yield
        except Exception as error:
            if should_reduce_batch_size(error):
                self._book.load_state_dict(start, discard=True)
                self._book.abandon()
                if self.held is None and has_sinks:
                    self._book.warn(
                        f"auto_find_batch_size starts again after {self._steps} steps. The sinks "
                        "have had those steps, and now get them a second time.\nTo avoid that, "
                        "start with a smaller per_device_train_batch_size."
                    )
                self.held, self._files = [], []
            raise
        finally:
            self.release()

    def count_step(self) -> None:
        self._steps += 1
        if self._steps == _MAX_HELD_STEPS:
            self.release()

    def release(self) -> None:
        """Give the sinks what is held, and all later records at once."""
        if self.held is None:
            return
        records, self.held = self.held, None
        self._set_sinks()
        for record in records:
            self._book.forward(record)
        while self._files:
            self._files.pop().unlink(missing_ok=True)

    def save(self, checkpoint: Path) -> None:
        """Keep what is held with a checkpoint, in case the run is killed before the release."""
        (checkpoint / _FILE).unlink(missing_ok=True)
        if self.held:
            _rank_files.write(checkpoint / _FILE, _rank_files.Saved({}, records=self.held))
            self._files.append(checkpoint / _FILE)

    def restore(self, checkpoint: Path) -> None:
        """Pass on what a killed run held."""
        if (checkpoint / _FILE).exists():
            for record in _rank_files.read(checkpoint / _FILE).records:
                self._book.forward(record)
