"""Checking one project: reading its files, judging the facts, and keeping what was asked for."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hooklog._check import codes
from hooklog._check.codes import (
    hl000_unreadable_file,
    hl006_missing_key,
    hl007_last_batch,
    hl011_bad_ignore,
)
from hooklog._check.discover import YAML, Found
from hooklog._check.facts import Facts
from hooklog._check.finding import Finding, Result, Skip
from hooklog._check.frameworks import FRAMEWORKS, LIGHTNING
from hooklog._check.ignores import Ignores
from hooklog._check.keys import Monitor
from hooklog._check.place import Place
from hooklog._check.policy import Policy
from hooklog._check.readers.configs import ConfigFile
from hooklog._check.readers.notebook import code_cells
from hooklog._check.readers.pairing import MonitorReader
from hooklog._check.readers.prefilter import Prefilter
from hooklog._check.readers.program import Program
from hooklog._check.readers.python import PythonReader
from hooklog._check.readers.usage import ProjectVocabulary, imports
from hooklog._check.source import MAX_CODE_BYTES, SourceError, read_bytes


class Project:
    """One project, of which all `files` are read.

    `elsewhere` has the folders in which the checked packages lie, by the package's name. `asked`
    has the paths of the whole call, each with a final separator.
    """

    def __init__(
        self,
        files: Sequence[Found],
        policy: Policy,
        elsewhere: Mapping[str, set[str]],
        asked: tuple[str, ...],
    ) -> None:
        self._policy, self._asked = policy, asked
        self._program = Program(files[0].root or "", policy.settings, elsewhere)
        self._configs: list[ConfigFile] = []
        self._contents: dict[str, bytes] = {}
        for file in files:
            try:
                self._load(file.path)
            except SourceError as error:
                self._program.failures[file.path] = error
        self._prefilter = Prefilter(self._program, self._contents)
        named = [file.path for file in files if file.named and file.path in self._contents]
        self._python = PythonReader(self._program, self._prefilter, policy, named)

    def _load(self, path: str) -> None:
        data = read_bytes(path)
        if path.lower().endswith(YAML):
            self._configs.append(ConfigFile(path, data[: MAX_CODE_BYTES + 1]))
            return
        if path.lower().endswith(".ipynb"):
            data = "\n".join(code_cells(data).values()).encode(errors="replace")
        self._contents[path] = data[: MAX_CODE_BYTES + 1]

    def check(self) -> Result:
        """Judge the whole project, and keep what concerns the files that were asked for."""
        facts = self._python.facts()
        has_monitors = self._policy.codes & {"HL006", "HL007"}
        monitors = MonitorReader(self._python, self._configs).read() if has_monitors else []
        outcomes = [*codes.judge(facts), *self._python.skips, *self._judge_monitors(monitors)]
        ignores = self._ignores()
        findings = [it for it in outcomes if isinstance(it, Finding) and not ignores.silences(it)]
        skips = [*_skips(outcomes), *self._broken_configs()]
        findings += self._judge_ignores(ignores, skips)
        return Result(
            self._asked_findings(findings, monitors),
            [skip for skip in skips if self._is_asked(skip.place.path)],
            {it for it in _subjects(facts, monitors) if self._is_asked(it[1].path)},
            [self._policy.note, *self._notes(facts)],
            self._count_files(),
        )

    def _asked_findings(
        self, findings: list[Finding], monitors: list[Monitor | Skip]
    ) -> list[Finding]:
        # A monitor elsewhere is reported too if a key that it misses may have been renamed here.
        watched = {it.step.place for it in monitors if type(it) is Monitor and self._is_watched(it)}
        shown = [*filter(None, (self._as_shown(it, watched) for it in findings)), *self._failures()]
        return [finding for finding in shown if finding.code in self._policy.codes]

    def _is_asked(self, path: str) -> bool:
        return (path + os.sep).startswith(self._asked) and not self._policy.excludes(path)

    def _is_watched(self, monitor: Monitor) -> bool:
        if self._policy.excludes(monitor.step.place.path):
            return False
        return any(map(self._is_asked, monitor.keys.files))

    def _count_files(self) -> int:
        configs = [config.path for config in self._configs if "monitor" in config.text]
        return sum(map(self._is_asked, [*self._contents, *configs]))

    def _judge_monitors(self, monitors: list[Monitor | Skip]) -> Iterator[Finding | Skip]:
        vocabulary = ProjectVocabulary(self._prefilter.search, self._settings, self._words)
        for monitor in monitors:
            if isinstance(monitor, Skip):
                yield monitor
            elif it := hl006_missing_key.check(monitor, vocabulary) or hl007_last_batch.check(
                monitor
            ):
                yield it

    def _settings(self, pattern: str) -> Iterator[str]:
        return (text for config in self._configs for text in config.strings(pattern))

    def _words(self) -> set[str]:
        found = (re.findall("[a-z]+", config.text.lower()) for config in self._configs)
        return self._prefilter.words().union(*found)

    def _ignores(self) -> Ignores:
        ignores = Ignores(file.source for file in self._program.files.values() if file)
        for place, text in (it for config in self._configs for it in config.comments()):
            ignores.add(place, text)
        return ignores

    def _judge_ignores(self, ignores: Ignores, skips: list[Skip]) -> Iterator[Finding]:
        unjudged = {skip.place.path for skip in skips} | self._program.failures.keys()
        for comment in ignores:
            yield from hl011_bad_ignore.check(comment, comment.place.path not in unjudged)

    def _as_shown(self, finding: Finding, watched: set[Place]) -> Finding | None:
        """A fault in a file that was not asked for is shown where the checked code leads to it."""
        places = [step.place for step in finding.path] or [finding.place]
        failures = self._program.failures
        inside = [it for it in places if self._is_asked(it.path) and it.path not in failures]
        if inside:
            return replace(finding, place=inside[-1])
        return finding if finding.code == "HL006" and finding.place in watched else None

    def _failures(self) -> list[Finding]:
        failures = self._program.failures.items()
        return [hl000_unreadable_file.check(*it) for it in failures if self._is_asked(it[0])]

    def _broken_configs(self) -> Iterator[Skip]:
        """Templates are often not valid YAML, so this is no finding."""
        for config in self._configs:
            if config.error and "monitor" in config.text:
                yield Skip("file", Place(config.path, config.error.line), config.error.problem)

    def _notes(self, facts: Facts) -> Iterator[str]:
        if any(cls.framework is LIGHTNING for cls in facts.classes):
            return
        for framework in FRAMEWORKS:
            sources = self._prefilter.search("|".join(framework.packages))
            if framework.uses_logbook and any(imports(it, framework.packages) for it in sources):
                yield (
                    f"this project uses {framework.title}: only calls on a logbook are checked, "
                    "and no monitors (`hooklog dry-run` checks those)"
                )


def _skips(outcomes: list[Finding | Skip]) -> list[Skip]:
    """A call that one hook cannot judge counts as judged if it is faulty in another."""
    faulty = {it.place for it in outcomes if isinstance(it, Finding)}
    return [it for it in outcomes if isinstance(it, Skip) and it.place not in faulty]


def _subjects(facts: Facts, monitors: list[Monitor | Skip]) -> Iterator[tuple[str, Place]]:
    yield from (("class", cls.place) for cls in facts.classes)
    yield from (("call", call.place) for call in facts.calls)
    yield from (("monitor", it.step.place) for it in monitors if isinstance(it, Monitor))
