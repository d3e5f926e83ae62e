"""The one judge of monitors.

The checker, preflight, the dry run and the adapters differ only in how they learn who monitors
what, and what is logged where and when.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from hooklog._core.errors import HookLogError
from hooklog._core.text import did_you_mean, nearest, printable

Level = Literal["step", "epoch"]

_MAX_LISTED = 20


class MonitorError(HookLogError):
    """A callback or a setting decides on a key that it does not get, or in the wrong way.

    Args:
        watcher: The callback or the setting.
        key: The key that it monitors.
        known: The keys that it could get. The message names the nearest, or else lists them.
        why: The rest of the first sentence, such as "which this run never logs".
        fix: The way out.
        code: The code under which `hooklog check` reports this kind of fault.
        certain: Whether the run is sure to fail, or never to save. If not, a warning is due.
        verb: What the watcher does with the key.
    """

    def __init__(
        self,
        watcher: str,
        key: str,
        known: Iterable[str],
        why: str,
        fix: str = "Monitor a key that is logged, or log this one.",
        *,
        code: str = "HL006",
        certain: bool = True,
        verb: str = "monitors",
    ) -> None:
        keys = sorted(known)
        self.key, self.near = key, nearest(key, keys)
        self.code, self.certain = code, certain
        hint = did_you_mean(key, keys)
        if keys and not hint:
            hint = f" The keys are {', '.join(keys[:_MAX_LISTED])}."
        problem = printable(f"{watcher} {verb} `{key}`, {why}.{hint}")
        super().__init__(f"{problem}\n{printable(fix)}")


class Moment(IntEnum):
    """What has just ended. Where several end together, they do so in this order."""

    STEP = 0
    VALIDATION = 1
    EPOCH = 2


class Obstacle(NamedTuple):
    """What keeps a key from a monitor.

    Attributes:
        why: The clause that follows the key in a message, as "which only validation logs".
        fix: The way out, as a sentence.
        certain: Whether it is sure to.
    """

    why: str
    fix: str
    certain: bool = True


@dataclass(frozen=True)
class Watch:
    """A monitor: a part of a run that decides on the value of a key. None means any, or unknown.

    Attributes:
        watcher: Its name in messages, as "EarlyStopping".
        key: The key.
        mode: `"min"` or `"max"`. Any other value, such as Keras's `"auto"`, counts as unknown.
        stage: The only stage whose values it gets.
        level: The only level whose values it gets.
        each_epoch: Whether it means a whole epoch's value, though it gets step values too.
        due: When it first needs the key: after how many epochs, and at which moment.
        strict: Whether it raises, or never saves, without its key.
        verb: What it does with the key, in messages.
    """

    watcher: str
    key: str
    mode: object = None
    stage: str | None = None
    level: Level | None = None
    each_epoch: bool = False
    due: tuple[float, Moment] | None = None
    strict: bool = True
    verb: str = "monitors"


@dataclass(frozen=True)
class Logged:
    """A key that a run logs, under the name that a monitor must use. None means any, or unknown.

    Attributes:
        key: The key.
        stage: The stage that logs it.
        level: The level of its values.
        source: The hook or method that logs it, for messages.
        comes: When monitors first get it: after how many epochs, and at which moment.
        conditional: Whether it is logged only under a condition.
        obstacle: What keeps it from the monitor, if that is particular to the framework.
    """

    key: str
    stage: str | None = None
    level: Level | None = None
    source: str = ""
    comes: tuple[float, Moment] | None = None
    conditional: bool = False
    obstacle: Obstacle | None = None


class Verdict(NamedTuple):
    """What `judge_monitor` says of a monitor.

    Attributes:
        fed_by: The logged key that reaches it, if one does.
        faults: Its faults. Raise or report one that is `certain`, and warn of any other.
    """

    fed_by: Logged | None
    faults: list[MonitorError]


NOT_LOGGED = Obstacle(
    "which nothing logs where a monitor can see it",
    "Monitor a key that is logged, or log this one with on_epoch=True.",
)


def judge_monitor(
    watch: Watch,
    logged: Iterable[Logged],
    others: Sequence[Watch] = (),
    absent: Obstacle = NOT_LOGGED,
) -> Verdict:
    """Hold a monitor against what a run logs, and against the run's other monitors.

    Args:
        watch: The monitor.
        logged: All that is known to be logged. A key may come several times, in different ways.
        others: The monitors of the run, in their order. If `watch` is among them, only those
            before it count, so that two with opposite modes give one fault.
        absent: What to say if the key is not in `logged`.

    Returns:
        The key that feeds the monitor, and its faults: HL006 if the key may not reach it, HL007
        if it takes the last batch for an epoch, and HL013 if another has the opposite mode.
    """
    logged = list(logged)
    namesakes = [it for it in logged if it.key == watch.key]
    arriving = [it for it in namesakes if _obstacle(watch, it) is None]
    if arriving:
        faults = _weaknesses(watch, arriving)
    elif namesakes:
        # The one that comes nearest to arriving says best what to change.
        found = [(it, obstacle) for it in namesakes if (obstacle := _obstacle(watch, it))]
        _, obstacle = min(found, key=lambda pair: (pair[1].certain, not _in_stage(watch, pair[0])))
        faults = [_fault(watch, obstacle)]
    else:
        faults = [_missing(watch, logged, absent)]
    faults += _opposite_modes(watch, others)
    return Verdict(arriving[0] if arriving else None, faults)


def _fault(
    watch: Watch, obstacle: Obstacle, known: Iterable[str] = (), code: str = "HL006"
) -> MonitorError:
    why, fix, certain = obstacle
    certain = certain and watch.strict
    return MonitorError(
        watch.watcher, watch.key, known, why, fix, code=code, certain=certain, verb=watch.verb
    )


def _in_stage(watch: Watch, logged: Logged) -> bool:
    return watch.stage is None or logged.stage in (None, watch.stage)


def _obstacle(watch: Watch, logged: Logged) -> Obstacle | None:
    """What keeps a logged key from the monitor, if anything does."""
    logs = f"which {logged.source} logs" if logged.source else "which is logged"
    if not _in_stage(watch, logged):
        fix = f"Pass stage={logged.stage!r} to monitor()."
        return Obstacle(f"{logs} in stage `{logged.stage}`", fix)
    if (watch.level, logged.level) == ("epoch", "step"):
        return Obstacle(f"{logs} for each step only", "Log it with on_epoch=True.")
    if (watch.level, logged.level) == ("step", "epoch"):
        fix = "Let it decide when an epoch ends, or log the key with on_step=True."
        return Obstacle(f"{logs} for each epoch only, but it decides after a step", fix)
    if logged.obstacle and logged.obstacle.certain:
        return logged.obstacle
    if watch.due and logged.comes and watch.due < logged.comes:
        return _too_late(logged.comes[1])
    return logged.obstacle


def _too_late(moment: Moment) -> Obstacle:
    if moment is Moment.VALIDATION:
        return Obstacle(
            "which only validation logs, but it decides before the first validation that does",
            "Validate more often, or let it decide less often (a scheduler's `frequency`).",
        )
    if moment is Moment.EPOCH:
        return Obstacle(
            "which comes when a training epoch ends, but it decides before the key's first epoch "
            "has ended",
            "Log it from the first epoch on, and let the monitor decide when an epoch ends.",
        )
    return Obstacle("but it decides before the first step that logs it", "Log it in each step.")


def _missing(watch: Watch, logged: list[Logged], absent: Obstacle) -> MonitorError:
    """The fault of a monitor whose key is not logged at all."""
    known = {it.key for it in logged if _obstacle(watch, it) is None}
    forked = f"{watch.key}_{watch.level}"
    if watch.level and forked in known:
        why = f"which is logged at both levels, so its key here is `{forked}`"
        return _fault(watch, Obstacle(why, f"Use `{forked}`.", absent.certain))
    return _fault(watch, absent, known)


def _weaknesses(watch: Watch, arriving: list[Logged]) -> list[MonitorError]:
    """The faults of a monitor whose key does reach it."""
    if watch.each_epoch and all(it.level == "step" for it in arriving):
        why = (
            "which is logged for each step only: it decides once an epoch, and sees the last "
            "batch, not the mean"
        )
        fix = f"Log it with on_epoch=True, and use `{watch.key.removesuffix('_step')}_epoch`."
        return [_fault(watch, Obstacle(why, fix, certain=False), code="HL007")]
    if watch.strict and all(it.conditional for it in arriving):
        why = f"which {arriving[0].source or 'the run'} logs only under a condition"
        fix = "Log it in each epoch, or make sure that the condition holds in each."
        return [_fault(watch, Obstacle(why, fix, certain=False))]
    return []


def _opposite_modes(watch: Watch, others: Sequence[Watch]) -> list[MonitorError]:
    for other in others:
        if other is watch:
            break
        is_same_key = (other.key, other.stage) == (watch.key, watch.stage)
        if is_same_key and (watch.mode, other.mode) in (("min", "max"), ("max", "min")):
            why = (
                f"with mode={watch.mode!r}, and {other.watcher} with mode={other.mode!r}: one of "
                "them takes the worst value for the best"
            )
            fix = "Give both the same mode: 'min' for a loss, and 'max' for a score."
            return [_fault(watch, Obstacle(why, fix, certain=False), code="HL013")]
    return []
