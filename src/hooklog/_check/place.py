"""Locations in users' files, as plain data."""

import os
from typing import NamedTuple


class Place(NamedTuple):
    """A position, with the text of its line. Counts start at 1; in a notebook, within `cell`."""

    path: str
    line: int = 1
    column: int = 1
    cell: int | None = None
    text: str = ""

    def order(self) -> tuple[str, int, int, int]:
        """A key that sorts places as they are read."""
        return self.path, self.cell or 0, self.line, self.column


class Link(NamedTuple):
    """One link of the path from a hook to a log call: the hook's `def`, or a call of `name`."""

    name: str
    place: Place
    last_line: int


def display_path(path: str) -> str:
    """`path`, made relative if it lies under the current folder."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))
