"""One small training, run with and without an adapter, and resumed."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, SupportsFloat

from hooklog._logbook.record import Record
from hooklog.testing._probe import are_close

_BATCH_SIZE = 2  # of all ranks together
_STEPS_IN_EPOCH = 4

_Rows = list[tuple[int, float]]


@dataclass
class Trial:
    """One run that `assert_conforms` asks for.

    Train a seeded model on `samples`, in their order and with one step for each batch. On two
    ranks, rank `r` gets `samples[r::2]`. Let the adapter deliver the values of every step.

    Attributes:
        samples: The training set.
        epochs: The number of epochs.
        folder: For a checkpoint. All ranks, and the run that resumes it, get the same one.
        batch_size: That of each rank.
        uses_hooklog: If False, run the same program without the adapter.
        save_at: The step, counted from 1, at whose end to save a checkpoint. The run may then stop.
        resumes: Whether to go on from that checkpoint.
    """

    samples: ClassVar = (1.0, 2.0, 4.0, 9.0, 16.0, 27.0, 41.0, 64.0)
    epochs: ClassVar = 2

    folder: Path
    batch_size: int
    uses_hooklog: bool = True
    save_at: int | None = None
    resumes: bool = False
    _records: list[Record] = field(default_factory=list, init=False, repr=False)
    _events: list[str] = field(default_factory=list, init=False, repr=False)

    def sink(self, record: Record) -> None:
        """Take a record. Pass this method as the adapter's sink."""
        self._records.append(record)

    def log(self, log: Callable[..., object], batch: Iterable[SupportsFloat]) -> None:
        """Log this rank's `batch` of samples with a user's function `log`. Call it in each step."""
        log("trial", fmean(map(float, batch)), on_step=True, on_epoch=True)

    def saw(self, event: str) -> None:
        """Note a call of a user's callback. Call it in each, with the adapter and without."""
        self._events.append(event)

    def _rows(self, level: str) -> _Rows:
        key = f"trial_{level}"
        return [(it.step, it.values[key]) for it in self._records if key in it.values]


Train = Callable[[Trial], Iterable[SupportsFloat]]


def faults_of_trials(train: Train) -> list[str]:
    """Run all trials. They are judged only then, so that no rank leaves the other waiting."""
    group = _process_group()
    ranks = group.get_world_size() if group else 1
    if ranks > _BATCH_SIZE:
        raise ValueError(f"assert_conforms() trains on one rank or two, and there are {ranks}.")
    size = _BATCH_SIZE // ranks
    with _shared_folder(group) as root:
        plain = Trial(root / "plain", size, uses_hooklog=False)
        whole = Trial(root / "whole", size)
        resumes = [
            (
                Trial(root / str(step), size, save_at=step),
                Trial(root / str(step), size, resumes=True),
            )
            for step in (_STEPS_IN_EPOCH - 1, _STEPS_IN_EPOCH)
        ]
        weights = []
        for trial in (plain, whole, *resumes[0], *resumes[1]):
            trial.folder.mkdir(exist_ok=True)
            weights.append([float(weight) for weight in train(trial)])
            if group:
                group.barrier()  # the first rank may still be writing the checkpoint

    faults = list(_changed_calls(plain._events, whole._events))
    if not weights[0]:
        faults.append("`train` returned no weights.")
    elif weights[0] != weights[1]:
        faults.append(f"The weights are {weights[1]} with the adapter, and {weights[0]} without.")
    if not group or group.get_rank() == 0:  # only its sinks get records
        faults += _wrong_values(whole)
        for saving, resumed in resumes:
            faults += _wrong_resume(whole, saving, resumed)
    return faults


def _changed_calls(plain: list[str], adapted: list[str]) -> Iterator[str]:
    if not plain:
        yield "No callback called trial.saw()."
    for number, (wanted, got) in enumerate(zip_longest(plain, adapted), 1):
        if wanted != got:
            yield f"Callback call {number} is {got!r} with the adapter, and {wanted!r} without."
            return


def _wrong_values(whole: Trial) -> Iterator[str]:
    starts = range(0, len(whole.samples), _BATCH_SIZE)
    means = {
        "step": [fmean(whole.samples[start : start + _BATCH_SIZE]) for start in starts],
        "epoch": [fmean(whole.samples)],
    }
    for level, of_one_epoch in means.items():
        rows, wanted = whole._rows(level), of_one_epoch * whole.epochs
        values = [value for _, value in rows]
        if not are_close(list(enumerate(values)), list(enumerate(wanted))):
            yield f"The {level} values are {values} instead of {wanted}."
        elif any(first[0] >= second[0] for first, second in pairwise(rows)):
            yield f"The steps of the {level} values do not rise: {rows}."


def _wrong_resume(whole: Trial, saving: Trial, resumed: Trial) -> Iterator[str]:
    done = saving.save_at or 0
    steps, epochs = whole._rows("step"), whole._rows("epoch")
    wanted = {"step": steps[done:], "epoch": epochs}
    # A checkpoint of an epoch's last step may have been saved after that epoch was delivered.
    was_delivered = done == _STEPS_IN_EPOCH and are_close(saving._rows("epoch")[:1], epochs[:1])
    if was_delivered and len(resumed._rows("epoch")) < len(epochs):
        wanted["epoch"] = epochs[1:]
    for level, rows in wanted.items():
        if not are_close(got := resumed._rows(level), rows):
            yield f"Resumed after step {done}, the {level} rows are {got} instead of {rows}."


def _process_group() -> Any:
    """Return `torch.distributed`, if it has been started."""
    distributed = sys.modules.get("torch.distributed")
    is_started = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_started else None


@contextmanager
def _shared_folder(group: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        if group:
            group.broadcast_object_list(folders)
        yield Path(folders[0])
