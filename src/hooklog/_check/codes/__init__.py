"""A file for each code, and one for those of monitors. Each judges facts, and reads no source."""

from collections.abc import Iterator, Sequence

from hooklog._check.codes import (
    hl001_forbidden_hook,
    hl002_wrong_level,
    hl003_no_level,
    hl004_dead_hook,
    hl005_clashing_options,
    hl008_lone_sync,
    hl009_hook_signature,
    hl010_bad_arguments,
    monitors,
)
from hooklog._check.codes.calls import unjudged
from hooklog._check.facts import Facts
from hooklog._check.finding import Finding, Skip
from hooklog._check.keys import SourceMonitor


def judge(facts: Facts, watched: Sequence[SourceMonitor] = ()) -> Iterator[Finding | Skip]:
    """The faults of classes, calls and monitors, and what could not be judged.

    HL000 and HL011 are about files and comments, and are called on those.
    """
    of_methods = hl004_dead_hook, hl009_hook_signature
    of_levels = hl001_forbidden_hook, hl002_wrong_level, hl003_no_level
    of_options = hl005_clashing_options, hl008_lone_sync, hl010_bad_arguments
    for code in (*of_methods, *of_levels, *of_options):
        yield from code.check(facts)
    yield from unjudged(facts)
    for monitor in watched:
        yield from monitors.check(monitor)
