"""Names for a tracker that has one name space for all stages."""

from collections.abc import Iterable

from hooklog._logbook.record import Record
from hooklog._logbook.timeline import TRAIN


class SeriesNames:
    """Training keys and summaries stay bare; other stages' keys get a prefix, if they lack it.

    Where two series would then share a name, the later one gets (another) prefix.
    """

    def __init__(self, separator: str = "/", reserved: Iterable[str] = ()) -> None:
        self._separator = separator
        self._names: dict[tuple[str | None, str], str] = {}
        self._taken = set(reserved)

    def of(self, record: Record) -> dict[str, float]:
        stage = None if record.level == "summary" else record.stage
        return {
            self._names.get((stage, key)) or self._claim(stage, key): value
            for key, value in record.values.items()
        }

    def _claim(self, stage: str | None, key: str) -> str:
        prefix = f"{stage or 'summary'}{self._separator}"
        bare = stage in (None, TRAIN) or key.startswith((f"{stage}/", f"{stage}_"))
        name = key if bare else prefix + key
        while name in self._taken:
            name = prefix + name
        self._taken.add(name)
        self._names[stage, key] = name
        return name
