"""The partial results of several keys: how they merge over the ranks, and their form in JSON."""

from collections.abc import Callable, Sequence
from typing import Any

from hooklog._logbook.errors import KeyConflictError
from hooklog._logbook.hold.exact import BITS, Part, merge, result
from hooklog._logbook.hold.keys import KeyTable, Spec
from hooklog._logbook.hold.tally import Tally, read_tallies

Parts = list[tuple[Spec, Part]]
OnConflict = Callable[[KeyConflictError, Spec, Part], None]


def parts_of(tallies: Sequence[Tally]) -> Parts:
    """Return the part of each of `tallies`, after one wait for the device."""
    read_tallies(tallies)
    return [(tally.spec, part) for tally in tallies if (part := tally.part())]


def results(parts: Parts, level: str, seconds: float) -> dict[str, float]:
    """Return the value of each part, under its key at `level`. Rates are over `seconds`."""
    return {str(spec.key(level)): result(spec.reduce, part, seconds) for spec, part in parts}


def merge_alike(parts: Parts) -> Parts:
    """Return one part for each spec. `parts` has those of the lowest rank first."""
    by_spec: dict[Spec, list[Part]] = {}
    for spec, part in parts:
        by_spec.setdefault(spec, []).append(part)
    merged = []
    for spec, alike in by_spec.items():
        counted = alike if spec.sync else alike[:1]
        merged.append((spec, merge(spec.reduce, counted) or Part()))
    return merged


def combine_ranks(of_each_rank: list[Any]) -> list[Any]:
    """Merge each rank's encoded parts. Return each with the lowest rank that had it."""
    parts: Parts = []
    lowest: dict[Spec, int] = {}
    for rank, encoded in enumerate(of_each_rank):
        for spec, part in decode_parts(encoded):
            parts.append((spec, part))
            lowest.setdefault(spec, rank)
    return list(zip(lowest.values(), encode_parts(merge_alike(parts)), strict=True))


def without_conflicts(stage: str, combined: list[Any], on_conflict: OnConflict) -> Parts:
    """Decode what `combine_ranks` gave. A part that conflicts goes to `on_conflict`."""
    keys = KeyTable(stage)
    parts = []
    for rank, encoded in combined:
        ((spec, part),) = decode_parts([encoded])
        try:
            keys.add(spec, f"rank {rank}")
            parts.append((spec, part))
        except KeyConflictError as error:
            on_conflict(error, spec, part)
    return parts


def encode_parts(parts: Parts) -> list[Any]:
    return [[list(spec), encode_part(part)] for spec, part in parts]


def decode_parts(encoded: list[Any]) -> Parts:
    return [(Spec(*spec), decode_part(part)) for spec, part in encoded]


def encode_part(part: Part) -> list[Any]:
    """Return JSON that loses nothing: sums in the notation of float.hex, but of any length."""
    return [_encode_sum(part.total), _encode_sum(part.weight), repr(part.other), part.at]


def decode_part(encoded: Sequence[Any]) -> Part:
    total, weight, other, at = encoded
    return Part(_decode_sum(total), _decode_sum(weight), float(other), at)


def _encode_sum(units: int) -> str:
    zeros = (units & -units).bit_length() - 1 if units else BITS
    return f"{units >> zeros:#x}p{zeros - BITS}"


def _decode_sum(text: str) -> int:
    digits, exponent = text.split("p")
    return int(digits, 16) << BITS + int(exponent)
