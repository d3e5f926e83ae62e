"""HL010: a logging call that the framework refuses for its arguments."""

from collections.abc import Iterator

from hooklog._check.codes.calls import finding, may_raise
from hooklog._check.evaluator.values import HOLE, DictValue, External, Function, Pattern
from hooklog._check.facts import Facts, LogCall
from hooklog._check.finding import Finding
from hooklog._check.frameworks import ClassKind
from hooklog._core.errors import UnknownHookError, message_and_fix
from hooklog._core.text import did_you_mean

_Text = tuple[str, str] | None  # the message and the fix


def check(facts: Facts) -> Iterator[Finding]:
    """The first fault of each call's arguments, where the method's signature is known."""
    for call in filter(_has_known_signature, facts.calls):
        tests = [_no_value, _text_value, _unknown_hook, _unknown_reduction]
        if call.validator is None or call.framework.is_current(call.validator.registry):
            tests += [_dict_value, _unknown_option]
        if text := next(filter(None, (test(call) for test in tests)), None):
            yield finding("HL010", *text, call)


def _has_known_signature(call: LogCall) -> bool:
    is_frameworks = bool(call.framework.reductions.option) and not call.overridable
    return is_frameworks and call.caller is not ClassKind.DATA_MODULE and may_raise(call)


def _no_value(call: LogCall) -> _Text:
    if call.method.takes_dict or not call.complete:
        return None
    name, value = call.method.positional[:2]
    if value in call.arguments:
        return None
    if type(call.option(name)) is DictValue:
        return "log() is given a dict in place of a name and a value.", "Call log_dict() instead."
    return (
        "log() is given no value: it takes a name and a number.",
        "Pass the number as the second argument. To write a message, use print() or `logging`.",
    )


def _text_value(call: LogCall) -> _Text:
    if not isinstance(call.value, str | Pattern):
        return None
    return (
        f"The value of {_key(call)} is text, and only numbers can be logged.",
        "Log a number, or give the text straight to your tracker.",
    )


def _dict_value(call: LogCall) -> _Text:
    if type(call.value) is not DictValue:
        return None
    return (
        f"The value of {_key(call)} is a dict, and only numbers can be logged.",
        "Log its items with log_dict(), each under a key of its own.",
    )


def _key(call: LogCall) -> str:
    return "this call" if HOLE in call.key else f"`{call.key}`"


def _unknown_hook(call: LogCall) -> _Text:
    return message_and_fix(call.fault) if isinstance(call.fault, UnknownHookError) else None


def _unknown_option(call: LogCall) -> _Text:
    known = [*call.method.positional, *call.method.keywords]
    name = next((name for name in call.arguments if name not in known), None)
    if name is None:
        return None
    method = call.path[-1].name
    if name.isdigit():
        return f"{method}() is given too many positional arguments.", "Pass the options by name."
    options = known[1 if call.method.takes_dict else 2 :]
    return (
        f"{method}() has no option `{name}`.{did_you_mean(name, options)}",
        f"Remove it, or use one of {', '.join(options)}.",
    )


def _unknown_reduction(call: LogCall) -> _Text:
    reductions = call.framework.reductions
    given = call.option(reductions.option)
    if not isinstance(given, str | External | Function):
        return None
    name = given if isinstance(given, str) else given.name
    if reductions.canonical(name) in reductions.names:
        return None
    return (
        f"{call.framework.title} has no reduction `{name}` for `{reductions.option}`.",
        f"Pass one of {', '.join(map(repr, reductions.names))}, or log a metric object.",
    )
