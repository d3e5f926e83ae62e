"""Checks for the tests of a trainer or an adapter that uses hooklog."""

import itertools
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from fnmatch import fnmatchcase
from statistics import fmean
from typing import SupportsFloat

from hooklog._core.errors import HookLogError, HookLogWarning, LoggingForbiddenError
from hooklog._core.registry import Registry
from hooklog._core.rule import Rule

__all__ = ["Probe", "assert_conforms", "assert_covers"]

_OPTIONS = list(itertools.product([None, False, True], [None, False, True]))
_Place = tuple[Hashable, int]
_Row = tuple[str, int, SupportsFloat]


def assert_covers(
    registry: Registry, *classes: type, pattern: str | Iterable[str] = "on_*", exact: bool = False
) -> None:
    """Check that each hook of some classes has a rule.

    Args:
        registry: The rules.
        *classes: The classes whose methods, inherited or not, are the hooks.
        pattern: One or several shell-style patterns for the names of hooks.
        exact: Also check that each rule whose name matches a pattern has a method.

    Raises:
        AssertionError: A hook has no rule or, with `exact`, a rule has no hook.
    """
    __tracebackhide__ = True
    patterns = [pattern] if isinstance(pattern, str) else list(pattern)

    def matches(name: str) -> bool:
        return any(fnmatchcase(name, each) for each in patterns)

    hooks = {
        f"{cls.__name__}.{name}": name
        for cls in classes
        for name in filter(matches, dir(cls))
        if callable(getattr(cls, name))
    }
    if not hooks:
        problem = f"No method matches {pattern!r}, so nothing was checked. Pass your `pattern=`."
        warnings.warn(problem, HookLogWarning, stacklevel=2)
    missing = [method for method, name in hooks.items() if name not in registry]
    gone = set(filter(matches, registry)) - set(hooks.values()) if exact else ()
    fix = "Add each to your rule file, or call registry.register(name, rule)."
    faults = _listed("These hooks have no rule", missing, fix)
    faults += _listed("These rules have no hook", gone, "Rename or remove each.")
    if faults:
        raise AssertionError("\n".join(faults))


class Probe:
    """Logs in every way there is, and notes what should come of it. `assert_conforms` makes one.

    Attributes:
        registry: The rules that the adapter is held to.
    """

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._hooks: set[str] = set()
        self._names: dict[tuple[str, str | None], str] = {}  # by call and stage
        self._expected: dict[str, dict[_Place, list[float]]] = defaultdict(dict)
        self._faults: list[tuple[str, str]] = []  # each with its key
        self._count = itertools.count(1)

    def __call__(
        self,
        hook: str,
        log: Callable[..., object],
        *,
        step: _Place | None = None,
        epoch: _Place | None = None,
        stage: str | None = None,
    ) -> None:
        """Call `log(name, value, on_step=, on_epoch=)` with each pair of options.

        Args:
            hook: The hook that is running.
            log: The function with which a user logs there.
            step: A pair `(group, position)`. Step values with equal groups must be averaged into
                one row, which the framework's logger must get at that position. Work both out
                from the framework's counters. Leave it out if the hook allows no step values.
            epoch: The same for epoch values.
            stage: For a hook that stands in several stages, the one that the run is in.

        Raises:
            TypeError: The hook allows a level whose place was left out.
        """
        self._hooks.add(hook)
        rule = _rule_of(self.registry, hook, stage)
        for on_step, on_epoch in _OPTIONS:
            call = f"In `{hook}`, log(on_step={on_step}, on_epoch={on_epoch})"
            name = self._names.setdefault((call, stage), f"probe{len(self._names)}")
            value = float(next(self._count) ** 2 % 251)  # irregular, so that a wrong mean shows
            levels = rule.fill(on_step, on_epoch)
            is_allowed = levels[0] in rule.allowed_on_step and levels[1] in rule.allowed_on_epoch
            is_legal = is_allowed and any(levels)
            try:
                log(name, value, on_step=on_step, on_epoch=on_epoch)
            except HookLogError as error:
                self._check_refusal(name, hook, is_legal, error)
                continue
            if not is_legal:
                self._faults.append((name, "was accepted, though the rule refuses it"))
            elif all(levels):
                self._expect(f"{name}_step", value, hook, "step", step)
                self._expect(f"{name}_epoch", value, hook, "epoch", epoch)
            else:
                self._expect(
                    name, value, hook, *(("epoch", epoch) if levels[1] else ("step", step))
                )

    def _expect(self, key: str, value: float, hook: str, level: str, place: _Place | None) -> None:
        if place is None:
            raise TypeError(f"`{hook}` allows {level} values. Pass {level}=(group, position).")
        self._expected[key].setdefault(place, []).append(value)

    def _check_refusal(self, name: str, hook: str, is_legal: bool, error: HookLogError) -> None:
        if is_legal:
            self._faults.append((name, f"was refused, though the rule allows it: {error}"))
        elif hook not in str(error):
            self._faults.append((name, f"was refused without naming the hook: {error}"))
        elif isinstance(error, LoggingForbiddenError) and not error.reason:
            self._faults.append((name, "was refused without a reason"))

    def _find_faults(self, rows: Iterable[_Row]) -> list[str]:
        arrived = defaultdict(list)
        for key, position, value in rows:
            if found := re.search(r"probe\d+(_step|_epoch)?", key):
                arrived[found[0]].append((position, float(value)))
        for key in dict.fromkeys([*self._expected, *arrived]):
            groups = self._expected.get(key, {}).items()
            wanted = sorted((position, fmean(values)) for (_, position), values in groups)
            if not _are_close(sorted(arrived[key]), wanted):
                fault = f"gave the rows {arrived[key]} for `{key}` instead of {wanted}"
                self._faults.append((key.partition("_")[0], fault))
        calls = {name: call for (call, _), name in self._names.items()}
        return [f"{calls[name]} {fault}" for name, fault in dict.fromkeys(self._faults)]


def assert_conforms(
    registry: Registry, run: Callable[[Probe], Iterable[_Row]], *, unreachable: Iterable[str] = ()
) -> None:
    """Check an adapter against a real run of its framework.

    In each hook, every logging call must be refused as the rule says, or else reach the
    framework's logger exactly once, at its step, and averaged as asked.

    Args:
        registry: The adapter's rules.
        run: Takes a `Probe`, trains, and calls the probe in every hook. It returns the
            `(key, step, value)` rows that the framework's own logger got.
        unreachable: Hooks that no test run can reach. Their rules must forbid logging.

    Raises:
        AssertionError: A call was not handled like that, or the run left a hook out.
    """
    __tracebackhide__ = True
    probe, excused = Probe(registry), set(unreachable)
    wrong_calls = probe._find_faults(run(probe))
    missed = set(registry) - probe._hooks
    inexcusable = excused - {hook for hook in missed if not registry[hook].allowed_on_step}
    faults = _listed(
        "The run never probed these hooks", missed - excused, "Call the probe in each."
    )
    problem = "These hooks were reached, allow logging, or have no rule"
    faults += _listed(problem, inexcusable, "Take them out of `unreachable`.") + wrong_calls
    if not probe._expected:
        faults.append("No call was accepted, so no row was checked.")
    if faults:
        raise AssertionError("\n".join(faults))


def _rule_of(registry: Registry, hook: str, stage: str | None) -> Rule:
    if stage is not None and hook in registry.loop.places and hook not in registry.overrides:
        return registry.loop.rule(hook, stage)
    return registry[hook]


def _are_close(rows: list[tuple[int, float]], wanted: list[tuple[int, float]]) -> bool:
    """Compare rows as far as float32 goes, which is what many loggers store."""
    return len(rows) == len(wanted) and all(
        row[0] == other[0] and math.isclose(row[1], other[1], rel_tol=1e-5)
        for row, other in zip(rows, wanted, strict=True)
    )


def _listed(problem: str, names: Collection[str], advice: str) -> list[str]:
    return [f"{problem}: {', '.join(sorted(names))}.\n{advice}"] if names else []
