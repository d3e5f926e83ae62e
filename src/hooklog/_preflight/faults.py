"""What the judge says of a live monitor, as findings."""

from collections.abc import Sequence

from hooklog._check.finding import Finding
from hooklog._check.keys import Key
from hooklog._core.monitors import NOT_LOGGED, Obstacle, Verdict

SEEMS_NOT_LOGGED = Obstacle(
    "which nothing seems to log where a monitor can see it", NOT_LOGGED.fix, certain=False
)


def findings_of(verdict: Verdict, keys: Sequence[Key]) -> list[Finding]:
    """The faults of a monitor whose key is one of `keys`.

    A live monitor has no line. If its key does arrive, the fault stands at the call that logs it,
    where a comment can silence it.
    """
    calls = [key.call for key in keys if key.call and verdict.fed_by]
    return [
        Finding.of_monitor(fault, calls[0].path if calls and fault.code != "HL013" else ())
        for fault in verdict.faults
    ]
