"""Checking the arguments of a logbook's methods."""

import math
import operator
from collections.abc import Iterable
from numbers import Real
from typing import SupportsIndex

from hooklog._core.stage import Loop
from hooklog._core.text import did_you_mean, plain, printable
from hooklog._logbook.errors import InvalidLogError


def bad(option: str, wanted: str, given: object) -> InvalidLogError:
    return InvalidLogError(
        None, option, printable(f"{option} must be {wanted}, got {given!r:.60}.")
    )


def integer(option: str, number: SupportsIndex, least: int) -> int:
    try:
        if (whole := operator.index(number)) >= least:
            return whole
    except TypeError:
        pass
    raise bad(option, f"an integer, {least} or more", number)


def distance(option: str, number: object) -> float:
    if isinstance(number, Real) and 0 <= float(number) < math.inf:
        return float(number)
    raise bad(option, "a finite number, 0 or more", number)


def stage_name(stage: object) -> str:
    if not isinstance(stage, str) or not stage.strip():
        raise bad("stage", 'a name such as "train" or "val"', stage)
    return plain(stage)


def flag(option: str, given: object, *, may_be_none: bool) -> None:
    if not isinstance(given, bool) and not (may_be_none and given is None):
        raise bad(option, "True, False or None" if may_be_none else "True or False", given)


def check_loop(batches: object, stage: str, accumulate: int, loop: Loop) -> None:
    """Check the arguments of `steps`, without iterating: that would start a loader's workers."""
    is_iterable = isinstance(batches, Iterable) or hasattr(type(batches), "__getitem__")
    if isinstance(batches, str | bytes) or not is_iterable:
        raise bad("batches", "an iterable, such as a DataLoader or range(steps)", batches)
    if loop.stages and stage not in loop.stages:
        hint = did_you_mean(stage, loop.stages)
        fix = printable(f"Pass one of {', '.join(loop.stages)}.")
        problem = f"The rules have no stage `{printable(stage)}`.{hint}\n{fix}"
        raise InvalidLogError(None, "stage", problem)
    if loop.stages and accumulate != 1:
        problem = "These rules have stages, so their hooks end the steps."
        fix = "Leave `accumulate` out, and give the Stage the optimizer's hook as ends_step."
        raise InvalidLogError(None, "accumulate", f"{problem}\n{fix}")
