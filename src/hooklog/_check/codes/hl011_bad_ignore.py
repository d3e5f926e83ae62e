"""HL011: a `hooklog: ignore` comment that is malformed, names no code, or silences nothing."""

from collections.abc import Iterable, Iterator

from hooklog._check.finding import CODES, CheckFinding
from hooklog._check.ignores import Ignore, Ignores
from hooklog._check.keys import SourceMonitor


def check(
    ignores: Ignores, unjudged: set[str], monitors: Iterable[SourceMonitor]
) -> Iterator[CheckFinding]:
    """The faults of the comments, once all findings were held against them.

    Preflight sees more, so a comment may be there for it: in a file that is partly `unjudged`, for
    HL012, and for the codes of monitors at calls and reads.
    """
    monitor_lines = set()
    for monitor in monitors:
        _, place, last_line = monitor.link
        monitor_lines |= {(place.path, line) for line in range(place.line, last_line + 1)}
    for comment in ignores:
        place = comment.place
        is_at_monitor = (place.path, place.line) in monitor_lines
        of_preflight = ["HL012"] if is_at_monitor else ["HL006", "HL007", "HL012"]
        for message, fix in _faults(comment, place.path not in unjudged, of_preflight):
            yield CheckFinding("HL011", place, message, fix)


def _faults(comment: Ignore, is_judged: bool, of_preflight: list[str]) -> Iterator[tuple[str, str]]:
    if comment.codes is None:
        fix = "Write `# hooklog: ignore[HL001]`, or `# hooklog: ignore` for all codes."
        yield "This comment is not understood, so it silences nothing.", fix
        return
    for code in comment.codes:
        if code not in CODES:
            fix = f"Name a code from HL001 to {CODES[-1]}, or remove it."
            yield f"There is no code `{code}`.", fix
        elif is_judged and code not in comment.used and code not in of_preflight:
            fix = f"Remove {code} from the comment, or delete the comment."
            yield f"There is no {code} here to ignore.", fix
    if is_judged and not comment.codes and not comment.used:
        yield "There is no finding here to ignore.", "Remove the comment."
