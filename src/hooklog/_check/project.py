"""Checking one project: reading its files, judging the facts, and keeping what was asked for."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from hooklog._check import codes
from hooklog._check.codes import hl011_bad_ignore
from hooklog._check.codes import monitors as monitor_codes
from hooklog._check.discover import is_under
from hooklog._check.facts import Facts
from hooklog._check.finding import CheckFinding, Place, Result, Skip
from hooklog._check.frameworks import FRAMEWORKS, LIGHTNING, MONITOR_WORDS
from hooklog._check.ignores import Ignores
from hooklog._check.keys import SourceMonitor
from hooklog._check.policy import Policy
from hooklog._check.readers.configs import ConfigFile
from hooklog._check.readers.pairing import MonitorReader
from hooklog._check.readers.prefilter import Prefilter, code_in
from hooklog._check.readers.program import Program
from hooklog._check.readers.python import PythonReader
from hooklog._check.source import read_bytes

_MAY_MONITOR = re.compile("|".join(["monitor", *MONITOR_WORDS]))


class Project:
    """The `files` of the project at `root`. All are judged, but only `asked` paths are reported.

    `elsewhere` has the folders in which the packages of the whole call lie, by their names.
    """

    def __init__(
        self,
        root: str,
        files: list[str],
        policy: Policy,
        elsewhere: dict[str, set[str]],
        asked: set[str],
    ) -> None:
        self._policy = policy
        self._program = program = Program(root, policy.settings, elsewhere)
        self._is_asked = cache(lambda path: is_under(path, asked) and not policy.excludes(path))
        self._configs = []
        self._contents = {}
        for path in files:
            with program.reading(path):
                if path.lower().endswith((".yaml", ".yml")):
                    self._configs.append(ConfigFile(path, read_bytes(path)))
                else:
                    self._contents[path] = code_in(path)
        named = sorted(asked & self._contents.keys())
        self._python = PythonReader(program, Prefilter(program, self._contents), policy, named)
        self._monitors: dict[Place, SourceMonitor] = {}

    def check(self) -> Result:
        """Judge the project."""
        facts = self._python.facts()
        outcomes = list(codes.judge(facts))
        if self._policy.codes & {"HL006", "HL007", "HL013"}:
            for monitor in MonitorReader(self._python, self._configs).read(facts):
                outcomes += self._judge_monitor(monitor)
        configs = [config for config in self._configs if _MAY_MONITOR.search(config.text)]
        # Templates are often not valid YAML, so that is a skip and no finding.
        outcomes += filter(None, [*self._python.skips, *(config.failure for config in configs)])
        findings, skips = _findings_and_skips(outcomes)
        findings = self._unsilenced(findings, skips, configs)

        return Result(
            findings=[it for it in self._shown(findings) if it.code in self._policy.codes],
            skips=[skip for skip in skips if self._is_asked(skip.place.path)],
            judged=self._judged(facts),
            notes=[self._policy.note, *self._other_frameworks()],
            files=sum(map(self._is_asked, [*self._contents, *(it.path for it in configs)])),
        )

    def _judged(self, facts: Facts) -> set[tuple[str, Place]]:
        judged = {("class", cls.place) for cls, _ in facts.classes}
        judged |= {("call", call.place) for call in facts.calls}
        judged |= {("monitor", place) for place in self._monitors}
        return {(what, place) for what, place in judged if self._is_asked(place.path)}

    def _judge_monitor(self, monitor: SourceMonitor | Skip) -> list[CheckFinding | Skip]:
        if isinstance(monitor, Skip):
            return [monitor]
        first = min(LIGHTNING.releases)
        if monitor.keys.framework is LIGHTNING and (self._policy.oldest_release or first) < first:
            reason = f"before Lightning {first}, a monitor also saw what a step returned"
            return [Skip("monitor", monitor.link.place, reason)]
        self._monitors[monitor.link.place] = monitor
        return list(monitor_codes.check(monitor))

    def _unsilenced(
        self, findings: list[CheckFinding], skips: list[Skip], configs: list[ConfigFile]
    ) -> list[CheckFinding]:
        """The findings that no comment silences, and the faults of the comments."""
        ignores = Ignores(file.source for file in self._program.files.values() if file)
        for config in configs:
            ignores.add(config.comments())
        findings = [finding for finding in findings if not ignores.silences(finding)]
        unjudged = {skip.place.path for skip in skips} | self._program.failures.keys()
        return [*findings, *hl011_bad_ignore.check(ignores, unjudged, self._monitors.values())]

    def _shown(self, findings: list[CheckFinding]) -> Iterator[CheckFinding]:
        """The findings that concern the files that were asked for, with HL000 for those unread."""
        failures = self._program.failures
        for path in filter(self._is_asked, failures):
            error = failures[path]
            place = Place(path, error.line, cell=error.cell)
            message = f"This file is not checked: {error.problem}."
            yield CheckFinding("HL000", place, message, error.fix)
        for finding in findings:
            # A fault in another file is shown where the checked code leads to it.
            places = [link.place for link in finding.path] or [finding.place]
            inside = [it for it in places if self._is_asked(it.path) and it.path not in failures]
            if inside:
                yield replace(finding, place=inside[-1])
            elif finding.code == "HL006" and self._may_be_renamed(finding.place):
                yield finding

    def _may_be_renamed(self, place: Place) -> bool:
        """Whether the key of a monitor elsewhere would be logged in a file that was asked for."""
        files = self._monitors[place].keys.files
        return not self._policy.excludes(place.path) and any(map(self._is_asked, files))

    def _other_frameworks(self) -> Iterator[str]:
        """A note for each framework that the project uses in place of Lightning."""
        if any(cls.framework is LIGHTNING for cls in self._python.classes):
            return
        for framework in FRAMEWORKS:
            if framework.uses_logbook and self._python.imports(*framework.packages):
                yield (
                    f"this project uses {framework.title}: only calls on a logbook are checked, "
                    "and not the framework's monitors (`hooklog dry-run` checks those)"
                )


def _findings_and_skips(
    outcomes: list[CheckFinding | Skip],
) -> tuple[list[CheckFinding], list[Skip]]:
    """Split the outcomes. A call that is faulty in one hook is not also a skip for another."""
    findings = [it for it in outcomes if isinstance(it, CheckFinding)]
    faulty = {finding.place for finding in findings}
    return findings, [it for it in outcomes if isinstance(it, Skip) and it.place not in faulty]
