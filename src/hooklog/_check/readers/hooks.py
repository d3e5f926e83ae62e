"""The facts of one class, whether it comes from source or from a running program."""

from collections import defaultdict, deque
from functools import cache, cached_property

from hooklog._check import syntax
from hooklog._check.evaluator.frame import follow
from hooklog._check.evaluator.tracer import Context, Tracer
from hooklog._check.evaluator.values import Class, Function, matches
from hooklog._check.facts import ClassFacts, Method, Signature, Trace
from hooklog._check.frameworks import LIGHTNING, ClassKind
from hooklog._check.place import Place

_VARIANTS = 8  # of one method's traces, the latest this many are tried for the next class


class Inherited:
    """What was worked out for a method in one class, and may serve the others that inherit it."""

    def __init__(self) -> None:
        self.tracers: dict[object, deque[Tracer]] = defaultdict(lambda: deque(maxlen=_VARIANTS))
        self.describe = cache(_describe)


class ClassReader:
    """Traces the methods of a class that has a kind."""

    def __init__(self, cls: Class, context: Context, inherited: Inherited | None = None) -> None:
        self.cls, self.context = cls, context
        self._inherited = inherited or Inherited()
        self._follow = cache(self._find_tracer)
        self.hooks = [
            name
            for name in cls.methods()
            if cls.kind and context.has_rule(name) and cls.framework.has_hook(cls.kind, name)
        ]

    def facts(self, place: Place) -> ClassFacts:
        """The facts of the class, which stands at `place`."""
        cls, validator, traces = self.cls, self.context.validator, self.hook_traces
        assert cls.kind is not None and validator is not None
        describe = self._inherited.describe
        # `a = b` in a class body only gives a method another name.
        methods = {name: describe(it) for name, it in cls.methods().items() if name == it.name}
        kind, framework = cls.kind, cls.framework
        return ClassFacts(place, kind, framework, validator, methods, traces, cls.has_unknown_base)

    @property
    def hook_traces(self) -> list[Trace]:
        """The traces of those of its hooks that may log."""
        return [tracer.trace for tracer in self._hook_tracers]

    @cached_property
    def _hook_tracers(self) -> list[Tracer]:
        # Other hooks get the object that logs as an argument, under any name.
        logs_with_self = self.cls.kind is not ClassKind.CALLBACK and self.cls.framework is LIGHTNING
        methods, summaries = self.cls.methods(), self.context.summaries
        hooks = [it for it in self.hooks if not logs_with_self or summaries.may_log(methods[it])]
        return [self._follow(name, name) for name in hooks]

    @cached_property
    def all_traces(self) -> list[Trace]:
        """Those of its hooks, of the methods they do not reach, and of those used as values."""
        tracers = [self._follow(name, name) for name in self.hooks]
        visited = {node for tracer in tracers for node in tracer.visited}
        for name, method in self.cls.methods().items():
            if method.node not in visited:
                tracers.append(self._follow(name, None))
                visited |= tracers[-1].visited
        tracers += [self._follow(name, None) for name in self._used_as_values(tracers)]
        return [tracer.trace for tracer in tracers]

    def _used_as_values(self, tracers: list[Tracer]) -> list[str]:
        taken = {pattern for tracer in tracers for pattern in tracer.taken}
        others = [name for name in self.cls.methods() if name not in self.hooks]
        return [name for name in others if any(matches(pattern, name) for pattern in taken)]

    def _find_tracer(self, name: str, hook: str | None) -> Tracer:
        cls, method = self.cls, self.cls.methods()[name]
        traits = cls.kind, cls.framework, cls.has_unknown_base, cls.has_mixin
        earlier = self._inherited.tracers[method.node, hook, self.context.validator, traits]
        for tracer in earlier:
            if tracer.holds_for(cls):
                return tracer
        tracer = follow(self.context, cls, method, f"{cls.name}.{name}", hook)
        earlier.appendleft(tracer)
        return tracer


def _describe(function: Function) -> Method:
    spec = function.node.args
    signature = Signature(
        syntax.positional(spec)[0 if "staticmethod" in function.decorators else 1 :],
        [param.arg for param in spec.kwonlyargs],
        set(syntax.defaults(spec)),
        f"*{spec.vararg.arg}" if spec.vararg else "",
        f"**{spec.kwarg.arg}" if spec.kwarg else "",
    )
    is_wrapped = function.is_wrapped or function.has_decorator("property")
    step = function.source.step(function.name, function.node)
    return Method(step, signature, is_wrapped, function.conditional)
