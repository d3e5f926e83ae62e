"""What is in force for one project: its rules, its codes and the paths that it leaves out."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hooklog._check.discover import Patterns
from hooklog._check.requirement import Target, detect_preset
from hooklog._check.settings import Settings
from hooklog._check.source import shown
from hooklog._core.errors import RuleError
from hooklog._core.rule import Rule
from hooklog._core.rulefile import load_rules, preset_path

Rules = Mapping[str, Rule]


@dataclass(frozen=True)
class Options:
    """What the command line asks for."""

    preset: str | None = None
    preset_alone: bool = False  # the configuration gives its [check] settings, but no rules
    select: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    exclude: Sequence[str] = ()


class Policy:
    """`rules` are for Lightning's classes, and `own_rules` for those of a home-made trainer."""

    def __init__(self, folder: str, config: Path | None, options: Options) -> None:
        self.settings = settings = Settings.read(config)
        chosen = {*settings.select} - {*settings.ignore}
        self.codes = {*(chosen if options.select is None else options.select)} - {*options.ignore}
        excludes = [(os.getcwd(), options.exclude)]
        excludes += [(os.path.abspath(config.parent), settings.exclude)] if config else []
        self._excludes = [Patterns.of(base, lines) for base, lines in excludes if lines]

        target = Target(options.preset, "as asked") if options.preset else detect_preset(folder)
        preset, why, self.oldest = target
        if self.oldest and self.oldest < (1, 5):  # monitors then also saw what a step returned
            self.codes -= {"HL006", "HL007"}
        self.rules = _preset(preset)
        self.own_rules = self.rules if options.preset else {}
        self.note = f"using the preset {preset} ({why})"
        if config and not options.preset_alone:
            self.rules = load_rules(config, preset)
            self.note = f"using {shown(str(config))} over the preset {preset} ({why})"
            try:
                self.own_rules = load_rules(config, options.preset)
            except RuleError:  # it removes hooks of the preset, so it is meant to lie over it
                self.own_rules = self.rules
            else:
                if self.own_rules == self.rules and not options.preset:
                    self.note = f"using the rules of {shown(str(config))}"

    def excludes(self, path: str) -> bool:
        return any(patterns.verdict(path) for patterns in self._excludes)


@cache
def _preset(name: str) -> Rules:
    return load_rules(preset_path(name))
