"""Following the statements of one function."""

import ast
import re
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial

from hooklog._check.evaluator import builtin
from hooklog._check.evaluator.expressions import Evaluator, contains, leaves_ranks_out
from hooklog._check.evaluator.values import (
    MISSING,
    UNKNOWN,
    DictValue,
    Function,
    RegistryValue,
    Value,
    force,
    join,
    truth,
)
from hooklog._check.facts import Branch, BranchKind
from hooklog._check.source import Def, dotted, statements, targets

_LETS_THROUGH = re.compile(r"no_grad|enable_grad|inference_mode|autocast|open|hook")
_CATCHES = re.compile(r"\b((Base|Misconfiguration)?Exception|(HookLog|Logging\w+|Level\w+)Error)$")


class Exit(Enum):
    """How a block is left early. Of several arms that exit, the last of these counts."""

    RAISE, RETURN, BREAK, CONTINUE = range(4)


Arm = Callable[[], Exit | None]


class Flow(Evaluator):
    """Runs a function on what is known of its values, and takes both arms of an unknown test."""

    def __init__(self, function: Function, branches: list[Branch], branch_kind: BranchKind) -> None:
        super().__init__(function.names)
        self.function, self.branches = function, branches
        self.branch_kind = branch_kind  # of this function's own conditions
        self.returned: list[Value] = []

    def block(self, body: Sequence[ast.stmt]) -> Exit | None:
        """Run statements until one of them exits."""
        for statement in body:
            result = self.lazy(statement)
            if type(result) is Exit:
                return result
        return None

    def branch(self, test: Value, arm: bool) -> Branch:
        """The branch for one arm of a test. MISSING is the test of a loop over unknown items."""
        if leaves_ranks_out(test, arm):
            return Branch(BranchKind.IN_HOOK, some_ranks=True)
        return Branch(BranchKind.LIKELY if test is MISSING else self.branch_kind)

    def maybe(self, test: Value, arm: bool, run: Callable[[], Value]) -> Value:
        mark = len(self.branches)
        self.branches.append(self.branch(test, arm))
        result = run()
        del self.branches[mark:]
        return result

    def either(self, arms: Sequence[tuple[Branch | None, Arm]]) -> Exit | None:
        """Run arms of which Python runs one. After an arm that exits, the rest is a branch."""
        mark, before = len(self.branches), self.locals
        exits, onward, opened, nested = [], [], [], []
        for branch, run in arms:
            self.locals = dict(before)
            own = [branch] if branch else []
            self.branches += own
            result = run()
            if result is None:
                onward.append(self.locals)
                opened += own
                nested += self.branches[mark + len(own) :]
            else:
                exits.append(result)
            del self.branches[mark:]
        if not onward:
            return max(exits, key=lambda result: result.value)
        self.locals = _merge(onward)
        if any(result is not Exit.RAISE for result in exits):
            self.branches += opened[:1] or [Branch(self.branch_kind)]
        if nested:
            self.branches.append(_combine(nested))
        return None

    def choose(self, test: Value, when_true: Arm, when_false: Arm) -> Exit | None:
        """Run the arm that `test` selects, or both if it is unknown."""
        known = truth(test)
        if known is not None:
            return when_true() if known else when_false()
        arms = [(self.branch(test, True), when_true), (self.branch(test, False), when_false)]
        return self.either(arms)

    def new_dict(self) -> DictValue:
        return DictValue(branches=len(self.branches))

    def change(self, table: DictValue, do: Callable[[], Value]) -> Value:
        """What a branch changes in a dict from outside it may or may not be so afterwards."""
        if len(self.branches) <= table.branches:
            return do()
        before, result = dict(table.items), do()
        for key in before | table.items:
            if before.get(key, MISSING) is not table.items.get(key, MISSING):
                table.items[key], table.exact = UNKNOWN, False
        return result

    def call_method(self, owner: Value, name: str, args: list[Value], options: DictValue) -> Value:
        if type(owner) is RegistryValue and self.branches:
            owner.rules = None
        do = partial(super().call_method, owner, name, args, options)
        return self.change(owner, do) if type(owner) is DictValue else do()

    def assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Subscript | ast.Attribute):
            self.store(self.value(target.value), target, value)
        else:
            super().assign(target, value)

    def store(self, owner: Value, target: ast.Subscript | ast.Attribute, value: Value) -> None:
        """Set an item or an attribute of `owner`."""
        if type(owner) is DictValue and isinstance(target, ast.Subscript):
            self.change(owner, partial(owner.put, self.value(target.slice), value))
        elif type(owner) is tuple:
            self.assign(target.value, UNKNOWN)

    def forget(self, body: Sequence[ast.stmt]) -> None:
        """Forget the variables that `body` sets: it may have run, in part or many times."""
        for statement, _ in statements(body):
            for target in targets(statement):
                if isinstance(target, ast.Name):
                    self.locals[target.id] = UNKNOWN

    def on_Expr(self, node: ast.Expr) -> None:
        self.lazy(node.value)
        for arg in node.value.args if type(node.value) is ast.Call else ():
            if type(arg) is ast.Name and type(self.locals.get(arg.id)) is tuple:
                self.locals[arg.id] = UNKNOWN  # a list, which the call may have changed

    def on_Assign(self, node: ast.Assign) -> None:
        value = self.lazy(node.value)
        for target in node.targets:
            self.assign(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.lazy(node.value))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        old, change = self.lazy(node.target), self.lazy(node.value)
        if type(old) is DictValue:
            self.change(old, partial(old.update, force(change)))
        else:
            self.assign(node.target, self.combine(old, node.op, change))

    def on_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if (
                isinstance(target, ast.Subscript)
                and type(owner := self.lazy(target.value)) is DictValue
            ):
                self.call_method(owner, "pop", [self.value(target.slice)], DictValue())

    def on_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            self.locals[alias.asname or alias.name.partition(".")[0]] = self.imported(node, alias)

    on_ImportFrom = on_Import

    def on_Lambda(self, node: ast.Lambda | Def) -> Value:
        return Function(node, self.function.source, self)

    def on_FunctionDef(self, node: Def) -> None:
        self.locals[node.name] = self.on_Lambda(node)

    def on_ClassDef(self, node: ast.ClassDef | ast.AsyncFunctionDef) -> None:
        self.locals[node.name] = UNKNOWN

    on_AsyncFunctionDef = on_ClassDef

    def on_Yield(self, node: ast.Yield | ast.YieldFrom) -> Value:
        self.returned.append(UNKNOWN)
        if node.value:
            self.lazy(node.value)
        return UNKNOWN

    on_YieldFrom = on_Yield

    def on_Return(self, node: ast.Return) -> Exit:
        self.returned.append(self.lazy(node.value) if node.value else None)
        return Exit.RETURN

    def on_Assert(self, node: ast.Assert) -> None:
        pass

    def on_Raise(self, node: ast.Raise) -> Exit:
        return Exit.RAISE

    def on_Break(self, node: ast.Break) -> Exit:
        return Exit.BREAK

    def on_Continue(self, node: ast.Continue) -> Exit:
        return Exit.CONTINUE

    def on_If(self, node: ast.If) -> Exit | None:
        arms = partial(self.block, node.body), partial(self.block, node.orelse)
        return self.choose(self.value(node.test), *arms)

    def on_Match(self, node: ast.Match) -> Exit | None:
        return self._match(self.value(node.subject), node.cases)

    def _match(self, subject: Value, cases: list[ast.match_case]) -> Exit | None:
        if not cases:
            return None
        found = self._fits(subject, cases[0].pattern)
        test = UNKNOWN if found is None or (found and cases[0].guard) else found
        arms = partial(self.block, cases[0].body), partial(self._match, subject, cases[1:])
        return self.choose(test, *arms)

    def _fits(self, subject: Value, pattern: ast.pattern) -> bool | None:
        parts = pattern.patterns if isinstance(pattern, ast.MatchOr) else [pattern]
        wanted = [self.value(p.value) if isinstance(p, ast.MatchValue) else UNKNOWN for p in parts]
        for part in ast.walk(pattern):
            if isinstance(part, ast.MatchAs | ast.MatchStar) and part.name:
                self.locals[part.name] = UNKNOWN
        wildcard = isinstance(pattern, ast.MatchAs) and pattern.pattern is None
        return wildcard or contains(tuple(wanted), subject)

    def on_For(self, node: ast.For | ast.AsyncFor) -> Exit | None:
        items = builtin.sequence(self.value(node.iter))
        leaves = (ast.Break, ast.Return)
        if items is None or any(isinstance(part, leaves) for part, _ in statements(node.body)):
            self.assign(node.target, UNKNOWN)
            self._repeat(MISSING, node)
            return None
        mark = len(self.branches)
        for item in items:
            self.assign(node.target, item)
            self.block(node.body)
            if len(self.branches) > mark:  # after a `continue`, which may not have been taken
                self.forget(node.body)
            del self.branches[mark:]
        return self.block(node.orelse)

    on_AsyncFor = on_For

    def on_While(self, node: ast.While) -> None:
        self.forget(node.body)
        if truth(self.value(node.test)) is not False:
            self._repeat(UNKNOWN, node)

    def _repeat(self, test: Value, node: ast.For | ast.AsyncFor | ast.While) -> None:
        returns = len(self.returned)
        self.forget(node.body)
        self.maybe(test, True, partial(self.block, node.body))
        self.maybe(UNKNOWN, True, partial(self.block, node.orelse))
        self.forget([node])
        if len(self.returned) > returns:
            self.branches.append(Branch(self.branch_kind))

    def on_Try(self, node: ast.Try) -> Exit | None:
        def attempt() -> Exit | None:
            body = partial(self.block, node.body)
            result = self.catching(body) if any(map(_swallows, node.handlers)) else body()
            return result or self.block(node.orelse)

        def handle(handler: ast.ExceptHandler) -> Exit | None:
            self.forget(node.body)
            return self.block(handler.body)

        handlers = [
            (Branch(self.branch_kind), partial(handle, handler)) for handler in node.handlers
        ]
        result = self.either([(None, attempt), *handlers])
        return self.block(node.finalbody) or result

    on_TryStar = on_Try

    def catching(self, run: Arm, kind: BranchKind = BranchKind.CAUGHT) -> Exit | None:
        """Run code whose errors are, or may be, handled."""
        caught = Branch(kind)
        self.branches.append(caught)
        result = run()
        self.branches.remove(caught)
        return None if result is Exit.RAISE else result

    def on_With(self, node: ast.With | ast.AsyncWith) -> Exit | None:
        for item in node.items:
            self.lazy(item.context_expr)
            if item.optional_vars:
                self.assign(item.optional_vars, UNKNOWN)
        kinds = [it for item in node.items if (it := _may_catch(item.context_expr)) is not None]
        body = partial(self.block, node.body)
        return self.catching(body, max(kinds)) if kinds else body()

    on_AsyncWith = on_With


def _merge(arms: list[dict[str, Value]]) -> dict[str, Value]:
    """The variables after one of several arms has run."""
    merged, *others = arms
    for other in others:
        for name, value in other.items():
            if merged.setdefault(name, value) is not value:
                merged[name] = join(merged[name], value)
    return merged


def _combine(branches: list[Branch]) -> Branch:
    return Branch(max(it.kind for it in branches), any(it.some_ranks for it in branches))


def _covers(kind: ast.expr) -> bool:
    kinds = kind.elts if isinstance(kind, ast.Tuple) else [kind]
    return any(_CATCHES.search(dotted(one)) for one in kinds)


def _may_catch(manager: ast.expr) -> BranchKind | None:
    call = manager if isinstance(manager, ast.Call) else None
    name = dotted(call.func if call else manager).rpartition(".")[2]
    if name in ("raises", "assertRaises") or (
        call and name == "suppress" and any(map(_covers, call.args))
    ):
        return BranchKind.CAUGHT
    return None if _LETS_THROUGH.fullmatch(name) else BranchKind.LIKELY


def _swallows(handler: ast.ExceptHandler) -> bool:
    covers = handler.type is None or _covers(handler.type)
    return covers and not isinstance(handler.body[-1], ast.Raise)
