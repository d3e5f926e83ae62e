"""Rules for what may be logged in each training hook, and the tools that enforce them."""

import typing as _typing

from hooklog._core.errors import (
    HookLogError,
    HookLogWarning,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    RuleError,
    UnknownHookError,
)

__all__ = [
    "HookLogError",
    "HookLogWarning",
    "InvalidLogError",
    "KeyConflictError",
    "LevelNotAllowedError",
    "Levels",
    "Logbook",
    "LogbookStateError",
    "LoggingForbiddenError",
    "MissingExtraError",
    "Monitor",
    "NoActiveHookError",
    "PreflightError",
    "Reading",
    "Record",
    "Reduce",
    "Registry",
    "Rule",
    "RuleError",
    "Sink",
    "Stage",
    "UnknownHookError",
    "UnknownKeyError",
    "Validator",
    "guard",
    "preflight",
]

if _typing.TYPE_CHECKING:
    from hooklog._core.extras import MissingExtraError
    from hooklog._core.guard import guard
    from hooklog._core.levels import Levels
    from hooklog._core.registry import Registry
    from hooklog._core.rule import Rule
    from hooklog._core.stage import Stage
    from hooklog._core.validator import Validator
    from hooklog._logbook.book import Logbook
    from hooklog._logbook.deliver.monitor import Monitor
    from hooklog._logbook.errors import (
        InvalidLogError,
        KeyConflictError,
        LogbookStateError,
        UnknownKeyError,
    )
    from hooklog._logbook.hold.exact import Reduce
    from hooklog._logbook.record import Reading, Record, Sink
    from hooklog._preflight import PreflightError, preflight
else:
    # Loaded on first use: the validator does not pay for the logbook, and the pytest plugin,
    # which every test suite in the environment imports, does not pay for pydantic.
    _HOMES = {
        "_core.extras": ["MissingExtraError"],
        "_core.guard": ["guard"],
        "_core.levels": ["Levels"],
        "_core.registry": ["Registry"],
        "_core.rule": ["Rule"],
        "_core.stage": ["Stage"],
        "_core.validator": ["Validator"],
        "_logbook.book": ["Logbook"],
        "_logbook.errors": [
            "InvalidLogError",
            "KeyConflictError",
            "LogbookStateError",
            "UnknownKeyError",
        ],
        "_logbook.hold.exact": ["Reduce"],
        "_logbook.deliver.monitor": ["Monitor"],
        "_logbook.record": ["Reading", "Record", "Sink"],
        "_preflight": ["PreflightError", "preflight"],
    }

    def __getattr__(name):
        from importlib import import_module

        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"hooklog.{home}"), name))
        raise AttributeError(f"module 'hooklog' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
