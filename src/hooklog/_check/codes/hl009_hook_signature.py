"""HL009: a hook whose signature the framework cannot call."""

import inspect
import re
from collections.abc import Iterator
from functools import lru_cache

from hooklog._check.facts import ClassFacts, Facts, Method
from hooklog._check.finding import Finding, Skip
from hooklog._check.frameworks import ClassKind, Framework

_CALLBACK_PARAMETERS = {"trainer": "trainer", "module": "pl_module"}


def check(facts: Facts) -> Iterator[Finding | Skip]:
    """The hooks that take none of the argument lists that the framework may pass."""
    for cls in facts.classes:
        # A base may have a signature of its own, for subclasses that override the hook.
        if cls.has_subclass or not cls.framework.is_current(cls.validator.registry):
            continue
        for name, method in cls.methods.items():
            passed = _arguments(cls.framework, cls.kind, name)
            if passed is not None and method.signature and not _accepts(method.signature, passed):
                yield _report(cls, name, method, passed)


@lru_cache(maxsize=4096)
def _arguments(framework: Framework, kind: ClassKind, hook: str) -> tuple[str, ...] | None:
    """What the framework passes to a hook, as its data file writes it; None if it does not say."""
    first = framework.callback_arguments if kind is ClassKind.CALLBACK else ()
    for pattern, names in framework.signatures.items():
        if re.fullmatch(pattern, hook) and framework.has_hook(kind, hook):
            return *(_CALLBACK_PARAMETERS[it] for it in first), *re.findall(r"[\w?=]+", names)
    return None


def _accepts(signature: inspect.Signature, passed: tuple[str, ...]) -> bool:
    keywords = {name.rstrip("="): None for name in passed if name.endswith("=")}
    most = len(passed) - len(keywords)
    for count in range(most - sum(name.endswith("?") for name in passed), most + 1):
        try:
            signature.bind(*[None] * count, **keywords)
        except TypeError:
            continue
        return True
    return False


def _report(cls: ClassFacts, name: str, method: Method, passed: tuple[str, ...]) -> Finding | Skip:
    step, title = method.step, cls.framework.title
    if cls.has_unknown_base or cls.is_called_from_outside(name):
        reason = f"{title} cannot call `{name}`, but other code may be the one that calls it"
        return Skip("class", cls.place, reason)
    assert method.signature is not None
    has = ", ".join(str(it).partition("=")[0] for it in method.signature.parameters.values())
    # The first optional argument of a step is usually wanted; the loader's number seldom is.
    names = [it.rstrip("?=") + "=0" * (it == "dataloader_idx?") for it in passed]
    message = (
        f"{title} {cls.framework.signatures_since} and later cannot call `{name}({has})`: "
        "these are not the arguments that it passes."
    )
    fix = f"Write `def {name}({', '.join(['self', *names])})`."
    return Finding("HL009", step.place, message, fix, name, (step,), certain=True)
