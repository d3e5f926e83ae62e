"""The shape of a saved state. Format 1 is not packed. Older ones lack keys with a default."""

import copy
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationError,
)
from typing_extensions import TypedDict

from hooklog._core.text import printable
from hooklog._logbook.deliver.monitor import Mode
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.hold.exact import BITS
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.record import Level

FORMAT = 3
EMPTY_EPOCH = {"open": False, "steps": 0, "step": [], "epoch": []}


def _in_range(text: str) -> str:
    if int(text.split("p")[1]) < -BITS:
        raise ValueError("its exponent is too small")
    return text


_Sum = Annotated[
    str,
    StringConstraints(pattern=r"^-?0x[0-9a-f]{1,2000}p-?[0-9]{1,4}$"),
    AfterValidator(_in_range),
]
_Values = list[tuple[Spec, tuple[_Sum, _Sum, float, int]]]
_Counter = tuple[NonNegativeInt, NonNegativeInt]


class _SavedHooks(BaseModel, defer_build=True):
    opened_it: bool
    last: str
    interrupted: list[str]
    steps_have_a_start: bool


class _SavedEpoch(BaseModel, defer_build=True):
    open: bool
    steps: NonNegativeInt
    step: _Values
    epoch: _Values
    depth: NonNegativeInt = 2**31  # unknown, so innermost
    counts: bool = True
    window_steps: NonNegativeInt = 0
    weightless: dict[str, float] = {}
    metrics: dict[str, NonNegativeInt] = {}
    hooks: _SavedHooks | None = None
    first_keys: list[str] | None = None
    delivered: dict[str, float] = {}
    seconds: dict[str, NonNegativeFloat] = {}


class SavedLoop(TypedDict):
    """Where a loop over `steps` stood."""

    batches: NonNegativeInt  # of the step under way, that were over
    wait: NonNegativeFloat | None  # that step's seconds of waiting, if the loop logs times
    step_is_over: bool
    epoch_is_over: bool


class _SavedStage(BaseModel, defer_build=True):
    steps: _Counter
    epochs: list[_SavedEpoch]
    training: bool | None = None
    results: dict[str, float] | None = None
    loop: SavedLoop | None = None


class _SavedState(BaseModel, defer_build=True):
    format: Literal[1, 2, 3]
    rank: tuple[NonNegativeInt, PositiveInt] | None
    steps: _Counter
    epochs: _Counter
    stages: dict[str, _SavedStage]
    readings: list[tuple[str, float, Level, str, int, int]]
    monitors: list[tuple[str, str, Mode, float | None, bool, NonNegativeInt, bool]] = []
    # For each of those: min_delta, the places of the best and the last value, and the last value.
    monitor_details: list[tuple[float, _Counter | None, _Counter | None, float | None]] = []
    monitors_of_this_rank: list[tuple[str, str, Mode, float]] = []
    step_is_taken_by: list[str] = []
    undelivered: NonNegativeInt | None = None  # the first step that still awaited other ranks


def pack(state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` as users get it: one JSON text, in the keys of an empty state of format 1.

    torch.distributed.checkpoint loads only the keys that a fresh logbook's state has, and needs
    each of them in the checkpoint. So these keys can neither vary nor grow.
    """
    return {
        "format": FORMAT,
        **{key: state[key] for key in ("rank", "steps", "epochs")},
        "stages": {"train": {"steps": [0, 0], "epochs": [copy.deepcopy(EMPTY_EPOCH)]}},
        "readings": json.dumps(state),
    }


def unpack(saved: Any) -> Any:
    """Return the plain state of any format, not yet validated."""
    version = saved.get("format") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > FORMAT:
        raise LogbookStateError(
            f"This state has format {version}, and this hooklog reads formats up to {FORMAT}.\n"
            "Upgrade hooklog."
        )
    try:
        return json.loads(saved["readings"]) if version in (2, 3) else saved
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(f"At readings: {error}") from None


def validate(state: object) -> dict[str, Any]:
    """Return a plain state with its numbers parsed and its defaults filled in, or raise."""
    try:
        return _SavedState.model_validate(state).model_dump()
    except ValidationError as error:
        fault = error.errors()[0]
    raise damaged(f"At {'.'.join(map(str, fault['loc'])) or 'its top'}: {fault['msg']}")


def damaged(problem: str) -> LogbookStateError:
    return LogbookStateError(
        printable(f"This is not a logbook's state, or a damaged one. {problem}.")
        + "\nPass what state_dict() returned, unchanged."
    )
