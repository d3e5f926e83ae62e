"""How long values are held, and how long a rank waits for others. All times are seconds."""

import time
from collections.abc import Iterator

# Steps are held until there are this many, or for this long.
HELD_STEPS = 64
HELD = 1.0
IDLE = 0.25  # a rank that ends no step for this long posts those that it holds
SILENCE = 10.0  # after it, a waiting rank says for whom, and step records go on without that one
OWED = 300.0  # in its place, for a rank whose steps are on a device or in an open window
SLOW = 60.0  # after it, a waiting rank also names those that are still in the same epoch
CLOSE = 30.0  # close() waits this long for a rank that has a logbook and sends nothing
DROPPED = 10.0  # with no close(), the first rank waits this long for the others' last steps
GRACE = 2.0  # and this long after an exception
LOOK = 0.1  # a waiting rank looks at the others' statuses this often
LINGER = 1.0  # the first rank waits this long for the others to read its answer


def pauses(ranks: int) -> Iterator[float]:
    """Yield the seconds so far, forever. The pauses in between grow, to spare the store."""
    start = time.monotonic()
    longest = max(0.01, ranks / 10_000)
    while True:
        yield time.monotonic() - start
        time.sleep(min((time.monotonic() - start) / 10, longest))
