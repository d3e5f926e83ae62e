"""Which models and callbacks each monitor is held against."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from hooklog._check.evaluator.values import HOLE, External, Value
from hooklog._check.facts import Trace
from hooklog._check.finding import Skip
from hooklog._check.frameworks import LIGHTNING, ClassKind, framework_of
from hooklog._check.keys import LoggedKeys, Monitor, keys_of
from hooklog._check.place import display_path
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.configs import ConfigFile
from hooklog._check.readers.monitors import Site, is_module, module_around, sites
from hooklog._check.readers.origins import Origins
from hooklog._check.readers.python import PythonReader, looks_like_a_module
from hooklog._check.readers.scope import Scope
from hooklog._check.source import any_inside
from hooklog._core.levels import Levels, key_names

# What comes from these packages is one of the project's own classes, or logs nothing.
_NEUTRAL = {"builtins", "copy", "functools", "hooklog", "hydra", "importlib", "omegaconf", "torch"}


class _View(NamedTuple):
    """The models of a monitor, and the other classes that its run may have."""

    models: frozenset[SourceClass]  # none if it may be any of the project's
    others: Callable[[], Sequence[Value]]


class MonitorReader:
    """Gives each monitor of a project the keys of its models, or else those of all models."""

    def __init__(self, python: PythonReader, configs: Sequence[ConfigFile]) -> None:
        self._python, self._configs = python, configs
        self._keys, self._unseen_in = cache(self._find_keys), cache(self._find_unseen_in)

    def read(self) -> list[Monitor | Skip]:
        """The monitors of all Python and YAML files."""
        found: list[Monitor | Skip] = []
        for file in self._python.files:
            with self._python.guarded(file.source.path):
                found += self._in_python(file)
        overridden = {name for config in self._configs for name in config.overrides()}
        for config in self._configs:
            with self._python.guarded(config.path):
                view = cache(partial(self._view_of_config, config))
                found += [
                    it
                    for site in config.sites(overridden)
                    for it in self._monitor(site, view, None)
                ]
        return found

    def _in_python(self, file: Scope) -> Iterator[Monitor | Skip]:
        views = cache(partial(self._view_of_script, file, Origins(self._python.program, file)))
        for site in sites(file):
            line = file.source.row(site.place if isinstance(site, Skip) else site.step.place)
            owner = module_around(file, line)
            hook = file.source.around(line)[-1].name if owner else None
            yield from self._monitor(site, partial(views, owner), hook)

    def _monitor(
        self, site: Site | Skip, find_view: Callable[[], _View], hook: str | None
    ) -> list[Monitor | Skip]:
        if isinstance(site, Skip):
            return [site]
        if site.tentative and not self._models:  # in another kind of project it means nothing
            return []
        view = find_view()
        keys, unseen = self._keys(view.models, fully=False), ""
        # Most monitors are sound, which the hooks show without reading every other method.
        if all(HOLE in key.pattern or key.last_batch for key in keys.matching(site.key)):
            keys, unseen = self._keys(view.models, fully=True), self._unseen(view, site.key)
            site = site._replace(each_epoch=site.each_epoch and not self._validates_within_epochs)
        owner, key, step, each_epoch, tentative = site
        return [Monitor(owner, key, step, keys, hook, each_epoch, tentative, unseen)]

    @cached_property
    def _validates_within_epochs(self) -> bool:
        name = "val_check_interval"
        in_python = any(it.mentions(name) for it in self._python.prefilter.search(name))
        return in_python or any(name in config.strings(name) for config in self._configs)

    @cached_property
    def _models(self) -> list[SourceClass]:
        return list(filter(is_module, self._python.classes))

    @cached_property
    def _callbacks(self) -> list[SourceClass]:
        classes = self._python.classes
        return [it for it in classes if it.framework is LIGHTNING and it.kind is ClassKind.CALLBACK]

    def _view_of_script(self, file: Scope, origins: Origins, owner: SourceClass | None) -> _View:
        if owner:  # a model's own monitor holds for every run of it
            return _View(frozenset([owner]), lambda: origins.callbacks)
        fitted = origins.models() or [it for it in self._models if it.source is file.source]
        is_known = all(map(is_module, fitted))
        return _View(frozenset(fitted if is_known else ()), lambda: [*fitted, *origins.callbacks])

    def _view_of_config(self, config: ConfigFile) -> _View:
        named = self._named_in(config)
        if models := frozenset(filter(is_module, named)):
            return _View(models, lambda: named)
        return _View(frozenset(), lambda: self._named_anywhere)

    def _named_in(self, config: ConfigFile) -> list[Value]:
        names = config.classes()
        return [self._python.program.resolve(config.path, it) for it in names if "." in it]

    @cached_property
    def _named_anywhere(self) -> list[Value]:
        return [cls for config in self._configs for cls in self._named_in(config)]

    def _with_subclasses(self, models: frozenset[SourceClass]) -> list[SourceClass]:
        heirs = [cls for model in models for cls in self._python.subclasses.get(model, ())]
        return list(dict.fromkeys([*models, *heirs])) or self._models

    def _find_keys(self, models: frozenset[SourceClass], fully: bool) -> LoggedKeys:
        classes = [*self._with_subclasses(models), *self._callbacks]
        of_leaves = self._traces([it for it in classes if it not in self._python.subclasses], fully)
        keys = LoggedKeys(LIGHTNING, of_leaves)
        # What a base leaves open, its subclasses fill in.
        for trace in self._traces(classes, fully) - of_leaves:
            keys.add(*(key for key in keys_of(trace) if not _is_any_key(key.pattern)))
        keys.files.update(source.path for cls in classes for source in cls.sources)
        return keys

    def _traces(self, classes: list[SourceClass], fully: bool) -> set[Trace]:
        readers = filter(None, map(self._python.reader, classes))
        return {
            it for reader in readers for it in (reader.all_traces if fully else reader.hook_traces)
        }

    def _unseen(self, view: _View, key: str) -> str:
        """What may log keys that were not read, as the subject of a sentence; else nothing."""
        if key in self._python.unreached_keys:
            return "a call outside the known hooks"
        others = view.others() if view.models else [*view.others(), *self._unread_modules]
        return self._unseen_in(view.models) or _first_unseen(others)

    @cached_property
    def _unread_modules(self) -> list[SourceClass]:
        classes = self._python.classes
        return [it for it in classes if it.kind is None and looks_like_a_module(it) and _logs(it)]

    def _find_unseen_in(self, models: frozenset[SourceClass]) -> str:
        classes = self._with_subclasses(models)
        if not any("training_step" in cls.methods() for cls in classes):
            return "a model outside the project"
        if not models and not any(key.call for key in self._keys(models, fully=True)):
            return "a subclass outside the project"  # classes that log nothing are bases for others
        if not models and (failures := self._python.program.failures):
            return f"{display_path(min(failures))}, which cannot be read,"
        added = [it for cls in classes for it in self._callbacks_of(cls)]
        return _first_unseen([*classes, *added, *self._without_rules(classes)])

    def _without_rules(self, classes: list[SourceClass]) -> list[External]:
        return [
            External(it.name) for it in (*classes, *self._callbacks) if not self._python.reader(it)
        ]

    def _callbacks_of(self, cls: SourceClass) -> list[Value]:
        hook = cls.methods().get("configure_callbacks")
        file = self._python.program.load(hook.source.path) if hook else None
        return Origins(self._python.program, file).classes([hook]) if file else []


def _is_any_key(pattern: str) -> bool:
    return pattern in (HOLE, *key_names(HOLE, Levels(True, True)))


def _first_unseen(classes: Iterable[Value]) -> str:
    for cls in classes:
        if isinstance(cls, SourceClass) and cls.has_unknown_base:
            return f"a base of `{cls.name}` that cannot be read"
        if isinstance(cls, External) and not _is_harmless(cls.name):
            return f"`{cls.name}`, whose source was not read,"
    return ""


def _is_harmless(name: str) -> bool:
    if framework_of(name) is LIGHTNING:
        return name.rpartition(".")[2] not in LIGHTNING.monitors.opaque_classes
    return name.partition(".")[0] in _NEUTRAL


def _logs(cls: SourceClass) -> bool:
    return any_inside(cls.source.calls(*LIGHTNING.log), cls.node)
