"""Timing that the benchmarks share."""

import gc
import statistics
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
        while min(timer.repeat(3, calls)) < seconds:
            calls *= 2
        timers[name] = timer, calls
    best = dict.fromkeys(cases, float("inf"))
    for _ in range(rounds):
        for name, (timer, calls) in timers.items():
            best[name] = min(best[name], timer.timeit(calls) / calls)
    return best


def overhead(label, plain, adapted, *, rounds=25):
    """Print what an adapter adds. Each callable trains once and returns the seconds it took.

    The figure is the median over pairs of runs, whose order alternates.
    """
    plain(), adapted()
    gc.freeze()  # one full collection over a framework's objects outweighs any adapter
    added = []
    for turn in range(rounds):
        seconds = {}
        for run in (plain, adapted) if turn % 2 else (adapted, plain):
            gc.collect()
            seconds[run] = run()
        added.append(100 * (seconds[adapted] / seconds[plain] - 1))
    low, middle, high = statistics.quantiles(added)
    print(f"{label}: {seconds[plain]:.2f} s without hooklog; quartiles {low:+.1f}% to {high:+.1f}%")
    print(f"{label}: added time {middle:+.1f}%")
