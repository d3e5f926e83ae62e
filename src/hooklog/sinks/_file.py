"""A file with a line for each record, which is whole at any moment.

A record is appended with one write. Any other change writes a draft, which then takes the file's
place. That happens at the first record, when someone else has changed the file, and when a record
repeats old rows.
"""

import csv
import itertools
import os
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from io import FileIO
from typing import Any

from hooklog import InvalidLogError, Reading, Record
from hooklog.integration import printable
from hooklog.sinks._arguments import bad_argument, local_path
from hooklog.sinks._attempt import Attempt, Kind, Row

LEVELS = ("step", "epoch", "summary")


class FileSink(ABC):
    """Appends records, and goes on from what the file holds. A subclass gives the format."""

    _file: FileIO | None = None  # None until the sink has read the file and written it anew

    _has_one_writer = True  # tells the logbook that several ranks would overwrite each other

    def __init__(self, path: str | os.PathLike[str]) -> None:
        checked = local_path(path, is_folder=False)
        if checked is None:
            fix = 'Pass a path such as "logs/metrics.csv". It cannot be a URL or a folder.'
            raise bad_argument("path", "a local file", path, fix)
        self._path = checked
        self._path_text = str(checked)  # os.stat is quicker with it
        self._lock = threading.Lock()
        self._inode = self._size = 0  # of the file as this sink has left it
        self._rows_read = 0  # by the latest `_read`
        self._attempt = Attempt()
        next(self._read(), None)  # refuses a file of another kind before the run has begun

    def __call__(self, record: Record) -> None:
        """Write `record` at once.

        Raises:
            InvalidLogError: The file has a line that is not a row. It is left as it is.
            OSError: The write failed. The file stays readable, and later records are written.
        """
        with self._lock:
            attempt = self._attempt
            if not attempt.goes_on_with(record):
                self._close()
                attempt = self._attempt = Attempt()
                attempt.goes_on_with(record)
            try:  # Someone else may have saved the file, moved it or added to it.
                status = os.stat(self._path_text)
                if status.st_ino != self._inode or status.st_size != self._size:
                    self._close()
            except FileNotFoundError:
                self._close()
            try:
                if self._file is None or (attempt.old_steps and attempt.may_repeat(record)):
                    self._catch_up(record)
                line = self._line(record)
            except BaseException:
                self._close()  # the layout may no longer be the file's
                raise
            assert self._file is not None
            append_whole(self._file, line)
            self._size += len(line)

    @abstractmethod
    def _parse(self, lines: Iterator[str]) -> Iterator[Row]:
        """Yield the rows in `lines`, or raise a ValueError that says what is wrong with a line."""

    @abstractmethod
    def _line(self, row: Row | Record) -> bytes:
        """Return the line of `row`, and make the file ready to take it."""

    def _start_file(self, keys: list[str]) -> bytes:
        """Lay out a new file for rows with `keys`, and return what stands above them."""
        return b""

    def _note_resume(self, readings: list[Reading]) -> None:
        """The logbook has loaded a state, whose last delivered values are `readings`."""
        with self._lock:
            self._close()
            self._attempt = Attempt(readings)

    def _catch_up(self, record: Record) -> None:
        """Write the file anew if `record` repeats old rows, or if this sink has not written it."""
        attempt = self._attempt
        keys: dict[str, Any] = {}
        highest_steps: dict[Kind, int] = {}
        kept = 0
        for row in attempt.without_repeats(self._read(), record):
            keys.update(row.values)
            kind = row.level, row.stage
            highest_steps[kind] = max(highest_steps.get(kind, 0), row.step)
            kept += 1
        dropped = self._rows_read - kept
        if dropped or self._file is None:
            head = self._start_file(list(keys))
            lines = map(self._line, attempt.without_repeats(self._read(), record))
            self._replace(itertools.chain([head], lines), drops_rows=dropped > 0)
        new_rows = 0 if attempt.old_rows is None else max(self._rows_read - attempt.old_rows, 0)
        attempt.old_rows = max(kept - new_rows, 0)
        attempt.old_steps = highest_steps

    def _read(self) -> Iterator[Row]:
        """Yield the file's rows, and count them. A last one that was cut off is only counted."""
        self._rows_read = 0
        number = 0
        line = ""
        if not self._path.exists():
            return

        def lines() -> Iterator[str]:
            nonlocal number, line
            while line := file.readline(2**26):  # keeps a huge file of another kind out of memory
                number += 1
                line.encode()  # fails on the bytes that were not UTF-8
                yield line

        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            try:
                for row in self._parse(lines()):
                    self._rows_read += 1
                    yield row
            except (ValueError, csv.Error) as error:
                self._rows_read += 1
                if number == 1 or line.endswith("\n") or file.read(1):
                    why = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
                    place = f"line {number} of {self._path}"
                    problem = printable(f"{type(self).__name__} cannot go on from {place}: {why}.")
                    fix = "The file is left as it is. Mend it, move it away, or pass another path."
                    raise InvalidLogError(None, "path", f"{problem}\n{fix}") from None

    def _replace(self, pieces: Iterable[bytes], *, drops_rows: bool = False) -> None:
        """Replace the file by `pieces`. It is backed up when an attempt first drops rows."""
        self._close()
        path = self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        try:
            with draft.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            if drops_rows and not self._attempt.has_backup:
                backups = (path.with_stem(f"{path.stem}.old-{n}") for n in itertools.count(1))
                path.rename(next(backup for backup in backups if not os.path.lexists(backup)))
                self._attempt.has_backup = True
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self._file = path.open("ab", buffering=0)
        status = path.stat()
        self._inode = status.st_ino
        self._size = status.st_size

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    __del__ = _close

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, as in a spawned process, goes on from the file like any new sink.
        return type(self), (self._path,)


def append_whole(file: FileIO, data: bytes) -> None:
    """Append all of `data` or, if the disk is full, none."""
    written = file.write(data)
    try:
        while written < len(data):  # the next write raises why
            written += file.write(data[written:])
    except OSError:
        file.truncate(file.tell() - written)
        raise
