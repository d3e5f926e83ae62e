"""HL004: methods that look like hooks and never fire."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache

from hooklog._check import lightning
from hooklog._check.finding import Finding, Step
from hooklog._check.values import Function, Role
from hooklog._core.rule import Rule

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
_SUCCESSORS = {
    "on_epoch_start": "on_train_epoch_start",
    "on_epoch_end": "on_train_epoch_end",
    "on_batch_start": "on_train_batch_start",
    "on_batch_end": "on_train_batch_end",
    "training_step_end": "on_train_batch_end",
    "validation_step_end": "on_validation_batch_end",
    "test_step_end": "on_test_batch_end",
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
    "test_epoch_end": "on_test_epoch_end",
    "on_keyboard_interrupt": "on_exception",
    "on_pretrain_routine_start": "on_fit_start",
    "on_pretrain_routine_end": "on_fit_start",
}
_MIN_TYPO_LENGTH = 12


class Spelling:
    """Tells which hook a method's name is a regular misspelling of.

    Fuzzy matching is no use here: real code is full of helpers with names like hooks'.
    """

    def __init__(self, hooks: Collection[str]) -> None:
        self._hooks = hooks
        # Where two hooks have the same words, as in Lightning 1, the one with `on_` wins.
        ordered = sorted(hooks, key=lambda hook: (hook.startswith("on_"), hook))
        self._by_words = {_words(hook): hook for hook in ordered}
        self._by_gap = {
            gap: hook for hook in ordered if len(hook) >= _MIN_TYPO_LENGTH for gap in _gaps(hook)
        }
        self._lengths = {len(hook) + change for hook in hooks for change in (-1, 0, 1)}
        self.meant = lru_cache(maxsize=2**16)(self._meant)

    def _meant(self, name: str) -> str | None:
        if name in self._hooks or name.startswith("_") or name.endswith("_"):
            return None
        if hook := self._by_words.get(_words(name)):
            return hook
        if len(name) not in self._lengths or not name.replace("_", "").isalpha():
            return None
        # One letter is missing, added, wrong or swapped. A plural or a prefix is meant as such.
        found = next(filter(None, map(self._by_gap.get, _gaps(name))), None)
        return None if found is None or found in name else found


def _words(name: str) -> tuple[str, ...]:
    words = [_SYNONYMS.get(word, word) for word in name.split("_")]
    on_is_optional = words[-2:-1] == ["epoch"] or words[-1] == "step"
    return tuple(words[1:] if words[0] == "on" and on_is_optional else words)


def _gaps(name: str) -> list[str]:
    return [name, *(name[:index] + name[index + 1 :] for index in range(len(name)))]


@lru_cache(maxsize=32)
def spelling(hooks: tuple[str, ...]) -> Spelling:
    return Spelling(frozenset(hooks))


def suspects(rules: Mapping[str, Rule]) -> Callable[[str], object]:
    """A quick test that is true of every name that `diagnose` may object to."""
    meant, removed = spelling(tuple(rules)).meant, lightning.history()[1]
    return lambda name: name not in rules and (name in removed or meant(name))


def diagnose(name: str, role: Role, rules: Mapping[str, Rule]) -> tuple[str, str, bool] | None:
    """The message and the fix if a method of this name is a dead hook, and whether it raises."""
    if name in rules:
        return None
    own = role in (Role.OWN, Role.OWN_CALLBACK)
    ever, removed = lightning.history()
    was_hook = role is Role.MODULE or (role is Role.CALLBACK and lightning.calls(role, name))
    if name in removed and was_hook:
        refused = role is Role.MODULE and name in lightning.REFUSED
        effect = "Lightning refuses a module that has it" if refused else "it is never called"
        successor = _SUCCESSORS.get(name)
        fix = f"Move its code to `{successor}`." if successor else "Move its code to another hook."
        return f"`{name}` was removed in Lightning {removed[name]}: {effect}.", fix, refused
    if not own and name in ever and name not in removed:
        return None  # a hook of a later release
    meant = spelling(tuple(rules)).meant(name)
    if meant is None or not lightning.calls(role, meant):
        return None
    return f"`{name}` is not a hook, so it is never called.", f"Rename it to `{meant}`.", False


def dead_hooks(
    methods: Mapping[str, Function],
    role: Role,
    rules: Mapping[str, Rule],
    may_be_called: Callable[[str], bool],
) -> Iterator[Finding]:
    is_suspect = suspects(rules)
    for name, method in methods.items():
        found = diagnose(name, role, rules) if is_suspect(name) else None
        if found is None or name != method.name:
            continue
        message, fix, refused = found
        if not refused:
            if not all(map(_is_plain, method.decorators)) or may_be_called(name):
                continue
            # Beside the real hook, and logging nothing, a `train_step` is a method for others.
            helper = not name.startswith("on_") and name not in lightning.history()[1]
            if helper and fix.split("`")[1] in methods and ".log" not in _text(method):
                continue
        path = [Step(name, method.source, method.node)]
        yield Finding("HL004", message, fix, name, path, certain=refused)


def _is_plain(decorator: str) -> bool:
    return bool(re.search("(no_grad|inference_mode|rank_zero_only|override)$", decorator))


def _text(method: Function) -> str:
    return method.source.segment(method.node)


def mentions(name: str, family: Iterable[str], others: Iterable[str]) -> bool:
    """Whether code may call a method by this name. `family` is the code of its own classes."""
    word = re.escape(name)
    parts = name.split("_")
    tails = "|".join(re.escape("_".join(parts[index:])) for index in range(1, len(parts))) or word
    built = rf"""getattr\([^\n]*(?:\}}|["'])_(?:{tails})["']"""
    by_name = rf"""(?:getattr|hasattr|call\w*|_hook\w*)\([^()]{{0,200}}["']{word}["']"""
    quoted = rf"""(?<!log\()(?<!print\()["']{word}["']"""
    inside = re.compile(rf"(?<!super\(\))\.{word}\b|{quoted}|= *{word}\b|{built}")
    outside = re.compile(rf"(?<!super\(\))(?<!\bself)\.{word}\b|{by_name}")
    return any(map(inside.search, family)) or any(map(outside.search, others))
