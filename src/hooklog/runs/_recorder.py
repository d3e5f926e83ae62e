"""Writes a run."""

import itertools
import json
import operator
import os
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file
from typing_extensions import Self

from hooklog._logbook.record import Record
from hooklog.runs import _format
from hooklog.runs._errors import RunError, reason
from hooklog.runs._snapshot import take_snapshot
from hooklog.runs._values import Array, flatten

# A large snapshot is cut into parts, so that only one of them is in host memory at a time.
_PART_BYTES = 256 * 2**20
_PART_LEAVES = 2000

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class RunRecorder:
    """A logbook sink and a context manager that writes one run into the folder `path`.

    Each rank makes its own recorder for the same folder. `rank` and `ranks` default to those of
    `torch.distributed`, or else to $RANK and $WORLD_SIZE. Pass `ranks=1` to record on one alone.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        rank: int | None = None,
        ranks: int | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        self._rank, ranks = _place(rank, ranks)
        self._log = self.path / _format.log_name(self._rank)
        self._step: int | None = None
        self._numbers = itertools.count()
        self._labels: Counter[str] = Counter()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if overwrite:
                self._remove_old_files(ranks)
            # Unbuffered: whatever a call has accepted survives a kill.
            self._file = self._log.open("xb", buffering=0)
        except (OSError, ValueError) as error:
            if isinstance(error, FileExistsError) and self.path.is_dir():
                problem = f"it holds a run of rank {self._rank} already. Name another folder, or "
                problem += "pass overwrite=True. If this is another rank, pass `rank` and `ranks`."
            else:
                problem = f"no run can be written there ({reason(error)}). Name another folder."
            raise RunError(problem, self.path) from None
        self._write([{"hooklog_run": _format.FORMAT, "rank": self._rank, "ranks": ranks}])

    def __call__(self, record: Record) -> None:
        level, stage, step, stage_step, epoch, values = record
        try:
            if level not in _format.LEVELS or not isinstance(stage, str):
                raise ValueError(f"its level is {level!r} and its stage {stage!r}")
            line = {
                "level": level,
                "stage": stage,
                "step": _whole(step),
                "stage_step": _whole(stage_step),
                "epoch": _whole(epoch),
                "values": {key: float(value) for key, value in values.items()},
            }
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            fix = "Its values must be numbers; `dump` takes other values."
            raise RunError(f"a record cannot be stored ({reason(error)}). {fix}") from None
        self._write([line])
        self._step = operator.index(step)

    def dump(self, step: int, values: Mapping[str, Any]) -> None:
        """Store named arrays, scalars and strings, or nested dicts and lists of them."""
        if not isinstance(values, Mapping):
            raise RunError(f'a {type(values).__name__} has no names. Pass {{"name": value}}.')
        step = _whole(step)
        self._store({"step": step}, {"dump": values})
        self._step = step

    def snapshot(
        self,
        label: str,
        *,
        model: Any = None,
        optimizers: Any = (),
        schedulers: Any = (),
        config: Any = None,
    ) -> None:
        """Store parameters, optimizers, schedulers, configuration and the random state."""
        label = str(label)
        head = {"label": label, "repeat": self._labels[label], "step": self._step}
        self._store(head, take_snapshot(model, optimizers, schedulers, config))
        self._labels[label] += 1

    def close(self) -> None:
        """Mark the run as finished. Leaving the `with` by an exception does not."""
        if not self._file.closed:
            try:
                if not os.path.samestat(os.fstat(self._file.fileno()), self._log.stat()):
                    raise OSError("another recorder has overwritten it")
                self._write([{"end": _format.checksum(self._log, self._file.tell())}])
                self._file.close()
            except OSError as error:
                self._give_up(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._file.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of its owner, as for weight averaging, writes to the same run."""
        return self

    def __reduce__(self) -> NoReturn:
        fix = "Make one in each process, and save a model's state_dict() rather than the model."
        raise RunError(f"a recorder cannot be pickled. {fix}", self.path)

    def _remove_old_files(self, ranks: int) -> None:
        """This rank's own, and those of ranks that the new run does not have."""
        for name in os.listdir(self.path):
            match = _format.LOG_NAME.fullmatch(name) or _format.ARRAYS_NAME.fullmatch(name)
            if match and (int(match[1]) == self._rank or int(match[1]) >= ranks):
                (self.path / name).unlink(missing_ok=True)

    def _store(self, head: dict[str, Any], sections: dict[str, Any]) -> None:
        """All or nothing. Arrays go first, so that a line never names a file that is not whole."""
        self._require_open()
        lines: list[dict[str, Any]] = []
        try:
            for section, content in sections.items():
                for values, arrays in _parts(flatten(content, describe=section != "dump")):
                    lines.append({"section": section, **head, "values": values})
                    if arrays:
                        name = _format.arrays_name(self._rank, next(self._numbers))
                        lines[-1]["arrays"] = name
                        self._save(arrays, self.path / name)
            self._write(lines)
        except RunError:
            if not self._file.closed:  # else some of the lines may be in the log
                for line in lines:
                    if "arrays" in line:
                        (self.path / line["arrays"]).unlink(missing_ok=True)
            raise

    def _save(self, arrays: dict[str, Array], path: Path) -> None:
        try:
            path.unlink(missing_ok=True)  # never write through a link
            save_file(arrays, path)
            path.chmod(self._log.stat().st_mode)  # safetensors lets only the owner read
        except (OSError, SafetensorError) as error:
            self._give_up(error)

    def _write(self, lines: list[dict[str, Any]]) -> None:
        self._require_open()
        texts = []
        for line in lines:
            try:
                texts.append(_encode(line) + "\n")
            except (TypeError, ValueError) as error:
                raise RunError(f"a value cannot be stored ({reason(error)}).") from None
            if len(texts[-1]) > _format.MAX_LINE:
                size = _format.MAX_LINE >> 20
                raise RunError(f"its keys and strings take more than {size} MiB. Store less text.")
        data = "".join(texts).encode()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._give_up(error)

    def _require_open(self) -> None:
        if self._file.closed:
            problem = "the recorder is closed, or a write has failed. Close the logbook before it."
            raise RunError(problem, self.path)

    def _give_up(self, error: Exception) -> NoReturn:
        self._file.close()
        problem = f"cannot be written ({reason(error)}), so the run ends here, unfinished."
        raise RunError(
            f"{problem} Record where there is room, into a folder of its own.", self.path
        ) from error


def _parts(
    leaves: Iterable[tuple[_format.KeyPath, Any]],
) -> Iterator[tuple[list[Any], dict[str, Array]]]:
    """The values of each line, and the arrays to which they refer."""
    values: list[Any] = []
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
            values.append([path, entry])
        elif path or leaf not in ({}, []):  # an empty section holds no value
            values.append([path, leaf])
        if size >= _PART_BYTES or len(values) >= _PART_LEAVES:
            yield values, arrays
            values, arrays, size = [], {}, 0
    if values:
        yield values, arrays


def _whole(step: Any) -> int:
    try:
        if -(2**63) <= (number := operator.index(step)) < 2**63:
            return number
    except TypeError:
        pass
    raise RunError(f"{step!r:.100} is no step. Pass an integer of at most 64 bits.")


def _place(rank: int | None, ranks: int | None) -> tuple[int, int]:
    """This process's rank, and how many there are."""
    found = 0, 1
    distributed = sys.modules.get("torch.distributed")
    # Lightning's own launcher sets no $RANK. On the first node, the local rank is the same.
    local = os.environ.get("LOCAL_RANK", "") if os.environ.get("NODE_RANK", "0") == "0" else ""
    variables = os.environ.get("RANK", local), os.environ.get("WORLD_SIZE", "")
    if distributed and distributed.is_available() and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
    elif all(text.isdecimal() for text in variables):
        found = int(variables[0]), int(variables[1])
    if ranks is None:
        ranks = found[1]
    if rank is None:
        rank = 0 if ranks == 1 else found[0]
    if not (type(rank) is type(ranks) is int and 0 <= rank < ranks < 10**9):
        raise RunError(f"there is no rank {rank!r} of {ranks!r}. Pass both `rank` and `ranks`.")
    return rank, ranks
