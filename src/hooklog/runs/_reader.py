"""Reads a run's files, and checks them for damage."""

import json
import os
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hooklog.runs import _format
from hooklog.runs._errors import RunError, reason
from hooklog.runs._values import Array

_RESTORE = "Restore the file, or record the run again."
_HEADER_START = b'{"hooklog_run":'
_DTYPES = {"BOOL", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"}


class RunReader:
    """One run. `problems` says why it is unfinished, once `lines` has been read to the end."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.problems: list[str] = []
        self._logs = self._find_logs()
        self._ranks = 0
        self._where: tuple[Path, int | None] = self.path, None
        self._open_arrays = lru_cache(8)(partial(safe_open, framework="numpy"))

    def lines(self) -> Iterator[tuple[int, Any]]:
        """Each whole line between a header and an end marker, with its rank."""
        for rank, log in sorted(self._logs.items()):
            if not (yield from self._read_log(rank, log)):
                self.problems.append(f"{log.name} has no end marker")
        if len(self._logs) < self._ranks:
            self.problems.append(
                f"only {len(self._logs)} of its {self._ranks} ranks wrote a log "
                "(pass ranks=1 to record on one alone)"
            )

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Turn a failure to make sense of the current line into an error that names it."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            why = f"it lacks {error}" if isinstance(error, KeyError) else reason(error)
            raise RunError(f"damaged ({why}). {_RESTORE}", *self._where) from None

    def check_arrays_file(self, name: str) -> None:
        if not _format.ARRAYS_NAME.fullmatch(name):
            raise ValueError(f"{name!r:.100} is not the name of a file in the run's own folder")
        self._plain_file(name)

    def array(self, entry: dict[str, Any]) -> Array:
        """The array that a line refers to."""
        path = self.path / entry["file"]
        try:
            file: Any = self._open_arrays(path)
            if (dtype := file.get_slice(entry["array"]).get_dtype()) not in _DTYPES:
                raise ValueError(f"a run holds no {dtype} arrays")
            array: Array = file.get_tensor(entry["array"])
            if zlib.crc32(array.data) != entry["crc32"]:
                raise ValueError("an array does not match its checksum")
            if entry.get("complex"):
                if dtype not in ("F32", "F64") or array.shape[-1:] != (2,):
                    raise ValueError("an array is not complex")
                return array.view(np.result_type(array, np.complex64))[..., 0]
        except (SafetensorError, OSError, ValueError, TypeError, KeyError) as error:
            raise RunError(f"damaged ({reason(error)}). {_RESTORE}", path) from None
        return array

    def close(self) -> None:
        self._open_arrays.cache_clear()

    def _find_logs(self) -> dict[int, Path]:
        fix = "Pass the folder that was given to RunRecorder."
        try:
            names = os.listdir(self.path)
        except (OSError, ValueError) as error:
            raise RunError(
                f"no run can be read there ({reason(error)}). {fix}", self.path
            ) from None
        matches = filter(None, map(_format.LOG_NAME.fullmatch, names))
        logs = {int(match[1]): self._plain_file(match[0]) for match in matches}
        if not logs:
            raise RunError(f"not a run: it has no {_format.log_name(0)}. {fix}", self.path)
        return logs

    def _plain_file(self, name: str) -> Path:
        path = self.path / name
        if os.path.islink(path):
            problem = "a link, which may lead out of the run. Replace it with the file itself."
            raise RunError(problem, path)
        if not os.path.isfile(path):
            raise RunError(f"missing, or not a plain file. {_RESTORE}", path)
        return path

    def _read_log(self, rank: int, log: Path) -> Generator[tuple[int, Any], None, bool]:
        """Yield its lines, and return whether it is finished."""
        try:
            with log.open("rb") as file:
                read = partial(file.readline, _format.MAX_LINE + 2)
                for number, raw in enumerate(iter(read, b""), 1):
                    self._where = log, number
                    if number == 1 and not _HEADER_START.startswith(raw[: len(_HEADER_START)]):
                        raise ValueError("it does not begin with the header of a run")
                    if not raw.endswith(b"\n"):
                        if len(raw) > _format.MAX_LINE:
                            raise ValueError(f"it is longer than {_format.MAX_LINE >> 20} MiB")
                        break  # the writer stopped in the middle of this line
                    line = json.loads(raw.decode())
                    if number == 1:
                        self._check_header(line, rank, log)
                    elif "end" in line:
                        _check_end(line, log, file.tell() - len(raw), rest=read())
                        return True
                    else:
                        yield rank, line
        except OSError as error:
            problem = (
                f"cannot be read ({reason(error)}). Check that you have permission to read it."
            )
            raise RunError(problem, log) from None
        return False

    def _check_header(self, header: Any, rank: int, log: Path) -> None:
        version = header["hooklog_run"]
        if type(version) is not int or version < 1:
            raise ValueError("its format is not a version number")
        if version > _format.FORMAT:
            problem = f"this hooklog reads format {_format.FORMAT}, not {version}. Upgrade hooklog."
            raise RunError(problem, log)
        if header["rank"] != rank or not rank < header["ranks"]:
            raise ValueError("its rank does not fit its name")
        # The first rank may have written its header before it launched the others.
        self._ranks = max(self._ranks, header["ranks"])


def _check_end(marker: Any, log: Path, length: int, rest: bytes) -> None:
    if marker["end"] != _format.checksum(log, length):
        raise RunError(f"damaged (it does not match its checksum). {_RESTORE}", log)
    if rest.strip():
        raise ValueError("something follows the end marker")
