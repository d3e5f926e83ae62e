"""The kit for writing an adapter. docs/writing-an-adapter.md shows it at work."""

from hooklog._core.extras import require
from hooklog._core.levels import key_names
from hooklog._core.monitors import MonitorError
from hooklog._core.reporter import OnViolation, Reporter
from hooklog._core.rule import Hook, hook_name
from hooklog._core.text import printable
from hooklog._logbook.adapter import AdapterLogbook
from hooklog._logbook.series_names import SeriesNames
from hooklog._logbook.values import check_value

__all__ = [
    "AdapterLogbook",
    "Hook",
    "MonitorError",
    "OnViolation",
    "Reporter",
    "SeriesNames",
    "check_value",
    "hook_name",
    "key_names",
    "printable",
    "require",
]
