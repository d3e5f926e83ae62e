"""Reads a run, checks it for damage, and sorts its values into one column for each key.

Runs may write the same values in any order, so no two lines can be compared as they are read.
The columns wait in a scratch file, and only one key of each run is in memory at a time.
"""

import json
import operator
import os
import struct
import zlib
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from hooklog.integration._series_names import series_name
from hooklog.runs import _format
from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import FILE_NAME, FORMAT, LEVELS, MAX_LINE, Array, KeyPath

# `at` is a step, or the number of a snapshot, and `order` sorts the values of one step. A float is
# in `number`, with the offset FLOAT. Any other leaf is in the scratch file, at `offset`.
_ROW = np.dtype([("at", "<i8"), ("order", "<i8"), ("number", "<f8"), ("offset", "<i8")])
FLOAT = -1
_pack_row = struct.Struct("<qqdq").pack
_BUFFER = 4 * 2**20  # the rows of so many bytes of a log go to the scratch file together

_RESTORE = "Restore the file, or record the run again."
# What a field of the wrong kind causes in the code that uses it.
_DAMAGE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Column(NamedTuple):
    """Names the values of one key on one rank."""

    rank: int
    section: str
    stage: str
    path: KeyPath

    @property
    def key(self) -> str:
        """Its name as a tracker shows it: stages other than training give a prefix."""
        return series_name(self.stage or None, _format.key_of(self.path))


class Snapshot(NamedTuple):
    """A snapshot, with the step at which each run and rank took it."""

    number: int
    label: str
    steps: list[int]


class Run:
    """The values of one run. Two runs share `snapshots`, so that a label has one number in both.

    Attributes:
        columns: Each column, with those of its rows that are not in the scratch file yet.
        taken: Each of its snapshots, by the rank and the number.
    """

    def __init__(self, path: Path, scratch: IO[bytes], snapshots: dict[str, Snapshot]) -> None:
        self.path = path
        self._scratch = scratch
        self._snapshots = snapshots
        self.columns: defaultdict[Column, bytearray] = defaultdict(bytearray)
        self.taken: dict[tuple[int, int], Snapshot] = {}
        self._ranks = 0
        # The same buffers again, by a record's rank, level and stage, since that is quicker.
        self._by_stage: defaultdict[Any, dict[str, bytearray]] = defaultdict(dict)
        self._spilled: defaultdict[Column, list[tuple[int, int]]] = defaultdict(list)
        self._open_arrays: Any = lru_cache(8)(partial(safe_open, framework="numpy"))

    def load(self, name: str) -> list[str]:
        """Read the run. Return sentences that say if it, called `name`, is unfinished or empty."""
        fix = "Pass the folder that was given to RunRecorder."
        try:
            matches = filter(None, map(FILE_NAME.fullmatch, os.listdir(self.path)))
        except (OSError, ValueError) as error:
            raise RunError(f"not a run ({reason(error)}). {fix}", self.path) from None
        logs = sorted((int(it["rank"]), self._file(it[0])) for it in matches if it["log"])
        if not logs:
            raise RunError(f"not a run: it has no rank-0.jsonl. {fix}", self.path)
        try:
            unfinished = [log for rank, log in logs if not self._read_log(rank, log)]
        except OSError as error:
            fix = "Check the file's permissions, and that the disk of TMPDIR has free space."
            problem = f"cannot be loaded ({reason(error)}). {fix}"
            raise RunError(problem, error.filename or self.path) from None
        why = "the run crashed or is still going, or its recorder was never closed"
        lacks = [f"{log.name} has no end marker ({why})" for log in unfinished]
        if len(logs) < self._ranks:
            fix = "pass ranks=1 to record on one alone"
            lacks.append(f"only {len(logs)} of its {self._ranks} ranks wrote a log ({fix})")
        problems = [f"{name} is unfinished: {lack}." for lack in lacks]
        if not self.columns:
            problems.append(f"{name} is empty: it holds no value.")
        return problems

    def pop_rows(self, column: Column) -> Array:
        """Remove a column and return its rows, in the order in which they were written."""
        data = bytearray()
        for offset, size in self._spilled.pop(column, ()):
            self._scratch.seek(offset)
            data += self._scratch.read(size)
        data += self.columns.pop(column, b"")
        return np.frombuffer(data, _ROW)

    def leaf(self, offset: int) -> Any:
        """Return the value of a row that is not a float."""
        self._scratch.seek(offset)
        name, leaf = json.loads(self._scratch.readline())
        if not name:
            return leaf
        try:
            array = self._open_arrays(self.path / name).get_tensor(leaf["array"])
            if zlib.crc32(array.data) != leaf["crc32"]:
                raise ValueError("an array does not match its checksum")
            if leaf.get("complex"):
                array = array.view(np.result_type(array, np.complex64))[..., 0]
        except (SafetensorError, OSError, *_DAMAGE) as error:
            raise _damaged(error, self.path / name) from None
        return array

    def _file(self, name: str) -> Path:
        """Return the path of one of the run's files, which cannot be outside its folder."""
        if not FILE_NAME.fullmatch(name):
            raise ValueError(f"{name!r:.100} is not the name of a file in the run's own folder")
        path = self.path / name
        if os.path.islink(path):
            raise RunError("it is a link. Replace it with the file itself.", path)
        if not os.path.isfile(path):
            raise RunError(f"missing, or not a plain file. {_RESTORE}", path)
        return path

    def _read_log(self, rank: int, log: Path) -> bool:
        """Add the log's values to the columns, and return whether it has an end marker."""
        buffered = 0
        with log.open("rb") as file:
            lines = iter(partial(file.readline, MAX_LINE + 2), b"")
            for number, raw in enumerate(lines, 1):
                try:
                    if not raw.endswith(b"\n"):
                        if len(raw) > MAX_LINE:
                            raise ValueError(f"it is longer than {MAX_LINE >> 20} MiB")
                        break  # the writer stopped in the middle of this line
                    line = json.loads(raw.decode())
                    if number == 1:
                        if type(version := line.get("hooklog_run")) is not int or version < 1:
                            raise ValueError("it is not the header of a run")
                        if version > FORMAT:
                            problem = f"this hooklog reads format {FORMAT}, not {version}."
                            raise RunError(f"{problem} Upgrade hooklog.", log)
                        # The first rank may have written its header before it launched the others.
                        self._ranks = max(self._ranks, line["ranks"])
                    elif "end" in line:
                        if line["end"] != _format.checksum(log, file.tell() - len(raw)):
                            raise _damaged(ValueError("it does not match its checksum"), log)
                        if next(lines, b"").strip():
                            raise ValueError("something follows the end marker")
                        return True
                    elif "level" in line:
                        self._add_record(rank, line)
                    else:
                        self._add_leaves(rank, line)
                except (*_DAMAGE, struct.error) as error:
                    raise _damaged(error, log, number) from None
                buffered += len(raw)
                if buffered > _BUFFER:  # then all rows move from memory into the scratch file
                    buffered = 0
                    for column in filter(self.columns.get, self.columns):
                        buffer = self.columns[column]
                        self._spilled[column].append((self._scratch.tell(), len(buffer)))
                        self._scratch.write(buffer)
                        buffer.clear()
        return False

    def _add_record(self, rank: int, line: Any) -> None:
        level, stage = line["level"], line["stage"]
        step, order = line["step"], line["stage_step"]
        buffers = self._by_stage[rank, level, stage]
        for key, value in line["values"].items():
            if key not in buffers:
                if level not in LEVELS or not isinstance(stage, str):
                    raise ValueError("its level or its stage is unknown")
                prefix = "" if level == "summary" else stage
                buffers[key] = self.columns[Column(rank, level, prefix, (key,))]
            buffers[key] += _pack_row(step, order, value, FLOAT)

    def _add_leaves(self, rank: int, line: Any) -> None:
        """Add a line of a dump or of a snapshot."""
        section, at = line["section"], line["step"]
        if section in _format.SNAPSHOT_SECTIONS:
            label = str(line["label"])
            if line["repeat"]:
                label += f" #{line['repeat'] + 1}"
            snapshot = self._snapshots.setdefault(label, Snapshot(len(self._snapshots), label, []))
            at = snapshot.number
            if (rank, at) not in self.taken:  # That it was taken counts as a value too.
                self.taken[rank, at] = snapshot
                column = Column(rank, "snapshot", "", (label,))
                self.columns[column] += self._row(at, line["label"], line)
                if line["step"] is not None:
                    snapshot.steps.append(operator.index(line["step"]))
        elif section != "dump":
            raise ValueError("its section is unknown")
        if "arrays" in line:
            self._file(line["arrays"])
        for path, leaf in line["values"]:
            self.columns[Column(rank, section, "", tuple(path))] += self._row(at, leaf, line)

    def _row(self, at: int, leaf: Any, line: Any) -> bytes:
        """Return the row of a leaf. One that is no float goes into the scratch file."""
        if type(leaf) is float:
            return _pack_row(at, 0, leaf, FLOAT)
        name = line["arrays"] if type(leaf) in (list, dict) and leaf else None  # its array's file
        offset = self._scratch.tell()
        self._scratch.write(json.dumps([name, leaf]).encode() + b"\n")
        return _pack_row(at, 0, np.nan, offset)


def _damaged(error: Exception, path: Path, line: int | None = None) -> RunError:
    why = f"it lacks {error}" if isinstance(error, KeyError) else reason(error)
    return RunError(f"damaged ({why}). {_RESTORE}", path, line)
