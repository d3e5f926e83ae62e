"""Run a training script for a few batches, and report what it logs and what will fail."""

import argparse
import os
import sys

from hooklog._core.errors import HookLogError
from hooklog._core.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"
    add = parser.add_argument
    add("--format", choices=("text", "json"), default="text")
    add("--batches", type=_count, default=3, metavar="N", help="batches of each loop (default: 3)")
    add("--epochs", type=_count, default=2, metavar="N", help="epochs of training (default: 2)")
    add("--allow-unguarded", action="store_true", help="run also where Landlock is missing")
    add("-m", action="store_true", help="run a module, as `python -m` does")
    add("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its arguments")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    """Make the dry run, print its report, and return the exit status."""
    if os.name != "posix":
        raise HookLogError("the dry run cannot protect your files on Windows. Run it under WSL.")
    from hooklog._dry_run import launch, report, warden

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words or not (args.m or os.path.exists(words[0])):
        problem = f"there is no file `{printable(words[0])}`" if words else "name a script"
        raise HookLogError(
            f"{problem}. Write what you would write after `python`: hooklog dry-run train.py ARGS"
        )
    if not (warden.CAN_FORBID_WRITES or args.allow_unguarded):
        raise HookLogError(
            "this system lacks the Landlock of Linux 6.2 or newer, so a program such as `rm`, or "
            "compiled code that the dry run does not know, could change your files.\n"
            "If your script writes in neither way, pass --allow-unguarded. What it writes through "
            "`open`, `os` and the common libraries is still redirected."
        )
    arguments = ["-m" if args.m else "--", *words]
    script_status, runs = launch.launch(arguments, batches=args.batches, epochs=args.epochs)
    verdict = report.make_report(script_status, runs)
    render = report.as_json if args.format == "json" else report.as_text
    if output := render(verdict):
        print(output, flush=True)
    print(f"hooklog: {report.summary(verdict)}", file=sys.stderr)
    return int(verdict["status"])
