"""HL010: a logging call that Lightning or a logbook refuses for its arguments."""

from collections.abc import Iterator

from hooklog._check.evaluator.values import HOLE, DictValue, External, Function, Pattern
from hooklog._check.facts import Facts, LogCall
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, ClassKind, is_lightning_1
from hooklog._core.errors import UnknownHookError, message_and_fix
from hooklog._core.text import did_you_mean


def check(facts: Facts) -> Iterator[CheckFinding]:
    """The first fault of each call's arguments, where the method's signature is known."""
    for call in facts.calls:
        is_judged = _has_known_signature(call) and call.may_raise
        if is_judged and (fault := _bad_value(call) or _bad_option(call)):
            yield call.finding("HL010", *fault)


def _has_known_signature(call: LogCall) -> bool:
    if call.cls and (call.cls.has_unknown_base or call.cls.kind is ClassKind.DATA_MODULE):
        return False
    return call.framework is LOGBOOK or (call.framework is LIGHTNING and call.hook is not None)


def _bad_value(call: LogCall) -> tuple[str, str] | None:
    """The message and the fix, if the value is missing or no number."""
    if not call.method.takes_dict and call.complete and "value" not in call.arguments:
        if type(call.option("name")) is DictValue:
            return (
                "log() is given a dict in place of a name and a value.",
                "Call log_dict() instead.",
            )
        return (
            "log() is given no value: it takes a name and a number.",
            "Pass the number as the second argument. To write a message, use print() or `logging`.",
        )
    key = "this call" if HOLE in call.key else f"`{call.key}`"
    if isinstance(call.value, str | Pattern):
        return (
            f"The value of {key} is text, and only numbers can be logged.",
            "Log a number, or give the text straight to your tracker.",
        )
    if type(call.value) is DictValue and not _is_of_lightning_1(call):
        return (
            f"The value of {key} is a dict, and only numbers can be logged.",
            "Log its items with log_dict(), each under a key of its own.",
        )
    return None


def _bad_option(call: LogCall) -> tuple[str, str] | None:
    """The message and the fix, if a hook, a reduction or an option is unknown."""
    method, reductions = call.method, call.framework.reductions
    if isinstance(call.fault, UnknownHookError):
        return message_and_fix(call.fault)
    reduction = call.option(reductions.option)
    if isinstance(reduction, External | Function):
        reduction = reduction.name
    if isinstance(reduction, str) and reductions.canonical(reduction) not in reductions.names:
        return (
            f"{call.framework.title} has no reduction `{reduction}` for `{reductions.option}`.",
            f"Pass one of {', '.join(map(repr, reductions.names))}, or log a metric object.",
        )
    known = [*method.positional, *method.keywords]
    unknown = next((name for name in call.arguments if name not in known), None)
    if unknown is None or _is_of_lightning_1(call):
        return None
    called = call.path[-1].name
    if unknown.isdigit():
        return f"{called}() is given too many positional arguments.", "Pass the options by name."
    options = known[1:] if method.takes_dict else known[2:]
    return (
        f"{called}() has no option `{unknown}`.{did_you_mean(unknown, options)}",
        f"Remove it, or use one of {', '.join(options)}.",
    )


def _is_of_lightning_1(call: LogCall) -> bool:
    """Whether the call is for a release that took dicts, and other options."""
    return call.validator is not None and is_lightning_1(call.validator.registry)
