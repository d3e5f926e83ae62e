"""Timing that the benchmarks share."""

import time
import timeit


def best_times(cases, *, rounds=15, seconds=0.02):
    """The best seconds per call of each case: a callable, or a (statement, globals) pair.

    The cases take turns, so that a busy moment on the machine does not fall on one alone.
    """
    timers = {}
    for name, case in cases.items():
        statement, names = case if isinstance(case, tuple) else (case, None)
        timer = timeit.Timer(statement, globals=names, timer=time.perf_counter)
        calls = 1
        while timer.timeit(calls) < seconds:
            calls *= 2
        timers[name] = timer, calls
    best = dict.fromkeys(cases, float("inf"))
    for _ in range(rounds):
        for name, (timer, calls) in timers.items():
            best[name] = min(best[name], timer.timeit(calls) / calls)
    return best


def verdict(label, value, *, at_least=None, at_most=None):
    """Print one figure beside its target."""
    met = value >= at_least if at_most is None else value <= at_most
    target = f">= {at_least}" if at_most is None else f"<= {at_most}"
    print(f"{label}: {value:.2f} (target {target}: {'met' if met else 'MISSED'})")
