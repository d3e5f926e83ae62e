"""Synced values that somebody reads before the logbook has reduced them, as in their own hook."""

import time
from collections import defaultdict, deque
from typing import NamedTuple

from hooklog.adapters.lightning._series import LoggedKey
from hooklog.integration import AdapterLogbook

_PATIENCE_SECONDS = 20
_KEPT = 16  # of a key's posts, since this rank may run ahead of one that reads


class _Post(NamedTuple):
    """A key's value on one rank after a call. Calls are counted within their round."""

    round: int
    call: int
    step: int | None
    value: float
    weight: float


class EarlyValues:
    """Posts each value by its name as it is logged, so that one rank alone may read it reduced."""

    def __init__(self, book: AdapterLogbook) -> None:
        self._book = book
        self._round = 0
        self._posts: defaultdict[str, deque[_Post]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._open: dict[tuple[str, str], LoggedKey] = {}
        self._given_up: set[str] = set()

    def end_round(self) -> None:
        """The logbook takes over what has been posted. All ranks come here equally often."""
        self._round += 1
        self.forget()

    def forget(self) -> None:
        """Show none of the posted values any more, since a batch or another stage begins."""
        self._open = {}

    def post(
        self, key: str, series: LoggedKey, value: float, weight: float, step: int | None
    ) -> None:
        """Post what `key` has had in this training `step` or, for an epoch value, in this round."""
        posts = self._posts[key]
        post = _Post(self._round, 0, step, value, weight)
        if posts:
            last = posts[-1]
            if last.round == self._round:
                post = post._replace(call=last.call + 1)
            if last.step == step and (post.call or step is not None):
                total = _reduce(series, [last, post])
                post = post._replace(value=total, weight=last.weight + weight)
        posts.append(post)
        self._book.post(key, list(posts))
        self._open["epoch" if step is None else "step", key] = series

    def reduced(self, level: str) -> dict[str, float]:
        """Return this round's values of a level, reduced over the ranks that have logged them."""
        found = {}
        for (its_level, key), series in self._open.items():
            if its_level == level and key not in self._given_up and (posts := self._of_all(key)):
                found[key] = _reduce(series, posts)
        return found

    def _of_all(self, key: str) -> list[_Post]:
        """Wait until each rank has made this rank's latest call, or has gone past it."""
        own, deadline = self._posts[key][-1], time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            ranks = [[_Post(*it) for it in posts or ()] for posts in self._book.posted(key)]
            if all(posts and posts[-1][:2] >= own[:2] for posts in ranks):
                due = [
                    [it for it in posts if it.round == own.round and it.call <= own.call]
                    for posts in ranks
                ]
                return [posts[-1] for posts in due if posts]
            time.sleep(0.001)
        self._given_up.add(key)
        self._book.validator.reporter.warn(
            f"callback_metrics was read right after `{key}` was logged, which another rank has not "
            f"done within {_PATIENCE_SECONDS} seconds. Such reads now give this rank's value.\n"
            "Log it on all ranks, or pass rank_zero_only=True."
        )
        return []


def _reduce(series: LoggedKey, posts: list[_Post]) -> float:
    values = [it.value for it in posts]
    if series.reduce_fx == "mean":
        weight = sum(it.weight for it in posts)
        total = sum(it.value * it.weight for it in posts if it.weight)
        return total / weight if weight else float("nan")
    if series.reduce_fx == "sum":
        return sum(values)
    return min(values) if series.reduce_fx == "min" else max(values)
