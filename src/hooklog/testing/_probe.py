"""Logs in every way there is, in each hook of a real run."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import fmean
from typing import SupportsFloat

from hooklog._core.errors import HookLogError, LoggingForbiddenError
from hooklog._core.registry import Registry
from hooklog._core.rule import Rule

_OPTIONS = list(itertools.product([None, False, True], [None, False, True]))
_Place = tuple[Hashable, int]
Row = tuple[str, int, SupportsFloat]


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

    def _find_faults(self, rows: Iterable[Row]) -> list[str]:
        arrived = defaultdict(list)
        for key, position, value in rows:
            if found := re.search(r"probe\d+(_step|_epoch)?", key):
                arrived[found[0]].append((position, float(value)))
        for key in dict.fromkeys([*self._expected, *arrived]):
            groups = self._expected.get(key, {}).items()
            wanted = sorted((position, fmean(values)) for (_, position), values in groups)
            if not are_close(sorted(arrived[key]), wanted):
                fault = f"gave the rows {arrived[key]} for `{key}` instead of {wanted}"
                self._faults.append((key.partition("_")[0], fault))
        calls = {name: call for (call, _), name in self._names.items()}
        return [f"{calls[name]} {fault}" for name, fault in dict.fromkeys(self._faults)]


def _rule_of(registry: Registry, hook: str, stage: str | None) -> Rule:
    if stage is not None and hook in registry.loop.places and hook not in registry.overrides:
        return registry.loop.rule(hook, stage)
    return registry[hook]


def are_close(rows: list[tuple[int, float]], wanted: list[tuple[int, float]]) -> bool:
    """Compare rows as far as float32 goes, which is what many loggers store."""
    return len(rows) == len(wanted) and all(
        row[0] == other[0] and math.isclose(row[1], other[1], rel_tol=1e-5)
        for row, other in zip(rows, wanted, strict=True)
    )
