"""The old home of `MonitorError`, until the adapters have moved."""

from hooklog.integration import MonitorError

__all__ = ["MonitorError"]
