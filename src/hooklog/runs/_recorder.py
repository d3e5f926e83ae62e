"""Turns records, dumps and snapshots into the lines of a run."""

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
from typing_extensions import Self

from hooklog._logbook.record import Record
from hooklog.runs import _format
from hooklog.runs._errors import RunError, reason
from hooklog.runs._snapshot import take_snapshot
from hooklog.runs._values import Array, flatten
from hooklog.runs._writer import RunWriter

# A large snapshot is cut into parts, so that only one of them is in host memory at a time.
_PART_BYTES = 128 * 2**20
_PART_LEAVES = 2000

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class RunRecorder:
    """A logbook sink and a context manager that writes one run into a folder.

    Args:
        path: The folder. Each rank makes its own recorder for the same one.
        overwrite: Whether to replace a run that is there already.
        rank: This process's rank. The default is that of `torch.distributed`, or else $RANK.
        ranks: The number of ranks, found likewise. Pass 1 to record on one rank alone.

    Raises:
        RunError: If an argument is wrong, or the folder holds a run or cannot be written.
            Each method raises it too if the recorder is closed or a write fails.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        rank: int | None = None,
        ranks: int | None = None,
    ) -> None:
        if not isinstance(overwrite, bool | np.bool_):
            raise RunError(f"overwrite must be True or False, got {overwrite!r:.100}.")
        self.path = Path(path).absolute()
        rank, ranks = _resolve_rank(rank, ranks)
        self._step: int | None = None
        self._labels: Counter[str] = Counter()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if overwrite:
                _remove_old_files(self.path, rank, ranks)
            self._writer = RunWriter(self.path, rank)
        except (OSError, ValueError) as error:
            if isinstance(error, FileExistsError) and self.path.is_dir():
                problem = f"it already holds a run of rank {rank}. Use another folder, or pass "
                problem += "overwrite=True. If this is another rank, pass `rank` and `ranks`."
            else:
                problem = f"no run can be written there ({reason(error)}). Use another folder."
            raise RunError(problem, self.path) from None
        self._write([{"hooklog_run": _format.FORMAT, "rank": rank, "ranks": ranks}])

    def __call__(self, record: Record) -> None:
        """Store one record of a logbook."""
        level, stage, step, stage_step, epoch, values = record
        try:
            if level not in _format.LEVELS or not isinstance(stage, str):
                raise ValueError(f"its level is {level!r} and its stage {stage!r}")
            line = {
                "level": level,
                "stage": stage,
                "step": _as_step(step),
                "stage_step": _as_step(stage_step),
                "epoch": _as_step(epoch),
                "values": {key: float(value) for key, value in values.items()},
            }
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            fix = "Its values must be numbers; `dump` takes other values."
            raise RunError(f"a record cannot be stored ({reason(error)}). {fix}") from None
        self._write([line])
        self._step = operator.index(step)

    def dump(self, step: int, values: Mapping[str, Any]) -> None:
        """Store values under their names, to be compared at `step`.

        Args:
            step: The training step.
            values: Arrays, tensors, numbers, strings and random generators, or nested dicts,
                lists and dataclasses of them.

        Raises:
            RunError: If a value is of another kind. Nothing of that call is stored.
        """
        if not isinstance(values, Mapping):
            kind = type(values).__name__
            raise RunError(f'values must be a dict, got {kind}. Pass {{"name": value}}.')
        step = _as_step(step)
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
        """Store the state of training, with the random state of Python, NumPy and torch.

        Args:
            label: The name by which it is paired with a snapshot of the other run.
            model: A torch module, a Keras model, or a dict of modules and parameters by name.
            optimizers: One torch or Keras optimizer, or several.
            schedulers: One learning rate scheduler, or several.
            config: Any data or object. An object's public properties are read too.

        Raises:
            OptimizerError: If `model` or one of `optimizers` is something else.
            RunError: If a value cannot be stored. Nothing of that call is stored.
        """
        label = str(label)
        head = {"label": label, "repeat": self._labels[label], "step": self._step}
        self._store(head, take_snapshot(model, optimizers, schedulers, config))
        self._labels[label] += 1

    def close(self) -> None:
        """Mark the run as finished. Leaving the `with` by an exception does not, nor can a fork."""
        self._writer.close(finished=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._writer.close(finished=False)

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of its owner, as for weight averaging, writes to the same run."""
        return self

    def __reduce__(self) -> NoReturn:
        fix = "Make one in each process, and save a model's state_dict() rather than the model."
        raise RunError(f"a recorder cannot be pickled. {fix}", self.path)

    def _store(self, head: dict[str, Any], sections: dict[str, Any]) -> None:
        """All or nothing. Arrays go first, so that a line never names an incomplete file."""
        self._writer.require_open()
        lines: list[dict[str, Any]] = []
        try:
            for section, content in sections.items():
                for values, arrays in _parts(flatten(content, describe=section != "dump")):
                    lines.append({"section": section, **head, "values": values})
                    if arrays:
                        lines[-1]["arrays"] = self._writer.save_arrays(arrays)
            self._write(lines)
        except RunError:
            if not self._writer.closed:  # after a failed write, the log may name these files
                for line in lines:
                    if "arrays" in line:
                        (self.path / line["arrays"]).unlink(missing_ok=True)
            raise

    def _write(self, lines: list[dict[str, Any]]) -> None:
        text = ""
        for line in lines:
            try:
                encoded = _encode(line)
            except (TypeError, ValueError) as error:
                raise RunError(f"a value cannot be stored ({reason(error)}).") from None
            if len(encoded) >= _format.MAX_LINE:
                size = _format.MAX_LINE >> 20
                raise RunError(f"the keys and strings take more than {size} MiB. Store less text.")
            text += encoded + "\n"
        self._writer.append(text.encode())


def _remove_old_files(folder: Path, rank: int, ranks: int) -> None:
    """Remove this rank's files, and those of ranks that the new run does not have."""
    for name in os.listdir(folder):
        match = _format.LOG_NAME.fullmatch(name) or _format.ARRAYS_NAME.fullmatch(name)
        if match and (int(match[1]) == rank or int(match[1]) >= ranks):
            (folder / name).unlink(missing_ok=True)


def _parts(
    leaves: Iterable[tuple[_format.KeyPath, Any]],
) -> Iterator[tuple[list[Any], dict[str, Array]]]:
    """Yield the values of each line, and the arrays to which they refer."""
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


def _as_step(step: Any) -> int:
    try:
        if -(2**63) <= (number := operator.index(step)) < 2**63:
            return number
    except TypeError:
        pass
    raise RunError(f"a step must be an integer of at most 64 bits, got {step!r:.100}.")


def _resolve_rank(rank: int | None, ranks: int | None) -> tuple[int, int]:
    launched_rank, launched_ranks = _launcher_rank()
    if ranks is None:
        ranks = launched_ranks
    if rank is None:
        rank = 0 if ranks == 1 else launched_rank
    if not (type(rank) is type(ranks) is int and 0 <= rank < ranks < 10**9):
        fix = "Pass both `rank` and `ranks`, as integers with 0 <= rank < ranks."
        raise RunError(f"there is no rank {rank!r} of {ranks!r}. {fix}")
    return rank, ranks


def _launcher_rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    # Lightning's own launcher sets no $RANK. On the first node, the local rank is the same.
    local = os.environ.get("LOCAL_RANK", "") if os.environ.get("NODE_RANK", "0") == "0" else ""
    rank, ranks = os.environ.get("RANK", local), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else (0, 1)
