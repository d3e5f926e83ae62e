"""Merging the partial results of several ranks by name, and their form in JSON."""

from collections.abc import Callable, Iterable
from typing import Any

from hooklog._logbook.epoch import Parts
from hooklog._logbook.errors import KeyConflictError
from hooklog._logbook.exact import BITS, Part, merge
from hooklog._logbook.keys import KeyTable, Spec

OnConflict = Callable[[KeyConflictError, Spec, Part], None]


def merge_by_name(stage: str, ranks: Iterable[list[Any]], on_conflict: OnConflict) -> Parts:
    """Return one part for each name, from each rank's encoded parts.

    A part that conflicts with a lower rank's is handed to `on_conflict`.
    """
    keys = KeyTable(stage)
    found: dict[Spec, list[Part]] = {}
    for rank, encoded in enumerate(ranks):
        for spec, part in decode_parts(encoded):
            try:
                keys.check(spec, f"rank {rank}")
            except KeyConflictError as error:
                on_conflict(error, spec, part)
            else:
                keys.add(spec, f"rank {rank}")
                found.setdefault(spec, []).append(part)
    return [
        (spec, merge(spec.reduce, parts if spec.sync else parts[:1]) or Part())
        for spec, parts in found.items()
    ]


def encode_parts(parts: Parts) -> list[Any]:
    """Return JSON that loses nothing: sums in the notation of float.hex, but of any length."""
    return [
        [list(spec), [_encode_sum(total), _encode_sum(weight), repr(other), at]]
        for spec, (total, weight, other, at) in parts
    ]


def decode_parts(encoded: list[Any]) -> Parts:
    return [
        (Spec(*spec), Part(_decode_sum(total), _decode_sum(weight), float(other), at))
        for spec, (total, weight, other, at) in encoded
    ]


def _encode_sum(units: int) -> str:
    zeros = (units & -units).bit_length() - 1 if units else BITS
    return f"{units >> zeros:#x}p{zeros - BITS}"


def _decode_sum(text: str) -> int:
    digits, exponent = text.split("p")
    return int(digits, 16) << BITS + int(exponent)
