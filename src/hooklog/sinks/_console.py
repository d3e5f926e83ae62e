"""One line for each record."""

from typing import TextIO

from hooklog._core.text import printable
from hooklog._logbook.record import Record


class ConsoleSink:
    """Prints epoch values and summaries, and each step key once in `every` steps."""

    def __init__(self, *, every: int = 50, file: TextIO | None = None) -> None:
        self._every = every
        self._file = file
        self._shown_at: dict[tuple[str, str], int] = {}

    def __call__(self, record: Record) -> None:
        if record.level == "step" and not self._is_due(record):
            return
        where = {
            "step": f"{record.stage:<5} step  {record.step:<6}",
            "epoch": f"{record.stage:<5} epoch {record.epoch:<3} (step {record.step})",
            "summary": "summary",
        }[record.level]
        values = "  ".join(f"{key}={_short(value)}" for key, value in record.values.items())
        print(printable(f"{where:<28} {values}"), file=self._file, flush=True)

    def _is_due(self, record: Record) -> bool:
        """By key, since a key that is logged seldom may never fall on a round step."""
        keys, now = [(record.stage, key) for key in record.values], record.stage_step
        if all(0 <= now - self._shown_at.get(key, now + 1) < self._every for key in keys):
            return False
        self._shown_at.update(dict.fromkeys(keys, now))
        return True


def _short(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
