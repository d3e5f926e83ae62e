"""The faults of log calls: HL001, HL002, HL003, HL005 and HL008."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hooklog._check import lightning
from hooklog._check.finding import Finding
from hooklog._check.flow import Doubt
from hooklog._check.trace import LogCall, Trace
from hooklog._check.values import COUNTER, HOLE, UNKNOWN, External, Role, Value, is_constant
from hooklog._core.errors import HookLogError, LevelNotAllowedError, LoggingForbiddenError
from hooklog._core.rule import Rule

_MAX_RIVALS = 50  # earlier calls of one key that a call is compared with


def call_faults(traces: Sequence[Trace], *, distributed: bool = True) -> Iterator[Finding]:
    faults = []
    legal = set()
    for trace in traces:
        calls = [call for call in trace.calls if call.hook in trace.rules]
        for call in calls:
            fault = _level_fault(call, trace)
            if fault is None:
                legal.add(call.path[-1].node)
            else:
                faults.append((call, fault))
        calls = [call for call in calls if not _level_fault(call, trace) and _may_raise(call)]
        if trace.role in (Role.MODULE, Role.CALLBACK):
            yield from _clashes(calls, trace, distributed)
            yield from _lone_syncs(calls) if distributed else ()
    for call, fault in faults:
        # A condition in a helper may be just what keeps this hook away from the call.
        shared = call.path[-1].node in legal or any(s.name == "forward" for s in call.path)
        if _may_raise(call) and not (shared and call.doubt is Doubt.IN_HELPER):
            yield fault


def levels(call: LogCall, rule: Rule) -> tuple[Value, Value]:
    """`on_step` and `on_epoch` after the hook's defaults: bools, or UNKNOWN."""
    step, epoch = rule.fill(call.option("on_step"), call.option("on_epoch"))
    return _as_bool(step), _as_bool(epoch)


def _as_bool(value: Value) -> Value:
    return bool(value) if is_constant(value) and value in (True, False) else UNKNOWN


def _may_raise(call: LogCall) -> bool:
    return call.doubt is None or call.doubt < Doubt.IN_LOG


def _finding(code: str, message: str, fix: str, call: LogCall, certain: bool = True) -> Finding:
    return Finding(code, message, fix, call.hook, call.path, certain and not call.branches)


def _from_error(code: str, error: HookLogError, call: LogCall) -> Finding:
    message, _, fix = str(error).partition("\n")
    return _finding(code, message, fix, call)


def _level_fault(call: LogCall, trace: Trace) -> Finding | None:
    hook = str(call.hook)
    rule = trace.rules[hook]
    if trace.role is Role.DATA:
        error = LoggingForbiddenError(hook, "a data module cannot log", "on_train_start")
        return _from_error("HL001", error, call)
    if not rule.allowed_on_step:
        return _from_error("HL001", LoggingForbiddenError(hook, rule.reason, rule.instead), call)
    for option, allowed in (("on_step", rule.allowed_on_step), ("on_epoch", rule.allowed_on_epoch)):
        value = call.option(option)
        if value is not None and is_constant(value) and value not in allowed:
            value = bool(value) if value in (True, False) else value
            return _from_error("HL002", LevelNotAllowedError(hook, option, value, allowed), call)
    if levels(call, rule) != (False, False):
        return None
    left_out = [option for option in ("on_step", "on_epoch") if call.option(option) is None]
    why = f" (`{left_out[0]}` is False by default in this hook)" if left_out else ""
    choices = {"on_epoch": rule.allowed_on_epoch, "on_step": rule.allowed_on_step}
    ways = [f"{option}=True" for option in left_out or choices if True in choices[option]]
    return _finding(
        "HL003",
        f"log() has both levels off in `{hook}`{why}, so the value goes nowhere.",
        f"Pass {' or '.join(ways)}." if ways else "Turn a level on, or remove the call.",
        call,
    )


def _options(call: LogCall, rule: Rule) -> dict[str, Any]:
    """The options that are known, as Lightning compares them."""
    options = {}
    for name, default in lightning.COMPARED.items():
        value = call.option(name)
        if name == "reduce_fx" and isinstance(value, External):
            value = value.name.removeprefix("torch.") if value.name.startswith("torch.") else value
        if name == "reduce_fx" and isinstance(value, str):
            value = value.lower().replace("avg", "mean")
        options[name] = default if value is None else value
    options["on_step"], options["on_epoch"] = levels(call, rule)
    return {name: value for name, value in options.items() if is_constant(value)}


def _clashes(calls: Iterable[LogCall], trace: Trace, distributed: bool) -> Iterator[Finding]:
    seen: dict[tuple[object, ...], list[tuple[LogCall, dict[str, Any]]]] = {}
    for call in calls:
        hook = str(call.hook)
        repeats = lightning.stage_of(hook) in ("train", "validate") and hook != "on_train_start"
        if repeats and call.option("prog_bar") is COUNTER:
            yield _finding(
                "HL005",
                f"log() gets a counter as `prog_bar` in `{hook}`, so its options change from call "
                "to call. The third argument is not a step.",
                "Remove that argument: Lightning counts the steps itself.",
                call,
                certain=False,
            )
        # With several loaders, the suffix keeps calls that differ in this option apart.
        suffix = call.option("add_dataloader_idx")
        if HOLE in call.key or not is_constant(suffix) or _may_lack_its_key(call):
            continue
        options = _options(call, trace.rules[hook])
        if not distributed:
            options.pop("sync_dist", None)
        rivals = seen.setdefault((call.path[0], hook, call.key, suffix is False), [])
        for rival, others in rivals[:_MAX_RIVALS]:
            differ = [name for name in options if others.get(name, options[name]) != options[name]]
            mine, theirs = set(call.branches), set(rival.branches)
            if differ and (mine <= theirs or theirs <= mine):
                here = ", ".join(f"{name}={options[name]!r}" for name in differ)
                there = ", ".join(f"{name}={others[name]!r}" for name in differ)
                first = rival.path[-1]
                yield _finding(
                    "HL005",
                    f"`{call.key}` is logged twice in `{hook}` with different options: {here} "
                    f"here, and {there} on line {first.source.place(first.node).line}.",
                    "Log it once, give both calls the same options, or rename one key.",
                    call,
                    certain=not rival.branches,
                )
                break
        rivals.append((call, options))


def _may_lack_its_key(call: LogCall) -> bool:
    last = call.branches[-1].doubt if call.branches else None
    return call.path[-1].name == "log_dict" and last is Doubt.SLIGHT


def _lone_syncs(calls: Iterable[LogCall]) -> Iterator[Finding]:
    arms: dict[tuple[object, ...], list[tuple[LogCall, frozenset[object]]]] = {}
    for call in calls:
        if call.option("sync_dist") is True and call.option("rank_zero_only") in (None, False):
            ranks = frozenset(branch for branch in call.branches if branch.some_ranks)
            arms.setdefault((call.path[0], call.key), []).append((call, ranks))
    for found in arms.values():
        # If the other arm logs the key too, all ranks take part.
        if len({ranks for _, ranks in found}) == 1 and found[0][1]:
            for call, _ in found:
                yield _finding(
                    "HL008",
                    f"log(sync_dist=True) in `{call.hook}` is reached by some ranks only, which "
                    "then wait for the others for ever.",
                    "Log it on all ranks, or pass rank_zero_only=True in place of sync_dist=True.",
                    call,
                )
