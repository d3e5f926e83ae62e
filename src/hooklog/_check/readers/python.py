"""The classes and the log calls of a project's Python files and notebooks."""

import ast
import gc
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial

from hooklog._check.evaluator.trace import TRACKER, Context, Tracer
from hooklog._check.evaluator.values import (
    MISSING,
    External,
    Function,
    Pattern,
    RegistryValue,
    Value,
    pattern_of,
)
from hooklog._check.facts import ClassFacts, Facts, Trace
from hooklog._check.finding import Skip
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, ClassKind, Framework, home_made
from hooklog._check.place import Place
from hooklog._check.policy import Policy
from hooklog._check.readers import usage
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.hooks import ClassReader
from hooklog._check.readers.prefilter import Prefilter
from hooklog._check.readers.program import Program
from hooklog._check.readers.scope import Scope
from hooklog._check.source import TOO_DEEP, Def, SourceError, dotted
from hooklog._core.registry import Registry
from hooklog._core.validator import Validator

_LARGE = 2**18  # characters; the tree of such a file is let go if it holds nothing of interest
_NO_PARAMETERS = ast.arguments([], [], None, [], [], None, [])


class PythonReader:
    """Reads the files that the prefilter chooses, and the `named` ones."""

    def __init__(
        self, program: Program, prefilter: Prefilter, policy: Policy, named: Iterable[str]
    ) -> None:
        self.program, self.prefilter, self._policy = program, prefilter, policy
        self.files: list[Scope] = []
        self.classes: list[SourceClass] = []
        self.skips: list[Skip] = []
        self.unreached_keys: set[str] = set()  # of the calls that no trace has
        self._readers: dict[SourceClass, ClassReader | None] = {}
        self._validators: dict[int, Validator] = {}  # by the id of their registry
        self._preset = cache(Registry.preset)
        self._calls_from_inside = cache(usage.is_called_from_inside)
        self._is_called_from_outside = cache(self._find_outside_call)
        paths = [*named, *prefilter.first_round()]
        seen = set()
        for path in paths:  # grows while it is read
            if path not in seen:
                seen.add(path)
                with self.guarded(path):
                    paths += prefilter.heirs(self._open(path))

    @contextmanager
    def guarded(self, path: str) -> Iterator[None]:
        """Turn a recursion that is too deep into a failure of the file."""
        try:
            yield
        except RecursionError:
            self.program.failures[path] = SourceError(*TOO_DEEP)

    def _open(self, path: str) -> list[str]:
        """Gather the classes of a file. Returns the names of those whose subclasses matter."""
        file = self.program.load(path)
        if file is None:
            return []
        classes = _classes_in(file)
        if len(file.source.text) > _LARGE and not classes and not self._has_uses(file):
            del self.program.files[path], file
            gc.collect()
            return []
        self.files.append(file)
        self.classes += classes
        return [cls.name for cls in classes if cls.kind]

    def _has_uses(self, file: Scope) -> bool:
        return bool(
            re.search("(?i)monitor|EarlyStop|hooklog", file.source.text) or self._log_calls(file)
        )

    def facts(self) -> Facts:
        """Trace all classes and, if the project uses hooklog, all code that may use a logbook."""
        traces = []
        # Registrations come first, since they change the rules of the other calls.
        for file in self.files if self.uses_hooklog else ():
            with self.guarded(file.source.path):
                traces += self._function_traces(file)
        classes: list[ClassFacts] = []
        for cls in self.classes:
            with self.guarded(cls.source.path):
                classes += self._class_facts(cls)
        facts = Facts(classes, traces, self._policy.oldest_release)
        self._skip_unreached({it for call in facts.calls for it in (call.place, call.origin)})
        return facts

    @cached_property
    def subclasses(self) -> dict[SourceClass, list[SourceClass]]:
        """The direct and indirect subclasses of each class that has some."""
        found: dict[SourceClass, list[SourceClass]] = {}
        for cls in self.classes:
            for base in cls.lineage[1:]:
                found.setdefault(base, []).append(cls)
        return found

    @cached_property
    def uses_hooklog(self) -> bool:
        """Whether some file imports hooklog."""
        return any(usage.imports(it, ["hooklog"]) for it in self.prefilter.search("hooklog"))

    def _class_facts(self, cls: SourceClass) -> list[ClassFacts]:
        is_base = cls in self.subclasses
        if (reader := self.reader(cls)) is None:
            if cls.kind is None and not is_base and looks_like_a_module(cls):
                self._skip(cls, "its base class is not in the project, or cannot be read")
            return []
        facts = reader.facts(_place(cls))
        facts.has_subclass = is_base
        facts.is_called = partial(self._is_called, cls)
        facts.is_called_from_outside = self._is_called_from_outside
        if any(trace.cut_short for trace in facts.traces):
            self._skip(cls, "a hook is too long or nests too deeply to be followed to its end")
        return [facts]

    def _skip(self, cls: SourceClass, reason: str) -> None:
        self.skips.append(Skip("class", _place(cls), reason))

    def reader(self, cls: SourceClass) -> ClassReader | None:
        """The reader of a class; None if it has no kind, or its rules are unknown."""
        if cls not in self._readers:
            self._readers[cls] = None
            rules = self._rules(cls) if cls.kind else None
            if isinstance(rules, str):
                self._skip(cls, rules)
            elif rules is not None:
                self._readers[cls] = self._new_reader(cls, self._context(cls.framework, rules))
        return self._readers[cls]

    def _new_reader(self, cls: SourceClass, context: Context) -> ClassReader:
        externals = [base for base in cls.mro if not isinstance(base, SourceClass)]
        for base in cls.lineage[1:]:
            is_alike = base.kind is cls.kind and cls.mro[-len(base.mro) :] == base.mro
            if is_alike and all(it in base.mro for it in externals):
                reader = self.reader(base)
                if reader and reader.context.validator is context.validator:
                    return ClassReader(cls, context, reader, cls.names_added_to(base))
        return ClassReader(cls, context)

    def _context(self, framework: Framework, rules: Registry) -> Context:
        logbook_rules = rules if framework.uses_logbook else self._policy.own_rules
        module = None if framework.preset else self._own_trainer
        validator = self._validators.setdefault(id(rules), Validator(rules))
        return Context(framework, validator, module, logbook_rules=logbook_rules)

    @cached_property
    def _own_trainer(self) -> SourceClass | None:
        """The class that home-made callbacks are given, if the settings name just one."""
        named = [cls for cls in self.classes if cls.named_as(cls) is ClassKind.MODULE]
        return named[0] if len(named) == 1 else None

    def _rules(self, cls: SourceClass) -> Registry | str:
        """The rules of a class, or the reason why there are none."""
        framework, policy = cls.framework, self._policy
        if (own := cls.registry()) is not MISSING:
            return self._own_rules(own, framework)
        if framework.uses_logbook:
            return self._adapter_rules(framework)
        if not framework.preset:
            return policy.own_rules or policy.rules
        if cls.source.calls(framework.hookless_trainer) and not cls.source.calls(framework.trainer):
            return f"its file runs it with {framework.hookless_trainer}, which has no logging rules"
        return policy.rules

    def _own_rules(self, registry: Value, framework: Framework) -> Registry | str:
        if type(registry) is RegistryValue and registry.rules is not None:
            return registry.rules
        if self._policy.own_rules is None:
            return "its registry cannot be read from the source, and there is no rule file"
        return self._policy.rules if framework is LIGHTNING else self._policy.own_rules

    def _adapter_rules(self, framework: Framework) -> Registry | str:
        if not self.uses_hooklog:
            return f"it is for {framework.title}, where only calls on a logbook are checked"
        if self._makes_a_registry:
            return self._policy.own_rules or "the project may give the adapter its own registry"
        return self._preset(framework.preset)

    @cached_property
    def _makes_a_registry(self) -> bool:
        return any(source.mentions("Registry") for source in self.prefilter.search("hooklog"))

    def _function_traces(self, file: Scope) -> list[Trace]:
        """The top level and each function that is not followed as the hook of a class."""
        source = file.source
        if not source.calls(*self._log_names, "register"):
            return []
        top = ast.FunctionDef(
            "<module>", _NO_PARAMETERS, source.tree.body, [], lineno=1, col_offset=0
        )
        top.end_lineno = len(source.lines)
        context = Context(home_made(), None, logbook_rules=self._policy.own_rules)
        traces = [Tracer(context, None, None).follow(Function(top, source, file), top.name)]
        for node, parents in source.definitions:
            if isinstance(node, Def):
                traces += self._function_trace(node, file.inner(*parents), context)
        return traces

    def _function_trace(self, node: Def, scope: Scope, plain: Context) -> list[Trace]:
        cls = scope.cls
        function = Function(node, scope.source, scope.around, cls)
        name = f"{cls.name}.{node.name}" if cls else node.name
        if not isinstance(cls, SourceClass) or cls.kind is None:
            # A function that is named like a hook of a logbook's rules is taken for that hook.
            return [Tracer(plain, cls, node.name).follow(function, name)]
        reader = self.reader(cls)
        if reader is None or reader.is_hook(node.name):
            return []
        return [Tracer(reader.context, cls, None).follow(function, name)]

    @cached_property
    def _log_names(self) -> list[str]:
        return sorted({*LOGBOOK.log, *LIGHTNING.log, self.program.settings.log})

    def _skip_unreached(self, reached: set[Place | None]) -> None:
        for file in self.files:
            with self.guarded(file.source.path):
                for call in self._log_calls(file):
                    if (place := file.source.step("", call).place) not in reached:
                        reason = "no hook seems to reach it, or the object that logs is unknown"
                        self.skips.append(Skip("call", place, reason))
                        self.unreached_keys.update(
                            pattern_of(file.value(it)) for it in call.args[:1]
                        )

    def _log_calls(self, file: Scope) -> list[ast.Call]:
        """The calls that look like a framework's or a logbook's, as opposed to `np.log(x)`."""
        calls = file.source.calls(*self._log_names)
        return [it for it in calls if isinstance(it.func, ast.Attribute) and _may_be_ours(it, file)]

    def _is_called(self, cls: SourceClass, name: str) -> bool:
        family = {*cls.sources, *(it.source for it in self.subclasses.get(cls, ()))}
        inside = any(self._calls_from_inside(name, source) for source in family)
        return inside or self._is_called_from_outside(name)

    def _find_outside_call(self, name: str) -> bool:
        sources = self.prefilter.search(re.escape(name))
        return any(usage.is_called_from_outside(name, source) for source in sources)


def _classes_in(file: Scope) -> list[SourceClass]:
    chains = [(*it, node) for node, it in file.source.definitions if type(node) is ast.ClassDef]
    return [cls for chain in chains if isinstance(cls := file.inner(*chain).cls, SourceClass)]


def looks_like_a_module(cls: SourceClass) -> bool:
    """Whether a class of no known kind may have one through a base that cannot be read."""
    has_hooks = any(LIGHTNING.stage_of(name) for name in cls.scope.bindings)
    return has_hooks and cls.has_unknown_base


def _may_be_ours(call: ast.Call, file: Scope) -> bool:
    assert isinstance(call.func, ast.Attribute)
    owner = dotted(call.func.value)
    if TRACKER.fullmatch(owner) or not (call.args or call.keywords):
        return False
    if call.func.attr == "log" and not _has_name_and_value(call, file, owner == "self"):
        return False
    return type(file.value(call.func.value)) is not External


def _has_name_and_value(call: ast.Call, file: Scope, any_name: bool) -> bool:
    has_value = len(call.args) > 1 or any(word.arg == "value" for word in call.keywords)
    name = file.value(call.args[0]) if has_value and call.args else ""
    return has_value and (any_name or isinstance(name, str | Pattern))


def _place(cls: SourceClass) -> Place:
    return cls.source.step(cls.name, cls.node).place
