"""CSV, for pandas and spreadsheets.

A new key needs a new column, and so a rewrite of the file. If keys keep coming, the file gets spare
columns without names. A later key then takes one of those, and only the header is overwritten.
"""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest

from hooklog import Record
from hooklog.integration import printable
from hooklog.sinks._attempt import Row
from hooklog.sinks._file import LEVELS, FileSink

_FIXED = ["level", "stage", "step", "epoch"]
# If new keys still come after so many rewrites, the file gets spare columns.
_EXACT_REWRITES = 16


class CsvSink(FileSink):
    """Writes a row for each record: `level`, `stage`, `step`, `epoch`, and a column for each key.

    Nothing is buffered or needs closing. When steps go back, after a resume or in a new run, the
    file goes on without the repeated rows, and what it held is kept as `NAME.old-1.csv`.

    Args:
        path: The file. It is made, with its folders, when the first record arrives.

    Raises:
        InvalidLogError: `path` cannot be a local file, or holds a file of another kind.
    """

    _rewrites = 0

    def _parse(self, lines: Iterator[str]) -> Iterator[Row]:
        keys = None
        for line in lines:
            cells = [cell.strip() for cell in next(csv.reader([line.rstrip()]), [])]
            if not any(cells):
                continue
            if keys is None:
                keys = _keys_in(cells)
            elif len(cells) < len(_FIXED) + len(keys) and not line.endswith("\n"):
                raise ValueError("it was cut off")
            else:
                yield _row_of(cells, keys)

    def _start_file(self, keys: list[str]) -> bytes:
        self._columns = dict.fromkeys(keys, ",")  # each with its empty cell
        self._spare = 0
        return self._header() + b"\n"

    def _line(self, row: Row | Record) -> bytes:
        cells = self._columns.copy()
        for key, value in row.values.items():
            cells[key] = f",{value}"
        if len(cells) > len(self._columns):
            self._add_columns(list(cells))
        values = "".join(cells.values()) + "," * self._spare
        return f"{row.level},{_as_cell(row.stage)},{row.step},{row.epoch}{values}\n".encode()

    def _header(self) -> bytes:
        return ",".join([*_FIXED, *map(_as_cell, self._columns), *[""] * self._spare]).encode()

    def _add_columns(self, keys: list[str]) -> None:
        """Name spare columns if the header has room, and otherwise widen each row."""
        width = len(self._columns) + self._spare
        self._columns = dict.fromkeys(keys, ",")
        self._spare = max(width - len(keys), 0)
        with self._path.open("r+b") as file:
            room = len(file.readline()) - 1
            if self._spare and len(self._header()) <= room:
                file.seek(0)
                file.write(self._header().ljust(room))
                return
        self._rewrites += 1
        if self._rewrites > _EXACT_REWRITES:
            self._spare = max(self._spare, len(keys))
        self._replace(self._widened(len(keys) + self._spare - width))

    def _widened(self, added: int) -> Iterator[bytes]:
        """Yield the file with the present header, and with `added` empty cells in each row."""
        header = self._header()
        # Blanks in the name of the last spare column hold the room for names to come.
        if self._spare:
            header = header.ljust(2 * len(header))
        yield header + b"\n"
        with self._path.open("rb") as file:
            file.readline()
            while block := file.read(2**16):
                yield block.replace(b"\n", b"," * added + b"\n")


def _row_of(cells: list[str], keys: list[str]) -> Row:
    if len(cells) < len(_FIXED) or cells[0] not in LEVELS:
        raise ValueError("it does not start with a level, a stage, a step and an epoch")
    level, stage, step, epoch, *cells = cells
    values = {key: cell for key, cell in zip_longest(keys, cells, fillvalue="") if cell}
    if "" in values:
        raise ValueError("it has a value in a column with no name")
    for key, cell in values.items():
        try:
            float(cell)
        except ValueError:
            raise ValueError(f"`{key}` is {cell!r:.40}, not a number such as 0.5") from None
    return Row(level, _from_cell(stage), _count(step), _count(epoch), values)


def _keys_in(header: list[str]) -> list[str]:
    if header[: len(_FIXED)] != _FIXED:
        start = ",".join(header)[:40]
        raise ValueError(f"the header must start with {','.join(_FIXED)}, not {start}")
    keys = [_from_cell(cell) for cell in header[len(_FIXED) :]]
    named = [key for key in keys if key]
    if len(set(named)) < len(named):
        raise ValueError("two columns have one name")
    return keys


def _count(cell: str) -> int:
    """Return a step or an epoch, which a spreadsheet may have saved as 3.0 or 1E+11."""
    if cell.isdecimal():
        return int(cell)
    with suppress(ValueError):
        if float(cell).is_integer():
            return int(float(cell))
    raise ValueError(f"{cell!r:.40} is not the number of a step or an epoch")


@lru_cache(maxsize=2**14)
def _as_cell(name: str) -> str:
    """Return a key or a stage as a cell of one line, which is no formula and no fixed column."""
    is_bare = name.isprintable() and name == name.strip()
    if not is_bare or name.startswith(("=", "+", "-", "@", "'")) or name in _FIXED:
        name = "'" + printable(name.replace("\\", "\\\\"))
        if name.endswith(" "):
            name = name[:-1] + r"\x20"
    cell = io.StringIO()
    csv.writer(cell, lineterminator="").writerow([name])
    return cell.getvalue()


def _from_cell(cell: str) -> str:
    """Undo `_as_cell`."""
    if not cell.startswith("'"):
        return cell
    return cell[1:].encode("latin-1", "backslashreplace").decode("unicode_escape")
