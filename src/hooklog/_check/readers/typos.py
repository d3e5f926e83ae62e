"""Finds the key that a misspelt monitor means, even where some keys are computed.

A computed key is still made of words that stand somewhere in the code or its configuration.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

from hooklog._check.evaluator.values import HOLE
from hooklog._check.keys import LOADER_SUFFIX, SourceMonitor
from hooklog._check.readers.configs import ConfigFile
from hooklog._check.readers.prefilter import Prefilter
from hooklog._check.source import SourceFile
from hooklog._check.spelling import is_one_typo
from hooklog._check.syntax import last_name, named_values, strings

_WORD = re.compile("[A-Za-z]+")
_SHORTEST_WORD = 4  # among shorter ones, one letter off is another metric: `map`, `mae`, `max`
# A setting of such a name repeats a monitor's key, and so is no sign that something logs it.
_REPEATS_A_MONITOR = re.compile("monitor|filename", re.IGNORECASE)
_TAKE_A_KEY_FIRST = ("EarlyStopping", "monitor")
_ADDED_BY_LIGHTNING = ("step", "epoch", "dataloader", "idx")


class Typos:
    """Holds monitors against the words of a project, which it looks up on demand."""

    def __init__(self, prefilter: Prefilter, configs: Sequence[ConfigFile]) -> None:
        self._prefilter, self._configs = prefilter, configs
        self._has_word = cache(self._find_word)
        self._has_text = cache(self._find_text)

    def meant_by(self, monitor: SourceMonitor) -> list[str]:
        """The keys that the monitor may be a misspelling of."""
        if monitor.is_logged:
            return []
        patterns = [key.pattern for key in monitor.keys.matching(monitor.key)]
        return self._other_separators(monitor, patterns) or self._one_letter_off(monitor, patterns)

    def _other_separators(self, monitor: SourceMonitor, patterns: list[str]) -> list[str]:
        """The logged keys that differ only in separators or case, unless code may make both."""
        if monitor.unseen_code or not all(map(is_any_key, patterns)):
            return []
        key = monitor.key
        near = [name for name in monitor.keys.names if _letters(name) == _letters(key)]
        if near and patterns:
            # Code would put the key together from strings such as `val/` or `/loss`.
            joints = [match.start() for match in re.finditer(r"[\W_]", key)]
            pieces = [key, *(key[: at + 1] for at in joints), *(key[at:] for at in joints)]
            if any(map(self._has_text, pieces)):
                return []
        return near

    def _one_letter_off(self, monitor: SourceMonitor, patterns: list[str]) -> list[str]:
        """The keys that it is one typo away from, in a word that the project never uses."""
        strange = [it for it in _WORD.finditer(monitor.key) if self._is_strange(it[0])]
        computes_words = re.search(f"[A-Za-z]{HOLE}|{HOLE}[A-Za-z]", " ".join(patterns))
        if len(strange) != 1 or computes_words:
            return []
        word = strange[0].group()
        before = monitor.key[: strange[0].start()]
        after = monitor.key[strange[0].end() :]
        near = _logged_near(monitor.keys.names, before, word, after)
        if not near and (patterns or monitor.unseen_code):
            near = self._used_near(word.lower())
        return [before + it + after for it in near]

    def _is_strange(self, word: str) -> bool:
        """Whether the project uses neither a word nor all its parts in camel case."""
        whole = word.lower()
        if whole in _ADDED_BY_LIGHTNING or self._has_word(whole, in_names=True):
            return False
        parts = _words_of(word) - {whole}
        return not parts or not all(self._has_word(part, in_names=True) for part in parts)

    def _used_near(self, word: str) -> list[str]:
        """The words in the project's strings that are one typo away from `word`."""
        near = sorted(it for it in self._raw_words if is_one_typo(it, word))
        long = [it for it in near if len(it) >= _SHORTEST_WORD]
        return [it for it in long if self._has_word(it, in_names=False)]

    @cached_property
    def _raw_words(self) -> set[str]:
        texts = [data.decode("latin-1") for data in self._prefilter.contents.values()]
        texts += [config.text for config in self._configs]
        return {word for text in texts for word in re.findall("[a-z]+", text.lower())}

    def _find_word(self, word: str, in_names: bool) -> bool:
        return any(word in _words_of(it) for it in self._texts(f"(?i:{word})(?![a-z])", in_names))

    def _find_text(self, text: str) -> bool:
        return text in self._texts(re.escape(text), in_names=False)

    def _texts(self, pattern: str, in_names: bool) -> Iterator[str]:
        """The strings, and maybe the identifiers, near the matches of a regex."""
        for source in self._prefilter.search(pattern):
            yield from _texts_in(source, pattern, in_names)
        for block in (it for config in self._configs for it in config.blocks_with(pattern)):
            yield from block.keys
            for key, node in block.entries.items():
                if not _REPEATS_A_MONITOR.search(key):
                    yield from (key, node.value)


def is_any_key(pattern: str) -> bool:
    """Whether nothing is known of a key but the suffix of its level."""
    return pattern in (HOLE, f"{HOLE}_step", f"{HOLE}_epoch")


def _texts_in(source: SourceFile, pattern: str, in_names: bool) -> Iterator[str]:
    nodes = source.nodes_near(pattern)
    repeats = {part for node in nodes for value in _repeats(node) for part in ast.walk(value)}
    yield from strings(node for node in nodes if node not in repeats)
    # `dict(loss=...)` makes a key of a keyword.
    yield from (last_name(it) for it in nodes if in_names or isinstance(it, ast.keyword))


def _repeats(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call) and last_name(node.func) in _TAKE_A_KEY_FIRST:
        return node.args[:1] or [word.value for word in node.keywords if word.arg == "key"]
    return [value for name, value in named_values(node) if _REPEATS_A_MONITOR.search(name)]


def _logged_near(names: list[str], before: str, word: str, after: str) -> list[str]:
    """The words that make one of `names` between `before` and `after`, and are close to `word`."""
    tail = LOADER_SUFFIX.sub("", after)
    shape = re.compile(f"{re.escape(before)}([A-Za-z]+){re.escape(tail)}")
    near = [it[1] for it in map(shape.fullmatch, names) if it and is_one_typo(it[1], word)]
    if len(word) >= _SHORTEST_WORD:
        return near
    return [it for it in near if len(it) != len(word) or sorted(it) == sorted(word)]


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def _words_of(text: str) -> set[str]:
    """The runs of letters in `text`, and their parts in camel case, all in lower case."""
    parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)
    return {word.lower() for word in (*_WORD.findall(text), *parts)}
