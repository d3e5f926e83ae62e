"""Synced values that somebody reads before the logbook has reduced them, as in their own hook.

Each rank posts such a value to the store as it logs it, so one rank alone may read it reduced. To
pair the posts up, all ranks count rounds, which end wherever the logbook takes over, and the calls
of each key within a round.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from hooklog.adapters.lightning._keys import LoggedName
from hooklog.integration import AdapterLogbook, check_value

_PATIENCE_SECONDS = 20
_KEPT = 16  # of a key's posts, since this rank may run ahead of one that reads


class _Post(NamedTuple):
    """One rank's value of a key after a call.

    Attributes:
        round: The number of the round.
        call: The number of the call in its round, from 0.
        span: The step or the round that `value` and `weight` cover.
    """

    round: int
    call: int
    span: str
    value: float
    weight: float


class EarlyValues:
    """Posts this rank's values, and reduces them with the other ranks' for a reader."""

    def __init__(self, book: AdapterLogbook) -> None:
        self._book = book
        self._round = 0
        self._posts: defaultdict[str, deque[_Post]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._reductions: dict[str, dict[str, str]] = {}  # of this round, by level and key
        self._timed_out_keys: set[str] = set()

    def end_round(self) -> None:
        """Leave what has been posted to the logbook. All ranks come here equally often."""
        self._round += 1
        self._reductions = {}

    def post(self, logged: LoggedName, value: Any, weight: float, *, step: int | None) -> None:
        """Post a value of this training `step` or, with None, an epoch value."""
        if step is None:
            level, key, span = "epoch", logged.epoch_key, f"round {self._round}"
        else:
            level, key, span = "step", logged.step_key, f"step {step}"
        number = float(check_value(key, value))
        call = 0
        posts = self._posts[key]
        if posts and posts[-1].round == self._round:
            call = posts[-1].call + 1
        if posts and posts[-1].span == span:
            both = [(posts[-1].value, posts[-1].weight), (number, weight)]
            number = reduce_weighted(logged.reduce_fx, both)
            weight += posts[-1].weight
        posts.append(_Post(self._round, call, span, number, weight))
        self._book.post(key, list(posts))
        self._reductions.setdefault(level, {})[key] = logged.reduce_fx

    def reduced(self, level: str) -> dict[str, float]:
        """Return this round's values of a level, reduced over the ranks that have logged them."""
        values = {}
        for key, reduction in self._reductions.get(level, {}).items():
            if key not in self._timed_out_keys and (posts := self._wait_for_posts(key)):
                pairs = [(post.value, post.weight) for post in posts]
                values[key] = reduce_weighted(reduction, pairs)
        return values

    def _wait_for_posts(self, key: str) -> list[_Post]:
        """Return each rank's post for this rank's latest call, once all have come that far."""
        latest = self._posts[key][-1]
        position = latest.round, latest.call
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            ranks = [[_Post(*fields) for fields in posts or ()] for posts in self._book.posted(key)]
            if all(posts and (posts[-1].round, posts[-1].call) >= position for posts in ranks):
                matches = []
                for posts in ranks:
                    of_round = [post for post in posts if post.round == self._round]
                    matches += [post for post in of_round if post.call <= latest.call][-1:]
                return matches
            time.sleep(0.001)
        self._timed_out_keys.add(key)
        self._book.warn(
            f"callback_metrics was read right after `{key}` was logged, which another rank has not "
            f"done within {_PATIENCE_SECONDS} seconds. Such reads now give this rank's value.\n"
            "Log it on all ranks, or pass rank_zero_only=True."
        )
        return []


def reduce_weighted(reduction: str, pairs: Sequence[tuple[float, float]]) -> float:
    """Return the mean, sum, min or max of values that are each paired with a weight."""
    if reduction != "mean":
        function: Any = {"sum": sum, "min": min, "max": max}[reduction]
        return float(function(value for value, _ in pairs))
    total_weight = sum(weight for _, weight in pairs)
    if not total_weight:
        return math.nan
    return sum(value * weight for value, weight in pairs if weight) / total_weight
