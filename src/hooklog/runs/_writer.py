"""Writes the files of one rank, safely beside other threads, forks and recorders.

The log has a header, a line for each record and each part of a dump or snapshot, and an end marker
with a checksum. A line's arrays are in a safetensors file of its own, which is written first.
"""

import itertools
import json
import mmap
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NoReturn

import numpy as np
from safetensors.numpy import save

from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import FILE_NAME, FORMAT, MAX_LINE, Array, checksum
from hooklog.runs._values import Leaf

# A large snapshot is cut into parts, so that only one of them is in host memory at a time.
_PART_BYTES = 128 * 2**20
_PART_LEAVES = 2000
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def encode(line: dict[str, Any]) -> bytes:
    """Return one line of the log, or raise RunError if it is too long."""
    data = _ENCODER.encode(line).encode()
    if len(data) >= MAX_LINE:
        raise RunError(f"keys and strings take more than {MAX_LINE >> 20} MiB. Store less text.")
    return data + b"\n"


class RunWriter:
    """Appends to one rank's log. Forked children may write too, but only the creator ends it."""

    def __init__(self, folder: Path, rank: int, ranks: int, *, overwrite: bool) -> None:
        self._folder = folder
        self._log = folder / f"rank-{rank}.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if overwrite:  # Each rank removes its own files, and those of ranks that are no more.
                for match in filter(None, map(FILE_NAME.fullmatch, os.listdir(folder))):
                    if int(match["rank"]) == rank or int(match["rank"]) >= ranks:
                        (folder / match[0]).unlink(missing_ok=True)
            # Unbuffered, so that whatever a call has accepted survives a kill.
            self._file = self._log.open("xb", buffering=0)
            # Forks share these two. The lock is not on the log: cluster file systems may have none.
            self._lock_file = TemporaryFile()  # noqa: SIM115
            self._ended = mmap.mmap(-1, 1)  # one byte, which is 1 once the run has ended
        except (OSError, ValueError) as error:
            problem = f"no run can be written there ({reason(error)}). Use another folder."
            if isinstance(error, FileExistsError) and folder.is_dir():
                problem = f"it already holds a run of rank {rank}. Use another folder, or pass "
                problem += "overwrite=True. If this is another rank, pass `rank` and `ranks`."
            raise RunError(problem, folder) from None
        self._file_numbers = itertools.count()
        self._pid = os.getpid()
        self._thread_lock = threading.RLock()
        self.append(encode({"hooklog_run": FORMAT, "rank": rank, "ranks": ranks}))

    def append(self, data: bytes) -> None:
        # A fork's copy of the thread lock may be held for ever, by a thread that it does not have.
        with self._thread_lock if os.getpid() == self._pid else self._process_lock():
            self._require_open()
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                self._fail(error)

    def store(self, head: dict[str, Any], sections: dict[str, Iterator[Leaf]]) -> None:
        """Store all or nothing. Arrays go first, so that a line never names an incomplete file."""
        self._require_open()
        lines = []
        files = []
        try:
            for section, leaves in sections.items():
                for part, arrays in _parts(leaves):
                    if arrays:
                        files.append(self._save(arrays))
                        part["arrays"] = files[-1].name
                    lines.append(encode({"section": section, **head, **part}))
        except RunError:
            if not self._is_closed():  # if the run was overwritten, the names are not ours
                for file in files:
                    file.unlink(missing_ok=True)
            raise
        self.append(b"".join(lines))

    def close(self, *, finished: bool) -> None:
        """Refuse all later writes. With `finished`, write the end marker first."""
        with closing(self._file), closing(self._lock_file):
            if self._is_closed() or os.getpid() != self._pid:
                return
            forks = self._process_lock() if hasattr(os, "fork") else nullcontext()
            with self._thread_lock, forks:
                try:
                    if finished:
                        self._require_own_log()
                        self.append(encode({"end": checksum(self._log, self._file.tell())}))
                except OSError as error:
                    self._fail(error)
                self._ended[0] = 1

    def _save(self, arrays: dict[str, Array]) -> Path:
        """Write `arrays` to a new file. No existing file is replaced."""
        try:
            self._require_own_log()
            while True:
                path = self._log.with_suffix(f".{next(self._file_numbers):06}.safetensors")
                with suppress(FileExistsError), path.open("xb") as file:
                    file.write(save(arrays))
                    return path
        except OSError as error:
            self._fail(error)

    @contextmanager
    def _process_lock(self) -> Iterator[None]:
        # Unlike multiprocessing's locks, this one is released when its holder is killed.
        self._require_open()
        os.lockf(self._lock_file.fileno(), os.F_LOCK, 0)
        try:
            yield
        finally:
            os.lockf(self._lock_file.fileno(), os.F_ULOCK, 0)

    def _is_closed(self) -> bool:
        return self._file.closed or bool(self._ended[0])

    def _require_open(self) -> None:
        if self._is_closed():
            problem = "the recorder is closed, or an earlier write failed."
            fix = "Close the logbook, and wait for other processes, before closing the recorder."
            raise RunError(f"{problem} {fix}", self._folder)

    def _require_own_log(self) -> None:
        if not os.path.samestat(os.fstat(self._file.fileno()), self._log.stat()):
            raise OSError("another recorder has overwritten it")

    def _fail(self, error: OSError) -> NoReturn:
        self._ended[0] = 1
        problem = f"cannot be written ({reason(error)}), so the run ends here, unfinished."
        fix = "Give each run a folder of its own, on a disk with free space."
        raise RunError(f"{problem} {fix}", self._folder) from error


def _parts(leaves: Iterator[Leaf]) -> Iterator[tuple[dict[str, Any], dict[str, Array]]]:
    """Yield the fields of each line, and the arrays to which they refer."""
    part: dict[str, Any] = {"values": []}
    arrays: dict[str, Array] = {}
    size = 0
    for path, leaf in leaves:
        if isinstance(leaf, np.ndarray):
            entry: dict[str, Any] = {"array": str(len(arrays)), "crc32": zlib.crc32(leaf.data)}
            if leaf.dtype.kind == "c":
                entry["complex"] = True
                leaf = leaf[..., None].view(leaf.real.dtype)
            arrays[entry["array"]] = leaf
            size += leaf.nbytes
            leaf = entry
        if path or leaf not in ({}, []):  # an empty section holds no value
            part["values"].append([path, leaf])
        if size >= _PART_BYTES or len(part["values"]) >= _PART_LEAVES:
            yield part, arrays
            part = {"values": []}
            arrays = {}
            size = 0
    if part["values"]:
        yield part, arrays
