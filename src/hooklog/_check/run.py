"""Checking paths: each project by its own rules, and on a core of its own if that pays."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from hooklog._check.discover import Found, discover
from hooklog._check.finding import Finding, Result
from hooklog._check.policy import Options, Policy
from hooklog._check.project import Project

PARALLEL_FROM = 500  # files
_MAX_WORKERS = 4  # each holds one project's syntax trees

_Job = tuple[str, Path | None, list[Found]]


def check(
    paths: Sequence[str], config_of: Callable[[Path], Path | None], options: Options
) -> Result:
    """Check files and folders. `config_of` finds the configuration of a folder.

    Raises:
        HookLogError: A path does not exist, or a configuration is wrong.
    """
    files = discover(paths)
    jobs = _jobs(files, config_of)
    asked = tuple(os.path.join(os.path.abspath(path), "") for path in paths)
    work = partial(_check_project, options, _packages(files), asked)
    return _merge(_spread(work, jobs) if len(files) >= PARALLEL_FROM else list(map(work, jobs)))


def _jobs(files: list[Found], config_of: Callable[[Path], Path | None]) -> list[_Job]:
    """One for each project, the largest first."""
    projects: dict[str | None, list[Found]] = {}
    for file in files:
        projects.setdefault(file.root, []).append(file)
    jobs = []
    for root, members in sorted(projects.items(), key=lambda item: -len(item[1])):
        folder = root or os.path.commonpath([os.path.dirname(file.path) for file in members])
        jobs.append((folder, config_of(Path(folder)), members))
    return jobs


def _merge(results: list[Result]) -> Result:
    skips = {skip[:2]: skip for result in results for skip in result.skips}
    return Result(
        sorted({it for result in results for it in result.findings}, key=Finding.order),
        sorted(skips.values(), key=lambda skip: skip.place.order()),
        {it for result in results for it in result.judged} - skips.keys(),
        list(dict.fromkeys(note for result in results for note in result.notes)),
        sum(result.files for result in results),
    )


def _check_project(
    options: Options, elsewhere: dict[str, set[str]], asked: tuple[str, ...], job: _Job
) -> Result:
    folder, config, files = job
    return Project(files, Policy(folder, config, options), elsewhere, asked).check()


def _spread(work: Callable[[_Job], Result], jobs: list[_Job]) -> list[Result]:
    # Only a fork starts fast enough, and only a process with one thread may fork.
    if sys.platform == "linux" and threading.active_count() == 1:
        workers = min(len(jobs), len(os.sched_getaffinity(0)), _MAX_WORKERS)
        if workers > 1:
            from concurrent.futures import ProcessPoolExecutor
            from multiprocessing import get_context

            try:
                pool = ProcessPoolExecutor(workers, get_context("fork"))
            except (OSError, NotImplementedError):  # a sandbox without semaphores
                pass
            else:
                with pool:
                    return list(pool.map(work, jobs))
    return list(map(work, jobs))


def _packages(files: Sequence[Found]) -> dict[str, set[str]]:
    """The folders from which each top-level package can be imported."""
    packages = {file.path[:-12] for file in files if file.path.endswith(f"{os.sep}__init__.py")}
    found: dict[str, set[str]] = {}
    for folder, name in map(os.path.split, packages):
        if folder not in packages:
            found.setdefault(name, set()).add(folder)
    return found
