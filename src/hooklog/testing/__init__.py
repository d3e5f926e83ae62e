"""Checks for the tests of a trainer or an adapter that uses hooklog."""

import warnings
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from hooklog import HookLogWarning, Registry
from hooklog.testing._probe import Probe, Row
from hooklog.testing._trial import Train, Trial, faults_of_trials

__all__ = ["Probe", "Trial", "assert_conforms", "assert_covers"]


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


def assert_conforms(
    registry: Registry,
    run: Callable[[Probe], Iterable[Row]] | None = None,
    *,
    unreachable: Iterable[str] = (),
    train: Train | None = None,
) -> None:
    """Check an adapter against real runs of its framework.

    With `run`: in each hook, every logging call must be refused as the rule says, or else reach
    the framework's logger exactly once, at its step, and averaged as asked.

    With `train`: the adapter must change neither the weights nor the calls of a callback, the
    sinks must get the right means, and a resumed run must count no step twice. To check that two
    ranks give the same values as one, make this call on both ranks of a process group too.

    Args:
        registry: The adapter's rules.
        run: Takes a `Probe`, trains, and calls the probe in every hook. It returns the
            `(key, step, value)` rows that the framework's own logger got.
        unreachable: Hooks that no test run can reach. Their rules must forbid logging.
        train: Takes a `Trial`, trains as that says, and returns the weights as plain numbers.

    Raises:
        AssertionError: One of these does not hold, or `run` left a hook out.
        TypeError: Neither `run` nor `train` was given.
    """
    __tracebackhide__ = True
    if run is None and train is None:
        raise TypeError("assert_conforms() needs `run`, `train` or both.")
    faults = []
    if run is not None:
        excused = set(unreachable)
        probe = Probe(registry)
        wrong_calls = probe._find_faults(run(probe))
        missed = set(registry) - probe._hooks
        inexcusable = excused - {hook for hook in missed if not registry[hook].allowed_on_step}
        faults += _listed("The run never probed these hooks", missed - excused, "Probe each.")
        problem = "These hooks were reached, allow logging, or have no rule"
        faults += _listed(problem, inexcusable, "Take them out of `unreachable`.")
        faults += wrong_calls
        if not probe._expected:
            faults.append("No call was accepted, so no row was checked.")
    if train is not None:
        faults += faults_of_trials(train)
    if faults:
        raise AssertionError("\n".join(faults))


def _listed(problem: str, names: Collection[str], advice: str) -> list[str]:
    return [f"{problem}: {', '.join(sorted(names))}.\n{advice}"] if names else []
