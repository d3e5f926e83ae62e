"""The end of a run.

After a normal end the ranks meet once more, and reduce all that is left. After an error the others
may never come, so each rank delivers its own values.
"""

import sys
from contextlib import ExitStack, suppress

from hooklog._logbook import process, slips
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.combine.mailbox import StoreError
from hooklog._logbook.combine.meetings import NoFirstRank
from hooklog._logbook.errors import listed
from hooklog._logbook.hold.epoch import Epoch


def close(aggregator: Aggregator, error: BaseException | None, *, warn: bool) -> None:
    """Deliver all that is left: reduced over the ranks, unless an `error` ends the run.

    With `warn`, also tell of values that could not be reduced, and of what never had a value.
    """
    aggregator.closed = aggregator.closing = True
    aggregator.stop_quick_path()
    aggregator.loops.drop(depth=-1)
    aggregator.loops.left.clear()
    # The callbacks run from the last to the first, and each runs even if one raises.
    with ExitStack() as then:
        then.callback(setattr, aggregator, "closing", False)
        then.callback(aggregator.ranks.forget_store)
        if warn:
            then.callback(slips.check_all_used, aggregator.timeline, aggregator.delivery)
        then.callback(aggregator.delivery.finish)
        then.callback(_deliver_unreduced, aggregator, warn)
        then.callback(_disconnect, aggregator, error)
        if _has_only_run_alone(aggregator):
            aggregator.ranks.give_number_back()
        elif aggregator.router.connect() and error is None:
            _reduce_the_rest(aggregator)


def _has_only_run_alone(aggregator: Aggregator) -> bool:
    """Return whether it has had only epochs with sync=False, so that other ranks may lack it."""
    if aggregator.router.exchange is not None or not aggregator.has_run_alone:
        return False
    epochs = aggregator.timeline.all_epochs()
    return not any(epoch.sync and epoch.waiting_names() for epoch in epochs)


def _reduce_the_rest(aggregator: Aggregator) -> None:
    """End the open epochs and the implicit one, together with the other ranks."""
    try:
        for epoch in aggregator.timeline.open[::-1]:
            aggregator.end_epoch(epoch)
        aggregator.deliver_epoch(aggregator.timeline.implicit)
    except NoFirstRank as problem:
        aggregator.reporter.warn(str(problem))
    except StoreError:
        # With no epoch values, nothing can be wrong. The first rank has said what it lacks.
        if aggregator.timeline.waiting_names():
            raise


def _disconnect(aggregator: Aggregator, error: BaseException | None) -> None:
    """Send this rank's last steps, and tell the others why it stops."""
    exchange = aggregator.router.exchange
    if exchange is not None and not exchange.has_met_at_close:
        for epoch in aggregator.timeline.all_epochs():
            if epoch.sync:
                aggregator.end_unfinished_step(epoch)
    with suppress(StoreError):  # it has been raised already, or would hide the cause
        aggregator.router.disconnect(process.cause_of(error or sys.exc_info()[1]))


def _deliver_unreduced(aggregator: Aggregator, warn: bool) -> None:
    """Deliver what has not been reduced over the ranks. On one process, that is all."""
    timeline = aggregator.timeline
    rank, ranks = aggregator.ranks.position()
    with aggregator.delivery.without_shared_files(rank > 0), ExitStack() as then:
        if warn and ranks > 1 and (names := _names_to_reduce(timeline.all_epochs())):
            then.callback(
                aggregator.reporter.warn,
                f"close() delivers only the share of rank {rank} of {listed(names)}, since it "
                "cannot wait for the other ranks.\nBefore it, end the epoch or call flush() on "
                "every rank.",
            )
        for epoch in reversed(timeline.all_epochs()):
            then.callback(_deliver_alone, aggregator, epoch)
        for epoch in timeline.all_open():
            epoch.sync = False
        aggregator.abandon(timeline.all_open())


def _names_to_reduce(epochs: list[Epoch]) -> list[str]:
    names: list[str] = []
    for epoch in epochs:
        if epoch.sync:
            names += [spec.name for spec, _ in epoch.parts("epoch") if spec.sync]
            names += epoch.metrics.logged
    return names


def _deliver_alone(aggregator: Aggregator, epoch: Epoch) -> None:
    epoch.sync = False
    try:
        aggregator.deliver_epoch(epoch)
    finally:
        epoch.sync = True  # a late summary is still the first rank's to write
