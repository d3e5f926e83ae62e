"""JSON Lines."""

import json
from collections.abc import Iterator
from math import isfinite

from hooklog import Record
from hooklog.sinks._attempt import Row
from hooklog.sinks._file import LEVELS, FileSink

_MEMBERS = {"level": str, "stage": str, "step": int, "epoch": int, "values": dict}


class JsonlSink(FileSink):
    """Writes a JSON object on a line for each record: `level`, `stage`, `step`, `epoch`, `values`.

    NaN and infinity are the strings `"NaN"`, `"Infinity"` and `"-Infinity"`.

    Nothing is buffered or needs closing. When steps go back, after a resume or in a new run, the
    file goes on without the repeated rows, and what it held is kept as `NAME.old-1.jsonl`.

    Args:
        path: The file. It is made, with its folders, when the first record arrives.

    Raises:
        InvalidLogError: `path` cannot be a local file, or holds a file of another kind.
    """

    def _parse(self, lines: Iterator[str]) -> Iterator[Row]:
        for line in filter(str.strip, lines):
            try:
                members = json.loads(line)
            except (ValueError, RecursionError):
                raise ValueError("it is not a whole JSON object") from None
            types = isinstance(members, dict) and {name: type(it) for name, it in members.items()}
            if types != _MEMBERS or members["level"] not in LEVELS:
                raise ValueError("a row has just a level, a stage, a step, an epoch and values")
            yield Row(**members)

    def _line(self, row: Row | Record) -> bytes:
        values = {
            key: json.dumps(value) if isinstance(value, float) and not isfinite(value) else value
            for key, value in row.values.items()
        }
        members = Row(row.level, row.stage, row.step, row.epoch, values)._asdict()
        return f"{json.dumps(members)}\n".encode()
