"""The table of hooks."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from typing_extensions import Self

from hooklog._core.errors import RuleError
from hooklog._core.levels import Levels
from hooklog._core.rule import Hook, Rule, hook_name
from hooklog._core.rulefile import load_rules, preset_path

Verdicts = dict[bool | None, dict[bool | None, Levels]]


class Registry(Mapping[str, Rule]):
    """The rule of each hook, by name."""

    def __init__(self, rules: Mapping[Any, Rule] | None = None) -> None:
        self._rules: dict[str, Rule] = {}
        # Validators share this dict, so that they see a later registration at once.
        self._verdicts: dict[Hook | None, Verdicts] = {}
        self._listeners: list[Callable[[str], None]] = []
        if not isinstance(rules, Mapping | None):
            raise RuleError(f"{rules!r:.80} is no mapping. Use Registry.preset or Registry.load.")
        for name, rule in (rules or {}).items():
            self.register(name, rule)

    @classmethod
    def preset(cls, name: str) -> Self:
        """A fresh copy of a built-in table, such as "lightning-2.6" or "keras"."""
        return cls(load_rules(preset_path(name)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML or JSON rule file, or the [tool.hooklog] table of a pyproject.toml."""
        return cls(load_rules(Path(path)))

    def register(self, name: Hook, rule: Rule, *, replace: bool = False) -> None:
        """Give a hook its rule. A hook that has one already needs `replace=True`."""
        name = hook_name(name)
        if not isinstance(name, str) or not name.strip():
            raise RuleError(f"{name!r} is no hook name. Pass a non-empty string or an enum member.")
        if not isinstance(rule, Rule):
            raise RuleError(f"{rule!r} is no Rule. Pass one, such as Rule.epoch_only().", key=name)
        if name in self._rules and not replace:
            raise RuleError("already registered. Pass replace=True to change its rule.", key=name)
        self._rules[name] = rule
        self._verdicts[name] = _verdicts_of(
            rule.allowed_on_step, rule.allowed_on_epoch, *rule.fill()
        )
        for listener in self._listeners:
            listener(name)

    def __getitem__(self, hook: Hook) -> Rule:
        return self._rules[hook_name(hook)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return f"<Registry of {len(self)} hooks>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._rules,)


@cache
def _verdicts_of(
    steps: tuple[bool, ...], epochs: tuple[bool, ...], step_default: bool, epoch_default: bool
) -> Verdicts:
    """Every legal call, worked out beforehand: `verdicts[on_step][on_epoch]`."""
    if not steps:
        return {}
    return {
        on_step: {
            on_epoch: Levels(
                step_default if on_step is None else on_step,
                epoch_default if on_epoch is None else on_epoch,
            )
            for on_epoch in (None, *epochs)
        }
        for on_step in (None, *steps)
    }
