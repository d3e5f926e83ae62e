"""Logs in every way there is, in each hook of a real run."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import fmean
from typing import SupportsFloat

from hooklog import HookLogError, LoggingForbiddenError, Registry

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
        self._expected: dict[str, dict[_Place, list[float]]] = defaultdict(dict)  # by key
        self._faults: list[str] = []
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
        registry = self.registry
        rule = registry[hook]
        if stage is not None and hook in registry.loop.places and hook not in registry.overrides:
            rule = registry.loop.rule(hook, stage)
        for on_step, on_epoch in itertools.product([None, False, True], repeat=2):
            call = f"In `{hook}`, log(on_step={on_step}, on_epoch={on_epoch})"
            name = self._names.setdefault((call, stage), f"probe{len(self._names)}")
            value = float(next(self._count) ** 2 % 251)  # irregular, so that a wrong mean shows
            for_step, for_epoch = rule.fill(on_step, on_epoch)
            is_allowed = for_step in rule.allowed_on_step and for_epoch in rule.allowed_on_epoch
            is_legal = is_allowed and bool(for_step or for_epoch)
            try:
                log(name, value, on_step=on_step, on_epoch=on_epoch)
            except HookLogError as error:
                if fault := _fault_of_refusal(error, hook, is_legal):
                    self._faults.append(f"{call} was refused{fault}")
                continue
            if not is_legal:
                self._faults.append(f"{call} was accepted, though the rule refuses it")
                continue
            for level, place, is_asked in (("step", step, for_step), ("epoch", epoch, for_epoch)):
                if is_asked:
                    key = f"{name}_{level}" if for_step and for_epoch else name
                    self._expect(key, value, hook, level, place)

    def _expect(self, key: str, value: float, hook: str, level: str, place: _Place | None) -> None:
        if place is None:
            raise TypeError(f"`{hook}` allows {level} values. Pass {level}=(group, position).")
        self._expected[key].setdefault(place, []).append(value)

    def _find_faults(self, rows: Iterable[Row]) -> list[str]:
        """Return the faults of the calls, and those of the `rows` that the logger got."""
        arrived = defaultdict(list)
        for key, position, value in rows:
            if match := re.search(r"probe\d+(_step|_epoch)?", key):
                arrived[match[0]].append((position, float(value)))
        faults = list(dict.fromkeys(self._faults))
        calls = {name: call for (call, _), name in self._names.items()}
        for key in {**self._expected, **arrived}:
            groups = self._expected.get(key, {}).items()
            wanted = sorted((position, fmean(values)) for (_, position), values in groups)
            if not are_close(sorted(arrived[key]), wanted):
                call = calls[key.partition("_")[0]]
                faults.append(
                    f"{call} gave the rows {arrived[key]} for `{key}` instead of {wanted}"
                )
        return faults


def _fault_of_refusal(error: HookLogError, hook: str, is_legal: bool) -> str | None:
    """Return the end of a sentence that says what is wrong with a refusal, or None."""
    if is_legal:
        return f", though the rule allows it: {error}"
    if hook not in str(error):
        return f" without naming the hook: {error}"
    if isinstance(error, LoggingForbiddenError) and not error.reason:
        return " without a reason"
    return None


def are_close(rows: list[tuple[int, float]], wanted: list[tuple[int, float]]) -> bool:
    """Compare rows as far as float32 goes, which is what many loggers store."""
    return len(rows) == len(wanted) and all(
        step == wanted_step and math.isclose(value, wanted_value, rel_tol=1e-5)
        for (step, value), (wanted_step, wanted_value) in zip(rows, wanted, strict=True)
    )
