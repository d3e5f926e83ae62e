"""HL003: both levels off."""

from collections.abc import Iterator

from hooklog._check.codes.calls import report
from hooklog._check.facts import Facts, LogCall
from hooklog._check.finding import Finding, Skip
from hooklog._core.levels import NOWHERE


def check(facts: Facts) -> Iterator[Finding | Skip]:
    """The calls that the validator lets through with neither level on."""
    for call in facts.calls:
        if call.levels == NOWHERE:
            yield from report("HL003", _text(call), call, facts)


def _text(call: LogCall) -> tuple[str, str]:
    assert call.validator is not None
    left_out = [option for option in ("on_step", "on_epoch") if call.option(option) is None]
    why = f" (`{left_out[0]}` is False by default in this hook)" if left_out else ""
    ways = [
        f"{option}=True"
        for option in left_out or ("on_epoch", "on_step")
        if call.validator.judge(call.hook, **{option: True}, stage=call.stage)[1] is None
    ]
    return (
        f"log() has both levels off in `{call.hook}`{why}, so the value goes nowhere.",
        f"Pass {' or '.join(ways)}." if ways else "Turn a level on, or remove the call.",
    )
