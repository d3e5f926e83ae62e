"""HL005: one key with two sets of options in one hook."""

from collections.abc import Iterator

from hooklog._check.codes.calls import finding, may_raise
from hooklog._check.evaluator.values import COUNTER, HOLE, External, Value, is_constant
from hooklog._check.facts import BranchKind, Facts, LogCall
from hooklog._check.finding import Finding

_MAX_RIVALS = 50  # earlier calls of one key that a call is compared with

_Options = dict[str, Value]


def check(facts: Facts) -> Iterator[Finding]:
    """The calls whose options differ from an earlier call's, or from their own at the next step."""
    for trace in facts.traces:
        earlier: dict[tuple[object, ...], list[tuple[LogCall, _Options]]] = {}
        for call in filter(_is_compared, trace.calls):
            yield from _counter_as_option(call)
            # With several loaders, the suffix keeps calls that differ in this option apart.
            suffix = call.option(call.framework.suffix_option)
            if is_constant(suffix) and _has_a_known_key(call):
                options = _options(call, facts.distributed)
                rivals = earlier.setdefault((call.hook, call.key, suffix is False), [])
                yield from _clash(call, options, rivals[:_MAX_RIVALS])
                rivals.append((call, options))


def _is_compared(call: LogCall) -> bool:
    is_sound = bool(call.verdicts) and not call.fault
    return bool(call.framework.compared_options) and is_sound and may_raise(call)


def _has_a_known_key(call: LogCall) -> bool:
    may_lack_it = call.branches and call.branches[-1].kind is BranchKind.LIKELY
    return HOLE not in call.key and not (call.method.takes_dict and may_lack_it)


def _counter_as_option(call: LogCall) -> Iterator[Finding]:
    framework = call.framework
    third = framework.log["log"].positional[2]
    repeats = framework.stage_of(call.hook) in ("train", "validate")
    if repeats and call.hook not in framework.runs_once and call.option(third) is COUNTER:
        yield finding(
            "HL005",
            f"log() gets a counter as `{third}` in `{call.hook}`, so its options change from "
            "call to call. The third argument is not a step.",
            f"Remove that argument: {framework.title} counts the steps itself.",
            call,
            certain=False,
        )


def _options(call: LogCall, distributed: bool) -> _Options:
    """The options that are known, as the framework compares them."""
    options: _Options = call.levels._asdict() if call.levels else {}
    reductions = call.framework.reductions
    for name, default in call.framework.compared_options.items():
        value = call.option(name)
        if name == reductions.option and isinstance(value, str | External):
            value = reductions.canonical(getattr(value, "name", str(value)))
        if name == call.framework.sync_option and call.has_mixin:
            default = True
        elif name == call.framework.sync_option and not distributed:
            continue
        if is_constant(value):
            options[name] = default if value is None else value
    return options


def _clash(call: LogCall, mine: _Options, rivals: list[tuple[LogCall, _Options]]) -> list[Finding]:
    for rival, theirs in rivals:
        differ = [name for name in mine if theirs.get(name, mine[name]) != mine[name]]
        a, b = set(call.branches), set(rival.branches)
        if differ and (a <= b or b <= a):
            here = ", ".join(f"{name}={mine[name]!r}" for name in differ)
            there = ", ".join(f"{name}={theirs[name]!r}" for name in differ)
            message = (
                f"`{call.key}` is logged twice in `{call.hook}` with different options: {here} "
                f"here, and {there} on line {rival.place.line}."
            )
            fix = "Log it once, give both calls the same options, or rename one key."
            return [finding("HL005", message, fix, call, certain=not rival.branches)]
    return []
