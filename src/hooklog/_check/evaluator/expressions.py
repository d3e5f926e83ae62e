"""The value of each kind of expression, from the values of its parts."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Sequence

from hooklog._check.evaluator import builtin, values
from hooklog._check.evaluator.values import (
    UNKNOWN,
    Arguments,
    DictValue,
    RankTest,
    Value,
    force,
    pattern_of,
    splits_ranks,
    text_of,
    truth,
)

_VISITORS = {it: f"visit_{it.__name__}" for it in vars(ast).values() if isinstance(it, type)}


class Expressions(ABC):
    """Evaluates each expression at most once. Variables and calls are left to `Scope`."""

    def __init__(self) -> None:
        self.known: dict[object, Value] = {}

    def visit(self, node: ast.AST) -> Value:
        """The value of a node of type `ast.X`, as the method `visit_X` gives it."""
        if node not in self.known:
            self.known[node] = UNKNOWN  # for definitions that go round in a circle
            if visitor := getattr(self, _VISITORS[type(node)], None):
                self.known[node] = visitor(node)
        return self.known[node]

    @abstractmethod
    def reference(self, node: ast.expr) -> Value:
        """The value of an expression, which is left `Lazy` if it is an imported name."""

    def arguments_of(self, node: ast.Call) -> Arguments:
        """The arguments of a call."""
        positional, complete = self._items(node.args)
        named = {}
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            if keyword.arg:
                named[keyword.arg] = value
                continue
            table = values.merged(value)
            complete &= table.exact
            for key, item in table.items.items():
                if type(key) is str and (table.exact or item is not UNKNOWN):
                    named[key] = item
        return Arguments(positional, named, complete)

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[tuple[Value, ...], bool]:
        """The items of a display or a call up to the first unknown `*`, and whether that is all."""
        found: list[Value] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                found.append(self.visit(node))
            elif (items := builtin.sequence(self.visit(node.value))) is not None:
                found += items
            else:
                return tuple(found), False
        return tuple(found), True

    def visit_Constant(self, node: ast.Constant) -> Value:
        if type(node.value) is str:
            return text_of(node.value)
        is_huge = type(node.value) is int and node.value > 10**20  # it could not even be printed
        return node.value if values.is_constant(node.value) and not is_huge else UNKNOWN

    def visit_Name(self, node: ast.Name | ast.Attribute) -> Value:
        return force(self.reference(node))

    visit_Attribute = visit_Name

    def visit_Subscript(self, node: ast.Subscript) -> Value:
        owner = self.visit(node.value)
        return UNKNOWN if owner is UNKNOWN else builtin.item(owner, self.visit(node.slice))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Value:
        return self.visit(node.value)

    def visit_Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        items, complete = self._items(node.elts[: values.MAX_ITEMS + 1])
        return items if complete and len(items) <= values.MAX_ITEMS else UNKNOWN

    visit_List = visit_Set = visit_Tuple

    def visit_Dict(self, node: ast.Dict) -> Value:
        table = DictValue()
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                table = values.merged(table, self.visit(value))
            else:
                table.put(self.visit(key), self.visit(value))
        return table

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Value:
        return text_of("".join(pattern_of(self.visit(part)) for part in node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Value:
        is_plain = node.conversion in (-1, ord("s")) and not node.format_spec
        return self.visit(node.value) if is_plain else UNKNOWN

    def visit_BinOp(self, node: ast.BinOp) -> Value:
        if not isinstance(node.op, ast.Add | ast.Mod | ast.BitOr):
            return UNKNOWN
        return builtin.combine(self.visit(node.left), type(node.op), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.visit(node.operand)
        if not isinstance(node.op, ast.Not):
            return -value if type(value) is int and isinstance(node.op, ast.USub) else UNKNOWN
        if type(value) is RankTest:
            return RankTest(tuple(not outcome for outcome in value.splits))
        return UNKNOWN if truth(value) is None else not truth(value)

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        is_and = isinstance(node.op, ast.And)
        undecided: list[Value] = []
        for part in node.values:
            value = self.visit(part)
            outcome = truth(value)
            if outcome is None:
                undecided.append(value)
            elif outcome != is_and:  # Python stops here, unless it has stopped before
                return UNKNOWN if undecided and type(value) is not bool else value
        if not undecided:
            return value
        if len(undecided) == 1 and (undecided[0] is value or type(undecided[0]) is RankTest):
            return undecided[0]
        splits = any(splits_ranks(it, is_and) for it in undecided)
        return RankTest((is_and,)) if splits else UNKNOWN

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        outcome = truth(self.visit(node.test))
        if outcome is None:
            return values.join(self.visit(node.body), self.visit(node.orelse))
        return self.visit(node.body if outcome else node.orelse)

    def visit_Compare(self, node: ast.Compare) -> Value:
        if len(node.ops) > 1:
            return UNKNOWN
        left = self.visit(node.left)
        return builtin.compare(left, type(node.ops[0]), self.visit(node.comparators[0]))
