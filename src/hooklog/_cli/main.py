"""Parses the command line, and turns errors into exit status 2."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from importlib import import_module

from hooklog._core.errors import HookLogError
from hooklog._core.text import printable

# Each has a module here, with `configure(parser)` and `run(args)`. Only the named one is imported.
_COMMANDS = {
    "check": "Find logging faults without running the code.",
    "diff": "Compare two recorded runs.",
    "dry-run": "Run a script for a few batches, and report what it logs and what will fail.",
    "rules": "Show the rules in force.",
    "schema": "Print the JSON Schema of rule files, for editors.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `hooklog` command.

    Args:
        argv: The arguments after the command's name; by default those of this process.

    Returns:
        0 if all is well, 1 for findings or differences, 2 if it could not do its job.
    """
    # With standard error closed, `print` would mix the notes into the output.
    with redirect_stderr(sys.stderr or io.StringIO()):
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        except HookLogError as error:
            _say(error)
        except KeyboardInterrupt:
            _say("interrupted.")
        except BrokenPipeError:  # as under `| head`, whose reader has all that it wants
            pass
        except OSError as error:
            what = printable(error.filename) if error.filename else "cannot write the output"
            _say(f"{what}: {error.strerror or error}.")
        finally:
            _drop_unwritten_output()
    return 2


def _run(argv: Sequence[str]) -> int:
    if sys.stdout is None:
        raise OSError("standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(prog="hooklog", description="Logging rules for training.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    named = next((word for word in argv if not word.startswith("-")), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == named:
            module = import_module(f"hooklog._cli.{name.replace('-', '_')}")
            module.configure(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    status: int = args.run(args)
    sys.stdout.flush()
    return status


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print("hooklog", version("hooklog"), flush=True)
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def print_help(self, file: object = None) -> None:
        print(self.format_help(), end="", flush=True)  # argparse would ignore a failed write


def _say(message: object) -> None:
    with suppress(OSError):
        print(f"hooklog: {message}", file=sys.stderr)


def _drop_unwritten_output() -> None:
    """Python would try to write it again as it exits, and change the status to 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
