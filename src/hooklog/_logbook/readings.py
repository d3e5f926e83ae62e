"""The last delivered value of each key."""

from collections.abc import Mapping

from hooklog._core.text import printable
from hooklog._logbook.epoch import Stage
from hooklog._logbook.errors import LogbookStateError, UnknownKeyError
from hooklog._logbook.record import Level, Reading, Record


class Readings:
    def __init__(self) -> None:
        # By stage, then by key. Summaries are the whole run's, and stand under None.
        self._last: dict[str | None, dict[str, tuple[float, tuple[Level, str, int, int]]]] = {}

    def note(self, record: Record) -> None:
        where = (record.level, record.stage, record.step, record.epoch)
        last = self._last.setdefault(None if record.level == "summary" else record.stage, {})
        for key, value in record.values.items():
            last[key] = value, where

    def all(self) -> list[tuple[str, Reading]]:
        return [
            (key, Reading(value, *where))
            for last in self._last.values()
            for key, (value, where) in last.items()
        ]

    def read(
        self, key: str, stage: str | None, stale_ok: bool, stages: Mapping[str, Stage]
    ) -> Reading:
        names = [name for name in stages if stage in (None, name)]
        # A stage has a key from the first call on, or it would get another stage's value until
        # its own arrives.
        owners = [n for n in names if key in self._last.get(n, ()) or key in stages[n].keys.by_key]
        if len(owners) > 1:
            choices = " or ".join(f"stage={owner!r}" for owner in owners)
            raise LogbookStateError(f"Several stages have `{printable(key)}`.\nPass {choices}.")
        if owners and not stale_ok and _is_stale(key, stages[owners[0]]):
            raise LogbookStateError(
                f"`{printable(key)}` has newer epoch values that are not delivered yet.\n"
                "Call flush() or end the epoch first, or pass stale_ok=True for the previous value."
            )
        for place in (*owners, None):
            if key in self._last.get(place, ()):
                value, where = self._last[place][key]
                return Reading(value, *where)
        known = [other for place in (*names, None) for other in self._last.get(place, ())]
        raise UnknownKeyError(key, known, stage)


def _is_stale(key: str, stage: Stage) -> bool:
    if key not in stage.keys.by_key:
        return False
    spec, _ = stage.keys.by_key[key]
    all_series = (epoch.series.get(spec.name) for epoch in stage.epochs)
    return any(series and series.epoch_key == key and series.epoch for series in all_series)
