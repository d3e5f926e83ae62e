"""HL009: a hook whose signature Lightning cannot call."""

import re
from collections.abc import Iterator
from functools import cache

from hooklog._check import syntax
from hooklog._check.evaluator.values import Function
from hooklog._check.facts import Facts
from hooklog._check.finding import CheckFinding, Skip
from hooklog._check.frameworks import LIGHTNING, ClassKind, is_lightning_1


def check(facts: Facts) -> Iterator[CheckFinding | Skip]:
    """The hooks that take none of the argument lists that Lightning may pass."""
    for cls in facts.classes:
        if cls.framework is not LIGHTNING or is_lightning_1(cls.validator.registry):
            continue
        if cls.has_subclass:  # it may have a signature of its own, for subclasses to override
            continue
        for name, method in cls.methods.items():
            passed = _arguments(cls.kind, name) if name in LIGHTNING.hooks else None
            if passed is None or _may_accept(method, passed):
                continue
            if cls.has_unknown_base or cls.is_called_from_outside(name):
                why = f"Lightning cannot call `{name}`, but other code may be the one that calls it"
                yield Skip("class", cls.place, why)
                continue
            spec = method.node.args
            stars = {spec.vararg.arg: "*"} if spec.vararg else {}
            stars |= {spec.kwarg.arg: "**"} if spec.kwarg else {}
            has = [stars.get(it, "") + it for it in syntax.annotations(spec)][_first(method) :]
            message = (
                f"Lightning 2.0 and later cannot call `{name}({', '.join(has)})`: "
                "these are not the arguments that it passes."
            )
            fix = f"Write `def {name}({', '.join(it.rstrip('?=') for it in ('self', *passed))})`."
            yield CheckFinding("HL009", method.head.place, message, fix, name, (method.head,), True)


@cache
def _arguments(kind: ClassKind, hook: str) -> list[str] | None:
    """What Lightning passes to a hook, as its data file writes it; None if that does not say."""
    first = LIGHTNING.callback_arguments if kind is ClassKind.CALLBACK else ()
    for pattern, names in LIGHTNING.signatures.items():
        if re.fullmatch(pattern, hook) and LIGHTNING.has_hook(kind, hook):
            return [*first, *re.findall(r"[\w?=]+", names)]
    return None


def _first(method: Function) -> int:
    """The index of the first parameter after `self`."""
    return 0 if "staticmethod" in method.decorators else 1


def _may_accept(method: Function, passed: list[str]) -> bool:
    if method.is_wrapped or method.has_decorator("property") or method.conditional:
        return True
    spec = method.node.args
    positional = syntax.positional(spec)[_first(method) :]
    keywords = {name.rstrip("=") for name in passed if name.endswith("=")}
    most = len(passed) - len(keywords)
    fewest = most - sum(name.endswith("?") for name in passed)
    for count in range(fewest, most + 1):
        rest = {*positional[count:], *(param.arg for param in spec.kwonlyargs)}
        takes_positional = count <= len(positional) or spec.vararg
        takes_keywords = keywords <= rest or (
            spec.kwarg and keywords.isdisjoint(positional[:count])
        )
        if takes_positional and takes_keywords and rest - keywords <= syntax.defaults(spec).keys():
            return True
    return False
