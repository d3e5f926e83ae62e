"""A file for each code, or for a few that one judge gives. They judge facts, and read no source."""

from collections.abc import Iterator

from hooklog._check.codes import (
    hl004_dead_hook,
    hl005_clashing_options,
    hl008_lone_sync,
    hl009_hook_signature,
    hl010_bad_arguments,
    levels,
)
from hooklog._check.facts import Facts
from hooklog._check.finding import CheckFinding, Skip


def judge(facts: Facts) -> Iterator[CheckFinding | Skip]:
    """The faults of classes and calls, and what could not be judged."""
    yield from hl004_dead_hook.check(facts)
    yield from hl009_hook_signature.check(facts)
    yield from levels.check(facts)
    yield from hl005_clashing_options.check(facts)
    yield from hl008_lone_sync.check(facts)
    yield from hl010_bad_arguments.check(facts)
