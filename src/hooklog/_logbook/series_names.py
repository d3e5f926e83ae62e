"""Names for a tracker that has one name space for all stages."""

from collections.abc import Callable, Iterable

from hooklog._logbook.record import Record


def series_name(stage: str | None, key: str, separator: str = "/") -> str:
    """Return `key` with its stage in front, unless it has it already or needs none.

    Keys of the stage `train` need none, and nor do summaries, whose stage is None.
    """
    if stage in (None, "train") or key.startswith((f"{stage}/", f"{stage}_")):
        return key
    return f"{stage}{separator}{key}"


class SeriesNames:
    """Gives each series, which is one key of one stage, a name of its own in a tracker.

    Summaries and the keys of the stage `train` stay bare. Other keys get their stage as a prefix,
    if they lack it. Where two series would then share a name, the later one gets (another) prefix.

    Args:
        separator: What stands between a prefix and the key.
        reserved: Names that the tracker uses itself.
        clean: Turns a name into one that the tracker accepts. It has to keep the prefixes.
    """

    def __init__(
        self,
        separator: str = "/",
        reserved: Iterable[str] = (),
        *,
        clean: Callable[[str], str] = str,
    ) -> None:
        self._separator = separator
        self._clean = clean
        self._names: dict[tuple[str | None, str], str] = {}
        self._taken = set(reserved)

    def of(self, record: Record) -> dict[str, float]:
        """Return the values of `record` under the names of their series."""
        stage = None if record.level == "summary" else record.stage
        return {
            self._names.get((stage, key)) or self._claim(stage, key): value
            for key, value in record.values.items()
        }

    def _claim(self, stage: str | None, key: str) -> str:
        wanted = series_name(stage, key, self._separator)
        while (name := self._clean(wanted)) in self._taken:
            wanted = f"{stage or 'summary'}{self._separator}{wanted}"
        self._taken.add(name)
        self._names[stage, key] = name
        return name
