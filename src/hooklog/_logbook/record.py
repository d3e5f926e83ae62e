"""What a logbook hands out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

Level = Literal["step", "epoch", "summary"]


class Record(NamedTuple):
    """Values that were delivered together.

    Attributes:
        level: `"step"`, `"epoch"` or `"summary"`.
        stage: The stage in which they were logged.
        step: The place on the training axis, also during a nested validation.
        stage_step: The stage's own count of steps.
        epoch: The number of the training epoch, from 0.
        values: Each key with its value.
    """

    level: Level
    stage: str
    step: int
    stage_step: int
    epoch: int
    values: Mapping[str, float]


class Reading(NamedTuple):
    """The last delivered value of one key. The other fields are those of its `Record`."""

    value: float
    level: Level
    stage: str
    step: int
    epoch: int


# Makes a record from a tuple of its fields, more quickly than `Record(...)`.
new_record: Callable[[tuple[object, ...]], Record] = partial(tuple.__new__, Record)

Sink = Callable[[Record], object]
