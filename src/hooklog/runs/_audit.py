"""Finds the faults in a set of optimizers that torch and Keras accept in silence."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

from hooklog._core.text import did_you_mean, printable
from hooklog.runs._closeness import find_pattern
from hooklog.runs._errors import OptimizerError
from hooklog.runs._models import Parameter, parameters_of, shape_of
from hooklog.runs._optimizers import Optimizer, view_optimizers
from hooklog.runs._table import OptimizerTable, Slot, table_or_default
from hooklog.runs._values import local_shard

Kind = Literal[
    "no_optimizer",
    "two_optimizers",
    "missing_slot",
    "misshapen_slot",
    "step_count",
    "weight_decay",
    "unchecked",
    "expected_steps",
    "expected_decay",
    "expected_lr",
]


@dataclass(frozen=True)
class Finding:
    """`parameter` is the model's name for it, or None if the finding is about a whole optimizer."""

    kind: Kind
    parameter: str | None
    message: str

    def __str__(self) -> str:
        return printable(f"{self.kind}: {self.message}")


def audit_optimizers(
    model: Any,
    optimizers: Any,
    *,
    table: OptimizerTable | None = None,
    ignore: Iterable[str] = (),
    steps: int | None = None,
    decay: bool = False,
    lr: float | Mapping[str, float] | None = None,
) -> list[Finding]:
    """What is wrong with the optimizers of `model`, less the kinds in `ignore`. It changes nothing.

    The last three are expectations: the number of `steps` taken, that all weights `decay`, and the
    learning rate, as one number or as numbers by pattern of parameter names.
    """
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    for kind in ignored.difference(kinds := get_args(Kind)):
        hint = did_you_mean(str(kind), kinds) or f" The kinds: {', '.join(kinds)}."
        raise OptimizerError(f"there is no kind of finding `{kind}`.{hint}", kind)
    rates = lr if isinstance(lr, Mapping) else {} if lr is None else {"*": lr}
    if not all(isinstance(key, str) and isinstance(rate, Real) for key, rate in rates.items()):
        raise OptimizerError(f"lr={lr!r:.100} is no rate. Pass a number, or numbers by pattern.")
    slots = table_or_default(table)
    known = parameters_of(model)
    views = view_optimizers(optimizers, known)
    findings = list(_coverage(known.values(), views))
    for view in views:
        findings += _slots(view, slots.get(view.name))
        findings += _steps(view, slots.get(view.name, {}), steps)
        findings += _decay(view, decay)
    findings += _rates(views, rates)
    return [finding for finding in dict.fromkeys(findings) if finding.kind not in ignored]


def describe_optimizers(model: Any, optimizers: Any) -> str:
    """A summary to read: each group's learning rate, decay and parameters."""
    known = parameters_of(model)
    lines, held = [], set()

    def listed(parameters: Iterable[Parameter]) -> Iterator[str]:
        for each in parameters:
            held.add(each.name)
            yield f"    {each.name} {shape_of(each.value)}{'' if each.trainable else ' frozen'}"

    for view in view_optimizers(optimizers, known):
        lines.append(view.name)
        for number, group in enumerate(view.groups):
            size = sum(math.prod(shape_of(each.value)) for each in group.parameters)
            rate = "not set" if group.lr is None else f"{group.lr:g}"
            lines.append(f"  group {number}: lr {rate}, decay {group.decay:g}, {size:,} elements")
            lines += listed(group.parameters)
    if left := [each for each in known.values() if each.trainable and each.name not in held]:
        lines += ["In no optimizer", *listed(left)]
    return "\n".join(map(printable, lines))


def _about(kind: Kind, parameter: Parameter, text: str) -> Finding:
    return Finding(kind, parameter.name, f"`{printable(parameter.name)}` {text}")


def _coverage(parameters: Iterable[Parameter], views: list[Optimizer]) -> Iterator[Finding]:
    owners = defaultdict(list)
    for view in views:
        for parameter, _ in view.members():
            owners[parameter.name].append(view)
    for parameter in filter(lambda each: each.trainable, parameters):
        found = owners[parameter.name]
        if not found:
            text = "is trainable, but in no optimizer. Add it to one, or freeze it."
            yield _about("no_optimizer", parameter, text)
        elif len(found) > 1 and all(view.built for view in found):
            names = " and by ".join(view.name for view in found)
            yield _about("two_optimizers", parameter, f"is updated by {names}. Keep it in one.")
        elif len(found) > 1:
            text = "Of several Keras optimizers, one is not built, so its variables are unknown."
            yield Finding("unchecked", None, f"{text} Call its build(variables) first.")


def _slots(view: Optimizer, slots: Mapping[str, Slot] | None) -> Iterator[Finding]:
    if slots is None:
        text = f"{view.name} is not in the table, so its slots are unchecked."
        yield Finding("unchecked", None, f"{text} Register it in an OptimizerTable.")
        return
    # torch makes its state in the first step, and Keras when the optimizer is built.
    if not (view.built and (view.state or view.shared)):
        return
    anywhere = set(view.shared).union(*view.state.values())
    for name, slot in slots.items():
        if slot.shared and name not in anywhere and _required(slot, view.defaults):
            yield Finding(
                "missing_slot", None, f"{view.name} has no `{name}`. Load its state again."
            )
    with_gradient = {
        each.name for each, _ in view.members() if getattr(each.value, "grad", None) is not None
    }
    for parameter, group in view.members():
        state = view.state.get(parameter.name, {})
        if not state and with_gradient and parameter.name not in with_gradient:
            continue  # the loss does not reach it, so torch has rightly made no state
        rank = len(shape_of(parameter.value))
        missing = []
        for name, slot in slots.items():
            if slot.shared:
                continue
            if state.get(name) is None:
                if slot.kept_for(rank) and _required(slot, group.options):
                    missing.append(f"`{name}`")
            elif wrong := _wrong_shape(slot, state[name], parameter.value):
                text = f"has `{name}` of {wrong} in {view.name}."
                fix = "Was its state saved for other parameters, another order or another sharding?"
                yield _about("misshapen_slot", parameter, f"{text} {fix}")
        if missing and parameter.trainable:
            why = "Its state is incomplete." if state else "Load its state, or freeze it if unused."
            text = f"has no {', '.join(missing)} in {view.name}. {why}"
            yield _about("missing_slot", parameter, text)


def _required(slot: Slot, options: Mapping[str, Any]) -> bool:
    return not slot.optional and (slot.when is None or bool(options.get(slot.when)))


def _wrong_shape(slot: Slot, value: Any, parameter: Any) -> str | None:
    shard, parameter_shard = local_shard(value), local_shard(parameter)
    pairs = []
    if shard is not value or parameter_shard is parameter:
        pairs.append(("shape", value, parameter))
    # A sharded tensor reports its whole shape, so its shard needs a look too. A factored slot may
    # be replicated, though, while its parameter is sharded.
    if shard is value or slot.shape == "parameter":
        pairs.append(("local shape", shard, parameter_shard))
    for what, found, reference in pairs:
        wanted = slot.shape_for(shape_of(reference))
        one_number = slot.shape == "scalar" and shape_of(found) == (1,)
        if shape_of(found) != wanted and not one_number:
            return f"{what} {shape_of(found)}, not {wanted},"
    return None


def _steps(view: Optimizer, slots: Mapping[str, Slot], expected: int | None) -> Iterator[Finding]:
    counts = [
        (parameter, step)
        for parameter, _ in view.members()
        if parameter.trainable
        and type(step := view.state.get(parameter.name, {}).get("step")) is int
    ]
    votes = Counter(count for _, count in counts)
    usual = max(votes, key=lambda count: (votes[count], count), default=view.steps)
    for parameter, count in counts:
        if count != usual:
            text = f"is at step {count} in {view.name}, and the others are at {usual}."
            yield _about("step_count", parameter, f"{text} Did it miss gradients, or join late?")
    if expected is None or not view.groups:
        return
    if usual is None and "step" in slots and not view.state:
        usual = 0
    if usual is None:
        text = f"{view.name} keeps no step count, so `steps` is unchecked."
        yield Finding("unchecked", None, text)
    elif usual != expected:
        text = f"{view.name} is at step {usual}, not {expected}. Was its state restored?"
        yield Finding("expected_steps", None, text)


def _decay(view: Optimizer, expected: bool) -> Iterator[Finding]:
    for parameter, group in view.members():
        if not parameter.trainable:
            continue
        if parameter.role and group.decay:
            text = f"is {parameter.role}, and {view.name} decays it by {group.decay:g}."
            yield _about("weight_decay", parameter, f"{text} Exclude it from weight decay.")
        elif expected and not group.decay and parameter.usually_decayed:
            text = f"is a weight, and {view.name} does not decay it. Set its `weight_decay`."
            yield _about("expected_decay", parameter, text)


def _rates(views: list[Optimizer], expected: Mapping[str, float]) -> Iterator[Finding]:
    members = [member for view in views for member in view.members()]
    for parameter, group in members:
        pattern = find_pattern(expected, parameter.name)
        # Keras keeps the rate as a float32.
        if pattern and not math.isclose(group.lr or 0, expected[pattern], rel_tol=1e-6):
            text = f"has the learning rate {group.lr or 0:.7g}, not {expected[pattern]:.7g}."
            yield _about("expected_lr", parameter, text)
    names = [parameter.name for parameter, _ in members]
    for pattern in expected:
        if find_pattern([pattern], *names) is None:
            text = f"`{printable(pattern)}` matches no parameter in an optimizer."
            yield Finding("expected_lr", None, text + did_you_mean(pattern, names))
