"""Warnings that point at the user's own line."""

import sys
import warnings
from collections.abc import Hashable
from types import FrameType

from hooklog._core.errors import HookLogWarning


class Warner:
    """Warns once for each call site and fault."""

    def __init__(self, stacklevel: int = 1) -> None:
        self.stacklevel = stacklevel
        # An adapter adds its framework, which may stand between the user and us.
        self.packages = {"hooklog", "contextlib"}
        self._seen: set[Hashable] = set()

    def __call__(self, message: str, fault: Hashable = None) -> None:
        """`fault` tells faults apart where the message varies from call to call."""
        site, level = self.call_site()
        if (site, fault or message) not in self._seen:
            warnings.warn(message, HookLogWarning, stacklevel=level)
            self._seen.add((site, fault or message))

    def call_site(self) -> tuple[str, int]:
        """The user's file and line, and its stack level as the caller of this method sees it."""
        frame, level, remaining = sys._getframe(1), 1, self.stacklevel
        while frame.f_back is not None:
            remaining -= not self._relays(frame, frame.f_back)
            if remaining <= 0:
                break
            frame, level = frame.f_back, level + 1
        return f"{frame.f_code.co_filename}:{frame.f_lineno}", level

    def _relays(self, frame: FrameType, caller: FrameType) -> bool:
        """Whether `frame` only passes the call on: it is ours, or a `log` that @guard wrapped."""
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return package in self.packages or caller.f_code.co_name == "guarded_log"
