"""The recorder: takes records, dumps and snapshots, and knows at which step the run is."""

import math
import operator
import os
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from typing_extensions import Self

from hooklog._logbook.record import Record
from hooklog.runs._errors import RunError, reason
from hooklog.runs._format import LEVELS
from hooklog.runs._snapshot import take_snapshot
from hooklog.runs._values import flatten
from hooklog.runs._writer import RunWriter, encode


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
        launched_rank, launched_ranks = _launched_rank()
        if ranks is None:
            ranks = launched_ranks
        if rank is None:
            rank = 0 if ranks == 1 else launched_rank
        if not (type(rank) is type(ranks) is int and 0 <= rank < ranks < 10**9):
            fix = "Pass both `rank` and `ranks`, as integers with 0 <= rank < ranks."
            raise RunError(f"there is no rank {rank!r} of {ranks!r}. {fix}")
        self._writer = RunWriter(self.path, rank, ranks, overwrite=overwrite)
        self._step: int | None = None  # the step at which a snapshot is taken
        self._ended_step = -math.inf
        self._labels: Counter[str] = Counter()
        self._rates: set[tuple[str, str]] = set()  # stages, with their keys that are rates

    def __call__(self, record: Record) -> None:
        """Store one record of a logbook."""
        level, stage, step, stage_step, epoch, values = record
        try:
            if level not in LEVELS or not isinstance(stage, str):
                raise ValueError(f"its level is {level!r} and its stage {stage!r}")
            if self._rates:  # they go under `time/`, which is not compared
                # A summary may share its name with a rate. Any keys after it are derived from it.
                keys = list(values)[1 if level == "summary" else 0 :]
                rates = {key: f"time/rate/{key}" for key in keys if (stage, key) in self._rates}
                values = {rates.get(key, key): value for key, value in values.items()}
            step = _as_step(step)
            line = {
                "level": level,
                "stage": stage,
                "step": step,
                "stage_step": _as_step(stage_step),
                "epoch": _as_step(epoch),
                "values": {key: float(value) for key, value in values.items()},
            }
            data = encode(line)
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            fix = "Its values must be numbers; `dump` takes other values."
            raise RunError(f"a record cannot be stored ({reason(error)}). {fix}") from None
        self._writer.append(data)
        if level != "step" or step >= self._ended_step:  # else the record has come late
            self._step = step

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
        self._writer.store({"step": step}, {"dump": flatten(values, describe=False)})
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
            config: Any data or object. An object's public attributes and properties are read too.

        Raises:
            OptimizerError: If `model` or one of `optimizers` is something else.
            RunError: If a value cannot be stored. Nothing of that call is stored.
        """
        label = str(label)
        head = {"label": label, "repeat": self._labels[label], "step": self._step}
        sections = take_snapshot(model, optimizers, schedulers, config)
        leaves = {name: flatten(section, describe=True) for name, section in sections.items()}
        self._writer.store(head, leaves)
        self._labels[label] += 1

    def close(self) -> None:
        """Mark the run as finished. Leaving the `with` by an exception does not, nor can a fork."""
        self._writer.close(finished=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._writer.close(finished=kind is None)

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of its owner, as for weight averaging, writes to the same run."""
        return self

    def __reduce__(self) -> NoReturn:
        fix = "Make one in each process, and save a model's state_dict() rather than the model."
        raise RunError(f"a recorder cannot be pickled. {fix}", self.path)

    def _note_ended_step(self, step: int) -> None:
        """A logbook calls this, since steps on a device or on several ranks are delivered late."""
        self._step = self._ended_step = step

    def _note_timed(self, stage: str, key: str) -> None:
        """A logbook calls this for a rate, and for a key that is derived from a rate or a time."""
        if not key.startswith("time/"):
            self._rates.add((stage, key))


def _as_step(step: Any) -> int:
    with suppress(TypeError):
        if -(2**63) <= (number := operator.index(step)) < 2**63:
            return number
    raise RunError(f"a step must be an integer of at most 64 bits, got {step!r:.100}.")


def _launched_rank() -> tuple[int, int]:
    """Return this rank and the number of ranks, from the process group or else the launcher."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank = os.getenv("RANK")
    # Lightning's own launcher sets no $RANK. On the first node, the local rank is the same.
    if rank is None and os.getenv("NODE_RANK", "0") == "0":
        rank = os.getenv("LOCAL_RANK")
    ranks = os.getenv("WORLD_SIZE", "")
    if rank and rank.isdecimal() and ranks.isdecimal():
        return int(rank), int(ranks)
    return 0, 1
