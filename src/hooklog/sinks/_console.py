"""One line for each record."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import SupportsFloat, TextIO

from hooklog import Record
from hooklog.integration import printable
from hooklog.sinks._arguments import bad_argument


class ConsoleSink:
    """Prints epoch values and summaries, and step values at round steps, above any tqdm bar.

    Args:
        every: A step key is printed when it first comes, and then at each multiple of this many
            steps. With a window, that is the record just before the multiple, or else the next.
        file: Where to print. The default is `sys.stdout`, as it is at each record.

    Raises:
        InvalidLogError: `every` is not a number of steps, or `file` does not take text.
    """

    def __init__(self, *, every: int = 50, file: TextIO | None = None) -> None:
        if not (isinstance(every, SupportsFloat) and float(every) >= 0):
            raise bad_argument("every", "a number of steps", every, "Pass every=50, for example.")
        if file is not None:
            try:
                print(end="", file=file, flush=True)
            except (AttributeError, OSError, TypeError, ValueError) as error:
                fix = 'Pass file=open(path, "a"), for example.'
                raise bad_argument("file", "a file open for writing text", file, fix) from error
        self._every = every
        self._file = file
        # For each stage and step key: its last record, and how far ahead of its step that counted.
        self._last: dict[tuple[str, str], tuple[Record, int]] = {}
        self._columns: dict[tuple[str, str], dict[str, int]] = {}

    def __call__(self, record: Record) -> None:
        """Print `record` if it is due, escaping what the file's encoding lacks."""
        if record.level == "step" and self._every > 1:
            are_due = [self._is_due(key, record) for key in record.values]  # it must see each key
            if not any(are_due):
                return
        where = {
            "step": f"{record.stage:<5} step  {record.step:<6}",
            "epoch": f"{record.stage:<5} epoch {record.epoch:<3} (step {record.step})",
            "summary": "summary",
        }[record.level]
        columns = self._columns.setdefault((record.level, record.stage), {})
        keys = sorted(record.values, key=lambda key: columns.setdefault(key, len(columns)))
        values = "  ".join(f"{key}={_short(record.values[key])}" for key in keys)
        file = sys.stdout if self._file is None else self._file
        encoding = getattr(file, "encoding", None) or "utf-8"
        line = printable(f"{where:<28} {values}").encode(encoding, "backslashreplace")
        with _above_bars(file):
            print(line.decode(encoding), file=file, flush=True)

    def _is_due(self, key: str, record: Record) -> bool:
        """Note that `key` has come, and return whether it has reached a multiple of `every`.

        Each key counts alone, since a rare one misses the round steps.
        """
        last, last_lead = self._last.get((record.stage, key), (record, 0))
        gap = record.stage_step - last.stage_step
        lead = 1 if gap > 1 else 0  # a window that ends at step 49 counts for 50
        self._last[record.stage, key] = record, lead
        if last is record or gap < 0:
            return True
        # The step that is printed should be round, unless it counts tokens or stands still.
        step = record.step if record.step - last.step == gap else record.stage_step
        return (step + lead) // self._every > (step - gap + last_lead) // self._every


def _above_bars(file: TextIO) -> AbstractContextManager[object]:
    """Return a context that takes tqdm's bars off the terminal, and then draws them again."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    # With no bar, leave tqdm's lock unmade: making it fixes multiprocessing's start method.
    if tqdm is None or not getattr(tqdm, "_instances", True):
        return nullcontext()
    context: AbstractContextManager[object] = tqdm.external_write_mode(file)
    return context


def _short(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
