"""Parses the command line, and turns errors into exit status 2."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

from hooklog._cli import check, diff, dry_run, rules, schema
from hooklog._core.errors import HookLogError
from hooklog._core.text import printable

# Each has `configure(parser)` and `run(args)`, and loads its layer only inside `run`.
_COMMANDS = {"check": check, "diff": diff, "dry-run": dry_run, "rules": rules, "schema": schema}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `hooklog` command.

    Args:
        argv: The arguments after the command's name; by default those of this process.

    Returns:
        0 if all is well, 1 for findings or differences, 2 if it could not do its job.
    """
    if sys.stdout is None:
        return _fail("cannot write the output: standard output is closed.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parse(argv)
        status: int = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except HookLogError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("interrupted.")
    except BrokenPipeError:  # as under `| head`, whose reader has all that it wants
        return _fail(None)
    except OSError as error:
        what = printable(error.filename) if error.filename else "cannot write the output"
        return _fail(f"{what}: {error.strerror or error}.")
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hooklog", description="Logging rules for training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    # argparse would pass over a failure to write its help.
    help_text = io.StringIO()
    try:
        with redirect_stdout(help_text):
            return parser.parse_args(argv)
    finally:
        print(help_text.getvalue(), end="", flush=True)


def _fail(message: str | None) -> int:
    if message:
        with suppress(OSError):
            print(f"hooklog: {message}", file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and change the status to 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return 2
