"""HL004: a method that looks like a hook and never fires."""

from collections.abc import Iterator
from functools import cache

from hooklog._check.evaluator.values import Class, Function
from hooklog._check.facts import Facts
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import ClassKind, Framework
from hooklog._check.spelling import hook_meant_by

# Below this length, one letter off is often another word: `on_text_end`, `on_test_end`.
_SHORTEST_TYPO = 12
_SHORTEST_TYPO_OF_OWN_HOOK = 10


def check(facts: Facts) -> Iterator[CheckFinding]:
    """The methods that are named like a removed hook, or almost like a hook."""
    names = set[str]().union(*(cls.methods for cls, _ in facts.classes))

    @cache  # so that inherited names are not looked at again for each subclass
    def suspects(hooks: tuple[str, ...], framework: Framework) -> list[str]:
        others = () if framework.uses_logbook else names.difference(hooks)
        return [it for it in others if it in framework.removed or _meant(it, hooks, framework)]

    for cls, validator in facts.classes:
        hooks = tuple(validator.registry)
        for name in sorted(cls.methods.keys() & suspects(hooks, cls.framework)):
            method = cls.methods[name]
            fault = _removed(name, cls) or _misspelt(name, cls, hooks)
            # `a = b` in a class body only gives a method another name.
            if fault and name == method.name and _is_dead(method, cls, facts):
                head = method.head
                certain = _is_refused(name, cls)
                yield CheckFinding("HL004", head.place, *fault, name, (head,), certain)


def _is_refused(name: str, cls: Class) -> bool:
    return cls.kind is ClassKind.MODULE and name in cls.framework.refused_hooks


def _is_dead(method: Function, cls: Class, facts: Facts) -> bool:
    name = method.name
    if _is_refused(name, cls):
        return not method.is_conditional
    removed_in = cls.framework.removed.get(name)
    if removed_in and facts.oldest_release and facts.oldest_release < removed_in:
        return False
    return method.is_plain and not cls.has_unknown_base and not facts.callers(method)


def _removed(name: str, cls: Class) -> tuple[str, str] | None:
    """The message and the fix, if a release has removed this hook."""
    framework = cls.framework
    if name not in framework.removed:
        return None
    if cls.kind is not ClassKind.MODULE and not framework.has_hook(cls.kind, name):
        return None
    effect = "it is never called"
    if _is_refused(name, cls):
        effect = f"{framework.title} refuses a module that has it"
    successor = (
        f"`{framework.successors[name]}`" if name in framework.successors else "another hook"
    )
    message = f"`{name}` was removed in {framework.title} {framework.removed[name]}: {effect}."
    return message, f"Move its code to {successor}."


def _meant(name: str, hooks: tuple[str, ...], framework: Framework) -> str | None:
    """The hook that `name` is a misspelling of."""
    if name in framework.hooks and name not in framework.removed:  # a hook of a later release
        return None
    shortest = _SHORTEST_TYPO_OF_OWN_HOOK if framework.is_home_made else _SHORTEST_TYPO
    return hook_meant_by(name, hooks, shortest)


def _misspelt(name: str, cls: Class, hooks: tuple[str, ...]) -> tuple[str, str] | None:
    """The message and the fix, if `name` is a misspelling of one of the class's hooks."""
    meant = _meant(name, hooks, cls.framework)
    if meant is None or not cls.framework.has_hook(cls.kind, meant):
        return None
    if meant in cls.methods and not name.startswith("on_"):
        return None  # beside the real hook, a `train_step` is a helper
    return f"`{name}` is not a hook, so it is never called.", f"Rename it to `{meant}`."
