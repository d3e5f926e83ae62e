"""The checker's time and memory on the corpus, beside ruff's, and on ten copies of it.

python benchmarks/check.py FOLDER
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from check_corpus import fetch


def run(module, *args):
    """The wall time in seconds, and the peak memory in MB."""
    start = time.perf_counter()
    command = [Path(sys.executable).with_name(module), *args]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1), command
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main(folder):
    folder = fetch(Path(folder).absolute())
    os.chdir(folder)  # away from this repository's settings for ruff
    rounds = [(run("ruff", "check", "--no-cache"), run("hooklog", "check")) for _ in range(3)]
    (ruff, _), (ours, memory) = (min(times) for times in zip(*rounds, strict=True))
    files = sum(1 for _ in folder.rglob("*.py"))
    print(f"{files} files: hooklog check {ours:.2f} s, ruff check --no-cache {ruff:.2f} s")
    print(f"Time, against ruff: {ours / ruff:.2f}; peak memory {memory:.0f} MB")
    with tempfile.TemporaryDirectory() as copies:
        for number in range(10):
            shutil.copytree(folder, f"{copies}/{number}")
        tenfold, memory = run("hooklog", "check", copies)
    print(f"Ten copies: {tenfold:.2f} s, {memory:.0f} MB")
    print(f"Time for ten times the files: {tenfold / ours:.1f} times")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
