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
from hooklog._core.registry import Registry, load_registry
from hooklog._core.rule import Rule
from hooklog._core.rule_files.schema import document_of
from hooklog._core.stage import Loop
from hooklog._core.text import did_you_mean, printable

# What Markdown would not show as text. An underscore inside a word is safe.
_MARKUP = re.compile(r"[][\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `hooklog rules`."""
    parser.add_argument("hook", nargs="?", metavar="HOOK", help="show this hook alone")
    parser.add_argument("--format", choices=_FORMATS, default="text")
    add_config_options(parser)


def run(args: argparse.Namespace) -> int:
    """Print the rules."""
    if args.config:
        registry = load_registry(args.config, args.preset)
    elif args.preset:
        registry = Registry.preset(args.preset)
    elif nearest := find_config(Path.cwd()):
        registry = Registry.load(nearest)
    else:
        print("hooklog: no configuration found; showing the preset `lightning`.", file=sys.stderr)
        registry = Registry.preset("lightning")
    if args.hook is not None and args.hook not in registry:
        hint = did_you_mean(args.hook, registry) or " Run `hooklog rules` to see them all."
        raise RuleError(f"there is no hook `{args.hook}`.{hint}")
    print(_FORMATS[args.format](registry, args.hook))
    return 0


def _table(registry: Registry, only: str | None) -> list[list[str]]:
    """Return the header, and a row for each place of each hook."""
    rows = [["Hook", "Place", "on_step", "on_epoch", "Why not", "Instead"]]
    for hook in registry if only is None else [only]:
        for place, rule in _places(registry, hook):
            on_step = _option(rule.allowed_on_step, rule.default_on_step)
            on_epoch = _option(rule.allowed_on_epoch, rule.default_on_epoch)
            cells = [hook, place, on_step, on_epoch, rule.reason, rule.instead or ""]
            rows.append([printable(cell) for cell in cells])
    if not registry.loop:
        for row in rows:
            del row[1]  # without stages, no hook has a place
    return rows


def _places(registry: Registry, hook: str) -> Iterator[tuple[str, Rule]]:
    """Yield each place of `hook` in words, with its rule there."""
    loop = registry.loop
    if hook in loop.before:
        yield "before", registry[hook]
    elif hook in loop.after:
        yield "after", registry[hook]
    elif hook not in loop.places:
        yield "", registry[hook]
    for stage, place in loop.places.get(hook, {}).items():
        label = f"{stage} {place}"
        if loop.ends_step(hook, stage):
            label += ", ends it"
        yield label, registry.overrides.get(hook) or loop.rule(hook, stage)


def _option(allowed: tuple[bool, ...], default: bool | None) -> str:
    if not allowed:
        return "forbidden"
    return f"default {default}" if len(allowed) > 1 else f"only {default}"


def _text(registry: Registry, only: str | None) -> str:
    rows = _table(registry, only)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *hook_and_place, on_step, on_epoch, reason, instead in rows:
        cells = [cell.ljust(width) for cell, width in zip(hook_and_place, widths, strict=False)]
        cells.append(on_step.ljust(len("default False")))
        if on_step == "forbidden":
            advice = f"use {instead}" if instead else ""
            cells.append("; ".join(part for part in (reason, advice) if part))
        else:
            cells.append(on_epoch)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _markdown(registry: Registry, only: str | None) -> str:
    rows = [[_MARKUP.sub(r"\\\g<0>", cell) for cell in row] for row in _table(registry, only)]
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


_FORMATS = {"text": _text, "markdown": _markdown, "toml": _toml, "json": _json}
