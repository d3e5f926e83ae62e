"""The facts and findings of a live trainer or module, and of its callbacks."""

import ast
from collections.abc import Iterator, Sequence
from functools import cached_property
from inspect import isfunction, ismethod
from typing import Any

from hooklog._check import codes
from hooklog._check.evaluator.summary import Summaries
from hooklog._check.evaluator.tracer import Context
from hooklog._check.evaluator.values import UNKNOWN, Function, Value
from hooklog._check.facts import Facts, Trace
from hooklog._check.finding import NO_PLACE, CheckFinding
from hooklog._check.frameworks import LOGBOOK, ClassKind, Framework
from hooklog._check.ignores import Ignores
from hooklog._check.keys import Key
from hooklog._check.readers.hooks import ClassReader
from hooklog._check.readers.usage import callers
from hooklog._check.syntax import last_name
from hooklog._core.monitors import NOT_LOGGED, Obstacle, Verdict
from hooklog._core.validator import Validator
from hooklog._preflight.hl012_never_reset import never_reset
from hooklog._preflight.live import Live, LiveClass, has_base, is_library

SEEMS_NOT_LOGGED = Obstacle(
    "which nothing seems to log where a monitor can see it", NOT_LOGGED.fix, certain=False
)


class LiveRun:
    """Traces all methods of `module`, which has the logging method, and of `callbacks`.

    Nothing of theirs is called. `follows_log` and `parsed` are as for `Live`.
    """

    def __init__(
        self,
        framework: Framework,
        validator: Validator,
        module: Any,
        callbacks: Sequence[Any],
        *,
        follows_log: bool = False,
        parsed: dict[str, Any] | None = None,
    ) -> None:
        self.framework = framework
        self.validator = validator
        self.objects = [module, *callbacks]
        self.live = live = Live(framework, module, follows_log, {} if parsed is None else parsed)
        others = [LiveClass(live, type(it), it, ClassKind.CALLBACK) for it in callbacks]
        self.classes = [live.module, *others]
        # All source is read first, since any of it may change an attribute of the module.
        self.unread = [name for cls in self.classes for name in cls.unread()]
        summaries = Summaries(live.files, self.classes, {*framework.log, *LOGBOOK.log})
        context = Context(framework, validator, summaries, live.module, validator.registry)
        self.readers = [ClassReader(cls, context, {}) for cls in self.classes]
        self.hook_traces = [trace for reader in self.readers for trace in reader.hook_traces]

    @cached_property
    def traces(self) -> list[Trace]:
        """The traces of all methods, hooks or not."""
        return [trace for reader in self.readers for trace in reader.all_traces]

    def findings(self, *, distributed: bool = True) -> list[CheckFinding]:
        """The faults of the hooks and of their calls."""
        classes = [reader.facts for reader in self.readers]
        traces = list(self.hook_traces)
        if self.framework.is_home_made:  # it also logs in its loop, inside `with book.hook(...)`
            traces += [trace for trace in self.traces if trace.hook is None]
        judged = codes.judge(Facts(classes, traces, self._callers, distributed=distributed))
        found = [*(it for it in judged if isinstance(it, CheckFinding)), *never_reset(self.classes)]
        return [*self.unsilenced(found), *self._without_source()]

    def monitor_findings(self, verdict: Verdict, keys: Sequence[Key]) -> list[CheckFinding]:
        """The faults of a monitor whose key is one of `keys`.

        A live monitor has no line. If its key does arrive, the fault stands at the call that logs
        it, where a comment can silence it.
        """
        paths = [key.call.path for key in keys if key.call and verdict.fed_by]
        findings = [
            CheckFinding.of_monitor(fault, paths[0] if paths and fault.code != "HL013" else ())
            for fault in verdict.faults
        ]
        return self.unsilenced(findings)

    def unsilenced(self, findings: Sequence[CheckFinding]) -> list[CheckFinding]:
        """Those of `findings` that no `# hooklog: ignore` is for."""
        if not findings:
            return []
        ignores = Ignores(self.live.files)
        return [finding for finding in findings if not ignores.silences(finding)]

    def has_other_hooks(self) -> bool:
        """Whether the module holds a function, or an object with hooks, that was not given."""
        held = list(self.live.module.attributes.values())
        for _ in range(2):  # as in a dict of lists of handlers
            held += [item for it in held for item in _items(it)]
        if any((isfunction(it) or ismethod(it)) and not is_library(it) for it in held):
            return True
        unread = filter(self._is_unread, held)
        return any(hasattr(type(it), hook) for it in unread for hook in self.validator.registry)

    def may_log_unseen(self, owner: object) -> bool:
        """Whether code that was not read may log, with the module or its trainer or logbook."""
        rules = self.validator.registry
        if any(name not in rules or self.validator.can_log(name) for name in self.unread):
            return True
        parts = [it for cls in self.classes for it in cls.attributes.values()]
        networks = [part for part in parts if has_base(part, "torch", "Module")]
        parts += [layer for network in networks for layer in network.modules()]
        unread = filter(self._is_unread, parts)
        return any(self._holds(part, it) for part in unread for it in (self.objects[0], owner))

    def may_use(self, name: str) -> bool:
        """Whether a method has this identifier, or has no source."""
        methods = [method for cls in self.classes for method in cls.methods.values()]
        return bool(self.unread) or any(name in _names_in(method) for method in methods)

    def _is_unread(self, thing: object) -> bool:
        return not is_library(type(thing)) and all(thing is not it for it in self.objects)

    def _holds(self, part: object, target: object) -> bool:
        """Whether `part` has `target`, or one of its methods, within reach."""
        held = list(getattr(part, "__dict__", {}).values())
        if has_base(target, "hooklog", "Logbook"):  # which is often a global
            for method in filter(isfunction, vars(type(part)).values()):
                names = {name for name, it in method.__globals__.items() if it is target}
                read = self.live.function(method) if names else None
                if names and (read is UNKNOWN or names & _names_in(read)):
                    return True
        return any(it is target or (ismethod(it) and it.__self__ is target) for it in held)

    def _callers(self, method: Function) -> set[str]:
        """All callers count as `self`, since the live trainer calls the hook in any case."""
        return {"self" for source in self.live.files for _ in callers(method.name, source)}

    def _without_source(self) -> Iterator[CheckFinding]:
        for cls in self.classes:
            names = [
                f"`{name}`"
                for name in cls.unread()
                if isfunction(cls.callables[name])
                and name not in ("__init__", *cls.attributes)
                and self.live.function(cls.callables[name]) is UNKNOWN
            ]
            if names:
                message = f"`{cls.name}` has no source for {', '.join(names)}: that is not checked."
                fix = "Define the class in a file or a notebook, or use `hooklog dry-run`."
                yield CheckFinding("HL000", NO_PLACE, message, fix)


def _names_in(function: Value) -> set[str]:
    return set(map(last_name, ast.walk(function.node)))


def _items(thing: object) -> list[object]:
    if isinstance(thing, dict):
        return list(thing.values())
    return list(thing) if isinstance(thing, list | tuple | set) else []
