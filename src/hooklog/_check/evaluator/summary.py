"""What is worth following, worked out once for each function, whatever its class and arguments.

Most helpers only do arithmetic. One is followed if it can lead to a logging call, or if its result
can become a key, an option or a condition of such a call. The result of any other is unknown, and
a method that no hook was followed into is read by itself before a key is called missing.
"""

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from hooklog._check import syntax
from hooklog._check.evaluator.values import Class, Function
from hooklog._check.source import SourceFile
from hooklog._check.syntax import Def, last_name

LOGBOOK_METHODS = ("begin_epoch", "derive", "epoch", "monitor", "steps", "timer")
NOT_MATH = r"\b(?<!torch\.log)(?<!np\.log)(?<!math\.log)(?!\(\))"

# Besides a logging method. Each starts with a literal, since only then is `re` fast.
_SIGNS = (
    rf"\.(?:{'|'.join(LOGBOOK_METHODS)}|hook)\(",
    r"callback_metrics",
    r"self\.(?:eval|train)\(",  # it changes `self.training`
    r"getattr\(self, *(?![ '\"])",
    r"= self(?![\w.(])",
)
_MAY_HAND_ON = (re.compile(r"self\s*(?:\)|,(?! *['\"]))"), re.compile(r"trainer\s*[,)]"))
# A function, or a method of an object whose class the evaluator may know.
_CALLED = re.compile(r"(?:(?:self|cls|module|trainer|\))\.|(?<![\w.]))(\w+)\(")
_READ = re.compile(r"self(?:\.|, *['\"])(\w+)")  # a property, or a method as a value
# The calls whose result the evaluator works out from their owner and their arguments.
_TRANSPARENT = {"copy", "format", "get", "items", "join", "keys", "lower", "pop", "upper", "values"}
_TRANSPARENT |= {"OrderedDict", "bool", "cast", "dict", "getattr", "partial", "str"}


class Summaries:
    """For the functions of `sources` and of `classes`. `log_names` name the logging methods.

    Functions are linked by their names alone, so that one answer serves all subclasses.
    """

    def __init__(
        self, sources: Iterable[SourceFile], classes: Iterable[Class], log_names: Iterable[str]
    ) -> None:
        methods = "|".join(map(re.escape, log_names))
        calls = rf"\.(?:{methods}){NOT_MATH}", rf"getattr\(self, *['\"](?:{methods})\b"
        self._signs = [re.compile(sign) for sign in (*calls, *_SIGNS)]
        self._by_name: dict[str, list[tuple[Def | ast.Lambda, SourceFile]]] = defaultdict(list)
        for source in sources:
            for node, _ in source.definitions:
                if not isinstance(node, ast.ClassDef):
                    self._by_name[node.name].append((node, source))
        for cls in classes:
            for name, method in cls.methods().items():
                if name != method.name:  # as after `predict_step = validation_step`
                    self._by_name[name].append((method.node, method.source))
        self._name_logs: dict[str, bool] = {}
        self._uses = cache(lambda node, source: self._uses_in(syntax.body(node), source))
        self._wanted = cache(self._find_wanted)

    def may_log(self, function: Function) -> bool:
        """Whether a function can lead to a logging call, if it is given no object that logs."""
        first = syntax.positional(function.node.args)[:1]
        if function.is_method and first not in (["self"], ["cls"]):  # its text would mislead
            return True
        return self._any_logs(self._uses(function.node, function.source))

    def wanted(self, function: Function, result_matters: bool) -> set[ast.AST | str]:
        """The expressions and variables of a function that can matter to a logging call."""
        return self._wanted(function.node, function.source, result_matters)

    def _uses_in(self, code: Sequence[ast.stmt | ast.expr], source: SourceFile) -> set[str] | None:
        """The names of the functions that some code may use; None if it may log by itself."""
        text = source.text_of(code)
        if any(sign.search(text) for sign in self._signs):
            return None
        names = set(_CALLED.findall(text))
        names.update(it for it in _READ.findall(text) if it not in source.stores)
        if "self" in names:
            names.add("forward")
        if any(sign.search(text) for sign in _MAY_HAND_ON):
            for callee in _given_the_module(code):
                first, _, rest = callee.partition(".")
                is_defined = first in self._by_name or hasattr(builtins, first)
                if first in source.imported_names or not (rest or is_defined):
                    return None  # it may be any function
                names.add(callee.rpartition(".")[2])
        return {name for name in names if name in self._by_name}

    def _any_logs(self, uses: set[str] | None) -> bool:
        if uses is None:
            return True
        self._settle([name for name in uses if name not in self._name_logs])
        return any(self._name_logs[name] for name in uses)

    def _settle(self, names: list[str]) -> None:
        """Find out whether a function of each name may log, and so for all names that they use."""
        users: dict[str, list[str]] = {name: [] for name in names}
        logging = []
        for user in names:  # grows while it is read
            found = [self._uses(node, source) for node, source in self._by_name[user]]
            used = set[str]().union(*filter(None, found))
            if None in found or any(map(self._name_logs.get, used)):
                logging.append(user)
                continue
            for name in used:
                if name not in self._name_logs:
                    if name not in users:
                        names.append(name)
                    users.setdefault(name, []).append(user)
        self._name_logs |= dict.fromkeys(names, False)
        for name in logging:  # grows while it is read
            if not self._name_logs[name]:
                self._name_logs[name] = True
                logging += users[name]

    def _find_wanted(
        self, function: Def | ast.Lambda, source: SourceFile, result_matters: bool
    ) -> set[ast.AST | str]:
        work: list[ast.AST] = []
        given_to: dict[str, list[ast.AST]] = defaultdict(list)  # each variable
        may_log = self._any_logs(self._uses(function, source))
        for statement, tests in _with_tests(syntax.body(function), ()):
            for name, value in _assignments(statement):
                given_to[name] += [value, *tests]
            if isinstance(statement, ast.Return | ast.Break | ast.Continue):
                work += [statement, *tests] if result_matters else tests
            own_code: list[Any] = _head(statement) if syntax.blocks(statement) else [statement]
            if may_log and own_code and self._any_logs(self._uses_in(own_code, source)):
                work += [*_arguments_in(own_code), *tests]
        wanted: set[ast.AST | str] = set()
        for node in work:  # grows while it is read
            if isinstance(node, ast.Name):
                wanted.add(node.id)
                work += given_to.pop(node.id, ())
            elif node not in wanted:
                wanted.add(node)
                work += _parts_of_value(node)
        return wanted


def _given_the_module(code: Sequence[ast.AST]) -> Iterator[str]:
    """The dotted names of the functions that some code gives `self` or the trainer."""
    for node in (node for part in code for node in ast.walk(part)):
        if isinstance(node, ast.Call):
            given = [*node.args, *(word.value for word in node.keywords)]
            if any(last_name(it) in ("self", "trainer") for it in given):
                yield syntax.dotted(node.func)


def _with_tests(
    body: Sequence[ast.AST], tests: tuple[ast.expr, ...]
) -> Iterator[tuple[ast.AST, tuple[ast.expr, ...]]]:
    """Each statement of a scope, with the expressions that decide whether it runs."""
    for node in body:
        yield node, tests
        for block in syntax.blocks(node):
            yield from _with_tests(block, (*tests, *_head(node)))


def _head(node: ast.AST) -> list[ast.expr]:
    """The expressions in the first line of a statement that has a block."""
    match node:
        case ast.If(head) | ast.While(head) | ast.Match(head) | ast.For(_, head):
            return [head]
        case ast.With(items):
            return [item.context_expr for item in items]
    return []


def _arguments_in(code: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """All that the calls in some code are given, the keys of its items, and its conditions."""
    for node in (node for part in code for node in ast.walk(part)):
        if isinstance(node, ast.Call):
            yield from (*node.args, *node.keywords)
            if isinstance(node.func, ast.Name) or "log" in last_name(node.func):
                yield node.func
        elif isinstance(node, ast.Subscript):
            yield node.slice
        elif isinstance(node, ast.BoolOp | ast.IfExp | ast.comprehension):
            yield node


def _parts_of_value(node: ast.AST) -> Iterable[ast.AST]:
    """The parts from which the evaluator may work out the value of a node."""
    if isinstance(node, ast.Call) and last_name(node.func) not in _TRANSPARENT:
        # Nearly all variables that a helper is given are tensors.
        return [it for it in node.args if not isinstance(it, ast.Name)]
    if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Mod | ast.BitOr):
        return ()
    return ast.iter_child_nodes(node)


def _assignments(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each variable that a statement sets or changes, with the node that gives the value."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)), args, keywords)) if name != "self":
            yield from ((name, part) for part in (*args, *keywords))
        case (
            ast.For(_, value)
            | ast.Assign(_, value)
            | ast.AugAssign(_, _, value)
            | ast.AnnAssign(_, _, ast.expr() as value)
        ):
            for target in syntax.targets(node):
                if isinstance(target, ast.Subscript):
                    yield last_name(target.value), node
                elif isinstance(target, ast.Name):
                    yield target.id, value
