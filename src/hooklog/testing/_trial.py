"""One small training, run with and without an adapter, and resumed."""

import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, SupportsFloat

from hooklog import Record
from hooklog.testing._probe import are_close

_BATCH_SIZE = 2  # of all ranks together
_STEPS_IN_EPOCH = 4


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
    _weights: list[float] = field(default_factory=list, init=False, repr=False)

    def sink(self, record: Record) -> None:
        """Take a record. Pass this method as the adapter's sink."""
        self._records.append(record)

    def log(self, log: Callable[..., object], batch: Iterable[SupportsFloat]) -> None:
        """Log this rank's `batch` of samples with a user's function `log`. Call it in each step."""
        log("trial", fmean(map(float, batch)), on_step=True, on_epoch=True)

    def saw(self, event: str) -> None:
        """Note a call of a user's callback. Call it in each, with the adapter and without."""
        self._events.append(event)

    def _rows(self, level: str) -> list[tuple[int, float]]:
        key = f"trial_{level}"
        return [(each.step, each.values[key]) for each in self._records if key in each.values]


Train = Callable[[Trial], Iterable[SupportsFloat]]


def faults_of_trials(train: Train) -> Iterator[str]:
    """Run all trials. They are judged only then, so that no rank leaves the other waiting."""
    distributed: Any = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if has_group else (0, 1)
    if ranks > _BATCH_SIZE:
        raise ValueError(f"assert_conforms() trains on one rank or two, and there are {ranks}.")

    def run(folder: Path, **options: Any) -> Trial:
        trial = Trial(folder, _BATCH_SIZE // ranks, **options)
        folder.mkdir(exist_ok=True)
        trial._weights = [float(weight) for weight in train(trial)]
        if has_group:
            distributed.barrier()  # the first rank may still be writing the checkpoint
        return trial

    with tempfile.TemporaryDirectory() as temporary:
        shared = [temporary]
        if has_group:
            distributed.broadcast_object_list(shared)  # all ranks use the first one's folder
        root = Path(shared[0])
        plain = run(root / "plain", uses_hooklog=False)
        whole = run(root / "whole")
        pairs = []
        for step in (_STEPS_IN_EPOCH - 1, _STEPS_IN_EPOCH):
            saving = run(root / str(step), save_at=step)
            resumed = run(root / str(step), resumes=True)
            pairs.append((saving, resumed))
    yield from _changes(plain, whole)
    if rank == 0:  # only its sinks get records
        yield from _wrong_values(whole)
        for saving, resumed in pairs:
            yield from _wrong_resume(whole, saving, resumed)


def _changes(plain: Trial, whole: Trial) -> Iterator[str]:
    if not plain._weights:
        yield "`train` returned no weights."
    elif plain._weights != whole._weights:
        yield f"The weights are {whole._weights} with the adapter, and {plain._weights} without."
    if not plain._events:
        yield "No callback called trial.saw()."
    for number, (wanted, got) in enumerate(zip_longest(plain._events, whole._events), 1):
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
        rows = whole._rows(level)
        wanted = of_one_epoch * whole.epochs
        values = [value for _, value in rows]
        if not are_close(list(enumerate(values)), list(enumerate(wanted))):
            yield f"The {level} values are {values} instead of {wanted}."
        elif any(step >= next_step for (step, _), (next_step, _) in pairwise(rows)):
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
