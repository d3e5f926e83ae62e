"""What a logbook hands out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

Level = Literal["step", "epoch", "summary"]


class Record(NamedTuple):
    """Values that were delivered together.

    `step` is the training axis, also during a nested validation, whose own count is `stage_step`.
    `epoch` is the number of the training epoch, from 0.
    """

    level: Level
    stage: str
    step: int
    stage_step: int
    epoch: int
    values: Mapping[str, float]


class Reading(NamedTuple):
    """The last delivered value of one key."""

    value: float
    level: Level
    stage: str
    step: int
    epoch: int


# Makes a record from a tuple of its fields, more quickly than `Record(...)`.
new_record: Callable[[tuple[object, ...]], Record] = partial(tuple.__new__, Record)

Sink = Callable[[Record], object]
