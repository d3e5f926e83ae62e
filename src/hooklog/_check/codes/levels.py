"""HL001, HL002 and HL003: what the validator says of each call, as far as the source can tell."""

from collections.abc import Iterator

from hooklog._check.evaluator.values import is_constant
from hooklog._check.facts import BranchKind, Facts, LogCall
from hooklog._check.finding import CheckFinding, Place, Skip
from hooklog._check.frameworks import ClassKind
from hooklog._core.errors import LevelNotAllowedError, LoggingForbiddenError, message_and_fix
from hooklog._core.levels import NOWHERE
from hooklog._core.validator import Validator


def check(facts: Facts) -> Iterator[CheckFinding | Skip]:
    """The calls that their hook refuses, and those whose verdict depends on something unknown."""
    judged = [call for call in facts.calls if call.verdicts]
    in_a_hook = {place for call in judged for place in (call.place, call.origin)}
    legal_somewhere = {call.place for call in judged if not call.fault}
    for call in facts.calls:
        finding = _refusal(call)
        if finding and call.condition is not BranchKind.CAUGHT:
            doubt = _why_it_may_not_run(call, legal_somewhere)
            yield Skip("call", call.place, doubt) if doubt else finding
        if (call.verdicts or call.place not in in_a_hook) and (unknown := _what_is_unknown(call)):
            yield Skip("call", call.place, unknown)


def _why_it_may_not_run(call: LogCall, legal_somewhere: set[Place]) -> str | None:
    """Why a faulty call is not reported, if a condition may be there to keep it from its hook."""
    if call.condition is BranchKind.IN_LOG:
        return "it is faulty, but the overridden `log` may drop it"
    is_shared = call.place in legal_somewhere or any(it.name == "forward" for it in call.path)
    if call.condition is BranchKind.IN_HELPER and is_shared:
        return f"it is faulty in `{call.hook}`, but a condition may keep it from running there"
    return None


def _refusal(call: LogCall) -> CheckFinding | None:
    """The finding for a call that raises if it runs."""
    if call.cls and call.cls.kind is ClassKind.DATA_MODULE and call.hook:
        message = f"log() is not allowed in `{call.hook}`: a data module cannot log."
        return call.finding("HL001", message, "Log it in a hook of the model or of a callback.")
    if isinstance(call.fault, LoggingForbiddenError):
        return call.finding("HL001", *message_and_fix(call.fault))
    if isinstance(call.fault, LevelNotAllowedError):
        return call.finding("HL002", *message_and_fix(call.fault))
    if call.validator and call.levels == NOWHERE:
        return _goes_nowhere(call, call.validator)
    return None


def _goes_nowhere(call: LogCall, validator: Validator) -> CheckFinding:
    left_out = [option for option in ("on_step", "on_epoch") if call.option(option) is None]
    why = f" (`{left_out[0]}` is False by default in this hook)" if left_out else ""
    ways = [
        f"{option}=True"
        for option in left_out or ("on_epoch", "on_step")
        if validator.judge(call.hook, **{option: True}, stage=call.stage)[1] is None
    ]
    return call.finding(
        "HL003",
        f"log() has both levels off in `{call.hook}`{why}, so the value goes nowhere.",
        f"Pass {' or '.join(ways)}." if ways else "Turn a level on, or remove the call.",
    )


def _what_is_unknown(call: LogCall) -> str | None:
    """Why a call cannot be judged, if it cannot."""
    if call.validator is None:
        return "its rules cannot be read from the source"
    if not call.verdicts:
        # A logbook without rules has no hooks.
        return "the hook that it runs in is not known" if call.validator.registry else None
    if call.fault or all(fault is None and any(levels) for levels, fault in call.verdicts):
        return None
    for option in ("on_step", "on_epoch"):
        if not is_constant(call.option(option)):
            return f"the value of `{option}` is not known"
    if len({(levels, fault is None) for levels, fault in call.verdicts}) > 1:
        return f"the stage that `{call.hook}` runs in is not known"
    return None
