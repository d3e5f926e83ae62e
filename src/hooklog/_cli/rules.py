"""Show the rules in force."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from hooklog._cli.config import add_config_options, find_config
from hooklog._core.errors import RuleError
from hooklog._core.fileformat import document_of
from hooklog._core.registry import Registry, load_registry
from hooklog._core.rule import Rule
from hooklog._core.rulefile import preset_path
from hooklog._core.stage import Loop
from hooklog._core.text import did_you_mean, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hook", nargs="?", metavar="HOOK", help="show this hook alone")
    parser.add_argument("--format", choices=_FORMATS, default="text")
    add_config_options(parser)


def run(args: argparse.Namespace) -> int:
    path = args.config or (None if args.preset else find_config(Path.cwd()))
    if path is None and not args.preset:
        print("hooklog: no configuration found; showing the preset `lightning`.", file=sys.stderr)
    registry = load_registry(path or preset_path(args.preset or "lightning"), args.preset)
    if args.hook is not None and args.hook not in registry:
        hint = did_you_mean(args.hook, registry) or " Run `hooklog rules` to see them all."
        raise RuleError(f"there is no hook `{args.hook}`.{hint}")
    print(_FORMATS[args.format](registry, args.hook))
    return 0


def _table(registry: Registry, only: str | None) -> list[tuple[list[str], Rule | None]]:
    """Return the rows, header first: the cells that name a hook and its place, and its rule."""
    loop = registry.loop
    rows: list[tuple[list[str], Rule | None]] = [(["Hook", "Place"], None)]
    for hook in registry if only is None else [only]:
        for stage, place in loop.places.get(hook, {}).items():
            label = f"{stage} {place}{', ends it' if loop.ends_step(hook, stage) else ''}"
            rows.append(([hook, label], registry.overrides.get(hook) or loop.rule(hook, stage)))
        if hook not in loop.places:
            label = "before" if hook in loop.before else "after" if hook in loop.after else ""
            rows.append(([hook, label], registry[hook]))
    return [([*map(printable, names if loop else names[:1])], rule) for names, rule in rows]


def _cells(rule: Rule | None) -> tuple[str, str, str, str]:
    def option(allowed: tuple[bool, ...], default: bool | None) -> str:
        return f"{'default' if len(allowed) > 1 else 'only'} {default}" if allowed else "forbidden"

    if rule is None:
        return ("on_step", "on_epoch", "Why not", "Instead")
    return (
        option(rule.allowed_on_step, rule.default_on_step),
        option(rule.allowed_on_epoch, rule.default_on_epoch),
        printable(rule.reason),
        printable(rule.instead or ""),
    )


def _text(registry: Registry, only: str | None) -> str:
    rows = _table(registry, only)
    widths = [max(map(len, column)) for column in zip(*(names for names, _ in rows), strict=True)]
    lines = []
    for names, rule in rows:
        step, epoch, reason, instead = _cells(rule)
        if rule is not None and not rule.allowed_on_step:
            epoch = "; ".join(filter(None, [reason, instead and f"use {instead}"]))
        lines.append("  ".join([*map(str.ljust, names, widths), f"{step:13}", epoch]).rstrip())
    return "\n".join(lines)


def markdown(registry: Registry, only: str | None = None) -> str:
    def escape(cell: str) -> str:
        return re.sub(r"[][\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)

    rows = [[*map(escape, (*names, *_cells(rule)))] for names, rule in _table(registry, only)]
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _document(registry: Registry, only: str | None) -> dict[str, Any]:
    if only is None:
        return document_of(registry.loop, registry.overrides)
    return document_of(Loop(), {only: registry[only]})


def _toml(registry: Registry, only: str | None) -> str:
    import tomli_w

    # Escaped to ASCII, so that it loads again whatever the terminal's encoding is.
    text = tomli_w.dumps(_document(registry, only)).rstrip("\n")
    return re.sub(r"[^\n -~]", lambda match: f"\\U{ord(match[0]):08x}", text)


def _json(registry: Registry, only: str | None) -> str:
    return json.dumps(_document(registry, only), indent=2)


_FORMATS = {"text": _text, "markdown": markdown, "toml": _toml, "json": _json}
