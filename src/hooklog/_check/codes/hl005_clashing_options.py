"""HL005: one key with two sets of options in one hook."""

from collections.abc import Iterator

from hooklog._check.evaluator.values import COUNTER, HOLE, External, Value, is_constant
from hooklog._check.facts import BranchKind, Facts, LogCall, run_together
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import LIGHTNING

_MAX_RIVALS = 50  # earlier calls of one key that a call is compared with

# The options that Lightning compares, with their defaults.
_COMPARED = {
    "prog_bar": False,
    "logger": True,
    "reduce_fx": "mean",
    "enable_graph": False,
    "sync_dist": False,
    "rank_zero_only": False,
}
_Options = dict[str, Value]


def check(facts: Facts) -> Iterator[CheckFinding]:
    """The calls whose options differ from an earlier call's, or from their own at the next step."""
    for trace in facts.traces:
        earlier: dict[tuple[object, ...], list[tuple[LogCall, _Options]]] = {}
        for call in trace.calls:
            if call.framework is not LIGHTNING or not call.is_allowed or not call.may_raise:
                continue
            yield from _counter_as_option(call)
            # With several loaders, the suffix keeps calls that differ in this option apart.
            suffix = call.option("add_dataloader_idx")
            if is_constant(suffix) and _surely_has_its_key(call):
                options = _options(call, facts.distributed)
                rivals = earlier.setdefault((call.hook, call.key, suffix is False), [])
                yield from _clash(call, options, rivals[:_MAX_RIVALS])
                rivals.append((call, options))


def _counter_as_option(call: LogCall) -> Iterator[CheckFinding]:
    repeats = LIGHTNING.stage_of(call.hook) in ("train", "validate")
    if repeats and call.hook != "on_train_start" and call.option("prog_bar") is COUNTER:
        message = (
            f"log() gets a counter as `prog_bar` in `{call.hook}`, so its options change "
            "from call to call. The third argument is not a step."
        )
        fix = "Remove that argument: Lightning counts the steps itself."
        yield call.finding("HL005", message, fix, certain=False)


def _surely_has_its_key(call: LogCall) -> bool:
    may_be_empty = call.branches and call.branches[-1].kind is BranchKind.LIKELY
    return HOLE not in call.key and not (call.method.takes_dict and may_be_empty)


def _options(call: LogCall, distributed: bool) -> _Options:
    """The options that are known, as Lightning compares them."""
    options: _Options = call.levels._asdict() if call.levels else {}
    for name, default in _COMPARED.items():
        value = call.option(name)
        if name == "reduce_fx" and isinstance(value, str | External):
            value = LIGHTNING.reductions.canonical(getattr(value, "name", str(value)))
        if name == "sync_dist" and call.has_mixin:
            default = True
        elif name == "sync_dist" and not distributed:
            continue
        if is_constant(value):
            options[name] = default if value is None else value
    return options


def _clash(
    call: LogCall, mine: _Options, rivals: list[tuple[LogCall, _Options]]
) -> list[CheckFinding]:
    for rival, theirs in rivals:
        differ = [name for name in mine if theirs.get(name, mine[name]) != mine[name]]
        if differ and run_together(call.branches, rival.branches):
            here = ", ".join(f"{name}={mine[name]!r}" for name in differ)
            there = ", ".join(f"{name}={theirs[name]!r}" for name in differ)
            message = (
                f"`{call.key}` is logged twice in `{call.hook}` with different options: {here} "
                f"here, and {there} on line {rival.place.line}."
            )
            fix = "Log it once, give both calls the same options, or rename one key."
            return [call.finding("HL005", message, fix, certain=not rival.branches)]
    return []
