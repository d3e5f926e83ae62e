"""Following a hook through its helpers to each call that logs."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from hooklog._check.evaluator import builtin
from hooklog._check.evaluator.flow import Exit, Flow
from hooklog._check.evaluator.values import (
    ANY,
    COUNTER,
    HOLE,
    INHERITED,
    LOGBOOK_CLASS,
    MISSING,
    TRAINER,
    UNKNOWN,
    Bound,
    Class,
    DictValue,
    External,
    Flag,
    Function,
    Instance,
    Lazy,
    LogbookValue,
    MetricValue,
    Value,
    can_log,
    force,
    join,
    pattern_of,
)
from hooklog._check.facts import Branch, BranchKind, LogCall, MetricRead, Trace
from hooklog._check.frameworks import LOGBOOK, ClassKind, Framework, LogMethod
from hooklog._check.place import Step
from hooklog._check.source import dotted, last_name
from hooklog._core.registry import Registry
from hooklog._core.validator import Validator

MAX_DEPTH = 32  # helpers within helpers
MAX_STEPS = 20_000  # statements and items, for each hook

TRACKER = re.compile(r"wandb|mlflow|logging|self\.logger|.*\.experiment|.*(trainer|module)\.logger")


@dataclass(frozen=True, eq=False)
class Context:
    """The rules and the surroundings in which the methods of a class run."""

    framework: Framework
    validator: Validator | None
    module: Class | None = None  # the class that a callback is given, if that is known
    known: Mapping[str, Value] = field(default_factory=dict)  # attributes, from a live run
    logbook_rules: Registry | None = None  # for a logbook whose own registry cannot be read


class _Hook(NamedTuple):
    name: str | None
    stage: str | None = None
    is_named: bool = False  # the code names it, as opposed to a method's being called after it


class Tracer:
    """Follows one method. Beside `trace`, it records what the result depends on."""

    def __init__(self, context: Context, cls: Class | None, hook: str | None) -> None:
        self.context, self.framework, self.hook = context, context.framework, _Hook(hook)
        self.trace = Trace(hook)
        self.visited: set[ast.AST] = set()
        self.asked: set[str] = set()  # the attributes that were looked up
        self.taken: set[str] = set()  # patterns of the methods that were used as values
        self.state = {**_state_in(self.framework, hook), **context.known}
        self.branches: list[Branch] = []
        self.path: list[Step] = []
        self.steps = 0
        self.dict_attributes: list[tuple[DictValue, int]] = []  # each with its first size
        self._active: list[ast.AST] = []
        self.instance = Instance(cls.kind, cls) if cls else None
        is_module = cls is not None and cls.kind is ClassKind.MODULE
        self.module = Instance(ClassKind.MODULE, cls if is_module else context.module)

    def follow(self, function: Function, name: str) -> Trace:
        """Trace `function`, which the path of each call then starts with as `name`."""
        args: list[Value] = [] if "staticmethod" in function.decorators else [self.instance]
        if self.instance is None:
            args = []
        elif self.instance.kind is ClassKind.CALLBACK and self.hook.name:
            given = {"trainer": TRAINER, "module": self.module}
            args += [given[name] for name in self.framework.callback_arguments]
        options = DictValue({"logbook": LogbookValue()} if self.framework.uses_logbook else {})
        step = function.source.step(name, function.node)
        try:
            self.enter(function, [*args, MISSING], options, step, BranchKind.IN_HOOK)
        except RecursionError:
            self.give_up()
        # Each reader of a dict attribute gets a copy, and so misses the keys that another adds.
        if any(len(held.items) > size for held, size in self.dict_attributes):
            self.allow_any_key()
        return self.trace

    def allow_any_key(self) -> Value:
        """Note that code which is not followed may log anything. Returns UNKNOWN."""
        self.trace.other_keys.add(HOLE)
        return UNKNOWN

    def give_up(self) -> Value:
        """Note that a limit was reached. Returns UNKNOWN."""
        self.trace.cut_short = True
        return self.allow_any_key()

    def enter(
        self,
        function: Function,
        args: list[Value],
        options: DictValue,
        step: Step,
        kind: BranchKind,
    ) -> Value:
        """The result of calling `function`, whose own conditions are branches of `kind`."""
        if self._active.count(function.node) > 1:
            return self.allow_any_key()
        if len(self._active) > MAX_DEPTH or self.steps > MAX_STEPS:
            return self.give_up()
        frame, mark = _Frame(self, function, kind), len(self.branches)
        frame.bind(args, options)
        frame.apply_decorators(args)
        self.visited.add(function.node)
        self._active.append(function.node)
        self.path.append(step)
        frame.run()
        del self._active[-1], self.path[-1], self.branches[mark:]
        if function.has_decorator("abstractmethod"):
            return self.allow_any_key()
        return join(*frame.returned)

    def new_call(
        self,
        owner: Value,
        method: LogMethod,
        args: list[Value],
        options: DictValue,
        path: tuple[Step, ...],
    ) -> LogCall:
        """The fact of calling a logging method of `owner` now, as yet without a key or a value."""
        arguments = _by_name(method, args, options)
        complete = options.exact and MISSING not in args[-1:]
        framework, validator, hook = self.framework, self.context.validator, self.hook
        if type(owner) is LogbookValue:
            framework, validator = LOGBOOK, self._validator_of(owner)
            if (named := arguments.get("hook")) is not None:
                hook = _Hook(named if type(named) is str else None, is_named=True)
        call = LogCall(framework, method, validator, arguments, complete, path, (*self.branches,))
        has_rule = validator is not None and str(hook.name) in validator.registry
        if has_rule or (framework is LOGBOOK and hook.is_named):
            call.hook, call.stage = hook.name, hook.stage
        if type(owner) is Instance:
            call.caller = owner.kind
            call.overridable = getattr(owner.cls, "has_unknown_base", False)
        return call

    def _validator_of(self, book: LogbookValue) -> Validator | None:
        rules = self.context.logbook_rules if book.registry.rules is None else book.registry.rules
        return None if rules is None else Validator(rules)


@cache
def _state_in(framework: Framework, hook: str | None) -> dict[str, Value]:
    """The attributes of the module and of the trainer that are known while `hook` runs."""
    known: dict[str, Value] = dict.fromkeys(framework.trainer_attributes, TRAINER)
    known[framework.hook_attribute] = hook or UNKNOWN
    for name, value in framework.state.get("always", {}).items():
        for owner in ("", f"{TRAINER.name}.", f"{TRAINER.name}.strategy."):
            known[owner + name] = builtin.from_data(value, framework)
    if hook and (stage := framework.stage_of(hook)):
        state = {**framework.state["default"], **framework.state[stage]}
        known |= {f"{TRAINER.name}.{name}": value for name, value in state.items()}
        if not re.search(framework.mode_unknown_in, hook):
            known["training"] = state["training"]
    return known


class _Frame(Flow):
    """One function on the way: its calls, and the attributes of the module and the trainer."""

    def __init__(self, tracer: Tracer, function: Function, kind: BranchKind) -> None:
        super().__init__(function, tracer.branches, kind)
        self.tracer, self.framework = tracer, tracer.framework

    def bind(self, args: list[Value], options: DictValue) -> None:
        spec = self.function.node.args
        more = bool(args) and args[-1] is MISSING
        args, rest = args[:-1] if more else args, dict(options.items)
        complete = options.exact and not more
        positional = [*spec.posonlyargs, *spec.args]
        bound = {param.arg: arg for param, arg in zip(positional, args, strict=False)}
        defaults = [None] * (len(positional) - len(spec.defaults)) + spec.defaults
        pairs = zip([*positional, *spec.kwonlyargs], [*defaults, *spec.kw_defaults], strict=True)
        for param, default in pairs:
            given = bound.get(param.arg, rest.pop(param.arg, MISSING))
            bound[param.arg] = self._parameter(param, given, default if complete else None)
        if spec.vararg:
            bound[spec.vararg.arg] = UNKNOWN if more else tuple(args[len(positional) :])
        if spec.kwarg:
            bound[spec.kwarg.arg] = DictValue(rest, complete, len(self.branches))
        self.locals = bound

    def _parameter(self, param: ast.arg, given: Value, default: ast.expr | None) -> Value:
        if given is MISSING:
            given = self.lazy(default) if default else UNKNOWN
        is_vague = given is UNKNOWN or (type(given) is Instance and given.cls is None)
        if self.tracer.path or not is_vague:
            return given
        return COUNTER if param.arg == "batch_idx" else self._annotated(param.annotation, given)

    def _annotated(self, annotation: ast.expr | None, given: Value) -> Value:
        """An annotation tells what a hook is given, where the framework does not."""
        # The other arguments of a framework's hooks are data, and not worth parsing a file for.
        if annotation is None or (given is UNKNOWN and self.framework.preset):
            return given
        quoted = annotation.value if isinstance(annotation, ast.Constant) else None
        cls = force(self.lookup(quoted) if isinstance(quoted, str) else self.lazy(annotation))
        if cls == LOGBOOK_CLASS:
            return LogbookValue()
        fits = isinstance(cls, Class) and (given is UNKNOWN or cls.kind is given.kind)
        return Instance(cls.kind, cls) if fits else given

    def apply_decorators(self, args: list[Value]) -> None:
        function = self.function
        if function.has_decorator("rank_zero_only"):
            self.branches.append(Branch(BranchKind.IN_HOOK, some_ranks=True))
        if function.is_wrapped:
            self.branches.append(Branch(self.branch_kind))
            wrapper_may_log = function.name != "__init__" and any(map(can_log, args))
            self.returned.append(self.tracer.allow_any_key() if wrapper_may_log else UNKNOWN)
        elif function.may_yield:  # its body runs only if someone iterates
            self.branches.append(Branch(BranchKind.LIKELY))

    def run(self) -> None:
        node = self.function.node
        if isinstance(node, ast.Lambda):
            self.returned.append(self.lazy(node.body))
        elif (result := self.block(node.body)) is None:
            self.returned.append(None)
        elif result is Exit.RAISE and not self.returned:  # it is for a subclass to fill in
            self.tracer.allow_any_key()

    def block(self, body: Sequence[ast.stmt]) -> Exit | None:
        if self.tracer.steps > MAX_STEPS:
            self.returned.append(self.tracer.give_up())
            return Exit.RETURN
        self.tracer.steps += len(body)
        return super().block(body)

    def on_Attribute(self, node: ast.Attribute) -> Value:
        value = super().on_Attribute(node)
        if type(value) is Bound:
            self.tracer.taken.add(node.attr)
        return value

    def attribute(self, owner: Value, name: str, node: ast.expr) -> Value:
        self.tracer.asked.add(name)
        if type(owner) is External and owner.name.startswith(TRAINER.name):
            if owner == TRAINER and name in self.framework.module_attributes:
                return self.tracer.module
            return self.tracer.state.get(f"{owner.name}.{name}", External(f"{owner.name}.{name}"))
        if type(owner) is Instance:
            value = self._of_instance(owner, name, node)
        else:
            value = super().attribute(owner, name, node)
        is_logbook = name == "logbook" and self.framework.uses_logbook
        return LogbookValue() if is_logbook and value is UNKNOWN else value

    def _of_instance(self, owner: Instance, name: str, node: ast.expr) -> Value:
        tracer, cls = self.tracer, owner.cls
        tracer.asked.add(name)
        if name in tracer.state and owner.kind in (ClassKind.MODULE, ClassKind.DATA_MODULE):
            return tracer.state[name]
        if cls and not owner.after and (held := cls.attribute(name)) is not MISSING:
            if type(held) is DictValue:
                tracer.dict_attributes.append((held, len(held.items)))
            return held
        member = cls.member(name, owner.after) if cls else MISSING
        if member is MISSING:
            return self._of_framework(owner, name, node)
        return self._bound(member, replace(owner, after=None) if owner.after else owner, node)

    def _of_framework(self, owner: Instance, name: str, node: ast.expr) -> Value:
        """An attribute that the source of the instance's class does not have."""
        if name in self.framework.log:
            if owner.kind is ClassKind.CALLBACK and self.framework.callbacks_get_log:
                return self._of_instance(self.tracer.module, name, node)
            if owner.kind is ClassKind.MODULE and owner.cls is None:
                return Bound(self.framework.log[name], (owner,))
        return INHERITED if owner.after else UNKNOWN

    def _bound(self, member: Value, owner: Instance, node: ast.expr) -> Value:
        if type(member) is not Function:
            return Bound(member, (owner,)) if type(member) is LogMethod else member
        if "property" in member.decorators:
            return self._enter(member, [owner], DictValue(), node)
        if "staticmethod" in member.decorators:
            return member
        return Bound(member, (owner.cls if "classmethod" in member.decorators else owner,))

    def _is_metrics(self, value: Value) -> bool:
        return type(value) is External and value.name.endswith(self.framework.metrics_attribute)

    def on_Subscript(self, node: ast.Subscript) -> Value:
        value = super().on_Subscript(node)
        if not self._is_metrics(value):  # an item of something external is given as that thing
            return value
        return self._read_metric(self.value(node.slice), node, has_default=False)

    def _read_metric(self, key: Value, node: ast.expr, has_default: bool) -> Value:
        path = (*self.tracer.path, self.source.step(self.framework.metrics_attribute, node))
        read = MetricRead(pattern_of(key), has_default, path, tuple(self.branches))
        self.tracer.trace.reads.append(read)
        return UNKNOWN

    def store(self, owner: Value, target: ast.Subscript | ast.Attribute, value: Value) -> None:
        if self._is_metrics(owner) and isinstance(target, ast.Subscript):
            self.tracer.trace.other_keys.add(pattern_of(self.value(target.slice)))
        elif type(owner) is not DictValue:
            self._escape([value], target)
        super().store(owner, target, value)

    def on_With(self, node: ast.With | ast.AsyncWith) -> Exit | None:
        outer = self.tracer.hook
        for call in (item.context_expr for item in node.items):
            if isinstance(call, ast.Call) and call.args and dotted(call.func).endswith(".hook"):
                given = [call.args[0], *(it.value for it in call.keywords if it.arg == "stage")]
                name, *stage = (it if type(it) is str else None for it in map(self.value, given))
                self.tracer.hook = _Hook(name, next(iter(stage), None), is_named=True)
        result = super().on_With(node)
        self.tracer.hook = outer
        return result

    on_AsyncWith = on_With

    def call(self, function: Value, args: list[Value], options: DictValue, node: ast.Call) -> Value:
        given = [*args, *options.items.values()]
        if type(function) is Lazy and self._is_worth_importing(given, node):
            function = force(function)
        if type(function) is Instance:
            function = self._of_instance(function, "forward", node)
        if type(function) is MetricValue:
            return function.result()
        if type(function) is Bound:
            return self._call_bound(function, args, options, node)
        if type(function) is LogMethod:
            return self._log(function, args, options, node)
        if type(function) is Function:
            return self._enter(function, args, options, node)
        is_external = type(function) is External
        result = self._call_known(function.name, args, options, node) if is_external else MISSING
        return self._call_unknown(args, given, node) if result is MISSING else result

    def _is_worth_importing(self, given: list[Value], node: ast.Call) -> bool:
        return any(map(can_log, given)) or last_name(node.func) in LOGBOOK.log

    def _call_bound(
        self, bound: Bound, args: list[Value], options: DictValue, node: ast.Call
    ) -> Value:
        merged = DictValue({**bound.options, **options.items}, options.exact)
        merged.exact &= ANY not in merged.items
        args = [*bound.args, *(() if MISSING in bound.args[-1:] else args)]
        return self.call(bound.function, args, merged, node)

    def _call_known(
        self, name: str, args: list[Value], options: DictValue, node: ast.Call
    ) -> Value:
        """The result of an external function, or MISSING."""
        if name == "builtins.super":
            return self._super(args)
        if name == "builtins.getattr" and len(args) > 1 and type(args[0]) is Instance:
            return self._getattr(args[0], force(args[1]), node)
        owner, _, method = name.rpartition(".")
        if owner.endswith(self.framework.metrics_attribute):
            if method in ("update", "setdefault"):
                return self.tracer.allow_any_key()
            if method == "get" and args:
                return self._read_metric(force(args[0]), node, has_default=True)
        return self.call_external(name, args, options)

    def _super(self, args: list[Value]) -> Value:
        params = self.function.node.args.args
        this = args[1] if len(args) > 1 else self.lookup(params[0].arg) if params else None
        after = force(args[0]) if args else self.function.owner
        if type(this) is Instance and isinstance(after, Class):
            return replace(this, after=after)
        return self.tracer.allow_any_key() if can_log(this) else UNKNOWN

    def _getattr(self, owner: Instance, name: Value, node: ast.Call) -> Value:
        if type(name) is str:
            return self._of_instance(owner, name, node)
        self.tracer.taken.add(pattern_of(name))
        return UNKNOWN

    def _call_unknown(self, args: list[Value], given: list[Value], node: ast.Call) -> Value:
        tracer, first = self.tracer, given[0] if given else UNKNOWN
        owner, _, name = dotted(node.func).rpartition(".")
        if name == "can_log":
            return self._can_log(force(args[0]) if args else tracer.hook.name)
        if TRACKER.fullmatch(owner):
            keys = first.items if type(first) is DictValue else [first]
            tracer.trace.tracker_keys.update(key for key in keys if type(key) is str)
            return UNKNOWN
        self._note_unknown_method(owner, name, given)
        return UNKNOWN if self._is_dispatch(node) else self._escape(given, node)

    def _is_dispatch(self, node: ast.Call) -> bool:
        """Whether a home-made trainer calls a callback's hook here, which is followed as such."""
        validator = self.tracer.context.validator
        if self.framework.preset or validator is None or self.tracer.trace.hook is not None:
            return False
        if isinstance(node.func, ast.Attribute):
            return node.func.attr in validator.registry
        return self.tracer.hook.is_named

    def _can_log(self, hook: Value) -> Value:
        validator = self.tracer.context.validator
        if validator and type(hook) is str and self.framework.log:
            return validator.can_log(hook)
        self.branches.append(Branch(BranchKind.CAUGHT))  # the code takes care of it by itself
        return UNKNOWN

    def _note_unknown_method(self, owner: str, name: str, given: list[Value]) -> None:
        if name in ("eval", "train") and type(self.locals.get(owner)) is Instance:
            self.tracer.state["training"] = UNKNOWN
        elif method := self.framework.log.get(name):  # its owner may be the module
            if method.takes_dict:
                self.tracer.allow_any_key()
            elif len(given) > 1:
                self.tracer.trace.other_keys.add(pattern_of(force(given[0])))

    def _escape(self, values: list[Value], node: ast.expr) -> Value:
        """Code that is not followed gets `values`, and may call or change them."""
        tracer = self.tracer
        for value in values:
            if type(value) is DictValue:
                if any(map(can_log, value.items.values())):
                    tracer.allow_any_key()
                value.put(ANY, UNKNOWN)
            elif type(value) is Function and isinstance(value.names, _Frame):
                outer, tracer.hook = tracer.hook, _Hook(None)
                self._enter(value, [MISSING], DictValue(), node)
                tracer.hook = outer
            elif can_log(value):
                tracer.allow_any_key()
        return UNKNOWN

    def _enter(
        self, function: Function, args: list[Value], options: DictValue, node: ast.expr
    ) -> Value:
        tracer, name = self.tracer, function.name
        validator = tracer.context.validator
        # A home-made trainer calls its own hooks, and each is followed as the hook that it is.
        is_own = function.owner is not None and not self.framework.preset
        if is_own and validator and name in validator.registry:
            return UNKNOWN
        overrides = function.owner is not None and name in self.framework.log
        kind = max(self.branch_kind, BranchKind.IN_LOG if overrides else BranchKind.IN_HELPER)
        return tracer.enter(function, args, options, self.source.step(name, node), kind)

    def _log(
        self, method: LogMethod, args: list[Value], options: DictValue, node: ast.Call
    ) -> None:
        owner, *args = args or [UNKNOWN]
        step = self.source.step("log_dict" if method.takes_dict else "log", node)
        call = self.tracer.new_call(owner, method, args, options, self._path_to(step))
        call.origin = step.place
        first, second = (call.arguments.get(it, UNKNOWN) for it in [*method.positional, "", ""][:2])
        items = [(first, second)]
        if method.takes_dict:
            items = list(first.items.items()) if type(first) is DictValue else [(ANY, UNKNOWN)]
            if not getattr(first, "exact", False):
                call.branches += (Branch(BranchKind.LIKELY),)
        # A test of the value's type may lie among the conditions, so only a literal counts there.
        trusts_values = not self.branches or _has_literal_value(method, node)
        self.tracer.steps += len(items)
        for key, value in items:
            value = force(value) if trusts_values else UNKNOWN
            self.tracer.trace.calls.append(replace(call, key=pattern_of(key), value=value))

    def _path_to(self, step: Step) -> tuple[Step, ...]:
        path = (*self.tracer.path, step)
        if self.branch_kind is not BranchKind.IN_LOG:
            return path
        # Where `log` is overridden, the fault is in the call of the override.
        return path[: [it.name in self.framework.log for it in path].index(True) + 1]


def _by_name(method: LogMethod, args: list[Value], options: DictValue) -> dict[str, Value]:
    found = {name: value for name, value in options.items.items() if type(name) is str}
    for index, value in enumerate(arg for arg in args if arg is not MISSING):
        name = method.positional[index] if index < len(method.positional) else str(index + 1)
        found[name] = value
    forced = {name: force(value) for name, value in found.items()}
    return {name: _as_argument(value, method) for name, value in forced.items()}


def _as_argument(value: Value, method: LogMethod) -> Value:
    if type(value) is MetricValue and method.takes_dict:
        return value.as_dict()
    return value.value if type(value) is Flag else value


def _has_literal_value(method: LogMethod, node: ast.Call) -> bool:
    values = node.args[:1] if method.takes_dict else node.args[1:2]
    return any(isinstance(it, ast.Constant | ast.JoinedStr | ast.Dict) for it in values)
