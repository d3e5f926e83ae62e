"""The outline of a function, a class body or a file, which is made once for each.

It lists where variables are set and changed, and where code is called or returns. Each entry has
its guards: the tests, loops and blocks that stand between the start of the body and it.
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from hooklog._check import syntax
from hooklog._check.syntax import last_name

Spot = tuple[int, int]  # a line and a column
END: Spot = (sys.maxsize, 0)

_SIMPLE = {ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Delete, ast.Import}
_SIMPLE |= {ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef}
_LEAVES = {ast.Name, ast.Constant, ast.Slice, ast.Load, ast.Store}
_LOGGING_ERROR = re.compile(r"\w*Exception|(HookLog|Logging\w+|Level\w+)Error")


class GuardKind(Enum):
    """Why code may not run, or may not raise."""

    TEST = auto()  # an `if`, or an earlier `return` under one
    DETOUR = auto()  # an `except` clause, a `while`, or an earlier `break` or `continue`
    RAISE = auto()  # an earlier `raise`
    LOOP = auto()
    WITH = auto()
    TRY = auto()
    CAUGHT = auto()  # a `try` or a `with` that handles the error of a logging call


@dataclass(frozen=True, eq=False)
class Guard:
    """The code in `span` runs if `test` comes out as `arm`.

    The `test` of a loop is its iterable, and that of a `with` is its context manager.
    """

    kind: GuardKind
    span: tuple[Spot, Spot]
    test: ast.expr
    arm: bool = True
    runs_to_the_end: bool = False  # it is a loop without `break` and `return`

    def holds_at(self, spot: Spot) -> bool:
        """Whether the code at `spot` lies under it."""
        return self.span[0] <= spot <= self.span[1]


Guards = tuple[Guard, ...]


class Binding(NamedTuple):
    """From `at` on, `target` is set by a value, a definition, an import, a loop or a `with`."""

    at: Spot
    target: Any
    origin: ast.expr | ast.stmt | Guard
    guards: Guards
    until: Spot = END


class Outline:
    """The outline of the body of `node`."""

    def __init__(self, node: Any) -> None:
        self.bindings: dict[str, list[Binding]] = defaultdict(list)
        self.changes: dict[str, list[tuple[Any, Guards]]] = defaultdict(list)  # of a dict or list
        self.sites: dict[ast.AST, Guards] = {}  # the calls, subscripts and assignments
        self.loops: dict[ast.expr, Guards] = {}  # of each comprehension
        self.returns: list[tuple[ast.expr | None, Guards]] = []
        self.attributes: set[str] = set()  # those that are used other than in a call
        self.has_functions = False
        self.runs_later = isinstance(node, ast.AsyncFunctionDef)  # or it is a generator
        self._assigned: set[str] = set()
        self._exits: list[tuple[ast.stmt, Guards]] = []
        if (guards := self._block(syntax.body(node), ())) is not None:
            self.returns.append((None, guards))

    def is_computed(self, node: Any) -> bool:
        """Whether an expression comes from arithmetic or a method, and so is taken for data."""
        node = syntax.root(node)
        if type(node) is ast.Name and (bindings := self.bindings.get(node.id)):
            return all(self._is_result(it.origin) for it in bindings)
        return self._is_result(node)

    def _is_result(self, node: Any) -> bool:
        if type(node) is ast.Call and type(node.func) is ast.Attribute:
            name = getattr(syntax.root(node.func), "id", "self")
            return name == "self" or name in self._assigned
        return type(node) in (ast.BinOp, ast.Constant, ast.JoinedStr, ast.Compare)

    def _block(self, body: Sequence[ast.stmt], guards: Guards) -> Guards | None:
        """Add statements. Returns the guards after the last one; None if no way leads there."""
        for statement in body:
            known_exits = len(self._exits)
            depth = len(guards)
            if not self._statement(statement, guards):
                return None
            for way_out, around in self._exits[known_exits:]:
                span = (end(statement), end(body[-1]))
                guards += (_not_taken(way_out, around[depth:], span),)
        return guards

    def _arm(
        self,
        body: list[ast.stmt],
        guards: Guards,
        kind: GuardKind,
        test: ast.expr,
        arm: bool = True,
    ) -> bool:
        """Add statements under a further guard. Returns whether their end can be reached."""
        if not body:
            return True
        return self._block(body, (*guards, Guard(kind, _span(body), test, arm))) is not None

    def _statement(self, node: ast.stmt, guards: Guards) -> bool:
        """Add a statement. Returns whether the next one can be reached."""
        match node:
            case _ if type(node) in _SIMPLE:
                self._simple(node, guards)
            case ast.If(test, body, orelse):
                self._expression(test, guards)
                goes_on = self._arm(body, guards, GuardKind.TEST, test)
                return self._arm(orelse, guards, GuardKind.TEST, test, arm=False) or goes_on
            case ast.Match(subject, cases):
                return self._statement(_as_if(subject, cases), guards)
            case ast.Return() | ast.Raise() | ast.Break() | ast.Continue():
                self._exit(node, guards)
                return False
            case ast.With() | ast.AsyncWith():
                return self._with(node, guards)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node, guards)
            case _ if hasattr(node, "handlers"):  # `try`, with `except` or with `except*`
                return self._try(node, guards)
        return True

    def _exit(self, node: ast.stmt, guards: Guards) -> None:
        self._exits.append((node, guards))
        if isinstance(node, ast.Return):
            self.returns.append((node.value, guards))
            self._expression(node, guards)

    def _simple(self, node: ast.stmt, guards: Guards) -> None:
        match node:
            case ast.Assign(targets, value):
                self._expression(node, guards)
                for target in targets:
                    self._bind(Binding(end(node), target, value, guards))
            case ast.Expr() | ast.Delete():
                self._expression(node, guards)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                self.has_functions = True
                self.bindings[name].append(Binding(end(node), None, node, guards))
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for alias in aliases:
                    binding = Binding(end(node), alias, node, guards)
                    self.bindings[syntax.bound_name(alias)].append(binding)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._simple(ast.copy_location(ast.Assign([target], value), node), guards)
            case ast.AugAssign(target, operator, value):
                total = ast.BinOp(target, operator, value)
                self._expression(total, guards)
                self._bind(Binding(end(node), target, total, guards))

    def _bind(self, binding: Binding) -> None:
        for part in syntax.unpacked([binding.target]):
            if type(part) is ast.Name:
                self.bindings[part.id].append(binding)
                self._assigned.add(part.id)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, guards: Guards) -> None:
        span = _span(node.body)
        if isinstance(node, ast.While):
            self._expression(node.test, guards)
            inner = (*guards, Guard(GuardKind.LOOP, span, _unknown()))
            inner += (Guard(GuardKind.DETOUR, span, _unknown()),)
        else:
            self._expression(node.iter, guards)
            is_left = {ast.Break, ast.Return} & set(map(type, syntax.statements(node.body)))
            loop = Guard(GuardKind.LOOP, span, node.iter, runs_to_the_end=not is_left)
            inner = (*guards, loop)
            self._bind(Binding(end(node.iter), node.target, loop, inner))
        known_exits = len(self._exits)
        self._block(node.body, inner)
        exits = self._exits[known_exits:]
        self._exits[known_exits:] = [it for it in exits if isinstance(it[0], ast.Return)]
        self._arm(node.orelse, guards, GuardKind.DETOUR, _unknown())

    def _with(self, node: ast.With | ast.AsyncWith, guards: Guards) -> bool:
        is_caught = False
        for item in node.items:
            manager = item.context_expr
            self._expression(manager, guards)
            is_caught |= _suppresses(manager)
            kind = GuardKind.CAUGHT if is_caught else GuardKind.WITH
            guard = Guard(kind, _span(node.body), manager)
            if item.optional_vars:
                self._bind(Binding(end(item.optional_vars), item.optional_vars, guard, guards))
            guards += (guard,)
        return self._block(node.body, guards) is not None or is_caught

    def _try(self, node: Any, guards: Guards) -> bool:
        succeeds = _unknown()
        kind = GuardKind.CAUGHT if any(map(_swallows, node.handlers)) else GuardKind.TRY
        goes_on = self._arm(node.body, guards, kind, succeeds)
        handlers_go_on = [
            self._arm(handler.body, guards, GuardKind.DETOUR, succeeds, arm=False)
            for handler in node.handlers
        ]
        goes_on &= self._arm(node.orelse, guards, GuardKind.TRY, succeeds)
        return self._block(node.finalbody, guards) is not None and (goes_on or any(handlers_go_on))

    def _expression(self, node: Any, guards: Guards) -> None:
        """Add what an expression holds, the inner parts first, as Python evaluates them."""
        kind = type(node)
        if kind in _LEAVES:
            return
        if kind is ast.Attribute:
            self.attributes.add(node.attr)
            self._expression(node.value, guards)
        elif kind is ast.IfExp:
            self._expression(node.test, guards)
            for part, arm in ((node.body, True), (node.orelse, False)):
                guard = Guard(GuardKind.TEST, _span([part]), node.test, arm)
                self._expression(part, (*guards, guard))
        elif kind is ast.BoolOp:
            for part in node.values:
                self._expression(part, guards)
                span = (end(part), end(node))
                guards += (Guard(GuardKind.TEST, span, part, isinstance(node.op, ast.And)),)
        elif kind in syntax.COMPREHENSIONS:
            self._comprehension(node, guards)
        elif kind is ast.Lambda:
            self.has_functions = True
        else:
            for part in syntax.parts(node):
                self._expression(part, guards)
            self._note(node, guards)

    def _comprehension(self, node: Any, guards: Guards) -> None:
        span = _span([node])
        inner = guards
        for clause in node.generators:
            self._expression(clause.iter, inner)
            loop = Guard(GuardKind.LOOP, span, clause.iter, runs_to_the_end=True)
            inner += (loop,)
            self._bind(Binding(span[0], clause.target, loop, inner, until=span[1]))
            for test in clause.ifs:
                self._expression(test, inner)
                inner += (Guard(GuardKind.TEST, span, test),)
        self.loops[node] = inner[len(guards) :]
        for part in (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,):
            self._expression(part, inner)

    def _note(self, node: Any, guards: Guards) -> None:
        kind = type(node)
        if kind in (ast.Call, ast.Subscript, ast.Assign):
            self.sites[node] = guards
        elif kind is ast.NamedExpr:
            self._bind(Binding(end(node), node.target, node.value, guards))
        elif kind is ast.Yield or kind is ast.YieldFrom:
            self.runs_later = True
        for changed in syntax.changed_by(node):
            if type(changed) is ast.Name:
                self.changes[changed.id].append((node, guards))


def start(node: Any) -> Spot:
    """Where a node begins."""
    return node.lineno, node.col_offset


def end(node: Any) -> Spot:
    """Where a node ends."""
    return node.end_lineno, node.end_col_offset


def _span(nodes: Sequence[ast.AST]) -> tuple[Spot, Spot]:
    return start(nodes[0]), end(nodes[-1])


def _unknown() -> ast.expr:
    """An expression whose value the evaluator does not know."""
    return ast.Constant(...)


def _not_taken(way_out: ast.stmt, around: Guards, span: tuple[Spot, Spot]) -> Guard:
    """The guard of the code in `span`, which follows a `return` or the like under `around`."""
    tests: list[ast.expr] = []
    for guard in around:
        if guard.kind in (GuardKind.LOOP, GuardKind.CAUGHT):
            tests.append(_unknown())
        elif guard.kind is not GuardKind.WITH:
            tests.append(guard.test if guard.arm else ast.UnaryOp(ast.Not(), guard.test))
    kinds = {ast.Return: GuardKind.TEST, ast.Raise: GuardKind.RAISE}
    kind = kinds.get(type(way_out), GuardKind.DETOUR)
    return Guard(kind, span, ast.BoolOp(ast.And(), tests), arm=False)


def _as_if(subject: ast.expr, cases: list[ast.match_case]) -> ast.stmt:
    """A `match` statement as a chain of `if`. Only patterns of plain values are worked out."""
    case, *others = cases
    patterns = case.pattern.patterns if isinstance(case.pattern, ast.MatchOr) else [case.pattern]
    wanted = [it.value if isinstance(it, ast.MatchValue) else _unknown() for it in patterns]
    test: ast.expr = ast.Compare(subject, [ast.In()], [ast.Tuple(wanted)])
    if isinstance(case.pattern, ast.MatchAs) and case.pattern.pattern is None:
        test = ast.Constant(True)
    if case.guard:
        test = ast.BoolOp(ast.And(), [test, case.guard])
    chain = ast.If(test, case.body, [_as_if(subject, others)] if others else [])
    chain.lineno, chain.col_offset = start(case.pattern)
    chain.end_lineno, chain.end_col_offset = end(cases[-1].body[-1])
    return chain


def _names_logging_error(node: ast.expr) -> bool:
    return any(_LOGGING_ERROR.fullmatch(last_name(it)) for it in ast.walk(node))


def _suppresses(manager: ast.expr) -> bool:
    name = last_name(getattr(manager, "func", manager))
    if name == "suppress":
        return _names_logging_error(manager)
    return name in ("raises", "assertRaises")


def _swallows(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _names_logging_error(handler.type)
    return catches and not isinstance(handler.body[-1], ast.Raise)
