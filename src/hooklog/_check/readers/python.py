"""The classes and the log calls of a project's Python files and notebooks."""

import ast
import gc
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial

from hooklog._check.evaluator import values
from hooklog._check.evaluator.frame import TRACKER, follow
from hooklog._check.evaluator.summary import Summaries
from hooklog._check.evaluator.tracer import Context
from hooklog._check.facts import ClassFacts, Facts, Trace
from hooklog._check.finding import Skip
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, MONITOR_WORDS, ClassKind, home_made
from hooklog._check.place import Place
from hooklog._check.policy import Policy, preset_rules
from hooklog._check.readers import usage
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.hooks import ClassReader, Inherited
from hooklog._check.readers.prefilter import Prefilter
from hooklog._check.readers.program import Program
from hooklog._check.readers.scope import Scope
from hooklog._check.syntax import Def, dotted, last_name
from hooklog._core.registry import Registry
from hooklog._core.validator import Validator

_LARGE = 2**18  # characters; the tree of such a file is let go if it holds nothing of interest
_OF_INTEREST = re.compile("|".join(["class ", "hooklog", "onitor", "ONITOR", *MONITOR_WORDS]))
_LIKELY_OWNER = re.compile(r"self|\w*(book|module|model|trainer)")  # of a `log` with any key


class PythonReader:
    """Reads the files that the prefilter chooses, and the `named` ones."""

    def __init__(
        self, program: Program, prefilter: Prefilter, policy: Policy, named: Iterable[str]
    ) -> None:
        self.program, self.prefilter, self._policy = program, prefilter, policy
        self.files: list[Scope] = []
        self.classes: list[SourceClass] = []
        self.subclasses: dict[SourceClass, list[SourceClass]] = defaultdict(list)  # indirect too
        self.skips: list[Skip] = []
        self.unreached_keys: set[str] = set()  # of the calls that no trace has
        self.reader = cache(self._find_reader)
        self.imports = cache(self._find_import)
        self._log_names = sorted({*LOGBOOK.log, *LIGHTNING.log, program.settings.log})
        self._validators: dict[int, Validator] = {}  # by the id of their registry
        self._inherited: Inherited = {}
        self._is_called_from_inside = cache(usage.is_called_from_inside)
        self._is_called_from_outside = cache(self._find_outside_call)
        paths = [*named, *prefilter.first_round()]
        seen = set()
        for path in paths:  # grows while it is read
            if path not in seen:
                seen.add(path)
                with program.reading(path):
                    classes = self._open(path)
                    paths += prefilter.subclassing(cls.name for cls in classes if cls.kind)
        for base, subclasses in self.subclasses.items():
            # A base is taken to run only as one of its subclasses.
            base.has_mixin |= all(it.has_mixin for it in subclasses if it not in self.subclasses)

    @cached_property
    def _summaries(self) -> Summaries:
        traced = []
        for cls in (it for it in self.classes if it.kind):
            with self.program.reading(cls.source.path):
                cls.methods()  # which may read further files
                traced.append(cls)
        sources = [file.source for file in self.program.files.values() if file]
        return Summaries(sources, traced, self._log_names)

    def _open(self, path: str) -> list[SourceClass]:
        if (file := self.program.load(path)) is None:
            return []
        text = file.source.text
        if len(text) > _LARGE and not _OF_INTEREST.search(text) and not self._log_calls(file):
            del self.program.files[path], file
            gc.collect()
            return []
        self.files.append(file)
        classes = []
        for node, parents in file.source.definitions:
            if type(node) is ast.ClassDef and (cls := file.inner(*parents, node).cls):
                classes.append(cls)
        self.classes += classes
        for cls in classes:
            for base in cls.lineage[1:]:
                self.subclasses[base].append(cls)
        return classes

    def facts(self) -> Facts:
        """Trace all classes and, if the project uses hooklog, all code that may use a logbook."""
        traces: list[Trace] = []
        # Registrations come first, since they change the rules of the other calls.
        if self.imports("hooklog"):
            for file in self.files:
                with self.program.reading(file.source.path):
                    traces += self._function_traces(file)
        classes: list[ClassFacts] = []
        for cls in self.classes:
            with self.program.reading(cls.source.path):
                classes += self._class_facts(cls)
        facts = Facts(classes, traces, self._policy.oldest_release)
        reached = {it for call in facts.calls for it in (call.place, call.origin)}
        for file in self.files:
            with self.program.reading(file.source.path):
                self._skip_unreached(file, reached)
        return facts

    def _find_import(self, *packages: str) -> bool:
        """Whether the project imports one of these packages."""
        for name in packages:
            sources = self.prefilter.search(name, rf"(?:from|import|,)\s*{name}\b")
            if any(usage.imports(source, packages) for source in sources):
                return True
        return False

    def _class_facts(self, cls: SourceClass) -> Iterator[ClassFacts]:
        if reader := self.reader(cls):
            facts = reader.facts(_place(cls))
            facts.has_subclass = cls in self.subclasses
            facts.is_called = partial(self._is_called, cls)
            facts.is_called_from_outside = self._is_called_from_outside
            if any(trace.cut_short for trace in facts.traces):
                self._skip(cls, "a hook is too long or nests too deeply to be followed to its end")
            yield facts
        elif cls not in self.subclasses and looks_like_a_module(cls):
            self._skip(cls, "its base class is not in the project, or cannot be read")

    def _skip(self, cls: SourceClass, reason: str) -> None:
        self.skips.append(Skip("class", _place(cls), reason))

    def _find_reader(self, cls: SourceClass) -> ClassReader | None:
        """The reader of a class; None if it has no kind, or its rules are unknown."""
        if cls.kind is None:
            return None
        rules = self._rules(cls)
        if isinstance(rules, str):
            self._skip(cls, rules)
            return None
        validator = self._validators.setdefault(id(rules), Validator(rules))
        module = self._own_trainer if cls.framework.is_home_made else None
        logbook_rules = rules if cls.framework.uses_logbook else self._policy.own_rules
        context = Context(
            cls.framework, validator, self._summaries, module, logbook_rules=logbook_rules
        )
        return ClassReader(cls, context, self._inherited)

    @cached_property
    def _own_trainer(self) -> SourceClass | None:
        """The class that home-made callbacks are given, if the settings lead to just one."""
        named = [cls for cls in self.classes if cls.named_as(cls) is ClassKind.MODULE]
        if not named:  # the bases are a library's, so the trainer is the project's subclass
            trainers = [it for it in self.classes if ClassKind.MODULE in map(it.named_as, it.mro)]
            named = [it for it in trainers if not set(it.lineage[1:]) & set(trainers)]
        return named[0] if len(named) == 1 else None

    def _rules(self, cls: SourceClass) -> Registry | str:
        """The rules of a class, or the reason why there are none."""
        framework, policy = cls.framework, self._policy
        own = cls.registry()
        if type(own) is values.RegistryValue and own.rules is not None:
            return own.rules
        if own is not values.MISSING:
            if policy.own_rules is None:
                return "its registry cannot be read from the source, and there is no rule file"
            return policy.rules if framework is LIGHTNING else policy.own_rules
        if framework.uses_logbook:
            if not self.imports("hooklog"):
                return f"it is for {framework.title}, where only calls on a logbook are checked"
            if self._makes_a_registry:
                return policy.own_rules or "the project may give the adapter its own registry"
            return preset_rules(framework.preset)
        if framework.is_home_made:
            return policy.own_rules or policy.rules
        if cls.source.calls("Fabric") and not cls.source.calls("Trainer"):
            return "its file runs it with Fabric, which has no logging rules"
        return policy.rules

    @cached_property
    def _makes_a_registry(self) -> bool:
        return any(source.mentions("Registry") for source in self.prefilter.search("hooklog"))

    def _function_traces(self, file: Scope) -> Iterator[Trace]:
        """The top level and each function that is not followed as the hook of a class."""
        source = file.source
        if not source.calls(*self._log_names, "register", "monitor", "derive", "steps", "timer"):
            return
        plain = Context(home_made(), None, self._summaries, logbook_rules=self._policy.own_rules)
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        top = ast.FunctionDef(
            "<module>", no_parameters, source.tree.body, [], lineno=1, col_offset=0
        )
        yield follow(plain, None, values.Function(top, source, file), top.name, None).trace
        for node, parents in (it for it in source.definitions if isinstance(it[0], Def)):
            scope = file.inner(*parents)
            cls = scope.cls
            function = scope.function(node)
            name = f"{cls.name}.{node.name}" if cls else node.name
            if cls is None or cls.kind is None:
                # A function that is named like a hook of a logbook's rules is taken for that hook.
                yield follow(plain, cls, function, name, node.name).trace
            elif (reader := self.reader(cls)) and node.name not in reader.hooks:
                yield follow(reader.context, cls, function, name, None).trace

    def _skip_unreached(self, file: Scope, reached: set[Place | None]) -> None:
        for call in self._log_calls(file):
            if (place := file.source.place(call.lineno, call.col_offset)) not in reached:
                reason = "no hook seems to reach it, or the object that logs is unknown"
                self.skips.append(Skip("call", place, reason))
                self.unreached_keys |= {values.pattern_of(file.value(it)) for it in call.args[:1]}

    def may_be_unreached(self, key: str) -> bool:
        """Whether a call that no trace has may log this key."""
        return any(values.matches(pattern, key) for pattern in self.unreached_keys)

    def _log_calls(self, file: Scope) -> list[ast.Call]:
        return [call for call in file.source.calls(*self._log_names) if _may_be_ours(call, file)]

    def _is_called(self, cls: SourceClass, name: str) -> bool:
        family = {*cls.sources, *(it.source for it in self.subclasses.get(cls, ()))}
        inside = any(self._is_called_from_inside(name, source) for source in family)
        return inside or self._is_called_from_outside(name)

    def _find_outside_call(self, name: str) -> bool:
        sources = self.prefilter.search(re.escape(name))
        return any(usage.is_called_from_outside(name, source) for source in sources)


def looks_like_a_module(cls: SourceClass) -> bool:
    """Whether a class of no known kind may have one through a base that cannot be read."""
    has_hooks = any(map(LIGHTNING.stage_of, cls.scope.bindings))
    return cls.kind is None and cls.has_unknown_base and has_hooks


def _may_be_ours(call: ast.Call, file: Scope) -> bool:
    """Whether a call looks like a framework's or a logbook's, as opposed to `np.log(x)`."""
    named = [word.value for word in call.keywords if word.arg in ("name", "value")]
    match call.func, [*call.args, *named]:
        case ast.Attribute(owner, "log"), [name, _, *_]:
            is_likely = _LIKELY_OWNER.fullmatch(last_name(owner))
            has_name = bool(is_likely) or type(file.value(name)) in (str, values.Pattern)
        case ast.Attribute(owner, method), _ if method != "log":
            has_name = bool(call.args or call.keywords)
        case _:
            return False
    is_tracker = TRACKER.fullmatch(dotted(owner))
    return has_name and not is_tracker and type(file.value(owner)) is not values.External


def _place(cls: SourceClass) -> Place:
    return cls.source.place(cls.node.lineno, cls.node.col_offset)
