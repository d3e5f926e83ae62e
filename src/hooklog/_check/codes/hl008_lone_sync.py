"""HL008: a sync that only some ranks reach."""

from collections import defaultdict
from collections.abc import Iterator

from hooklog._check.facts import Facts, LogCall
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import LIGHTNING


def check(facts: Facts) -> Iterator[CheckFinding]:
    """The calls with `sync_dist=True` under a test of the rank."""
    if not facts.distributed:
        return
    for trace in facts.traces:
        by_key = defaultdict(list)
        for call in filter(_waits_for_all_ranks, trace.calls):
            by_key[call.key].append(call)
        for calls in by_key.values():
            # If the other arm logs the key too, all ranks take part.
            arms = {frozenset(it for it in call.branches if it.some_ranks) for call in calls}
            if len(arms) > 1 or not arms.pop():
                continue
            for call in calls:
                message = (
                    f"log(sync_dist=True) in `{call.hook}` is reached by some ranks only, which "
                    "then wait for the others forever."
                )
                fix = "Log it on all ranks, or replace sync_dist=True with rank_zero_only=True."
                yield call.finding("HL008", message, fix)


def _waits_for_all_ranks(call: LogCall) -> bool:
    if call.framework is not LIGHTNING or call.has_mixin:
        return False
    syncs = call.option("sync_dist") is True and call.option("rank_zero_only") in (None, False)
    return syncs and call.is_allowed and call.may_raise
