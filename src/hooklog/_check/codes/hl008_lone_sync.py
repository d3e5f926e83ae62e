"""HL008: a sync that only some ranks reach."""

from collections.abc import Iterator

from hooklog._check.codes.calls import finding, may_raise
from hooklog._check.facts import Branch, Facts, LogCall
from hooklog._check.finding import Finding


def check(facts: Facts) -> Iterator[Finding]:
    """The calls with `sync_dist=True` under a test of the rank."""
    for trace in facts.traces if facts.distributed else ():
        by_key: dict[str, list[LogCall]] = {}
        for call in filter(_syncs, trace.calls):
            by_key.setdefault(call.key, []).append(call)
        for calls in by_key.values():
            # If the other arm logs the key too, all ranks take part.
            arms = {_rank_tests(call) for call in calls}
            if len(arms) == 1 and arms.pop():
                yield from map(_finding, calls)


def _syncs(call: LogCall) -> bool:
    if "sync_dist" not in call.framework.compared_options or not call.verdicts or call.fault:
        return False
    waits = call.option("sync_dist") is True and call.option("rank_zero_only") in (None, False)
    return waits and may_raise(call)


def _rank_tests(call: LogCall) -> frozenset[Branch]:
    return frozenset(branch for branch in call.branches if branch.some_ranks)


def _finding(call: LogCall) -> Finding:
    return finding(
        "HL008",
        f"log(sync_dist=True) in `{call.hook}` is reached by some ranks only, which then wait for "
        "the others forever.",
        "Log it on all ranks, or pass rank_zero_only=True in place of sync_dist=True.",
        call,
    )
