"""The cost of recording a run, and the time and memory that comparing long or wide ones takes.

Usage: python benchmarks/runs.py [STEPS]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import best_times

from hooklog import Record
from hooklog.runs import RunRecorder, compare_runs

KEYS = ("loss", "lr", "grad_norm", "accuracy", "tokens_per_second")

# In a process of its own, so that the peak is the comparison's. It includes Python and NumPy.
COMPARE = """
import resource, sys, time
from hooklog.runs import compare_runs
start = time.process_time()
result = compare_runs(sys.argv[1], sys.argv[2])
result.html()
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
print(time.process_time() - start, peak / 1e6, result.compared, result.first_divergence.step)
"""


def recording(folder, keys):
    record = Record(
        "step", "train", 1234, 1234, 3, {f"key{i}": random.random() for i in range(keys)}
    )
    row = record._asdict()
    with RunRecorder(folder / f"keys{keys}") as recorder, open(folder / "plain", "w") as file:

        def plain():
            file.write(json.dumps(row) + "\n")
            file.flush()

        times = best_times({"hooklog": lambda: recorder(record), "plain": plain})
    print(f"{keys} keys: {times['hooklog'] * 1e6:.1f} us, json.dumps {times['plain'] * 1e6:.1f} us")
    print(f"  recording / json.dumps and flush: {times['hooklog'] / times['plain']:.2f}")


def comparing(folder, steps):
    """The runs diverge halfway, so half of all values differ."""
    with RunRecorder(folder / f"a{steps}") as a, RunRecorder(folder / f"b{steps}") as b:
        for step in range(steps):
            values = {key: random.random() for key in KEYS}
            a(Record("step", "train", step, step, 0, values))
            if step >= steps // 2:
                values = {key: value + 1 for key, value in values.items()}
            b(Record("step", "train", step, step, 0, values))
    output = subprocess.check_output([sys.executable, "-c", COMPARE, a.path, b.path])
    seconds, megabytes, compared, first = map(float, output.split())
    assert (compared, first) == (steps * len(KEYS), steps // 2)
    print(f"{steps:,} steps of {len(KEYS)} keys: {seconds:.1f} s of CPU, {megabytes:.0f} MB")
    return seconds


def wide_page(folder, keys=30_000, steps=10):
    """Each key differs, so each would have a chart and a row."""
    for name in "ab":
        with RunRecorder(folder / name) as recorder:
            for step in range(steps):
                values = {f"key{i}": random.random() for i in range(keys)}
                recorder(Record("step", "train", step, step, 0, values))
    start = time.process_time()
    result = compare_runs(folder / "a", folder / "b")
    compared = time.process_time()
    megabytes = len(result.html()) / 1e6
    print(f"{keys:,} keys of {steps} steps: {compared - start:.1f} s of CPU to compare")
    print(f"  their page: {time.process_time() - compared:.1f} s of CPU, {megabytes:.1f} MB")


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as name:
        for keys in (1, 5, 50):
            recording(Path(name), keys)
        short, long = comparing(Path(name), steps // 10), comparing(Path(name), steps)
        print(f"  the time for ten times the steps: {long / short:.1f} times")
        wide_page(Path(name))
