"""Reductions without rounding, so that no order, split or resume can change a result.

Every finite float is a whole multiple of 2**-1074. Sums are therefore kept as integers, and
rounded once, when the result is asked for.
"""

import math
import operator
from array import array
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

Reduce = Literal["mean", "nanmean", "finitemean", "sum", "rate", "min", "max", "last"]
REDUCTIONS = get_args(Reduce)
MEANS = ("mean", "nanmean", "finitemean")
SUMS = ("sum", "rate")
ALWAYS_COMPUTED = ("rate", "finitemean")  # even of a single value
BITS = 2 * 1074  # enough for the product of two floats


class Part(NamedTuple):
    """Some values of one key, reduced so far that they can still be merged with others."""

    total: int = 0  # mean, sum: of the finite values, in units of 2**-BITS
    weight: int = 0  # mean: in the same units
    other: float = 0.0  # mean, sum: the sum of the other values; min, max, last: the value
    at: int = 0  # last: the epoch's step of the newest value


def part_of(reduce: Reduce, values: Sequence[float], weights: Sequence[float], at: int) -> Part:
    """Reduce values, oldest first."""
    if reduce == "last":
        return Part(other=float(values[-1]), at=at)
    if reduce in ("min", "max"):
        return Part(other=float(_extreme(reduce, values)))
    if reduce in SUMS:
        weights = [1] * len(values)
    elif reduce == "nanmean":
        pairs = zip(values, weights, strict=True)
        weights = [0 if math.isnan(value) else weight for value, weight in pairs]
    elif reduce == "finitemean":
        pairs = zip(values, weights, strict=True)
        weights = [weight if math.isfinite(value) else 0 for value, weight in pairs]
    return _sum_of_products(values, weights)


def result_of(
    reduce: Reduce,
    values: Sequence[float],
    weights: Sequence[float],
    seconds: float,
    is_window: bool,
) -> float:
    """Return the result of a step's or a window's floats.

    The only value of a step stands as it is, even with no weight, unless that is a bad one.
    """
    weight = weights[0]
    if (
        len(values) == 1
        and not is_window
        and reduce not in ALWAYS_COMPUTED
        and not math.isnan(weight)
    ):
        return values[0]
    is_unweighted = 0 < weight < math.inf and weights.count(weight) == len(weights)
    if reduce == "sum" or (reduce == "mean" and is_unweighted):
        terms = _few_terms(values)
        count = len(values) if reduce == "mean" else 1
        if len(terms) == 1:  # one float holds the exact sum
            return terms[0] / count
        total, _, other, _ = _weighted_sum(terms, [1] * len(terms))
        return result("mean", Part(total, count << BITS, other), seconds)
    return result(reduce, part_of(reduce, values, weights, 0), seconds)


def _sum_of_products(values: Sequence[float], weights: Sequence[float]) -> Part:
    """Like `_weighted_sum`, but math.fsum shortens the usual cases many times faster."""
    # It would round an integer that is too large for a float.
    if len(values) > 2 and operator.countOf(map(type, values), float) == len(values):
        if weights.count(weights[0]) == len(values):
            terms = _few_terms(values)
            weight = weights[0]
            total, _, other, _ = _weighted_sum(terms, [weight] * len(terms))
            return Part(total, _weighted_sum([0.0], [weight]).weight * len(values), other)
        if _are_single_precision(values) and _are_single_precision(weights):
            products = list(map(operator.mul, values, weights))  # a double holds each exactly
            return Part(_exact_sum(products), _exact_sum(weights))
    return _weighted_sum(values, weights)


def _are_single_precision(numbers: Sequence[float]) -> bool:
    rounded = array("f", numbers).tolist()
    return rounded == list(numbers) and math.isfinite(sum(rounded))


def _exact_sum(numbers: Sequence[float]) -> int:
    terms = _few_terms(numbers)
    return _weighted_sum(terms, [1] * len(terms)).total


def _few_terms(values: Sequence[float]) -> Sequence[float]:
    """Return a few floats, usually one or two, with exactly the sum of `values`."""
    terms: list[float] = []
    rest = list(values)
    try:
        term = math.fsum(rest)
        while term and math.isfinite(term):
            terms.append(term)
            rest.append(-term)
            term = math.fsum(rest)
    except (ValueError, OverflowError):
        return values
    return values if term else terms


def _weighted_sum(values: Sequence[float], weights: Sequence[float]) -> Part:
    """Return the exact sums of value times weight, and of the weights."""
    total = weight_sum = 0
    other = 0.0
    for value, weight in zip(values, weights, strict=True):
        if not weight:  # the mean of an empty batch is NaN, and counts for nothing
            continue
        try:
            # A float's denominator is a power of two, so dividing by it is a shift.
            weight_top, weight_bottom = weight.as_integer_ratio()
            shift = BITS + 1 - weight_bottom.bit_length()
            weight_sum += weight_top << shift
            top, bottom = value.as_integer_ratio()
            total += (top * weight_top) << (shift + 1 - bottom.bit_length())
        except (ValueError, OverflowError):  # NaN or infinity
            other += value * weight
    return Part(total, weight_sum, other)


def merge(reduce: Reduce, parts: Iterable[Part | None]) -> Part | None:
    """Return one part for all of `parts`. Among equally new ones, `last` takes the first."""
    present = [part for part in parts if part is not None]
    if len(present) < 2:
        return present[0] if present else None
    totals, weights, others, _ = zip(*present, strict=True)
    if reduce == "last":
        return max(present, key=lambda part: part.at)
    if reduce in ("min", "max"):
        return Part(other=_extreme(reduce, others))
    return Part(sum(totals), sum(weights), sum(others))


def result(reduce: Reduce, part: Part, seconds: float) -> float:
    """Return the correctly rounded result. A rate is the sum over `seconds`.

    A mean without any weight is NaN, and so is a rate without any time.
    """
    if reduce == "rate":
        return result("sum", part, seconds) / seconds if seconds else math.nan
    if part.other or reduce not in (*MEANS, "sum"):
        return part.other
    try:
        return part.total / (part.weight if reduce in MEANS else 1 << BITS)
    except ZeroDivisionError:
        return math.nan
    except OverflowError:
        return math.inf if part.total > 0 else -math.inf


def _extreme(reduce: Reduce, values: Sequence[float]) -> float:
    if any(map(math.isnan, values)):  # min() and max() would keep it only in first place
        return math.nan
    return min(values) if reduce == "min" else max(values)
