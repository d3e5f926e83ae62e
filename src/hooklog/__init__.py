"""Rules for what may be logged in each training hook, and the tools that enforce them."""

from hooklog._core.errors import (
    HookLogError,
    HookLogWarning,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    RuleError,
    UnknownHookError,
)
from hooklog._core.guard import guard
from hooklog._core.levels import Levels
from hooklog._core.registry import Registry
from hooklog._core.rule import Rule
from hooklog._core.validator import Validator
from hooklog._logbook.record import Reading, Record

__all__ = [
    "HookLogError",
    "HookLogWarning",
    "LevelNotAllowedError",
    "Levels",
    "LoggingForbiddenError",
    "NoActiveHookError",
    "Reading",
    "Record",
    "Registry",
    "Rule",
    "RuleError",
    "UnknownHookError",
    "Validator",
    "guard",
]
