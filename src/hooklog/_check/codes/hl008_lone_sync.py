"""HL008: a sync that only some ranks reach."""

from collections.abc import Iterator

from hooklog._check.codes.calls import finding, may_raise
from hooklog._check.facts import Branch, Facts, LogCall
from hooklog._check.finding import Finding


def check(facts: Facts) -> Iterator[Finding]:
    """The calls with `sync_dist=True` under a test of the rank. The mixin waits for no rank."""
    if not facts.distributed:
        return
    for trace in facts.traces:
        by_key: dict[str, list[LogCall]] = {}
        for call in filter(_syncs, trace.calls):
            by_key.setdefault(call.key, []).append(call)
        for calls in by_key.values():
            # If the other arm logs the key too, all ranks take part.
            arms = {_rank_tests(call) for call in calls}
            if len(arms) == 1 and arms.pop():
                yield from map(_finding, calls)


def _syncs(call: LogCall) -> bool:
    framework = call.framework
    waits = call.option(framework.sync_option) is True and not call.has_mixin
    waits &= call.option(framework.rank_zero) in (None, False)
    return waits and bool(call.verdicts) and not call.fault and may_raise(call)


def _rank_tests(call: LogCall) -> frozenset[Branch]:
    return frozenset(branch for branch in call.branches if branch.some_ranks)


def _finding(call: LogCall) -> Finding:
    sync, rank_zero = f"{call.framework.sync_option}=True", f"{call.framework.rank_zero}=True"
    message = (
        f"log({sync}) in `{call.hook}` is reached by some ranks only, which then wait for "
        "the others forever."
    )
    fix = f"Log it on all ranks, or replace {sync} with {rank_zero}."
    return finding("HL008", message, fix, call)
