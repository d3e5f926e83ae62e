"""Run a training script for a few batches, and report what it logs and what will fail."""

import argparse
import os
import sys

from hooklog._core.errors import HookLogError
from hooklog._core.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument(
        "--batches",
        type=_at_least_one,
        default=3,
        metavar="N",
        help="batches of each loop (default: 3)",
    )
    parser.add_argument(
        "--epochs",
        type=_at_least_one,
        default=2,
        metavar="N",
        help="epochs of training (default: 2)",
    )
    parser.add_argument("-m", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments"
    )


def _at_least_one(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    """Make the dry run, print its report, and return the exit status."""
    if os.name != "posix":
        raise HookLogError("the dry run cannot protect your files on Windows. Run it under WSL.")
    from hooklog._dry_run.launch import launch
    from hooklog._dry_run.report import Outcome

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words or not (args.m or os.path.exists(words[0])):
        problem = f"there is no file `{printable(words[0])}`" if words else "name a script"
        raise HookLogError(
            f"{problem}. Write what you would write after `python`: hooklog dry-run train.py ARGS"
        )
    arguments = ["-m" if args.m else "--", *words]
    outcome = Outcome(*launch(arguments, batches=args.batches, epochs=args.epochs))
    if output := outcome.as_json() if args.format == "json" else outcome.as_text():
        print(output, flush=True)
    print(f"hooklog: {outcome.summary()}", file=sys.stderr)
    return outcome.status
