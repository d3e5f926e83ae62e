"""Following a hook through its helpers to each call that logs."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from hooklog._check import builtin, lightning
from hooklog._check.finding import Step
from hooklog._check.flow import Branch, Doubt, Exit, Flow
from hooklog._check.values import (
    ANY,
    COUNTER,
    MISSING,
    UNKNOWN,
    Bound,
    Class,
    External,
    Function,
    Instance,
    Link,
    Log,
    Role,
    Setting,
    Table,
    Value,
    dotted,
    force,
    join,
    matches,
    pattern_of,
)
from hooklog._core.rule import Rule

MAX_DEPTH = 32  # helpers within helpers
MAX_STEPS = 20_000  # statements and items, for each hook
_SHORT = 15  # lines; a helper that makes a key, the options or a condition is seldom longer

_PLAIN_DECORATOR = re.compile(
    r"torch\..*|(.*\.)?(override|final|no_grad|inference_mode|autocast|staticmethod|classmethod"
    r"|abstractmethod|(cached_)?property|setter|wraps|contextmanager|rank_zero_only|beartype)"
)
_TRACKER = re.compile(r"wandb|mlflow|logging|self\.logger|.*\.experiment|.*trainer\.logger")


@dataclass(eq=False)
class LogCall:
    """`hook` is None if unknown. An option that is left out is None."""

    hook: str | None
    key: str  # may have holes
    given: Table
    path: tuple[Step, ...]
    branches: tuple[Branch, ...]

    def option(self, name: str) -> Value:
        value = force(self.given.items.get(name, None if self.given.exact else UNKNOWN))
        return value.value if type(value) is Setting else value

    @property
    def doubt(self) -> Doubt | None:
        return max((branch.doubt for branch in self.branches), default=None)


@dataclass(eq=False)
class Trace:
    """The log calls that the hooks of one class reach."""

    cls: Class
    role: Role
    rules: Mapping[str, Rule]
    module: Class | None = None  # the class that a callback is given, if that is known
    known: Mapping[str, Value] = field(default_factory=dict)  # facts of a live run
    quick: bool = False  # passes over code that cannot log, and so knows fewer keys
    for_keys: bool = False  # stops once any key at all has become possible
    own_log: str = "log"  # the logging method of the trainer that a home-made callback is given
    calls: list[LogCall] = field(default_factory=list)
    # Keys that may reach a monitor in ways that are not followed.
    loose_keys: set[str] = field(default_factory=set)
    visited: set[ast.AST] = field(default_factory=set)
    taken: list[str] = field(default_factory=list)  # patterns of methods that are used as values
    lent: list[tuple[str, Table, int]] = field(default_factory=list)  # dict attributes, with sizes
    grown: set[str] = field(default_factory=set)

    def lend(self, name: str, held: Value) -> Value:
        """Each reader of an attribute gets a copy, and so misses the keys that another adds."""
        if type(held) is Table:
            self.lent.append((name, held, len(held.items)))
        return UNKNOWN if name in self.grown else held

    def follow_hooks(self) -> None:
        for name, method in self.cls.methods().items():
            is_hook = name in self.rules and lightning.calls(self.role, name)
            if is_hook and (not self.quick or self.cls.may_log(method)):
                _Run(self, name).start(name, method)

    def follow_the_rest(self) -> None:
        """Other methods may still run, and those used as values may get other arguments."""
        methods = self.cls.methods()
        for name, method in methods.items():
            if method.node not in self.visited:
                _Run(self, None).start(name, method)
        self.grown = {name for name, table, size in self.lent if len(table.items) > size}
        if self.grown:
            self.follow_hooks()
        taken = set(self.taken)
        for name, method in methods.items():
            if name not in self.rules and any(matches(pattern, name) for pattern in taken):
                _Run(self, None).start(name, method)


class _Run:
    """The state while one hook is followed."""

    def __init__(self, trace: Trace, hook: str | None) -> None:
        self.trace, self.hook = trace, hook
        self.facts = {**lightning.facts(hook), **trace.known}
        self.branches: list[Branch] = []
        self.path: list[Step] = []
        self.active: list[ast.AST] = []
        self.steps = 0
        own = trace.role in (Role.OWN, Role.OWN_CALLBACK)
        self.module = Instance(Role.OWN if own else Role.MODULE, trace.module)
        self.instance = Instance(trace.role, trace.cls)
        if trace.role is Role.MODULE:
            self.module = self.instance

    def start(self, name: str, method: Function) -> None:
        args: list[Value] = [self.instance]
        if self.trace.role is Role.CALLBACK and self.hook:
            args += [lightning.TRAINER, self._annotated(method)]
        elif self.trace.role is Role.OWN_CALLBACK and self.hook:
            args.append(self.module)
        if "staticmethod" in method.decorators:
            del args[0]
        step = Step(f"{self.trace.cls.name}.{name}", method.source, method.node)
        self.enter(method, [*args, MISSING], Table({"batch_idx": COUNTER}), step, Doubt.IN_HOOK)

    def _annotated(self, method: Function) -> Instance:
        """The module that a callback's hook is given, of the class that its annotation names."""
        params = method.node.args.args
        annotation = params[2].annotation if len(params) > 2 else None
        name = getattr(annotation, "id", None) or getattr(annotation, "value", None)
        if self.module.cls is None and isinstance(name, str):
            cls = force(method.names.lookup(name))
            if isinstance(cls, Class) and cls.role is Role.MODULE:
                return Instance(Role.MODULE, cls)
        return self.module

    def lose_sight(self) -> Value:
        self.trace.loose_keys.add(ANY.pattern)
        return UNKNOWN

    def enter(
        self, function: Function, args: list[Value], options: Table, step: Step, doubt: Doubt
    ) -> Value:
        node = function.node
        if self.trace.for_keys and ANY.pattern in self.trace.loose_keys:
            return UNKNOWN
        if len(self.active) > MAX_DEPTH or self.active.count(node) > 1 or self.steps > MAX_STEPS:
            return self.lose_sight()
        frame, mark = _Frame(self, function, doubt), len(self.branches)
        frame.bind(args, options)
        decorators = function.decorators
        if any(name.endswith("rank_zero_only") for name in decorators):
            self.branches.append(Branch(Doubt.IN_HOOK, some_ranks=True))
        if not all(map(_PLAIN_DECORATOR.fullmatch, decorators)):
            self.branches.append(Branch(doubt))
            wrapper_may_log = function.name != "__init__" and any(map(_can_log, args))
            frame.returned.append(self.lose_sight() if wrapper_may_log else UNKNOWN)
        elif function.may_yield:  # its body runs only if someone iterates
            self.branches.append(Branch(Doubt.SLIGHT))
        self.trace.visited.add(node)
        self.active.append(node)
        self.path.append(step)
        if isinstance(node, ast.Lambda):
            frame.returned.append(frame.lazy(node.body))
        elif (result := frame.block(node.body)) is None:
            frame.returned.append(None)
        elif result is Exit.RAISE and not frame.returned:  # for a subclass to fill in
            self.lose_sight()
        del self.active[-1], self.path[-1], self.branches[mark:]
        if any(name.endswith("abstractmethod") for name in decorators):
            return self.lose_sight()
        return join(*frame.returned)


class _Frame(Flow):
    """One function on the way: its calls, and the attributes of the module and the trainer."""

    def __init__(self, run: _Run, function: Function, doubt: Doubt) -> None:
        super().__init__(function, run.branches, doubt)
        self.run = run

    def bind(self, args: list[Value], options: Table) -> None:
        spec = self.function.node.args
        more = bool(args) and args[-1] is MISSING
        args, rest = args[:-1] if more else args, dict(options.items)
        positional = [*spec.posonlyargs, *spec.args]
        defaults = [None] * (len(positional) - len(spec.defaults)) + spec.defaults
        pairs = zip([*positional, *spec.kwonlyargs], [*defaults, *spec.kw_defaults], strict=True)
        bound = {}
        for index, (param, default) in enumerate(pairs):
            if index < min(len(args), len(positional)):
                bound[param.arg] = args[index]
            elif param.arg in rest:
                bound[param.arg] = rest.pop(param.arg)
            else:
                left_out = default is not None and options.exact and not more
                bound[param.arg] = self.lazy(default) if default and left_out else UNKNOWN
        if spec.vararg:
            bound[spec.vararg.arg] = UNKNOWN if more else tuple(args[len(positional) :])
        if spec.kwarg:
            bound[spec.kwarg.arg] = Table(rest, options.exact and not more, len(self.branches))
        self.locals = bound

    def block(self, body: Sequence[ast.stmt]) -> Exit | None:
        if self.run.steps > MAX_STEPS:
            self.returned.append(self.run.lose_sight())
            return Exit.RETURN
        self.run.steps += len(body)
        return super().block(body)

    def on_Attribute(self, node: ast.Attribute) -> Value:
        value = super().on_Attribute(node)
        if type(value) is Bound:
            self.run.trace.taken.append(node.attr)
        return value

    def attribute(self, owner: Value, name: str, node: ast.expr) -> Value:
        if type(owner) is Instance:
            return self._of_instance(owner, name, node)
        if type(owner) is External and owner.name.startswith(lightning.TRAINER.name):
            if owner == lightning.TRAINER and name in ("lightning_module", "model"):
                return self.run.module
            return self.run.facts.get(f"{owner.name}.{name}", External(f"{owner.name}.{name}"))
        return super().attribute(owner, name, node)

    def _of_instance(self, owner: Instance, name: str, node: ast.expr) -> Value:
        cls, plain = owner.cls, replace(owner, after=None) if owner.after else owner
        if name in self.run.facts and owner.role in (Role.MODULE, Role.DATA):
            return self.run.facts[name]
        if cls and not owner.after and (held := cls.attribute(name)) is not MISSING:
            return self.run.trace.lend(name, held)
        member = cls.member(name, owner.after) if cls else MISSING
        if member is MISSING:
            if name in lightning.LOGS and owner.role is Role.CALLBACK:  # Lightning sets these
                return self._of_instance(self.run.module, name, node)
            if cls is None and owner.role is Role.OWN and name == self.run.trace.own_log:
                return Bound(Log(()), (plain,))
            if cls is None and owner.role is Role.MODULE and name in lightning.LOGS:
                return Bound(lightning.LOGS[name], (plain,))
            return builtin.INHERITED if owner.after else UNKNOWN
        if type(member) is Function:
            decorators = member.decorators
            if "property" in decorators:
                return self._enter(member, [plain], Table(), node)
            if "staticmethod" in decorators:
                return member
            return Bound(member, (cls if "classmethod" in decorators else plain,))
        return Bound(member, (plain,)) if type(member) is Log else member

    def store(self, owner: Value, target: ast.Subscript | ast.Attribute, value: Value) -> None:
        is_metrics = type(owner) is External and owner.name.endswith("callback_metrics")
        if is_metrics and isinstance(target, ast.Subscript):
            self.run.trace.loose_keys.add(pattern_of(self.value(target.slice)))
        elif type(owner) is not Table:
            self._hand_over([value], target)
        super().store(owner, target, value)

    def on_With(self, node: ast.With | ast.AsyncWith) -> Exit | None:
        outer = self.run.hook
        for item in node.items:
            call = item.context_expr
            if isinstance(call, ast.Call) and call.args and dotted(call.func).endswith(".hook"):
                name = self.value(call.args[0])
                self.run.hook = name if type(name) is str else None
        result = super().on_With(node)
        self.run.hook = outer
        return result

    def call(self, function: Value, args: list[Value], options: Table, node: ast.Call) -> Value:
        given = [*args, *options.items.values()]
        if type(function) is Link:
            if not any(map(_can_log, given)):
                return self._hand_over(given, node)
            function = force(function)
        if type(function) is Instance:
            function = self._of_instance(function, "forward", node)
        if type(function) is Bound:
            merged = Table({**function.options, **options.items}, options.exact)
            merged.exact &= ANY not in merged.items
            args = [*function.args, *(() if MISSING in function.args[-1:] else args)]
            return self.call(function.function, args, merged, node)
        if type(function) is Log:
            return self._log(function, args[1:], options, node)
        if type(function) is Function:
            return self._enter(function, args, options, node)
        if type(function) is External:
            result = self._call_external(function.name, args, options, node)
            if result is not MISSING:
                return result
        return self._call_unknown(args, given, node)

    def _call_external(self, name: str, args: list[Value], options: Table, node: ast.Call) -> Value:
        if name == "builtins.super":
            params = self.function.node.args.args
            this = args[1] if len(args) > 1 else self.lookup(params[0].arg) if params else None
            after = force(args[0]) if args else self.function.owner
            if type(this) is Instance and isinstance(after, Class):
                return replace(this, after=after)
            return self.run.lose_sight() if _can_log(this) else UNKNOWN
        if name == "builtins.getattr" and len(args) > 1 and type(args[0]) is Instance:
            wanted = force(args[1])
            if type(wanted) is str:
                return self._of_instance(args[0], wanted, node)
            self.run.trace.taken.append(pattern_of(wanted))
            return UNKNOWN
        if name.endswith(("callback_metrics.update", "callback_metrics.setdefault")):
            return self.run.lose_sight()
        return builtin.call(name, args, options, self.table())

    def _call_unknown(self, args: list[Value], given: list[Value], node: ast.Call) -> Value:
        run, called = self.run, dotted(node.func)
        owner, _, name = called.rpartition(".")
        if name == "can_log":
            hook = force(args[0]) if args else run.hook
            if type(hook) is str:
                return hook in run.trace.rules and bool(run.trace.rules[hook].allowed_on_step)
        elif name in ("eval", "train") and type(self.locals.get(owner)) is Instance:
            run.facts["training"] = UNKNOWN
        elif _TRACKER.fullmatch(owner):
            return UNKNOWN
        elif name == "log_dict":  # on something that may be the module
            run.lose_sight()
        elif name == "log" and len(given) > 1:
            run.trace.loose_keys.add(pattern_of(force(given[0])))
        return self._hand_over(given, node)

    def _hand_over(self, values: list[Value], node: ast.expr) -> Value:
        """Code that is not followed gets `values`, and may call or change them."""
        for value in values:
            if type(value) is Table:
                if any(map(_can_log, value.items.values())):
                    self.run.lose_sight()
                value.put(ANY, UNKNOWN)
            elif type(value) is Function and isinstance(value.names, _Frame):
                outer, self.run.hook = self.run.hook, None
                self._enter(value, [MISSING], Table(), node)
                self.run.hook = outer
            elif _can_log(value):
                self.run.lose_sight()
        return UNKNOWN

    def _enter(
        self, function: Function, args: list[Value], options: Table, node: ast.expr
    ) -> Value:
        run, name = self.run, function.name
        if function.owner and run.trace.role is Role.OWN and name in run.trace.rules:
            return UNKNOWN  # a hook of its own, which is followed as such
        length = (function.node.end_lineno or 0) - function.node.lineno
        if run.trace.quick and length > _SHORT and not run.trace.cls.may_log(function):
            given = [*args[1:], *options.items.values()]
            if not any(map(_can_log, given)):
                return self._hand_over(given, node)
        overrides = function.owner is not None and name in lightning.LOGS
        doubt = max(self.doubt, Doubt.IN_LOG if overrides else Doubt.IN_HELPER)
        step = Step(name, self.function.source, node)
        return run.enter(function, args, options, step, doubt)

    def _log(self, log: Log, args: list[Value], options: Table, node: ast.Call) -> None:
        given = Table(dict(options.items), options.exact and MISSING not in args[-1:])
        for name, value in zip(log.positions, args, strict=False):
            given.items[name] = UNKNOWN if value is MISSING else value
        first = force(given.items.get(log.positions[0], UNKNOWN)) if log.positions else UNKNOWN
        keys, branches = [first], tuple(self.branches)
        if log.many:
            keys = list(first.items) if type(first) is Table else [ANY]
            if type(first) is not Table or not first.exact:
                branches += (Branch(Doubt.SLIGHT),)
        path = (*self.run.path, Step("log_dict" if log.many else "log", self.function.source, node))
        # Where `log` is overridden, the fault is in the call of the override.
        if self.doubt is Doubt.IN_LOG:
            path = path[: [step.name in lightning.LOGS for step in path].index(True) + 1]
        self.run.steps += len(keys)
        for key in keys:
            call = LogCall(self.run.hook, pattern_of(key), given, path, branches)
            self.run.trace.calls.append(call)


def _can_log(value: Value) -> bool:
    """Whether code that is given `value` can log with it."""
    if type(value) is Bound:
        return type(value.function) is Log or "log" in getattr(value.function, "name", "")
    if type(value) is tuple:
        return any(type(item) is Instance for item in value)
    return type(value) is Instance or (type(value) is External and value == lightning.TRAINER)
