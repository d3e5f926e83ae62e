"""The classes and the log calls of a project's Python files and notebooks."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from hooklog._check.evaluator import values
from hooklog._check.evaluator.own_api import LOGBOOK_METHODS
from hooklog._check.evaluator.scope import Scope
from hooklog._check.evaluator.summary import Summaries
from hooklog._check.evaluator.tracer import TRACKER, Context, Tracer
from hooklog._check.facts import Facts, Trace
from hooklog._check.finding import Place, Skip
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, ClassKind, home_made
from hooklog._check.policy import Policy, preset_rules
from hooklog._check.readers import usage
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.hooks import ClassReader, Inherited
from hooklog._check.readers.prefilter import Prefilter
from hooklog._check.readers.program import Program
from hooklog._check.syntax import Def, dotted, last_name
from hooklog._core.registry import Registry
from hooklog._core.validator import Validator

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
        self.unreached_keys: set[str] = set()  # patterns, of the calls that no trace has
        self._inherited: Inherited = {}
        self.reader = cache(self._find_reader)
        self.imports = cache(self._find_import)
        self._log_names = sorted({*LOGBOOK.log, *LIGHTNING.log, program.settings.log})
        self._read([*named, *prefilter.first_round()])
        for base, subclasses in self.subclasses.items():
            base.has_subclass = True
            # A base is taken to run only as one of its subclasses.
            base.has_mixin |= all(it.has_mixin for it in subclasses if it not in self.subclasses)
        sources = [file.source for file in program.files.values() if file]
        with_hooks = [cls for cls in self.classes if cls.kind]
        self._summaries = Summaries(sources, with_hooks, self._log_names)

    def _read(self, paths: list[str]) -> None:
        """Read these files, and those that subclass one of their classes that has a kind."""
        seen = set()
        for path in paths:  # grows while it is read
            if path not in seen and (file := self.program.load(path)):
                seen.add(path)
                self.files.append(file)
                with self.program.reading(path):
                    bases = [cls.name for cls in self._add_classes(file) if cls.kind]
                    paths += self.prefilter.subclassing(bases)

    def _add_classes(self, file: Scope) -> Iterator[SourceClass]:
        for node, parents in file.source.definitions:
            if type(node) is ast.ClassDef and (cls := file.inner(*parents, node).cls):
                if cls.kind:
                    _ = cls.methods  # which may read further files
                self.classes.append(cls)
                for base in cls.lineage[1:]:
                    self.subclasses[base].append(cls)
                yield cls

    def facts(self) -> Facts:
        """Trace all classes and, if the project uses hooklog, all code that may use a logbook."""
        uses_hooklog = self.imports("hooklog")
        traces = self._logbook_traces() if uses_hooklog else []
        classes = []
        for cls in self.classes:
            with self.program.reading(cls.source.path):
                if reader := self.reader(cls):
                    classes.append(reader.facts)
                    traces += reader.all_traces if uses_hooklog else reader.hook_traces
                    if any(trace.cut_short for trace in reader.hook_traces):
                        why = "a hook is too long or nests too deeply to be followed to its end"
                        self.skips.append(Skip("class", cls.place, why))
        traces = list(dict.fromkeys(traces))
        facts = Facts(classes, traces, cache(self._callers), self._policy.oldest_release)
        reached = {it for call in facts.calls for it in (call.place, call.origin)}
        for file in self.files:
            with self.program.reading(file.source.path):
                self._skip_unreached(file, reached)
        return facts

    def _logbook_traces(self) -> list[Trace]:
        """The traces of all code outside the classes that have a kind."""
        context = Context(home_made(), None, self._summaries, logbook_rules=self._policy.own_rules)
        traces: list[Trace] = []
        # Registrations come first, since they change the rules of the other calls.
        for file in sorted(self.files, key=lambda file: not file.source.calls("register")):
            with self.program.reading(file.source.path):
                traces += self._function_traces(file, context)
        return traces

    def _find_import(self, *packages: str) -> bool:
        """Whether the project imports one of these packages."""
        for name in packages:
            sources = self.prefilter.search(name, rf"(?:from|import|,)\s*{name}\b")
            if any(usage.imports(source, packages) for source in sources):
                return True
        return False

    def _callers(self, method: values.Function) -> set[str]:
        """The objects on which code may call a method. `self` counts in the class's own family."""
        owner = method.owner
        family = [owner, *self.subclasses.get(owner, ())] if isinstance(owner, SourceClass) else []
        near = {method.source}.union(*(cls.sources for cls in family))
        callers: set[str] = set()
        for source in {*near, *self.prefilter.search(re.escape(method.name))}:
            found = set(usage.callers(method.name, source))
            callers |= found if source in near else found - {"self"}
        return callers

    def _find_reader(self, cls: SourceClass) -> ClassReader | None:
        """The reader of a class; None if it has no kind, or is skipped."""
        if cls.kind is None:
            if looks_like_a_module(cls) and not cls.has_subclass:
                why = "its base class is not in the project, or cannot be read"
                self.skips.append(Skip("class", cls.place, why))
            return None
        rules = self._rules(cls)
        if isinstance(rules, str):
            self.skips.append(Skip("class", cls.place, rules))
            return None
        module = self._own_trainer if cls.framework.is_home_made else None
        logbook_rules = rules if cls.framework.uses_logbook else self._policy.own_rules
        context = Context(cls.framework, Validator(rules), self._summaries, module, logbook_rules)
        return ClassReader(cls, context, self._inherited)

    @cached_property
    def _own_trainer(self) -> SourceClass | None:
        """The class that home-made callbacks are given, if the settings lead to just one."""
        trainers = {it for it in self.classes if ClassKind.MODULE in map(it.named_as, it.mro)}
        first = [it for it in trainers if trainers.isdisjoint(it.lineage[1:])]
        return first[0] if len(first) == 1 else None

    def _rules(self, cls: SourceClass) -> Registry | str:
        """The rules of a class, or the reason why there are none."""
        policy = self._policy
        declared = cls.registry()
        if type(declared) is values.RegistryValue and declared.rules is not None:
            return declared.rules
        if declared is not values.MISSING:
            if policy.own_rules is None:
                return "its registry cannot be read from the source, and there is no rule file"
            return policy.rules if cls.framework is LIGHTNING else policy.own_rules
        if cls.framework is LIGHTNING:
            if cls.source.calls("Fabric") and not cls.source.calls("Trainer"):
                return "its file runs it with Fabric, which has no logging rules"
            return policy.rules
        if cls.framework.is_home_made:
            return policy.own_rules or policy.rules
        return self._adapters_rules(cls)

    def _adapters_rules(self, cls: SourceClass) -> Registry | str:
        if not self.imports("hooklog"):
            return f"it is for {cls.framework.title}, where only calls on a logbook are checked"
        if self._makes_a_registry:
            return self._policy.own_rules or "the project may give the adapter its own registry"
        return preset_rules(cls.framework.preset)

    @cached_property
    def _makes_a_registry(self) -> bool:
        return any(source.mentions("Registry") for source in self.prefilter.search("hooklog"))

    def _function_traces(self, file: Scope, context: Context) -> Iterator[Trace]:
        """Those of the top level, and of each function outside the classes that have a kind."""
        if not file.source.calls(*self._log_names, *LOGBOOK_METHODS, "register"):
            return
        yield Tracer(context, None, None).follow(file, "<module>")
        for node, parents in file.source.definitions:
            scope = file.inner(*parents)
            cls = scope.cls
            if isinstance(node, Def) and not (cls and cls.kind):
                # A function that is named like a hook of a logbook's rules is taken for that hook.
                name = f"{cls.name}.{node.name}" if cls else node.name
                yield Tracer(context, cls, node.name).follow(scope.visit(node), name)

    def _skip_unreached(self, file: Scope, reached: set[Place]) -> None:
        for call in file.source.calls(*self._log_names):
            place = file.source.place(call.lineno, call.col_offset)
            if place not in reached and _may_be_ours(call, file):
                reason = "no hook seems to reach it, or the object that logs is unknown"
                self.skips.append(Skip("call", place, reason))
                self.unreached_keys |= {values.pattern_of(file.value(it)) for it in call.args[:1]}


def looks_like_a_module(cls: SourceClass) -> bool:
    """Whether a class of no known kind may have one through a base that cannot be read."""
    has_hooks = any(map(LIGHTNING.stage_of, cls.scope.outline.bindings))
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
