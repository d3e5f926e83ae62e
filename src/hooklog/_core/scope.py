"""Which hook is running on each thread."""

import threading
import weakref
from collections.abc import Mapping, Sequence

from hooklog._core.tracker import OpenEpoch, StageTracker

# How a hook's verdicts are found: by its name, or with its stage if its rule depends on that.
VerdictKey = str | tuple[str, str] | None


class Scope:
    """A context in which one hook is the current one."""

    __slots__ = ("_running", "key", "name")

    def __init__(self, running: "RunningHooks", name: str | None) -> None:
        self._running = running
        self.name = name
        self.key: VerdictKey = name

    def resume(self) -> None:
        """Make this hook the current one."""
        self._running.stack.append(self)

    def suspend(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        """Take this hook, and no other, off the stack."""
        stack = self._running.stack
        if stack[-1] is self:
            stack.pop()
        else:
            self._running.remove(self)

    __enter__ = resume
    __exit__ = suspend

    def stage(self) -> str | None:
        return None


class StageScope(Scope):
    """A scope that also moves the loop on, when it is entered and left."""

    __slots__ = ("_entered", "_told", "_trackers", "_verdicts")
    name: str

    def __init__(
        self,
        running: "RunningHooks",
        name: str,
        stage: str | None,
        trackers: Sequence[StageTracker],
        verdicts: Mapping[object, object],
    ) -> None:
        super().__init__(running, name)
        self._told, self._trackers, self._verdicts = stage, trackers, verdicts
        self._entered: list[tuple[StageTracker, OpenEpoch | None]] = []

    def __enter__(self) -> None:
        self._entered = [(each, each.enter(self.name, self._told)) for each in self._trackers]
        stage = self.stage()
        if stage is not None and (self.name, stage) in self._verdicts:
            self.key = (self.name, stage)
        self.resume()

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self.suspend()
        for tracker, epoch in self._entered:
            tracker.leave(self.name, epoch, failed=kind is not None)

    def stage(self) -> str | None:
        epoch = self._entered[-1][1]
        return None if epoch is None else epoch.stage


class _ThreadStack:
    """A thread's stack as the other threads see it. It goes when the thread ends."""

    def __init__(self, stack: list[Scope]) -> None:
        self.stack = stack
        self.thread = threading.get_ident()


class RunningHooks(threading.local):
    """Each thread's open hooks, innermost last. Not a ContextVar, which torch.compile cannot trace.

    Args:
        everyone: An empty list, which all threads share.
    """

    def __init__(self, everyone: "list[weakref.ref[_ThreadStack]]") -> None:
        self.stack = [Scope(None, None)]  # type: ignore[arg-type]
        self._own = _ThreadStack(self.stack)
        self._everyone = everyone
        everyone.append(weakref.ref(self._own, everyone.remove))

    def in_force(self) -> tuple[Scope, int | None]:
        """Return the scope that a call belongs to and, if it is borrowed, the thread that has it.

        Autograd and DataParallel run a hook's code on threads of their own. So a thread outside
        any hook borrows that of the training thread, which is the oldest one inside a hook. The
        first thread of all works for no other, and never borrows.
        """
        if len(self.stack) > 1:
            return self.stack[-1], None
        threads = self._threads()
        if threads[0] is not self._own:
            for other in threads:
                if (scope := other.stack[-1]).name is not None:
                    return scope, other.thread
        return self.stack[0], None

    def remove(self, scope: Scope) -> None:
        """Remove a scope that is left out of order, or on another thread than it was entered."""
        for other in (self._own, *self._threads()):
            if scope in other.stack:
                other.stack.remove(scope)
                return

    def _threads(self) -> list[_ThreadStack]:
        return [thread for ref in self._everyone.copy() if (thread := ref()) is not None]
