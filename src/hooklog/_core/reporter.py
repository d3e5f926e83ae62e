"""Raising a fault, or warning of it at the user's own line."""

import sys
import warnings
from collections.abc import Hashable, Iterable
from types import FrameType
from typing import Literal

from hooklog._core.errors import HookLogError, HookLogWarning, RuleError

OnViolation = Literal["raise", "warn"]


class Reporter:
    """Raises faults or, in warn mode, warns of each one once for each line of the user's code.

    Args:
        on_violation: `"raise"` or `"warn"`.
        stacklevel: 1 points a warning at the first caller outside hooklog, 2 at its caller.
        packages: Top-level packages, such as a framework, that a warning skips on its way to
            the user's line.

    Raises:
        RuleError: `on_violation` is neither of the two, or `stacklevel` is not an integer.
    """

    def __init__(
        self,
        on_violation: OnViolation = "raise",
        *,
        stacklevel: int = 1,
        packages: Iterable[str] = (),
    ) -> None:
        self.on_violation = on_violation
        self.stacklevel = stacklevel
        self.packages = {"hooklog", "contextlib", *packages}
        self._seen: set[Hashable] = set()

    def __setattr__(self, name: str, value: object) -> None:
        if name == "on_violation" and not (isinstance(value, str) and value in ("raise", "warn")):
            raise RuleError(f'on_violation must be "raise" or "warn", got {value!r:.60}.')
        if name == "stacklevel" and not isinstance(value, int):
            raise RuleError(f"stacklevel must be an integer, got {value!r:.60}.")
        super().__setattr__(name, value)

    def report(self, error: HookLogError, outcome: str) -> None:
        """Raise `error`. In warn mode, warn of it and of the `outcome`: what happens instead."""
        if self.on_violation == "raise":
            raise error
        # The message may show the offending value, which can differ at each call.
        fault = (type(error), *(vars(error).get(fact) for fact in ("hook", "option", "key")))
        self.warn(f"{error}\n{outcome}", repr(fault))

    def warn(self, message: str, fault: Hashable = None) -> None:
        """Give a `HookLogWarning`, unless this line of the user's code has had it already.

        Args:
            message: The text.
            fault: What tells this fault from others, if the text varies from call to call.
        """
        site, level = self.call_site()
        if (site, fault or message) not in self._seen:
            warnings.warn(message, HookLogWarning, stacklevel=level)
            self._seen.add((site, fault or message))

    def warn_once(self, message: str, fault: Hashable = None) -> None:
        """Like `warn`, but once in all, whichever line of the user's code has the fault."""
        if (fault or message) not in self._seen:
            self.warn(message, fault)
            self._seen.add(fault or message)

    def call_site(self) -> tuple[str, int]:
        """Return the user's `file:line`, and its stack level as this method's caller sees it."""
        frame, level = self.user_frame()
        return f"{frame.f_code.co_filename}:{frame.f_lineno}", level - 1

    def user_frame(self) -> tuple[FrameType, int]:
        """Return the user's frame, and its stack level as this method's caller sees it."""
        frame = sys._getframe(1)
        level = 1
        users_frames = 0
        while frame.f_back is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_guarded_log = frame.f_back.f_code.co_name == "guarded_log"  # it passes the call on
            if package not in self.packages and not is_guarded_log:
                users_frames += 1
            if users_frames >= self.stacklevel:
                break
            frame = frame.f_back
            level += 1
        return frame, level
