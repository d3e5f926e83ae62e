"""Writes the files of one rank, safely beside other threads, forks and recorders."""

import itertools
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from safetensors.numpy import save

from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import Array, checksum, encode


class RunWriter:
    """Appends to one rank's log. Forked children may write too, but only the creator ends it."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._log = folder, folder / f"rank-{rank}.jsonl"
        # Unbuffered, so that whatever a call has accepted survives a kill.
        self._file = self._log.open("xb", buffering=0)
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self._thread_lock = threading.RLock()
        # Forks share these two. The lock is not on the log: cluster file systems may have none.
        self._lock_file = TemporaryFile()  # noqa: SIM115
        self._ended = mmap.mmap(-1, 1)

    @property
    def closed(self) -> bool:
        return self._file.closed or bool(self._ended[0])

    def require_open(self) -> None:
        if self.closed:
            problem = "the recorder is closed, or an earlier write failed."
            fix = "Close the logbook, and wait for other processes, before closing the recorder."
            raise RunError(f"{problem} {fix}", self._folder)

    def append(self, data: bytes) -> None:
        # A fork's copy of the thread lock may be held for ever, by a thread that it does not have.
        with self._thread_lock if os.getpid() == self._pid else self._process_lock():
            self.require_open()
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                self._fail(error)

    def save_arrays(self, arrays: dict[str, Array]) -> str:
        """Write `arrays` to a new file, and return its name. No existing file is replaced."""
        try:
            self._require_own_log()
            while True:
                path = self._log.with_suffix(f".{next(self._numbers):06}.safetensors")
                with suppress(FileExistsError), path.open("xb") as file:
                    file.write(save(arrays))
                    return path.name
        except OSError as error:
            self._fail(error)

    def close(self, *, finished: bool) -> None:
        """Refuse all later writes. With `finished`, write the end marker first."""
        with closing(self._file), closing(self._lock_file):
            if self.closed or os.getpid() != self._pid:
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

    @contextmanager
    def _process_lock(self) -> Iterator[None]:
        # Unlike multiprocessing's locks, this one is released when its holder is killed.
        self.require_open()
        os.lockf(self._lock_file.fileno(), os.F_LOCK, 0)
        try:
            yield
        finally:
            os.lockf(self._lock_file.fileno(), os.F_ULOCK, 0)

    def _require_own_log(self) -> None:
        if not os.path.samestat(os.fstat(self._file.fileno()), self._log.stat()):
            raise OSError("another recorder has overwritten it")

    def _fail(self, error: OSError) -> NoReturn:
        self._ended[0] = 1
        problem = f"cannot be written ({reason(error)}), so the run ends here, unfinished."
        fix = "Give each run a folder of its own, on a disk with free space."
        raise RunError(f"{problem} {fix}", self._folder) from error
