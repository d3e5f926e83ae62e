"""Following a hook through its helpers to each call that logs."""

import ast
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce
from typing import NamedTuple

from hooklog._check import syntax
from hooklog._check.evaluator import builtin, values
from hooklog._check.evaluator.flow import Exit, Flow
from hooklog._check.evaluator.summary import Summaries
from hooklog._check.evaluator.values import (
    ANY,
    MISSING,
    TRAINER,
    UNKNOWN,
    Bound,
    Class,
    DictValue,
    EpochValue,
    External,
    Function,
    Instance,
    LogbookValue,
    Value,
    can_log,
    pattern_of,
)
from hooklog._check.facts import Branch, BranchKind, LogCall, MetricRead, MonitorCall, Trace
from hooklog._check.frameworks import LOGBOOK, ClassKind, Framework, LogMethod
from hooklog._check.place import Step
from hooklog._core.monitors import Level, Logged
from hooklog._core.registry import Registry
from hooklog._core.validator import Validator

MAX_DEPTH = 32  # helpers within helpers
MAX_STEPS = 20_000  # statements and items, for each hook

_TIMES = ("step", "data")  # which a logbook's `steps` logs
TRACKER = re.compile(r"wandb|mlflow|logging|self\.logger|.*\.experiment|.*(trainer|module)\.logger")


@dataclass(frozen=True, eq=False)
class Context:
    """The rules and the surroundings in which the methods of a class run."""

    framework: Framework
    validator: Validator | None
    summaries: Summaries
    module: Class | None = None  # the class that a callback is given, if that is known
    known: Mapping[str, Value] = field(default_factory=dict)  # attributes, from a live run
    logbook_rules: Registry | None = None  # for a logbook whose own registry cannot be read

    def has_rule(self, hook: str | None) -> bool:
        """Whether the rules have this hook."""
        return self.validator is not None and str(hook) in self.validator.registry

    def validator_of(self, book: LogbookValue) -> Validator | None:
        """The judge of a logbook's calls, if its rules are known."""
        rules = self.logbook_rules if book.registry.rules is None else book.registry.rules
        return None if rules is None else Validator(rules)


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
        self.asked: set[tuple[str, Class | None]] = set()  # of its class, maybe after `super()`
        self.taken: set[str] = set()  # patterns of the methods that were used as values
        self.state = {**_state_in(self.framework, hook), **context.known}
        self.branches: list[Branch] = []
        self.stack: list[tuple[ast.AST, Step]] = []  # each running function, with its call
        self.steps = 0
        self.results: dict[Hashable, list[Value]] = defaultdict(list)  # of the calls of helpers
        self.stage: str | None = None  # of the logbook's innermost `epoch` or `steps`
        self.outer_branches = 0  # how many were open when the innermost hook or epoch began
        self.loose_epochs = 0  # those begun in another way, of which the end is not known
        self.dict_attributes: list[tuple[DictValue, int]] = []  # each with its first size
        self.instance = Instance(cls.kind, cls) if cls else None
        is_module = cls is not None and cls.kind is ClassKind.MODULE
        self.module = Instance(ClassKind.MODULE, cls if is_module else context.module)

    def follow(self, function: Function, name: str) -> Trace:
        """Trace `function`, which the path of each call then starts with as `name`."""
        options = DictValue({"logbook": LogbookValue()} if self.framework.uses_logbook else {})
        step = function.source.step(name, function.node)
        try:
            Frame(self, function, BranchKind.IN_HOOK, False).run(
                self._arguments(function), options, step
            )
        except RecursionError:
            self.give_up()
        # Each reader of a dict attribute gets a copy, and so misses the keys that another adds.
        if any(len(held.items) > size for held, size in self.dict_attributes):
            self.allow_any_key()
        return self.trace

    def _arguments(self, function: Function) -> list[Value]:
        if self.instance is None:
            return [MISSING]
        args: list[Value] = [] if "staticmethod" in function.decorators else [self.instance]
        if self.instance.kind is ClassKind.CALLBACK and self.hook.name:
            names = self.framework.callback_arguments
            args += [TRAINER if name == "trainer" else self.module for name in names]
        return [*args, MISSING]

    def note_lookup(self, owner: Value, name: str) -> None:
        """Note that the trace depends on `owner.name`, if the owner is of the traced class."""
        cls, after = (owner.cls, owner.after) if type(owner) is Instance else (owner, None)
        if self.instance and cls is self.instance.cls:
            self.asked.add((name, after))

    def holds_for(self, other: Class) -> bool:
        """Whether the method would give the same trace in another class that inherits it."""
        assert self.instance and self.instance.cls
        for name, after in self.asked:
            mine, theirs = (
                self.instance.cls.lookup_on_instance(name, after),
                other.lookup_on_instance(name, after),
            )
            if type(mine) is type(theirs) is Function and mine.node not in self.visited:
                summaries = self.context.summaries
                if summaries.may_log(theirs) or mine.decorators != theirs.decorators:
                    return False
            elif not values.is_alike(mine, theirs):
                return False
        return True

    def allow_any_key(self) -> Value:
        """Note that code which is not followed may log anything. Returns UNKNOWN."""
        self.trace.other_keys.add(values.HOLE)
        return UNKNOWN

    def give_up(self) -> Value:
        """Note that a limit was reached. Returns UNKNOWN."""
        self.trace.cut_short = True
        return self.allow_any_key()

    def path_to(self, step: Step) -> tuple[Step, ...]:
        """The steps from the hook to `step`, which is in the running function."""
        return *(call for _, call in self.stack), step

    def new_call(
        self, owner: Value, method: LogMethod, args: list[Value], options: DictValue, step: Step
    ) -> LogCall:
        """The fact of calling a logging method of `owner` now, as yet without a key or a value."""
        arguments = _by_name(method, args, options)
        framework, validator, hook = self.framework, self.context.validator, self.hook
        if type(owner) is LogbookValue:
            framework, validator = LOGBOOK, self.context.validator_of(owner)
            if (named := arguments.get("hook")) is not None:
                hook = _Hook(named if type(named) is str else None, is_named=True)
        complete, path = options.exact and MISSING not in args[-1:], self.path_to(step)
        call = LogCall(framework, method, validator, arguments, complete, path, (*self.branches,))
        call.origin = step.place
        has_rule = validator is not None and str(hook.name) in validator.registry
        if has_rule or (framework is LOGBOOK and hook.is_named):
            call.hook, call.stage = hook.name, hook.stage
        # Where the rules have stages, any hook may begin an epoch.
        if validator and not validator.registry.loop.places and not self.loose_epochs:
            call.stage = call.stage or self.stage
        if call.hook or call.stage:
            inner = self.branches[self.outer_branches :]
            call.is_under_a_test = any(it.is_test and it.kind < BranchKind.IN_LOG for it in inner)
        if type(owner) is Instance:
            call.caller = owner.kind
            call.overridable = bool(owner.cls and owner.cls.has_unknown_base)
            call.has_mixin = bool(owner.cls and owner.cls.has_mixin)
        return call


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


class Frame(Flow):
    """One function on the way: its calls, and the attributes of the module and the trainer."""

    def __init__(
        self, tracer: Tracer, function: Function, kind: BranchKind, result_matters: bool
    ) -> None:
        super().__init__(function.names)
        self.result_matters = result_matters
        self.tracer, self.function, self.framework = tracer, function, tracer.framework
        self.branches, self.branch_kind = tracer.branches, kind

    def run(self, args: list[Value], options: DictValue, step: Step) -> Value:
        """The result of calling the function at `step`."""
        tracer, node, mark = self.tracer, self.function.node, len(self.branches)
        if sum(running is node for running, _ in tracer.stack) > 1:
            return tracer.allow_any_key()
        if len(tracer.stack) > MAX_DEPTH or tracer.steps > MAX_STEPS:
            return tracer.give_up()
        self.locals = self._bind(args, options)
        self._apply_decorators(args)
        tracer.visited.add(node)
        tracer.stack.append((node, step))
        result = self.block(syntax.body(node))
        del tracer.stack[-1], self.branches[mark:]
        returned = self.returned if result else [*self.returned, None]
        # A function that only raises is for a subclass to fill in.
        if not returned or self.function.has_decorator("abstractmethod"):
            return tracer.allow_any_key()
        return reduce(values.join, returned)

    def identity(self, args: list[Value], options: DictValue) -> Hashable:
        """What is the same for two calls only if they do the same."""
        given = (*args, *options.items.values())
        if isinstance(self.function.names, Frame) or any(map(values.may_change, given)):
            return object()
        tracer = self.tracer
        conditions = frozenset((it.kind, it.some_ranks, it.is_test) for it in self.branches)
        surroundings = tracer.hook, tracer.stage, tracer.state.get("training"), conditions
        arguments = given, tuple(options.items), options.exact
        return self.function.node, self.result_matters, arguments, surroundings

    def _bind(self, args: list[Value], options: DictValue) -> dict[str, Value]:
        spec, has_more = self.function.node.args, MISSING in args[-1:]
        args, rest = args[:-1] if has_more else args, dict(options.items)
        is_complete, names = options.exact and not has_more, syntax.positional(spec)
        defaults = syntax.defaults(spec) if is_complete else {}
        bound = dict(zip(names, args, strict=False))
        for name, annotation in syntax.annotations(spec).items():
            value = bound.get(name, rest.pop(name, MISSING))
            if value is MISSING:
                value = self.visit(defaults[name]) if name in defaults else UNKNOWN
            bound[name] = self._of_hook(name, annotation, value)
        if spec.vararg:
            bound[spec.vararg.arg] = UNKNOWN if has_more else tuple(args[len(names) :])
        if spec.kwarg:
            bound[spec.kwarg.arg] = DictValue(rest, is_complete, len(self.branches))
        return bound

    def _of_hook(self, name: str, annotation: ast.expr | None, given: Value) -> Value:
        """An annotation tells what a hook is given, where the framework does not."""
        if self.tracer.stack:
            return given
        if name == self.framework.counter_argument:
            return values.COUNTER
        # The other arguments of a framework's hooks are data, and not worth parsing a file for.
        is_open = given is UNKNOWN and self.framework.is_home_made
        if annotation is None or not (is_open or given == Instance(ClassKind.MODULE)):
            return given
        return self._annotated(annotation, given)

    def _annotated(self, annotation: ast.expr, given: Value) -> Value:
        quoted = syntax.strings([annotation])
        cls = self.visit(ast.Name(quoted[0]) if quoted else annotation)
        if isinstance(cls, Class) and (given is UNKNOWN or cls.kind is ClassKind.MODULE):
            return Instance(cls.kind, cls)
        return LogbookValue() if cls == values.LOGBOOK_CLASS else given

    def _apply_decorators(self, args: list[Value]) -> None:
        function = self.function
        if function.has_decorator(self.framework.rank_zero):
            self.branches.append(Branch(BranchKind.IN_HOOK, some_ranks=True))
        if function.is_wrapped:
            self.branches.append(Branch(self.branch_kind))
            wrapper_may_log = function.name != "__init__" and any(map(can_log, args))
            self.returned.append(self.tracer.allow_any_key() if wrapper_may_log else UNKNOWN)
        elif function.is_generator:  # its body runs only if someone iterates
            self.branches.append(Branch(BranchKind.LIKELY))
            self.returned.append(UNKNOWN)

    def block(self, body: Sequence[ast.stmt]) -> Exit | None:
        if self.tracer.steps > MAX_STEPS:
            self.returned.append(self.tracer.give_up())
            return Exit.RETURN
        self.tracer.steps += len(body)
        return super().block(body)

    def visit_Attribute(self, node: ast.Attribute) -> Value:
        value = super().visit_Attribute(node)
        if type(value) is Bound:
            self.tracer.taken.add(node.attr)
        return value

    def attribute(self, owner: Value, name: str, node: ast.expr) -> Value:
        self.tracer.note_lookup(owner, name)
        if type(owner) is External and owner.name.startswith(TRAINER.name):
            if owner == TRAINER and name in self.framework.module_attributes:
                return self.tracer.module
            return self.tracer.state.get(f"{owner.name}.{name}", External(f"{owner.name}.{name}"))
        find = self._of_instance if type(owner) is Instance else super().attribute
        value = find(owner, name, node)
        is_logbook = name == "logbook" and self.framework.uses_logbook
        return LogbookValue() if is_logbook and value is UNKNOWN else value

    def _of_instance(self, owner: Instance, name: str, node: ast.expr) -> Value:
        tracer, cls = self.tracer, owner.cls
        if name in tracer.state and owner.kind in (ClassKind.MODULE, ClassKind.DATA_MODULE):
            return tracer.state[name]
        if cls and not owner.after and (held := cls.attribute(name)) is not MISSING:
            if type(held) is DictValue:
                tracer.dict_attributes.append((held, len(held.items)))
            return held
        member = cls.member(name, owner.after) if cls else MISSING
        if member is MISSING:
            return self._of_framework(owner, name, node)
        return self._bound(member, Instance(owner.kind, cls), node)

    def _of_framework(self, owner: Instance, name: str, node: ast.expr) -> Value:
        """An attribute that the source of the instance's class does not have."""
        if name in self.framework.log:
            if owner.kind is ClassKind.CALLBACK and self.framework.callbacks_get_log:
                return self._of_instance(self.tracer.module, name, node)
            if owner.kind is ClassKind.MODULE and owner.cls is None:
                return Bound(self.framework.log[name], (owner,))
        return values.INHERITED if owner.after else UNKNOWN

    def _bound(self, member: Value, owner: Instance, node: ast.expr) -> Value:
        if type(member) is not Function or "staticmethod" in member.decorators:
            return Bound(member, (owner,)) if type(member) is LogMethod else member
        if "property" in member.decorators:
            return self._enter(member, [owner], DictValue(), node)
        return Bound(member, (owner.cls if "classmethod" in member.decorators else owner,))

    def _is_metrics(self, value: Value) -> bool:
        return type(value) is External and value.name.endswith(self.framework.metrics_attribute)

    def visit_Subscript(self, node: ast.Subscript) -> Value:
        owner, key = self.visit(node.value), self.visit(node.slice)
        if self._is_metrics(owner):
            return self._read_metric(key, node, has_default=False)
        return builtin.item(owner, key)

    def _read_metric(self, key: Value, node: ast.expr, has_default: bool) -> Value:
        path = self.tracer.path_to(self.source.step(self.framework.metrics_attribute, node))
        read = MetricRead(pattern_of(key), has_default, path, tuple(self.branches))
        self.tracer.trace.reads.append(read)
        return UNKNOWN

    def store(self, owner: Value, target: ast.Subscript | ast.Attribute, value: Value) -> None:
        if self._is_metrics(owner) and isinstance(target, ast.Subscript):
            self.tracer.trace.other_keys.add(pattern_of(self.visit(target.slice)))
        elif type(owner) is not DictValue and not _is_known_logbook(owner, target):
            self._escape([value], target)
        super().store(owner, target, value)

    @contextmanager
    def inside(self, heads: list[Value]) -> Iterator[None]:
        tracer = self.tracer
        outer = tracer.hook, tracer.stage, tracer.outer_branches
        for head in heads:
            if type(head) is _Hook:
                tracer.hook, tracer.outer_branches = head, len(self.branches)
            # A generator's epoch is still open in its caller's code.
            elif type(head) is EpochValue and not self.function.is_generator:
                tracer.stage, tracer.outer_branches = head.stage, len(self.branches)
                tracer.loose_epochs -= 1
        yield
        tracer.hook, tracer.stage, tracer.outer_branches = outer

    def manager(self, node: ast.expr) -> Value:
        value = self.visit(node)
        match node:
            case ast.Call(ast.Attribute(_, "hook"), [hook, *_], keywords):
                given = self.visit(hook), self.options(keywords).items.get("stage")
                name, stage = (it if type(it) is str else None for it in given)
                return _Hook(name, stage, is_named=True)
        return value

    def call(self, function: Value, args: list[Value], options: DictValue, node: ast.Call) -> Value:
        given = [*args, *options.items.values()]
        match function:
            case values.Lazy() if any(map(can_log, given)):  # others are not worth parsing
                return self.call(function.follow(), args, options, node)
            case Instance():
                return self.call(self.attribute(function, "forward", node), args, options, node)
            case Bound():
                return self.call(function.function, *function.joined(args, options), node)
            case values.MetricValue():
                return function.result()
            case LogMethod():
                return self._log(function, args, options, node)
            case Function():
                return self._enter(function, args, options, node)
            case External():
                if (result := self._call_external(function, args, options, node)) is not MISSING:
                    return result
        return self._call_unknown(given, node)

    def _call_external(
        self, function: External, args: list[Value], options: DictValue, node: ast.Call
    ) -> Value:
        owner, _, method = function.name.rpartition(".")
        if owner == values.LOGBOOK_CLASS.name and args and type(args[0]) is LogbookValue:
            return self._call_logbook(method, args, options, node)
        if owner.endswith(self.framework.metrics_attribute):
            if method == "get" and args:
                return self._read_metric(args[0], node, has_default=True)
            if method in ("update", "setdefault"):
                return self.tracer.allow_any_key()
        match function.name, args:
            case "builtins.super", _:
                return self._super(args)
            case "builtins.getattr", [Instance() as instance, str(name), *_]:
                return self.attribute(instance, name, node)
            case "builtins.getattr", [Instance(), name, *_]:
                self.tracer.taken.add(pattern_of(name))
        return super().call(function, args, options, node)

    def _call_logbook(
        self, method: str, args: list[Value], options: DictValue, node: ast.Call
    ) -> Value:
        """Note what a logbook's method means for its monitors. `args` begins with the logbook."""
        tracer, trace = self.tracer, self.tracer.trace

        def argument(index: int | None, name: str, default: Value = UNKNOWN) -> Value:
            if MISSING in args:
                return options.items.get(name, UNKNOWN)
            if index is not None and index < len(args):
                return args[index]
            return options.items.get(name, default if options.exact else UNKNOWN)

        if method == "monitor":
            given = argument(1, "key"), argument(None, "stage"), argument(None, "mode", "min")
            step = self.source.step(method, node)
            trace.monitors.append(MonitorCall(args[0], *given, step, tuple(self.branches)))
        elif method == "derive":
            name = pattern_of(argument(1, "name"))
            trace.logbook_keys += [Logged(name), Logged(f"{name}_epoch")]
        elif method == "timer":
            key = values.text_of(f"time/{pattern_of(argument(1, 'name'))}")
            self._log(LOGBOOK.log["log"], [args[0], key, 0.0], DictValue(), node)
        else:
            given = argument(2 if method == "steps" else 1, "stage", "train")
            stage = given if type(given) is str else None
            if method == "steps" and argument(None, "timing") is not False:
                level: Level = "step" if stage == "train" else "epoch"
                trace.logbook_keys += [Logged(f"time/{it}", stage, level) for it in _TIMES]
            tracer.loose_epochs += 1  # until a `for` or a `with` takes it
            return EpochValue(stage)
        return UNKNOWN

    def _super(self, args: list[Value]) -> Value:
        params = syntax.positional(self.function.node.args)
        this = args[1] if len(args) > 1 else self.lookup(params[0]) if params else None
        after = args[0] if args else self.function.owner
        if type(this) is Instance and isinstance(after, Class):
            return replace(this, after=after)
        return self.tracer.allow_any_key() if can_log(this) else UNKNOWN

    def _call_unknown(self, given: list[Value], node: ast.Call) -> Value:
        tracer, first = self.tracer, given[0] if given else UNKNOWN
        owner, _, name = syntax.dotted(node.func).rpartition(".")
        if name == "can_log":
            return self._can_log(first if node.args else tracer.hook.name)
        if TRACKER.fullmatch(owner):
            keys = first.items if type(first) is DictValue else [first]
            tracer.trace.tracker_keys.update(key for key in keys if type(key) is str)
            return UNKNOWN
        self._note_unknown_method(owner, name, given)
        return UNKNOWN if self._is_dispatch(node) else self._escape(given, node)

    def _note_unknown_method(self, owner: str, name: str, given: list[Value]) -> None:
        if name in ("eval", "train") and type(self.locals.get(owner)) is Instance:
            self.tracer.state["training"] = UNKNOWN
        elif name in self.framework.log:  # its owner may be the module
            keys = [ANY] if self.framework.log[name].takes_dict else given[:-1][:1]
            self.tracer.trace.other_keys.update(map(pattern_of, keys))

    def _is_dispatch(self, node: ast.Call) -> bool:
        """Whether a home-made trainer calls a callback's hook here, which is followed as such."""
        tracer = self.tracer
        if not self.framework.is_home_made or not tracer.context.validator or tracer.trace.hook:
            return False
        if isinstance(node.func, ast.Attribute):
            return tracer.context.has_rule(node.func.attr)
        return tracer.hook.is_named

    def _can_log(self, hook: Value) -> Value:
        validator = self.tracer.context.validator
        if validator and type(hook) is str and self.framework.log:
            return validator.can_log(hook)
        self.branches.append(Branch(BranchKind.CAUGHT))  # the code takes care of it by itself
        return UNKNOWN

    def _escape(self, given: list[Value], node: ast.expr) -> Value:
        """Code that is not followed gets these values, and may call or change them."""
        tracer = self.tracer
        for value in given:
            if type(value) is DictValue:
                if any(map(can_log, value.items.values())):
                    tracer.allow_any_key()
                value.put(ANY, UNKNOWN)
            elif type(value) is Function and isinstance(value.names, Frame):
                outer, tracer.hook = tracer.hook, _Hook(None)
                self._enter(value, [MISSING], DictValue(), node)
                tracer.hook = outer
            elif can_log(value):
                tracer.allow_any_key()
        return UNKNOWN

    def _enter(
        self, function: Function, args: list[Value], options: DictValue, node: ast.expr
    ) -> Value:
        tracer, name, is_method = self.tracer, function.name, function.owner is not None
        # A home-made trainer calls its own hooks, and each is followed as the hook that it is.
        if is_method and self.framework.is_home_made and self.tracer.context.has_rule(name):
            return UNKNOWN
        kind = BranchKind.IN_LOG if is_method and name in self.framework.log else self.branch_kind
        given = [*args[function.is_method :], *options.items.values()]
        if node not in self._wanted and not self._may_have_effect(function, given, node):
            return self._escape(given, node)
        frame = Frame(tracer, function, max(kind, BranchKind.IN_HELPER), node in self._wanted)
        # The second of two equal calls may be in the other arm of a test. A third adds nothing.
        results = tracer.results[frame.identity(args, options)]
        if len(results) >= 2:
            return values.fresh(results[-1])
        result = frame.run(args, options, self.source.step(name, node))
        results.append(values.fresh(result))
        return result

    @cached_property
    def _wanted(self) -> set[ast.AST | str]:
        return self.tracer.context.summaries.wanted(self.function, self.result_matters)

    def _may_have_effect(self, function: Function, given: list[Value], node: ast.expr) -> bool:
        """Whether a call can log, or change a dict that matters."""
        if isinstance(function.names, Frame) or self.tracer.context.summaries.may_log(function):
            return True
        if any(can_log(it) or type(it) in (Function, Bound) for it in given):
            return True
        if isinstance(node, ast.Call) and any(type(it) is DictValue for it in given):
            parameters = syntax.annotations(self.function.node.args)  # the caller's dicts
            parts = (*node.args, *(word.value for word in node.keywords))
            names = [part.id for part in parts if isinstance(part, ast.Name)]
            return any(name in self._wanted or name in parameters for name in names)
        return False

    def _log(
        self, method: LogMethod, args: list[Value], options: DictValue, node: ast.Call
    ) -> None:
        owner, *args = args or [UNKNOWN]
        step = self.source.step("log_dict" if method.takes_dict else "log", node)
        call = self.tracer.new_call(owner, method, args, options, step)
        if self.branch_kind is BranchKind.IN_LOG:  # the fault is in the call of the override
            is_override = [it.name in self.framework.log for it in call.path]
            call.path = call.path[: is_override.index(True) + 1]
        first, second = (call.arguments.get(it, UNKNOWN) for it in [*method.positional, "", ""][:2])
        items = _items_of(first, call) if method.takes_dict else {first: second}
        # A test of the value's type may lie among the conditions, so only a literal counts there.
        is_certain = not self.branches or _has_literal_value(method, node)
        self.tracer.steps += len(items)
        for key, value in items.items():
            value = value if is_certain else UNKNOWN
            self.tracer.trace.calls.append(replace(call, key=pattern_of(key), value=value))


def _is_known_logbook(owner: Value, target: ast.Subscript | ast.Attribute) -> bool:
    """Whether an attribute is one that all methods know to hold a logbook."""
    if type(owner) is Instance and owner.cls and isinstance(target, ast.Attribute):
        return type(owner.cls.attribute(target.attr)) is LogbookValue
    return False


def _has_literal_value(method: LogMethod, node: ast.Call) -> bool:
    written = node.args[:1] if method.takes_dict else node.args[1:2]
    return any(isinstance(it, ast.Constant | ast.JoinedStr | ast.Dict) for it in written)


def _items_of(table: Value, call: LogCall) -> dict[Value, Value]:
    """What `log_dict` is given. If it may lack some keys, the call gets a branch for that."""
    table = DictValue().update(table.as_dict() if type(table) is values.MetricValue else table)
    if not table.exact:
        call.branches += (Branch(BranchKind.LIKELY),)
    return dict(table.items)


def _by_name(method: LogMethod, args: list[Value], options: DictValue) -> dict[str, Value]:
    found = {name: value for name, value in options.items.items() if type(name) is str}
    for index, value in enumerate(arg for arg in args if arg is not MISSING):
        name = method.positional[index] if index < len(method.positional) else str(index + 1)
        found[name] = value
    return found
