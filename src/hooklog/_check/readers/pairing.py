"""Which models and callbacks each monitor is held against."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

from hooklog._check.evaluator.scope import Scope
from hooklog._check.evaluator.values import HOLE, External, Value
from hooklog._check.facts import Facts, Trace
from hooklog._check.finding import Skip, display_path
from hooklog._check.frameworks import LIGHTNING, MONITOR_WORDS, ClassKind, framework_of
from hooklog._check.keys import LoggedKeys, SourceMonitor, keys_of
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
from hooklog._check.readers.origins import callbacks_of, classes_of, models_of
from hooklog._check.readers.python import PythonReader, looks_like_a_module
from hooklog._check.readers.typos import Typos, is_any_key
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
        self._hook_keys = cache(self._find_hook_keys)
        self._all_keys = cache(self._find_all_keys)
        self._unseen_in = cache(self._find_unseen_in)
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
        return Signs(words, uses_lightning, self._python.imports)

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
        """Give a monitor the keys of `models`. `others` finds the further classes of its run."""
        # Most monitors are sound, which the models' hooks show without reading anything else.
        monitor.keys = self._hook_keys(models)
        matching = monitor.keys.matching(monitor.key)
        if any(HOLE not in key.pattern and key.level != "step" for key in matching):
            return monitor
        monitor.keys = self._all_keys(models)
        if monitor.key in self._python.unreached_keys:
            monitor.unseen_code = "a call outside the known hooks"
        else:
            monitor.unseen_code = self._unseen_in(models) or _first_unseen(others())
        if monitor.watch.each_epoch and self._validates_within_epochs:
            monitor.watch = replace(monitor.watch, each_epoch=False)
        monitor.meant = self._typos.meant_by(monitor)
        return monitor

    @cached_property
    def _validates_within_epochs(self) -> bool:
        name = "val_check_interval"
        blocks = (it for config in self._configs for it in config.blocks_with(name))
        in_python = any(it.mentions(name) for it in self._python.prefilter.search(name))
        return in_python or any(name in block.entries for block in blocks)

    def _find_run_of_script(self, file: Scope, owner: SourceClass | None) -> _Run:
        if owner:  # a model's own monitor holds for every run of it
            return frozenset([owner]), cache(lambda: callbacks_of(file))
        fitted = models_of(file) or [it for it in self._models if it.source is file.source]
        models = frozenset(fitted if all(map(is_module, fitted)) else ())
        return models, cache(lambda: [*fitted, *callbacks_of(file)])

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

    def _find_hook_keys(self, models: _Models) -> LoggedKeys:
        readers = filter(None, map(self._python.reader, self._with_subclasses(models)))
        return LoggedKeys(LIGHTNING, [trace for it in readers for trace in it.hook_traces])

    def _find_all_keys(self, models: _Models) -> LoggedKeys:
        """The keys of all methods of these models, and of all callbacks."""
        classes = [*self._with_subclasses(models), *self._callbacks]
        of_leaves: list[Trace] = []
        of_bases: list[Trace] = []
        for reader in filter(None, map(self._python.reader, classes)):
            (of_bases if reader.cls.has_subclass else of_leaves).extend(reader.all_traces)
        keys = LoggedKeys(LIGHTNING, of_leaves)
        # What a base leaves open, its subclasses fill in.
        for trace in set(of_bases) - set(of_leaves):
            keys.add(*(key for key in keys_of(trace, LIGHTNING) if not is_any_key(key.pattern)))
        keys.files.update(source.path for cls in classes for source in cls.sources)
        return keys

    def _find_unseen_in(self, models: _Models) -> str:
        """What may log keys that were not read, as the subject of a sentence; else nothing."""
        classes = self._with_subclasses(models)
        if not any("training_step" in cls.methods for cls in classes):
            return "a model outside the project"
        for cls in (*classes, *self._callbacks):
            if not self._python.reader(cls):
                return f"`{cls.name}`, which was skipped,"
        hooks = filter(None, (cls.methods.get("configure_callbacks") for cls in classes))
        added = [it for hook in hooks for it in classes_of([hook], hook.outer)]
        if not models and (unseen := self._unseen_model()):
            return unseen
        return _first_unseen([*classes, *added])

    def _unseen_model(self) -> str:
        """What may log unread keys for a monitor that may be for any model of the project."""
        if not any(key.call for key in self._all_keys(frozenset())):
            return "a subclass outside the project"  # classes that log nothing are bases
        if self._program.failures:
            return f"{display_path(min(self._program.failures))}, which cannot be read,"
        unknown = filter(looks_like_a_module, self._python.classes)
        return _first_unseen(cls for cls in unknown if cls.source.calls(*LIGHTNING.log))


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
