"""HL011: a `hooklog: ignore` comment that is malformed, names no code, or silences nothing."""

from collections.abc import Iterator

from hooklog._check.finding import CODES, Finding
from hooklog._check.ignores import Ignore

_OF_PREFLIGHT = ("HL012",)  # only live objects show these


def check(comment: Ignore, is_judged: bool) -> Iterator[Finding]:
    """The faults of a comment, once all findings were held against it.

    Unless its code `is_judged`, it may be there for Preflight, which sees more.
    """
    if comment.codes is None:
        yield _finding(
            comment,
            "This comment is not understood, so it silences nothing.",
            "Write `# hooklog: ignore[HL001]`, or `# hooklog: ignore` for all codes.",
        )
        return
    for code in comment.codes:
        yield from _check_code(comment, code, is_judged) if code not in _OF_PREFLIGHT else ()
    if is_judged and not comment.codes and not comment.used:
        yield _finding(comment, "There is no finding here to ignore.", "Remove the comment.")


def _check_code(comment: Ignore, code: str, is_judged: bool) -> Iterator[Finding]:
    if code not in CODES:
        fix = f"Name a code from HL001 to {CODES[-2]}, or remove it."
        yield _finding(comment, f"There is no code `{code}`.", fix)
    elif is_judged and code not in comment.used:
        message = f"There is no {code} here to ignore."
        yield _finding(comment, message, f"Remove {code} from the comment, or delete the comment.")


def _finding(comment: Ignore, message: str, fix: str) -> Finding:
    return Finding("HL011", comment.place, message, fix)
