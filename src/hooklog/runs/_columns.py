"""A run's values, sorted into one column for each key and kept on disk.

Runs may write the same values in any order, so no two lines can be compared as they are read.
With columns, only one key of each run is in memory at a time.
"""

import json
import struct
from collections import defaultdict
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from hooklog._logbook.series_names import series_name
from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import LEVELS, SNAPSHOT_SECTIONS, Array, KeyPath, key_of
from hooklog.runs._reader import RunReader

# `at` is a step, or the number of a snapshot, and `order` sorts the values of one step. A float is
# in `number`; any other leaf is in the scratch file, at `offset`.
ROW = np.dtype([("at", "<i8"), ("order", "<i8"), ("number", "<f8"), ("offset", "<i8")])
FLOAT = -1
_pack = struct.Struct("<qqdq").pack
_BUFFER = 8 * 2**20


class Column(NamedTuple):
    rank: int
    section: str
    stage: str
    path: KeyPath

    @property
    def key(self) -> str:
        """Its name as a tracker shows it: stages other than training give a prefix."""
        return series_name(self.stage or None, key_of(self.path))

    @property
    def is_time(self) -> bool:
        """Whether it holds wall-clock times, as `Logbook.steps` and `timer` log them."""
        return self.section in LEVELS and key_of(self.path).startswith("time/")


class Snapshots:
    """Numbers the snapshots of both runs, so that two with one label share a number."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self.steps: defaultdict[int, list[int]] = defaultdict(list)
        self._numbers: dict[tuple[str, int], int] = {}

    def number(self, label: str, repeat: int, step: int | None) -> int:
        if not (type(label) is str and type(repeat) is int and type(step) in (int, type(None))):
            raise ValueError("its label or its step is not valid")
        number = self._numbers.setdefault((label, repeat), len(self.labels))
        if number == len(self.labels):
            self.labels.append(f"{label} #{repeat + 1}" if repeat else label)
        if step is not None:
            self.steps[number].append(step)
        return number


class Columns(RunReader):
    """The values of one run.

    `taken` has the rank and number of each of its snapshots, and `attributes` the columns that
    hooklog 0.1 would not have stored.
    """

    def __init__(self, path: Any, snapshots: Snapshots) -> None:
        super().__init__(path)
        self.taken: set[tuple[int, int]] = set()
        self.attributes: set[Column] = set()
        self.buffers: defaultdict[Column, bytearray] = defaultdict(bytearray)
        self._snapshots = snapshots
        # The same buffers again, by a record's rank, level and stage, since that is quicker.
        self._by_stage: defaultdict[Any, dict[str, bytearray]] = defaultdict(dict)
        self._buffered_rows = 0
        self._spilled: defaultdict[Column, list[tuple[int, int]]] = defaultdict(list)
        self._scratch = SpooledTemporaryFile(_BUFFER // 8)  # noqa: SIM115 (see `close`)

    def load(self, name: str) -> list[str]:
        """Read the run, and return the reasons why it cannot pass, in which it is called `name`."""
        try:
            problems = [f"{name} is unfinished: {why}." for why in self.read(self._add)]
        except OSError as error:
            fix = "Check the file's permissions, and that the disk of TMPDIR has free space."
            problem = f"cannot be loaded ({reason(error)}). {fix}"
            raise RunError(problem, error.filename or self.path) from None
        return problems if self.buffers else [*problems, f"{name} is empty: it holds no value."]

    def pop_rows(self, column: Column) -> Array:
        """Remove a column and return its rows, in the order in which they were written."""
        data = bytearray()
        for offset, size in self._spilled.pop(column, ()):
            self._scratch.seek(offset)
            data += self._scratch.read(size)
        data += self.buffers.pop(column, b"")
        return np.frombuffer(data, ROW)

    def leaf(self, offset: int) -> Any:
        self._scratch.seek(offset)
        file, leaf = json.loads(self._scratch.readline())
        return self.array(file, leaf) if file else leaf

    def close(self) -> None:
        super().close()
        self._scratch.close()

    def _add(self, rank: int, line: Any) -> None:
        if "level" in line:
            self._add_record(rank, line)
        else:
            self._add_leaves(rank, line)
        self._buffered_rows += len(line["values"])
        if self._buffered_rows * ROW.itemsize > _BUFFER:
            self._spill()

    def _add_record(self, rank: int, line: Any) -> None:
        level, stage, step, order = line["level"], line["stage"], line["step"], line["stage_step"]
        buffers = self._by_stage[rank, level, stage]
        for key, value in line["values"].items():
            if key not in buffers:
                if level not in LEVELS or not isinstance(stage, str):
                    raise ValueError("its level or its stage is unknown")
                column = Column(rank, level, "" if level == "summary" else stage, (key,))
                buffers[key] = self.buffers[column]
            buffers[key] += _pack(step, order, value, FLOAT)

    def _add_leaves(self, rank: int, line: Any) -> None:
        section, at = line["section"], line["step"]
        if section in SNAPSHOT_SECTIONS:
            at = self._snapshots.number(line["label"], line["repeat"], line["step"])
            if (rank, at) not in self.taken:
                self.taken.add((rank, at))
                column = Column(rank, "snapshot", "", (self._snapshots.labels[at],))
                self.buffers[column] += self._row(at, line["label"], line)
        elif section != "dump":
            raise ValueError("its section is unknown")
        if "arrays" in line:
            self.file(line["arrays"])
        columns = [Column(rank, section, "", tuple(path)) for path, _ in line["values"]]
        for column, (_, leaf) in zip(columns, line["values"], strict=True):
            self.buffers[column] += self._row(at, leaf, line)
        self.attributes.update(columns[index] for index in line.get("attributes", ()))

    def _row(self, at: int, leaf: Any, line: Any) -> bytes:
        if type(leaf) is float:
            return _pack(at, 0, leaf, FLOAT)
        file = line["arrays"] if type(leaf) in (list, dict) and leaf else None
        offset = self._scratch.tell()
        self._scratch.write(json.dumps([file, leaf]).encode() + b"\n")
        return _pack(at, 0, np.nan, offset)

    def _spill(self) -> None:
        for column, buffer in self.buffers.items():
            if buffer:
                self._spilled[column].append((self._scratch.tell(), len(buffer)))
                self._scratch.write(buffer)
                buffer.clear()
        self._buffered_rows = 0
