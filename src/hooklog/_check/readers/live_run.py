"""The facts and findings of a trainer or module and its callbacks, as they are alive."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from inspect import isfunction, ismethod
from types import CodeType
from typing import Any

from hooklog._check import codes
from hooklog._check.codes.hl004_dead_hook import diagnose
from hooklog._check.evaluator.trace import Context
from hooklog._check.evaluator.values import UNKNOWN, Instance
from hooklog._check.facts import Facts, LogCall, Trace
from hooklog._check.finding import Finding
from hooklog._check.frameworks import ClassKind, Framework
from hooklog._check.ignores import Ignores
from hooklog._check.place import Place
from hooklog._check.readers.hooks import ClassReader
from hooklog._check.readers.live import Live, LiveClass, has_base, is_library
from hooklog._check.readers.live_metrics import never_reset
from hooklog._check.readers.usage import is_called_from_inside
from hooklog._core.errors import LoggingForbiddenError
from hooklog._core.validator import Validator


class LiveRun:
    """`module` is the object that has the logging method. Nothing of theirs is called.

    `live` keeps the source from one check to the next. With `follows_log`, a home-made logging
    method is read like any other method.
    """

    def __init__(
        self,
        framework: Framework,
        validator: Validator,
        module: Any,
        callbacks: Sequence[Any],
        *,
        live: Live | None = None,
        is_training: bool = True,
        follows_log: bool = False,
    ) -> None:
        self.framework, self.validator, self.live = framework, validator, live or Live()
        self.objects = [module, *callbacks]
        kinds = [ClassKind.MODULE] + [ClassKind.CALLBACK] * len(callbacks)
        self.classes = [
            LiveClass(self.live, type(it), it, kind, framework, follows_log=follows_log)
            for it, kind in zip(self.objects, kinds, strict=True)
        ]
        self.live.module = module, Instance(ClassKind.MODULE, self.classes[0])
        # All source is read first, since any of it may change an attribute of the module.
        self.unread = [(cls, *method) for cls in self.classes for method in cls.unread().items()]
        calls = self.live.calls("eval", "train")
        switches_mode = any(re.search(r"(self|module)\.\w+$", call) for call in calls)
        known = {"training": UNKNOWN} if switches_mode or not is_training else {}
        context = Context(framework, validator, self.classes[0], known, validator.registry)
        self.readers = [ClassReader(cls, context) for cls in self.classes]

    @cached_property
    def traces(self) -> list[Trace]:
        """The traces of all methods, hooks or not."""
        return [trace for reader in self.readers for trace in reader.all_traces]

    @cached_property
    def calls(self) -> list[LogCall]:
        """The logging calls of all traces."""
        return [call for trace in self.traces for call in trace.calls]

    def findings(self, *, distributed: bool = True) -> list[Finding]:
        """The faults of the hooks and of their calls."""
        classes = [it.facts(cls.place) for it, cls in zip(self.readers, self.classes, strict=True)]
        for facts in classes:
            facts.is_called = self._may_be_called
        # A home-made trainer also logs in its loop, inside `with book.hook(...)`.
        loop = [] if self.framework.preset else [it for it in self.traces if it.hook is None]
        judged = codes.judge(Facts(classes, loop, distributed=distributed))
        found = [it for it in judged if isinstance(it, Finding)]
        found += never_reset(self.classes)
        return [*self.unsilenced(found), *self._without_source()]

    def unsilenced(self, findings: Sequence[Finding]) -> list[Finding]:
        """Those of `findings` that no `# hooklog: ignore` is for."""
        ignores = Ignores(self.live.files)
        return [finding for finding in findings if not ignores.silences(finding)]

    def has_other_hooks(self) -> bool:
        """Whether the module holds a function, or an object with hooks, that was not given."""
        held = list(self.classes[0].attributes.values())
        for _ in range(2):  # as in a dict of lists of handlers
            held += [item for it in held for item in _items(it)]
        return any(self._may_be_called_as_hook(it) for it in held if not self._is_given(it))

    def may_log_unseen(self, owner: object) -> bool:
        """Whether code that was not read may log, on the module or its trainer or logbook."""
        rules, targets = self.validator.registry, (self.objects[0], owner)
        if any(name not in rules or self.validator.can_log(name) for _, name, _ in self.unread):
            return True
        parts = [it for cls in self.classes for it in cls.attributes.values()]
        parts += [inner for part in parts for inner in _submodules(part)]
        unread = [it for it in parts if not is_library(type(it)) and not self._is_given(it)]
        return any(_holds(part, target) for part in unread for target in targets)

    def uses_name(self, name: str) -> bool:
        """Whether any method has `name` in its compiled code."""
        return any(name in it.co_names for cls in self.classes for it in cls.code.values() if it)

    def seems_to_log(self, code: CodeType | None) -> bool:
        """Whether compiled code uses the name of a logging method."""
        return code is not None and not self.framework.log.keys().isdisjoint(code.co_names)

    def _may_be_called_as_hook(self, thing: object) -> bool:
        if isfunction(thing) or ismethod(thing):
            return not is_library(thing)
        hooks = self.validator.registry
        return not is_library(type(thing)) and any(hasattr(type(thing), it) for it in hooks)

    def _is_given(self, thing: object) -> bool:
        return any(thing is given for given in self.objects)

    def _may_be_called(self, name: str) -> bool:
        if any(is_called_from_inside(name, source) for source in self.live.files):
            return True
        return bool(self.unread) and self.uses_name(name)

    def _without_source(self) -> Iterator[Finding]:
        """Compiled code still tells a method's name, and the names that it uses."""
        rules = self.validator.registry
        for cls, name, code in self.unread:
            kind, where = cls.kind or ClassKind.MODULE, f"{cls.name}.{name}"
            _, fault = self.validator.judge(name)
            is_forbidden = isinstance(fault, LoggingForbiddenError)
            if is_forbidden and self.framework.has_hook(kind, name) and self.seems_to_log(code):
                message, _, fix = str(fault).partition("\n")
                message = f"{where} has no source, and seems to log. {message}"
                yield Finding("HL001", Place(""), message, fix, name)
            dead = diagnose(name, kind, self.framework, tuple(rules))
            if dead and not self._may_be_called(name):
                yield Finding("HL004", Place(""), f"{where}: {dead.message}", dead.fix, name)


def _submodules(part: Any) -> list[object]:
    return list(part.modules()) if has_base(part, "torch", "Module") else []


def _holds(part: object, target: object) -> bool:
    held = list(getattr(part, "__dict__", {}).values())
    if has_base(target, "hooklog", "Logbook"):  # which is often a global
        methods = filter(isfunction, vars(type(part)).values())
        held += [it.__globals__.get(name) for it in methods for name in it.__code__.co_names]
    return any(it is target or (ismethod(it) and it.__self__ is target) for it in held)


def _items(thing: object) -> list[object]:
    if isinstance(thing, dict):
        return list(thing.values())
    return list(thing) if isinstance(thing, list | tuple | set) else []
