"""HL004: a method that looks like a hook and never fires."""

from collections.abc import Iterator

from hooklog._check.facts import ClassFacts, Facts
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import ClassKind
from hooklog._check.spelling import hook_meant_by

# Below this length, one letter off is often another word: `on_text_end`, `on_test_end`.
_SHORTEST_TYPO = 12
_SHORTEST_TYPO_OF_OWN_HOOK = 10


def check(facts: Facts) -> Iterator[CheckFinding]:
    """The methods that are named like a removed hook, or almost like a hook."""
    for cls in facts.classes:
        framework = cls.framework
        if framework.uses_logbook:
            continue
        hooks = tuple(cls.validator.registry)
        for name, method in cls.methods.items():
            if name in hooks or method.conditional:
                continue
            is_module = cls.kind is ClassKind.MODULE
            is_refused = is_module and name in framework.refused_hooks
            removed_in = framework.removed.get(name)
            if removed_in and (is_module or framework.has_hook(cls.kind, name)):
                if facts.oldest_release and facts.oldest_release < removed_in and not is_refused:
                    continue
                title = framework.title
                successor = framework.successors.get(name)
                effect = (
                    f"{title} refuses a module that has it" if is_refused else "it is never called"
                )
                message = f"`{name}` was removed in {title} {removed_in}: {effect}."
                fix = (
                    f"Move its code to `{successor}`."
                    if successor
                    else "Move its code to another hook."
                )
            elif meant := _hook_meant(name, cls, hooks):
                message = f"`{name}` is not a hook, so it is never called."
                fix = f"Rename it to `{meant}`."
            else:
                continue
            may_be_alive = (
                method.is_wrapped or method.has_decorator("property") or cls.has_unknown_base
            )
            if is_refused or not (may_be_alive or cls.is_called(name)):
                link = method.head
                yield CheckFinding(
                    "HL004", link.place, message, fix, name, (link,), certain=is_refused
                )


def _hook_meant(name: str, cls: ClassFacts, hooks: tuple[str, ...]) -> str | None:
    """The hook of the class that `name` is a misspelling of."""
    framework = cls.framework
    if name in framework.hooks and name not in framework.removed:  # a hook of a later release
        return None
    shortest = _SHORTEST_TYPO_OF_OWN_HOOK if framework.is_home_made else _SHORTEST_TYPO
    meant = hook_meant_by(name, hooks, shortest)
    if meant is None or not framework.has_hook(cls.kind, meant):
        return None
    # Beside the real hook, a `train_step` is a helper.
    is_helper = meant in cls.methods and not name.startswith("on_")
    return None if is_helper else meant
