"""Parses the command line, and turns errors into exit status 2."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from hooklog._cli import check, diff, rules, schema
from hooklog._core.errors import HookLogError

# Each has `configure(parser)` and `run(args)`, and loads its layer only inside `run`.
_COMMANDS = {"check": check, "diff": diff, "rules": rules, "schema": schema}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0: fine; 1: findings or differences; 2: could not do the job."""
    parser = argparse.ArgumentParser(prog="hooklog", description="Logging rules for training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except HookLogError as error:
        print(f"hooklog: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    return status
