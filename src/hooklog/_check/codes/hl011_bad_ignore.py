"""HL011: a `hooklog: ignore` comment that is malformed, names no code, or silences nothing."""

from collections.abc import Iterator

from hooklog._check.finding import CODES, Finding
from hooklog._check.ignores import Ignore


def check(comment: Ignore, is_judged: bool, at_monitor: bool) -> Iterator[Finding]:
    """The faults of a comment, once all findings were held against it.

    Unless its file `is_judged`, it may be there for Preflight, which sees more. Only Preflight
    reports HL012, and it reports the codes of monitors at calls and reads too.
    """
    if comment.codes is None:
        yield _finding(
            comment,
            "This comment is not understood, so it silences nothing.",
            "Write `# hooklog: ignore[HL001]`, or `# hooklog: ignore` for all codes.",
        )
        return
    of_preflight = ("HL012",) if at_monitor else ("HL006", "HL007", "HL012")
    for code in comment.codes:
        if code not in CODES:
            fix = f"Name a code from HL001 to {CODES[-1]}, or remove it."
            yield _finding(comment, f"There is no code `{code}`.", fix)
        elif is_judged and code not in comment.used and code not in of_preflight:
            fix = f"Remove {code} from the comment, or delete the comment."
            yield _finding(comment, f"There is no {code} here to ignore.", fix)
    if is_judged and not comment.codes and not comment.used:
        yield _finding(comment, "There is no finding here to ignore.", "Remove the comment.")


def _finding(comment: Ignore, message: str, fix: str) -> Finding:
    return Finding("HL011", comment.place, message, fix)
