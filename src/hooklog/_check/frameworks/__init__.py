"""What the checker knows of each framework beyond its rules. The TOML files here hold the data."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from hooklog._core.rule_files.chain import preset_names, preset_path, read_rule_file
from hooklog._core.rule_files.document import read_document


class ClassKind(Enum):
    """The part that a class plays in a framework."""

    MODULE = "module"  # it has the logging method: a LightningModule, or a trainer
    CALLBACK = "callback"
    DATA_MODULE = "data-module"


@dataclass(frozen=True, eq=False)
class LogMethod:
    """The parameters of a logging method, after `self`."""

    positional: list[str] = field(default_factory=list)
    keywords: list[str] = field(default_factory=list)
    takes_dict: bool = False


@dataclass(frozen=True)
class Reductions:
    """The option that names a reduction, and the values that it takes."""

    option: str = ""
    names: Collection[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    ignores_case: bool = False

    def canonical(self, given: str) -> str:
        """The usual spelling of a reduction, or of the dotted name of a function."""
        given = given.lower() if self.ignores_case else given
        return self.aliases.get(given, given)


@dataclass(eq=False)
class Framework:
    """One framework. A field that maps kinds, or that is called a pattern, holds regexes."""

    title: str
    packages: Collection[str] = ()
    preset: str = ""
    bases: Mapping[str, str] = field(default_factory=dict)  # by kind: names within a package
    not_hooks: Mapping[str, str] = field(default_factory=dict)  # by kind: hooks that it lacks
    stages: Mapping[str, str] = field(default_factory=dict)  # patterns of hooks; the first counts
    successors: Mapping[str, str] = field(default_factory=dict)  # of the hooks that were removed
    refused_hooks: Collection[str] = ()  # removed hooks that a module may not even have
    signatures: Mapping[str, str] = field(default_factory=dict)  # by a pattern of hooks
    log: Mapping[str, LogMethod] = field(default_factory=dict)  # the logging methods of a module
    reductions: Reductions = field(default_factory=Reductions)
    monitor_classes: Collection[str] = ()
    monitor_options: Collection[str] = ()  # such an option makes a monitor, whatever takes it
    state: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # trainer, by stage
    constants: Mapping[str, object] = field(default_factory=dict)  # by a pattern of dotted names

    def __post_init__(self) -> None:
        self.stage_of = cache(self._stage_of)
        self.has_hook = cache(self._has_hook)

    @property
    def is_home_made(self) -> bool:
        """Whether it is a user's own trainer."""
        return not self.preset

    @property
    def uses_logbook(self) -> bool:
        """Whether it has no logging method, so that its hooks log with the adapter's `logbook`."""
        return not self.log

    @cached_property
    def releases(self) -> dict[Version, str]:
        """The preset of each release, the oldest first."""
        found = [re.fullmatch(rf"{self.preset}-(\d+\.\d+)", name) for name in preset_names()]
        return dict(sorted((Version(match[1]), match[0]) for match in found if match))

    @cached_property
    def hooks(self) -> frozenset[str]:
        """Every hook that any release has had."""
        names = [name for name in preset_names() if name.partition("-")[0] == self.preset]
        return frozenset(hook for name in names for hook in _preset_file(name).hooks)

    @cached_property
    def removed(self) -> dict[str, Version]:
        """The release that removed each hook that is gone."""
        releases = self.releases.items()
        return {hook: release for release, name in releases for hook in _preset_file(name).remove}

    def _has_hook(self, kind: ClassKind, hook: str) -> bool:
        """Whether a class of this kind gets the hook. A user's own hook is for all kinds."""
        if hook not in self.hooks and kind is not ClassKind.DATA_MODULE:
            return True
        return not re.fullmatch(self.not_hooks.get(kind.value, ""), hook)

    def _stage_of(self, hook: str | None) -> str | None:
        """The loop that one of the framework's own hooks belongs to."""
        if hook is None or hook not in self.hooks:
            return None
        return next((stage for stage, it in self.stages.items() if re.search(it, hook)), None)


@cache
def _preset_file(name: str) -> Any:
    return read_rule_file(preset_path(name))


def _load(name: str) -> Framework:
    data = read_document(Path(__file__).with_name(f"{name}.toml"))
    data["log"] = {method: LogMethod(**table) for method, table in data.get("log", {}).items()}
    data["reductions"] = Reductions(**data.get("reductions", {}))
    return Framework(**data)


LIGHTNING = _load("lightning")
LOGBOOK = _load("logbook")
# A class with bases of several frameworks belongs to the first.
FRAMEWORKS = (LIGHTNING, _load("keras"), _load("transformers"), _load("ignite"))
PACKAGES = [package for framework in FRAMEWORKS for package in framework.packages]
MONITOR_WORDS = sorted(
    {word for it in FRAMEWORKS for word in (*it.monitor_classes, *it.monitor_options)}
)


def is_lightning_1(hooks: Collection[str]) -> bool:
    """Whether rules with these hooks are for a release before the one that our data describes."""
    return "training_epoch_end" in hooks


@cache
def home_made(log: str = "log") -> Framework:
    """The framework of a user's own trainer, whose logging method is called `log`."""
    return Framework("The trainer", log={log: LogMethod()})


def framework_of(name: str) -> Framework | None:
    """The framework in whose packages a dotted name lies."""
    package = name.partition(".")[0]
    return next((framework for framework in FRAMEWORKS if package in framework.packages), None)


@lru_cache(maxsize=4096)
def kind_of(name: str) -> ClassKind | None:
    """The kind of a framework's base class, given by its dotted name."""
    framework = framework_of(name)
    if framework is None:
        return None
    for kind, pattern in framework.bases.items():
        if re.fullmatch(pattern, name.partition(".")[2]):
            return ClassKind(kind)
    return None
