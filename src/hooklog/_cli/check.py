"""Find logging faults without running the code."""

import argparse
import gc
import sys
from pathlib import Path

from hooklog._check.finding import Result
from hooklog._check.policy import Options, codes
from hooklog._check.report import FORMATS, inert, notes, summary
from hooklog._check.run import check
from hooklog._cli.config import add_config_options, find_config
from hooklog._core.rule_files.chain import preset_path, read_rule_file


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `hooklog check`."""
    parser.add_argument(
        "paths", nargs="*", default=["."], metavar="PATH", help="files and folders (default: .)"
    )
    parser.add_argument("--format", choices=FORMATS, default="text")
    for name, job in (("select", "report only these codes"), ("ignore", "leave these codes out")):
        parser.add_argument(f"--{name}", type=_codes, action="extend", metavar="CODES", help=job)
    parser.add_argument(
        "--exclude", action="append", metavar="PATTERN", help="leave out paths, as in .gitignore"
    )
    parser.add_argument("--verbose", action="store_true", help="say what was skipped, and why")
    parser.add_argument("--strict", action="store_true", help="fail if anything was skipped")
    add_config_options(parser)


def _codes(text: str) -> list[str]:
    try:
        return [code for prefix in text.split(",") if prefix for code in codes(prefix)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(args: argparse.Namespace) -> int:
    """Print the findings. The exit status is 1 if there are any, or with --strict any skips."""
    result = _check(args)
    explains = args.verbose or args.strict
    for note in notes(result, explains):
        print(inert(f"hooklog: {note}"), file=sys.stderr, flush=True)
    if output := FORMATS[args.format](result.findings):
        print(output, flush=True)
    hint = " (--verbose says why)" if result.skips and not explains else ""
    print(f"hooklog: {summary(result)}{hint}", file=sys.stderr)
    return 1 if result.findings or (args.strict and result.skips) else 0


def _check(args: argparse.Namespace) -> Result:
    # Refused now, even if there turns out to be no file to check.
    if args.preset:
        preset_path(args.preset)
    if args.config:
        read_rule_file(args.config)
    options = Options(
        preset=args.preset,
        preset_alone=bool(args.preset and not args.config),
        select=args.select,
        ignore=args.ignore or (),
        exclude=args.exclude or (),
    )

    def config_of(folder: Path) -> Path | None:
        return args.config or find_config(folder) or find_config(Path.cwd())

    # The collector would walk the syntax trees again and again, which doubles the time.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        return check(args.paths, config_of, options)
    finally:
        gc.set_threshold(*thresholds)
