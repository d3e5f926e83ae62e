"""Reducing an epoch's values, on this rank or together with the others."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from hooklog._core.text import printable
from hooklog._logbook.combine.courier import Courier
from hooklog._logbook.combine.exchange import Exchange
from hooklog._logbook.combine.meetings import EPOCH, SAME_EPOCHS, Visit
from hooklog._logbook.combine.shares import merge_shares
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
Boundary = Literal["look", "flush", "end"]
_DOING = {"look": "reduce", "flush": "flush", "end": "end an epoch of"}


class Reduced(NamedTuple):
    """An epoch's record, which may have no values, and the summaries that the ranks brought."""

    boundary: Boundary
    record: Record
    summaries: dict[str, float]


@dataclass
class Reduction:
    """Takes the values of one epoch at one boundary.

    Attributes:
        is_closing: Whether `close()` is at work.
        put_off_after: Waiting for the other ranks raises `PutOff` after this many seconds.
    """

    courier: Courier
    timeline: Timeline
    epoch: Epoch
    boundary: Boundary
    on_conflict: OnConflict
    is_closing: bool
    put_off_after: float

    def alone(self) -> Reduced:
        epoch = self.epoch
        parts = epoch.parts("epoch")
        if self.boundary != "look":
            epoch.take("epoch")
            parts += self._compute_metrics(together=False)
        return self._reduced(self.boundary, parts, epoch.clock.seconds("epoch"), {})

    def together(self, exchange: Exchange) -> Iterator[Reduced]:
        """Yield the values of all ranks.

        A rank whose epoch is over stays while others, which have more steps, still flush. It then
        has a result for each of those meetings.
        """
        common = None
        while common != self.boundary:
            answer = exchange.meet(self.visit(exchange))
            exchange.summaries = {}
            if answer is None:  # at the close, the first rank delivers without this one's help
                self.epoch.take("epoch")
                common = self.boundary
            else:
                common = answer["boundary"]
                yield self._act_on(answer, exchange)
        if common == "end":
            exchange.end_epoch(self.epoch.stage)
            exchange.has_met_at_close = self._is_last()

    def visit(self, exchange: Exchange) -> Visit:
        """Return what this rank brings to the meeting."""
        timeline, epoch, window = self.timeline, self.epoch, self.courier.window
        metrics = {name: self._gathers(it) for name, (_, it) in epoch.metrics.logged.items()}
        content = {
            "boundary": self.boundary,
            "window": window,
            "steps": timeline.steps.save(),
            "taken_by": sorted(timeline.steps.taken_by),
            "stage_steps": timeline.stages[epoch.stage].steps.save(),
            "seconds": epoch.clock.seconds("epoch"),
            "parts": encode_parts(epoch.parts("epoch")),
            "metrics": metrics,
            "summaries": dict(exchange.summaries),
            "windows": exchange.shares(epoch.stage).own() if window else [],
        }
        doing = f"{_DOING[self.boundary]} stage `{epoch.stage}`"
        visit = Visit(EPOCH, epoch.stage, doing, content, partial(_combine, epoch.stage))
        visit.is_end, visit.is_closing = self.boundary == "end", self.is_closing
        visit.put_off_after = math.inf if metrics else self.put_off_after
        if self._is_last():
            visit.doing = "close the logbook"
            has_something_to_read = content["parts"] or metrics or content["windows"]
            visit.leaves = not has_something_to_read and exchange.may_leave()
        return visit

    def _is_last(self) -> bool:
        return self.is_closing and self.epoch is self.timeline.implicit and not self.timeline.open

    def _act_on(self, answer: Any, exchange: Exchange) -> Reduced:
        """Take over the counters in the first rank's `answer`, and return its values."""
        timeline, epoch, delivery = self.timeline, self.epoch, self.courier.delivery
        # All steps have been delivered, so the ranks go on from the one that took the most.
        timeline.stages[epoch.stage].steps = Axis(*answer["stage_steps"])
        timeline.steps = Axis(*answer["steps"])
        timeline.steps.taken_by = frozenset(answer["taken_by"])
        if not timeline.open and len(answer["flushed_at"]) > 1:
            delivery.postpone_warning(
                f"The ranks reduce their values at different steps, {answer['flushed_at']}. One "
                "may have skipped a step or a flush, so that the results mix different steps.\n"
                "Make the same calls on every rank.",
                "different steps",
            )
        if self.courier.window:
            windows = {number: Record(*fields) for number, fields in answer["windows"]}
            exchange.shares(epoch.stage).go_on_from(windows)
            delivery.note_copies(windows.values())
        parts = without_conflicts(epoch.stage, answer["parts"], self.on_conflict)
        if answer["boundary"] != "look":
            if answer["has_metrics"]:
                computed = encode_parts(self._compute_metrics(together=True))
                doing = f"compute the metrics of stage `{epoch.stage}`"
                visit = Visit(EPOCH, epoch.stage, doing, computed, combine_ranks)
                visit.is_closing = self.is_closing
                combined = exchange.meet(visit) or []
                parts += without_conflicts(epoch.stage, combined, self.on_conflict)
            epoch.take("epoch")
        return self._reduced(answer["boundary"], parts, answer["seconds"], answer["summaries"])

    def _reduced(
        self, boundary: Boundary, parts: Parts, seconds: float, summaries: dict[str, float]
    ) -> Reduced:
        for spec, _ in parts:
            self.courier.delivery.announce_rate(self.epoch.stage, spec)
        record = self.timeline.record("epoch", self.epoch, results(parts, "epoch", seconds))
        return Reduced(boundary, record, summaries)

    def _gathers(self, metric: Metric) -> bool:
        return gathers_ranks(metric) and self.courier.ranks.are_several()

    def _compute_metrics(self, *, together: bool) -> Parts:
        """Compute the metric objects, in the same order on every rank, and reset them."""
        metrics, delivery = self.epoch.metrics, self.courier.delivery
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


def _combine(stage: str, of_each_rank: list[Any]) -> dict[str, Any]:
    """On the first rank: return the answer to what the ranks have brought."""
    present = [content for content in of_each_rank if content is not None]

    def each(field: str) -> list[Any]:
        return [content[field] for content in present]

    if len(set(each("window"))) > 1:
        raise LogbookStateError("The ranks' logbooks differ in `window`.\nPass the same to all.")
    boundary, *others = set(each("boundary")) - {"end"} or {"end"}
    if others:
        problem = f"The ranks are out of step: only some flush stage `{printable(stage)}`."
        raise LogbookStateError(f"{problem}\n{SAME_EPOCHS}")
    if boundary != "look":
        _check_same_metrics(of_each_rank)
    steps, taken_by, flushed_at, summaries = max(each("steps")), set(), set(), {}
    for content in reversed(present):  # the lowest rank's summary stands
        now, following = content["steps"]
        summaries.update(content["summaries"])
        if following == steps[1]:
            taken_by.update(content["taken_by"])
        if following and content["boundary"] == "flush":
            flushed_at.add(now)
    return {
        "boundary": boundary,
        "steps": steps,
        "taken_by": sorted(taken_by),
        "stage_steps": max(each("stage_steps")),
        "flushed_at": sorted(flushed_at),
        "seconds": max(each("seconds")),
        "parts": combine_ranks([content and content["parts"] for content in of_each_rank]),
        "has_metrics": any(each("metrics")),
        "summaries": summaries,
        "windows": list(merge_shares(stage, each("windows")).items()),
    }


def _check_same_metrics(of_each_rank: list[Any]) -> None:
    """Raise unless all ranks have each metric object whose `compute()` starts a collective."""
    logged: list[Any] = [content["metrics"] if content else {} for content in of_each_rank]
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
