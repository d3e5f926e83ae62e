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
    all_in_view = not found and not monitor.unseen_code
    if all_in_view and (not monitor.tentative or _differs_in_separators(monitor)):
        return _finding(monitor, monitor.keys.names)
    if meant := _misspelling_of(monitor, found, vocabulary):
        return _finding(monitor, meant)
    return Skip("monitor", monitor.step.place, _why_unjudged(monitor, found))


def text(owner: str, key: str, names: Iterable[str], sure: bool = True) -> tuple[str, str]:
    """The message and the fix for a monitor whose key is none of `names`."""
    names = sorted(names)
    listed = f" The keys are {', '.join(f'`{name}`' for name in names[:10])}." if names else ""
    produces = "produces" if sure else "seems to produce"
    hint = did_you_mean(key, names) or listed
    message = f"{owner} monitors `{key}`, which no call {produces} for a monitor.{hint}"
    return message, "Monitor a key that is logged, or log this one with on_epoch=True."


def _finding(monitor: Monitor, names: Iterable[str]) -> Finding:
    message, fix = text(monitor.owner, monitor.key, names)
    if monitor.key in monitor.keys.tracker_keys:
        fix = "Log it with self.log: no monitor sees a value that is given straight to a logger."
    return Finding("HL006", monitor.step.place, message, fix, monitor.hook, (monitor.step,))


def _differs_in_separators(monitor: Monitor) -> bool:
    key, *names = (re.sub(r"[\W_]", "", it.lower()) for it in (monitor.key, *monitor.keys.names))
    return key in names


def _misspelling_of(monitor: Monitor, found: list[Key], vocabulary: Vocabulary) -> list[str]:
    """The keys that the monitor is one typo away from, in a word that the project never uses.

    A computed key is still made of words that stand somewhere in the code or its configuration.
    """
    if any(re.search(f"[A-Za-z]{HOLE}|{HOLE}[A-Za-z]", key.pattern) for key in found):
        return []  # the words are put together from parts
    strange = [it for it in _WORD.finditer(monitor.key) if _is_strange(it[0], vocabulary)]
    if len(strange) != 1:
        return []
    before, word, after = (
        monitor.key[: strange[0].start()],
        strange[0][0],
        monitor.key[strange[0].end() :],
    )
    near = _logged_near(monitor, before, word, after)
    if not near and (found or monitor.unseen_code):
        near = [it for it in vocabulary.near(word.lower()) if len(it) >= _SHORTEST_WORD]
    return [before + it + after for it in near]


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
    return f"code that is given the module, and is not followed, may log `{monitor.key}`"
