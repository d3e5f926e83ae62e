"""The state that a checkpoint holds, as one JSON string, so that it loads without hooklog."""

import json
from typing import Any

from pydantic import BaseModel, Field

from hooklog import LogbookStateError
from hooklog.adapters.lightning._keys import LoggedName
from hooklog.adapters.lightning._private import STATE_KEY

FORMAT = 3
# An epoch key, its value so far and its weight, as formats 1 and 2 held them.
OldSum = tuple[str, float, float]


class SavedValues(BaseModel, defer_build=True):
    """One rank's share of an unfinished training epoch.

    Attributes:
        logbook: What the carrier saved.
        numbers: What formats 1 and 2 held in its place.
        metrics: The state of each Metric, by its path in the module.
    """

    logbook: dict[str, Any] | None
    numbers: list[OldSum]
    metrics: dict[str, str | None]


class SavedRank(BaseModel, defer_build=True):
    """The names with an epoch value, and the values with the running batch and without it.

    Whether a resumed run repeats that batch depends on Lightning's version and on the hook.
    """

    series: list[LoggedName]
    values: SavedValues
    before_batch: SavedValues | None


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
    def names(self) -> list[LoggedName]:
        """The names that have an epoch value on some rank."""
        return [logged for rank in self.ranks if rank for logged in rank.series]


class Saved(BaseModel, defer_build=True):
    """The whole state. `val_steps` has the next step of each validation loader's own axis."""

    format: int = FORMAT
    val_steps: dict[str, int]
    epoch: SavedEpoch | None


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
    epoch = old["epoch"]
    _, steps = old["val_steps"]
    if epoch is not None:
        if old["format"] == 1:
            for rank in epoch["ranks"]:
                _upgrade_metrics(rank)
        ranks: list[Any] = [_upgraded_rank(rank, epoch["batch"]) for rank in epoch["ranks"]]
        ranks += [None] * (epoch["world_size"] - len(ranks))
        epoch = {"monitored": {}, **epoch, "in_batch_end": False, "ranks": ranks}
    return {"val_steps": steps, "epoch": epoch}


def _upgrade_metrics(rank: dict[str, Any]) -> None:
    """Bring a rank to format 2. Format 1 held only the logged Metrics, each beside its name."""
    logged = rank["metrics"]
    rank.update(batch=None, logged_metrics=[fields for fields, _ in logged], metrics={})
    for fields, parts in logged:
        attribute = _upgraded_name(fields).metric_attribute
        for path, part in parts.items():
            rank["metrics"][f"{attribute}.{path}".rstrip(".")] = json.dumps(part)


def _upgraded_rank(rank: dict[str, Any], running_batch: int | None) -> SavedRank:
    """Return a rank of format 2 in the present one.

    That format cannot tell `sync_dist=False` from none, so its sums do not go into a logbook's
    state. The resumed run logs them with the options that its own calls have.
    """
    names = [_upgraded_name(fields) for fields in rank["sums"]["series"] + rank["logged_metrics"]]
    before_batch = _sums_in(rank["sums"]["logbook"])
    of_batch: list[OldSum] = []
    for fields, value, weight, batch in rank["entries"]:
        logged = _upgraded_name(fields)
        if not logged.on_epoch or logged.metric_attribute:
            continue
        names.append(logged)
        sums = of_batch if running_batch and batch == running_batch else before_batch
        sums.append((logged.epoch_key, value, weight))
    earlier_metrics = rank["metrics_before_batch"] if rank["batch"] else rank["metrics"]
    return SavedRank(
        series=names,
        values=SavedValues(logbook=None, numbers=before_batch + of_batch, metrics=rank["metrics"]),
        before_batch=SavedValues(logbook=None, numbers=before_batch, metrics=earlier_metrics),
    )


def _sums_in(logbook: dict[str, Any]) -> list[OldSum]:
    """Return the sums of an old logbook's training epoch."""
    if logbook["format"] == 2:
        logbook = json.loads(logbook["readings"])
    sums = []
    for spec, (total, weight, other, _) in logbook["stages"]["train"]["epochs"][0]["epoch"]:
        key, _, _, _, reduction, *_ = spec
        weight = float.fromhex(weight) if reduction == "mean" else 1
        # `other` is a value that is no finite sum, such as a maximum or NaN.
        value = float(other) or float.fromhex(total) / (weight or 1)
        sums.append((key, value, weight))
    return sums


def _upgraded_name(fields: list[Any]) -> LoggedName:
    """Return a name that format 1 or 2 has saved."""
    hook, _, name, _, _, options, is_double = fields
    on_step, on_epoch, reduce_fx, prog_bar, logger, _, rank_zero_only, _, add_index, path = options
    return LoggedName(
        name,
        hook,
        on_step,
        on_epoch,
        reduce_fx,
        prog_bar,
        logger,
        sync_dist=False if rank_zero_only else None,
        add_dataloader_idx=add_index,
        metric_attribute=path,
        is_double=is_double,
    )
