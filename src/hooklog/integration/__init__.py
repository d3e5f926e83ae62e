"""The kit for writing an adapter. docs/writing-an-adapter.md shows it at work."""

from hooklog._core.extras import require
from hooklog._core.levels import key_names
from hooklog._core.monitors import (
    Logged,
    Moment,
    MonitorError,
    Obstacle,
    Verdict,
    Watch,
    judge_monitor,
)
from hooklog._core.reporter import OnViolation, Reporter
from hooklog._core.rule import Hook, hook_name
from hooklog._core.text import printable
from hooklog._logbook.values import check_value
from hooklog.integration._carrier import Carrier
from hooklog.integration._logbook import AdapterLogbook
from hooklog.integration._series_names import SeriesNames

__all__ = [
    "AdapterLogbook",
    "Carrier",
    "Hook",
    "Logged",
    "Moment",
    "MonitorError",
    "Obstacle",
    "OnViolation",
    "Reporter",
    "SeriesNames",
    "Verdict",
    "Watch",
    "check_value",
    "hook_name",
    "judge_monitor",
    "key_names",
    "printable",
    "require",
]
