"""Which functions can lead to a logging call. Most helpers only do arithmetic, and cannot.

The text of each function is searched once, and functions are linked by their names alone. So one
answer serves all subclasses and all arguments.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from hooklog._check import syntax
from hooklog._check.evaluator.own_api import LOGBOOK_METHODS
from hooklog._check.evaluator.values import Class, Function
from hooklog._check.source import SourceFile

NOT_MATH = r"\b(?<!torch\.log)(?<!np\.log)(?<!math\.log)(?!\(\))"  # it follows a method's name

# Besides a logging method. Each starts with a literal, since only then is `re` fast.
_SIGNS = (
    rf"\.(?:{'|'.join(LOGBOOK_METHODS)}|hook|can_log|register)\(",
    r"callback_metrics",
    r"self\.(?:eval|train|freeze|unfreeze)\(",  # it changes `self.training`
    # The object that logs is handed on, or a method of it is looked up by a computed name.
    r"self(?<!attr\(self)\s*[,)\]}](?!\.__init__)",
    r"= ?self(?![\w.(])",
    r"trainer(?:\s*[,)]|\.lightning_module|\.model)",
    r"book\s*[,)]",
    r"getattr\(self, *(?![ '\"](?!log))",
)
# A function, or a method of an object whose class the evaluator may know.
_USED = re.compile(r"(?:self|cls|module|trainer|\))(?:\.|, *['\"])(\w+)|(?<![\w.])(\w+)\(")


class Summaries:
    """For the functions of `sources` and of `classes`. `log_names` name the logging methods."""

    def __init__(
        self, sources: Iterable[SourceFile], classes: Iterable[Class], log_names: Iterable[str]
    ) -> None:
        logs = rf"\.(?:{'|'.join(map(re.escape, log_names))}){NOT_MATH}"
        self._signs = [re.compile(sign) for sign in (logs, *_SIGNS)]
        self._by_name: dict[str, list[tuple[ast.AST, SourceFile]]] = defaultdict(list)
        for source in sources:
            for node, _ in source.definitions:
                if not isinstance(node, ast.ClassDef):
                    self._by_name[node.name].append((node, source))
        for cls in classes:
            for name, method in cls.methods.items():
                if name != method.name:  # as after `predict_step = validation_step`
                    self._by_name[name].append((method.node, method.source))
        self._settled: dict[str, bool] = {}  # whether any function of a name may log
        self._uses = cache(self._find_uses)
        self.may_log = cache(self._may_log)

    def _may_log(self, function: Function) -> bool:
        """Whether a function can lead to a logging call, if it is given no object that logs."""
        first = syntax.positional(function.node.args)[:1]
        is_method = function.owner and "staticmethod" not in function.decorators
        if is_method and first not in (["self"], ["cls"]):  # its text would mislead
            return True
        names = self._uses(function.node, function.source)
        return names is None or any(map(self._name_may_log, names))

    def _name_may_log(self, name: str) -> bool:
        reached = {name}
        work = [name]
        for user in work:  # grows while it is read
            if self._settled.get(user) is False:
                continue
            uses = [self._uses(node, source) for node, source in self._by_name[user]]
            if user in self._settled or None in uses:
                self._settled[name] = self._settled[user] = True
                return True
            further = set[str]().union(*filter(None, uses)) - reached
            reached |= further
            work += further
        self._settled |= dict.fromkeys(work, False)
        return False

    def _find_uses(self, node: syntax.Def | ast.Lambda, source: SourceFile) -> set[str] | None:
        """The names of the functions that a function uses; None if it may log by itself."""
        text = source.text_of(syntax.body(node))
        if any(sign.search(text) for sign in self._signs):
            return None
        names = {method or function for method, function in _USED.findall(text)}
        if "self" in names:
            names.add("forward")
        return names & self._by_name.keys()
