"""Calls of hooklog's own API in the checked code, which make registries and logbooks.

Where all arguments are plain data, the real constructor is called with them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hooklog._check.evaluator import values
from hooklog._check.evaluator.summary import LOGBOOK_METHODS
from hooklog._check.evaluator.values import DictValue, LogbookValue, RegistryValue, Value
from hooklog._check.frameworks import LOGBOOK
from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.rule import SHAPES, Rule
from hooklog._core.stage import Stage

_MAKERS: dict[str, Callable[..., object]] = {
    # It is given the trainer, and logs nothing with it.
    **dict.fromkeys(("preflight", "_preflight.preflight"), lambda *_, **__: None),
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


def call(name: str, args: list[Value], options: DictValue, path: str) -> Value:
    """The result of `hooklog.<name>` in the file at `path`; MISSING for other functions."""
    if name == "Logbook":
        return _logbook(args[0] if args else options.items.get("rules"), options, None)
    if name.removeprefix("adapters.") in _ADAPTERS:
        return _logbook(options.items.get("registry"), options, name.split(".")[1])
    makers = _MAKERS | {"Registry.load": lambda file: Registry.load(Path(path).parent / file)}
    if name not in makers:
        return values.MISSING
    try:
        made = makers[name](*map(_plain, args), **_plain(options))
    except _BAD_ARGUMENTS:
        made = None
    if name.startswith(("Registry", "Validator")):
        return RegistryValue(made if isinstance(made, Registry) else None)
    return made or values.UNKNOWN


def register(
    registry: RegistryValue, args: list[Value], options: DictValue, is_certain: bool
) -> None:
    """Do `registry.register(...)`. A call that is unknown in any way makes the rules unknown."""
    try:
        _plain(registry).register(*map(_plain, args), **_plain(options) | {"replace": True})
    except _BAD_ARGUMENTS:
        is_certain = False
    if not is_certain:
        registry.rules = None


def logbook_attribute(book: LogbookValue, name: str) -> Value:
    """`book.name`. A logbook also stands for its validator, and for Keras's `HookLog`."""
    if name in LOGBOOK.log:
        return values.Bound(LOGBOOK.log[name], (book,))
    if name in LOGBOOK_METHODS:
        return values.Bound(values.External(f"{values.LOGBOOK_CLASS.name}.{name}"), (book,))
    return {"registry": book.registry, "logbook": book, "validator": book}.get(name, values.UNKNOWN)


def _logbook(given: Value, options: DictValue, preset: str | None) -> LogbookValue:
    if given is None and options.exact:
        given = RegistryValue(Registry.preset(preset) if preset else Registry())
    elif type(given) is not RegistryValue:
        given = RegistryValue()
    return LogbookValue(given, is_made_here=True)


def _plain(value: Value) -> Any:
    """`value` as a real object. Raises ValueError if a part of it is unknown."""
    if values.is_constant(value) or isinstance(value, Rule | Stage):
        return value
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if type(value) is DictValue and value.exact:
        return {key: _plain(item) for key, item in value.items.items()}
    if type(value) is RegistryValue and value.rules is not None:
        return value.rules
    raise ValueError(value)
