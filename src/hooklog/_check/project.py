"""Checking the files of one project."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from os import sep
from typing import NamedTuple

from hooklog._check import lightning
from hooklog._check.classes import SourceClass
from hooklog._check.dead_hooks import dead_hooks, mentions, suspects
from hooklog._check.discover import Found
from hooklog._check.finding import Finding
from hooklog._check.monitors import monitor_faults
from hooklog._check.notebook import code_cells
from hooklog._check.policy import Policy
from hooklog._check.prefilter import select
from hooklog._check.program import Program, Scope
from hooklog._check.registries import names_a_registry, registry_of
from hooklog._check.report import Report
from hooklog._check.source import MAX_CODE_BYTES, TOO_DEEP, SourceError, read_bytes
from hooklog._check.trace import Trace
from hooklog._check.values import Role
from hooklog._check.verdicts import call_faults
from hooklog._core.extras import release


class Result(NamedTuple):
    reports: list[Report]
    notes: list[str]  # which rules were used
    files: int


class Project:
    """`elsewhere` has the folders in which the checked packages lie, by the package's name."""

    def __init__(self, root: str, policy: Policy, elsewhere: Mapping[str, set[str]]) -> None:
        self.root, self.policy, self.elsewhere = root, policy, elsewhere
        self.program = Program(root, policy.settings, elsewhere)
        self.contents: dict[str, bytes] = {}
        self.traces: dict[SourceClass, Trace] = {}
        self.full_traces: dict[SourceClass, Trace] = {}
        self._files_with, self._mentions = cache(self._find_files_with), cache(mentions)

    def check(self, files: Sequence[Found], asked: tuple[str, ...]) -> Result:
        """`asked` has the paths of the whole call, each with a final separator."""
        policy, failures = self.policy, self.program.failures
        chosen = self._read([file for file in files if not policy.excludes(file.path)])
        findings: list[Finding] = []
        for step in (self._dead_hooks, self._monitors):
            for file in chosen:
                try:
                    findings += step(file)
                except RecursionError:
                    failures[file.source.path] = SourceError(*TOO_DEEP)
        findings += call_faults(list(self.traces.values()))
        reports = [Report.of_failure(*it) for it in failures.items() if not policy.excludes(it[0])]
        for finding in findings:
            # A fault in a file that was not asked for is shown where the checked code leads to it.
            inside = [
                index
                for index, path in enumerate(step.source.path for step in finding.path)
                if (path + sep).startswith(asked)
                and not (path in failures or policy.excludes(path))
            ]
            if inside and not finding.silenced:
                reports.append(Report.of(finding, inside[-1]))
        reports = [report for report in reports if report.code in policy.codes]
        return Result(reports, [policy.note], len(self.contents))

    def _read(self, files: Sequence[Found]) -> list[Scope]:
        always = []
        for path, _, named in files:
            try:
                data = read_bytes(path)
                if path.lower().endswith(".ipynb"):
                    data = "\n".join(code_cells(data).values()).encode(errors="replace")
            except SourceError as error:
                self.program.failures[path] = error
                continue
            self.contents[path] = data[: MAX_CODE_BYTES + 1]
            if named or len(data) > MAX_CODE_BYTES or self._builds_on_another_project(data):
                always.append(path)
        return select(self.program, self.contents, always, suspects(self.policy.rules))

    def _builds_on_another_project(self, data: bytes) -> bool:
        """The helpers of another project are not known by name, so any hook may call them."""
        if b"def on_" not in data and b"def predict_step" not in data:
            return False
        names = {*re.findall(rb"from +(\w+)", data), *re.findall(rb"\nimport +(\w+)", b"\n" + data)}
        homes = [self.elsewhere.get(name.decode(), ()) for name in names]
        return any(len(it) == 1 and not (min(it) + sep).startswith(self.root + sep) for it in homes)

    def _trace(self, cls: SourceClass) -> Trace:
        if cls not in self.traces:
            assert cls.role is not None
            rules, own_rules = self.policy.rules, self.policy.own_rules
            if cls.role in (Role.OWN, Role.OWN_CALLBACK):
                rules = own_rules or rules
            elif cls.source.has("Fabric(") and not cls.source.has("Trainer("):
                rules = {}  # Fabric has no hooks of its own, and lets a module log anywhere
            if names_a_registry(cls):
                registry = registry_of(cls)
                rules = registry if registry is not None else rules if own_rules else {}
            self.traces[cls] = Trace(
                cls, cls.role, rules, quick=True, own_log=self.policy.settings.log
            )
            self.traces[cls].follow_hooks()
        return self.traces[cls]

    def _trace_keys(self, cls: SourceClass, fully: bool) -> Trace:
        if not fully:
            return self._trace(cls)
        if cls not in self.full_traces:
            quick = self._trace(cls)
            self.full_traces[cls] = trace = Trace(cls, quick.role, quick.rules, for_keys=True)
            trace.follow_hooks()
            trace.follow_the_rest()
        return self.full_traces[cls]

    def _dead_hooks(self, file: Scope) -> Iterator[Finding]:
        """Traces each class of the file on the way."""
        for node, parents in file.source.definitions:
            cls = file.inner(*parents, node).cls if isinstance(node, ast.ClassDef) else None
            if cls and cls.role and (rules := self._trace(cls).rules):
                found = dead_hooks(cls.methods(), cls.role, rules, partial(self._may_call, cls))
                yield from (it for it in found if _is_unconditional(cls, str(it.hook)))

    def _may_call(self, cls: SourceClass, name: str) -> bool:
        removed_in, oldest = lightning.history()[1].get(name), self.policy.oldest
        if cls.has_unknown_base or (removed_in and oldest and oldest < release(removed_in)):
            return True
        others = self._files_with(name)
        family = [source.text for source in cls.sources]
        heirs = re.compile(rf"class \w+\([^)]{{0,500}}\b{re.escape(cls.name)}\b")
        family += [text for text in others if cls.name in text and heirs.search(text)]
        return self._mentions(name, tuple(family), others)

    def _find_files_with(self, name: str) -> tuple[str, ...]:
        """The text of the files that do more with `name` than define it."""
        word, files = name.encode(), self.contents.values()
        found = [data for data in files if data.count(word) > data.count(b"def " + word)]
        return tuple(data.decode(errors="replace") for data in found)

    def _monitors(self, file: Scope) -> Iterator[Finding]:
        if self.policy.codes & {"HL006", "HL007"}:
            yield from monitor_faults(file, self.traces, self._trace_keys)


def _is_unconditional(cls: SourceClass, name: str) -> bool:
    """A method under an `if` is often there for some versions of Lightning only."""
    bindings = next(base.scope.bindings for base in cls.lineage if name in base.scope.bindings)
    return not bindings[name][-1][1]
