"""HL001: logging in a hook that may not log."""

from collections.abc import Iterator

from hooklog._check.codes.calls import report
from hooklog._check.facts import Facts
from hooklog._check.finding import Finding, Skip
from hooklog._check.frameworks import ClassKind
from hooklog._core.errors import LoggingForbiddenError, message_and_fix


def check(facts: Facts) -> Iterator[Finding | Skip]:
    """The calls that the validator forbids, and all calls of a data module."""
    for call in facts.calls:
        if call.caller is ClassKind.DATA_MODULE and call.hook:
            message = f"log() is not allowed in `{call.hook}`: a data module cannot log."
            fix = "Log it in a hook of the model, or of a callback, instead."
            yield from report("HL001", (message, fix), call, facts)
        elif isinstance(error := call.fault, LoggingForbiddenError):
            yield from report("HL001", message_and_fix(error), call, facts)
