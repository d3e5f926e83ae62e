"""Checking paths: each project by its own rules."""

import ast
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from hooklog._check import lightning
from hooklog._check.classes import SourceClass
from hooklog._check.dead_hooks import dead_hooks, mentions, suspects
from hooklog._check.discover import Found, Patterns, discover
from hooklog._check.finding import Finding
from hooklog._check.monitors import monitor_faults
from hooklog._check.notebook import code_cells
from hooklog._check.prefilter import select
from hooklog._check.program import Program, Scope
from hooklog._check.registries import names_a_registry, registry_of
from hooklog._check.report import Report
from hooklog._check.requirement import Target, detect_preset
from hooklog._check.settings import Settings
from hooklog._check.source import MAX_CODE_BYTES, TOO_DEEP, SourceError, read_bytes, shown
from hooklog._check.trace import Trace
from hooklog._check.values import Role
from hooklog._check.verdicts import call_faults
from hooklog._core.errors import RuleError
from hooklog._core.extras import release
from hooklog._core.rule import Rule
from hooklog._core.rulefile import load_rules, preset_path

Rules = Mapping[str, Rule]


@dataclass
class Options:
    """What the command line asks for. `config_of` finds the configuration of a folder."""

    config_of: Callable[[Path], Path | None] = lambda folder: None
    preset: str | None = None
    preset_alone: bool = False  # the configuration gives its [check] settings, but no rules
    select: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    exclude: Sequence[str] = ()


@dataclass
class Result:
    reports: list[Report] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # which rules were used
    files: int = 0


def check(paths: Sequence[str], options: Options) -> Result:
    files = discover(paths)
    projects: dict[str | None, list[Found]] = {}
    for file in files:
        projects.setdefault(file.root, []).append(file)
    elsewhere, load = _packages(files), cache(load_rules)
    result, paths_asked = Result(), {file.path for file in files}
    for root, members in projects.items():
        folder = root or os.path.commonpath([os.path.dirname(file.path) for file in members])
        project = _Project(root, folder, options, elsewhere, load)
        result.reports += project.check(members, paths_asked)
        result.files += len(project.checked)
        result.notes.append(project.note)
    result.reports = sorted(set(result.reports), key=Report.order)
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _packages(files: Sequence[Found]) -> dict[str, set[str]]:
    """The folders from which each top-level package or module can be imported."""
    packages = {os.path.dirname(f.path) for f in files if os.path.basename(f.path) == "__init__.py"}
    found: dict[str, set[str]] = {}
    for path in (*packages, *(file.path.removesuffix(".py") for file in files)):
        folder, name = os.path.split(path)
        if folder not in packages:
            found.setdefault(name, set()).add(folder)
    return found


class _Project:
    def __init__(
        self,
        root: str | None,
        folder: str,
        options: Options,
        elsewhere: Mapping[str, set[str]],
        load: Callable[..., Rules],
    ) -> None:
        config = options.config_of(Path(folder))
        settings = Settings.read(config)
        wanted = settings.select if options.select is None else options.select
        ignore = (*(settings.ignore if options.select is None else ()), *options.ignore)
        self.codes = set(wanted) - set(ignore)
        excludes = {os.getcwd(): options.exclude}
        self.excludes = [Patterns.of(*item) for item in excludes.items() if item[1]]
        if config and settings.exclude:
            self.excludes.append(Patterns.of(os.path.abspath(config.parent), settings.exclude))
        self.program = Program(root or "", settings, elsewhere)
        self.folder, self.elsewhere = folder, elsewhere

        target = Target(options.preset, "as asked") if options.preset else detect_preset(folder)
        preset, why, self.oldest = target
        if self.oldest and self.oldest < (1, 5):  # monitors then also saw what a step returned
            self.codes -= {"HL006", "HL007"}
        self.rules = load(preset_path(preset))
        self.note = f"using the preset {preset} ({why})"
        self.own_rules: Rules = self.rules if options.preset else {}
        if config and not options.preset_alone:
            self.rules = load(config, preset)
            self.note = f"using {shown(str(config))} over the preset {preset} ({why})"
            try:
                self.own_rules = load(config, options.preset)
            except RuleError:  # it removes hooks of the preset, so it is meant to lie over it
                self.own_rules = self.rules
            if self.own_rules and self.own_rules == self.rules:
                self.note = f"using the rules of {shown(str(config))}"
        self.checked: dict[str, bytes] = {}
        self.traces: dict[SourceClass, Trace] = {}
        self.full_traces: dict[SourceClass, Trace] = {}

    def check(self, files: Sequence[Found], asked: set[str]) -> Iterator[Report]:
        chosen = self._read(files)
        findings: list[Finding] = []
        for step in (self._check_classes, self._check_monitors):
            for file in chosen:
                try:
                    findings += step(file)
                except RecursionError:
                    self.program.failures[file.source.path] = SourceError(*TOO_DEEP)
        findings += call_faults(list(self.traces.values()))
        for finding in findings:
            # A fault in a file that was not asked for is shown where the checked code leads to it.
            paths = [step.source.path for step in finding.path]
            inside = [
                path in asked and path not in self.program.failures and not self._excluded(path)
                for path in paths
            ]
            if finding.code in self.codes and any(inside) and not finding.silenced:
                yield Report.of(finding, len(inside) - 1 - inside[::-1].index(True))
        for path, error in self.program.failures.items():
            if "HL000" in self.codes and not self._excluded(path):
                yield Report.of_failure(path, error)

    def _excluded(self, path: str) -> bool:
        return any(patterns.verdict(path) for patterns in self.excludes)

    def _read(self, files: Sequence[Found]) -> list[Scope]:
        always = []
        for path, _, named in files:
            if self._excluded(path):
                continue
            try:
                data = read_bytes(path)
            except SourceError as error:
                self.program.failures[path] = error
                continue
            if path.lower().endswith(".ipynb"):
                try:
                    data = "\n".join(code_cells(data).values()).encode(errors="replace")
                except SourceError:
                    named = True
            self.checked[path] = data[: MAX_CODE_BYTES * 4]
            always += [path] * (named or self._builds_on_another_project(data))
        return select(self.program, self.checked, always, suspects(self.rules))

    def _builds_on_another_project(self, data: bytes) -> bool:
        """The helpers of another project are not known by name, so any hook may call them."""
        if not re.search(rb"def (?:on_|predict_step)", data):
            return False
        names = re.findall(rb"^\s*(?:from|import) +(\w+)", data, re.MULTILINE)
        homes = [self.elsewhere.get(name.decode(), ()) for name in set(names)]
        return any(len(home) == 1 and not min(home).startswith(self.folder) for home in homes)

    def _trace(self, cls: SourceClass) -> Trace:
        if cls not in self.traces:
            assert cls.role is not None
            rules = self.rules
            if cls.role in (Role.OWN, Role.OWN_CALLBACK):
                rules = self.own_rules or ({} if cls.guard else rules)
            if names_a_registry(cls):
                registry = registry_of(cls)
                rules = registry if registry is not None else rules if self.own_rules else {}
            self.traces[cls] = Trace(cls, cls.role, rules, quick=True)
            self.traces[cls].follow_hooks()
        return self.traces[cls]

    def _check_classes(self, file: Scope) -> Iterator[Finding]:
        for node, parents in file.source.definitions:
            cls = file.inner(*parents, node).cls if isinstance(node, ast.ClassDef) else None
            if cls is not None and cls.role is not None:
                rules = self._trace(cls).rules
                methods = {n: m for n, m in cls.methods().items() if _is_unconditional(cls, n)}
                called = partial(self._may_call, cls)
                yield from dead_hooks(methods, cls.role, rules, called) if rules else ()

    def _may_call(self, cls: SourceClass, name: str) -> bool:
        removed_in = lightning.history()[1].get(name)
        if removed_in and self.oldest and self.oldest < release(removed_in):
            return True
        word, family = name.encode(), [source.text for source in cls.sources]
        others = [data.decode(errors="replace") for data in self.checked.values() if word in data]
        heirs = re.compile(rf"class \w+\([^)]*\b{re.escape(cls.name)}\b")
        family += filter(heirs.search, others)
        return cls.has_unknown_base or mentions(name, family, others)

    def _check_monitors(self, file: Scope) -> Iterator[Finding]:
        if self.codes & {"HL006", "HL007"}:
            yield from monitor_faults(file, self.traces, self._trace_fully)

    def _trace_fully(self, cls: SourceClass) -> Trace:
        if cls not in self.full_traces:
            quick = self._trace(cls)
            self.full_traces[cls] = trace = Trace(cls, quick.role, quick.rules)
            trace.follow_hooks()
            trace.follow_the_rest()
        return self.full_traces[cls]


def _is_unconditional(cls: SourceClass, name: str) -> bool:
    """A method under an `if` is often there for some versions of Lightning only."""
    bindings = next(base.scope.bindings for base in cls.lineage if name in base.scope.bindings)
    return not bindings[name][-1][1]
