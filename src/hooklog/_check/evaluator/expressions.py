"""Working out the value of an expression, as far as its text tells."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from hooklog._check.evaluator import builtin, own_api
from hooklog._check.evaluator.values import (
    MISSING,
    RANK,
    TRAINER,
    UNKNOWN,
    Bound,
    Class,
    DictValue,
    External,
    Function,
    Instance,
    Lazy,
    LogbookValue,
    Names,
    Pattern,
    RankTest,
    RegistryValue,
    Value,
    force,
    is_constant,
    join,
    pattern_of,
    text_of,
    truth,
)
from hooklog._check.frameworks import LOGBOOK

MAX_ITEMS = 32  # a longer sequence counts as unknown
_ORDER: dict[type, Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_PLAIN_OWNERS = (str, Pattern, DictValue, tuple, RegistryValue)
# These methods are worth parsing another file for, to learn what their owner is.
_FORCING_METHODS = ("format", "get", "items", "update", "setdefault", "pop", "register")


class Evaluator:
    """Evaluates expressions, and calls nothing of the project's. `_Frame` adds the calls.

    The method `on_X` gives the value of a node of type `ast.X`.
    """

    handlers: ClassVar[dict[type, Callable[[Any, Any], Any]]] = {}

    def __init_subclass__(cls) -> None:
        cls.handlers = _handlers(cls)

    def __init__(self, outer: Names) -> None:
        self.outer, self.source = outer, outer.source
        self.locals: dict[str, Value] = {}
        self.unrolled = 0

    def lookup(self, name: str) -> Value:
        """The value of a variable."""
        return self.locals[name] if name in self.locals else self.outer.lookup(name)

    def imported(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> Value:
        """The value that one name of an import statement gets."""
        return self.outer.imported(statement, alias)

    def value(self, node: ast.expr) -> Value:
        """The value of an expression, with imports followed."""
        return force(self.lazy(node))

    def lazy(self, node: ast.AST) -> Value:
        """The value of an expression, which may be a `Lazy`."""
        handler = self.handlers.get(type(node))
        if handler is not None:
            return handler(self, node)
        for child in ast.iter_child_nodes(node):
            if child._fields:  # not an operator or a context
                self.lazy(child)
        return UNKNOWN

    def maybe(self, test: Value, arm: bool, run: Callable[[], Value]) -> Value:
        """Evaluate what runs only if the unknown `test` comes out as `arm`."""
        return run()

    def each(self, items: Value, target: ast.expr, run: Callable[[], Value]) -> bool:
        """Run once for each of `items`. False if they are unknown, and it ran once for all."""
        known = builtin.sequence(items) if self.unrolled < MAX_ITEMS**2 else None
        self.unrolled += len(known or ())
        for item in [UNKNOWN] if known is None else known:
            self.assign(target, item)
            run() if known is not None else self.maybe(MISSING, True, run)
        return known is not None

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

    def new_dict(self) -> DictValue:
        """An empty dict that is made here."""
        return DictValue()

    def attribute(self, owner: Value, name: str, node: ast.expr) -> Value:
        """`owner.name`."""
        if type(owner) is Lazy:
            return Lazy(lambda: self.attribute(force(owner), name, node))
        if type(owner) is External:
            return builtin.external(f"{owner.name}.{name}")
        if isinstance(owner, Class):
            return _class_attribute(owner, name)
        if type(owner) is LogbookValue:
            return _logbook_attribute(owner, name)
        if type(owner) is str and name == "value":  # an enum that stands for its string
            return owner
        return owner.lookup(name) if hasattr(owner, "lookup") else UNKNOWN

    def call(self, function: Value, args: list[Value], options: DictValue, node: ast.Call) -> Value:
        """The result of a call. `args` ends in MISSING if an unknown number of them follow."""
        known = type(function) is External
        result = self.call_external(function.name, args, options) if known else MISSING
        return UNKNOWN if result is MISSING else result

    def call_external(self, name: str, args: list[Value], options: DictValue) -> Value:
        """The result of a function from outside the project; MISSING if it may do anything."""
        if name.startswith("hooklog."):
            return own_api.call(name.removeprefix("hooklog."), args, options, self.source.path)
        return builtin.call(name, args, options, self.new_dict())

    def call_method(self, owner: Value, name: str, args: list[Value], options: DictValue) -> Value:
        """The result of a method of a string, a dict, a list or a registry."""
        if type(owner) is RegistryValue and name == "register":
            own_api.register(owner, args, options)
        return builtin.call_method(owner, name, args, options)

    def sequence(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """The items of a display or a call, up to a MISSING where a `*` hides the rest."""
        values: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items = builtin.sequence(self.value(node.value))
                values += [MISSING] if items is None else items
            else:
                values.append(self.lazy(node))
        unknown = [index for index, value in enumerate(values) if value is MISSING]
        return values[: unknown[0] + 1] if unknown else values

    def on_Constant(self, node: ast.Constant) -> Value:
        if type(node.value) is str:
            return text_of(node.value)
        huge = type(node.value) is int and node.value > 10**20  # it could not even be printed
        return node.value if is_constant(node.value) and not huge else UNKNOWN

    def on_Slice(self, node: ast.Slice) -> Value:
        return UNKNOWN

    def on_Name(self, node: ast.Name) -> Value:
        return self.lookup(node.id)

    def on_Attribute(self, node: ast.Attribute) -> Value:
        return self.attribute(self.lazy(node.value), node.attr, node)

    def on_NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.locals[node.target.id] = self.lazy(node.value)
        return value

    def on_Lambda(self, node: ast.Lambda) -> Value:
        return UNKNOWN

    def on_Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Value:
        items = self.sequence(node.elts)
        if len(items) > MAX_ITEMS or (items and items[-1] is MISSING):
            return UNKNOWN
        return tuple(items) if items or isinstance(node, ast.Tuple) else UNKNOWN  # to be filled

    on_List = on_Set = on_Tuple

    def on_Dict(self, node: ast.Dict) -> Value:
        table = self.new_dict()
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                table.update(self.value(value))
            else:
                table.put(self.value(key), self.lazy(value))
        return table

    def on_DictComp(self, node: ast.DictComp) -> Value:
        table = self.new_dict()
        exact = self._comprehend(
            node.generators, lambda: table.put(self.value(node.key), self.lazy(node.value))
        )
        return table if exact else join(table, DictValue())

    def on_ListComp(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp) -> Value:
        self._comprehend(node.generators, lambda: self.lazy(node.elt))
        return UNKNOWN

    on_SetComp = on_GeneratorExp = on_ListComp

    def _comprehend(self, loops: list[ast.comprehension], run: Callable[[], Value]) -> bool:
        """Whether `run` was called exactly as often as Python would call it."""
        outside, self.locals = self.locals, dict(self.locals)
        loop, plain = loops[0], len(loops) == 1 and not loops[0].ifs
        if plain:
            exact = self.each(self.value(loop.iter), loop.target, run)
        else:
            for loop in loops:
                self.lazy(loop.iter)
                self.assign(loop.target, UNKNOWN)
            self.maybe(UNKNOWN, True, run)
        self.locals = outside
        return plain and exact

    def on_JoinedStr(self, node: ast.JoinedStr) -> Value:
        return text_of("".join(pattern_of(self.value(part)) for part in node.values))

    def on_FormattedValue(self, node: ast.FormattedValue) -> Value:
        value = self.lazy(node.value)
        return value if node.conversion in (-1, ord("s")) and not node.format_spec else UNKNOWN

    def on_BinOp(self, node: ast.BinOp) -> Value:
        return self.combine(self.lazy(node.left), node.op, self.lazy(node.right))

    def combine(self, left: Value, op: ast.operator, right: Value) -> Value:
        """The result of a binary operator."""
        if isinstance(op, ast.Add) and {type(left), type(right)} & {str, Pattern}:
            return text_of(pattern_of(force(left)) + pattern_of(force(right)))
        if isinstance(op, ast.Mod) and type(left) is str:
            return builtin.percent_format(left, right)
        if isinstance(op, ast.BitOr) and DictValue in (type(left), type(right)):
            table = self.new_dict()
            table.update(force(left))
            table.update(force(right))
            return table
        return UNKNOWN

    def on_Subscript(self, node: ast.Subscript) -> Value:
        owner, key = self.lazy(node.value), self.lazy(node.slice)
        if type(owner) is Lazy:
            return Lazy(lambda: builtin.item(force(owner), key))
        return builtin.item(owner, key)

    def on_UnaryOp(self, node: ast.UnaryOp) -> Value:
        value = self.value(node.operand)
        if not isinstance(node.op, ast.Not):
            return -value if type(value) is int and isinstance(node.op, ast.USub) else UNKNOWN
        if value is RANK or type(value) is RankTest:
            return RankTest(leaves_ranks_out(value, False), leaves_ranks_out(value, True))
        known = truth(value)
        return UNKNOWN if known is None else not known

    def on_BoolOp(self, node: ast.BoolOp) -> Value:
        return self._short_circuit(node.values, goes_on=isinstance(node.op, ast.And))

    def _short_circuit(self, nodes: list[ast.expr], goes_on: bool) -> Value:
        first = self.value(nodes[0])
        known = truth(first)
        if len(nodes) == 1 or known is (not goes_on):
            return first
        if known is goes_on:
            return self._short_circuit(nodes[1:], goes_on)
        rest = self.maybe(first, goes_on, lambda: self._short_circuit(nodes[1:], goes_on))
        if truth(rest) is (not goes_on):
            # Its truth is known, though not always its value: `name or "loss"`.
            return rest if type(rest) is bool else UNKNOWN
        if any(leaves_ranks_out(part, goes_on) for part in (first, rest)):
            return RankTest(goes_on, not goes_on)
        return UNKNOWN

    def on_IfExp(self, node: ast.IfExp) -> Value:
        test = self.value(node.test)
        known = truth(test)
        if known is not None:
            return self.lazy(node.body if known else node.orelse)
        return join(
            self.maybe(test, True, lambda: self.lazy(node.body)),
            self.maybe(test, False, lambda: self.lazy(node.orelse)),
        )

    def on_Compare(self, node: ast.Compare) -> Value:
        left, right, *more = [self.lazy(part) for part in (node.left, *node.comparators)]
        if more or left is UNKNOWN or right is UNKNOWN:
            return UNKNOWN
        return _compare(force(left), type(node.ops[0]), force(right))

    def on_Call(self, node: ast.Call) -> Value:
        method = node.func if isinstance(node.func, ast.Attribute) else None
        owner = self.lazy(method.value if method else node.func)
        args, options = self.sequence(node.args), self._options(node.keywords)
        if method is None:
            return self.call(owner, args, options, node)
        if method.attr in _FORCING_METHODS:
            owner = force(owner)
        if type(owner) not in _PLAIN_OWNERS:
            return self.call(self.attribute(owner, method.attr, method), args, options, node)
        if type(owner) is tuple and isinstance(method.value, ast.Name):
            self.locals[method.value.id] = UNKNOWN  # a list, which the call may change
        return self.call_method(owner, method.attr, args, options)

    def _options(self, keywords: list[ast.keyword]) -> DictValue:
        options = DictValue()
        for keyword in keywords:
            if keyword.arg is not None:
                options.items[keyword.arg] = self.lazy(keyword.value)
                continue
            extra = self.value(keyword.value)
            # A repeated keyword is an error, so the plain ones stand whatever `extra` holds.
            if type(extra) is DictValue and not extra.is_open:
                options.items.update(extra.items)
            else:
                options.update(UNKNOWN)
        return options


def _handlers(cls: type) -> dict[type, Callable[[Any, Any], Any]]:
    names = [name for name in dir(cls) if name.startswith("on_") and hasattr(ast, name[3:])]
    return {getattr(ast, name[3:]): getattr(cls, name) for name in names}


Evaluator.handlers = _handlers(Evaluator)


def _class_attribute(cls: Class, name: str) -> Value:
    member = cls.member(name)
    if isinstance(member, Function) and "classmethod" in member.decorators:
        return Bound(member, (cls,))
    return UNKNOWN if member is MISSING else member


def _logbook_attribute(book: LogbookValue, name: str) -> Value:
    if name in LOGBOOK.log:
        return Bound(LOGBOOK.log[name], (book,))
    if name == "registry":
        return book.registry
    # A logbook stands for its validator too, and for what only holds it, such as Keras's HookLog.
    return book if name in ("logbook", "validator") else UNKNOWN


def _compare(left: Value, op: type[ast.cmpop], right: Value) -> Value:
    if left is RANK or right is RANK:
        return _compare_rank(op, right if left is RANK else left)
    if op in _ORDER:
        numbers = {type(left), type(right)} <= {int, float}
        return _ORDER[op](left, right) if numbers else UNKNOWN
    found = contains(right, left) if op in (ast.In, ast.NotIn) else equal(left, right)
    return UNKNOWN if found is None else found is (op in (ast.Eq, ast.Is, ast.In))


def _compare_rank(op: type[ast.cmpop], other: Value) -> Value:
    splits = type(other) is int and other == 0 and op in (ast.Eq, ast.NotEq, ast.Gt)
    return RankTest(True, True) if splits or type(other) is tuple else UNKNOWN


def leaves_ranks_out(test: Value, arm: bool) -> bool:
    """Whether only some ranks get `arm` as the outcome of `test`."""
    if type(test) is RankTest:
        return test.when_true if arm else test.when_false
    return test is RANK


def equal(a: Value, b: Value) -> bool | None:
    """`a == b`, or None if that is not known."""
    if is_constant(a) and is_constant(b):
        # A framework's enums, which stand here as strings, may compare in any letter case.
        if type(a) is type(b) is str and a != b and a.lower() == b.lower():
            return None
        return bool(a == b)
    other = b if a is None else a if b is None else UNKNOWN
    exists = type(other) in (Pattern, DictValue, tuple, Instance)
    return False if exists or other == TRAINER else None


def contains(whole: Value, part: Value) -> bool | None:
    """`part in whole`, or None if that is not known."""
    if type(whole) is type(part) is str:
        return part in whole
    items = builtin.sequence(whole)
    if items is None:
        return None
    found = [equal(force(item), part) for item in items]
    return True if True in found else None if None in found else False
