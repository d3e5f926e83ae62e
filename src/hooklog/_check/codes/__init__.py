"""One file for each code. Each judges facts, and reads no source."""

from collections.abc import Iterator

from hooklog._check.codes import (
    hl001_forbidden_hook,
    hl002_wrong_level,
    hl003_no_level,
    hl004_dead_hook,
    hl005_clashing_options,
    hl008_lone_sync,
    hl009_hook_signature,
    hl010_bad_arguments,
)
from hooklog._check.codes.calls import unjudged
from hooklog._check.facts import Facts
from hooklog._check.finding import Finding, Skip

_OF_CLASSES_AND_CALLS = (
    hl004_dead_hook,
    hl009_hook_signature,
    hl001_forbidden_hook,
    hl002_wrong_level,
    hl003_no_level,
    hl005_clashing_options,
    hl008_lone_sync,
    hl010_bad_arguments,
)


def judge(facts: Facts) -> Iterator[Finding | Skip]:
    """The faults of the classes and the calls, and what could not be judged.

    HL000, HL006, HL007 and HL011 are about files, monitors and comments, and are called on those.
    """
    for code in _OF_CLASSES_AND_CALLS:
        yield from code.check(facts)
    yield from unjudged(facts)
