"""The monitors of a logbook, against the keys that the source of its trainer may log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hooklog._check.evaluator.values import HOLE, UNKNOWN, MetricValue, matches
from hooklog._check.facts import LogCall
from hooklog._check.finding import Finding
from hooklog._check.frameworks import LOGBOOK, home_made
from hooklog._check.readers.live_run import LiveRun
from hooklog._logbook.book import Logbook
from hooklog._preflight.monitor import LiveMonitor


def monitor_findings(
    book: Logbook, trainer: object, callbacks: Sequence[object], log: str
) -> Iterator[Finding]:
    """A finding for each monitor of `book` whose stage gets no epoch value of its key."""
    # The trainer's method may rename a key, so keys are followed through it to the logbook.
    framework = replace(home_made(log), log=LOGBOOK.log)
    run = LiveRun(framework, book.validator, trainer, callbacks, follows_log=True)
    # By itself that method could log any key. What counts is what its callers give it.
    wrappers = {f"{type(trainer).__name__}.{name}" for name in (log, *LOGBOOK.log)}
    calls = [call for call in run.calls if call.path[0].name not in wrappers]
    other_keys = set[str]().union(*(trace.other_keys for trace in run.traces))
    is_hidden = HOLE in other_keys or run.has_other_hooks() or run.may_log_unseen(book)
    # Without any call in view, it is the script's own loop that logs.
    is_complete = bool(calls) and not is_hidden
    for it in book.monitors:
        keys = _epoch_keys(book, it.stage, calls, other_keys - {HOLE})
        if not _has(keys, it.key):
            yield _missing(it.key, it.stage, keys, calls, is_complete)


def _epoch_keys(book: Logbook, stage: str, calls: list[LogCall], other_keys: set[str]) -> set[str]:
    keys = other_keys.union(*(_keys_of(call, stage) for call in calls if _runs_in(call, stage)))
    for name, inputs in book.derived.items():
        if all(_has(keys, key) for key in inputs):
            keys |= {name, f"{name}_epoch"}
    return keys


def _keys_of(call: LogCall, stage: str) -> set[str]:
    if type(call.value) is MetricValue and _has_default_levels(call):
        return {call.key}
    levels = (replace(call, stage=stage) if _stages(call) else call).levels
    if levels is None or all(levels):
        return {call.key, f"{call.key}_epoch"}
    return {call.key} if levels.on_epoch else set()


def _missing(key: str, stage: str, keys: set[str], calls: list[LogCall], certain: bool) -> Finding:
    monitor = LiveMonitor(f"Stage `{stage}`", key)
    namesakes = [call for call in calls if call.key == key]
    if not namesakes:
        return monitor.not_logged([it for it in keys if HOLE not in it], certain=certain)
    call = max(namesakes, key=lambda it: _runs_in(it, stage))
    logs = f"which {call.path[0].name} logs"
    if not _runs_in(call, stage):
        other = _stages(call)[0]
        fix = f"Pass stage={other!r} to monitor()."
        return monitor.fault(f"{logs} in stage `{other}`.", fix, certain=certain)
    # A value that cannot be seen may be a metric object, which is logged for the epoch.
    certain = certain and not (call.value is UNKNOWN and _has_default_levels(call))
    fix = "Log it with on_epoch=True."
    return monitor.fault(f"{logs} for each step only.", fix, certain=certain)


def _has(patterns: set[str], key: str) -> bool:
    return any(matches(pattern, key) for pattern in patterns)


def _has_default_levels(call: LogCall) -> bool:
    return call.option("on_step") is None and call.option("on_epoch") is None


def _runs_in(call: LogCall, stage: str) -> bool:
    return stage in (_stages(call) or [stage])


def _stages(call: LogCall) -> list[str]:
    """The stages that a call runs in; none if it logs into whichever is open."""
    places = call.validator.registry.loop.places if call.validator else {}
    return [call.stage] if call.stage else list(places.get(call.hook or "", ()))
