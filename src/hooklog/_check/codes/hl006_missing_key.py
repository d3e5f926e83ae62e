"""HL006: a monitored key that no call produces."""

import re
from collections.abc import Iterable

from hooklog._check.evaluator.values import HOLE
from hooklog._check.finding import Finding, Skip
from hooklog._check.keys import Key, Monitor
from hooklog._check.spelling import Vocabulary, is_one_typo, words_of
from hooklog._core.text import did_you_mean

_WORD = re.compile("[A-Za-z]+")
_ADDED_WORDS = {"step", "epoch", "dataloader", "idx"}  # these come from the framework
_SHORTEST_WORD = 4  # among shorter ones, one letter off is another metric: `map`, `mae`, `max`


def check(monitor: Monitor, vocabulary: Vocabulary) -> Finding | Skip | None:
    """The finding for a monitor, the reason why it cannot be judged, or None if it is sound."""
    found = monitor.keys.matching(monitor.key)
    if monitor.is_built_in or any(HOLE not in key.pattern for key in found):
        return None
    if not (found or monitor.unseen_code or monitor.tentative):
        return _finding(monitor, monitor.keys.names)
    meant = _with_other_separators(monitor, found, vocabulary) or _with_typo(
        monitor, found, vocabulary
    )
    if meant:
        return _finding(monitor, meant)
    return Skip("monitor", monitor.step.place, _why_unjudged(monitor, found))


def text(owner: str, key: str, names: Iterable[str], sure: bool = True) -> tuple[str, str]:
    """The message and the fix for a monitor whose key is none of `names`."""
    names = sorted(names)
    listed = f" The keys are {', '.join(f'`{name}`' for name in names[:10])}." if names else ""
    logs = "logs" if sure else "seems to log"
    hint = did_you_mean(key, names) or listed
    message = f"{owner} monitors `{key}`, which nothing {logs} where a monitor can see it.{hint}"
    return message, "Monitor a key that is logged, or log this one with on_epoch=True."


def _finding(monitor: Monitor, names: Iterable[str]) -> Finding:
    message, fix = text(monitor.owner, monitor.key, names)
    if monitor.key in monitor.keys.tracker_keys:
        fix = "Log it with self.log: no monitor sees a value that is given straight to a logger."
    return Finding("HL006", monitor.step.place, message, fix, monitor.hook, (monitor.step,))


def _with_other_separators(monitor: Monitor, found: list[Key], vocabulary: Vocabulary) -> list[str]:
    """The logged keys that differ only in separators or letter case, unless code may make both."""
    if monitor.unseen_code or any(re.search(f"[^{HOLE}]", _unforked(it.pattern)) for it in found):
        return []
    key = monitor.key
    near = [name for name in monitor.keys.names if _letters(name) == _letters(key)]
    return [] if near and found and any(map(vocabulary.has_text, _pieces(key))) else near


def _pieces(key: str) -> list[str]:
    """The strings from which code would put the key together, as `val/` or `/loss`."""
    joints = [match.start() for match in re.finditer(r"[\W_]", key)]
    return [key, *(key[: at + 1] for at in joints), *(key[at:] for at in joints)]


def _unforked(pattern: str) -> str:
    return pattern.removesuffix("_step").removesuffix("_epoch")


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def _with_typo(monitor: Monitor, found: list[Key], vocabulary: Vocabulary) -> list[str]:
    """The keys that the monitor is one typo away from, in a word that the project never uses.

    A computed key is still made of words that stand somewhere in the code or its configuration.
    """
    strange = [it for it in _WORD.finditer(monitor.key) if _is_strange(it[0], vocabulary)]
    if len(strange) != 1 or any(map(_builds_words, found)):
        return []
    word, (start, end) = strange[0][0], strange[0].span()
    before, after = monitor.key[:start], monitor.key[end:]
    near = _logged_near(monitor, before, word, after)
    if not near and (found or monitor.unseen_code):
        near = _long_words_near(word, vocabulary)
    return [before + it + after for it in near]


def _builds_words(key: Key) -> bool:
    return bool(re.search(f"[A-Za-z]{HOLE}|{HOLE}[A-Za-z]", key.pattern))


def _long_words_near(word: str, vocabulary: Vocabulary) -> list[str]:
    return [it for it in vocabulary.near(word.lower()) if len(it) >= _SHORTEST_WORD]


def _is_strange(word: str, vocabulary: Vocabulary) -> bool:
    whole = word.lower()
    parts = words_of(word) - {whole}
    if whole in _ADDED_WORDS or vocabulary.has(whole):
        return False
    return not parts or not all(map(vocabulary.has, parts))


def _logged_near(monitor: Monitor, before: str, word: str, after: str) -> list[str]:
    """The words that make a logged key between `before` and `after`, and are close to `word`."""
    tail = re.sub(monitor.keys.framework.monitors.suffix, "", after)
    shape = re.compile(f"{re.escape(before)}([A-Za-z]+){re.escape(tail)}")
    words = [match[1] for match in map(shape.fullmatch, monitor.keys.names) if match]
    short = len(word) < _SHORTEST_WORD
    # In a short word, a letter that is replaced may as well make another metric's name.
    words = [it for it in words if not short or len(it) != len(word) or sorted(it) == sorted(word)]
    return [it for it in words if is_one_typo(it, word)]


def _why_unjudged(monitor: Monitor, found: list[Key]) -> str:
    if monitor.unseen_code:
        return f"{monitor.unseen_code} may log `{monitor.key}`"
    if not found:
        return f"no call logs `{monitor.key}`, but this setting may be unused or overridden"
    if any(key.call for key in found):
        return f"`{monitor.key}` may be among the keys that are computed at run time"
    return f"the module is passed to code that was not read, which may log `{monitor.key}`"
