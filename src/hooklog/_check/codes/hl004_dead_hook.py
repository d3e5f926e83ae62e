"""HL004: a method that looks like a hook and never fires."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from hooklog._check.facts import ClassFacts, Facts, Method
from hooklog._check.finding import Finding
from hooklog._check.frameworks import ClassKind, Framework
from hooklog._check.spelling import hook_meant_by

# Below this length, one letter off is often another word: `on_text_end`, `on_test_end`.
_SHORTEST_TYPO = 12
_SHORTEST_TYPO_OF_OWN_HOOK = 10


class Diagnosis(NamedTuple):
    """Why a method of some name is dead. `meant` is the hook that it is a misspelling of."""

    message: str
    fix: str
    meant: str | None = None
    refused: bool = False  # the framework raises, instead of never calling it


def check(facts: Facts) -> Iterator[Finding]:
    """The methods that are named like a removed hook, or almost like a hook."""
    for cls in facts.classes:
        if cls.framework.uses_logbook:
            continue
        hooks = tuple(cls.validator.registry)
        for name, method in cls.methods.items():
            found = diagnose(name, cls.kind, cls.framework, hooks)
            if found and not _may_be_alive(name, method, found, cls, facts):
                step = method.step
                yield Finding("HL004", step.place, *found[:2], name, (step,), found.refused)


def diagnose(
    name: str, kind: ClassKind, framework: Framework, hooks: Collection[str]
) -> Diagnosis | None:
    """What is wrong with a method of this name, if it looks like a hook and is none of `hooks`."""
    if name in hooks:
        return None
    if name in framework.removed and (kind is ClassKind.MODULE or framework.has_hook(kind, name)):
        return _removed(name, kind, framework)
    if name in framework.hooks and name not in framework.removed:  # a hook of a later release
        return None
    shortest = _SHORTEST_TYPO_OF_OWN_HOOK if framework.is_home_made else _SHORTEST_TYPO
    meant = hook_meant_by(name, tuple(hooks), shortest)
    if meant is None or not framework.has_hook(kind, meant):
        return None
    message = f"`{name}` is not a hook, so it is never called."
    return Diagnosis(message, f"Rename it to `{meant}`.", meant)


def _removed(name: str, kind: ClassKind, framework: Framework) -> Diagnosis:
    title, successor = framework.title, framework.successors.get(name)
    refused = kind is ClassKind.MODULE and name in framework.refused_hooks
    effect = f"{title} refuses a module that has it" if refused else "it is never called"
    return Diagnosis(
        f"`{name}` was removed in {title} {framework.removed[name]}: {effect}.",
        f"Move its code to `{successor}`." if successor else "Move its code to another hook.",
        refused=refused,
    )


def _may_be_alive(
    name: str, method: Method, found: Diagnosis, cls: ClassFacts, facts: Facts
) -> bool:
    if method.is_conditional or found.refused:
        return method.is_conditional
    removed_in, oldest = cls.framework.removed.get(name), facts.oldest_release
    if removed_in and oldest and oldest < removed_in:
        return True
    # Beside the real hook, a `train_step` is a helper.
    is_helper = found.meant in cls.methods and not name.startswith("on_")
    return is_helper or method.is_wrapped or cls.has_unknown_base or cls.is_called(name)
