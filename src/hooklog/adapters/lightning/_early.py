"""Synced values that somebody reads before the logbook has reduced them, as in their own hook."""

import math
import time
from collections import defaultdict, deque
from typing import Any, NamedTuple

from hooklog.adapters.lightning._keys import LoggedKey
from hooklog.integration import AdapterLogbook, check_value

_PATIENCE_SECONDS = 20
_KEPT = 16  # of a key's posts, since this rank may run ahead of one that reads


class _Post(NamedTuple):
    """What a key has had on one rank in its `span`, after a call. Calls count from 0 in a round."""

    round: int
    call: int
    span: str
    value: float
    weight: float


class EarlyValues:
    """Posts each value by its name as it is logged, so that one rank alone may read it reduced."""

    def __init__(self, book: AdapterLogbook) -> None:
        self._book = book
        self._round = 0
        self._posts: defaultdict[str, deque[_Post]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._open: dict[str, dict[str, str]] = {}  # by level: this round's keys and reductions
        self._given_up: set[str] = set()

    def end_round(self) -> None:
        """The logbook takes over what has been posted. All ranks come here equally often."""
        self._round += 1
        self._open = {}

    def post(self, logged: LoggedKey, value: Any, weight: float, step: int | None) -> None:
        """Post a value of this training `step` or, with None, an epoch value."""
        level = "epoch" if step is None else "step"
        key, span = logged.key(level), f"round {self._round}" if step is None else f"step {step}"
        post = _Post(self._round, 0, span, float(check_value(key, value)), weight)
        posts = self._posts[key]
        if posts and posts[-1].round == self._round:
            post = post._replace(call=posts[-1].call + 1)
        if posts and posts[-1].span == span:
            total = _reduce(logged.reduce_fx, [posts[-1], post])
            post = post._replace(value=total, weight=posts[-1].weight + weight)
        posts.append(post)
        self._book.post(key, list(posts))
        self._open.setdefault(level, {})[key] = logged.reduce_fx

    def reduced(self, level: str) -> dict[str, float]:
        """Return this round's values of a level, reduced over the ranks that have logged them."""
        found = {}
        for key, reduction in self._open.get(level, {}).items():
            if key not in self._given_up and (posts := self._of_all(key)):
                found[key] = _reduce(reduction, posts)
        return found

    def _of_all(self, key: str) -> list[_Post]:
        """Wait until each rank has made this rank's latest call, or has gone past it."""
        start, own = (self._round, 0), self._posts[key][-1][:2]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            ranks = [[_Post(*it) for it in posts or ()] for posts in self._book.posted(key)]
            if all(posts and posts[-1][:2] >= own for posts in ranks):
                due = [[it for it in posts if start <= it[:2] <= own] for posts in ranks]
                return [posts[-1] for posts in due if posts]
            time.sleep(0.001)
        self._given_up.add(key)
        self._book.warn(
            f"callback_metrics was read right after `{key}` was logged, which another rank has not "
            f"done within {_PATIENCE_SECONDS} seconds. Such reads now give this rank's value.\n"
            "Log it on all ranks, or pass rank_zero_only=True."
        )
        return []


def _reduce(reduction: str, posts: list[_Post]) -> float:
    if reduction != "mean":
        function: Any = {"sum": sum, "min": min, "max": max}[reduction]
        return float(function(it.value for it in posts))
    weight = sum(it.weight for it in posts)
    return sum(it.value * it.weight for it in posts if it.weight) / weight if weight else math.nan
