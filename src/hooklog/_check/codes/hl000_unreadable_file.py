"""HL000: a file cannot be read."""

from hooklog._check.finding import Finding
from hooklog._check.place import Place
from hooklog._check.source import SourceError


def check(path: str, error: SourceError) -> Finding:
    """The finding for a file that a reader gave up on."""
    place = Place(path, error.line, cell=error.cell)
    return Finding("HL000", place, f"This file is not checked: {error.problem}.", error.fix)
