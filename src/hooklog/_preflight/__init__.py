"""Checks live objects before their run starts.

`live` shows the objects to the checker's evaluator, and `run` traces them. `logbook` and
`lightning` gather the facts about the monitors of a logbook and of a Lightning fit.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import home_made
from hooklog._check.report import finding_text
from hooklog._core.errors import HookLogError, HookLogWarning, RuleError
from hooklog._core.registry import Registry
from hooklog._core.text import printable
from hooklog._core.validator import Validator
from hooklog._logbook.book import Logbook
from hooklog._preflight.logbook import monitor_findings
from hooklog._preflight.run import LiveRun


class PreflightError(HookLogError):
    """The run is certain to fail.

    Attributes:
        problems: The code and the text of each fault.
    """

    def __init__(self, problems: Sequence[tuple[str, str]]) -> None:
        self.problems = tuple(problems)
        count = f"{len(problems)} faults" if len(problems) > 1 else "a fault"
        texts = "\n\n".join(text for _, text in problems)
        super().__init__(f"Preflight found {count} that this run is certain to hit.\n\n{texts}")


def preflight(
    rules: Registry | Logbook,
    trainer: object,
    callbacks: Iterable[object] = (),
    *,
    log: str = "log",
) -> None:
    """Check a trainer and its callbacks before the run, without calling any of their code.

    What may fail, or never runs, is a `HookLogWarning`.

    Args:
        rules: The registry, or the logbook, whose monitors are then checked too.
        trainer: The object that has the logging method or holds the logbook. Its methods that
            are named like hooks are checked as hooks.
        callbacks: All other objects whose hooks the trainer calls. Each hook is taken to get the
            trainer or the logbook as its first argument.
        log: The name of the trainer's logging method.

    Raises:
        PreflightError: With each call that is certain to raise when its hook runs, and each
            monitor whose key nothing logs.
        RuleError: An argument is not of the kind described.
    """
    callbacks = _check_arguments(rules, trainer, callbacks, log)
    validator = rules.validator if isinstance(rules, Logbook) else Validator(rules)
    findings = LiveRun(home_made(log), validator, trainer, callbacks).findings()
    if isinstance(rules, Logbook) and rules.monitors:
        findings += monitor_findings(rules, trainer, callbacks, log)
    if validator.on_violation != "raise":
        findings = [replace(finding, certain=False) for finding in findings]
    report(findings)


def report(findings: Iterable[CheckFinding], *, warn: bool = True) -> None:
    """Raise one error for the findings that are certain, after a warning for each other one."""
    problems = []
    for finding in dict.fromkeys(findings):
        if finding.certain:
            problems.append((finding.code, _text(finding)))
        elif warn:
            place = finding.place._replace(text="")  # Python shows a warning's line itself
            text = _text(replace(finding, place=place))
            warnings.warn_explicit(text, HookLogWarning, place.path or "preflight", place.line)
    if problems:
        raise PreflightError(problems)


def _text(finding: CheckFinding) -> str:
    if finding.place.path:
        return finding_text(finding)
    return f"{finding.code} {printable(finding.message)}\n  fix: {printable(finding.fix)}"


def _check_arguments(rules: object, trainer: object, callbacks: object, log: str) -> list[object]:
    """Return the callbacks as a list. With a wrong argument, nothing would be checked."""
    if not isinstance(rules, Registry | Logbook):
        raise RuleError(f"pass a Registry or a Logbook, got {rules!r:.80}.", key="rules")
    if isinstance(callbacks, str | dict) or not isinstance(callbacks, Iterable):
        raise RuleError(f"pass a list of callbacks, got {callbacks!r:.80}.", key="callbacks")
    listed = list(callbacks)
    for given in (trainer, *listed):
        if isinstance(given, type):
            raise RuleError(f"preflight() takes objects, got the class `{given.__name__}`.")
    held = (rules, *getattr(trainer, "__dict__", {}).values())
    uses_logbook = log == "log" and any(isinstance(it, Logbook) for it in held)
    if not uses_logbook and not (isinstance(log, str) and hasattr(trainer, log)):
        problem = f"`{type(trainer).__name__}` has no method {log!r:.80}."
        raise RuleError(f"{problem} Pass the name of its logging method.", key="log")
    return listed
