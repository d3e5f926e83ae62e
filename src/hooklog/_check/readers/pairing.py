"""Which models and callbacks each monitor is held against."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from hooklog._check.evaluator.values import HOLE, External, Value
from hooklog._check.facts import Facts, Trace
from hooklog._check.finding import Skip
from hooklog._check.frameworks import (
    LIGHTNING,
    MONITOR_WORDS,
    ClassKind,
    framework_of,
)
from hooklog._check.keys import LoggedKeys, SourceMonitor, keys_of
from hooklog._check.place import display_path
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.configs import ConfigFile
from hooklog._check.readers.logbooks import logbook_monitors
from hooklog._check.readers.monitors import (
    Signs,
    is_module,
    is_monitor_class,
    module_around,
    monitors_in,
)
from hooklog._check.readers.origins import Origins
from hooklog._check.readers.python import PythonReader, looks_like_a_module
from hooklog._check.readers.scope import Scope
from hooklog._check.readers.typos import Typos, is_any_key
from hooklog._check.syntax import last_name
from hooklog._core.monitors import Watch

# What comes from these packages is one of the project's own classes, or logs nothing.
_NEUTRAL = {"builtins", "copy", "functools", "hooklog", "hydra", "importlib", "omegaconf", "torch"}

_Models = frozenset[SourceClass]  # none if it may be any of the project's
_Run = tuple[_Models, Callable[[], list[Value]]]  # with the other classes that it may have


class MonitorReader:
    """Gives each monitor of a project the keys of its models, or else those of all models."""

    def __init__(self, python: PythonReader, configs: Sequence[ConfigFile]) -> None:
        self._python, self._program, self._configs = python, python.program, configs
        self._typos = Typos(python.prefilter, configs)
        self._keys = cache(self._find_keys)
        self._unseen_in = cache(self._find_unseen_in)
        self._origins = cache(partial(Origins, python.program))
        self._run_of_script = cache(self._find_run_of_script)
        self._named_in = cache(self._find_named_in)
        self._own_monitors = {cls.name for cls in python.classes if is_monitor_class(cls)}
        ours = [cls for cls in python.classes if cls.framework is LIGHTNING]
        self._models = [cls for cls in ours if cls.kind is ClassKind.MODULE]
        self._callbacks = [cls for cls in ours if cls.kind is ClassKind.CALLBACK]

    def read(self, facts: Facts) -> Iterator[SourceMonitor | Skip]:
        """The monitors of all Python and YAML files."""
        yield from self._in_python()
        yield from self._in_configs()
        yield from logbook_monitors(self._python, facts, self._typos)

    @cached_property
    def _signs(self) -> Signs:
        uses_lightning = bool(self._models) or self._python.imports(*LIGHTNING.packages)
        words = [*MONITOR_WORDS, *sorted(self._own_monitors)]
        return Signs(words, settings=uses_lightning, imports=self._python.imports)

    def _files(self) -> list[Scope]:
        """The files that were read, and those that name one of the project's monitor classes."""
        files = list(self._python.files)
        for name in sorted(self._own_monitors):
            for source in self._python.prefilter.search(rf"{name}\("):
                files += filter(None, [self._program.load(source.path)])
        return list(dict.fromkeys(files))

    def _in_python(self) -> Iterator[SourceMonitor | Skip]:
        found = []
        of_models = defaultdict(list)
        for file in self._files():
            with self._program.reading(file.source.path):
                for line, monitor in monitors_in(file, self._signs):
                    owner = module_around(file, line)
                    if owner and isinstance(monitor, SourceMonitor):
                        monitor.hook = file.source.around(line)[-1].name
                        of_models[owner].append(monitor.watch)
                    found.append((file, owner, monitor))
        for file, owner, monitor in found:
            if isinstance(monitor, Skip):
                yield monitor
                continue
            with self._program.reading(file.source.path):
                models, others = self._run_of_script(file, owner)
                if owner is None and len(models) == 1:
                    monitor.rivals += of_models[next(iter(models))]
                yield self._paired(monitor, models, others)

    def _in_configs(self) -> Iterator[SourceMonitor | Skip]:
        new_keys = {name for config in self._configs for name in config.overrides("monitor")}
        new_modes = {name for config in self._configs for name in config.overrides("mode")}
        for config in self._configs:
            earlier: dict[str, dict[object, Watch]] = defaultdict(dict)  # by key and mode
            with self._program.reading(config.path):
                for block, monitor in config.monitors(self._signs):
                    if isinstance(monitor, Skip):
                        yield monitor
                        continue
                    monitor.tentative |= block.keys[-1] in new_keys
                    if not block.cls or block.keys[-1] not in new_keys | new_modes:
                        monitor.rivals += earlier[monitor.key].values()
                        earlier[monitor.key].setdefault(monitor.watch.mode, monitor.watch)
                    yield self._paired(monitor, *self._run_of_config(config))

    def _paired(
        self, monitor: SourceMonitor, models: _Models, others: Callable[[], list[Value]]
    ) -> SourceMonitor:
        monitor.keys = self._keys(models, fully=False)
        found = monitor.keys.matching(monitor.key)
        # Most monitors are sound, which the hooks show without reading every other method.
        if all(HOLE in it.pattern or it.level == "step" for it in found):
            monitor.keys = self._keys(models, fully=True)
            monitor.unseen_code = self._unseen(monitor.key, models, others())
            if monitor.watch.each_epoch and self._validates_within_epochs:
                monitor.watch = replace(monitor.watch, each_epoch=False)
            monitor.meant = [] if monitor.is_logged else self._typos.meant_by(monitor)
        return monitor

    @cached_property
    def _validates_within_epochs(self) -> bool:
        name = "val_check_interval"
        blocks = (it for config in self._configs for it in config.blocks_with(name))
        in_python = any(it.mentions(name) for it in self._python.prefilter.search(name))
        return in_python or any(name in block.entries for block in blocks)

    def _find_run_of_script(self, file: Scope, owner: SourceClass | None) -> _Run:
        origins = self._origins(file)
        if owner:  # a model's own monitor holds for every run of it
            return frozenset([owner]), lambda: origins.callbacks
        fitted = origins.models or [it for it in self._models if it.source is file.source]
        models = frozenset(fitted if all(map(is_module, fitted)) else ())
        return models, lambda: [*fitted, *origins.callbacks]

    def _run_of_config(self, config: ConfigFile) -> _Run:
        models = frozenset(filter(is_module, self._named_in(config)))
        files = [config] if models else self._configs
        return models, lambda: [cls for file in files for cls in self._named_in(file)]

    def _find_named_in(self, config: ConfigFile) -> list[Value]:
        return [self._program.resolve(config.path, name) for name in config.classes()]

    def _with_subclasses(self, models: _Models) -> list[SourceClass]:
        """These models and their subclasses, or all models if none is given."""
        subclasses = [cls for model in models for cls in self._python.subclasses.get(model, ())]
        return [*models, *subclasses] or self._models

    def _find_keys(self, models: _Models, fully: bool) -> LoggedKeys:
        """The keys of these models and all callbacks: of their hooks, or `fully` of all methods."""
        classes = [*self._with_subclasses(models), *self._callbacks]
        of_leaves = self._traces([it for it in classes if it not in self._python.subclasses], fully)
        keys = LoggedKeys(LIGHTNING, of_leaves)
        # What a base leaves open, its subclasses fill in.
        for trace in self._traces(classes, fully) - of_leaves:
            keys.add(*(key for key in keys_of(trace, LIGHTNING) if not is_any_key(key.pattern)))
        keys.files.update(source.path for cls in classes for source in cls.sources)
        return keys

    def _traces(self, classes: list[SourceClass], fully: bool) -> set[Trace]:
        readers = filter(None, map(self._python.reader, classes))
        return {trace for it in readers for trace in (it.all_traces if fully else it.hook_traces)}

    def _unseen(self, key: str, models: _Models, others: list[Value]) -> str:
        """What may log keys that were not read, as the subject of a sentence; else nothing."""
        if key in self._python.unreached_keys:
            return "a call outside the known hooks"
        return self._unseen_in(models) or _first_unseen(others)

    def _find_unseen_in(self, models: _Models) -> str:
        classes = self._with_subclasses(models)
        if not any("training_step" in cls.methods() for cls in classes):
            return "a model outside the project"
        if skipped := [it for it in (*classes, *self._callbacks) if not self._python.reader(it)]:
            return f"`{skipped[0].name}`, which was skipped,"
        if not models:  # it may be any model of the project
            if not any(key.call for key in self._keys(models, fully=True)):
                return "a subclass outside the project"  # classes that log nothing are bases
            if self._program.failures:
                return f"{display_path(min(self._program.failures))}, which cannot be read,"
            for cls in filter(looks_like_a_module, self._python.classes):
                if any(last_name(node) in LIGHTNING.log for node in ast.walk(cls.node)):
                    return _first_unseen([cls])
        added = []
        for cls in classes:
            hook = cls.methods().get("configure_callbacks")
            if hook and (file := self._program.load(cls.source.path)):
                added += self._origins(file).classes([hook])
        return _first_unseen([*classes, *added])


def _first_unseen(classes: Iterable[Value]) -> str:
    for cls in classes:
        if isinstance(cls, SourceClass) and cls.has_unknown_base:
            return f"a base of `{cls.name}` that cannot be read"
        if isinstance(cls, External) and not _is_harmless(cls.name):
            return f"`{cls.name}`, whose source was not read,"
    return ""


def _is_harmless(name: str) -> bool:
    if framework_of(name) is LIGHTNING:
        return name.rpartition(".")[2] not in ("LambdaCallback", "BoringModel")
    return name.partition(".")[0] in _NEUTRAL
