"""A logbook's state as plain data, for checkpoints. docs/logbook.md describes the format."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, NonNegativeInt, StringConstraints, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from hooklog._core.text import printable
from hooklog._logbook.epoch import Counter, Epoch
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.exact import BITS
from hooklog._logbook.keys import Spec
from hooklog._logbook.pooling import OnConflict, decode_parts, encode_parts, pool
from hooklog._logbook.readings import Readings
from hooklog._logbook.record import Level, Record
from hooklog._logbook.timeline import Timeline

FORMAT = 1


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


class _Epoch(TypedDict):
    open: bool
    steps: NonNegativeInt
    step: _Values
    epoch: _Values


class _Stage(TypedDict):
    steps: _Counter
    epochs: list[_Epoch]


class _State(TypedDict):
    format: Literal[1]
    rank: tuple[NonNegativeInt, NonNegativeInt] | None
    steps: _Counter
    epochs: _Counter
    stages: dict[str, _Stage]
    readings: list[tuple[str, float, Level, str, int, int]]


_STATE = TypeAdapter(_State)


def save(timeline: Timeline, readings: Readings, position: tuple[int, int]) -> dict[str, Any]:
    def save_epoch(epoch: Epoch) -> dict[str, Any]:
        return {
            "open": epoch.resumed or epoch in timeline.open,
            "steps": epoch.steps,
            "step": encode_parts(epoch.parts("step", position[0] == 0)),
            "epoch": encode_parts(epoch.parts("epoch", position[0] == 0)),
        }

    return {
        "format": FORMAT,
        "rank": list(position),
        "steps": [timeline.steps.now, timeline.steps.following],
        "epochs": [timeline.epochs.now, timeline.epochs.following],
        "stages": {
            name: {
                "steps": [stage.steps.now, stage.steps.following],
                "epochs": [save_epoch(epoch) for epoch in stage.epochs],
            }
            for name, stage in timeline.stages.items()
        },
        "readings": [[key, repr(value), *where] for key, (value, *where) in readings.all()],
    }


def combine(states: list[dict[str, Any]], on_conflict: OnConflict) -> dict[str, Any]:
    """The first rank's state, with the epoch values of all ranks."""
    whole: dict[str, Any] = {**states[0], "rank": None}
    for name in dict.fromkeys(name for state in states for name in state["stages"]):
        theirs = [state["stages"].get(name, {"epochs": []}) for state in states]
        stage = whole["stages"].setdefault(name, next(s for s in theirs if s["epochs"]))
        for depth in range(max(len(s["epochs"]) for s in theirs)):
            epochs = [s["epochs"][depth : depth + 1] for s in theirs]
            ranks = [decode_parts(found[0]["epoch"]) if found else [] for found in epochs]
            if depth == len(stage["epochs"]):
                stage["epochs"].append({"open": False, "steps": 0, "step": []})
            stage["epochs"][depth]["epoch"] = encode_parts(pool(name, ranks, on_conflict))
    return whole


def load(saved: object, position: tuple[int, int]) -> tuple[Timeline, Readings]:
    state = _validate(saved)
    timeline, readings = Timeline(), Readings()
    timeline.steps, timeline.epochs = Counter(*state["steps"]), Counter(*state["epochs"])
    shared = state["rank"] in (None, (0, 1))  # one process's sums are whole too
    for name, stage in state["stages"].items():
        timeline.stage(name).steps = Counter(*stage["steps"])
        for depth, epoch in enumerate(stage["epochs"]):
            _load_epoch(timeline.stage(name).epoch(depth), epoch, shared)
    owner = state["rank"] or position
    if owner != position and any(epoch.waiting_names() for epoch in timeline.all_epochs()):
        raise LogbookStateError(
            f"This state holds the partial sums of rank {owner[0]} of {owner[1]}, "
            f"and this is rank {position[0]} of {position[1]}.\n"
            "Give each rank its own state, once the process group has started. Or save with "
            "state_dict(sync=True), whose result loads on any number of ranks."
        )
    for key, value, level, name, step, number in state["readings"]:
        timeline.stage(name)
        readings.note(Record(level, name, step, 0, number, {key: value}))
    return timeline, readings


def _validate(saved: object) -> _State:
    version = saved.get("format") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > FORMAT:
        raise LogbookStateError(
            f"This state has format {version}, and this hooklog reads {FORMAT}.\nUpgrade hooklog."
        )
    try:
        return _STATE.validate_python(saved)
    except ValidationError as error:
        fault = error.errors()[0]
    where = ".".join(map(str, fault["loc"])) or "its top"
    raise LogbookStateError(
        printable(f"This is not a logbook's state. At {where}: {fault['msg']}.")
        + "\nPass what state_dict() returned, unchanged."
    )


def _load_epoch(epoch: Epoch, saved: _Epoch, shared: bool) -> None:
    epoch.resumed, epoch.steps = saved["open"], saved["steps"]
    for level, values in (("step", saved["step"]), ("epoch", saved["epoch"])):
        for spec, part in decode_parts(values):
            epoch.stage.keys.check(spec, "the saved state")
            series = epoch.declare(spec, "the saved state")
            tally, key = series.at(level)
            if key is None:
                raise LogbookStateError(
                    f"This state is damaged: `{printable(spec.name)}` has {level} values, but is "
                    f"not logged with on_{level}.\nPass what state_dict() returned, unchanged."
                )
            if shared:
                tally.shared = part._replace(at=-1)  # older than anything that a rank logs now
            else:
                tally.folded = part
            if level == "step":
                epoch.stepping[key] = series
