"""The end of a run: a `close()`, an exception, or a logbook that is never closed."""

import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from hooklog._logbook import process, slips
from hooklog._logbook.combine.mailbox import StoreError
from hooklog._logbook.combine.meetings import NoFirstRank
from hooklog._logbook.errors import LogbookStateError

if TYPE_CHECKING:
    from hooklog._logbook.aggregator import Aggregator


def deliver_the_rest(aggregator: "Aggregator", error: BaseException | None, warn: bool) -> None:
    """Deliver all that is left: reduced over the ranks, unless an `error` ends the run."""
    timeline, courier = aggregator.timeline, aggregator.courier
    # The callbacks run from the last to the first, and each runs even if one raises.
    with ExitStack() as then:
        if warn:
            then.callback(_warn_of_unused, aggregator)
        then.callback(aggregator.delivery.finish)
        then.callback(_deliver_own_share, aggregator, warn)
        then.callback(_disconnect, aggregator, error)
        holds_shared = any(it.sync and it.waiting_names() for it in timeline.all_epochs())
        if courier.exchange is None and aggregator.has_run_alone and not holds_shared:
            aggregator.ranks.give_turn_back()
        elif courier.connect() and error is None:
            _close_together(aggregator)


def deliver_ended_steps(aggregator: "Aggregator", error: BaseException | None) -> None:
    """For a logbook that is never closed. It warns of the other values."""
    with suppress(LogbookStateError):
        aggregator.courier.disconnect(process.cause_of(error))
    aggregator.delivery.finish()
    if aggregator.has_own_values and aggregator.delivery.sinks:
        aggregator.has_own_values = False
        epochs = aggregator.timeline.all_epochs()
        if names := [name for epoch in epochs for name in epoch.waiting_names()]:
            aggregator.reporter.warn(slips.never_closed(names))


def _close_together(aggregator: "Aggregator") -> None:
    try:
        for epoch in aggregator.timeline.open[::-1]:
            aggregator.end_epoch(epoch)
        aggregator.drain(aggregator.timeline.implicit, sync=True)
    except NoFirstRank:
        aggregator.reporter.warn(slips.no_first_rank(aggregator.ranks.position()[0]))
    except StoreError:
        # With no epoch values, there is nothing to be wrong. The first rank has said what it lacks.
        if any(epoch.waiting_names() for epoch in aggregator.timeline.all_epochs()):
            raise


def _disconnect(aggregator: "Aggregator", error: BaseException | None) -> None:
    """Send this rank's last steps, and tell the others why it stops."""
    has_met = aggregator.reducer.has_met_at_close
    if aggregator.courier.exchange is not None and not has_met:
        for epoch in aggregator.timeline.all_epochs():
            if epoch.sync:
                aggregator.end_unfinished_step(epoch, sync=True, may_go_on=False)
    cause = process.cause_of(error or sys.exc_info()[1])
    with suppress(StoreError):  # it has been raised already, or would hide the cause
        aggregator.courier.disconnect(cause, has_met=has_met)


def _deliver_own_share(aggregator: "Aggregator", warn: bool) -> None:
    """Deliver what has not been reduced over the ranks."""
    timeline, (rank, ranks) = aggregator.timeline, aggregator.ranks.position()
    with ExitStack() as then:
        if rank:
            then.enter_context(aggregator.delivery.own_share())
        if warn and ranks > 1:
            for message in slips.unreduced_at_close(timeline, rank):
                then.callback(aggregator.reporter.warn, message)
        for epoch in reversed(list(timeline.all_epochs())):
            then.callback(aggregator.drain, epoch, sync=False)
        for epoch in timeline.all_open():
            epoch.sync = False
        aggregator.abandon(timeline.all_open())


def _warn_of_unused(aggregator: "Aggregator") -> None:
    for message in slips.never_used(aggregator.timeline, aggregator.delivery):
        aggregator.reporter.warn(message)
