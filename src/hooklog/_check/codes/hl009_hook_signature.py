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
    for cls, validator in facts.classes:
        # A base may have a signature of its own, for its subclasses to override.
        if cls.framework is not LIGHTNING or cls.has_subclass or is_lightning_1(validator.registry):
            continue
        for name in sorted(it for it in LIGHTNING.hooks if it in cls.methods):
            method = cls.methods[name]
            passed = _arguments(cls.kind, name)
            if passed is None or method.name != name or _may_accept(method, passed):
                continue
            if cls.has_unknown_base or facts.callers(method) - {"self"}:
                why = f"Lightning cannot call `{name}`, but other code may be the one that calls it"
                yield Skip("class", cls.place, why)
            else:
                yield _finding(method, passed)


def _finding(method: Function, passed: list[str]) -> CheckFinding:
    name = method.name
    spec = method.node.args
    stars = {it.arg: star for it, star in ((spec.vararg, "*"), (spec.kwarg, "**")) if it}
    has = [stars.get(it, "") + it for it in syntax.annotations(spec)][_first(method) :]
    message = (
        f"Lightning 2.0 and later cannot call `{name}({', '.join(has)})`: "
        "these are not the arguments that it passes."
    )
    fix = f"Write `def {name}({', '.join(it.rstrip('?=') for it in ('self', *passed))})`."
    head = method.head
    return CheckFinding("HL009", head.place, message, fix, name, (head,), certain=True)


@cache
def _arguments(kind: ClassKind | None, hook: str) -> list[str] | None:
    """What Lightning passes to a hook, as its data file writes it; None if that does not say."""
    first = ("trainer", "pl_module") if kind is ClassKind.CALLBACK else ()
    for pattern, names in LIGHTNING.signatures.items():
        if re.fullmatch(pattern, hook) and LIGHTNING.has_hook(kind, hook):
            return [*first, *re.findall(r"[\w?=]+", names)]
    return None


def _first(method: Function) -> int:
    """The index of the first parameter after `self`."""
    return 0 if "staticmethod" in method.decorators else 1


def _may_accept(method: Function, passed: list[str]) -> bool:
    if not method.is_plain:
        return True
    spec = method.node.args
    positional = syntax.positional(spec)[_first(method) :]
    keywords = {name.rstrip("=") for name in passed if name.endswith("=")}
    most = len(passed) - len(keywords)
    fewest = most - sum(name.endswith("?") for name in passed)
    for count in range(fewest, most + 1):
        rest = {*positional[count:], *(param.arg for param in spec.kwonlyargs)}
        takes_positional = count <= len(positional) or spec.vararg
        fits_in_kwargs = spec.kwarg and keywords.isdisjoint(positional[:count])
        takes_keywords = keywords <= rest or fits_in_kwargs
        needs_no_more = rest - keywords <= syntax.defaults(spec).keys()
        if takes_positional and takes_keywords and needs_no_more:
            return True
    return False
