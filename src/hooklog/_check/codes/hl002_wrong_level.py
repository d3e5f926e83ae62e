"""HL002: an option that the hook does not allow."""

from collections.abc import Iterator

from hooklog._check.codes.calls import report
from hooklog._check.facts import Facts
from hooklog._check.finding import Finding, Skip
from hooklog._core.errors import LevelNotAllowedError, message_and_fix


def check(facts: Facts) -> Iterator[Finding | Skip]:
    """The calls whose `on_step` or `on_epoch` the validator refuses."""
    for call in facts.calls:
        if isinstance(error := call.fault, LevelNotAllowedError):
            yield from report("HL002", message_and_fix(error), call, facts)
