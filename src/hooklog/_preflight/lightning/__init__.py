"""What Preflight and the dry run know of a Lightning run. Nothing here imports Lightning."""

from hooklog._check.finding import CheckFinding
from hooklog._preflight.lightning.keys import FitKeys
from hooklog._preflight.lightning.monitors import visible_keys
from hooklog._preflight.lightning.reads import read_findings
from hooklog._preflight.lightning.run import LightningRun


def key_findings(
    run: LightningRun, observed: list[str] | None, has_loaders: bool
) -> list[CheckFinding]:
    """The faults of a fit's monitors and reads. If the hooks give all keys, no more is traced."""
    for hooks_only in (True, False):
        keys = FitKeys(run, observed, has_loaders=has_loaders, hooks_only=hooks_only)
        keys.add(visible_keys(run.trainer))  # an earlier run may have left some
        if not (findings := keys.findings() + read_findings(keys)):
            break
    return findings
