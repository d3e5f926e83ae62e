"""Checking paths: each project by its own rules, and on a core of its own if that pays."""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from hooklog._check.discover import discover
from hooklog._check.finding import Result
from hooklog._check.policy import Options, Policy
from hooklog._check.project import Project

PARALLEL_FROM = 500  # files
_MAX_WORKERS = 4  # each holds one project's syntax trees


def check(
    paths: Sequence[str], config_of: Callable[[Path], Path | None], options: Options
) -> Result:
    """Check files and folders. `config_of` finds the configuration of a folder.

    Raises:
        HookLogError: A path does not exist, or a configuration is wrong.
    """
    projects = sorted(discover(paths).items(), key=lambda item: -len(item[1]))
    files = [file for _, members in projects for file in members]
    asked = set(map(os.path.abspath, paths))
    elsewhere = _packages(files)
    jobs = []
    for root, members in projects:
        folder = root or os.path.commonpath(list(map(os.path.dirname, members)))
        policy = partial(Policy, folder, config_of(Path(folder)), options)
        jobs.append(partial(_check_project, root, members, policy, elsewhere, asked))
    return _merged(_run_all(jobs, pays_to_fork=len(files) >= PARALLEL_FROM))


def _check_project(
    root: str, files: list[str], policy: Callable[[], Policy], *surroundings: Any
) -> Result:
    return Project(root, files, policy(), *surroundings).check()


def _merged(results: list[Result]) -> Result:
    skips = {(skip.what, skip.place): skip for result in results for skip in result.skips}
    findings = {finding for result in results for finding in result.findings}
    return Result(
        findings=sorted(findings, key=lambda it: (it.place.order(), it.code, it.message)),
        skips=sorted(skips.values(), key=lambda skip: skip.place.order()),
        judged={it for result in results for it in result.judged} - skips.keys(),
        notes=list(dict.fromkeys(note for result in results for note in result.notes)),
        files=sum(result.files for result in results),
    )


def _run_all(jobs: Sequence[Callable[[], Result]], pays_to_fork: bool) -> list[Result]:
    # Only a fork starts fast enough, and only a process with one thread may fork.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    workers = min(len(jobs), cores, _MAX_WORKERS)
    if pays_to_fork and workers > 1 and threading.active_count() == 1:
        # A sandbox may have no semaphores.
        with suppress(OSError), ProcessPoolExecutor(workers, get_context("fork")) as pool:
            return [future.result() for future in list(map(pool.submit, jobs))]
    return [job() for job in jobs]


def _packages(files: list[str]) -> dict[str, set[str]]:
    """The folders from which each top-level package can be imported."""
    packages = {folder for folder, name in map(os.path.split, files) if name == "__init__.py"}
    found = defaultdict(set)
    for folder, name in map(os.path.split, packages):
        if folder not in packages:
            found[name].add(folder)
    return found
