"""What a project's code and configuration use anywhere: method names, and the words of keys."""

import ast
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

from hooklog._check.source import SourceFile, dotted, last_name
from hooklog._check.spelling import is_one_typo, words_of

_DISPATCHER = re.compile(r"(getattr|hasattr|call\w*|_hook\w*)$")
# A setting of such a name repeats a monitor's key, and so is no sign that something logs it.
REPEATS_A_MONITOR = re.compile("monitor|filename", re.IGNORECASE)


def imports(source: SourceFile, packages: Collection[str]) -> bool:
    """Whether the file imports one of these top-level packages, or something from it."""
    for node in source.nodes_near(*packages):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module or ""]
        if any(name.partition(".")[0] in packages for name in names):
            return True
    return False


def is_called_from_outside(name: str, source: SourceFile) -> bool:
    """Whether the file may call a method of this name on an object other than `self`."""
    for node in source.nodes_near(re.escape(name)):
        match node:
            case ast.Attribute(owner, attr) if attr == name:
                if dotted(getattr(owner, "func", owner)) not in ("self", "super"):
                    return True
            case ast.Call(func, args) if _DISPATCHER.search(dotted(func)):
                if any(getattr(arg, "value", None) == name for arg in args):
                    return True
    return False


def is_called_from_inside(name: str, source: SourceFile) -> bool:
    """Whether a file that holds the method's class, or a relative of it, may call the method."""
    nodes = source.nodes_near(re.escape(name))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    labels = [it.args[0] for it in calls if it.args and last_name(it.func) in ("log", "print")]
    return any(_refers_to(name, it) for it in nodes if it not in labels) or _is_built(name, source)


def _refers_to(name: str, node: ast.AST) -> bool:
    match node:
        case ast.Attribute(owner, attr):
            return attr == name and dotted(getattr(owner, "func", owner)) != "super"
        case ast.Name(text) | ast.Constant(text):
            return bool(text == name)
    return False


def _is_built(name: str, source: SourceFile) -> bool:
    """Whether a `getattr` may put the name together, as in `f"{stage}_step"`."""
    wanted = [arg for call in source.calls("getattr") for arg in call.args[1:2]]
    texts = [text for arg in wanted for text in _strings(ast.walk(arg))]
    return any(text.startswith("_") and name.endswith(text) for text in texts)


def _strings(nodes: Iterable[ast.AST]) -> list[str]:
    return [it.value for it in nodes if isinstance(it, ast.Constant) and isinstance(it.value, str)]


class ProjectVocabulary:
    """The words of a project, looked up on demand.

    `search` gives the parsed files whose text matches a regex, `settings` the strings of the YAML
    files that do, and `raw_words` every word of every file, in comments too.
    """

    def __init__(
        self,
        search: Callable[[str], Iterable[SourceFile]],
        settings: Callable[[str], Iterable[str]],
        raw_words: Callable[[], set[str]],
    ) -> None:
        self._search, self._settings, self._raw_words = search, settings, cache(raw_words)
        self._has, self.has_text = cache(self._find), cache(self._find_text)

    def has(self, word: str) -> bool:
        """Whether a name or a string has this lower-case word."""
        return self._has(word, True)

    def _find_text(self, text: str) -> bool:
        return text in self._texts(re.escape(text), in_names=False)

    def near(self, word: str) -> list[str]:
        """The words in strings that are one typo away."""
        candidates = sorted(it for it in self._raw_words() if is_one_typo(it, word))
        return [it for it in candidates if self._has(it, False)]

    def _find(self, word: str, in_names: bool) -> bool:
        return any(word in words_of(it) for it in self._texts(f"(?i:{word})(?![a-z])", in_names))

    def _texts(self, pattern: str, in_names: bool) -> Iterator[str]:
        for source in self._search(pattern):
            yield from _texts(source, pattern, in_names)
        yield from self._settings(pattern)


def _texts(source: SourceFile, pattern: str, in_names: bool) -> Iterator[str]:
    nodes = source.nodes_near(pattern)
    repeats = {part for node in nodes for value in _repeats(node) for part in ast.walk(value)}
    yield from _strings(node for node in nodes if node not in repeats)
    # `dict(loss=...)` makes a key of a keyword.
    yield from (last_name(it) or "" for it in nodes if in_names or isinstance(it, ast.keyword))


def _repeats(node: ast.AST) -> list[ast.expr]:
    """The values that a node gives to settings which only repeat a monitor's key."""
    found = [value for name, value in named_values(node) if REPEATS_A_MONITOR.search(name)]
    if isinstance(node, ast.Call) and dotted(node.func).endswith("EarlyStopping"):
        found += node.args[:1]
    return found


def named_values(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """What a keyword, an assignment, a dict, a signature or a command-line option gives a name."""
    match node:
        case ast.Call(ast.Attribute(_, "add_argument"), flags, options):
            return [(" ".join(_strings(flags)), it.value) for it in options if it.arg == "default"]
        case ast.keyword(str(name), value):
            return [(name, value)]
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(last_name(target) or "", value)]
        case ast.Dict(keys, values):
            return [
                (str(getattr(key, "value", "")), it) for key, it in zip(keys, values, strict=True)
            ]
        case ast.arguments():
            return _defaults(node)
    return []


def _defaults(spec: ast.arguments) -> list[tuple[str, ast.expr]]:
    params = [*spec.posonlyargs, *spec.args, *spec.kwonlyargs][::-1]
    pairs = zip(params, [*spec.defaults, *spec.kw_defaults][::-1], strict=False)
    return [(param.arg, default) for param, default in pairs if default]
