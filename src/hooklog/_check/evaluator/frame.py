"""Following a hook through its helpers to each call that logs."""

import ast
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from hooklog._check import syntax
from hooklog._check.evaluator import builtin, values
from hooklog._check.evaluator.flow import Exit, Flow
from hooklog._check.evaluator.log_calls import add_log_call, call_logbook
from hooklog._check.evaluator.tracer import Context, Tracer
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
    Hook,
    Instance,
    LogbookValue,
    Value,
    can_log,
    pattern_of,
)
from hooklog._check.facts import Branch, BranchKind, MetricRead
from hooklog._check.frameworks import LIGHTNING, ClassKind, LogMethod
from hooklog._check.place import Link

MAX_DEPTH = 32  # helpers within helpers
MAX_WORK = 20_000  # statements and items, for each hook

TRACKER = re.compile(r"wandb|mlflow|logging|self\.logger|.*\.experiment|.*(trainer|module)\.logger")


def follow(
    context: Context, cls: Class | None, function: Function, name: str, hook: str | None
) -> Tracer:
    """Trace a function, or a method of `cls`. The path of each call then starts with `name`."""
    tracer = Tracer(context, cls, hook)
    framework = context.framework
    args: list[Value] = []
    if cls and "staticmethod" not in function.decorators:
        args.append(Instance(cls.kind, cls))
    if cls and cls.kind is ClassKind.CALLBACK and hook:
        args += [
            TRAINER if it == "trainer" else tracer.module for it in framework.callback_arguments
        ]
    options = DictValue({"logbook": LogbookValue()} if framework.uses_logbook else {})
    frame = Frame(tracer, function, BranchKind.IN_HOOK)
    try:
        frame.run([*args, MISSING], options, function.source.link(name, function.node))
    except RecursionError:
        tracer.give_up()
    # Each reader of a dict attribute gets a copy, and so misses the keys that another adds.
    if any(len(held.items) > size for held, size in tracer.dict_attributes):
        tracer.allow_any_key()
    return tracer


class Frame(Flow):
    """One call of a function that a hook leads to.

    It adds to `Flow` what needs the hook: calls of helpers and of logging methods, and the
    attributes of the module and the trainer.
    """

    def __init__(self, tracer: Tracer, function: Function, kind: BranchKind) -> None:
        super().__init__(function.names)
        self.tracer, self.function, self.framework = tracer, function, tracer.framework
        self.branches, self.branch_kind = tracer.branches, kind

    def run(self, args: list[Value], options: DictValue, link: Link) -> Value:
        """The result of calling the function at `link`."""
        tracer = self.tracer
        node = self.function.node
        mark = len(self.branches)
        if sum(running is node for running, _ in tracer.stack) > 1:
            return tracer.allow_any_key()
        if len(tracer.stack) > MAX_DEPTH or tracer.work > MAX_WORK:
            return tracer.give_up()
        self.locals = self._bind(args, options)
        self._apply_decorators(args)
        tracer.visited.add(node)
        tracer.stack.append((node, link))
        result = self.block(syntax.body(node))
        del tracer.stack[-1], self.branches[mark:]
        returned = self.returned if result else [*self.returned, None]
        # A function that only raises is for a subclass to fill in.
        if not returned or self.function.has_decorator("abstractmethod"):
            return tracer.allow_any_key()
        return reduce(values.join, returned)

    def identity(self, args: list[Value], options: DictValue) -> Hashable:
        """A key that two calls share only if they log the same and return the same."""
        given = (*args, *options.items.values())
        if isinstance(self.function.names, Frame) or any(map(values.may_change, given)):
            return object()
        tracer = self.tracer
        conditions = frozenset((it.kind, it.some_ranks, it.is_test) for it in self.branches)
        surroundings = tracer.hook, tracer.stage, tracer.state.get("training"), conditions
        arguments = given, tuple(options.items), options.exact
        return self.function.node, arguments, surroundings

    def _bind(self, args: list[Value], options: DictValue) -> dict[str, Value]:
        spec = self.function.node.args
        rest = dict(options.items)
        has_more = MISSING in args[-1:]
        if has_more:
            args = args[:-1]
        is_complete = options.exact and not has_more
        defaults = syntax.defaults(spec) if is_complete else {}
        names = syntax.positional(spec)
        bound = dict(zip(names, args, strict=False))
        for name, annotation in syntax.annotations(spec).items():
            value = bound.get(name, rest.pop(name, MISSING))
            if value is MISSING:
                value = self.visit(defaults[name]) if name in defaults else UNKNOWN
            bound[name] = value if self.tracer.stack else self._of_hook(name, annotation, value)
        if spec.vararg:
            bound[spec.vararg.arg] = UNKNOWN if has_more else tuple(args[len(names) :])
        if spec.kwarg:
            bound[spec.kwarg.arg] = DictValue(rest, is_complete, len(self.branches))
        return bound

    def _of_hook(self, name: str, annotation: ast.expr | None, given: Value) -> Value:
        """A hook's parameter. Its annotation tells what it gets, where the framework does not."""
        if name == "batch_idx":
            return values.COUNTER
        # The other arguments of a framework's hooks are data, and not worth parsing a file for.
        is_open = given is UNKNOWN and self.framework.is_home_made
        if annotation is None or not (is_open or given == Instance(ClassKind.MODULE)):
            return given
        quoted = syntax.strings([annotation])
        cls = self.visit(ast.Name(quoted[0]) if quoted else annotation)
        if isinstance(cls, Class) and (given is UNKNOWN or cls.kind is ClassKind.MODULE):
            return Instance(cls.kind, cls)
        return LogbookValue() if cls == values.LOGBOOK_CLASS else given

    def _apply_decorators(self, args: list[Value]) -> None:
        function = self.function
        if function.has_decorator("rank_zero_only"):
            self.branches.append(Branch(BranchKind.IN_HOOK, some_ranks=True))
        if function.is_wrapped:
            self.branches.append(Branch(self.branch_kind))
            wrapper_may_log = function.name != "__init__" and any(map(can_log, args))
            self.returned.append(self.tracer.allow_any_key() if wrapper_may_log else UNKNOWN)
        elif function.is_generator:  # its body runs only if someone iterates
            self.branches.append(Branch(BranchKind.LIKELY))
            self.returned.append(UNKNOWN)

    def block(self, body: Sequence[ast.stmt]) -> Exit | None:
        if self.tracer.work > MAX_WORK:
            self.returned.append(self.tracer.give_up())
            return Exit.RETURN
        self.tracer.work += len(body)
        return super().block(body)

    def visit_Attribute(self, node: ast.Attribute) -> Value:
        value = super().visit_Attribute(node)
        if type(value) is Bound:
            self.tracer.taken.add(node.attr)
        return value

    def attribute(self, owner: Value, name: str, node: ast.expr) -> Value:
        self.tracer.note_lookup(owner, name)
        if type(owner) is External and owner.name.startswith(TRAINER.name):
            if owner == TRAINER and name in ("lightning_module", "model"):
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
        this = Instance(owner.kind, cls)  # also where `owner` stands for `super()`
        if type(member) is LogMethod:
            return Bound(member, (this,))
        if type(member) is Function and "staticmethod" not in member.decorators:
            if "property" in member.decorators:
                return self._enter(member, [this], DictValue(), node)
            return Bound(member, (cls if "classmethod" in member.decorators else this,))
        if member is not MISSING:
            return member
        if name in self.framework.log:
            # Lightning gives each callback the module's logging methods.
            if owner.kind is ClassKind.CALLBACK and self.framework is LIGHTNING:
                return self._of_instance(tracer.module, name, node)
            if owner.kind is ClassKind.MODULE and cls is None:
                return Bound(self.framework.log[name], (owner,))
        return values.INHERITED if owner.after else UNKNOWN

    def visit_Subscript(self, node: ast.Subscript) -> Value:
        owner = self.visit(node.value)
        key = self.visit(node.slice)
        if _is_metrics(owner):
            return self._read_metric(key, node)
        return builtin.item(owner, key)

    def _read_metric(self, key: Value, node: ast.expr) -> Value:
        path = self.tracer.path_to(self.source.link("callback_metrics", node))
        self.tracer.trace.reads.append(MetricRead(pattern_of(key), path))
        return UNKNOWN

    def store(self, owner: Value, target: ast.Subscript | ast.Attribute, value: Value) -> None:
        if _is_metrics(owner) and isinstance(target, ast.Subscript):
            self.tracer.trace.other_keys.add(pattern_of(self.visit(target.slice)))
        elif type(owner) is not DictValue and not _is_known_logbook(owner, target):
            self._escape([value], target)
        super().store(owner, target, value)

    @contextmanager
    def inside(self, heads: list[Value]) -> Iterator[None]:
        tracer = self.tracer
        outer = tracer.hook, tracer.stage, tracer.outer_branches
        for head in heads:
            if type(head) is Hook:
                tracer.hook = head
                tracer.outer_branches = len(self.branches)
            # A generator's epoch is still open in its caller's code.
            elif type(head) is EpochValue and not self.function.is_generator:
                tracer.stage = head.stage
                tracer.outer_branches = len(self.branches)
                tracer.loose_epochs -= 1
        yield
        tracer.hook, tracer.stage, tracer.outer_branches = outer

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
                link = self.source.link("log_dict" if function.takes_dict else "log", node)
                is_in_override = self.branch_kind is BranchKind.IN_LOG
                add_log_call(self.tracer, function, args, options, link, node, is_in_override)
                return None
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
            return call_logbook(self.tracer, args, options, self.source.link(method, node))
        if owner.endswith("callback_metrics"):
            if method == "get" and args:
                return self._read_metric(args[0], node)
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

    def _super(self, args: list[Value]) -> Value:
        params = syntax.positional(self.function.node.args)
        after = self.function.owner
        this = self.lookup(params[0]) if params else None
        if len(args) > 1:
            after, this = args[:2]
        if type(this) is Instance and isinstance(after, Class):
            return replace(this, after=after)
        return self.tracer.allow_any_key() if can_log(this) else UNKNOWN

    def _call_unknown(self, given: list[Value], node: ast.Call) -> Value:
        """Note what a function that cannot be followed may do with the values that it is given."""
        tracer = self.tracer
        first = given[0] if given else UNKNOWN
        owner, _, name = syntax.dotted(node.func).rpartition(".")
        if name == "can_log":
            return self._can_log(first if node.args else tracer.hook.name)
        if TRACKER.fullmatch(owner):
            keys = first.items if type(first) is DictValue else [first]
            tracer.trace.tracker_keys.update(key for key in keys if type(key) is str)
            return UNKNOWN
        if name in ("eval", "train") and type(self.locals.get(owner)) is Instance:
            tracer.state["training"] = UNKNOWN
        elif method := self.framework.log.get(name):  # its owner may be the module
            if method.takes_dict:
                tracer.allow_any_key()
            elif len(given) > 1:
                tracer.trace.other_keys.add(pattern_of(first))
        return UNKNOWN if self._is_dispatch(node) else self._escape(given, node)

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
                outer = tracer.hook
                tracer.hook = Hook(None)
                self._enter(value, [MISSING], DictValue(), node)
                tracer.hook = outer
            elif can_log(value):
                tracer.allow_any_key()
        return UNKNOWN

    def _enter(
        self, function: Function, args: list[Value], options: DictValue, node: ast.expr
    ) -> Value:
        """The result of calling a function that has source, which is followed if that pays."""
        tracer, name = self.tracer, function.name
        is_method = function.owner is not None
        # A home-made trainer calls its own hooks, and each is followed as the hook that it is.
        if is_method and self.framework.is_home_made and self.tracer.context.has_rule(name):
            return UNKNOWN
        kind = max(self.branch_kind, BranchKind.IN_HELPER)
        if is_method and name in self.framework.log:
            kind = BranchKind.IN_LOG
        given = [*(args[1:] if function.is_method else args), *options.items.values()]
        # A closure, or a function that is given one of these, may log or change a dict.
        is_closure = isinstance(function.names, Frame)
        gets_more = any(can_log(it) or type(it) in (Function, Bound, DictValue) for it in given)
        if not (is_closure or gets_more or tracer.context.summaries.is_worth_following(function)):
            return UNKNOWN
        frame = Frame(tracer, function, kind)
        # The second of two equal calls may be in the other arm of a test. A third adds nothing.
        results = tracer.results[frame.identity(args, options)]
        if len(results) >= 2:
            return values.fresh(results[-1])
        result = frame.run(args, options, self.source.link(name, node))
        results.append(values.fresh(result))
        return result


def _is_metrics(value: Value) -> bool:
    """Whether a value is the dict that Lightning's monitors read."""
    return type(value) is External and value.name.endswith("callback_metrics")


def _is_known_logbook(owner: Value, target: ast.Subscript | ast.Attribute) -> bool:
    """Whether an attribute is one that all methods know to hold a logbook."""
    if type(owner) is Instance and owner.cls and isinstance(target, ast.Attribute):
        return type(owner.cls.attribute(target.attr)) is LogbookValue
    return False
