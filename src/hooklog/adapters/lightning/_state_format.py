"""The state that a checkpoint holds, as one JSON string, so that it loads without hooklog."""

import json
from typing import Any

from pydantic import BaseModel, Field

from hooklog import LogbookStateError
from hooklog.adapters.lightning._keys import LoggedKey
from hooklog.adapters.lightning._private import STATE_KEY

FORMAT = 3


class Values(BaseModel, defer_build=True):
    """One rank's share of an unfinished training epoch.

    Attributes:
        logbook: What the carrier saved.
        numbers: Epoch keys with a value and a weight, which formats 1 and 2 held in its place.
        metrics: The state of each Metric, by its path in the module.
    """

    logbook: dict[str, Any] | None
    numbers: list[tuple[str, float, float]]
    metrics: dict[str, str | None]


class SavedRank(BaseModel, defer_build=True):
    """The series with an epoch value, and the values with the running batch and without it.

    Whether a resumed run repeats that batch depends on Lightning's version and on the hook.
    """

    series: list[LoggedKey]
    values: Values
    before_batch: Values | None


class SavedEpoch(BaseModel, defer_build=True):
    """A training epoch that a resumed run may go on with.

    Attributes:
        step: The loggers' step.
        batch: The number of the running batch, from 1.
        is_written: Whether its row has been written, since `max_steps` or a stop cut it short.
        in_batch_end: Whether the rest of `on_train_batch_end` was still to run.
        in_validation: Whether a validation was due, and had not ended.
        monitored: The first rank's `callback_metrics`, and whether each is a float64.
        ranks: None stands for a rank that did not answer.
        held_back: In formats 1 and 2, the step values that awaited a row. The carrier has them now.
    """

    step: int
    batch: int | None
    is_written: bool
    in_batch_end: bool
    in_validation: bool
    monitored: dict[str, tuple[float, bool]]
    ranks: list[SavedRank | None]
    held_back: dict[str, tuple[int, float]] = Field(default={}, exclude=True)

    @property
    def keys(self) -> list[LoggedKey]:
        """The names that have an epoch value on some rank."""
        return [key for rank in self.ranks if rank for key in rank.series]


class Saved(BaseModel, defer_build=True):
    """`val_steps` has the next step of each validation loader's own axis."""

    format: int = FORMAT
    val_steps: dict[str, int]
    epoch: SavedEpoch | None

    def as_text(self) -> str:
        return json.dumps(self.model_dump())  # pydantic's own would write NaN as null


def parse(text: str) -> Saved:
    """Read a state of any format."""
    try:
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise LogbookStateError(
                f"The checkpoint's hooklog state has format {fields['format']}, and this version "
                f"reads up to {FORMAT}.\nUpgrade hooklog."
            )
        if fields["format"] < FORMAT:
            fields = _upgraded(fields)
        return Saved.model_validate(fields)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise LogbookStateError(
            f"The checkpoint's hooklog state is damaged ({error!r:.200}).\nTo resume without it, "
            f'delete checkpoint["loops"]["fit_loop"]["{STATE_KEY}"].'
        ) from error


def _upgraded(old: dict[str, Any]) -> dict[str, Any]:
    """Return a state of format 1 or 2 in the present one."""
    epoch, steps = old["epoch"], old["val_steps"][1]
    if epoch is None:
        return {"val_steps": steps, "epoch": None}
    if old["format"] == 1:
        for rank in epoch["ranks"]:
            _upgrade_metrics(rank)
    ranks: list[Any] = [_upgraded_rank(rank, epoch["batch"]) for rank in epoch["ranks"]]
    return {
        "val_steps": steps,
        "epoch": {
            "monitored": {},
            **epoch,
            "in_batch_end": False,
            "ranks": ranks + [None] * (epoch["world_size"] - len(ranks)),
        },
    }


def _upgrade_metrics(rank: dict[str, Any]) -> None:
    """Format 1 held only the logged Metrics, each beside its series."""
    logged = rank["metrics"]
    rank.update(batch=None, logged_metrics=[fields for fields, _ in logged], metrics={})
    for fields, parts in logged:
        attribute = _upgraded_series(fields).metric_attribute
        for path, part in parts.items():
            rank["metrics"][f"{attribute}.{path}".rstrip(".")] = json.dumps(part)


def _upgraded_rank(rank: dict[str, Any], running: int | None) -> SavedRank:
    """Those formats cannot tell `sync_dist=False` from none, so their sums become numbers.

    The resumed run logs these with the options that its own calls have.
    """
    numbers, of_batch = _numbers_in(rank["sums"]["logbook"]), []
    series = [_upgraded_series(it) for it in rank["sums"]["series"] + rank["logged_metrics"]]
    for fields, value, weight, batch in rank["entries"]:
        key = _upgraded_series(fields)
        if not key.on_epoch or key.metric_attribute:
            continue
        series.append(key)
        if running and batch == running:
            of_batch.append((key.key("epoch"), value, weight))
        else:
            numbers.append((key.key("epoch"), value, weight))
    earlier = rank["metrics_before_batch"] if rank["batch"] else rank["metrics"]
    return SavedRank(
        series=series,
        values=Values(logbook=None, numbers=numbers + of_batch, metrics=rank["metrics"]),
        before_batch=Values(logbook=None, numbers=numbers, metrics=earlier),
    )


def _numbers_in(logbook: dict[str, Any]) -> list[tuple[str, float, float]]:
    """Return each sum of an old logbook's training epoch as a key, a value and a weight."""
    if logbook["format"] == 2:
        logbook = json.loads(logbook["readings"])
    numbers = []
    for spec, (total, weight, other, _) in logbook["stages"]["train"]["epochs"][0]["epoch"]:
        name, reduction = spec[0], spec[4]
        weight = float.fromhex(weight) if reduction == "mean" else 1
        numbers.append((name, float(other) or float.fromhex(total) / (weight or 1), weight))
    return numbers


def _upgraded_series(fields: list[Any]) -> LoggedKey:
    hook, _, name, _, _, settings, is_double = fields
    *shared, _, rank_zero_only, _, add_index, attribute = settings
    sync_dist = False if rank_zero_only else None
    return LoggedKey(name, hook, *shared, sync_dist, add_index, None, attribute, is_double)  # type: ignore[call-arg]
