"""Telling a misspelt name from a different one.

Fuzzy matching is no use here: real code is full of helpers with names like hooks', and of keys
that differ in one word.
"""

import re
from functools import lru_cache
from typing import Protocol

_SYNONYMS = {
    **dict.fromkeys(("val", "valid", "validate", "validating"), "validation"),
    **dict.fromkeys(("begin", "started"), "start"),
    **dict.fromkeys(("ended", "ends", "finish"), "end"),
    "training": "train",
    "testing": "test",
    "prediction": "predict",
    "optimizers": "optimizer",
    "optimisers": "optimizer",
}


class Vocabulary(Protocol):
    """The words that a project's code and configuration use, apart from its monitors."""

    def has(self, word: str) -> bool:
        """Whether a name or a string has this lower-case word."""

    def has_text(self, text: str) -> bool:
        """Whether there is this very string, or an f-string with this part."""

    def near(self, word: str) -> list[str]:
        """The words in strings that are one typo away."""


class HookSpelling:
    """Tells which hook a name is a regular misspelling of. Short names allow no typo."""

    def __init__(self, hooks: tuple[str, ...], shortest_typo: int) -> None:
        self._hooks = frozenset(hooks)
        # Where two hooks have the same words, as in Lightning 1, the one with `on_` wins.
        ordered = sorted(hooks, key=lambda hook: (hook.startswith("on_"), hook))
        self._by_words = {_hook_words(hook): hook for hook in ordered}
        long = [hook for hook in ordered if len(hook) >= shortest_typo]
        self._by_variant = {variant: hook for hook in long for variant in _variants(hook)}
        self.meant = lru_cache(maxsize=2**16)(self._meant)

    def _meant(self, name: str) -> str | None:
        if name in self._hooks or name.startswith("_") or name.endswith("_"):
            return None
        if hook := self._by_words.get(_hook_words(name)):
            return hook
        if len(name) > 100 or not name.replace("_", "").isalpha():
            return None
        found = next(filter(None, map(self._by_variant.get, _variants(name))), None)
        return None if found is None or found in name else found  # a plural or a prefix is meant


hook_spelling = lru_cache(maxsize=32)(HookSpelling)


def is_one_typo(a: str, b: str) -> bool:
    """Whether two words differ in one letter that is missing, added, wrong or moved."""
    return a != b and abs(len(a) - len(b)) < 2 and not {*_variants(a)}.isdisjoint(_variants(b))


def words_of(text: str) -> set[str]:
    """The runs of letters in `text`, and their parts in camel case, all in lower case."""
    parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)
    return {word.lower() for word in (*re.findall("[A-Za-z]+", text), *parts)}


def _hook_words(name: str) -> tuple[str, ...]:
    words = [_SYNONYMS.get(word, word) for word in name.split("_")]
    on_is_optional = words[-2:-1] == ["epoch"] or words[-1] == "step"
    return tuple(words[1:] if words[0] == "on" and on_is_optional else words)


def _variants(name: str) -> list[str]:
    """The name, and the name without each one of its letters."""
    return [name, *(name[:index] + name[index + 1 :] for index in range(len(name)))]
