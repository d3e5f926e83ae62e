"""One difference between two runs, and the words for it."""

from dataclasses import dataclass

from hooklog._core.text import printable

SECTION_NAMES = {"random": "random state", "state": "optimizer state"}


@dataclass(frozen=True)
class Difference:
    """The values of one key that differ between two runs, or that one run lacks.

    Attributes:
        section: Where the key is, such as "step", "dump" or "config".
        key: The key's name.
        step: The step of the first such value. It is None in a snapshot taken before any step.
        label: The label of the snapshot that holds that value, or None.
        rank: The rank that recorded it.
        count: How many values of the key differ.
        size: The largest distance, or None if the values are not numbers.
        detail: Both values, in words.
    """

    section: str
    key: str
    step: int | None
    label: str | None
    rank: int
    count: int
    size: float | None
    detail: str

    def __str__(self) -> str:
        return printable(f"{place(self)}: {subject(self)}: {self.detail}")


def place(difference: Difference) -> str:
    rank = f", rank {difference.rank}" if difference.rank else ""
    if difference.label is None:
        return f"step {difference.step}{rank}"
    after = "" if difference.step is None else f" (after step {difference.step})"
    return f"snapshot `{difference.label}`{after}{rank}"


def subject(difference: Difference) -> str:
    if difference.section == "snapshot":
        return "all of it"
    section = SECTION_NAMES.get(difference.section, difference.section)
    return f"`{difference.key}`" if section == "step" else f"{section} `{difference.key}`"
