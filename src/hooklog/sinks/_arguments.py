"""The error for a bad argument to a sink."""

from hooklog import InvalidLogError
from hooklog.integration import printable


def bad_argument(option: str, wanted: str, given: object, fix: str) -> InvalidLogError:
    shown = printable(f"{given!r:.80}")
    return InvalidLogError(None, option, f"`{option}` must be {wanted}, got {shown}.\n{fix}")
