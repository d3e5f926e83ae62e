"""Checking one project: reading its files, judging the facts, and keeping what was asked for."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from hooklog._check import codes
from hooklog._check.codes import hl011_bad_ignore
from hooklog._check.codes import monitors as monitor_codes
from hooklog._check.discover import is_under
from hooklog._check.finding import CheckFinding, Result, Skip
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
    configs = []
    contents = {}
    for path in files:
        with program.reading(path):
            if path.lower().endswith((".yaml", ".yml")):
                configs.append(ConfigFile(path, read_bytes(path)))
            else:
                contents[path] = code_in(path)
    named = sorted(asked & contents.keys())
    python = PythonReader(program, Prefilter(program, contents), policy, named)
    facts = python.facts()
    read = []
    if policy.codes & {"HL006", "HL007", "HL013"}:
        read = [_if_supported(it, policy) for it in MonitorReader(python, configs).read(facts)]
    monitors = [it for it in read if isinstance(it, SourceMonitor)]
    configs = [config for config in configs if _MAY_MONITOR.search(config.text)]

    outcomes = list(codes.judge(facts))
    for monitor in monitors:
        outcomes += monitor_codes.check(monitor)
    outcomes += python.skips
    outcomes += [it for it in read if isinstance(it, Skip)]
    # Templates are often not valid YAML, so that is a skip and no finding.
    outcomes += [config.failure for config in configs if config.failure]
    findings = [it for it in outcomes if isinstance(it, CheckFinding)]
    # A call that one hook cannot judge counts as judged if it is faulty in another.
    faulty = {finding.place for finding in findings}
    skips = [it for it in outcomes if isinstance(it, Skip) and it.place not in faulty]

    ignores = Ignores(file.source for file in program.files.values() if file)
    for config in configs:
        ignores.add(config.comments())
    findings = [finding for finding in findings if not ignores.silences(finding)]
    unjudged = {skip.place.path for skip in skips} | program.failures.keys()
    findings += hl011_bad_ignore.check(ignores, unjudged, monitors)

    is_asked = cache(lambda path: is_under(path, asked) and not policy.excludes(path))
    findings = _asked_for(findings, is_asked, program, monitors, policy)
    judged = {("class", cls.place) for cls in facts.classes}
    judged |= {("call", call.place) for call in facts.calls}
    judged |= {("monitor", monitor.link.place) for monitor in monitors}
    notes = [policy.note]
    if not any(cls.framework is LIGHTNING for cls in facts.classes):
        notes += [
            f"this project uses {framework.title}: only calls on a logbook are checked, "
            "and not the framework's monitors (`hooklog dry-run` checks those)"
            for framework in FRAMEWORKS
            if framework.uses_logbook and python.imports(*framework.packages)
        ]
    return Result(
        findings=[finding for finding in findings if finding.code in policy.codes],
        skips=[skip for skip in skips if is_asked(skip.place.path)],
        judged={(what, place) for what, place in judged if is_asked(place.path)},
        notes=notes,
        files=sum(map(is_asked, [*contents, *(config.path for config in configs)])),
    )


def _if_supported(monitor: SourceMonitor | Skip, policy: Policy) -> SourceMonitor | Skip:
    if isinstance(monitor, Skip) or monitor.keys.framework is not LIGHTNING:
        return monitor
    first = min(LIGHTNING.releases)
    if policy.oldest_release and policy.oldest_release < first:
        reason = f"before Lightning {first}, a monitor also saw what a step returned"
        return Skip("monitor", monitor.link.place, reason)
    return monitor


def _asked_for(
    findings: list[CheckFinding],
    is_asked: Callable[[str], bool],
    program: Program,
    monitors: list[SourceMonitor],
    policy: Policy,
) -> list[CheckFinding]:
    """The findings that concern the files that were asked for, with HL000 for those unread."""
    # A monitor elsewhere is reported too, if its key may have been renamed here.
    watched = {it.link.place for it in monitors if any(map(is_asked, it.keys.files))}
    shown = []
    for finding in findings:
        # A fault in another file is shown where the checked code leads to it.
        places = [link.place for link in finding.path] or [finding.place]
        inside = [it for it in places if is_asked(it.path) and it.path not in program.failures]
        is_watched = finding.code == "HL006" and finding.place in watched
        if inside:
            shown.append(replace(finding, place=inside[-1]))
        elif is_watched and not policy.excludes(finding.place.path):
            shown.append(finding)
    for path, error in program.failures.items():
        if is_asked(path):
            place = Place(path, error.line, cell=error.cell)
            message = f"This file is not checked: {error.problem}."
            shown.append(CheckFinding("HL000", place, message, error.fix))
    return shown
