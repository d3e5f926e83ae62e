"""Judging a call to `log()` in full. The logbook's fast path skips this for a repeated call."""

from collections.abc import Iterable
from typing import Any, cast

from hooklog._core.errors import HookLogError
from hooklog._core.levels import NOWHERE, Levels
from hooklog._core.rule import Hook, hook_name
from hooklog._core.text import did_you_mean, plain, printable
from hooklog._core.validator import Validator
from hooklog._logbook.epoch import Epoch
from hooklog._logbook.errors import InvalidLogError, both_levels_off
from hooklog._logbook.exact import REDUCTIONS, Reduce
from hooklog._logbook.keys import Spec
from hooklog._logbook.values import as_number, check_name, check_value, check_weight, is_compiling


def admit(
    validator: Validator,
    epoch: Epoch,
    items: Iterable[tuple[str, object]],
    hook: Hook | None,
    on_step: bool | None,
    on_epoch: bool | None,
    reduce: Reduce,
    weight: object,
) -> dict[str, float]:
    """Add all of `items` to `epoch`, or raise. In warn mode, return the numbers refused."""
    levels, fault = validator._judge(hook, on_step, on_epoch)
    if fault is not None and levels != NOWHERE:
        validator._report(fault, f"It is logged with on_step={levels[0]}, on_epoch={levels[1]}.")
    compiling, site = is_compiling(), ""
    accepted = []
    refused: dict[str, float] = {}
    for name, value in items:
        try:
            if fault is not None and levels == NOWHERE:
                raise fault
            spec = _spec_of(name, hook_name(cast(Hook, hook)), levels, reduce)
            entry = check_value(name, value), check_weight(name, weight)
            if name not in epoch.series or epoch.series[name].spec != spec:
                site = site or ("compiled code" if compiling else validator._warn.call_site()[0])
                epoch.stage.keys.check(spec, site)
        except HookLogError as error:
            refused |= refuse(validator, error, name, value)
        else:
            accepted.append((spec, entry))
    for spec, entry in accepted:
        (epoch.add_on_device if compiling else epoch.add)(epoch.declare(spec, site), *entry)
    return refused


def refuse(validator: Validator, error: HookLogError, name: Any, value: object) -> dict[str, float]:
    """Raise `error`. In warn mode, return what can be saved of the call, for the summary."""
    number = as_number(value)
    if number is None:
        validator._report(error, "Nothing is logged.")
        return {}
    key = plain(name) if isinstance(name, str) and name.strip() else repr(name)
    validator._report(error, f"The value goes to the summary, as `{printable(key)}`.")
    return {key: float(number)}


def _spec_of(name: str, hook: str, levels: Levels, reduce: Reduce) -> Spec:
    name = check_name(name)
    if levels == NOWHERE:
        raise both_levels_off(name, hook)
    if not isinstance(reduce, str) or reduce not in REDUCTIONS:
        problem = f"reduce={reduce!r:.60} is unknown.{did_you_mean(str(reduce), REDUCTIONS)}"
        raise InvalidLogError(
            name, "reduce", f"{printable(problem)}\nPass one of {', '.join(REDUCTIONS)}."
        )
    return Spec(name, plain(hook), levels.on_step, levels.on_epoch, cast(Reduce, plain(reduce)))
