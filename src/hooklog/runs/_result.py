"""The outcome of a comparison, and its report."""

import math
import re
from dataclasses import dataclass, field

from hooklog._core.text import printable
from hooklog.runs import _page
from hooklog.runs._format import STEPPED

_SECTION_NAMES = {"random": "random state", "state": "optimizer state"}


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

    @property
    def _place(self) -> str:
        place = f"step {self.step}"
        if self.label is not None:
            after = "" if self.step is None else f" (after {place})"
            place = f"snapshot `{self.label}`{after}"
        return f"{place}, rank {self.rank}" if self.rank else place

    def __str__(self) -> str:
        subject = "all of it" if self.section == "snapshot" else f"`{self.key}`"
        if self.section not in ("snapshot", "step"):
            subject = f"{_SECTION_NAMES.get(self.section, self.section)} {subject}"
        return printable(f"{self._place}: {subject}: {self.detail}")


@dataclass
class Comparison:
    """What `compare_runs` found. It prints as a report, and is true if the runs match.

    Attributes:
        a: The folder of one run.
        b: The folder of the other.
        problems: Sentences that say which run is unfinished or empty.
        compared: The number of pairs of values.
        matched: The keys whose pairs all agree.
        mismatched: A difference for each key with unequal values, in the order of their steps.
        only_in_a: The same for keys with values that B lacks.
        only_in_b: The same for keys with values that A lacks.
        left_out: The logbook's `time/` keys and rates, which are not compared.
    """

    a: str
    b: str
    problems: list[str] = field(default_factory=list)
    compared: int = 0
    matched: list[str] = field(default_factory=list, repr=False)
    mismatched: list[Difference] = field(default_factory=list)
    only_in_a: list[Difference] = field(default_factory=list)
    only_in_b: list[Difference] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    _charts: list[_page.Chart] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        """Whether the runs match, and both are finished and hold values."""
        return not (self.problems or self.mismatched or self.only_in_a or self.only_in_b)

    @property
    def first_divergence(self) -> Difference | None:
        """The first difference in a logged or dumped value; failing that, the first of any kind."""
        return _first(self.mismatched + self.only_in_a + self.only_in_b)

    def html(self) -> str:
        """Return one self-contained page, with the two curves of each key overlaid."""
        return _page.render(self)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [*self._headlines(), "", f"A: {self.a}", f"B: {self.b}", self._tally()]
        for title, differences in self._listings().items():
            lines += ["", f"{title}:", *(f"  {difference}" for difference in differences)]
        return "\n".join(map(printable, lines))

    def _headlines(self) -> list[str]:
        """Return the verdict, and the notes that stand between it and the lists."""
        lines = []
        if first := self.first_divergence:
            lines.append(f"First divergence at {first}")
        if (unequal := _first(self.mismatched)) and unequal is not first:
            lines.append(f"First unequal value at {unequal}")
        if earliest := next((each for each in self.mismatched if each.label is not None), None):
            sections = (each.section for each in self.mismatched if each.label == earliest.label)
            names = (_SECTION_NAMES.get(name, name) for name in dict.fromkeys(sections))
            lines.append(f"First unequal {earliest._place}: {', '.join(names)}")
        lines += self.problems
        if self.ok:
            lines.append("The runs match.")
        if any(re.search(r"^#\d+$", key) for key in self.matched):
            lines.append(
                "Parameters without a name were paired by position, which can hide swapped "
                "optimizer state. Pass the `model` that holds them to `snapshot`."
            )
        if times := ", ".join(f"`{key}`" for key in self.left_out):
            lines.append(f"Wall-clock times were left out: {times}.")
        return lines

    def _tally(self) -> str:
        return (
            f"Pairs of values: {self.compared}. Keys: {len(self.matched)} matched, "
            f"{len(self.mismatched)} mismatched, {len(self.only_in_a)} with values only in A, "
            f"{len(self.only_in_b)} only in B."
        )

    def _listings(self) -> dict[str, list[Difference]]:
        """Return each list of differences that is not empty, by its title."""
        titles = "Mismatched", "Only in A", "Only in B"
        listings = zip(titles, (self.mismatched, self.only_in_a, self.only_in_b), strict=True)
        return {title: differences for title, differences in listings if differences}


def in_run_order(difference: Difference) -> tuple[float, bool, bool]:
    """A sort key: by step, and within it step values, then epoch values, then snapshots."""
    step = -math.inf if difference.step is None else difference.step
    return step, difference.section not in STEPPED, difference.section == "epoch"


def _first(differences: list[Difference]) -> Difference | None:
    """Return the earliest difference in a logged or dumped value, or else in any value."""
    stepped = [each for each in differences if each.section in STEPPED]
    return min(stepped or differences, key=in_run_order, default=None)
