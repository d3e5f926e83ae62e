"""HL007: an epoch's decision on a step value."""

from hooklog._check.finding import Finding
from hooklog._check.keys import SourceMonitor


def check(monitor: SourceMonitor) -> Finding | None:
    """The finding for a monitor that decides once an epoch and sees only the last batch."""
    if not monitor.each_epoch or monitor.tentative or monitor.unseen_code or monitor.is_built_in:
        return None
    found = monitor.keys.matching(monitor.key)
    if not found or not all(key.last_batch for key in found):
        return None
    step = monitor.step
    return Finding("HL007", step.place, *text(monitor.owner, monitor.key), monitor.hook, (step,))


def text(owner: str, key: str) -> tuple[str, str]:
    """The message and the fix."""
    return (
        f"{owner} decides once an epoch on `{key}`, which is logged for each step only: it "
        "sees the last batch, not the mean.",
        f"Log it with on_epoch=True, and monitor `{key.removesuffix('_step')}_epoch`.",
    )
