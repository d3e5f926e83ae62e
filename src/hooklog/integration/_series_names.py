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
        marker: What the later of two series gets in front of its key, in place of another prefix.
        prefix_of: For a tracker that insists on prefixes of its own: returns that of a stage.
    """

    def __init__(
        self,
        separator: str = "/",
        reserved: Iterable[str] = (),
        *,
        clean: Callable[[str], str] = str,
        marker: str | None = None,
        prefix_of: Callable[[str], str] | None = None,
    ) -> None:
        self._separator = separator
        self._clean = clean
        self._marker = marker
        self._prefix_of = prefix_of
        self._names: dict[tuple[str | None, str], str] = {}
        self._taken = set(reserved)

    def reserve(self, names: Iterable[str]) -> None:
        """Keep the series to come clear of `names`. A series that has a name already keeps it."""
        self._taken.update(names)

    def of(self, record: Record) -> dict[str, float]:
        """Return the values of `record` under the names of their series."""
        stage = None if record.level == "summary" else record.stage
        return {
            self._names.get((stage, key)) or self._claim(stage, key): value
            for key, value in record.values.items()
        }

    def _claim(self, stage: str | None, key: str) -> str:
        if stage is not None and self._prefix_of is not None:
            prefix = self._prefix_of(stage)
            wanted = prefix + key.removeprefix(prefix)
        else:
            prefix = series_name(stage, "", self._separator)
            wanted = series_name(stage, key, self._separator)
        while (name := self._clean(wanted)) in self._taken:
            if self._marker is None:
                wanted = f"{stage or 'summary'}{self._separator}{wanted}"
            else:
                wanted = prefix + self._marker + wanted.removeprefix(prefix)
        self._taken.add(name)
        self._names[stage, key] = name
        return name
