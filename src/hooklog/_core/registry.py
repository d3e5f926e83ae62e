"""The table of hooks."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from typing_extensions import Self

from hooklog._core.errors import RuleError
from hooklog._core.levels import Levels
from hooklog._core.rule import Hook, Rule, hook_name, rule_of_shape
from hooklog._core.rule_files.chain import load_chain, preset_path
from hooklog._core.stage import Hooks, Loop, Stage

# Every legal call in one hook, worked out beforehand: `verdicts[on_step][on_epoch]`.
Verdicts = dict[bool | None, dict[bool | None, Levels]]
AnyRegistry = TypeVar("AnyRegistry", bound="Registry")


class Registry(Mapping[str, Rule]):
    """The rule of each hook, by name: a read-only mapping with a `register` method.

    Args:
        rules: Each hook with its `Rule` or the name of a shape, such as `"epoch-only"`. Another
            registry is copied with its stages.

    Raises:
        RuleError: `rules` is not such a mapping.
    """

    def __init__(self, rules: Mapping[Any, Rule | str] | None = None) -> None:
        if not isinstance(rules, Mapping | None):
            raise RuleError(
                f"The rules must be a mapping of hooks to rules, got {rules!r:.80}. "
                "For a preset or a file, use Registry.preset(name) or Registry.load(path)."
            )
        # The next four are shared with hooklog's other layers, and are not for users.
        self.loop = Loop()
        # The rules that do not follow from a hook's place in the loop.
        self.overrides: dict[str, Rule] = {}
        # By hook, or by hook and stage where its rule differs between stages. Validators hold this
        # very dict, so that they see a later registration at once.
        self.verdicts: dict[object, Verdicts] = {}
        self.listeners: list[Callable[[str], None]] = []  # called with each registered hook
        self._rules: dict[str, Rule] = {}
        if isinstance(rules, Registry):
            self._fill(rules.loop, rules.overrides)
        else:
            for name, rule in (rules or {}).items():
                self.register(name, rule)

    @classmethod
    def from_stages(
        cls, stages: Mapping[str, Stage], *, before: Hooks = (), after: Hooks = ()
    ) -> Self:
        """Return the rules that follow from a description of the loop.

        Args:
            stages: Each stage's name with its `Stage`.
            before: The hooks that fire before the loop. They may not log.
            after: The hooks that fire after it. They may not log either.

        Raises:
            RuleError: A stage is not a `Stage`, or a hook stands inside and outside the loop.
        """
        return _build(cls, Loop(stages, before, after), {})

    @classmethod
    def preset(cls, name: str) -> Self:
        """Return a fresh copy of the built-in table `name`, such as "lightning-2.6" or "keras".

        Raises:
            RuleError: There is no such preset.
        """
        return _build(cls, *load_chain(preset_path(name)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the rules of the TOML or JSON file `path`, or of a pyproject's [tool.hooklog].

        Raises:
            RuleError: The file cannot be read, or has a fault. The message names the place.
        """
        return _build(cls, *load_chain(Path(path)))

    @property
    def stages(self) -> Mapping[str, Stage]:
        """Each stage by its name. It is empty if the rules do not describe a loop."""
        return MappingProxyType(self.loop.stages)

    def register(self, name: Hook, rule: Rule | str, *, replace: bool = False) -> None:
        """Give a hook its rule.

        Args:
            name: The hook: a string or an enum member.
            rule: A `Rule`, or the name of a shape, such as `"epoch-only"`.
            replace: Whether the hook may have a rule already. It keeps its place in the stages.

        Raises:
            RuleError: The name or the rule is not valid, or the hook has a rule already.
        """
        name = hook_name(name)
        if not isinstance(name, str) or not name.strip():
            raise RuleError(f"A hook must be a non-empty string or an enum member, got {name!r}.")
        if not isinstance(rule, Rule):
            rule = rule_of_shape(rule, key=name, or_else="a Rule")
        if name in self._rules and not replace:
            raise RuleError("already registered. Pass replace=True to change its rule.", key=name)
        self._rules[name] = self.overrides[name] = rule
        self.verdicts[name] = _verdicts_of(rule)
        for stage in self.loop.places.get(name, ()):
            if (name, stage) in self.verdicts:  # the key of a scope that is open now
                self.verdicts[name, stage] = self.verdicts[name]
        for listener in self.listeners:
            listener(name)

    def _fill(self, loop: Loop, overrides: Mapping[str, Rule]) -> None:
        self.loop = loop
        for hook, rule in loop.rules().items():
            self._rules[hook] = rule
            by_stage = {stage: loop.rule(hook, stage) for stage in loop.places.get(hook, ())}
            if all(other == rule for other in by_stage.values()):
                self.verdicts[hook] = _verdicts_of(rule)
            else:
                for stage, stage_rule in by_stage.items():
                    self.verdicts[hook, stage] = _verdicts_of(stage_rule)
        for hook, rule in overrides.items():
            self.register(hook, rule, replace=True)

    def __getitem__(self, hook: Hook) -> Rule:
        return self._rules[hook_name(hook)]

    def __contains__(self, hook: Any) -> bool:
        return hook_name(hook) in self._rules

    def __iter__(self) -> Iterator[str]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return f"<Registry of {len(self)} hooks>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _build, (type(self), self.loop, self.overrides)


def load_registry(path: Path, base: str | None = None) -> Registry:
    """Read a rule file. If it extends no preset, it lies over the preset `base`."""
    return _build(Registry, *load_chain(path, base))


def _build(cls: type[AnyRegistry], loop: Loop, overrides: Mapping[str, Rule]) -> AnyRegistry:
    """Make a registry from its parts. Stored pickles call this function, by this name."""
    registry = cls({})
    registry._fill(loop, overrides)
    return registry


@lru_cache(maxsize=256)  # hooks of one shape share a table
def _verdicts_of(rule: Rule) -> Verdicts:
    if not rule.allowed_on_step:
        return {}
    verdicts: Verdicts = {}
    for on_step in (None, *rule.allowed_on_step):
        verdicts[on_step] = {
            on_epoch: Levels(*map(bool, rule.fill(on_step, on_epoch)))
            for on_epoch in (None, *rule.allowed_on_epoch)
        }
    return verdicts
