"""What is in force for one project: its rules, its codes and the paths that it leaves out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hooklog._check.discover import Patterns
from hooklog._check.place import display_path
from hooklog._check.readers.requirement import Target, detect_preset
from hooklog._check.settings import Settings
from hooklog._core.errors import RuleError
from hooklog._core.registry import Registry, load_registry

preset_rules = cache(Registry.preset)  # the checker changes none of them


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
        self.codes = set(settings.select) - set(settings.ignore)
        if options.select is not None:
            self.codes = set(options.select)
        self.codes -= set(options.ignore)
        self._excludes = [Patterns(os.getcwd(), options.exclude)] if options.exclude else []
        if config:
            self._excludes.append(Patterns(os.path.abspath(config.parent), settings.exclude))

        target = Target(options.preset, "as asked") if options.preset else detect_preset(folder)
        self.oldest_release = target.oldest
        self.rules = preset_rules(target.preset)
        self.own_rules = self.rules if options.preset else None
        self.note = f"using the preset {target.preset} ({target.why})"
        if config and not options.preset_alone:
            name = display_path(str(config))
            self.rules = load_registry(config, target.preset)
            self.note = f"using {name} over the preset {target.preset} ({target.why})"
            try:
                self.own_rules = load_registry(config, options.preset) or None
            except RuleError:  # it removes hooks of the preset, so it is meant to lie over it
                self.own_rules = self.rules
            else:
                if self.own_rules == self.rules and not options.preset:
                    self.note = f"using the rules of {name}"

    def excludes(self, path: str) -> bool:
        """Whether the settings or the command line leave this file out."""
        return any(patterns.verdict(path) for patterns in self._excludes)
