"""A file with a line for each record, which is whole at any moment."""

import itertools
import os
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from hooklog import InvalidLogError, Record
from hooklog.integration import printable
from hooklog.sinks._arguments import bad_argument, can_be_folder, local_path
from hooklog.sinks._repeats import Row, goes_back, without_repeats

LEVELS = ("step", "epoch", "summary")


class FileSink(ABC):
    """Appends records, and goes on from what the file holds. A subclass gives the format."""

    _file: FileIO | None = None

    _has_one_writer = True  # tells the logbook that several ranks would overwrite each other

    def __init__(self, path: str | os.PathLike[str]) -> None:
        found = local_path(path)
        if found is None or not can_be_folder(found.parent) or _is_special(found):
            fix = 'Pass a path such as "logs/metrics.csv". It cannot be a URL or a folder.'
            raise bad_argument("path", "a local file", path, fix)
        self._path = found
        self._path_bytes = bytes(found)  # os.stat is quicker with these
        self._lock = threading.Lock()
        self._inode = self._size = -1  # of the file as this sink has left it
        self._last: dict[tuple[str, str], Record] = {}  # by level and stage
        self._begin_attempt()
        next(self._read(), None)  # refuses a file of another kind before the run has begun

    def __call__(self, record: Record) -> None:
        """Write `record` at once.

        Raises:
            InvalidLogError: The file has a line that is not a row. It is left as it is.
            OSError: The write failed. The file stays readable, and later records are written.
        """
        kind = record.level, record.stage
        with self._lock:
            last = self._last.get(kind)
            if last is not None and record.step <= last.step and goes_back(record, last):
                self._begin_attempt()
                last = None
            is_changed = self._is_changed()
            if is_changed or record.step <= self._highest_old_steps.get(kind, -1):
                has_moved = last is not None and last.step < record.step
                self._catch_up(record, has_moved, is_changed)
            self._append(self._line(record))
            self._last[kind] = record

    @abstractmethod
    def _parser(self) -> Callable[[str], Row | None]:
        """Return a function that reads the file's lines in order, or raises ValueError."""

    @abstractmethod
    def _start_file(self, keys: list[str]) -> bytes:
        """Lay out a new file for rows with `keys`, and return what stands above them."""

    @abstractmethod
    def _line(self, row: Row | Record) -> bytes:
        """Return the line of `row`, and make the file ready to take it."""

    def _begin_attempt(self) -> None:
        """Take all that the file holds as an earlier attempt's, whose rows may be repeated."""
        self._size = -1
        self._last.clear()
        self._old_rows: int | None = None  # how many they are, once the file has been read
        self._highest_old_steps: dict[tuple[str, str], int] = {}
        self._looked_for: set[tuple[str, str, str, bool]] = set()
        self._has_copy = False

    def _is_changed(self) -> bool:
        """Return whether someone else has saved, moved or added to the file."""
        try:
            found = os.stat(self._path_bytes)
        except FileNotFoundError:
            return True
        return found.st_size != self._size or found.st_ino != self._inode

    def _catch_up(self, record: Record, has_moved: bool, is_changed: bool) -> None:
        """Write the file anew if `record` repeats old rows, or if another hand has saved it."""
        is_training = record.level != "summary" and (record.stage == "train" or has_moved)
        series = {(record.level, record.stage, key, is_training) for key in record.values}
        if series <= self._looked_for and not is_changed:
            return

        def old_and_own() -> tuple[Iterator[Row], Iterator[Row]]:
            rows = self._read()
            old = itertools.islice(rows, self._old_rows)
            return without_repeats(old, record, is_training), rows

        keys: dict[str, Any] = {}
        highest: dict[tuple[str, str], int] = {}
        old_rows = own_rows = 0
        old, own = old_and_own()
        for row in old:
            keys.update(row.values)
            kind = row.level, row.stage
            highest[kind] = max(highest.get(kind, 0), row.step)
            old_rows += 1
        for row in own:
            keys.update(row.values)
            own_rows += 1
        loses_rows = old_rows + own_rows < self._rows_read
        if loses_rows:
            self._keep_copy()
        if loses_rows or is_changed:
            self._size = -1  # if this fails, the layout is not the file's
            head = self._start_file(list(keys))
            lines = map(self._line, itertools.chain(*old_and_own()))
            self._replace(itertools.chain([head], lines))
        self._old_rows, self._highest_old_steps = old_rows, highest
        self._looked_for |= series

    def _read(self) -> Iterator[Row]:
        """Yield the file's rows, and count them. A last one that was cut off is only counted."""
        self._rows_read = 0
        if not self._path.exists():
            return
        parse = self._parser()
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            # The limit keeps a huge file of another kind out of memory.
            for number, line in enumerate(iter(partial(file.readline, 2**26), ""), 1):
                try:
                    line.encode()  # fails on the bytes that were not UTF-8
                    row = parse(line)
                except ValueError as error:
                    if number == 1 or file.read(1) or line.endswith("\n"):
                        raise self._refusal(number, error) from None
                    self._rows_read += 1
                    return
                if row is not None:
                    self._rows_read += 1
                    yield row

    def _refusal(self, line_number: int, error: ValueError) -> InvalidLogError:
        why = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        name = type(self).__name__
        problem = printable(f"{name} cannot go on from line {line_number} of {self._path}: {why}.")
        fix = "The file is left as it is. Mend it, move it away, or pass another path."
        return InvalidLogError(None, "path", f"{problem}\n{fix}")

    def _keep_copy(self) -> None:
        """Keep what the file holds beside it, once in each attempt."""
        if self._has_copy:
            return
        path = self._path
        copies = (path.with_stem(f"{path.stem}.old-{number}") for number in itertools.count(1))
        with self._draft_of(next(copy for copy in copies if not os.path.lexists(copy))) as draft:
            shutil.copyfile(path, draft)
        self._has_copy = True

    def _replace(self, pieces: Iterable[bytes]) -> None:
        """Put a file of `pieces` in the file's place."""
        self._size = -1
        self._close()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._draft_of(self._path) as draft, draft.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        self._file = self._path.open("ab", buffering=0)
        found = os.stat(self._path)
        self._inode, self._size = found.st_ino, found.st_size

    @contextmanager
    def _draft_of(self, target: Path) -> Iterator[Path]:
        """Yield a path to write to, which becomes `target` only when it is whole."""
        draft = self._path.with_name(f".{self._path.name}.draft")
        try:
            yield draft
            if self._path.exists():
                shutil.copymode(self._path, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _append(self, line: bytes) -> None:
        """Write all of `line` or none."""
        assert self._file is not None
        try:
            written = self._file.write(line)
            while written < len(line):  # the next write raises why
                written += self._file.write(line[written:])
        except BaseException:
            self._file.truncate(self._size)
            raise
        self._size += written

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()

    __del__ = _close

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, as in a spawned process, goes on from the file like any new sink.
        return type(self), (self._path,)


def _is_special(path: Path) -> bool:
    return os.path.exists(path) and not path.is_file()
