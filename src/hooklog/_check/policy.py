"""What is in force for one project: its rules, its codes and the paths that it leaves out."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, field_validator

from hooklog._check.discover import Patterns
from hooklog._check.finding import CODES, display_path
from hooklog._check.frameworks import ClassKind
from hooklog._check.readers.requirement import PresetChoice, detect_preset
from hooklog._core.errors import RuleError
from hooklog._core.registry import Registry, load_registry
from hooklog._core.rule_files.chain import read_rule_file
from hooklog._core.rule_files.schema import key_prefix, validate

preset_rules = cache(Registry.preset)  # the checker changes none of them


class Settings(BaseModel):
    """The [check] table of a configuration, as docs/check.md describes them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    select: tuple[str, ...] = CODES
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    bases: tuple[str, ...] = ()
    callbacks: tuple[str, ...] = ()
    log: str = "log"

    @field_validator("select", "ignore")
    @classmethod
    def _known_codes(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(code for prefix in given for code in codes(prefix))

    @classmethod
    def read(cls, path: Path | None) -> "Settings":
        """The settings in a rule file, or the defaults. Raises RuleError."""
        if path is None:
            return cls()
        prefix = f"{key_prefix(path)}check."
        return validate(cls, read_rule_file(path).check, path, prefix)

    def kind_of(self, name: str) -> ClassKind | None:
        """The kind that the settings give a class, by its dotted name or its file and name."""
        for kind, names in ((ClassKind.MODULE, self.bases), (ClassKind.CALLBACK, self.callbacks)):
            for *parts, last in (re.split("[.:]", named) for named in names):
                # A class is often named by the package that exports it, not by its own module.
                *module, own = re.split(r"[./\\]", name)
                if last == own and set(parts) <= set(module):
                    return kind
        return None


def codes(prefix: str) -> list[str]:
    """The codes that start with `prefix`. Raises ValueError if there are none."""
    found = [code for code in CODES if code.startswith(prefix.strip().upper())]
    if not found:
        raise ValueError(f"there is no code {prefix!r:.40}. They run from HL000 to {CODES[-1]}.")
    return found


@dataclass(frozen=True)
class Options:
    """What the command line asks for."""

    preset: str | None = None
    preset_alone: bool = False  # the configuration gives its [check] settings, but no rules
    select: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    exclude: Sequence[str] = ()


class Policy:
    """The rules, codes and excluded paths of the project in `folder`.

    `rules` are for Lightning's classes, and `own_rules` for those of a home-made trainer.
    """

    def __init__(self, folder: str, config: Path | None, options: Options) -> None:
        self.settings = settings = Settings.read(config)
        self.codes = set(settings.select) - set(settings.ignore)
        if options.select is not None:
            self.codes = set(options.select)
        self.codes -= set(options.ignore)
        self._excludes = [Patterns(os.getcwd(), options.exclude)] if options.exclude else []
        if config:
            self._excludes.append(Patterns(os.path.abspath(config.parent), settings.exclude))

        target = (
            PresetChoice(options.preset, "as asked") if options.preset else detect_preset(folder)
        )
        self.oldest_release = target.oldest
        self.rules = preset_rules(target.preset)
        self.own_rules = self.rules if options.preset else None
        self.note = f"using the preset {target.preset} ({target.why})"
        if config and not options.preset_alone:
            self._use_rule_file(config, target, options.preset)

    def _use_rule_file(self, config: Path, target: PresetChoice, asked_preset: str | None) -> None:
        name = display_path(str(config))
        self.rules = load_registry(config, target.preset)
        self.note = f"using {name} over the preset {target.preset} ({target.why})"
        try:
            self.own_rules = load_registry(config, asked_preset) or None
        except RuleError:  # it removes hooks of the preset, so it is meant to lie over it
            self.own_rules = self.rules
            return
        if self.own_rules == self.rules and not asked_preset:
            self.note = f"using the rules of {name}"

    def excludes(self, path: str) -> bool:
        """Whether the settings or the command line leave this file out."""
        return any(patterns.verdict(path) for patterns in self._excludes)
