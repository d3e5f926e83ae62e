"""Checking one project: reading its files, judging the facts, and keeping what was asked for."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

from hooklog._check import codes
from hooklog._check.codes import hl000_unreadable_file, hl011_bad_ignore
from hooklog._check.discover import is_under
from hooklog._check.facts import Facts
from hooklog._check.finding import Finding, Result, Skip
from hooklog._check.frameworks import FRAMEWORKS, LIGHTNING, MONITOR_WORDS
from hooklog._check.ignores import Ignores
from hooklog._check.keys import SourceMonitor
from hooklog._check.place import Place
from hooklog._check.policy import Policy
from hooklog._check.readers.configs import ConfigFile
from hooklog._check.readers.pairing import MonitorReader
from hooklog._check.readers.prefilter import Prefilter, code_in
from hooklog._check.readers.program import Program
from hooklog._check.readers.python import PythonReader
from hooklog._check.source import read_bytes

_MAY_MONITOR = re.compile("|".join(["monitor", *MONITOR_WORDS]))


def check_project(
    root: str,
    files: list[str],
    make_policy: Callable[[], Policy],
    elsewhere: dict[str, set[str]],
    asked: set[str],
) -> Result:
    """Judge all `files` of the project at `root`, and keep what concerns the paths in `asked`.

    `elsewhere` has the folders in which the packages of the whole call lie, by their names.
    """
    policy = make_policy()
    program = Program(root, policy.settings, elsewhere)
    configs, contents = [], {}
    for path in files:
        with program.reading(path):
            if path.lower().endswith((".yaml", ".yml")):
                configs.append(ConfigFile(path, read_bytes(path)))
            else:
                contents[path] = code_in(path)
    prefilter = Prefilter(program, contents)
    python = PythonReader(program, prefilter, policy, sorted(asked & contents.keys()))
    return _Project(python, configs, policy, asked).check()


class _Project:
    def __init__(
        self, python: PythonReader, configs: list[ConfigFile], policy: Policy, asked: set[str]
    ) -> None:
        self._python, self._program, self._policy = python, python.program, policy
        self._configs = [config for config in configs if _MAY_MONITOR.search(config.text)]
        self._is_asked = cache(lambda path: is_under(path, asked) and not policy.excludes(path))
        self._facts = python.facts()
        self._read: list[SourceMonitor | Skip] = []
        if policy.codes & {"HL006", "HL007", "HL013"}:
            self._read += map(self._if_supported, MonitorReader(python, configs).read(self._facts))
        self._monitors = [it for it in self._read if isinstance(it, SourceMonitor)]

    def _if_supported(self, monitor: SourceMonitor | Skip) -> SourceMonitor | Skip:
        oldest, first = self._policy.oldest_release, min(LIGHTNING.releases)
        if oldest is None or oldest >= first:
            return monitor
        if isinstance(monitor, Skip) or monitor.keys.framework is not LIGHTNING:
            return monitor
        reason = f"before Lightning {first}, a monitor also saw what a step returned"
        return Skip("monitor", monitor.step.place, reason)

    def check(self) -> Result:
        findings, skips = self._judge()
        findings = list(self._shown(self._unsilenced(findings, skips)))
        files = [*self._python.prefilter.contents, *(config.path for config in self._configs)]
        return Result(
            [finding for finding in findings if finding.code in self._policy.codes],
            [skip for skip in skips if self._is_asked(skip.place.path)],
            {it for it in _subjects(self._facts, self._monitors) if self._is_asked(it[1].path)},
            [self._policy.note, *self._notes()],
            sum(map(self._is_asked, files)),
        )

    def _judge(self) -> tuple[list[Finding], list[Skip]]:
        outcomes = [*codes.judge(self._facts, self._monitors), *self._python.skips, *self._read]
        # Templates are often not valid YAML, so that is a skip and no finding.
        outcomes += [config.failure for config in self._configs if config.failure]
        findings = [it for it in outcomes if isinstance(it, Finding)]
        # A call that one hook cannot judge counts as judged if it is faulty in another.
        faulty = {finding.place for finding in findings}
        return findings, [it for it in outcomes if isinstance(it, Skip) and it.place not in faulty]

    def _unsilenced(self, findings: list[Finding], skips: list[Skip]) -> Iterator[Finding]:
        """The findings that no comment silences, and the faults of the comments."""
        ignores = Ignores(file.source for file in self._program.files.values() if file)
        for config in self._configs:
            ignores.add(config.comments())
        yield from (finding for finding in findings if not ignores.silences(finding))
        unjudged = {skip.place.path for skip in skips} | self._program.failures.keys()
        monitored = {
            (place.path, line)
            for _, place, last_line in (monitor.step for monitor in self._monitors)
            for line in range(place.line, last_line + 1)
        }
        for comment in ignores:
            is_judged = comment.place.path not in unjudged
            yield from hl011_bad_ignore.check(comment, is_judged, comment.place[:2] in monitored)

    def _shown(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """A fault in a file that was not asked for is shown where the checked code leads to it."""
        failures, watched = self._program.failures, self._watched()
        for finding in findings:
            places = [step.place for step in finding.path] or [finding.place]
            inside = [it for it in places if self._is_asked(it.path) and it.path not in failures]
            if inside:
                yield replace(finding, place=inside[-1])
            elif (finding.code, finding.place) in watched:
                yield finding
        for path in filter(self._is_asked, failures):
            yield hl000_unreadable_file.check(path, failures[path])

    def _watched(self) -> set[tuple[str, Place]]:
        """A monitor elsewhere is reported too, if its key may have been renamed here."""
        places = [it.step.place for it in self._monitors if any(map(self._is_asked, it.keys.files))]
        return {("HL006", place) for place in places if not self._policy.excludes(place.path)}

    def _notes(self) -> Iterator[str]:
        if any(cls.framework is LIGHTNING for cls in self._facts.classes):
            return
        for framework in FRAMEWORKS:
            if framework.uses_logbook and self._python.imports(*framework.packages):
                yield (
                    f"this project uses {framework.title}: only calls on a logbook are checked, "
                    "and not the framework's monitors (`hooklog dry-run` checks those)"
                )


def _subjects(facts: Facts, monitors: list[SourceMonitor]) -> Iterator[tuple[str, Place]]:
    yield from (("class", cls.place) for cls in facts.classes)
    yield from (("call", call.place) for call in facts.calls)
    yield from (("monitor", monitor.step.place) for monitor in monitors)
