"""Following the statements of one function."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import IntEnum
from functools import partial

from hooklog._check.evaluator import builtin
from hooklog._check.evaluator.expressions import Evaluator
from hooklog._check.evaluator.values import (
    UNKNOWN,
    DictValue,
    Function,
    Hook,
    LogbookValue,
    Names,
    Value,
    join,
    known_text,
    truth,
)
from hooklog._check.facts import Branch, BranchKind
from hooklog._check.syntax import Def, bound_name, last_name, statements, targets

_NEVER_CATCHES = ("no_grad", "enable_grad", "inference_mode", "autocast", "open", "hook")
_LOGGING_ERROR = re.compile(r"\w*Exception|(HookLog|Logging\w+|Level\w+)Error")


class Exit(IntEnum):
    """How a block is left early. Of several arms that exit, the greatest counts."""

    RAISE, RETURN, BREAK, CONTINUE = range(1, 5)


Arm = Callable[[], Exit | None]


class Flow(Evaluator):
    """Runs statements on what is known of their values, and takes both arms of an unknown test."""

    def __init__(self, outer: Names) -> None:
        super().__init__(outer)
        self.returned: list[Value] = []

    def block(self, body: Sequence[ast.stmt]) -> Exit | None:
        """Run statements until one of them exits."""
        for statement in body:
            if type(result := self.visit(statement)) is Exit:
                return result
        return None

    def inside(self, heads: list[Value]) -> AbstractContextManager[None]:
        """The context for the body of a `for` or a `with` over these values."""
        return nullcontext()

    def _either(self, arms: Sequence[tuple[list[Branch], Arm]]) -> Exit | None:
        """Run arms of which Python runs one. After an arm that exits, the rest is a branch."""
        mark = len(self.branches)
        before = self.locals
        exits = []
        onward = []  # the variables after each arm that does not exit
        opened = []  # the conditions of those arms
        nested = []  # the conditions that they leave open, by an exit further in
        for own, run in arms:
            self.locals = dict(before)
            self.branches += own
            if result := run():
                exits.append(result)
            else:
                onward.append(self.locals)
                opened += own
                nested += self.branches[mark + len(own) :]
            del self.branches[mark:]
        if not onward:
            return max(exits)
        self.locals = _merge(onward)
        if set(exits) - {Exit.RAISE}:
            rest = opened[0] if opened else Branch(self.branch_kind)
            # A `break` or a `continue` is taken to leave some rounds of its loop.
            self.branches.append(rest if Exit.RETURN in exits else replace(rest, is_test=False))
        if nested:
            some_ranks = any(it.some_ranks for it in nested)
            is_test = any(it.is_test for it in nested)
            self.branches.append(Branch(max(it.kind for it in nested), some_ranks, is_test))
        return None

    def _choose(self, test: Value, if_true: Arm, if_false: Arm) -> Exit | None:
        if truth(test) is not None:
            return if_true() if truth(test) else if_false()
        arms = [([self.branch(test, True)], if_true), ([self.branch(test, False)], if_false)]
        return self._either(arms)

    def _forget(self, body: Sequence[ast.stmt]) -> None:
        """Forget the variables that `body` sets: it may have run, in part or many times."""
        for statement in statements(body):
            self.locals |= {it.id: UNKNOWN for it in targets(statement) if type(it) is ast.Name}

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)
        if type(node.value) is not ast.Call:
            return
        for arg in node.value.args:
            if type(arg) is ast.Name and type(self.locals.get(arg.id)) is tuple:
                self.locals[arg.id] = UNKNOWN  # a list, which the call may have changed

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        old = self.visit(node.target)
        change = self.visit(node.value)
        if type(old) is DictValue:
            with self.changing(old):
                old.update(change)
        else:
            self.assign(node.target, self.combine(old, node.op, change))

    def visit_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                owner = self.visit(target.value)
                key = self.visit(target.slice)
                self.call_method(owner, ast.Attribute(target.value, "pop"), [key], DictValue())

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        self.locals |= {bound_name(alias): self.imported(node, alias) for alias in node.names}

    visit_ImportFrom = visit_Import

    def visit_Lambda(self, node: ast.Lambda | Def) -> Value:
        return Function(node, self.source, self)

    def visit_FunctionDef(self, node: Def) -> None:
        self.locals[node.name] = self.visit_Lambda(node)

    def visit_ClassDef(self, node: ast.ClassDef | ast.AsyncFunctionDef) -> None:
        self.locals[node.name] = UNKNOWN

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Return(self, node: ast.Return) -> Exit:
        self.returned.append(self.visit(node.value) if node.value else None)
        return Exit.RETURN

    def visit_Raise(self, node: ast.Raise | ast.Break | ast.Continue) -> Exit:
        return Exit[type(node).__name__.upper()]

    visit_Break = visit_Continue = visit_Raise

    def visit_If(self, node: ast.If) -> Exit | None:
        arms = partial(self.block, node.body), partial(self.block, node.orelse)
        return self._choose(self.visit(node.test), *arms)

    def visit_Match(self, node: ast.Match) -> Exit | None:
        return self._match(self.visit(node.subject), node.cases)

    def _match(self, subject: Value, cases: list[ast.match_case]) -> Exit | None:
        if not cases:
            return None
        fits = self._fits(subject, cases[0].pattern)
        test = UNKNOWN if fits is None or (fits and cases[0].guard) else fits
        arms = partial(self.block, cases[0].body), partial(self._match, subject, cases[1:])
        return self._choose(test, *arms)

    def _fits(self, subject: Value, pattern: ast.pattern) -> bool | None:
        self.locals |= {last_name(it): UNKNOWN for it in ast.walk(pattern) if hasattr(it, "name")}
        parts = pattern.patterns if isinstance(pattern, ast.MatchOr) else [pattern]
        wanted = [self.visit(p.value) if isinstance(p, ast.MatchValue) else UNKNOWN for p in parts]
        is_wildcard = isinstance(pattern, ast.MatchAs) and pattern.pattern is None
        return is_wildcard or builtin.contains(tuple(wanted), subject)

    def visit_For(self, node: ast.For) -> Exit | None:
        iterable = self.visit(node.iter)
        items = builtin.sequence(iterable)
        if items is None or {ast.Break, ast.Return} & {*map(type, statements(node.body))}:
            self.assign(node.target, UNKNOWN)
            with self.inside([iterable]):
                self._repeat(BranchKind.LIKELY, node)
            return None
        mark = len(self.branches)
        for item in items:
            self.assign(node.target, item)
            self.block(node.body)
            if len(self.branches) > mark:  # after a `continue`, which may not have been taken
                self._forget(node.body)
            del self.branches[mark:]
        return self.block(node.orelse)

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._repeat(self.branch_kind, node)

    def _repeat(self, kind: BranchKind, node: ast.For | ast.While) -> None:
        """Run the body of a loop that may go round any number of times."""
        returns = len(self.returned)
        mark = len(self.branches)
        self._forget(node.body)
        self.branches.append(Branch(kind))
        self.block(node.body)
        del self.branches[mark:]
        with self.maybe(UNKNOWN):
            self.block(node.orelse)
        self._forget([node])
        if len(self.returned) > returns:
            self.branches.append(Branch(self.branch_kind))

    def visit_Try(self, node: ast.Try) -> Exit | None:
        def attempt() -> Exit | None:
            catcher = BranchKind.CAUGHT if any(map(_swallows, node.handlers)) else None
            return self._guarded(node.body, catcher) or self.block(node.orelse)

        def handle(handler: ast.ExceptHandler) -> Exit | None:
            self._forget(node.body)
            return self.block(handler.body)

        handlers = [([Branch(self.branch_kind)], partial(handle, it)) for it in node.handlers]
        result = self._either([([], attempt), *handlers])
        return self.block(node.finalbody) or result

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With) -> Exit | None:
        managers = []
        for item in node.items:
            manager = self.visit(item.context_expr)
            match item.context_expr:
                case ast.Call(ast.Attribute(_, "hook"), [hook, *_], keywords):
                    stage = self.options(keywords).items.get("stage")
                    manager = Hook(known_text(self.visit(hook)), known_text(stage), is_named=True)
            managers.append(manager)
            if item.optional_vars:
                is_logbook = type(manager) is LogbookValue
                self.assign(item.optional_vars, manager if is_logbook else UNKNOWN)
        kinds = [_may_catch(item.context_expr) for item in node.items]
        catcher = max((kind for kind in kinds if kind is not None), default=None)
        with self.inside(managers):
            return self._guarded(node.body, catcher)

    visit_AsyncWith = visit_With

    def _guarded(self, body: list[ast.stmt], catcher: BranchKind | None) -> Exit | None:
        """Run code whose errors are handled, or may be, as `catcher` says."""
        if catcher is None:
            return self.block(body)
        self.branches.append(caught := Branch(catcher))
        result = self.block(body)
        self.branches.remove(caught)
        return None if result is Exit.RAISE else result


def _merge(arms: list[dict[str, Value]]) -> dict[str, Value]:
    """The variables after one of several arms has run."""
    merged, *others = arms
    for other in others:
        for name, value in other.items():
            if merged.setdefault(name, value) is not value:
                merged[name] = join(merged[name], value)
    return merged


def _names_logging_error(node: ast.expr) -> bool:
    return any(_LOGGING_ERROR.fullmatch(last_name(it)) for it in ast.walk(node))


def _may_catch(manager: ast.expr) -> BranchKind | None:
    name = last_name(getattr(manager, "func", manager))
    if name in ("raises", "assertRaises") or (name == "suppress" and _names_logging_error(manager)):
        return BranchKind.CAUGHT
    return None if name in _NEVER_CATCHES else BranchKind.LIKELY


def _swallows(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _names_logging_error(handler.type)
    return catches and not isinstance(handler.body[-1], ast.Raise)
