"""Putting the ranks' parts together, by name."""

from collections.abc import Callable, Iterable
from typing import Any

from hooklog._logbook.epoch import Epoch
from hooklog._logbook.errors import KeyConflictError
from hooklog._logbook.exact import BITS, Part, merge, result
from hooklog._logbook.keys import Keys, Spec
from hooklog._logbook.ranks import Ranks

Parts = list[tuple[Spec, Part]]
OnConflict = Callable[[KeyConflictError, Spec, Part], None]


def reduce_epoch(
    epoch: Epoch, ranks: Ranks, sync: bool, on_conflict: OnConflict, ending: bool = False
) -> list[dict[str, float]]:
    """Take the epoch's results.

    A rank that is `ending` stays while others, which have more steps, still flush. It then has
    one result for each time that they met.
    """
    results, stay = [], True
    while stay:
        parts, stay = epoch.parts("epoch", ranks.is_first()), False
        if sync and ranks.are_several():
            stage = epoch.stage.name
            met = ranks.meet(f"reduce stage `{stage}`", [ending, encode_parts(parts)])
            parts = pool(stage, [decode_parts(theirs) for _, theirs in met], on_conflict)
            stay = ending and not all(ends for ends, _ in met)
        epoch.clear_epoch_values()
        results.append({str(s.key_names()[1]): result(s.reduce, part) for s, part in parts})
    return results


def pool(stage: str, ranks: Iterable[Parts], on_conflict: OnConflict) -> Parts:
    """One part for each name. A part that conflicts with a lower rank's is handed back."""
    keys = Keys(stage)
    found: dict[Spec, list[Part]] = {}
    for rank, parts in enumerate(ranks):
        for spec, part in parts:
            try:
                keys.check(spec, f"rank {rank}")
            except KeyConflictError as error:
                on_conflict(error, spec, part)
            else:
                keys.add(spec, f"rank {rank}")
                found.setdefault(spec, []).append(part)
    return [(spec, merge(spec.reduce, parts) or Part()) for spec, parts in found.items()]


def encode_parts(parts: Parts) -> list[Any]:
    """As JSON that loses nothing: sums in the notation of float.hex, but of any length."""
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
