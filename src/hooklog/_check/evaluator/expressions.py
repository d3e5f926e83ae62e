"""Working out the value of an expression, as far as its text tells."""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hooklog._check.evaluator import builtin, own_api, values
from hooklog._check.evaluator.values import (
    MISSING,
    RANK,
    UNKNOWN,
    DictValue,
    External,
    RankTest,
    Value,
    force,
    pattern_of,
    text_of,
    truth,
)
from hooklog._check.facts import Branch, BranchKind

MAX_ITEMS = 32  # a longer sequence counts as unknown
_VISITORS = {it: f"visit_{it.__name__}" for it in vars(ast).values() if isinstance(it, type)}


class Evaluator:
    """Evaluates expressions, and follows none of the project's functions."""

    def __init__(self, outer: values.Names) -> None:
        self.outer, self.source, self.imported = outer, outer.source, outer.imported
        self.locals: dict[str, Value] = {}
        self.branches: list[Branch] = []  # the unknown conditions under which the code runs
        self.branch_kind = BranchKind.IN_HOOK  # of those that this code adds
        self._unrolled = 0

    def visit(self, node: ast.AST) -> Value:
        """The value of a node of type `ast.X`, as the method `visit_X` gives it."""
        return getattr(self, _VISITORS[type(node)], self.visit_other)(node)

    def lookup(self, name: str) -> Value:
        """The value of a variable."""
        return self.locals[name] if name in self.locals else self.outer.lookup(name)

    def branch(self, test: Value, arm: bool) -> Branch:
        """The branch for one arm of a test. MISSING is the test of a loop over unknown items."""
        if _leaves_ranks_out(test, arm):
            return Branch(BranchKind.IN_HOOK, some_ranks=True)
        if test is MISSING:
            return Branch(BranchKind.LIKELY)
        return Branch(self.branch_kind, is_test=True)

    @contextmanager
    def maybe(self, test: Value, arm: bool = True) -> Iterator[None]:
        """Within this, code runs only if the unknown `test` comes out as `arm`."""
        mark = len(self.branches)
        self.branches.append(self.branch(test, arm))
        yield
        del self.branches[mark:]

    @contextmanager
    def changing(self, table: DictValue) -> Iterator[None]:
        """What a branch changes in a dict from outside it may or may not be so afterwards."""
        if len(self.branches) <= table.branches:
            yield
            return
        before = dict(table.items)
        yield
        for key in before | table.items:
            if before.get(key, MISSING) is not table.items.get(key, MISSING):
                table.items[key] = UNKNOWN
                table.exact = False

    def assign(self, target: ast.expr, value: Value) -> None:
        """Do `target = value`."""
        if isinstance(target, ast.Name):
            self.locals[target.id] = value
        elif isinstance(target, ast.Starred):
            self.assign(target.value, UNKNOWN)
        elif isinstance(target, ast.Tuple | ast.List):
            fits = type(value) is tuple and len(value) == len(target.elts)
            for index, part in enumerate(target.elts):
                self.assign(part, value[index] if fits else UNKNOWN)
        elif isinstance(target, ast.Subscript | ast.Attribute):
            self.store(self.visit(target.value), target, value)

    def store(self, owner: Value, target: ast.Subscript | ast.Attribute, value: Value) -> None:
        """Set an item or an attribute of `owner`."""
        if type(owner) is DictValue and isinstance(target, ast.Subscript):
            with self.changing(owner):
                owner.put(self.visit(target.slice), value)
        elif type(owner) is tuple:
            self.assign(target.value, UNKNOWN)

    def attribute(self, owner: Value, name: str, node: ast.expr) -> Value:
        """`owner.name`, which may be `Lazy`."""
        if type(owner) is External:
            return builtin.external(f"{owner.name}.{name}")
        if type(owner) is values.LogbookValue:
            return own_api.logbook_attribute(owner, name)
        if isinstance(owner, values.Class):
            member = owner.member(name)
            if "classmethod" in getattr(member, "decorators", ()):
                return values.Bound(member, (owner,))
            return UNKNOWN if member is MISSING else member
        if type(owner) is str and name == "value":  # an enum that stands for its string
            return owner
        return owner.lookup(name) if hasattr(owner, "lookup") else UNKNOWN

    def call(self, function: Value, args: list[Value], options: DictValue, node: ast.Call) -> Value:
        """The result of a call, or MISSING if the function may do anything.

        `args` ends in MISSING if an unknown number of them follow.
        """
        if type(function) is not External:
            return MISSING
        if function.name.startswith("hooklog."):
            name = function.name.removeprefix("hooklog.")
            return own_api.call(name, args, options, self.source.path)
        return builtin.call(function.name, args, options, self._new_dict())

    def _new_dict(self) -> DictValue:
        return DictValue(branches=len(self.branches))

    def _sequence(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """The items of a display or a call, up to a MISSING where a `*` hides the rest."""
        found: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items = builtin.sequence(self.visit(node.value))
                found += [MISSING] if items is None else items
            else:
                found.append(self.visit(node))
        return found[: found.index(MISSING) + 1] if MISSING in found else found

    def visit_other(self, node: ast.AST) -> Value:
        for child in ast.iter_child_nodes(node):  # its parts may log
            self.visit(child)
        return UNKNOWN

    def visit_Slice(self, node: ast.Slice | ast.Assert) -> Value:
        return UNKNOWN  # nothing in these is worth following

    visit_Assert = visit_Slice

    def visit_Constant(self, node: ast.Constant) -> Value:
        if type(node.value) is str:
            return text_of(node.value)
        is_huge = type(node.value) is int and node.value > 10**20  # it could not even be printed
        return node.value if values.is_constant(node.value) and not is_huge else UNKNOWN

    def visit_Name(self, node: ast.Name) -> Value:
        return force(self.lookup(node.id))

    def visit_Attribute(self, node: ast.Attribute) -> Value:
        return force(self.attribute(self.visit(node.value), node.attr, node))

    def visit_Subscript(self, node: ast.Subscript) -> Value:
        return builtin.item(self.visit(node.value), self.visit(node.slice))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.locals[node.target.id] = self.visit(node.value)
        return value

    def visit_Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        items = self._sequence(node.elts)
        will_be_filled = not items and not isinstance(node, ast.Tuple)
        is_unknown = will_be_filled or len(items) > MAX_ITEMS or MISSING in items[-1:]
        return UNKNOWN if is_unknown else tuple(items)

    visit_List = visit_Set = visit_Tuple

    def visit_Dict(self, node: ast.Dict) -> Value:
        table = self._new_dict()
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                table.update(self.visit(value))
            else:
                table.put(self.visit(key), self.visit(value))
        return table

    def visit_DictComp(self, node: ast.DictComp) -> Value:
        table = self._new_dict()
        is_exact = self._comprehend(
            node.generators, lambda: table.put(self.visit(node.key), self.visit(node.value))
        )
        return table if is_exact else values.join(table, DictValue())

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp) -> Value:
        self._comprehend(node.generators, lambda: self.visit(node.elt))
        return UNKNOWN

    visit_SetComp = visit_GeneratorExp = visit_ListComp

    def _comprehend(self, loops: list[ast.comprehension], run: Callable[[], Value]) -> bool:
        """Whether `run` was called exactly as often as Python would call it."""
        outside = self.locals
        self.locals = dict(self.locals)
        for loop in loops:
            items = builtin.sequence(self.visit(loop.iter))
            self.assign(loop.target, UNKNOWN)
        is_plain = len(loops) == 1 and not loop.ifs
        is_exact = is_plain and items is not None and self._unrolled < MAX_ITEMS**2
        if is_exact:
            for item in items or ():
                self._unrolled += 1
                self.assign(loop.target, item)
                run()
        else:
            with self.maybe(MISSING if is_plain else UNKNOWN):
                run()
        self.locals = outside
        return is_exact

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Value:
        return text_of("".join(pattern_of(self.visit(part)) for part in node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Value:
        value = self.visit(node.value)
        return value if node.conversion in (-1, ord("s")) and not node.format_spec else UNKNOWN

    def visit_BinOp(self, node: ast.BinOp) -> Value:
        return self.combine(self.visit(node.left), node.op, self.visit(node.right))

    def combine(self, left: Value, op: ast.operator, right: Value) -> Value:
        """The result of a binary operator."""
        if isinstance(op, ast.Add) and {type(left), type(right)} & {str, values.Pattern}:
            return text_of(pattern_of(left) + pattern_of(right))
        if isinstance(op, ast.Mod) and type(left) is str:
            return builtin.percent_format(left, right)
        if isinstance(op, ast.BitOr) and DictValue in (type(left), type(right)):
            return self._new_dict().update(left, right)
        return UNKNOWN

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.visit(node.operand)
        if not isinstance(node.op, ast.Not):
            return -value if type(value) is int and isinstance(node.op, ast.USub) else UNKNOWN
        if value is RANK or type(value) is RankTest:
            return RankTest(_leaves_ranks_out(value, False), _leaves_ranks_out(value, True))
        return UNKNOWN if truth(value) is None else not truth(value)

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        goes_on = isinstance(node.op, ast.And)
        first = self.visit(node.values[0])
        if len(node.values) == 1 or truth(first) is (not goes_on):
            return first
        others = ast.BoolOp(node.op, node.values[1:])
        if truth(first) is goes_on:
            return self.visit(others)
        with self.maybe(first, goes_on):
            rest = self.visit(others)
        if rest is (not goes_on):
            return rest
        splits_ranks = _leaves_ranks_out(first, goes_on) or _leaves_ranks_out(rest, goes_on)
        return RankTest(goes_on, not goes_on) if splits_ranks else UNKNOWN

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        test = self.visit(node.test)
        if truth(test) is not None:
            return self.visit(node.body if truth(test) else node.orelse)
        with self.maybe(test, True):
            when_true = self.visit(node.body)
        with self.maybe(test, False):
            return values.join(when_true, self.visit(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> Value:
        left, right, *more = map(self.visit, (node.left, *node.comparators))
        op = type(node.ops[0])
        if left is RANK and not more:
            splits = type(right) is tuple or (right == 0 and op in (ast.Eq, ast.NotEq, ast.Gt))
            return RankTest(True, True) if splits else UNKNOWN
        return UNKNOWN if more else builtin.compare(left, op, right)

    def visit_Call(self, node: ast.Call) -> Value:
        func = node.func
        owner = self.visit(func.value) if isinstance(func, ast.Attribute) else None
        # The class in a type test is not worth parsing a file for.
        given = node.args[:1] if getattr(func, "id", "") == "isinstance" else node.args
        args = self._sequence(given)
        options = self.options(node.keywords)
        if isinstance(func, ast.Attribute):
            if type(owner) in (str, values.Pattern, DictValue, tuple, values.RegistryValue):
                return self.call_method(owner, func, args, options)
            function = self.attribute(owner, func.attr, func)
        else:
            function = self.lookup(func.id) if isinstance(func, ast.Name) else self.visit(func)
        result = self.call(function, args, options, node)
        return UNKNOWN if result is MISSING else result

    def call_method(
        self, owner: Value, method: ast.Attribute, args: list[Value], options: DictValue
    ) -> Value:
        """The result of a method of a string, a dict, a list or a registry."""
        if type(owner) is str:
            return builtin.str_method(owner, method.attr, args, options)
        if type(owner) is DictValue:
            with self.changing(owner):
                return builtin.dict_method(owner, method.attr, args, options)
        if type(owner) is values.RegistryValue and method.attr == "register":
            own_api.register(owner, args, options, is_certain=not self.branches)
        elif type(owner) is tuple and isinstance(method.value, ast.Name):
            self.locals[method.value.id] = UNKNOWN  # a list, which the call may change
        return UNKNOWN

    def options(self, keywords: list[ast.keyword]) -> DictValue:
        """The keyword arguments of a call."""
        options = DictValue()
        for keyword in keywords:
            value = self.visit(keyword.value)
            if keyword.arg is not None:
                options.items[keyword.arg] = value
            elif type(value) is DictValue and not value.is_open:
                options.items.update(value.items)
            else:  # a repeated keyword is an error, so the plain ones stand whatever this holds
                options.update(UNKNOWN)
        return options


def _leaves_ranks_out(test: Value, arm: bool) -> bool:
    """Whether only some ranks get `arm` as the outcome of `test`."""
    if type(test) is RankTest:
        return test.when_true if arm else test.when_false
    return test is RANK
