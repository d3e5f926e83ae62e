"""The checker's findings for live objects, before their run starts."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from hooklog._check.codes import hl006_missing_key
from hooklog._check.evaluator.values import HOLE, UNKNOWN, MetricValue, is_constant, matches
from hooklog._check.facts import LogCall
from hooklog._check.finding import Finding
from hooklog._check.frameworks import LOGBOOK, home_made
from hooklog._check.place import Place
from hooklog._check.readers.live_run import LiveRun
from hooklog._check.report import finding_text
from hooklog._core.errors import HookLogError, HookLogWarning, RuleError
from hooklog._core.levels import key_names
from hooklog._core.registry import Registry
from hooklog._core.text import printable
from hooklog._core.validator import Validator
from hooklog._logbook.book import Logbook

NOWHERE = Place("")  # for a fault that is in no line of source, such as a monitor's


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
    callbacks = _checked(rules, trainer, callbacks, log)
    validator = rules.validator if isinstance(rules, Logbook) else Validator(rules)
    findings = LiveRun(home_made(log), validator, trainer, callbacks).findings()
    if isinstance(rules, Logbook) and rules.monitors:
        # The trainer's method may rename a key, so keys are followed through it to the logbook.
        framework = replace(home_made(log), log=LOGBOOK.log)
        run = LiveRun(framework, validator, trainer, callbacks, follows_log=True)
        findings += _monitor_findings(rules, run, log)
    if validator.on_violation != "raise":
        findings = [replace(finding, certain=False) for finding in findings]
    conclude(findings)


def conclude(findings: Iterable[Finding], *, warn: bool = True) -> None:
    """Raise one error for the findings that are certain, after a warning for each other one."""
    problems = []
    for finding in dict.fromkeys(findings):
        if finding.certain:
            problems.append((finding.code, _text(finding)))
        elif warn:
            path, line = finding.place[:2] if finding.place.path else ("preflight", 0)
            warnings.warn_explicit(_text(finding), HookLogWarning, path, line)
    if problems:
        raise PreflightError(problems)


def _text(finding: Finding) -> str:
    if finding.place.path:
        return finding_text(finding)
    return f"{finding.code} {printable(finding.message)}\n  fix: {printable(finding.fix)}"


def _checked(rules: object, trainer: object, callbacks: object, log: object) -> list[object]:
    """Return the callbacks as a list. With a wrong argument, nothing would be checked."""
    if not isinstance(rules, Registry | Logbook):
        raise RuleError(f"pass a Registry or a Logbook, got {rules!r:.80}.", key="rules")
    if isinstance(callbacks, str | dict) or not isinstance(callbacks, Iterable):
        raise RuleError(f"pass a list of callbacks, got {callbacks!r:.80}.", key="callbacks")
    listed = list(callbacks)
    for given in (trainer, *listed):
        if isinstance(given, type):
            raise RuleError(f"preflight() takes objects, got the class `{given.__name__}`.")
    if not _can_log(trainer, log, rules):
        problem = f"`{type(trainer).__name__}` has no method {log!r:.80}."
        raise RuleError(f"{problem} Pass the name of its logging method.", key="log")
    return listed


def _can_log(trainer: object, log: object, rules: object) -> bool:
    held = (rules, *getattr(trainer, "__dict__", {}).values())
    uses_logbook = log == "log" and any(isinstance(it, Logbook) for it in held)
    return uses_logbook or (isinstance(log, str) and hasattr(trainer, log))


def _monitor_findings(book: Logbook, run: LiveRun, log: str) -> Iterator[Finding]:
    # By itself a logging method could log any key. What counts is what its callers give it.
    wrappers = {f"{run.classes[0].name}.{name}" for name in (log, *LOGBOOK.log)}
    calls = [call for call in run.calls if call.path[0].name not in wrappers]
    others: set[str] = set().union(*(trace.other_keys for trace in run.traces))
    # Without any call in view, it is the script's own loop that logs.
    is_complete = bool(calls) and HOLE not in others and not _may_log_unseen(run, book)
    others.discard(HOLE)
    for monitor in book.monitors:
        known = others.union(*(_epoch_keys(call, monitor.stage) for call in calls))
        known = _with_derived(known, book)
        if not _has(known, monitor.key):
            yield _missing(monitor.key, monitor.stage, known, calls, is_complete)


def _may_log_unseen(run: LiveRun, book: Logbook) -> bool:
    is_shared = run.has_other_hooks() or run.is_held_by_a_part(run.objects[0], book)
    return is_shared or run.has_unread_code


def _missing(key: str, stage: str, known: set[str], calls: list[LogCall], sure: bool) -> Finding:
    owner, names = f"Stage `{stage}`", [name for name in known if HOLE not in name]
    message, fix = hl006_missing_key.text(owner, key, names, sure)
    namesakes = [call for call in calls if call.key == key]
    if namesakes:
        why, fix = _why_not(namesakes[0], stage)
        message = f"{owner} monitors `{key}`, which {namesakes[0].path[0].name} logs {why}."
    may_be_metric = any(_may_be_metric(call) and _runs_in(call, stage) for call in namesakes)
    return Finding("HL006", NOWHERE, message, fix, certain=sure and not may_be_metric)


def _epoch_keys(call: LogCall, stage: str) -> set[str]:
    """The keys that a call may give to an epoch of `stage`."""
    if not _runs_in(call, stage):
        return set()
    if type(call.value) is MetricValue and _has_no_levels(call):
        return {call.key}
    options = call.option("on_step"), call.option("on_epoch")
    if call.validator is None or call.hook is None or not all(map(is_constant, options)):
        return {call.key, f"{call.key}_epoch"}
    levels, _ = call.validator.judge(call.hook, *options, stage=stage if _stages(call) else None)
    if not any(levels):  # a refused call is a finding of its own
        return {call.key}
    return {call.key, str(key_names(call.key, levels)[1])} if levels.on_epoch else set()


def _may_be_metric(call: LogCall) -> bool:
    """A value that cannot be seen may be a metric object, which is logged for the epoch."""
    return call.value is UNKNOWN and _has_no_levels(call)


def _has_no_levels(call: LogCall) -> bool:
    return call.option("on_step") is None and call.option("on_epoch") is None


def _runs_in(call: LogCall, stage: str) -> bool:
    return stage in (_stages(call) or [stage])


def _stages(call: LogCall) -> list[str]:
    """The stages that a call runs in; none if it logs into whichever is open."""
    places = call.validator.registry.loop.places if call.validator else {}
    return [call.stage] if call.stage else list(places.get(call.hook or "", ()))


def _has(patterns: set[str], key: str) -> bool:
    return any(matches(pattern, key) for pattern in patterns)


def _with_derived(known: set[str], book: Logbook) -> set[str]:
    for name, keys in book.derived.items():
        if all(_has(known, key) for key in keys):
            known |= {name, f"{name}_epoch"}
    return known


def _why_not(call: LogCall, stage: str) -> tuple[str, str]:
    """Why a call of the monitored key does not feed its monitor, and the fix."""
    if not _runs_in(call, stage):
        other = _stages(call)[0]
        return f"in stage `{other}`", f"Pass stage={other!r} to monitor()."
    return "for each step only", "Log it with on_epoch=True."
