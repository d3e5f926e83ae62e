"""Compare two recorded runs."""

import argparse
import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hooklog.runs import Comparison, Difference


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `hooklog diff`."""
    parser.add_argument("a", metavar="A", help="the folder of one run")
    parser.add_argument("b", metavar="B", help="the folder of the other")
    for option, kind in (("--atol", "absolute"), ("--rtol", "relative")):
        parser.add_argument(
            option,
            type=_tolerance,
            action="append",
            metavar="[PATTERN=]X",
            help=f"the {kind} tolerance of all keys, or of those that match; may be repeated",
        )
    span = parser.add_mutually_exclusive_group()
    span.add_argument("--step", type=int, metavar="N", help="compare this step alone")
    span.add_argument("--since", type=int, metavar="N", help="compare from this step on")
    parser.add_argument(
        "--ignore", action="append", metavar="PATTERN", help="keys to leave out; may be repeated"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page of curves")
    parser.add_argument("--format", choices=("text", "json"), default="text", help="of the report")


def run(args: argparse.Namespace) -> int:
    """Print the report, and return 0 if the runs match and 1 if not."""
    from hooklog.runs import RunError, compare_runs

    result = compare_runs(
        args.a,
        args.b,
        atol=_by_pattern(args.atol),
        rtol=_by_pattern(args.rtol),
        step=args.step,
        since=args.since,
        ignore=args.ignore or (),
    )
    try:
        if args.html:
            args.html.write_text(result.html(), encoding="utf-8")
    except OSError as error:
        problem = f"the page cannot be written ({error.strerror}). Give --html another path."
        raise RunError(problem, args.html) from None
    finally:  # the comparison may have taken long, so it is shown in any case
        print(_json(result) if args.format == "json" else result)
    return 0 if result.ok else 1


def _tolerance(text: str) -> tuple[str, float]:
    pattern, _, number = text.rpartition("=")
    try:
        return pattern, float(number)
    except ValueError:
        problem = f"expected a number such as 1e-4, or 'loss*=1e-4', got {text!r}"
        raise argparse.ArgumentTypeError(problem) from None


def _by_pattern(given: list[tuple[str, float]] | None) -> dict[str, float]:
    # A bare number is for the keys that no pattern matches, wherever it stands.
    ordered = sorted(given or (), key=lambda pair: not pair[0])
    return {pattern or "*": value for pattern, value in ordered}


def _json(result: "Comparison") -> str:
    def plain(difference: "Difference") -> dict[str, Any]:
        members = asdict(difference)
        if difference.size == math.inf:  # which strict JSON lacks
            members["size"] = None
        return members

    names = ["ok", "first_divergence", *(field.name for field in fields(result) if field.init)]
    report = {"format": 1} | {name: getattr(result, name) for name in names}
    return json.dumps(report, indent=2, default=plain)
