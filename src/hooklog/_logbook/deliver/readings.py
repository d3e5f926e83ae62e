"""The last delivered value of each key."""

from collections.abc import Mapping, Sequence

from hooklog._core.text import printable
from hooklog._logbook.errors import LogbookStateError, UnknownKeyError
from hooklog._logbook.hold.timeline import StageState
from hooklog._logbook.record import Level, Reading, Record


class Readings:
    """Remembers the record in which each key was last delivered."""

    def __init__(self) -> None:
        # Each key's last record, by stage. Summaries are the whole run's, and stand under None.
        self._last: dict[str | None, dict[str, Record]] = {}

    def note(self, record: Record) -> None:
        stage = None if record.level == "summary" else record.stage
        if stage not in self._last:
            self._last[stage] = {}
        last = self._last[stage]
        for key in record.values:
            last[key] = record

    def all(self) -> list[tuple[str, Reading]]:
        return [
            (key, _reading(key, record))
            for last in self._last.values()
            for key, record in last.items()
        ]

    def keys_of(self, stage: str, level: Level) -> list[str]:
        return [key for key, record in self._last.get(stage, {}).items() if record.level == level]

    def find(self, key: str, stage: str | None) -> Reading | None:
        record = self._last.get(stage, {}).get(key)
        return None if record is None else _reading(key, record)

    def has_epoch_value(self, key: str, stage: str | None) -> bool:
        """Return whether `key` is known in `stage`, or in any, and nowhere as a step value."""
        stages = [
            last for name, last in self._last.items() if stage is None or name in (stage, None)
        ]
        levels = {last[key].level for last in stages if key in last}
        return bool(levels) and "step" not in levels

    def read(
        self,
        key: str,
        stage: str | None,
        stages: Mapping[str, StageState],
        *,
        stale_ok: bool,
        sources: Sequence[str] = (),
    ) -> Reading:
        """Return the last value of `key`. A derived key is judged by its `sources`."""
        logged = sources or [key]
        asked = [name for name in stages if stage in (None, name)]
        # A stage has a key from the first call on, or it would get another stage's value until
        # its own arrives.
        owners = [
            name
            for name in asked
            if self.find(key, name) or stages[name].keys.by_key.keys() >= set(logged)
        ]
        owner = only_stage(key, owners)
        if owner and not stale_ok and any(_is_stale(source, stages[owner]) for source in logged):
            raise LogbookStateError(
                f"`{printable(key)}` has newer epoch values that are not delivered yet.\n"
                "Call flush() or end the epoch first, or pass stale_ok=True for the previous "
                "value. peek() gives the running one."
            )
        if reading := self.find(key, owner) or self.find(key, None):
            return reading
        known = [other for name in (*asked, None) for other in self._last.get(name, ())]
        raise UnknownKeyError(key, known, stage)


def only_stage(key: str, owners: list[str]) -> str | None:
    """Return the stage that has `key`, or None if none has. Several are refused."""
    if len(owners) > 1:
        choices = " or ".join(f"stage={owner!r}" for owner in owners)
        raise LogbookStateError(f"Several stages have `{printable(key)}`.\nPass {choices}.")
    return owners[0] if owners else None


def _reading(key: str, record: Record) -> Reading:
    return Reading(record.values[key], record.level, record.stage, record.step, record.epoch)


def _is_stale(key: str, stage: StageState) -> bool:
    spec = stage.keys.find(key)
    if spec is None or spec.key("epoch") != key:
        return False
    return any(epoch.has_epoch_values(spec.name) for epoch in stage.epochs)
