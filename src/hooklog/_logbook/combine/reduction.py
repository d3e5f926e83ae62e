"""Reducing an epoch's values, on this rank or together with the others.

Together, each rank brings a `_Contribution` to a meeting, and all get the same `_Answer`. Metric
objects need a second meeting, since their `compute()` may only run once all ranks are there.
"""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hooklog._core.text import printable
from hooklog._logbook.combine.exchange import Exchange
from hooklog._logbook.combine.meetings import EPOCH, SAME_EPOCHS, Request
from hooklog._logbook.combine.shared_steps import merge_latest
from hooklog._logbook.errors import InvalidLogError, LogbookStateError
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.exact import part_of
from hooklog._logbook.hold.metrics import Metric
from hooklog._logbook.hold.parts import (
    Parts,
    combine_ranks,
    encode_parts,
    results,
    without_conflicts,
)
from hooklog._logbook.hold.timeline import Axis
from hooklog._logbook.record import Record
from hooklog._logbook.values import as_number

if TYPE_CHECKING:
    from hooklog._logbook.aggregator import Aggregator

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


class Reduction:
    """Takes the values of one epoch at one boundary."""

    def __init__(self, aggregator: "Aggregator", epoch: Epoch, boundary: Boundary) -> None:
        self.aggregator = aggregator
        self.timeline = aggregator.timeline
        self.epoch = epoch
        self.boundary = boundary

    def alone(self) -> Reduced:
        """Return this rank's values."""
        parts = self.epoch.parts("epoch")
        if self.boundary != "preview":
            self.epoch.take("epoch")
            parts += self._compute_metrics(together=False)
        return self._reduced(self.boundary, parts, self.epoch.clock.seconds("epoch"), summaries={})

    def together(self, exchange: Exchange) -> Reduced | None:
        """Return the values of all ranks, or None if this rank goes without them.

        A rank whose epoch is over stays while others, which have more steps, still flush. It
        delivers the result of each of those meetings, which comes before their later steps.
        """
        while True:
            fields = exchange.meet(self.request(exchange))
            exchange.summaries = {}
            if fields is None:  # at the close, the first rank delivers without this one's help
                self.epoch.take("epoch")
                reduced = None
                break
            reduced = self._act_on(_Answer(*fields), exchange)
            if reduced.boundary == self.boundary:
                break
            self.aggregator.deliver(self.epoch, reduced, to_monitors=True)
        if self.boundary == "end":
            exchange.end_epoch(self.epoch.stage)
            exchange.has_met_at_close = self._is_last()
        return reduced

    def request(self, exchange: Exchange) -> Request:
        """Return what this rank brings to the meeting."""
        timeline, epoch, ranks = self.timeline, self.epoch, self.aggregator.ranks
        window = self.aggregator.router.window
        logged = epoch.metrics.logged
        ours = _Contribution(
            boundary=self.boundary,
            window=window,
            steps=timeline.steps.save(),
            taken_by=sorted(timeline.steps.taken_by),
            stage_steps=timeline.stages[epoch.stage].steps.save(),
            seconds=epoch.clock.seconds("epoch"),
            parts=encode_parts(epoch.parts("epoch")),
            metrics={name: ranks.are_needed_by(metric) for name, (_, metric) in logged.items()},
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
            wait_limit=math.inf if ours.metrics else self.aggregator.wait_limit,
            is_closing=self.aggregator.closing,
        )
        if self._is_last():
            request.doing = "close the logbook"
            has_something_to_read = ours.parts or ours.metrics or ours.latest_windows
            request.leaves = not has_something_to_read and exchange.may_leave()
        return request

    def _is_last(self) -> bool:
        is_implicit = self.epoch is self.timeline.implicit and not self.timeline.open
        return self.aggregator.closing and is_implicit

    def _act_on(self, answer: _Answer, exchange: Exchange) -> Reduced:
        """Take over the counters in the first rank's `answer`, and return its values."""
        timeline, epoch = self.timeline, self.epoch
        # All steps have been delivered, so the ranks go on from the one that took the most.
        timeline.stages[epoch.stage].steps = Axis(*answer.stage_steps)
        timeline.steps = Axis(*answer.steps)
        timeline.steps.taken_by = frozenset(answer.taken_by)
        if not timeline.open and len(answer.flushed_at) > 1:
            self.aggregator.delivery.postpone_warning(
                f"The ranks reduce their values at different steps, {answer.flushed_at}. One "
                "may have skipped a step or a flush, so that the results mix different steps.\n"
                "Make the same calls on every rank.",
                "different steps",
            )
        if self.aggregator.router.window:
            windows = {number: Record(*fields) for number, fields in answer.windows}
            exchange.shared_steps(epoch.stage).go_on_from(windows)
            self.aggregator.delivery.note_copies(windows.values())
        parts = without_conflicts(epoch.stage, answer.parts, self.aggregator.on_rank_conflict)
        if answer.boundary != "preview":
            if answer.has_metrics:
                computed = encode_parts(self._compute_metrics(together=True))
                doing = f"compute the metrics of stage `{epoch.stage}`"
                request = Request(EPOCH, epoch.stage, doing, computed, combine_ranks)
                request.is_closing = self.aggregator.closing
                combined = exchange.meet(request) or []
                parts += without_conflicts(epoch.stage, combined, self.aggregator.on_rank_conflict)
            epoch.take("epoch")
        return self._reduced(answer.boundary, parts, answer.seconds, answer.summaries)

    def _reduced(
        self, boundary: Boundary, parts: Parts, seconds: float, summaries: dict[str, float]
    ) -> Reduced:
        for spec, _ in parts:
            self.aggregator.delivery.announce_rate(self.epoch.stage, spec)
        record = self.timeline.record("epoch", self.epoch, results(parts, "epoch", seconds))
        return Reduced(boundary, record, summaries, self.epoch.sync)

    def _compute_metrics(self, *, together: bool) -> Parts:
        """Compute the metric objects, in the same order on every rank, and reset them."""
        metrics = self.epoch.metrics
        delivery = self.aggregator.delivery
        parts: Parts = []
        for name, (spec, metric) in sorted(metrics.logged.items()):
            if not together and self.aggregator.ranks.are_needed_by(metric):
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
        now, following = theirs.steps
        summaries.update(theirs.summaries)
        if following == furthest.following:
            taken_by.update(theirs.taken_by)
        if following and theirs.boundary == "flush":
            flushed_at.add(now)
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
