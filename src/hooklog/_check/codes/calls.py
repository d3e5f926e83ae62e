"""What the codes for log calls share: when a faulty call is reported, and when it is skipped."""

from collections.abc import Iterator

from hooklog._check.evaluator.values import is_constant
from hooklog._check.facts import BranchKind, Facts, LogCall
from hooklog._check.finding import Finding, Skip


def may_raise(call: LogCall) -> bool:
    """Whether a fault of the call would surface, if its conditions hold."""
    return call.condition is None or call.condition < BranchKind.IN_LOG


def finding(code: str, message: str, fix: str, call: LogCall, certain: bool = True) -> Finding:
    """A finding at a call. It is certain only if no condition stands before the call."""
    sure = certain and not call.branches
    return Finding(code, call.place, message, fix, call.hook, call.path, sure)


def report(code: str, text: tuple[str, str], call: LogCall, facts: Facts) -> list[Finding | Skip]:
    """The finding for a call that its hook refuses, unless a condition may keep it away."""
    if call.condition is BranchKind.CAUGHT:
        return []
    if call.condition is BranchKind.IN_LOG:
        return [Skip("call", call.place, "it is faulty, but the overridden `log` may drop it")]
    shared = call.place in facts.legal_places or any(it.name == "forward" for it in call.path)
    if shared and call.condition is BranchKind.IN_HELPER:
        reason = f"it is faulty in `{call.hook}`, but a condition may keep it from running there"
        return [Skip("call", call.place, reason)]
    return [finding(code, *text, call)]


def unjudged(facts: Facts) -> Iterator[Skip]:
    """The calls whose verdict depends on something unknown."""
    in_a_hook = {it for call in facts.calls if call.verdicts for it in (call.place, call.origin)}
    for call in facts.calls:
        if reason := _why_unjudged(call, call.place in in_a_hook):
            yield Skip("call", call.place, reason)


def _why_unjudged(call: LogCall, seen_in_a_hook: bool) -> str | None:
    if call.verdicts:
        is_legal = all(fault is None and any(levels) for levels, fault in call.verdicts)
        return None if call.fault or is_legal else _what_is_unknown(call)
    if seen_in_a_hook:
        return None
    if call.validator is None:
        return "its rules cannot be read from the source"
    # A logbook without rules has no hooks.
    return "the hook that it runs in is not known" if call.validator.registry else None


def _what_is_unknown(call: LogCall) -> str | None:
    for option in ("on_step", "on_epoch"):
        if not is_constant(call.option(option)):
            return f"the value of `{option}` is not known"
    has_one_verdict = len({(levels, fault is None) for levels, fault in call.verdicts}) == 1
    return None if has_one_verdict else f"the stage that `{call.hook}` runs in is not known"
