"""Calls of hooklog's own API in the checked code, which make registries, logbooks and epochs.

Where all arguments are plain data, the real constructor is called with them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hooklog._check.evaluator import values
from hooklog._check.evaluator.values import UNKNOWN, Arguments, LogbookValue, RegistryValue, Value
from hooklog._check.frameworks import LOGBOOK
from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.rule import SHAPES, Rule
from hooklog._core.stage import Stage

LOGBOOK_CLASS = values.External("hooklog.Logbook")
LOGBOOK_METHODS = ("begin_epoch", "derive", "epoch", "monitor", "steps", "timer")

_MAKERS: dict[str, Callable[..., object]] = {
    "Registry": Registry,
    "Registry.preset": Registry.preset,
    "Registry.from_stages": Registry.from_stages,
    "Rule": Rule,
    "Stage": Stage,
    "Validator": lambda registry, **_: registry,  # it stands for its registry
    **{f"Rule.{shape.__name__}": shape for shape in SHAPES.values()},
}
_ADAPTERS = ("accelerate.attach", "fabric.attach", "ignite.attach", "keras.HookLog")
_BAD_ARGUMENTS = (HookLogError, ValueError, TypeError)


def call(name: str, given: Arguments, path: str) -> Value:
    """The result of `hooklog.<name>` in the file at `path`."""
    if name == "Logbook":
        return _logbook(given.get(0, "rules", None), None)
    if name.removeprefix("adapters.") in _ADAPTERS:
        return _logbook(given.get(None, "registry", None), name.split(".")[1])
    if name in ("Logbook.epoch", "Logbook.begin_epoch", "Logbook.steps"):
        position = 2 if name == "Logbook.steps" else 1
        return values.EpochValue(values.known_text(given.get(position, "stage", "train")))
    makers = _MAKERS | {"Registry.load": lambda file: Registry.load(Path(path).parent / file)}
    try:
        made = _really_call(makers[name], given) if name in makers else None
    except _BAD_ARGUMENTS:
        made = None
    if name.startswith(("Registry", "Validator")):
        return RegistryValue(made if isinstance(made, Registry) else None)
    return made or UNKNOWN


def register(registry: Value, given: Arguments, is_certain: bool) -> None:
    """Do `registry.register(...)`. A call that is unknown in any way makes the rules unknown."""
    if type(registry) is not RegistryValue:
        return
    try:
        _really_call(_plain(registry).register, given.then(Arguments(named={"replace": True})))
    except _BAD_ARGUMENTS:
        is_certain = False
    if not is_certain:
        registry.rules = None


def logbook_attribute(book: LogbookValue, name: str) -> Value:
    """`book.name`. A logbook also stands for its validator, and for Keras's `HookLog`."""
    if name in LOGBOOK.log:
        return values.bound(LOGBOOK.log[name], book)
    if name in LOGBOOK_METHODS:
        return values.bound(values.External(f"{LOGBOOK_CLASS.name}.{name}"), book)
    return {"registry": book.registry, "logbook": book, "validator": book}.get(name, UNKNOWN)


def _logbook(rules: Value, preset: str | None) -> LogbookValue:
    if rules is None:
        rules = RegistryValue(Registry.preset(preset) if preset else Registry())
    if type(rules) is not RegistryValue:
        rules = RegistryValue()
    return LogbookValue(rules, is_made_here=True)


def _really_call(function: Callable[..., object], given: Arguments) -> object:
    """Raises ValueError if an argument is unknown, and whatever `function` raises."""
    named = values.DictValue(dict(given.named), given.complete)
    return function(*_plain(given.positional), **_plain(named))


def _plain(value: Value) -> Any:
    """`value` as a real object. Raises ValueError if a part of it is unknown."""
    if values.is_constant(value) or isinstance(value, Rule | Stage):
        return value
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if type(value) is values.DictValue and value.exact:
        return {key: _plain(item) for key, item in value.items.items()}
    if type(value) is RegistryValue and value.rules is not None:
        return value.rules
    raise ValueError(value)
