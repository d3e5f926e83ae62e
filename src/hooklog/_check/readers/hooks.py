"""The facts of one class, whether it comes from source or from a running program."""

from collections import deque
from functools import cache, cached_property

from hooklog._check.evaluator.frame import follow
from hooklog._check.evaluator.tracer import Context, Tracer
from hooklog._check.evaluator.values import Class, matches
from hooklog._check.facts import ClassFacts, Trace
from hooklog._check.frameworks import LIGHTNING, ClassKind
from hooklog._check.place import Place

_VARIANTS = 8  # of one method's traces, the latest this many are tried for the next class


# The tracers of each method, which may serve the other classes that inherit it.
Inherited = dict[object, deque[Tracer]]


class ClassReader:
    """Traces the methods of a class that has a kind."""

    def __init__(self, cls: Class, context: Context, inherited: Inherited | None = None) -> None:
        self.cls, self.context = cls, context
        self._inherited = {} if inherited is None else inherited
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
        # `a = b` in a class body only gives a method another name.
        methods = {name: it for name, it in cls.methods().items() if name == it.name}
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
        methods = self.cls.methods()
        summaries = self.context.summaries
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
        taken = {pattern for tracer in tracers for pattern in tracer.taken}
        for name in self.cls.methods():
            if name not in self.hooks and any(matches(pattern, name) for pattern in taken):
                tracers.append(self._follow(name, None))
        return [tracer.trace for tracer in tracers]

    def _find_tracer(self, name: str, hook: str | None) -> Tracer:
        cls = self.cls
        method = self.cls.methods()[name]
        traits = cls.kind, cls.framework, cls.has_unknown_base, cls.has_mixin
        key = method.node, hook, self.context.validator, traits
        earlier = self._inherited.setdefault(key, deque(maxlen=_VARIANTS))
        for tracer in earlier:
            if tracer.holds_for(cls):
                return tracer
        tracer = follow(self.context, cls, method, f"{cls.name}.{name}", hook)
        earlier.appendleft(tracer)
        return tracer
