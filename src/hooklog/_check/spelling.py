"""Telling a misspelt name from a different one.

Fuzzy matching is no use here: real code is full of helpers with names like hooks', and of keys
that differ in one word.
"""

from functools import lru_cache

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


@lru_cache(maxsize=32)
def _by_words(hooks: tuple[str, ...]) -> dict[tuple[str, ...], str]:
    # Where two hooks have the same words, as in Lightning 1, the one with `on_` wins.
    return {_hook_words(it): it for it in sorted(hooks, key=lambda hook: hook.startswith("on_"))}


def hook_meant_by(name: str, hooks: tuple[str, ...], shortest: int) -> str | None:
    """The hook that `name` is a regular misspelling of. One below `shortest` allows no typo."""
    if name.startswith("_") or name.endswith("_"):
        return None
    if hook := _by_words(hooks).get(_hook_words(name)):
        return hook
    # A digit, a plural or a prefix is meant.
    long = [it for it in hooks if len(it) >= shortest and it not in name]
    is_words = name.replace("_", "").isalpha()
    return next((it for it in long if is_words and is_one_typo(name, it)), None)


def is_one_typo(a: str, b: str) -> bool:
    """Whether two words differ in one letter that is missing, added, wrong or moved."""
    is_near = a != b and abs(len(a) - len(b)) < 2 and len({*a} ^ {*b}) < 3
    return is_near and not {*_variants(a)}.isdisjoint(_variants(b))


def _hook_words(name: str) -> tuple[str, ...]:
    words = [_SYNONYMS.get(word, word) for word in name.split("_")]
    on_is_optional = words[-2:-1] == ["epoch"] or words[-1] == "step"
    return tuple(words[1:] if words[0] == "on" and on_is_optional else words)


def _variants(name: str) -> list[str]:
    """The name, and the name without each one of its letters."""
    return [name, *(name[:index] + name[index + 1 :] for index in range(len(name)))]
