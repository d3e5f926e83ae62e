"""The outcome of a comparison, and its report."""

import math
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from typing_extensions import Self

from hooklog._core.text import printable

if TYPE_CHECKING:
    from hooklog.runs._chart import Chart

STEPPED = ("step", "epoch", "dump")
_SECTION_NAMES = {"random": "random state", "state": "optimizer state"}
_UNNAMED = re.compile(r"^#\d+$")
_BY_POSITION = (
    "Parameters without a name were paired by position, which can hide swapped optimizer state. "
    "Pass `model` to `snapshot`."
)


@dataclass(frozen=True)
class Difference:
    """The `count` values of one key that differ, or that one run lacks.

    `step`, and `label` in a snapshot, place the first of them. `size` is the largest distance, if
    they are numbers.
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


@dataclass
class Comparison:
    """What `compare_runs` found. It prints as a report.

    `matched` names the keys whose pairs of values all agree, and `compared` counts all pairs.
    `problems` says which run is unfinished or empty. Differences are in the order of their steps.
    """

    a: str
    b: str
    problems: list[str] = field(default_factory=list)
    compared: int = 0
    matched: list[str] = field(default_factory=list, repr=False)
    mismatched: list[Difference] = field(default_factory=list)
    only_in_a: list[Difference] = field(default_factory=list)
    only_in_b: list[Difference] = field(default_factory=list)
    _charts: "list[Chart]" = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return not (self.problems or self.mismatched or self.only_in_a or self.only_in_b)

    @property
    def first_divergence(self) -> Difference | None:
        """The first difference in a logged or dumped value; failing that, the first of any kind."""
        return _first(self.mismatched + self.only_in_a + self.only_in_b)

    def html(self) -> str:
        """One self-contained page, with the two curves of each key overlaid."""
        from hooklog.runs._page import render

        return render(self)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [*headlines(self), "", f"A: {self.a}", f"B: {self.b}", tally(self)]
        for title, differences in listings(self):
            lines += ["", f"{title}:", *(f"  {difference}" for difference in differences)]
        return "\n".join(map(printable, lines))

    def _sorted(self) -> Self:
        for differences in (self.mismatched, self.only_in_a, self.only_in_b):
            differences.sort(key=_moment)
        return self


def headlines(result: Comparison) -> list[str]:
    """The verdict, and then what else a reader must know before the lists."""
    first = result.first_divergence
    caveats = [_BY_POSITION] if any(map(_UNNAMED.search, result.matched)) else []
    if first is None:
        return (result.problems or ["The runs match."]) + caveats
    lines = [f"First divergence at {first}"]
    unequal = _first(result.mismatched)
    if unequal and unequal is not first:
        lines.append(f"First unequal value at {unequal}")
    if earliest := next((each for each in result.mismatched if each.label is not None), None):
        sections = (each.section for each in result.mismatched if each.label == earliest.label)
        names = ", ".join(_SECTION_NAMES.get(name, name) for name in dict.fromkeys(sections))
        lines.append(f"First unequal {place(earliest)}: {names}")
    return lines + result.problems + caveats


def tally(result: Comparison) -> str:
    return (
        f"Pairs of values: {result.compared}. Keys: {len(result.matched)} matched, "
        f"{len(result.mismatched)} mismatched, {len(result.only_in_a)} with values only in A, "
        f"{len(result.only_in_b)} only in B."
    )


def listings(result: Comparison) -> list[tuple[str, list[Difference]]]:
    titles = ("Mismatched", "Only in A", "Only in B")
    lists = (result.mismatched, result.only_in_a, result.only_in_b)
    return [(title, found) for title, found in zip(titles, lists, strict=True) if found]


def place(difference: Difference) -> str:
    rank = f", rank {difference.rank}" if difference.rank else ""
    if difference.label is None:
        return f"step {difference.step}{rank}"
    after = "" if difference.step is None else f" (after step {difference.step})"
    return f"snapshot `{difference.label}`{after}{rank}"


def subject(difference: Difference) -> str:
    if difference.section == "snapshot":
        return "all of it"
    section = _SECTION_NAMES.get(difference.section, difference.section)
    return f"`{difference.key}`" if section == "step" else f"{section} `{difference.key}`"


def _moment(difference: Difference) -> tuple[float, bool, bool]:
    step = -math.inf if difference.step is None else difference.step
    return step, difference.section not in STEPPED, difference.section == "epoch"


def _first(differences: list[Difference]) -> Difference | None:
    stepped = [each for each in differences if each.section in STEPPED]
    return min(stepped or differences, key=_moment, default=None)
