"""The traces of one class, whether it comes from source or from a running program."""

from collections import deque
from functools import cached_property

from hooklog._check.evaluator.tracer import Context, Tracer
from hooklog._check.evaluator.values import HOLE, Class, matches
from hooklog._check.facts import ClassFacts, Trace
from hooklog._check.frameworks import LIGHTNING, ClassKind

_VARIANTS = 8  # of one method's traces, the latest this many are tried for the next class

# The tracers of each method, which may serve the other classes that inherit it.
Inherited = dict[object, deque[Tracer]]


class ClassReader:
    """Traces the methods of a class that has a kind."""

    def __init__(self, cls: Class, context: Context, inherited: Inherited) -> None:
        assert context.validator is not None
        self.facts = ClassFacts(cls, context.validator)
        self.cls, self.context, self._inherited = cls, context, inherited
        defined = [name for name in context.validator.registry if name in cls.methods]
        defined.sort(key=lambda name: cls.methods[name].node.lineno)
        self.hooks = [name for name in defined if cls.framework.has_hook(cls.kind, name)]

    @cached_property
    def hook_traces(self) -> list[Trace]:
        """The traces of those of its hooks that may log."""
        # A callback's hooks get the object that logs as an argument, under any name.
        is_callback = self.cls.kind is ClassKind.CALLBACK
        hooks = self.hooks if is_callback else filter(self._may_log, self.hooks)
        return [self._trace(name, name) for name in hooks]

    @cached_property
    def all_traces(self) -> list[Trace]:
        """Those of its hooks, of the methods they do not reach, and of those used as values."""
        traces = list(self.hook_traces)
        visited = set[object]().union(*(trace.visited for trace in traces))
        others = [it for it in self.cls.methods if it not in self.hooks and self._may_log(it)]
        for name in others:
            if self.cls.methods[name].node not in visited:
                traces.append(self._trace(name, None))
                visited |= traces[-1].visited
        taken = set[str]().union(*(trace.taken for trace in traces))
        traces += [self._trace(name, None) for name in _matching(others, taken)]
        return list(dict.fromkeys(traces))

    def _may_log(self, name: str) -> bool:
        method = self.cls.methods[name]
        if self.cls.framework is not LIGHTNING:  # it may hold a logbook under any name
            return True
        return self.context.summaries.may_log(method) or method.is_opaque

    def _trace(self, name: str, hook: str | None) -> Trace:
        cls = self.cls
        method = cls.methods[name]
        traits = cls.kind, cls.framework, cls.has_unknown_base, cls.has_mixin
        key = method, hook, id(self.facts.validator.registry), traits
        earlier = self._inherited.setdefault(key, deque(maxlen=_VARIANTS))
        for tracer in earlier:
            if tracer.holds_for(cls):
                return tracer.trace
        earlier.appendleft(Tracer(self.context, cls, hook))
        return earlier[0].follow(method, f"{cls.name}.{name}")


def _matching(names: list[str], patterns: set[str]) -> list[str]:
    partial = [it for it in patterns if HOLE in it]
    return [it for it in names if it in patterns or any(matches(each, it) for each in partial)]
