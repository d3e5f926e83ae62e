"""The facts of one class, whether it comes from source or from a running program."""

import inspect
from collections.abc import Collection
from functools import cached_property
from typing import Any

from hooklog._check.evaluator.trace import Context, Tracer
from hooklog._check.evaluator.values import HOLE, Class, Function, matches
from hooklog._check.facts import ClassFacts, Method, Trace
from hooklog._check.frameworks import Framework
from hooklog._check.place import Place
from hooklog._check.source import any_inside

_Parameter = inspect.Parameter


class ClassReader:
    """Traces the methods of a class that has a kind.

    A subclass that only adds `new_names` to `base` shares the traces that never looked at those.
    """

    def __init__(
        self,
        cls: Class,
        context: Context,
        base: "ClassReader | None" = None,
        new_names: Collection[str] = (),
    ) -> None:
        self.cls, self.context, self._base, self._new_names = cls, context, base, new_names
        self._tracers: dict[tuple[str, str | None], Tracer] = {}
        self._methods: dict[Function, Method] = base._methods if base else {}

    def facts(self, place: Place) -> ClassFacts:
        """The facts of the class, which stands at `place`."""
        cls, validator = self.cls, self.context.validator
        assert cls.kind is not None and validator is not None
        for name, function in cls.methods().items():
            if name == function.name and function not in self._methods:  # not just another name
                self._methods[function] = _describe(function, cls.framework)
        methods = {
            it.name: self._methods[it] for name, it in cls.methods().items() if name == it.name
        }
        return ClassFacts(
            place,
            cls.kind,
            cls.framework,
            validator,
            methods,
            self.hook_traces,
            has_unknown_base=cls.has_unknown_base,
        )

    def is_hook(self, name: str) -> bool:
        """Whether the framework calls a method of this name."""
        validator, kind = self.context.validator, self.cls.kind
        assert kind is not None and validator is not None
        return name in validator.registry and self.cls.framework.has_hook(kind, name)

    @cached_property
    def _hook_tracers(self) -> list[Tracer]:
        return [self._follow(name, name) for name in self.cls.methods() if self.is_hook(name)]

    @property
    def hook_traces(self) -> list[Trace]:
        """The traces of its hooks."""
        return [tracer.trace for tracer in self._hook_tracers]

    @cached_property
    def all_traces(self) -> list[Trace]:
        """Those of its hooks, of the methods they do not reach, and of those used as values."""
        tracers, methods = list(self._hook_tracers), self.cls.methods()
        visited = {node for tracer in tracers for node in tracer.visited}
        for name, method in methods.items():
            if method.node not in visited:
                tracers.append(self._follow(name, None))
                visited |= tracers[-1].visited
        tracers += [self._follow(name, None) for name in self._used_as_values(tracers)]
        return [tracer.trace for tracer in tracers]

    def _used_as_values(self, tracers: list[Tracer]) -> list[str]:
        taken = {pattern for tracer in tracers for pattern in tracer.taken}
        others = [name for name in self.cls.methods() if not self.is_hook(name)]
        return [name for name in others if _matches_any(taken, name)]

    def _follow(self, name: str, hook: str | None) -> Tracer:
        if (name, hook) not in self._tracers:
            self._tracers[name, hook] = self._inherited(name, hook) or self._trace(name, hook)
        return self._tracers[name, hook]

    def _inherited(self, name: str, hook: str | None) -> Tracer | None:
        if self._base is None or name in self._new_names or name not in self._base.cls.methods():
            return None
        tracer = self._base._follow(name, hook)
        return tracer if tracer.asked.isdisjoint(self._new_names) else None

    def _trace(self, name: str, hook: str | None) -> Tracer:
        tracer = Tracer(self.context, self.cls, hook)
        tracer.follow(self.cls.methods()[name], f"{self.cls.name}.{name}")
        return tracer


def _matches_any(patterns: Collection[str], name: str) -> bool:
    return name in patterns or any(HOLE in it and matches(it, name) for it in patterns)


def _describe(function: Function, framework: Framework) -> Method:
    source, node = function.source, function.node
    is_hook = function.name in framework.hooks
    is_plain = not (
        function.is_wrapped or function.conditional or function.has_decorator("property")
    )
    return Method(
        source.step(function.name, node),
        _signature(function) if is_hook and is_plain else None,
        logs=not is_hook and any_inside(source.calls(*framework.log), node),
        is_wrapped=function.is_wrapped,
        is_conditional=function.conditional,
    )


def _signature(function: Function) -> inspect.Signature | None:
    """What a caller of the bound method can pass. None if Python would refuse the `def`."""
    spec = function.node.args
    kinds: list[Any] = [_Parameter.POSITIONAL_ONLY] * len(spec.posonlyargs)
    kinds += [_Parameter.POSITIONAL_OR_KEYWORD] * len(spec.args)
    defaults = [None] * (len(kinds) - len(spec.defaults)) + spec.defaults
    rows = [*zip([*spec.posonlyargs, *spec.args], kinds, defaults, strict=True)]
    rows = rows[0 if "staticmethod" in function.decorators else 1 :]
    keywords = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
    try:
        return inspect.Signature(
            [
                _Parameter(arg.arg, kind, default=_Parameter.empty if default is None else ...)
                for arg, kind, default in (
                    *rows,
                    (spec.vararg, _Parameter.VAR_POSITIONAL, None),
                    *((arg, _Parameter.KEYWORD_ONLY, default) for arg, default in keywords),
                    (spec.kwarg, _Parameter.VAR_KEYWORD, None),
                )
                if arg is not None
            ]
        )
    except ValueError:
        return None
