"""Show the rules in force."""

import argparse
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hooklog._cli.config import add_config_options, find_config
from hooklog._core.errors import RuleError
from hooklog._core.fileformat import FORMAT, entry_of
from hooklog._core.rule import Rule
from hooklog._core.rulefile import load_rules, preset_path
from hooklog._core.text import did_you_mean, printable

_HEADER = ("Hook", "on_step", "on_epoch", "Why not", "Instead")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hook", nargs="?", metavar="HOOK", help="show this hook alone")
    parser.add_argument("--format", choices=_FORMATS, default="text")
    add_config_options(parser)


def run(args: argparse.Namespace) -> int:
    path = args.config or (None if args.preset else find_config(Path.cwd()))
    if path is None and not args.preset:
        print("hooklog: no configuration found; showing the preset `lightning`.", file=sys.stderr)
    preset = preset_path(args.preset or "lightning")
    rules = load_rules(path or preset, args.preset)
    if args.hook is not None:
        if args.hook not in rules:
            hint = did_you_mean(args.hook, rules) or " Run `hooklog rules` to see them all."
            raise RuleError(f"there is no hook `{args.hook}`.{hint}")
        rules = {args.hook: rules[args.hook]}
    print(_FORMATS[args.format](rules))
    return 0


def _row(name: str, rule: Rule) -> tuple[str, ...]:
    def option(allowed: tuple[bool, ...], default: bool | None) -> str:
        return f"{'default' if len(allowed) > 1 else 'only'} {default}" if allowed else "forbidden"

    return (
        printable(name),
        option(rule.allowed_on_step, rule.default_on_step),
        option(rule.allowed_on_epoch, rule.default_on_epoch),
        printable(rule.reason),
        printable(rule.instead or ""),
    )


def _text(rules: Mapping[str, Rule]) -> str:
    width = max(map(len, [_HEADER[0], *map(printable, rules)]))
    lines = [f"{_HEADER[0]:{width}}  {_HEADER[1]:13}  {_HEADER[2]}"]
    for name, rule in rules.items():
        hook, step, epoch, reason, instead = _row(name, rule)
        if not rule.allowed_on_step:
            epoch = "; ".join(filter(None, [reason, instead and f"use {instead}"]))
        lines.append(f"{hook:{width}}  {step:13}  {epoch}".rstrip())
    return "\n".join(lines)


def markdown(rules: Mapping[str, Rule]) -> str:
    def escape(cell: str) -> str:
        return re.sub(r"[][\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)

    rows = [_HEADER, ("---",) * len(_HEADER)]
    rows += [tuple(map(escape, _row(name, rule))) for name, rule in rules.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _document(rules: Mapping[str, Rule]) -> dict[str, Any]:
    return {"format": FORMAT, "hooks": {name: entry_of(rule) for name, rule in rules.items()}}


def _toml(rules: Mapping[str, Rule]) -> str:
    import tomli_w

    # Escaped to ASCII, so that it loads again whatever the terminal's encoding is.
    text = tomli_w.dumps(_document(rules)).rstrip("\n")
    return re.sub(r"[^\n -~]", lambda match: f"\\U{ord(match[0]):08x}", text)


def _json(rules: Mapping[str, Rule]) -> str:
    return json.dumps(_document(rules), indent=2)


_FORMATS = {"text": _text, "markdown": markdown, "toml": _toml, "json": _json}
