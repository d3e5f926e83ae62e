"""Which hook is running on each thread."""

import threading
import weakref
from collections.abc import Mapping, Sequence

from hooklog._core.tracker import OpenEpoch, StageTracker

# How a hook's verdicts are found: by its name, or with its stage if its rule depends on that.
VerdictKey = str | tuple[str, str] | None


class HookScope:
    """A context in which one hook is the current one."""

    __slots__ = ("_running", "key", "name")
    stage: str | None = None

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


class StageScope(HookScope):
    """A scope that also begins and ends steps and epochs, when it is entered and left."""

    __slots__ = ("_entered", "_given_stage", "_trackers", "_verdicts", "stage")
    name: str

    def __init__(
        self,
        running: "RunningHooks",
        name: str,
        stage: str | None,
        trackers: Sequence[StageTracker],
        verdicts: Mapping[object, object],
    ) -> None:
        self._running = running
        self.name = self.key = name
        self._given_stage, self._trackers, self._verdicts = stage, trackers, verdicts

    def __enter__(self) -> None:
        self._entered: list[tuple[StageTracker, OpenEpoch | None]] = []
        for tracker in self._trackers:
            epoch = tracker.enter(self.name, self._given_stage)
            self._entered.append((tracker, epoch))
        self.stage = None if epoch is None else epoch.stage
        if self.stage is not None and (self.name, self.stage) in self._verdicts:
            self.key = (self.name, self.stage)
        self._running.stack.append(self)

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self.suspend()
        for tracker, epoch in self._entered:
            tracker.leave(self.name, epoch, kind is not None)


class _ThreadStack:
    """A thread's stack as the other threads see it. It goes when the thread ends."""

    def __init__(self, stack: list[HookScope]) -> None:
        self.stack = stack
        self.thread = threading.get_ident()


class RunningHooks(threading.local):
    """Each thread's open hooks, innermost last. Not a ContextVar, which torch.compile cannot trace.

    Args:
        everyone: An empty list, which all threads share.
    """

    def __init__(self, everyone: "list[weakref.ref[_ThreadStack]]") -> None:
        no_hook = HookScope(None, None)  # type: ignore[arg-type]
        self.stack = [no_hook]  # never empty, so that the quick paths need no check
        self._own = _ThreadStack(self.stack)
        self._everyone = everyone
        everyone.append(weakref.ref(self._own, everyone.remove))

    def in_force(self) -> tuple[HookScope, int | None]:
        """Return the scope that a call belongs to and, if that is another thread's, its id.

        Autograd and DataParallel run a hook's code on threads of their own. So a thread outside
        any hook uses that of the training thread, which is the oldest thread inside a hook. The
        very first thread works for no other, and uses only its own hooks.
        """
        if len(self.stack) > 1:
            return self.stack[-1], None
        threads = self._threads()
        if threads[0] is not self._own:
            for other in threads:
                if (scope := other.stack[-1]).name is not None:
                    return scope, other.thread
        return self.stack[0], None

    def remove(self, scope: HookScope) -> None:
        """Remove a scope that is left out of order, or on another thread than it was entered."""
        for other in (self._own, *self._threads()):
            if scope in other.stack:
                other.stack.remove(scope)
                return

    def _threads(self) -> list[_ThreadStack]:
        return [thread for ref in self._everyone.copy() if (thread := ref()) is not None]
