"""Following a hook through its helpers to each call that logs."""

import ast
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from hooklog._check import syntax
from hooklog._check.evaluator import builtin, own_api, values
from hooklog._check.evaluator.scope import MAX_WORK, Scope, Situation, Undecided
from hooklog._check.evaluator.summary import Summaries
from hooklog._check.evaluator.values import (
    HOLE,
    TRAINER,
    UNKNOWN,
    Arguments,
    Class,
    DictValue,
    EpochValue,
    External,
    Function,
    Instance,
    LogbookValue,
    MetricValue,
    Value,
    can_log,
    known_text,
    pattern_of,
)
from hooklog._check.facts import Branch, BranchKind, LogCall, MetricRead, MonitorCall, Trace
from hooklog._check.finding import Link
from hooklog._check.frameworks import LIGHTNING, LOGBOOK, ClassKind, Framework, LogMethod
from hooklog._check.outline import Guard, GuardKind
from hooklog._core.errors import LevelNotAllowedError
from hooklog._core.monitors import Level, Logged
from hooklog._core.registry import Registry
from hooklog._core.validator import Validator

MAX_DEPTH = 32  # helpers within helpers
TRACKER = re.compile(r"wandb|mlflow|logging|self\.logger|.*\.experiment|.*(trainer|module)\.logger")

# These functions do not log with the objects that they are given.
_HARMLESS = re.compile(
    r"builtins\.(len|print|isinstance|issubclass|hasattr|type|id|repr|super|sum|sorted|list)"
    r"|(torch|copy|timm|torchinfo|wandb|typing|functools|hooklog)\..*|<(inherited|grad_norm)>"
)
_NEVER_CATCHES = ("no_grad", "enable_grad", "inference_mode", "autocast", "open", "hook")


@dataclass(frozen=True)
class Context:
    """The rules and the surroundings in which the methods of a class run."""

    framework: Framework
    validator: Validator | None
    summaries: Summaries
    module: Class | None = None  # the class that a callback is given, if that is known
    logbook_rules: Registry | None = None  # for a logbook whose own registry cannot be read

    def has_rule(self, hook: str | None) -> bool:
        """Whether the rules have this hook."""
        return self.validator is not None and str(hook) in self.validator.registry


class _Position(NamedTuple):
    """Where the followed code stands."""

    hook: str | None
    path: tuple[Link, ...]  # from the hook to the running function
    functions: tuple[Function, ...] = ()  # the running ones
    branches: tuple[Branch, ...] = ()
    branch_kind: BranchKind = BranchKind.IN_HOOK  # of those that the running function adds
    is_named: bool = False  # the code names the hook, as opposed to a method's having its name
    hook_stage: str | None = None  # as `book.hook(name, stage=...)` names it
    epoch_stage: str | None = None  # of a logbook's innermost `epoch` or `steps`
    outer_branches: int = 0  # how many were open when the innermost hook or epoch began

    def under(self, branch: Branch) -> "_Position":
        """The position within one more branch."""
        return self._replace(branches=(*self.branches, branch))


_Action = Callable[[Scope, Any, _Position], None]


class Tracer:
    """Fills the `trace` of a function, or of a method of `cls`, which is called as `hook`."""

    def __init__(self, context: Context, cls: Class | None, hook: str | None) -> None:
        self.context, self.framework, self.cls = context, context.framework, cls
        self.trace = Trace(hook)
        is_module = cls is not None and cls.kind is ClassKind.MODULE
        module = Instance(ClassKind.MODULE, cls if is_module else context.module)
        state = dict(_lightning_state(hook)) if self.framework is LIGHTNING else {}
        self.situation = Situation(self.framework, module, state)
        self._telling_names = ("log", "can_log", "register", *self.framework.log)
        self._entries: Counter[object] = Counter()  # how often each call of a helper was followed
        self._has_called_can_log = False
        self._unbounded_epochs: set[EpochValue] = set()  # begun outside a `with` or `for`
        self._begun_under: tuple[Branch, ...] | None = None  # the branches of a `begin_epoch`

    def follow(self, code: Function | Scope, name: str) -> Trace:
        """Trace a function or the top level of a file. The path of each call starts with `name`."""
        try:
            if isinstance(code, Scope):
                self._run(code, _Position(None, (Link(name, code.source.place(1), 0),)))
            else:
                here = _Position(self.trace.hook, (code.source.link(name, code.node),))
                self._start(code, self._first_scope(code), here)
        except RecursionError:
            self._give_up()
        return self.trace

    def holds_for(self, other: Class) -> bool:
        """Whether the method would give the same trace in another class that inherits it."""
        used = self.trace.visited | {function.node for function, *_ in self.situation.results}
        for cls, name, after in self.situation.looked_up:
            if cls is not self.cls:
                continue
            mine = cls.on_instance(name, after)
            theirs = other.on_instance(name, after)
            if type(mine) is type(theirs) is Function and mine.node not in used:
                if mine is not theirs and self.context.summaries.may_log(theirs):
                    return False
            elif mine != theirs:
                return False
        return True

    def _first_scope(self, function: Function) -> Scope:
        """The scope of the traced function, with the arguments that its framework passes."""
        named = {"logbook": LogbookValue()} if self.framework.uses_logbook else {}
        given = Arguments(self._first_arguments(function), named, complete=False)
        scope = Scope.of_call(function, given, self.situation)
        if "batch_idx" in scope.parameters:
            scope.parameters["batch_idx"] = values.COUNTER
        for name, annotation in syntax.annotations(function.node.args).items():
            if annotation:
                scope.parameters[name] = self._annotated(scope, scope.parameters[name], annotation)
        return scope

    def _first_arguments(self, function: Function) -> tuple[Value, ...]:
        """`self`, and then what a callback's hook is given to log with."""
        cls = self.cls
        if cls is None:
            return ()
        this = () if "staticmethod" in function.decorators else (Instance(cls.kind, cls),)
        if cls.kind is not ClassKind.CALLBACK or not self.trace.hook or self.framework.uses_logbook:
            return this
        if self.framework is LIGHTNING:
            return *this, TRAINER, self.situation.module
        return *this, self.situation.module

    def _annotated(self, scope: Scope, given: Value, annotation: ast.expr) -> Value:
        """A hook's argument. Its annotation tells its class, where the framework does not."""
        # The other arguments of a framework's hooks are data, and not worth parsing a file for.
        may_be_any = given is UNKNOWN and self.framework.is_home_made
        if not may_be_any and given != Instance(ClassKind.MODULE):
            return given
        quoted = syntax.strings([annotation])
        cls = values.force(scope.lookup(quoted[0])) if quoted else scope.visit(annotation)
        if isinstance(cls, Class) and (may_be_any or cls.kind is ClassKind.MODULE):
            return Instance(cls.kind, cls)
        return LogbookValue() if cls == own_api.LOGBOOK_CLASS else given

    def _allow_any_key(self) -> None:
        """Note that code which is not followed may log anything."""
        self.trace.other_keys.add(HOLE)

    def _give_up(self) -> None:
        self.trace.cut_short = True
        self._allow_any_key()

    def _start(self, function: Function, scope: Scope, here: _Position) -> None:
        """Go through a function whose arguments are bound."""
        self.trace.visited.add(function.node)
        here = here._replace(functions=(*here.functions, function))
        if function.has_decorator("rank_zero_only"):
            here = here.under(Branch(BranchKind.IN_HOOK, scope, some_ranks=True))
        if function.is_wrapped:
            here = here.under(Branch(here.branch_kind, scope))
        elif scope.outline.runs_later:
            here = here.under(Branch(BranchKind.LIKELY, scope))
        if function.is_opaque and any(map(can_log, scope.parameters.values())):
            self._allow_any_key()
        self._run(scope, here)

    def _run(self, scope: Scope, here: _Position) -> None:
        """Act on each site that matters, in each way in which it may run."""
        self.trace.taken |= scope.outline.attributes
        for node, guards in scope.outline.sites.items():
            if self.situation.work > MAX_WORK:
                self._give_up()
                return
            self.situation.work += 1
            if action := self._action(scope, node):
                self.situation.work += len(guards)
                for way, undecided in scope.ways(guards):
                    action(way, node, self._within(here, undecided))

    def _action(self, scope: Scope, node: ast.AST) -> _Action | None:
        """What to do at a site; None for one that has nothing to do with logging."""
        match node:
            case ast.Call(ast.Attribute(owner, "eval" | "train" | "freeze" | "unfreeze")):
                if self.framework is LIGHTNING and _peek(scope, owner) == self.situation.module:
                    return self._switch_mode
                return self._action_at_call(scope, node)
            case ast.Call():
                return self._action_at_call(scope, node)
            case ast.Subscript(it) | ast.Assign([ast.Subscript(it)]) if _is_metrics(scope, it):
                return self._use_metrics
            # What is stored in an object may be used by any code, but for a known logbook.
            case ast.Assign([ast.Attribute() | ast.Subscript() as target, *_], value):
                is_kept = _may_log_with(_peek(scope, value))
                if is_kept and type(scope.visit(target)) is not LogbookValue:
                    return self._pass_to_unknown_code
        return None

    def _action_at_call(self, scope: Scope, node: ast.Call) -> _Action | None:
        function = UNKNOWN if scope.outline.is_computed(node.func) else scope.callee(node)[0]
        if type(function) is LogMethod:
            return self._log
        if type(function) is External:
            if function.name.startswith(f"{own_api.LOGBOOK_CLASS.name}."):
                return self._call_logbook
            if "callback_metrics." in function.name:
                return self._use_metrics
            if function.name == "builtins.getattr":
                return self._get_attribute
            if _HARMLESS.fullmatch(function.name):
                return None
        return self._action_at_helper(scope, node, function)

    def _action_at_helper(self, scope: Scope, node: ast.Call, function: Value) -> _Action | None:
        """What to do at a call of the project's function, or of one that is not known."""
        is_given_a_way_to_log = any(_may_log_with(_peek(scope, it)) for it in syntax.passed(node))
        if is_given_a_way_to_log:  # else an imported function is not worth parsing a file for
            is_followed = type(values.force(function)) is Function
            return self._call_helper if is_followed else self._call_unknown
        if type(function) is Function:
            may_log = _is_closure(function) or self.context.summaries.may_log(function)
            return self._call_helper if may_log else None
        has_a_telling_name = syntax.last_name(node.func).startswith(self._telling_names)
        return self._call_unknown if has_a_telling_name else None

    def _switch_mode(self, scope: Scope, node: ast.Call, here: _Position) -> None:
        """After `eval()` or `train()`, forget `training` and all that was worked out from it."""
        if self.situation.state.pop("training", None) is not None:
            self.situation.results = dict.fromkeys(self.situation.results, UNKNOWN)
            self._entries.clear()

    def _within(self, here: _Position, undecided: Undecided) -> _Position:
        """The position under some guards of the running function."""
        for scope, guard in undecided:
            if guard.kind in (GuardKind.LOOP, GuardKind.WITH):
                here = self._in_block(scope, guard, here)
            if branch := _branch(scope, guard, here.branch_kind):
                here = here.under(branch)
        return here

    def _in_block(self, scope: Scope, guard: Guard, here: _Position) -> _Position:
        """The position in a `for` or a `with`, which may begin a hook or an epoch."""
        depth = len(here.branches)
        match guard.test:
            case ast.Call(ast.Attribute(_, "hook"), [_, *_]) as call:
                given = scope.arguments_of(call)
                hook = known_text(given.get(0))
                stage = known_text(given.get(None, "stage"))
                return here._replace(
                    hook=hook, hook_stage=stage, is_named=True, outer_branches=depth
                )
        epoch = scope.visit(guard.test)
        # A generator's epoch is still open in its caller's code.
        if type(epoch) is not EpochValue or scope.outline.runs_later:
            return here
        self._unbounded_epochs.discard(epoch)
        return here._replace(epoch_stage=epoch.stage, outer_branches=depth)

    def _use_metrics(self, scope: Scope, node: Any, here: _Position) -> None:
        """Note a read or a write of the dict that Lightning's monitors read."""
        match node:
            case ast.Subscript(_, key, ast.Load()) | ast.Call(ast.Attribute(_, "get"), [key, *_]):
                path = (*here.path, scope.source.link("callback_metrics", node))
                self.trace.reads.append(MetricRead(pattern_of(scope.visit(key)), path))
            case ast.Subscript(_, key) | ast.Assign([ast.Subscript(_, key)]):
                self.trace.other_keys.add(pattern_of(scope.visit(key)))
            case ast.Call(ast.Attribute(_, "update" | "setdefault")):
                self._allow_any_key()

    def _get_attribute(self, scope: Scope, node: ast.Call, here: _Position) -> None:
        given = scope.arguments_of(node)
        if type(given.get(0)) is Instance:
            self.trace.taken.add(pattern_of(given.get(1)))

    def _call_helper(self, scope: Scope, node: ast.Call, here: _Position) -> None:
        function, given = scope.call_of(node)
        function = values.force(function)
        if type(function) is not Function:
            self._pass_to_unknown_code(scope, node, here)
            return
        # A home-made trainer calls its own hooks, and each is followed as the hook that it is.
        is_own_hook = self.framework.is_home_made and self.context.has_rule(function.name)
        if not (function.owner and is_own_hook):
            self._enter(function, given, scope.source.link(function.name, node), here)

    def _enter(self, function: Function, given: Arguments, link: Link, here: _Position) -> None:
        """Go through a helper that is called at `link`."""
        conditions = frozenset((it.kind, it.some_ranks, it.is_test) for it in here.branches)
        call = function, given, conditions, here.hook, here.hook_stage, here.epoch_stage
        self._entries[call] += 1
        # The second of two equal calls may be in the other arm of a test. A third adds nothing.
        if self._entries[call] > 2:
            return
        if here.functions.count(function) > 1:
            self._allow_any_key()
        elif len(here.path) > MAX_DEPTH:
            self._give_up()
        else:
            is_log = function.owner and function.name in self.framework.log
            kind = BranchKind.IN_LOG if is_log else BranchKind.IN_HELPER
            inside = here._replace(path=(*here.path, link), branch_kind=max(here.branch_kind, kind))
            self._start(function, Scope.of_call(function, given, self.situation), inside)

    def _call_unknown(self, scope: Scope, node: ast.Call, here: _Position) -> None:
        """Note what a function that cannot be followed may do, going by its name."""
        given = scope.arguments_of(node)
        first = given.get(0, next(iter(given.named), ""))
        owner, _, name = syntax.dotted(node.func).rpartition(".")
        if TRACKER.fullmatch(owner):
            keys = first.items if type(first) is DictValue else [first]
            self.trace.tracker_keys.update(key for key in keys if type(key) is str)
            return
        if name == "can_log":
            self._has_called_can_log = True
        elif name == "register" and isinstance(node.func, ast.Attribute):
            own_api.register(scope.visit(node.func.value), given, is_certain=not here.branches)
        elif name in self.framework.log and (name == "log_dict" or len(syntax.passed(node)) > 1):
            self.trace.other_keys.add(pattern_of(first))  # its owner may be the module
        if not self._calls_a_callback(node, here):
            self._pass_to_unknown_code(scope, node, here)

    def _calls_a_callback(self, node: ast.Call, here: _Position) -> bool:
        """Whether a home-made trainer calls a callback's hook here, which is followed as such."""
        if self.trace.hook or not self.framework.is_home_made or not self.context.validator:
            return False
        is_method = isinstance(node.func, ast.Attribute)
        return self.context.has_rule(syntax.last_name(node.func)) if is_method else here.is_named

    def _pass_to_unknown_code(self, scope: Scope, node: Any, here: _Position) -> None:
        """Note that code which is not followed may call these values, or log with them."""
        for value in map(scope.visit, syntax.passed(node)):
            if _is_closure(value):
                anywhere = here._replace(hook=None, is_named=False)
                link = scope.source.link(value.name, node)
                self._enter(value, Arguments(complete=False), link, anywhere)
            elif can_log(value):
                self._allow_any_key()

    def _log(self, scope: Scope, node: ast.Call, here: _Position) -> None:
        """Add a call for each key."""
        method, given = scope.call_of(node)  # the first argument is the object that logs
        link = scope.source.link("log_dict" if method.takes_dict else "log", node)
        call = self._new_call(method, given, link, here)
        key_name, value_name = [*method.positional, "", ""][:2]  # a home-made method may name none
        key = given.get(1, key_name)
        value = given.get(2, value_name)
        table = DictValue().put(key, value)
        if method.takes_dict:
            table = values.merged(key.as_dict() if type(key) is MetricValue else key)
            if not table.exact:  # it may lack any of these keys
                call.branches += (Branch(BranchKind.LIKELY, table),)
        # A test of the value's type may lie among the conditions, so only a literal counts there.
        written = node.args[:1] if method.takes_dict else node.args[1:2]
        is_literal = any(isinstance(it, ast.Constant | ast.JoinedStr | ast.Dict) for it in written)
        self.situation.work += len(table.items)
        for key, value in table.items.items():
            value = UNKNOWN if here.branches and not is_literal else value
            self.trace.calls.append(replace(call, key=pattern_of(key), value=value))

    def _new_call(
        self, method: LogMethod, given: Arguments, link: Link, here: _Position
    ) -> LogCall:
        """The fact of a call, as yet without a key or a value."""
        owner, *positional = given.positional or [UNKNOWN]
        numbers = map(str, range(len(positional)))  # as the names of surplus arguments
        arguments = given.by_name(["self", *method.positional, *numbers])
        arguments.pop("self", None)
        path = (*here.path, link)
        if here.branch_kind is BranchKind.IN_LOG:  # a fault lies in the call of the override
            override = next(at for at, it in enumerate(path) if it.name in self.framework.log)
            path = path[: override + 1]
        framework, validator = self.framework, self.context.validator
        if type(owner) is LogbookValue:
            rules = owner.registry.rules
            if rules is None:
                rules = self.context.logbook_rules
            framework = LOGBOOK
            validator = None if rules is None else Validator(rules)
            if (hook := arguments.get("hook")) is not None:
                here = here._replace(hook=known_text(hook), hook_stage=None, is_named=True)
        call = LogCall(
            framework, method, validator, arguments, given.complete, path, here.branches, link.place
        )
        call.cls = owner.cls if type(owner) is Instance else None
        self._set_hook_and_stage(call, here)
        # `can_log` tells whether a hook may log at all, and nothing about the levels.
        may_be_guarded = self._has_called_can_log and call.branches
        if may_be_guarded and call.fault and not isinstance(call.fault, LevelNotAllowedError):
            call.branches += (Branch(BranchKind.CAUGHT, self),)
        return call

    def _set_hook_and_stage(self, call: LogCall, here: _Position) -> None:
        """Set a call's hook and stage, and whether these may run without the call."""
        rules = call.validator.registry if call.validator else Registry()
        if str(here.hook) in rules or (here.is_named and call.framework is LOGBOOK):
            call.hook, call.stage = here.hook, here.hook_stage
        # Where the rules have stages, any hook may begin an epoch.
        if call.validator and not rules.loop.places and not self._unbounded_epochs:
            call.stage = call.stage or here.epoch_stage
        if call.hook or call.stage or self._begun_under is not None:
            inner = set(here.branches[here.outer_branches :]) - set(self._begun_under or ())
            call.is_under_a_test = any(it.is_test for it in inner)

    def _call_logbook(self, scope: Scope, node: ast.Call, here: _Position) -> None:
        """Note a call of a logbook's method that does not log."""
        function, given = scope.call_of(node)  # the first argument is the logbook
        method = function.name.rpartition(".")[2]
        keys = self.trace.logbook_keys
        if method == "monitor":
            options = given.get(1, "key"), given.get(None, "stage"), given.get(None, "mode", "min")
            link = scope.source.link(method, node)
            self.trace.monitors.append(MonitorCall(given.get(0), *options, link, here.branches))
        elif method == "derive":
            name = pattern_of(given.get(1, "name"))
            keys += [Logged(name), Logged(f"{name}_epoch")]
        elif method == "timer":
            keys.append(Logged("time/" + pattern_of(given.get(1, "name"))))
        elif type(epoch := scope.visit(node)) is EpochValue:
            self._unbounded_epochs.add(epoch)
            if method == "begin_epoch":
                self._begun_under = here.branches
            elif method == "steps" and given.get(None, "timing") is not False:
                level: Level = "step" if epoch.stage == "train" else "epoch"
                keys += [Logged(it, epoch.stage, level) for it in ("time/step", "time/data")]


def _peek(scope: Scope, node: ast.expr) -> Value:
    """The value of an expression, unless it takes computing and so is no object that logs."""
    return UNKNOWN if scope.outline.is_computed(node) else scope.visit(node)


def _may_log_with(value: Value) -> bool:
    """Whether code that is given this value may log by calling it or its methods."""
    return type(value) in (Function, values.Bound) or can_log(value)


def _branch(scope: Scope, guard: Guard, kind: BranchKind) -> Branch | None:
    """The branch for an undecided guard; None if it keeps no call from raising."""
    origin = scope, guard
    match guard.kind:
        case GuardKind.TEST | GuardKind.DETOUR:
            if values.splits_ranks(scope.visit(guard.test), guard.arm):
                return Branch(BranchKind.IN_HOOK, origin, some_ranks=True)
            is_test = guard.kind is GuardKind.TEST and kind < BranchKind.IN_LOG
            return Branch(kind, origin, is_test=is_test)
        case GuardKind.CAUGHT:
            return Branch(BranchKind.CAUGHT, origin)
        case GuardKind.LOOP | GuardKind.WITH:
            name = syntax.last_name(getattr(guard.test, "func", guard.test))
            return None if name in _NEVER_CATCHES else Branch(BranchKind.LIKELY, origin)
    return None


def _is_closure(value: Value) -> bool:
    """Whether a value is a function that is defined in the body of another, and is no method."""
    is_function = type(value) is Function and value.outer and not value.owner
    return bool(is_function) and not isinstance(value.outer.node, ast.Module)


def _is_metrics(scope: Scope, node: ast.expr) -> bool:
    """Whether an expression is the dict that Lightning's monitors read."""
    if scope.outline.attributes.isdisjoint(("callback_metrics", "_callback_metrics")):
        return False
    value = _peek(scope, node)
    return type(value) is External and value.name.endswith("callback_metrics")


@cache
def _lightning_state(hook: str | None) -> dict[str, Value]:
    """The attributes of the module and of the trainer that are known while `hook` runs."""
    known: dict[str, Value] = {"trainer": TRAINER, "_trainer": TRAINER}
    known["_current_fx_name"] = hook or UNKNOWN
    for name, value in LIGHTNING.state["always"].items():
        for owner in ("", f"{TRAINER.name}.", f"{TRAINER.name}.strategy."):
            known[owner + name] = builtin.from_data(value, LIGHTNING)
    if hook and (stage := LIGHTNING.stage_of(hook)):
        state = {**LIGHTNING.state["default"], **LIGHTNING.state[stage]}
        known |= {f"{TRAINER.name}.{name}": value for name, value in state.items()}
        if not re.search("dataloader|_model_|sanity", hook):  # these run in either mode
            known["training"] = state["training"]
    return known
