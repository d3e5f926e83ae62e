"""Numbering the step values that an epoch's end finds in an unfinished step.

They are delivered under the number of the step under way, and a series has one value at a step.
"""

from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.timeline import Timeline


def number_leftovers(timeline: Timeline, epoch: Epoch, may_go_on: bool) -> bool:
    """Move to the step at which to deliver them. Return False if they go on in the next epoch.

    Those of a batch count as a step, since the next epoch's first step will have the same keys.
    Others, such as a learning rate after the loop, leave the number to that step.
    """
    steps, keys = timeline.steps, _keys(epoch)
    if not timeline.is_training(epoch):
        timeline.end_step(epoch, None)
        return True
    is_batch = not keys.isdisjoint(epoch.first_keys or ())
    if is_batch and may_go_on and epoch.is_numbered and steps.following > steps.now:
        return False  # only the user knows its number
    _skip_taken_number(timeline, epoch, keys)
    if is_batch:
        timeline.end_step(epoch, None)
    else:
        timeline.enter_step(epoch)
        steps.taken_by |= keys
    return True


def before_first_step(timeline: Timeline, epoch: Epoch, is_numbered: bool) -> None:
    """Call this when an epoch's first step is about to end."""
    epoch.first_keys = _keys(epoch)
    if timeline.is_training(epoch) and not is_numbered:
        _skip_taken_number(timeline, epoch, epoch.first_keys)


def _skip_taken_number(timeline: Timeline, epoch: Epoch, keys: frozenset[str]) -> None:
    if not keys.isdisjoint(timeline.steps.taken_by):
        timeline.steps.count()
        timeline.stages[epoch.stage].steps.count()


def _keys(epoch: Epoch) -> frozenset[str]:
    return frozenset(str(series.step_key) for series in epoch.holding("step"))
