"""Reading the state that `hooklog_exact` keeps in a checkpoint.

It is one JSON string beside the fit loop's own counters, so the checkpoint loads with
`weights_only=True` and without hooklog, and the Tuner restores it after its trials.
"""

import json
from typing import Any

from hooklog import LogbookStateError
from hooklog.adapters.lightning._series import Series

FORMAT = 2
KEY = "hooklog"

Saved = dict[str, Any]


def parse(text: str) -> Saved:
    """Return a state of any format as one of the newest."""
    try:
        saved: Saved = json.loads(text)
        if saved["format"] > FORMAT:
            raise LogbookStateError(
                f"The checkpoint's hooklog state has format {saved['format']}, and this version "
                f"reads up to {FORMAT}.\nUpgrade hooklog."
            )
        if saved["format"] == 1:
            _upgrade(saved)
        return {name: saved[name] for name in ("has_logged", "val_steps", "epoch")}
    except (KeyError, TypeError, ValueError) as error:
        raise LogbookStateError(
            f"The checkpoint's hooklog state is damaged ({error!r}).\nTo resume without it, "
            f'delete checkpoint["loops"]["fit_loop"]["{KEY}"].'
        ) from error


def _upgrade(saved: Saved) -> None:
    """Format 1 held only the logged Metrics, each beside its series."""
    epoch = saved["epoch"] or {"stages": [], "ranks": []}
    saved["has_logged"] = bool(epoch["stages"])
    for values in epoch["ranks"]:
        logged = values["metrics"]
        values.update(batch=None, logged_metrics=[fields for fields, _ in logged], metrics={})
        for fields, parts in logged:
            attribute = Series.from_json(fields).settings.metric_attribute
            for path, part in parts.items():
                values["metrics"][f"{attribute}.{path}".rstrip(".")] = json.dumps(part)
