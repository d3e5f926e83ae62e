"""Reads a run's files, and checks them for damage."""

import json
import os
import struct
import zlib
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import ARRAYS_NAME, FORMAT, LOG_NAME, MAX_LINE, Array, checksum

_RESTORE = "Restore the file, or record the run again."
# What a field of the wrong kind causes in the code that uses it.
_DAMAGE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class RunReader:
    """Reads one run. `has_attributes` is false for hooklog 0.1, which did not store them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.has_attributes = False
        self._ranks = 0
        self._open_arrays: Any = lru_cache(8)(partial(safe_open, framework="numpy"))

    def read(self, add: Callable[[int, Any], None]) -> list[str]:
        """Call `add(rank, line)` for each line of values, and return why the run is unfinished."""
        logs = self._find_logs()
        unfinished = [log for rank, log in logs if not self._read_log(rank, log, add)]
        why = "the run crashed or is still going, or its recorder was never closed"
        problems = [f"{log.name} has no end marker ({why})" for log in unfinished]
        if len(logs) < self._ranks:
            fix = "pass ranks=1 to record on one alone"
            problems.append(f"only {len(logs)} of its {self._ranks} ranks wrote a log ({fix})")
        return problems

    def file(self, name: str) -> Path:
        """Return the path of one of the run's files, which cannot be outside its folder."""
        if not (LOG_NAME.fullmatch(name) or ARRAYS_NAME.fullmatch(name)):
            raise ValueError(f"{name!r:.100} is not the name of a file in the run's own folder")
        path = self.path / name
        if os.path.islink(path):
            raise RunError("it is a link. Replace it with the file itself.", path)
        if not os.path.isfile(path):
            raise RunError(f"missing, or not a plain file. {_RESTORE}", path)
        return path

    def array(self, name: str, entry: dict[str, Any]) -> Array:
        """Return the array that `entry` refers to in the file `name`."""
        try:
            array: Array = self._open_arrays(self.path / name).get_tensor(entry["array"])
            if zlib.crc32(array.data) != entry["crc32"]:
                raise ValueError("an array does not match its checksum")
            if entry.get("complex"):
                array = array.view(np.result_type(array, np.complex64))[..., 0]
        except (SafetensorError, OSError, *_DAMAGE) as error:
            raise _damaged(error, self.path / name) from None
        return array

    def close(self) -> None:
        self._open_arrays.cache_clear()

    def _find_logs(self) -> list[tuple[int, Path]]:
        fix = "Pass the folder that was given to RunRecorder."
        try:
            matches = filter(None, map(LOG_NAME.fullmatch, os.listdir(self.path)))
        except (OSError, ValueError) as error:
            raise RunError(f"not a run ({reason(error)}). {fix}", self.path) from None
        if logs := sorted((int(match[1]), self.file(match[0])) for match in matches):
            return logs
        raise RunError(f"not a run: it has no rank-0.jsonl. {fix}", self.path)

    def _read_log(self, rank: int, log: Path, add: Callable[[int, Any], None]) -> bool:
        """Return whether the log has an end marker."""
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
                        self._check_header(line, rank, log)
                    elif "end" in line:
                        self._check_end(line, log, file.tell() - len(raw), next(lines, b""))
                        return True
                    else:
                        add(rank, line)
                except (*_DAMAGE, struct.error) as error:
                    raise _damaged(error, log, number) from None
        return False

    def _check_header(self, header: Any, rank: int, log: Path) -> None:
        version = header.get("hooklog_run")
        if type(version) is not int or version < 1:
            raise ValueError("it is not the header of a run")
        if version > FORMAT:
            problem = f"this hooklog reads format {FORMAT}, not {version}. Upgrade hooklog."
            raise RunError(problem, log)
        if header["rank"] != rank or not rank < header["ranks"]:
            raise ValueError("its rank does not fit the file's name")
        # The first rank may have written its header before it launched the others.
        self._ranks = max(self._ranks, header["ranks"])

    def _check_end(self, marker: Any, log: Path, length: int, rest: bytes) -> None:
        if marker["end"] != checksum(log, length):
            raise _damaged(ValueError("it does not match its checksum"), log)
        if rest.strip():
            raise ValueError("something follows the end marker")
        self.has_attributes = "attributes" in marker


def _damaged(error: Exception, path: Path, line: int | None = None) -> RunError:
    why = f"it lacks {error}" if isinstance(error, KeyError) else reason(error)
    return RunError(f"damaged ({why}). {_RESTORE}", path, line)
