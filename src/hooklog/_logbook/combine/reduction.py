"""Reducing an epoch's values, on this rank or together with the others."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from hooklog._core.text import printable
from hooklog._logbook import slips
from hooklog._logbook.combine.exchange import Exchange
from hooklog._logbook.combine.meetings import EPOCH, Visit
from hooklog._logbook.combine.parts import (
    OnConflict,
    combine_ranks,
    encode_parts,
    without_conflicts,
)
from hooklog._logbook.combine.shares import merge_shares
from hooklog._logbook.deliver.courier import Courier
from hooklog._logbook.errors import InvalidLogError, LogbookStateError
from hooklog._logbook.hold.epoch import Epoch, Parts, results
from hooklog._logbook.hold.exact import part_of
from hooklog._logbook.hold.metrics import waits_for_ranks
from hooklog._logbook.hold.timeline import Axis, Timeline
from hooklog._logbook.record import Record
from hooklog._logbook.take_in.values import as_number

# Why values are reduced: to be shown and kept, for a flush, or because the epoch is over.
Boundary = Literal["look", "flush", "end"]
_DOING = {"look": "reduce", "flush": "flush", "end": "end an epoch of"}


class Reduced(NamedTuple):
    """An epoch's values, and the summaries that only other ranks than the first have."""

    boundary: Boundary
    values: dict[str, float]
    summaries: dict[str, float]


class Reducer:
    """Takes an epoch's values.

    Attributes:
        summaries: This rank's since the last meeting.
        put_off_after: If set, an epoch's end raises `PutOff` after waiting this many seconds.
        is_closing: Whether `close()` is at work.
        has_met_at_close: Whether this rank has been at the last meeting.
    """

    def __init__(self, courier: Courier) -> None:
        self._courier, self._delivery = courier, courier.delivery
        self.summaries: dict[str, float] = {}
        self.put_off_after: float | None = None
        self.is_closing = self.has_met_at_close = False

    def alone(self, epoch: Epoch, boundary: Boundary) -> Reduced:
        parts = epoch.parts("epoch")
        if boundary != "look":
            epoch.clear("epoch")
            parts += self._compute(epoch)
        return Reduced(boundary, results(parts, "epoch", epoch.clock.seconds("epoch")), {})

    def together(
        self, timeline: Timeline, epoch: Epoch, boundary: Boundary, on_conflict: OnConflict
    ) -> Iterator[Reduced]:
        """Yield the values of all ranks.

        A rank whose epoch is over stays while others, which have more steps, still flush. It then
        has a result for each of those meetings.
        """
        exchange = self._courier.connect()
        assert exchange is not None
        while True:
            visit = self._visit(exchange, timeline, epoch, boundary)
            answer = exchange.meet(visit)
            self.summaries = {}
            if answer is None:  # at the close, the first rank delivers without this one's help
                epoch.clear("epoch")
                common = boundary
            else:
                common = answer["boundary"]
                yield self._take(exchange, timeline, epoch, answer, on_conflict)
            if common == "end":
                exchange.end_epoch(epoch.stage)
                self.has_met_at_close = self._is_last(timeline, epoch)
            if common == boundary:
                return

    def announce_end(self, timeline: Timeline, epoch: Epoch) -> None:
        exchange = self._courier.connect()
        assert exchange is not None
        exchange.announce(self._visit(exchange, timeline, epoch, "end"))

    def _is_last(self, timeline: Timeline, epoch: Epoch) -> bool:
        return self.is_closing and epoch is timeline.implicit and not timeline.open

    def _visit(
        self, exchange: Exchange, timeline: Timeline, epoch: Epoch, boundary: Boundary
    ) -> Visit:
        ranks, window, is_end = self._courier.ranks, self._courier.window, boundary == "end"
        steps, stage_steps = timeline.steps, timeline.stages[epoch.stage].steps
        metrics = {n: waits_for_ranks(it, ranks) for n, (_, it) in epoch.metrics.logged.items()}
        content = {
            "boundary": boundary,
            "window": window,
            "steps": [steps.now, steps.following],
            "taken_by": sorted(steps.taken_by),
            "stage_steps": [stage_steps.now, stage_steps.following],
            "seconds": epoch.clock.seconds("epoch"),
            "parts": encode_parts(epoch.parts("epoch")),
            "metrics": metrics,
            "summaries": dict(self.summaries),
            "windows": list(exchange.shares(epoch.stage).latest.values()) if window else [],
        }
        doing = f"{_DOING[boundary]} stage `{epoch.stage}`"
        visit = Visit(EPOCH, epoch.stage, doing, content, partial(_combine, epoch.stage), is_end)
        visit.put_off_after = None if metrics else self.put_off_after
        visit.is_closing = self.is_closing
        if self._is_last(timeline, epoch):
            visit.doing = "close the logbook"
            # With nothing to read, a rank only stays to learn whether its values reach anyone.
            has_values = exchange.has_had_values() or self.summaries
            stays = content["parts"] or metrics or content["windows"]
            if has_values and not stays and exchange.merger is None:
                first = exchange.meetings.status_of(0)
                stays = first is None or first["is_closed"]
            visit.leaves = exchange.merger is None and not stays
        return visit

    def _take(
        self,
        exchange: Exchange,
        timeline: Timeline,
        epoch: Epoch,
        answer: Any,
        on_conflict: OnConflict,
    ) -> Reduced:
        """Act on the answer of a meeting."""
        common = answer["boundary"]
        # All steps have been delivered, so the ranks go on from the one that took the most.
        timeline.stages[epoch.stage].steps = Axis(*answer["stage_steps"])
        timeline.steps = Axis(*answer["steps"])
        timeline.steps.taken_by = frozenset(answer["taken_by"])
        if not timeline.open and len(answer["flushed_at"]) > 1:
            message = slips.flushed_at_different_steps(answer["flushed_at"])
            self._delivery.postpone_warning(message, "different steps")
        if self._courier.window:
            windows = {number: Record(*fields) for number, fields in answer["windows"]}
            exchange.shares(epoch.stage).go_on_from(windows)
            for record in windows.values():
                self._delivery.note(record._replace(values=dict(record.values)))
        parts = without_conflicts(epoch.stage, answer["parts"], on_conflict)
        if common != "look":
            if answer["has_metrics"]:
                parts += self._compute_together(exchange, epoch, on_conflict)
            epoch.clear("epoch")
        return Reduced(common, results(parts, "epoch", answer["seconds"]), answer["summaries"])

    def _compute_together(self, exchange: Exchange, epoch: Epoch, on_conflict: OnConflict) -> Parts:
        computed = encode_parts(self._compute(epoch, together=True))
        doing = f"compute the metrics of stage `{epoch.stage}`"
        visit = Visit(EPOCH, epoch.stage, doing, computed, combine_ranks)
        visit.is_closing = self.is_closing
        return without_conflicts(epoch.stage, exchange.meet(visit) or [], on_conflict)

    def _compute(self, epoch: Epoch, together: bool = False) -> Parts:
        """Compute the metric objects, in the same order on every rank, and reset them."""
        parts: Parts = []
        for name, (spec, metric) in sorted(epoch.metrics.logged.items()):
            if not together and waits_for_ranks(metric, self._courier.ranks):
                self._delivery.postpone_warning(
                    f"`{printable(name)}` is left out: its compute() needs all the ranks."
                )
                continue
            try:
                parts.append((spec, part_of(spec.reduce, [_value_of(name, metric)], [1], 0)))
            except Exception as error:
                self._delivery.postpone_error(error, "The other values are delivered.")
        epoch.metrics.reset()  # not before, since the metrics of a collection share their state
        for name in epoch.metrics.awaited:
            self._delivery.postpone_warning(
                f"The metric `{printable(name)}` has no value for this epoch: it was logged before "
                "the state was saved, and not since.\nLog it once more after a resume."
            )
        epoch.metrics.awaited = {}
        return parts


def _combine(stage: str, of_each_rank: list[Any]) -> dict[str, Any]:
    """On the first rank: return the answer to what the ranks have brought."""
    present = [content for content in of_each_rank if content is not None]

    def each(field: str) -> list[Any]:
        return [content[field] for content in present]

    if len(set(each("window"))) > 1:
        raise LogbookStateError("The ranks' logbooks differ in `window`.\nPass the same to all.")
    going_on = set(each("boundary")) - {"end"}
    if len(going_on) > 1:
        problem = f"The ranks are out of step: only some flush stage `{printable(stage)}`."
        raise LogbookStateError(f"{problem}\n{slips.SAME_EPOCHS}")
    common = going_on.pop() if going_on else "end"
    waiting = [{name for name, waits in it.items() if waits} for it in each("metrics")]
    waiting += [set()] * (len(of_each_rank) - len(present))
    if common != "look" and (uneven := set.union(*waiting) - set.intersection(*waiting)):
        raise LogbookStateError(
            f"Only some ranks have logged the metric `{printable(min(uneven))}`, and its "
            "compute() would wait for the others forever.\n"
            "Log it on every rank when the epoch begins, since a rank may get no batch."
        )
    flushing = [content for content in present if content["boundary"] == "flush"]
    flushed_at = {now for now, following in (it["steps"] for it in flushing) if following}
    steps = max(each("steps"))
    furthest = [content for content in present if content["steps"][1] == steps[1]]
    return {
        "boundary": common,
        "steps": steps,
        "taken_by": sorted({key for content in furthest for key in content["taken_by"]}),
        "stage_steps": max(each("stage_steps")),
        "flushed_at": sorted(flushed_at),
        "seconds": max(each("seconds")),
        "parts": combine_ranks([content and content["parts"] for content in of_each_rank]),
        "has_metrics": any(each("metrics")),
        "summaries": {name: it for each in each("summaries")[::-1] for name, it in each.items()},
        "windows": list(merge_shares(stage, each("windows")).items()),
    }


def _value_of(name: str, metric: Any) -> float:
    computed = metric.compute()
    number = as_number(computed)
    if number is None:
        problem = f"its compute() returned {printable(f'{computed!r:.60}')}, not one number."
        raise InvalidLogError(name, "value", f"{problem}\nLog one metric for each number.")
    return float(number)
