"""A run's values, sorted into one column for each key and kept on disk.

Runs may write the same values in any order, so no two lines can be compared as they are read.
With columns, only one key of each run is in memory at a time.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Callable
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from hooklog._logbook.series_names import series_name
from hooklog.runs._format import LEVELS, MAX_DEPTH, SNAPSHOT_SECTIONS, KeyPath, key_of
from hooklog.runs._reader import RunReader
from hooklog.runs._values import Array

# `at` is a step, or the number of a snapshot, and `order` sorts the values of one step. A float is
# in `value`; any other leaf is in the scratch file, at `offset`.
ROW = np.dtype([("at", "<i8"), ("order", "<i8"), ("value", "<f8"), ("offset", "<i8")])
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


class Snapshots:
    """Numbers the snapshots of both runs, so that two with one label share a number."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self.steps: list[list[int]] = []
        self._numbers: dict[tuple[str, int], int] = {}

    def number(self, label: str, repeat: int, step: int | None) -> int:
        number = self._numbers.setdefault((label, repeat), len(self.labels))
        if number == len(self.labels):
            self.labels.append(f"{label} #{repeat + 1}" if repeat else label)
            self.steps.append([])
        if step is not None and step not in self.steps[number][-1:]:
            self.steps[number].append(step)
        return number


class Columns:
    """The values of one run. `taken` has the rank and number of each of its snapshots."""

    def __init__(self, reader: RunReader, snapshots: Snapshots) -> None:
        self.reader = reader
        self.taken: set[tuple[int, int]] = set()
        self._snapshots = snapshots
        self._buffers: defaultdict[Column, bytearray] = defaultdict(bytearray)
        self._spilled: defaultdict[Column, list[tuple[int, int]]] = defaultdict(list)
        self._scratch = SpooledTemporaryFile(_BUFFER)  # noqa: SIM115 (see `close`)

    def load(self) -> None:
        by_stage: defaultdict[Any, dict[str, bytearray]] = defaultdict(dict)
        buffered = 0
        with self.reader.reporting_damage():
            for rank, line in self.reader.lines():
                values = line["values"]
                try:
                    if "level" in line:
                        self._add_record(rank, line, by_stage[rank, line["level"], line["stage"]])
                    else:
                        self._add_leaves(rank, line)
                except (struct.error, OverflowError):
                    raise ValueError("a step or a value is not a number") from None
                buffered += len(values)
                if buffered > _BUFFER // ROW.itemsize:
                    self._spill()
                    buffered = 0

    def keys(self) -> list[Column]:
        """The columns, in the order in which they first appear."""
        return list(self._buffers)

    def pop_rows(self, column: Column) -> Array:
        """Remove a column and return its rows, in the order in which they were written."""
        data = bytearray()
        for offset, size in self._spilled.pop(column, ()):
            self._scratch.seek(offset)
            data += self._scratch.read(size)
        data += self._buffers.pop(column, b"")
        return np.frombuffer(data, ROW)

    def values(self, rows: Array) -> Callable[[Any], Any]:
        """A function from the index of a row to its value."""
        floats, offsets = rows["value"], rows["offset"]

        def value(index: Any) -> Any:
            if (offset := offsets.item(index)) == FLOAT:
                return floats.item(index)
            self._scratch.seek(offset)
            leaf = json.loads(self._scratch.readline().decode())
            return self.reader.array(leaf) if leaf and isinstance(leaf, dict) else leaf

        return value

    def close(self) -> None:
        self._scratch.close()
        self.reader.close()

    def _add_record(self, rank: int, line: Any, buffers: dict[str, bytearray]) -> None:
        step, order = line["step"], line["stage_step"]
        for key, value in line["values"].items():
            buffer = buffers.get(key)
            if buffer is None:
                level, stage = line["level"], line["stage"]
                if level not in LEVELS or not isinstance(stage, str):
                    raise ValueError("its level or its stage is unknown")
                column = Column(rank, level, "" if level == "summary" else stage, (key,))
                buffer = buffers[key] = self._buffers[column]
            buffer += _pack(step, order, value, FLOAT)

    def _add_leaves(self, rank: int, line: Any) -> None:
        section = line["section"]
        if section != "dump" and section not in SNAPSHOT_SECTIONS:
            raise ValueError("its section is unknown")
        at = line["step"] if section == "dump" else self._add_snapshot(rank, line)
        if "arrays" in line:
            self.reader.check_arrays_file(line["arrays"])
        for path, leaf in line["values"]:
            if len(path) > MAX_DEPTH or not {str, int}.issuperset(map(type, path)):
                raise ValueError("a key is not valid")
            self._buffers[Column(rank, section, "", tuple(path))] += self._row(at, leaf, line)

    def _add_snapshot(self, rank: int, line: Any) -> int:
        """Note that the line's snapshot was taken, and return its number."""
        label, repeat, step = line["label"], line["repeat"], line["step"]
        if not (type(label) is str and type(repeat) is int and type(step) in (int, type(None))):
            raise ValueError("its label or its step is not valid")
        number = self._snapshots.number(label, repeat, step)
        if (rank, number) not in self.taken:
            self.taken.add((rank, number))
            column = Column(rank, "snapshot", "", (self._snapshots.labels[number],))
            self._buffers[column] += self._row(number, label, line)
        return number

    def _row(self, at: int, leaf: Any, line: Any) -> bytes:
        if type(leaf) is float:
            return _pack(at, 0, leaf, FLOAT)
        if type(leaf) in (list, dict) and leaf:
            entry = {"array": str(leaf["array"]), "crc32": int(leaf["crc32"])}
            leaf = entry | {"complex": bool(leaf.get("complex")), "file": line["arrays"]}
        offset = self._scratch.tell()
        self._scratch.write(json.dumps(leaf).encode() + b"\n")
        return _pack(at, 0, np.nan, offset)

    def _spill(self) -> None:
        for column, buffer in self._buffers.items():
            if buffer:
                self._spilled[column].append((self._scratch.tell(), len(buffer)))
                self._scratch.write(buffer)
                buffer.clear()
