"""HL009: a hook whose signature the framework cannot call."""

import re
from collections.abc import Iterator
from functools import lru_cache

from hooklog._check.facts import ClassFacts, Facts, Method
from hooklog._check.finding import Finding, Skip
from hooklog._check.frameworks import ClassKind, Framework


def check(facts: Facts) -> Iterator[Finding | Skip]:
    """The hooks that take none of the argument lists that the framework may pass."""
    for cls in facts.classes:
        # A base may have a signature of its own, for subclasses that override the hook.
        if cls.has_subclass or not cls.framework.is_current(cls.validator.registry):
            continue
        for name, method in cls.methods.items():
            passed = _arguments(cls.framework, cls.kind, name)
            if passed is not None and not _may_accept(method, passed):
                yield _report(cls, name, method, passed)


@lru_cache(maxsize=4096)
def _arguments(framework: Framework, kind: ClassKind, hook: str) -> tuple[str, ...] | None:
    """What the framework passes to a hook, as its data file writes it; None if it does not say."""
    first = framework.callback_arguments if kind is ClassKind.CALLBACK else ()
    if hook not in framework.hooks or not framework.has_hook(kind, hook):
        return None
    for pattern, names in framework.signatures.items():
        if re.fullmatch(pattern, hook):
            return *first, *re.findall(r"[\w?=]+", names)
    return None


def _may_accept(method: Method, passed: tuple[str, ...]) -> bool:
    keywords = {name.rstrip("=") for name in passed if name.endswith("=")}
    most = len(passed) - len(keywords)
    counts = range(most - sum(name.endswith("?") for name in passed), most + 1)
    accepts = any(method.signature.accepts(count, keywords) for count in counts)
    return accepts or method.is_wrapped or method.is_conditional


def _report(cls: ClassFacts, name: str, method: Method, passed: tuple[str, ...]) -> Finding | Skip:
    step, title = method.step, cls.framework.title
    if cls.has_unknown_base or cls.is_called_from_outside(name):
        reason = f"{title} cannot call `{name}`, but other code may be the one that calls it"
        return Skip("class", cls.place, reason)
    positional, keyword_only, _, args, kwargs = method.signature
    has = ", ".join(filter(None, [*positional, args, *keyword_only, kwargs]))
    message = (
        f"{title} {cls.framework.signatures_since} and later cannot call `{name}({has})`: "
        "these are not the arguments that it passes."
    )
    fix = f"Write `def {name}({', '.join(it.rstrip('?=') for it in ('self', *passed))})`."
    return Finding("HL009", step.place, message, fix, name, (step,), certain=True)
