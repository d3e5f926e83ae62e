"""The keys that Lightning's monitors can see, and whether a monitored key is among them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from hooklog._check import lightning
from hooklog._check.trace import LogCall, Trace
from hooklog._check.values import COUNTER, HOLE, matches
from hooklog._check.verdicts import levels
from hooklog._core.levels import Levels, key_names
from hooklog._core.text import did_you_mean

SUFFIX = re.compile(r"/dataloader_idx_(\d{1,9})$")


class Key(NamedTuple):
    """A name that may reach `callback_metrics`, before any loader's suffix."""

    pattern: str
    call: LogCall | None = None
    last_batch: bool = False  # it never holds more than the last batch's value

    @property
    def stage(self) -> str | None:
        return lightning.stage_of(self.call.hook) if self.call else None


@dataclass
class Keys:
    """All that some classes may log."""

    keys: list[Key]

    @classmethod
    def of(cls, traces: Iterable[Trace], until_unknown: bool = False) -> "Keys":
        """With `until_unknown`, it stops where any key at all has become possible."""
        keys: list[Key] = []
        for trace in traces:
            keys += map(Key, trace.loose_keys)
            for call in trace.calls:
                keys += _keys_of(call, trace)
            if until_unknown and HOLE in trace.loose_keys:
                break
        return cls(keys)

    def matching(self, monitor: str) -> list[Key]:
        """The keys of a fit that can be `monitor`, if there are as many loaders as it needs."""
        names = {monitor, SUFFIX.sub("", monitor)}
        return [
            key
            for key in self.keys
            if key.stage not in ("test", "predict")
            and any(matches(key.pattern, name) for name in names)
        ]

    @property
    def names(self) -> list[str]:
        keys = [key for key in self.keys if key.stage not in ("test", "predict")]
        return sorted({key.pattern for key in keys if HOLE not in key.pattern})


def _keys_of(call: LogCall, trace: Trace) -> list[Key]:
    rule = trace.rules.get(call.hook or "")
    step, epoch = levels(call, rule) if rule and rule.allowed_on_step else (None, None)
    if type(step) is not bool or type(epoch) is not bool:
        return [
            Key(name or "", call) for name in (call.key, *key_names(call.key, Levels(True, True)))
        ]
    step_key, epoch_key = key_names(call.key, Levels(step, epoch))
    keys = [Key(name, call) for name in {call.key, epoch_key}] if epoch_key else []
    # The step values of an evaluation go to the loggers only.
    if step_key and lightning.stage_of(call.hook) not in ("validate", "test"):
        keys.append(Key(step_key, call, last_batch=not _counts(call)))
    return keys


def _counts(call: LogCall) -> bool:
    """Whether the value is a step's number, which a monitor follows to keep the latest."""
    named = re.fullmatch(r"(.*[_/])?(steps?|epochs?|iter\w*|samples|tokens)", call.key)
    return call.option("value") is COUNTER or (named is not None and "loss" not in call.key)


def is_built_in(monitor: str) -> bool:
    """Lightning itself makes these: counters, learning rates and throughput."""
    return monitor in ("epoch", "step") or bool(re.match(r"lr[-/]|.*_per_sec$", monitor))


def not_logged(who: str, monitor: str, names: Iterable[str]) -> tuple[str, str]:
    """The message and the fix of HL006."""
    names = sorted(names)
    listed = f" The keys are {', '.join(f'`{name}`' for name in names[:10])}." if names else ""
    hint = did_you_mean(monitor, names) or listed
    message = f"{who} monitors `{monitor}`, which no call produces for a monitor.{hint}"
    return message, "Monitor a key that is logged, or log this one with on_epoch=True."


def last_batch_only(who: str, monitor: str) -> tuple[str, str]:
    """The message and the fix of HL007."""
    return (
        f"{who} decides once an epoch on `{monitor}`, which is logged for each step only: it "
        "sees the last batch, not the mean.",
        f"Log it with on_epoch=True, and monitor `{monitor.removesuffix('_step')}_epoch`.",
    )
