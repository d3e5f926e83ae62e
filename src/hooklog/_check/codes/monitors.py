"""HL006, HL007 and HL013: what the judge of monitors says, as far as the source can tell."""

from collections.abc import Iterator
from dataclasses import replace

from hooklog._check.evaluator.values import HOLE
from hooklog._check.finding import CheckFinding, Skip
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.keys import SourceMonitor, hidden
from hooklog._core.monitors import Logged, judge_monitor


def check(monitor: SourceMonitor) -> Iterator[CheckFinding | Skip]:
    """The faults of a monitor, and the reason if it cannot be told whether it gets its key."""
    link = monitor.link
    doubt = _doubt(monitor)
    watch = replace(monitor.watch, each_epoch=monitor.watch.each_epoch and not doubt)
    for fault in judge_monitor(watch, _logged(monitor), monitor.rivals).faults:
        if fault.code == "HL006" and doubt and not monitor.meant:
            yield Skip("monitor", link.place, doubt)
        elif fault.code == "HL006" and not fault.certain:
            reason = f"`{monitor.key}` gets an epoch value only if it is a metric object"
            yield Skip("monitor", link.place, reason)
        else:
            yield CheckFinding.of_monitor(fault, (link,), monitor.hook)


def _logged(monitor: SourceMonitor) -> list[Logged]:
    """The ways in which the monitor's key is seen to be logged, or else the keys to suggest."""
    key, keys = monitor.key, monitor.keys
    if monitor.is_built_in:
        return [Logged(key)]
    if monitor.is_logged:
        return [it.logged_as(key) for it in keys.matching(key) if HOLE not in it.pattern]
    if monitor.meant:
        return [Logged(name) for name in monitor.meant]
    logged = keys.facts()
    if keys.framework is LIGHTNING:
        logged += hidden(key, (), keys.tracker_keys, keys.step_keys)
    return logged


def _doubt(monitor: SourceMonitor) -> str:
    """Why the key may be logged in a way that is not seen; else nothing."""
    key = monitor.key
    computed = [it for it in monitor.keys.matching(key) if HOLE in it.pattern]
    if monitor.is_logged and monitor.keys.framework is LIGHTNING:
        computed = [it for it in computed if it.level != "step"]  # the others change nothing
    if monitor.unseen_code:
        return f"{monitor.unseen_code} may log `{key}`"
    if any(it.call for it in computed):
        return f"`{key}` may be among the keys that are computed at run time"
    if computed:
        return f"the object that logs is passed to code that was not read, which may log `{key}`"
    if monitor.tentative:
        return f"no call logs `{key}`, but this setting may be unused or overridden"
    return ""
