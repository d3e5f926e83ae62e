"""One line for each record."""

import sys
from numbers import Real
from typing import TextIO

from hooklog import Record
from hooklog.integration import printable
from hooklog.sinks._arguments import bad_argument


class ConsoleSink:
    """Prints epoch values and summaries, and each step key once in `every` steps.

    Args:
        every: How many steps of its stage pass before a step key is printed again.
        file: Where to print. The default is `sys.stdout`, as it is at each record.

    Raises:
        InvalidLogError: `every` is not a number of steps, or `file` does not take text.
    """

    def __init__(self, *, every: int = 50, file: TextIO | None = None) -> None:
        if not _is_count(every):
            raise bad_argument("every", "a number of steps", every, "Pass every=50, for example.")
        if file is not None:
            try:
                print(end="", file=file, flush=True)
            except (AttributeError, OSError, TypeError, ValueError) as error:
                fix = 'Pass file=open(path, "a"), for example.'
                raise bad_argument("file", "a file open for writing text", file, fix) from error
        self._every = every
        self._file = file
        self._shown_at: dict[tuple[str, str], int] = {}

    def __call__(self, record: Record) -> None:
        """Print `record` if it is due, escaping what the file's encoding lacks."""
        if record.level == "step" and not self._is_due(record):
            return
        where = {
            "step": f"{record.stage:<5} step  {record.step:<6}",
            "epoch": f"{record.stage:<5} epoch {record.epoch:<3} (step {record.step})",
            "summary": "summary",
        }[record.level]
        values = "  ".join(f"{key}={_short(value)}" for key, value in record.values.items())
        file = sys.stdout if self._file is None else self._file
        encoding = getattr(file, "encoding", None) or "utf-8"
        line = printable(f"{where:<28} {values}").encode(encoding, "backslashreplace")
        print(line.decode(encoding), file=file, flush=True)

    def _is_due(self, record: Record) -> bool:
        # Counted for each key, since a key that is logged seldom may never fall on a round step.
        keys, now = [(record.stage, key) for key in record.values], record.stage_step
        if all(0 <= now - self._shown_at.get(key, now + 1) < self._every for key in keys):
            return False
        self._shown_at.update(dict.fromkeys(keys, now))
        return True


def _short(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def _is_count(every: object) -> bool:
    return isinstance(every, Real) and float(every) >= 0
