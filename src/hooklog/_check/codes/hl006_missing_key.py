"""HL006: a monitored key that no call produces."""

from collections.abc import Iterable

from hooklog._check.finding import Finding, Skip
from hooklog._check.keys import SourceMonitor
from hooklog._core.text import did_you_mean


def check(monitor: SourceMonitor) -> Finding | Skip | None:
    """The finding for a monitor, the reason why it cannot be judged, or None if it is sound."""
    if monitor.is_logged:
        return None
    key, step, doubt = monitor.key, monitor.step, _doubt(monitor)
    if doubt and not monitor.meant:
        return Skip("monitor", step.place, doubt)
    message, fix = text(f"{monitor.owner} monitors", key, monitor.meant or monitor.keys.names)
    if key in monitor.keys.tracker_keys:
        fix = "Log it with self.log: no monitor sees a value that is given straight to a logger."
    return Finding("HL006", step.place, message, fix, monitor.hook, (step,))


def text(subject: str, key: str, names: Iterable[str], sure: bool = True) -> tuple[str, str]:
    """The message and the fix for a key that is none of `names`. `subject` ends in a verb."""
    names = sorted(names)
    listed = f" The keys are {', '.join(f'`{name}`' for name in names[:10])}." if names else ""
    logs = "logs" if sure else "seems to log"
    hint = did_you_mean(key, names) or listed
    message = f"{subject} `{key}`, which nothing {logs} where a monitor can see it.{hint}"
    return message, "Monitor a key that is logged, or log this one with on_epoch=True."


def _doubt(monitor: SourceMonitor) -> str:
    """Why the key may be there although no call is seen to log it; else nothing."""
    key, found = monitor.key, monitor.keys.matching(monitor.key)
    if monitor.unseen_code:
        return f"{monitor.unseen_code} may log `{key}`"
    if any(it.call for it in found):
        return f"`{key}` may be among the keys that are computed at run time"
    if found:
        return f"the module is passed to code that was not read, which may log `{key}`"
    if monitor.tentative:
        return f"no call logs `{key}`, but this setting may be unused or overridden"
    return ""
