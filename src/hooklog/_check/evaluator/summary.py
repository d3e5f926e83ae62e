"""What is worth following, worked out once for each function, whatever its class and arguments.

Most helpers only do arithmetic. One is followed if it can lead to a logging call, or may return a
key, a dict or the outcome of a test. The result of any other is unknown, and a method that no hook
was followed into is read by itself before a key is called missing.
"""

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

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
# Signs that a result may be a key, a dict of keys or options, or a condition of a logging call.
_GIVES_KEYS = (
    re.compile(r"""return .*(?:['"{]|[=!]=|\b(?:True|False|dict|in|is|not)\b|rank|trainer)"""),
    re.compile(r""" = (?:f?['"]|\{|(?:Ordered|default)?[dD]ict\()"""),
)
_ONLY_JOINS = re.compile(r"return [\w .+%\[\]]*")  # as in `return self.prefix + name`

_Code = tuple[Def | ast.Lambda, SourceFile]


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
        self._by_name: dict[str, list[_Code]] = defaultdict(list)
        for source in sources:
            for node, _ in source.definitions:
                if not isinstance(node, ast.ClassDef):
                    self._by_name[node.name].append((node, source))
        for cls in classes:
            for name, method in cls.methods().items():
                if name != method.name:  # as after `predict_step = validation_step`
                    self._by_name[name].append((method.node, method.source))
        self._logs = _Closure(self._by_name, self._used_to_log)
        self._gives_keys = _Closure(self._by_name, self._used_for_keys)

    def may_log(self, function: Function) -> bool:
        """Whether a function can lead to a logging call, if it is given no object that logs."""
        first = syntax.positional(function.node.args)[:1]
        if function.is_method and first not in (["self"], ["cls"]):  # its text would mislead
            return True
        return self._logs.holds(function.node, function.source)

    def is_worth_following(self, function: Function) -> bool:
        """Whether a function may log, or return what a logging call needs."""
        if self.may_log(function) or self._gives_keys.holds(function.node, function.source):
            return True
        text = function.source.text_of(syntax.body(function.node))
        return "property" in function.decorators or bool(_ONLY_JOINS.fullmatch(text))

    def _used_for_keys(self, node: Def | ast.Lambda, source: SourceFile) -> set[str] | None:
        text = source.text_of(syntax.body(node))
        if isinstance(node, ast.Lambda) or any(sign.search(text) for sign in _GIVES_KEYS):
            return None
        return self._logs.uses(node, source) if "return " in text else set()

    def _used_to_log(self, node: Def | ast.Lambda, source: SourceFile) -> set[str] | None:
        code = syntax.body(node)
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


class _Closure:
    """Which functions have some quality, by themselves or through the functions that they use.

    `uses` gives None for one that has it by itself, and else the names of those that it uses.
    """

    def __init__(
        self, by_name: dict[str, list[_Code]], uses: Callable[..., set[str] | None]
    ) -> None:
        self._by_name = by_name
        self.uses = cache(uses)
        self._settled: dict[str, bool] = {}  # whether any function of a name has it

    def holds(self, node: Def | ast.Lambda, source: SourceFile) -> bool:
        """Whether this function has the quality."""
        names = self.uses(node, source)
        if names is None:
            return True
        self._settle([name for name in names if name not in self._settled])
        return any(self._settled[name] for name in names)

    def _settle(self, names: list[str]) -> None:
        """Work out the answer for these names, and for all names that they use."""
        users: dict[str, list[str]] = {name: [] for name in names}
        having = []
        for user in names:  # grows while it is read
            found = [self.uses(node, source) for node, source in self._by_name[user]]
            used = set[str]().union(*filter(None, found))
            if None in found or any(map(self._settled.get, used)):
                having.append(user)
                continue
            for name in used:
                if name not in self._settled:
                    if name not in users:
                        names.append(name)
                    users.setdefault(name, []).append(user)
        self._settled |= dict.fromkeys(names, False)
        for name in having:  # grows while it is read
            if not self._settled[name]:
                self._settled[name] = True
                having += users[name]


def _given_the_module(code: Sequence[ast.AST]) -> Iterator[str]:
    """The dotted names of the functions that some code gives `self` or the trainer."""
    for node in (node for part in code for node in ast.walk(part)):
        if isinstance(node, ast.Call):
            given = [*node.args, *(word.value for word in node.keywords)]
            if any(last_name(it) in ("self", "trainer") for it in given):
                yield syntax.dotted(node.func)
