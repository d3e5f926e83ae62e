"""One logbook's keys in torch's store. No call waits for another rank.

post/N        what a rank has sent to the first rank, numbered by the counter `posts`
receipt       how far the first rank has read, and delivered
status/RANK   where a rank stands, for those that wait for it
shared/...    a window or a step, for any rank that wants to read it at once
reply/...     the first rank's answer to a meeting, which `taken/...` counts the readers of
"""

import json
import os
import weakref
from collections import deque
from pathlib import Path
from typing import Any

from hooklog._logbook.errors import LogbookStateError

_LARGEST = 8 * 2**20 - 4096  # a TCP store drops a connection that sends more at once
_ABSENT = b"-"
_POSTS_AT_ONCE = 64  # the store copies an answer several times, and small copies reuse memory


class StoreError(LogbookStateError):
    """The store cannot be reached."""


class Mailbox:
    """The store as one rank of one logbook sees it.

    Attributes:
        timeout: The group's, in seconds.
    """

    def __init__(self, store: Any, prefix: str, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout
        # It holds on to the store, so that the last values arrive after the group has gone.
        self._held = store
        self.find_store = weakref.ref(store)
        self._prefix = prefix
        self._sent: deque[int] = deque()  # the posts that this rank has yet to delete
        self._seen = 0  # the highest number of a post that the first rank knows of
        self._awaited: list[int] = []  # posts that have a number, and are still being written

    def let_go(self) -> None:
        """Let the store end with its group, unless it is used again before that."""
        self._held = None

    def put(self, key: str, content: Any) -> None:
        self._call("set", self._prefix + key, _checked(json.dumps(content).encode()))

    def get(self, key: str) -> Any:
        """Return what `put` was given, or None. The store's own `get` would wait for it."""
        text = self._call("compare_set", self._prefix + key, _ABSENT, _ABSENT)
        return None if text == _ABSENT else json.loads(text)

    def add(self, counter: str, amount: int) -> int:
        return int(self._call("add", self._prefix + counter, amount))

    def delete(self, *keys: str) -> None:
        for key in keys:
            self._call("delete_key", self._prefix + key)

    def send(self, post: bytes) -> None:
        """Leave `post` for the first rank."""
        _checked(post)  # before it has a number, for which the first rank would wait
        number = self.add("posts", 1)
        self._call("set", f"{self._prefix}post/{number}", post)
        self._sent.append(number)

    def delete_sent(self, read: float) -> None:
        """Delete this rank's posts up to number `read`. That spares the first rank the calls."""
        while self._sent and self._sent[0] <= read:
            self.delete(f"post/{self._sent.popleft()}")

    def undeleted(self) -> list[str]:
        return [f"post/{number}" for number in self._sent]

    def collect(self) -> dict[str, bytes]:
        """On the first rank: return the new posts by their keys, each rank's in order."""
        latest = self.add("posts", 0)
        numbers = [*self._awaited, *range(self._seen + 1, latest + 1)]
        if not numbers:
            return {}
        keys = {number: f"{self._prefix}post/{number}" for number in numbers}
        if not self._call("check", list(keys.values())):
            keys = {number: key for number, key in keys.items() if self._call("check", [key])}
        wanted = list(keys.values())
        posts = []
        for start in range(0, len(wanted), _POSTS_AT_ONCE):
            posts += self._call("multi_get", wanted[start : start + _POSTS_AT_ONCE])
        self._seen = latest
        self._awaited = [number for number in numbers if number not in keys]
        return {f"post/{number}": bytes(post) for number, post in zip(keys, posts, strict=True)}

    def read_so_far(self) -> int:
        """On the first rank: return the number up to which it has all posts."""
        return self._awaited[0] - 1 if self._awaited else self._seen

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            self._held = self.find_store()
            if self._held is None:
                raise RuntimeError("the process group has been destroyed")
            return getattr(self._held, method)(*arguments)
        except RuntimeError as error:
            raise StoreError(
                f"Rank {self.rank} cannot reach torch's store, so the process that holds it has "
                "ended or died.\nLook at the first rank's output for the first error."
            ) from error


def _checked(content: bytes) -> bytes:
    if len(content) > _LARGEST:
        raise LogbookStateError(
            f"These values take {len(content) / 2**20:.0f} MB, and torch's store carries 8 MB at "
            "once: about 70,000 keys.\nLog fewer keys, or use several logbooks."
        )
    return content


def this_process() -> tuple[str, int] | None:
    """Return what lets another rank on this machine see whether this process lives."""
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return machine + os.readlink("/proc/self/ns/pid"), os.getpid()
    except OSError:  # not Linux
        return None


def has_died(process: tuple[str, int] | None) -> bool:
    """Return whether `process` was on this machine, and is gone."""
    ours = this_process()
    if process is None or ours is None or process[0] != ours[0]:
        return False
    try:
        state = Path(f"/proc/{process[1]}/stat").read_bytes().rpartition(b") ")[2]
    except OSError:
        return True
    return state.startswith(b"Z")
