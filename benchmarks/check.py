"""The checker's time beside that of `ruff check --no-cache`, on released packages.

    python benchmarks/check.py FOLDER [--held-out]

It times the whole folder, each package by itself, and ten copies of the folder.
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from check_corpus import HELD_OUT, fetch

import hooklog

RUFF, OURS = ("ruff", "check", "--no-cache"), ("hooklog", "check")


def run(command, folder):
    """The wall time in seconds, and the peak memory in MB."""
    program, *args = command
    start = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name(program), *args],
        cwd=folder,  # away from this repository's settings for ruff
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1), command
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def best(folder, rounds=3):
    """The best (time, memory) of ruff, and of the checker."""
    results = [(run(RUFF, folder), run(OURS, folder)) for _ in range(rounds)]
    return [min(column) for column in zip(*results, strict=True)]


def report_packages(folder):
    with tempfile.TemporaryDirectory() as empty:
        Path(empty, "empty.py").touch()
        (_, _), (start_up, _) = best(empty, rounds=5)
    rows = []
    for package in sorted(it for it in folder.iterdir() if not it.name.startswith(".")):
        (ruff, _), (ours, _) = best(package)
        rows.append(((ours - start_up) / ruff, package.name, ours - start_up))
    print(f"Without the checker's start-up of {start_up:.2f} s, the slowest packages against ruff:")
    for ratio, name, seconds in sorted(rows, reverse=True)[:5]:
        print(f"  {name}: {ratio:.1f} times, {seconds:.2f} s")


def main(folder, *options):
    compileall.compile_dir(hooklog.__path__[0], quiet=1)  # as pip does when it installs
    folder = fetch(Path(folder).absolute(), HELD_OUT.split() if "--held-out" in options else ())
    (ruff, _), (ours, memory) = best(folder)
    files = sum(1 for _ in folder.rglob("*.py"))
    print(f"{files} files: hooklog check {ours:.2f} s, ruff check --no-cache {ruff:.2f} s")
    print(f"Time, against ruff: {ours / ruff:.2f}; peak memory {memory:.0f} MB")
    report_packages(folder)
    with tempfile.TemporaryDirectory() as copies:
        for number in range(10):
            shutil.copytree(folder, f"{copies}/{number}")
        tenfold, memory = run(OURS, copies)
    print(f"Ten copies: {tenfold:.2f} s, {memory:.0f} MB")
    print(f"Time for ten times the files: {tenfold / ours:.1f} times")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
