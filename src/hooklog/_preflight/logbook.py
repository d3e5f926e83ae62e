"""The monitors of a logbook, against the keys that the source of its trainer may log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hooklog._check.evaluator.values import HOLE
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import LOGBOOK, home_made
from hooklog._check.keys import Key, LoggedKeys, keys_of
from hooklog._check.readers.logbooks import logbook_watch
from hooklog._core.monitors import NOT_LOGGED, Logged, judge_monitor
from hooklog._logbook.book import Logbook
from hooklog._preflight.run import SEEMS_NOT_LOGGED, LiveRun


def monitor_findings(
    book: Logbook, trainer: object, callbacks: Sequence[object], log: str
) -> Iterator[CheckFinding]:
    """The faults of the monitors of `book`."""
    # The trainer's method may rename a key, so keys are followed through it to the logbook.
    framework = replace(home_made(log), log=LOGBOOK.log)
    run = LiveRun(framework, book.validator, trainer, callbacks, follows_log=True)
    keys, is_complete = _logged_keys(run, book, log)
    absent = NOT_LOGGED if is_complete else SEEMS_NOT_LOGGED
    watches = [logbook_watch(it.key, it.stage, it.mode) for it in book.monitors]
    for stage in {watch.stage for watch in watches}:
        _add_derived(keys, book, stage)
    for watch in watches:
        matching = keys.matching(watch.key)
        logged = [replace(it.logged_as(watch.key), conditional=it.conditional) for it in matching]
        logged += [it for it in keys.facts() if it.key != watch.key]
        verdict = judge_monitor(watch, logged, watches, absent)
        for finding in run.monitor_findings(verdict, matching):
            yield replace(finding, certain=finding.certain and is_complete)


def _logged_keys(run: LiveRun, book: Logbook, log: str) -> tuple[LoggedKeys, bool]:
    """The keys that the run's code logs, and whether no other code can log any."""
    # By itself the trainer's method could log any key. What counts is what its callers give it.
    wrappers = {f"{run.live.module.name}.{name}" for name in (log, *LOGBOOK.log)}
    traced = [
        key for it in run.traces for key in keys_of(it, LOGBOOK) if key.source not in wrappers
    ]
    keys = LoggedKeys(LOGBOOK)
    keys.add(*(key for key in traced if key != Key(HOLE)))
    if Key(HOLE) in traced or run.has_other_hooks() or run.may_log_unseen(book):
        return keys, False
    # Without any call in view, it is the script's own loop that logs.
    return keys, any(key.call for key in traced)


def _add_derived(keys: LoggedKeys, book: Logbook, stage: str | None) -> None:
    """Add each derived value whose keys all have an epoch value in `stage`."""

    def arrives(name: str) -> bool:
        logged: list[Logged] = [it.logged_as(name) for it in keys.matching(name)]
        return judge_monitor(logbook_watch(name, str(stage), None), logged).fed_by is not None

    for name, inputs in book.derived.items():
        if all(map(arrives, inputs)):
            keys.add(Key(name, stage=stage), Key(f"{name}_epoch", stage=stage))
