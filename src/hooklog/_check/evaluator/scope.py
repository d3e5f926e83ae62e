"""The values in a file, a class body or one call of a function, worked out on demand.

No code is stepped through. A variable's value comes from the statements that may have set it last.
"""

import ast
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

from hooklog._check import syntax
from hooklog._check.evaluator import builtin, own_api, values
from hooklog._check.evaluator.expressions import Expressions
from hooklog._check.evaluator.values import (
    MISSING,
    UNKNOWN,
    Arguments,
    Bound,
    Class,
    DictValue,
    External,
    Function,
    Instance,
    LogbookValue,
    Value,
    bound,
    merged,
)
from hooklog._check.frameworks import (
    LIGHTNING,
    ClassKind,
    Framework,
    LogMethod,
    framework_of,
    home_made,
)
from hooklog._check.outline import END, Binding, Guard, GuardKind, Spot, end, start

MAX_WORK = 20_000  # calls and rounds of loops, for each hook
# Past these limits, a value counts as unknown.
_MAX_NESTING = 25  # variables and results of functions, of which each needs the next
_MAX_RESULTS = 2000  # calls of functions that are worked out, for each hook
_MAX_UPDATES = 100  # statements that set or change one variable

Undecided = tuple[tuple["Scope", Guard], ...]  # guards whose outcome is unknown, with their scope


class _Round(NamedTuple):
    """One round of a loop whose items are known."""

    around: "Scope"  # which holds the loop
    loop: Guard
    item: Value


@dataclass(eq=False)
class Situation:
    """What is known of the run while a hook runs. Outside of hooks, nothing is."""

    framework: Framework = field(default_factory=home_made)
    module: Instance = field(default_factory=lambda: Instance(ClassKind.MODULE))
    state: dict[str, Value] = field(default_factory=dict)  # attributes of module and trainer
    results: dict[tuple[Function, Arguments, str | None], Value] = field(default_factory=dict)
    looked_up: set[tuple[Class, str, Class | None]] = field(default_factory=set)  # on classes
    nesting: int = 0
    work: int = 0


class Scope(Expressions):
    """The body of `node`. Names that it does not set come from `outer`, and then from `home`."""

    def __init__(
        self, node: Any, home: values.Home, outer: "Scope | None", situation: Situation
    ) -> None:
        super().__init__()
        self.node, self.home, self.outer, self.situation = node, home, outer, situation
        self.source = home.source
        self.outline = self.source.outline(node)
        self.parameters: dict[str, Value] = {}
        self.owner: Class | None = None  # of a method, for `super()`
        self._inner: dict[ast.stmt, Scope] = {}
        self._round: _Round | None = None

    @staticmethod
    def of_call(function: Function, given: Arguments, situation: Situation) -> "Scope":
        """The scope of one call of a function."""
        scope = Scope(function.node, function.home, function.outer, situation)
        scope.owner = function.owner
        spec = function.node.args
        names = syntax.positional(spec)
        unused = given.by_name(names)
        defaults = syntax.defaults(spec) if given.complete else {}
        for name, annotation in syntax.annotations(spec).items():
            value = unused.pop(name, MISSING)
            if value is MISSING:
                value = scope.visit(defaults[name]) if name in defaults else UNKNOWN
            if value is UNKNOWN and annotation and syntax.last_name(annotation) == "Logbook":
                is_ours = scope.visit(annotation) == own_api.LOGBOOK_CLASS
                value = LogbookValue() if is_ours else UNKNOWN
            scope.parameters[name] = value
        if spec.vararg and given.complete:
            scope.parameters[spec.vararg.arg] = given.positional[len(names) :]
        if spec.kwarg:
            rest = Arguments((), unused, given.complete)
            scope.parameters[spec.kwarg.arg] = builtin.new_dict(rest)
        return scope

    def inner(self, *nodes: Any) -> "Scope":
        """The scope of the last of these nested definitions. A function's arguments are unknown."""
        scope = self
        for node in nodes:
            if node not in scope._inner and isinstance(node, ast.ClassDef):
                scope._inner[node] = Scope(node, self.home, scope._for_functions, self.situation)
            elif node not in scope._inner:
                unknown = Arguments(complete=False)
                scope._inner[node] = Scope.of_call(scope.visit(node), unknown, self.situation)
            scope = scope._inner[node]
        return scope

    def value(self, node: ast.expr) -> Value:
        """The value of an expression anywhere in this file."""
        if self.outer:
            return self.outer.value(node)
        try:
            return self.inner(*self.source.around(node.lineno)).visit(node)
        except RecursionError:
            return UNKNOWN

    @cached_property
    def cls(self) -> Any:
        """The class, if this is the body of one."""
        self.cls = None  # until it is made, for bases that go round in a circle
        return self.home.class_of(self) if isinstance(self.node, ast.ClassDef) else None

    @property
    def _for_functions(self) -> "Scope | None":
        """Where what is defined here finds its names: never in a class body."""
        return self.outer if isinstance(self.node, ast.ClassDef) else self

    def visit_FunctionDef(self, node: syntax.Def | ast.Lambda) -> Value:
        return Function(node, self.home, self._for_functions, self.cls)

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> Value:
        return self.inner(node).cls or UNKNOWN

    def ways(
        self, guards: Sequence[Guard], undecided: Undecided = ()
    ) -> Iterator[tuple["Scope", Undecided]]:
        """Each way in which code under these guards may run: one for each round of known loops."""
        for index, guard in enumerate(guards):
            if guard.kind is GuardKind.LOOP and (rounds := self._rounds(guard)) is not None:
                for scope in rounds:
                    yield from scope.ways(guards[index + 1 :], undecided)
                return
            is_test = guard.kind in (GuardKind.TEST, GuardKind.DETOUR, GuardKind.RAISE)
            outcome = values.truth(self.visit(guard.test)) if is_test else None
            if outcome is None:
                undecided += ((self, guard),)
            elif outcome is not guard.arm:
                return
        yield self, undecided

    def _rounds(self, loop: Guard) -> list["Scope"] | None:
        """A scope for each item of a loop, if the items are known."""
        if loop not in self.known:
            self.known[loop] = None
            items = builtin.sequence(self.visit(loop.test)) if loop.runs_to_the_end else None
            if items is not None and self.situation.work < MAX_WORK // 2:
                self.situation.work += len(items)
                self.known[loop] = [copy(self) for _ in items]
                for scope, item in zip(self.known[loop], items, strict=True):
                    scope.known = {}
                    scope._round = _Round(self, loop, item)
        rounds: list[Scope] | None = self.known[loop]
        return rounds

    def visit_DictComp(self, node: ast.DictComp) -> Value:
        if node not in self.outline.loops:  # it stands outside the body, as a default does
            return UNKNOWN
        table = DictValue()
        for scope, undecided in self.ways(self.outline.loops[node]):
            table.put(scope.visit(node.key), UNKNOWN if undecided else scope.visit(node.value))
            table.exact &= not undecided
        return table

    def lookup(self, name: str, at: Spot = END) -> Value:
        """The value of a name here or further out. `END` stands for any later time."""
        found = self.parameters.get(name, MISSING)
        if name in self.outline.bindings or type(found) in (DictValue, tuple):
            found = self.find(name) if at is END else self._variable(name, at)
        return (self.outer or self.home).lookup(name) if found is MISSING else found

    def find(self, name: str) -> Value:
        """What other code finds under a name in this very scope; else MISSING."""
        if name not in self.known:
            self.known[name] = MISSING  # for imports that go round in a circle
            value = self._variable(name, END)
            times_set = len(self.outline.bindings.get(name, ())) + (name in self.parameters)
            is_data = values.is_constant(value) or type(value) in (DictValue, tuple, values.Pattern)
            self.known[name] = UNKNOWN if is_data and times_set > 1 else value
        return self.known[name]

    def _variable(self, name: str, at: Spot) -> Value:
        """The value of one of the scope's own variables at a spot; else MISSING."""
        is_set_too_often = len(self.outline.bindings.get(name, ())) > _MAX_UPDATES
        if is_set_too_often or self.situation.nesting > _MAX_NESTING:
            return UNKNOWN
        self.situation.nesting += 1
        value = self._last_value(name, at)
        self.situation.nesting -= 1
        return value

    def _last_value(self, name: str, at: Spot) -> Value:
        choices, since = self._choices(name, at)
        if not choices:
            return MISSING
        is_global = isinstance(self.node, ast.Module)
        value = _likeliest(choices) if is_global else reduce(values.join, choices)
        if name in self.source.rebound and not isinstance(value, Class | External):
            return UNKNOWN
        if type(value) in (DictValue, tuple) and self.outline.has_functions:  # which may change it
            return UNKNOWN if self.source.changes(name) else value
        if type(value) in (DictValue, tuple, values.RegistryValue):
            value = self._after_changes(name, value, since, at)
        if type(value) is DictValue and not is_global:
            return value.with_open_inner_dicts()
        return value

    def _after_changes(self, name: str, value: Value, since: Spot, at: Spot) -> Value:
        """The dict, the list or the registry in a variable, after the code between two spots."""
        changes = self.outline.changes.get(name, ())
        if len(changes) > _MAX_UPDATES:
            return UNKNOWN
        for node, guards in changes:
            if since < end(node) <= at:
                for scope, is_certain in self._ways_before(at, guards):
                    value = scope._changed(name, value, node, is_certain)
            elif (
                _ran_in_an_earlier_round(guards, since, at)
                and type(value) is not values.RegistryValue
            ):
                return UNKNOWN
        return value

    def _choices(self, name: str, at: Spot) -> tuple[list[Value], Spot]:
        """What a variable may have been set to last, and where the earliest of that was."""
        bindings = self.outline.bindings.get(name, [])
        count = bisect_right(bindings, at, key=lambda binding: binding.at)
        choices = []
        since = (0, 0)
        for binding in reversed(bindings[:count]):
            if at > binding.until:
                continue
            ways = list(self._ways_before(at, binding.guards))
            choices += [scope._value_from(binding, name) for scope, _ in ways]
            if any(is_certain for _, is_certain in ways):
                since = binding.at
                break
        else:
            if name in self.parameters:
                choices.append(self.parameters[name])
        if count < len(bindings) and _ran_in_an_earlier_round(bindings[count].guards, since, at):
            choices.append(UNKNOWN)
        return choices, since

    def _ways_before(self, at: Spot, guards: Sequence[Guard]) -> Iterator[tuple["Scope", bool]]:
        """The ways in which earlier code may have run, each with whether it is sure to have."""
        for scope, undecided in self.ways([it for it in guards if not it.holds_at(at)]):
            yield scope, all(it.kind in (GuardKind.WITH, GuardKind.RAISE) for _, it in undecided)

    def _value_from(self, binding: Binding, name: str) -> Value:
        """The value that one binding gives a variable."""
        origin = binding.origin
        if self._round:
            around, loop, item = self._round
            if loop is origin:
                return _unpack(binding.target, item, name)
            if loop not in binding.guards:
                return around._value_from(binding, name)
        if isinstance(origin, ast.Import | ast.ImportFrom):
            return self.home.imported(origin, binding.target)
        if isinstance(origin, ast.stmt):
            return self.visit(origin)
        if isinstance(origin, Guard):
            manager = self.visit(origin.test) if origin.kind is GuardKind.WITH else None
            return manager if type(manager) is LogbookValue else UNKNOWN
        value = _unpack(binding.target, self.visit(origin), name)
        # A dict or a list with a second name may change under that one.
        is_shared = type(origin) is ast.Name and type(value) in (DictValue, tuple)
        return UNKNOWN if is_shared else value

    def _changed(self, name: str, value: Value, node: ast.AST, is_certain: bool) -> Value:
        """The dict, list or registry in a variable, after a node that may change it."""
        if type(value) is values.RegistryValue:
            if isinstance(node, ast.Call) and syntax.last_name(node.func) == "register":
                own_api.register(value, self.arguments_of(node), is_certain)
            return value
        if type(value) is not DictValue:
            return UNKNOWN
        table = merged(value)
        match node:
            case ast.Assign([ast.Subscript(ast.Name(), key)], item):
                table.put(self.visit(key), self.visit(item))
            case ast.Call(ast.Attribute(ast.Name(), "update")):
                table = merged(table, builtin.new_dict(self.arguments_of(node)))
            case ast.Call(ast.Attribute(ast.Name(), "setdefault"), [key, item]):
                table.put(self.visit(key), table.get(self.visit(key), self.visit(item)))
            case ast.Call(ast.Attribute(ast.Name(), "pop"), [ast.Constant(key), *_]):
                table.items.pop(key, None)
            case ast.Subscript(ast.Name(), ast.Constant(key), ast.Del()):
                table.items.pop(key, None)
            case ast.Subscript(ast.Name(), key):  # as with `+=`
                table.put(self.visit(key), UNKNOWN)
            case _:
                after = self._after_passing(name, node)
                table = after if type(after) is DictValue else merged(table, UNKNOWN)
        return table if is_certain else values.join(value, table)

    def _after_passing(self, name: str, node: ast.AST) -> Value:
        """The dict in a variable after `node` has passed it on, if that is to a known function."""
        if not isinstance(node, ast.Call):
            return UNKNOWN
        function, given = self.call_of(node)
        passed = [self.visit(it) for it in syntax.passed(node) if syntax.dotted(it) == name]
        if type(function) is not Function or len(passed) != 1:
            return UNKNOWN
        arguments = given.by_name(syntax.positional(function.node.args))
        parameters = [key for key, value in arguments.items() if value is passed[0]]
        return self._result(function, given, parameters[0]) if len(parameters) == 1 else UNKNOWN

    def reference(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name):
            return self.lookup(node.id, start(node))
        if isinstance(node, ast.Attribute):
            return self.attribute(self.visit(node.value), node.attr)
        return self.visit(node)

    def attribute(self, owner: Value, name: str) -> Value:
        """`owner.name`, which may be `Lazy`."""
        match owner:
            case External() if owner == values.TRAINER and name in ("lightning_module", "model"):
                return self.situation.module
            case External():
                dotted = f"{owner.name}.{name}"
                return self.situation.state.get(dotted, builtin.external(dotted))
            case Instance():
                found = self._of_instance(owner, name)
                is_logbook = name == "logbook" and self.situation.framework.uses_logbook
                return LogbookValue() if is_logbook and found is UNKNOWN else found
            case LogbookValue():
                return own_api.logbook_attribute(owner, name)
            case Class():
                self.situation.looked_up.add((owner, name, None))
                return self._as_method(owner.member(name), None, owner)
            case str() if name == "value":  # an enum that stands for its string
                return owner
            case str():
                return bound(External(f"<str>.{name}"), owner)
            case DictValue():
                return bound(External(f"<dict>.{name}"), owner)
        return owner.lookup(name) if hasattr(owner, "lookup") else UNKNOWN

    def _of_instance(self, owner: Instance, name: str) -> Value:
        """`owner.name`: the state of the run, an attribute, a member, or a logging method."""
        state = self.situation.state
        if name in state and owner.kind in (ClassKind.MODULE, ClassKind.DATA_MODULE):
            return state[name]
        if cls := owner.cls:
            self.situation.looked_up.add((cls, name, owner.after))
            if not owner.after and (held := cls.attribute(name)) is not MISSING:
                return held
            if (member := cls.member(name, owner.after)) is not MISSING:
                return self._as_method(member, replace(owner, after=None), cls)
        return self._of_framework(owner, name)

    def _of_framework(self, owner: Instance, name: str) -> Value:
        """`owner.name`, where no source defines it."""
        framework = self.situation.framework
        if name in framework.log:
            # Lightning gives each callback the module's logging methods.
            if owner.kind is ClassKind.CALLBACK and framework is LIGHTNING:
                return self._of_instance(self.situation.module, name)
            if owner.kind is ClassKind.MODULE and owner.cls is None:
                return bound(framework.log[name], owner)
        return values.INHERITED if owner.after else UNKNOWN

    def _as_method(self, member: Value, instance: Instance | None, cls: Class) -> Value:
        """A member of a class, as it is looked up on an instance or on the class itself."""
        decorators = getattr(member, "decorators", ())
        if "classmethod" in decorators:
            return bound(member, cls)
        if instance and "property" in decorators:
            return self._result(member, Arguments((instance,)))
        if instance and type(member) in (Function, LogMethod) and "staticmethod" not in decorators:
            return bound(member, instance)
        return UNKNOWN if member is MISSING else member

    def callee(self, node: ast.Call) -> tuple[Value, Arguments]:
        """The function that a call runs, and the arguments that are bound to it beforehand."""
        function = self.reference(node.func)
        if type(function) is Instance:
            function = self.attribute(function, "forward")
        given = Arguments()
        while type(function) is Bound:
            given = function.arguments.then(given)
            function = function.function
        return function, given

    def call_of(self, node: ast.Call) -> tuple[Value, Arguments]:
        """The function that a call runs, and all its arguments."""
        function, held = self.callee(node)
        return function, held.then(self.arguments_of(node))

    def visit_Call(self, node: ast.Call) -> Value:
        function, held = self.callee(node)
        if type(function) is Function:
            return self._result(function, held.then(self.arguments_of(node)))
        if type(function) is values.MetricValue and function.gives_numbers:
            return DictValue(dict.fromkeys(function.members, UNKNOWN))
        name = function.name if type(function) is External else ""
        if name in builtin.FUNCTIONS:
            return builtin.FUNCTIONS[name](held.then(self.arguments_of(node)))
        if name.startswith("hooklog."):
            given = held.then(self.arguments_of(node))
            return own_api.call(name.removeprefix("hooklog."), given, self.source.path)
        if name == "builtins.getattr":
            given = self.arguments_of(node)
            if type(given.get(0)) is Instance and type(given.get(1)) is str:
                return self.attribute(given.get(0), given.get(1))
        return self._super(self.arguments_of(node)) if name == "builtins.super" else UNKNOWN

    def _super(self, given: Arguments) -> Value:
        after = given.get(0, default=self.owner)
        this = given.get(1, default=next(iter(self.parameters.values()), None))
        is_known = type(this) is Instance and isinstance(after, Class)
        return replace(this, after=after) if is_known else UNKNOWN

    def _result(self, function: Function, given: Arguments, parameter: str | None = None) -> Value:
        """What a function returns, or else what it leaves in the dict that is its `parameter`."""
        situation = self.situation
        key = function, given, parameter
        if key in situation.results:
            return situation.results[key]
        is_too_much = situation.nesting > _MAX_NESTING or len(situation.results) > _MAX_RESULTS
        if is_too_much or function.is_opaque:
            return UNKNOWN
        situation.results[key] = UNKNOWN  # for a function that calls itself
        scope = Scope.of_call(function, given, situation)
        if not scope.outline.runs_later:
            situation.nesting += 1
            situation.results[key] = scope._left_in(parameter) if parameter else scope._returned()
            situation.nesting -= 1
        return situation.results[key]

    def _returned(self) -> Value:
        """The value that this call of a function returns."""
        returned = [
            way.visit(node) if node else None
            for node, guards in self.outline.returns
            for way, _ in self.ways(guards)
        ]
        return reduce(values.join, returned or [UNKNOWN])

    def _left_in(self, parameter: str) -> Value:
        """The dict in a parameter at the end, unless it has lost that name or may get another."""
        is_returned = any(
            node and syntax.dotted(node) == parameter for node, _ in self.outline.returns
        )
        if is_returned or parameter in self.outline.bindings:
            return UNKNOWN
        return self._variable(parameter, END)


def _ran_in_an_earlier_round(guards: Sequence[Guard], since: Spot, at: Spot) -> bool:
    """Whether later code under these guards may have run between two spots, in a loop."""
    loops = (guard for guard in guards if guard.kind is GuardKind.LOOP)
    return any(loop.holds_at(at) and since < loop.span[0] for loop in loops)


def _unpack(target: ast.expr, value: Value, name: str) -> Value:
    """What `target = value` gives the variable `name`."""
    if isinstance(target, ast.Name) and target.id == name:
        return value
    parts = getattr(target, "elts", ())
    if type(value) is tuple and len(value) == len(parts):
        for part, item in zip(parts, value, strict=True):
            if (found := _unpack(part, item, name)) is not UNKNOWN:
                return found
    return UNKNOWN


def _likeliest(choices: list[Value]) -> Value:
    """The value of a global that is set in several ways, as by `try: import ... except: ...`."""
    if len(choices) == 1:
        return choices[0]
    choices = [values.force(it) for it in reversed(choices)]
    code = [it for it in choices if isinstance(it, Class | External) or hasattr(it, "lookup")]
    return max(code, key=_is_of_a_framework) if code else reduce(values.join, choices)


def _is_of_a_framework(value: Value) -> bool:
    if type(value) is External:
        return framework_of(value.name) is not None
    return isinstance(value, Class) and value.kind is not None
