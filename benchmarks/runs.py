"""The cost of recording a run, and the time and memory that comparing two long ones takes.

Usage: python benchmarks/runs.py [STEPS]
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import best_times, verdict

from hooklog import Record
from hooklog.runs import RunRecorder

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
    verdict("  recording / json.dumps and flush", times["hooklog"] / times["plain"], at_most=1.5)


def comparing(folder, steps):
    """The runs part halfway, so half of all values differ."""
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
    return seconds, megabytes


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as name:
        for keys in (1, 5, 50):
            recording(Path(name), keys)
        short, _ = comparing(Path(name), steps // 10)
        long, megabytes = comparing(Path(name), steps)
    verdict("peak memory, MB", megabytes, at_most=300)
    verdict("time for ten times the steps", long / short, at_most=11)
