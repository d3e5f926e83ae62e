"""Show the rules in force."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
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
    """Add the arguments of `hooklog rules`."""
    parser.add_argument("hook", nargs="?", metavar="HOOK", help="show this hook alone")
    parser.add_argument("--format", choices=_FORMATS, default="text")
    add_config_options(parser)


def run(args: argparse.Namespace) -> int:
    """Print the rules."""
    path = args.config or (None if args.preset else find_config(Path.cwd()))
    if path is None and not args.preset:
        print("hooklog: no configuration found; showing the preset `lightning`.", file=sys.stderr)
    registry = load_registry(path or preset_path(args.preset or "lightning"), args.preset)
    if args.hook is not None and args.hook not in registry:
        hint = did_you_mean(args.hook, registry) or " Run `hooklog rules` to see them all."
        raise RuleError(f"there is no hook `{args.hook}`.{hint}")
    print(_FORMATS[args.format](registry, args.hook))
    return 0


def _table(registry: Registry, only: str | None) -> list[list[str]]:
    """Return the header and a row for each place of each hook. Without stages, hooks have none."""
    rows = [["Hook", "Place", "on_step", "on_epoch", "Why not", "Instead"]]
    for hook in registry if only is None else [only]:
        for place, rule in _places(registry, hook):
            on_step = _option(rule.allowed_on_step, rule.default_on_step)
            on_epoch = _option(rule.allowed_on_epoch, rule.default_on_epoch)
            cells = hook, place, on_step, on_epoch, rule.reason, rule.instead or ""
            rows.append([*map(printable, cells)])
    return rows if registry.loop else [[hook, *rest] for hook, _, *rest in rows]


def _places(registry: Registry, hook: str) -> Iterator[tuple[str, Rule]]:
    loop = registry.loop
    if hook not in loop.places:
        yield (
            "before" if hook in loop.before else "after" if hook in loop.after else "",
            registry[hook],
        )
    for stage, place in loop.places.get(hook, {}).items():
        label = f"{stage} {place}{', ends it' if loop.ends_step(hook, stage) else ''}"
        yield label, registry.overrides.get(hook) or loop.rule(hook, stage)


def _option(allowed: tuple[bool, ...], default: bool | None) -> str:
    return f"{'default' if len(allowed) > 1 else 'only'} {default}" if allowed else "forbidden"


def _text(registry: Registry, only: str | None) -> str:
    rows = _table(registry, only)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *names, on_step, last, reason, instead in rows:
        if on_step == "forbidden":
            last = "; ".join(filter(None, [reason, instead and f"use {instead}"]))
        lines.append("  ".join([*map(str.ljust, names, widths), f"{on_step:13}", last]).rstrip())
    return "\n".join(lines)


def markdown(registry: Registry, only: str | None = None) -> str:
    """Return the rules as a Markdown table, in which users' text stays text."""
    markup = re.compile(r"[][\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
    rows = [[markup.sub(r"\\\g<0>", cell) for cell in row] for row in _table(registry, only)]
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
