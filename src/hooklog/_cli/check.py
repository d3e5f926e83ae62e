"""Find logging faults without running the code."""

import argparse
import gc
import sys
from pathlib import Path

from hooklog._cli.config import add_config_options, find_config
from hooklog._core.rulefile import preset_path, read_rule_file


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", default=["."], metavar="PATH", help="files and folders (default: .)"
    )
    parser.add_argument("--format", choices=("text", "json", "github"), default="text")
    for name, job in (("select", "report only these codes"), ("ignore", "leave these codes out")):
        parser.add_argument(f"--{name}", type=_codes, action="extend", metavar="CODES", help=job)
    parser.add_argument(
        "--exclude", action="append", metavar="PATTERN", help="leave out paths, as in .gitignore"
    )
    add_config_options(parser)


def _codes(text: str) -> list[str]:
    from hooklog._check.settings import codes

    try:
        return [code for prefix in text.split(",") if prefix for code in codes(prefix)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(args: argparse.Namespace) -> int:
    from hooklog._check.policy import Options
    from hooklog._check.report import FORMATS, inert
    from hooklog._check.run import check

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
        result = check(args.paths, config_of, options)
    finally:
        gc.set_threshold(*thresholds)
    for note in result.notes:
        print(inert(f"hooklog: {note}"), file=sys.stderr, flush=True)
    if output := FORMATS[args.format](result.reports):
        print(output, flush=True)
    found, files = len(result.reports), result.files
    summary = f"{found or 'no'} finding{'s' * (found != 1)} in {files} file{'s' * (files != 1)}"
    print(f"hooklog: {summary}", file=sys.stderr)
    return 1 if found else 0
