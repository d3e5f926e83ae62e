"""Reducing an epoch's values, on this rank or together with the others.

Together, each rank brings a `_Contribution` to a meeting, and all get the same `_Answer`. Metric
objects need a second meeting, since their `compute()` may only run once all ranks are there.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from hooklog._core.text import printable
from hooklog._logbook.combine.exchange import Exchange
from hooklog._logbook.combine.meetings import EPOCH, SAME_EPOCHS, Request
from hooklog._logbook.combine.router import Router
from hooklog._logbook.combine.shared_steps import merge_latest
from hooklog._logbook.errors import InvalidLogError, LogbookStateError
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.exact import part_of
from hooklog._logbook.hold.metrics import Metric, gathers_ranks
from hooklog._logbook.hold.parts import (
    OnConflict,
    Parts,
    combine_ranks,
    encode_parts,
    results,
    without_conflicts,
)
from hooklog._logbook.hold.timeline import Axis, Timeline
from hooklog._logbook.record import Record
from hooklog._logbook.values import as_number

# Why values are reduced: to be shown and kept, for a flush, or because the epoch is over.
Boundary = Literal["preview", "flush", "end"]
_DOING = {"preview": "reduce", "flush": "flush", "end": "end an epoch of"}


class Reduced(NamedTuple):
    """An epoch's record, which may have no values, and the summaries that the ranks brought."""

    boundary: Boundary
    record: Record
    summaries: dict[str, float]
    sync: bool  # whether it stands for all ranks


class _Contribution(NamedTuple):
    """What one rank brings to an epoch's meeting. JSON can hold each field."""

    boundary: Boundary
    window: int | None
    steps: list[int]  # the training axis, as `Axis.save` gives it
    taken_by: list[str]
    stage_steps: list[int]
    seconds: float
    parts: list[Any]  # encoded
    metrics: dict[str, bool]  # each name, and whether its compute() starts a collective
    summaries: dict[str, float]
    latest_windows: list[Any]


class _Answer(NamedTuple):
    """The contributions of all ranks, combined."""

    boundary: Boundary
    steps: list[int]
    taken_by: list[str]
    stage_steps: list[int]
    flushed_at: list[int]  # the steps at which the ranks have flushed
    seconds: float
    parts: list[Any]  # as `combine_ranks` gives them
    has_metrics: bool
    summaries: dict[str, float]
    windows: list[tuple[int, Record]]


@dataclass
class Reduction:
    """Takes the values of one epoch at one boundary.

    Attributes:
        is_closing: Whether `close()` is at work.
        wait_limit: Waiting for the other ranks raises `StillWaiting` after this many seconds.
    """

    router: Router
    timeline: Timeline
    epoch: Epoch
    boundary: Boundary
    on_conflict: OnConflict
    is_closing: bool
    wait_limit: float

    def alone(self) -> Reduced:
        """Return this rank's values."""
        epoch = self.epoch
        parts = epoch.parts("epoch")
        if self.boundary != "preview":
            epoch.take("epoch")
            parts += self._compute_metrics(together=False)
        return self._reduced(self.boundary, parts, epoch.clock.seconds("epoch"), summaries={})

    def together(self, exchange: Exchange) -> Iterator[Reduced]:
        """Yield the values of all ranks.

        A rank whose epoch is over stays while others, which have more steps, still flush. It then
        has a result for each of those meetings.
        """
        while True:
            fields = exchange.meet(self.request(exchange))
            exchange.summaries = {}
            if fields is None:  # at the close, the first rank delivers without this one's help
                self.epoch.take("epoch")
                break
            answer = _Answer(*fields)
            yield self._act_on(answer, exchange)
            if answer.boundary == self.boundary:
                break
        if self.boundary == "end":
            exchange.end_epoch(self.epoch.stage)
            exchange.has_met_at_close = self._is_last()

    def request(self, exchange: Exchange) -> Request:
        """Return what this rank brings to the meeting."""
        timeline, epoch = self.timeline, self.epoch
        window = self.router.window
        ours = _Contribution(
            boundary=self.boundary,
            window=window,
            steps=timeline.steps.save(),
            taken_by=sorted(timeline.steps.taken_by),
            stage_steps=timeline.stages[epoch.stage].steps.save(),
            seconds=epoch.clock.seconds("epoch"),
            parts=encode_parts(epoch.parts("epoch")),
            metrics={
                name: self._gathers(metric) for name, (_, metric) in epoch.metrics.logged.items()
            },
            summaries=dict(exchange.summaries),
            latest_windows=exchange.shared_steps(epoch.stage).latest() if window else [],
        )
        request = Request(
            EPOCH,
            epoch.stage,
            doing=f"{_DOING[self.boundary]} stage `{epoch.stage}`",
            content=ours,
            combine=partial(_combine, epoch.stage),
            ends_epoch=self.boundary == "end",
            wait_limit=math.inf if ours.metrics else self.wait_limit,
            is_closing=self.is_closing,
        )
        if self._is_last():
            request.doing = "close the logbook"
            has_something_to_read = ours.parts or ours.metrics or ours.latest_windows
            request.leaves = not has_something_to_read and exchange.may_leave()
        return request

    def _is_last(self) -> bool:
        return self.is_closing and self.epoch is self.timeline.implicit and not self.timeline.open

    def _act_on(self, answer: _Answer, exchange: Exchange) -> Reduced:
        """Take over the counters in the first rank's `answer`, and return its values."""
        timeline, epoch = self.timeline, self.epoch
        delivery = self.router.delivery
        # All steps have been delivered, so the ranks go on from the one that took the most.
        timeline.stages[epoch.stage].steps = Axis(*answer.stage_steps)
        timeline.steps = Axis(*answer.steps)
        timeline.steps.taken_by = frozenset(answer.taken_by)
        if not timeline.open and len(answer.flushed_at) > 1:
            delivery.postpone_warning(
                f"The ranks reduce their values at different steps, {answer.flushed_at}. One "
                "may have skipped a step or a flush, so that the results mix different steps.\n"
                "Make the same calls on every rank.",
                "different steps",
            )
        if self.router.window:
            windows = {number: Record(*fields) for number, fields in answer.windows}
            exchange.shared_steps(epoch.stage).go_on_from(windows)
            delivery.note_copies(windows.values())
        parts = without_conflicts(epoch.stage, answer.parts, self.on_conflict)
        if answer.boundary != "preview":
            if answer.has_metrics:
                computed = encode_parts(self._compute_metrics(together=True))
                doing = f"compute the metrics of stage `{epoch.stage}`"
                request = Request(EPOCH, epoch.stage, doing, computed, combine_ranks)
                request.is_closing = self.is_closing
                combined = exchange.meet(request) or []
                parts += without_conflicts(epoch.stage, combined, self.on_conflict)
            epoch.take("epoch")
        return self._reduced(answer.boundary, parts, answer.seconds, answer.summaries)

    def _reduced(
        self, boundary: Boundary, parts: Parts, seconds: float, summaries: dict[str, float]
    ) -> Reduced:
        for spec, _ in parts:
            self.router.delivery.announce_rate(self.epoch.stage, spec)
        record = self.timeline.record("epoch", self.epoch, results(parts, "epoch", seconds))
        return Reduced(boundary, record, summaries, self.epoch.sync)

    def _gathers(self, metric: Metric) -> bool:
        return gathers_ranks(metric) and self.router.ranks.are_several()

    def _compute_metrics(self, *, together: bool) -> Parts:
        """Compute the metric objects, in the same order on every rank, and reset them."""
        metrics = self.epoch.metrics
        delivery = self.router.delivery
        parts: Parts = []
        for name, (spec, metric) in sorted(metrics.logged.items()):
            if not together and self._gathers(metric):
                delivery.postpone_warning(
                    f"`{printable(name)}` is left out: its compute() needs all the ranks."
                )
                continue
            try:
                parts.append((spec, part_of(spec.reduce, [_value_of(name, metric)], [1], 0)))
            except Exception as error:
                delivery.postpone_error(error, "The other values are delivered.")
        metrics.reset()  # not before, since the metrics of a collection share their state
        for name in metrics.awaited:
            delivery.postpone_warning(
                f"The metric `{printable(name)}` has no value for this epoch: it was logged before "
                "the state was saved, and not since.\nLog it once more after a resume."
            )
        metrics.awaited = {}
        return parts


def _combine(stage: str, contents: list[Any]) -> _Answer:
    """On the first rank: combine each rank's contribution. A rank that was given up has None."""
    by_rank = [None if fields is None else _Contribution(*fields) for fields in contents]
    present = [theirs for theirs in by_rank if theirs is not None]
    if len({theirs.window for theirs in present}) > 1:
        raise LogbookStateError("The ranks' logbooks differ in `window`.\nPass the same to all.")
    # The epoch goes on until it is over on every rank.
    unfinished = {theirs.boundary for theirs in present if theirs.boundary != "end"}
    if len(unfinished) > 1:
        problem = f"The ranks are out of step: only some flush stage `{printable(stage)}`."
        raise LogbookStateError(f"{problem}\n{SAME_EPOCHS}")
    boundary: Boundary = unfinished.pop() if unfinished else "end"
    if boundary != "preview":
        _check_same_metrics([theirs.metrics if theirs else {} for theirs in by_rank])

    furthest = Axis(*max(theirs.steps for theirs in present))
    taken_by: set[str] = set()
    flushed_at = set()
    summaries = {}
    for theirs in reversed(present):  # the lowest rank's summary stands
        steps = Axis(*theirs.steps)
        summaries.update(theirs.summaries)
        if steps.following == furthest.following:
            taken_by.update(theirs.taken_by)
        if steps.following and theirs.boundary == "flush":
            flushed_at.add(steps.now)
    windows = merge_latest(stage, [theirs.latest_windows for theirs in present])
    return _Answer(
        boundary=boundary,
        steps=furthest.save(),
        taken_by=sorted(taken_by),
        stage_steps=max(theirs.stage_steps for theirs in present),
        flushed_at=sorted(flushed_at),
        seconds=max(theirs.seconds for theirs in present),
        parts=combine_ranks([theirs.parts if theirs else [] for theirs in by_rank]),
        has_metrics=any(theirs.metrics for theirs in present),
        summaries=summaries,
        windows=list(windows.items()),
    )


def _check_same_metrics(logged: list[dict[str, bool]]) -> None:
    """Raise unless all ranks have each metric object whose `compute()` starts a collective."""
    gathering = [{name for name, gathers in metrics.items() if gathers} for metrics in logged]
    if uneven := set.union(*gathering) - set.intersection(*gathering):
        raise LogbookStateError(
            f"Only some ranks have logged the metric `{printable(min(uneven))}`, and its "
            "compute() would wait for the others forever.\n"
            "Log it on every rank when the epoch begins, since a rank may get no batch."
        )


def _value_of(name: str, metric: Metric) -> float:
    computed = metric.compute()
    number = as_number(computed)
    if number is None:
        problem = f"its compute() returned {printable(f'{computed!r:.60}')}, not one number."
        raise InvalidLogError(name, "value", f"{problem}\nLog one metric for each number.")
    return float(number)
