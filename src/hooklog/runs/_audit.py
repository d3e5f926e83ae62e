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
from hooklog.runs._optimizers import Group, OptimizerView, view_optimizers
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
    """One result of `audit_optimizers`.

    Attributes:
        kind: What sort of fault it is, such as "no_optimizer".
        parameter: The model's name for the parameter, or None if it is about a whole optimizer.
        message: The fault and its remedy, in words.
    """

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
    """Find faults in the set-up and state of a model's optimizers, without changing anything.

    Args:
        model: A torch module, a Keras model, or a dict of modules and parameters by name.
        optimizers: One torch or Keras optimizer, or several.
        table: The slots that each optimizer keeps, if yours is not in the built-in table.
        ignore: Kinds of finding to leave out.
        steps: The number of steps that each optimizer should have taken.
        decay: Whether all weights should be decayed.
        lr: The expected learning rate: a number, or numbers by pattern of parameter names.

    Returns:
        The findings. The list is empty if all is well.

    Raises:
        OptimizerError: If an argument has the wrong type, or `ignore` names an unknown kind.
    """
    ignored, rates, slots = _check_kinds(ignore), _check_rates(lr), table_or_default(table)
    known = parameters_of(model)
    views = view_optimizers(optimizers, known)
    findings = list(_coverage(known.values(), views))
    for view in views:
        findings += _slots(view, slots.get(view.name))
        findings += _step_counts(view, slots.get(view.name, {}), steps)
        findings += _decay(view, decay)
    findings += _rates(views, rates)
    findings += _unused_patterns(views, rates)
    return [finding for finding in dict.fromkeys(findings) if finding.kind not in ignored]


def describe_optimizers(model: Any, optimizers: Any) -> str:
    """Summarise each group's learning rate, decay and parameters.

    Args:
        model: A torch module, a Keras model, or a dict of modules and parameters by name.
        optimizers: One torch or Keras optimizer, or several.

    Returns:
        Text to print. It also lists the trainable parameters that are in no optimizer.

    Raises:
        OptimizerError: If an argument has the wrong type.
    """
    known = parameters_of(model)
    views = view_optimizers(optimizers, known)
    lines = [line for view in views for line in _describe(view)]
    held = {parameter.name for view in views for parameter, _ in view.members()}
    if left := [each for each in known.values() if each.trainable and each.name not in held]:
        lines += [_left_out_title(views), *map(_listed, left)]
    return "\n".join(map(printable, lines))


def _describe(view: OptimizerView) -> Iterator[str]:
    yield view.name
    for number, group in enumerate(view.groups):
        size = sum(math.prod(shape_of(each.value)) for each in group.parameters)
        rate = "not set" if group.lr is None else f"{group.lr:g}"
        yield f"  group {number}: lr {rate}, decay {group.decay:g}, {size:,} elements"
        yield from map(_listed, group.parameters)


def _left_out_title(views: list[OptimizerView]) -> str:
    copied = any(view.holds_copies for view in views)
    return "Trained through copies, or in no optimizer" if copied else "In no optimizer"


def _listed(parameter: Parameter) -> str:
    frozen = "" if parameter.trainable else " frozen"
    return f"    {parameter.name} {shape_of(parameter.value)}{frozen}"


def _check_kinds(ignore: Iterable[str]) -> set[str]:
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    for kind in ignored.difference(kinds := get_args(Kind)):
        hint = did_you_mean(str(kind), kinds) or f" The kinds are {', '.join(kinds)}."
        raise OptimizerError(f"unknown kind of finding `{kind}`.{hint}", kind)
    return ignored


def _check_rates(lr: Any) -> Mapping[str, float]:
    if lr is None:
        return {}
    rates = lr if isinstance(lr, Mapping) else {"*": lr}
    if not all(isinstance(key, str) and isinstance(rate, Real) for key, rate in rates.items()):
        raise OptimizerError(f"lr must be a number, or a dict of them by pattern, got {lr!r:.100}.")
    return rates


def _about(kind: Kind, parameter: Parameter, text: str) -> Finding:
    return Finding(kind, parameter.name, f"`{printable(parameter.name)}` {text}")


def _coverage(parameters: Iterable[Parameter], views: list[OptimizerView]) -> Iterator[Finding]:
    owners = defaultdict(list)
    for view in views:
        for parameter, _ in view.members():
            owners[parameter.name].append(view)
    copier = next((view for view in views if view.holds_copies), None)
    for parameter in parameters:
        if parameter.trainable:
            yield from _owner_count(parameter, owners[parameter.name], copier)


def _owner_count(
    parameter: Parameter, owners: list[OptimizerView], copier: OptimizerView | None
) -> Iterator[Finding]:
    if not owners and copier:
        text = f"{copier.name} holds none of the model's parameters, and seems to train copies of "
        text += "them, as DeepSpeed's ZeRO does. Which parameters it trains, and how, is unchecked."
        yield Finding("unchecked", None, text)
    elif not owners:
        text = "is trainable, but in no optimizer. Add it to one, or freeze it."
        yield _about("no_optimizer", parameter, text)
    elif len(owners) > 1 and all(view.built for view in owners):
        names = " and by ".join(view.name for view in owners)
        yield _about("two_optimizers", parameter, f"is updated by {names}. Keep it in one.")
    elif len(owners) > 1:
        text = "Of several Keras optimizers, one is not built, so its variables are unknown."
        yield Finding("unchecked", None, f"{text} Call its build(variables) first.")


def _slots(view: OptimizerView, slots: Mapping[str, Slot] | None) -> Iterator[Finding]:
    if slots is None:
        text = f"{view.name} is not in the table, so its slots are unchecked."
        yield Finding("unchecked", None, f"{text} Register it in an OptimizerTable.")
    # torch makes its state in the first step, and Keras when the optimizer is built.
    elif view.built and (view.state or view.shared):
        yield from _shared_slots(view, slots)
        own = {name: slot for name, slot in slots.items() if not slot.shared}
        for parameter, group in _members_with_state_due(view):
            yield from _parameter_slots(view, parameter, group, own)


def _shared_slots(view: OptimizerView, slots: Mapping[str, Slot]) -> Iterator[Finding]:
    present = set(view.shared).union(*view.state.values())
    for name, slot in slots.items():
        if slot.shared and name not in present and _required(slot, view.defaults):
            text = f"{view.name} has no `{name}`. Load its state again."
            yield Finding("missing_slot", None, text)


def _members_with_state_due(view: OptimizerView) -> list[tuple[Parameter, Group]]:
    """torch rightly makes no state for a parameter that the loss does not reach."""
    members = view.members()
    reached = {each.name for each, _ in members if getattr(each.value, "grad", None) is not None}
    if not reached:  # the gradients are cleared, so there is no telling
        return members
    reached.update(view.state)
    return [(parameter, group) for parameter, group in members if parameter.name in reached]


def _parameter_slots(
    view: OptimizerView, parameter: Parameter, group: Group, slots: Mapping[str, Slot]
) -> Iterator[Finding]:
    state = view.state.get(parameter.name, {})
    missing = []
    for name, slot in slots.items():
        if state.get(name) is None:
            if slot.kept_for(len(shape_of(parameter.value))) and _required(slot, group.options):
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


def _step_counts(
    view: OptimizerView, slots: Mapping[str, Slot], expected: int | None
) -> Iterator[Finding]:
    counts = [
        (parameter, step)
        for parameter, _ in view.members()
        if (parameter.trainable or view.holds_copies)
        and type(step := view.state.get(parameter.name, {}).get("step")) is int
    ]
    votes = Counter(count for _, count in counts)
    usual = max(votes, key=lambda count: (votes[count], count), default=view.steps)
    for parameter, count in counts:
        if count != usual:
            text = f"is at step {count} in {view.name}, and the others are at {usual}."
            yield _about("step_count", parameter, f"{text} Did it miss gradients, or join late?")
    if expected is not None and view.groups:
        yield from _expected_steps(view, slots, usual, expected)


def _expected_steps(
    view: OptimizerView, slots: Mapping[str, Slot], usual: int | None, expected: int
) -> Iterator[Finding]:
    if usual is None and "step" in slots and not view.state:
        usual = 0
    if usual is None:
        text = f"{view.name} shows no step count, so `steps` is unchecked."
        yield Finding("unchecked", None, text)
    elif usual != expected:
        text = f"{view.name} is at step {usual}, not {expected}. Was its state restored?"
        yield Finding("expected_steps", None, text)


def _decay(view: OptimizerView, expected: bool) -> Iterator[Finding]:
    for parameter, group in view.members():
        if not parameter.trainable:
            continue
        if parameter.undecayed_kind and group.decay:
            text = f"is {parameter.undecayed_kind}, and {view.name} decays it by {group.decay:g}."
            yield _about("weight_decay", parameter, f"{text} Exclude it from weight decay.")
        elif expected and not group.decay and parameter.usually_decayed:
            text = f"is a weight, and {view.name} does not decay it. Set its `weight_decay`."
            yield _about("expected_decay", parameter, text)


def _rates(views: list[OptimizerView], expected: Mapping[str, float]) -> Iterator[Finding]:
    for view in views:
        if view.holds_copies and list(expected) != ["*"]:
            continue  # a copy has no name by which to pick a pattern
        for parameter, group in view.members():
            pattern, lr = find_pattern(expected, parameter.name), group.lr or 0
            # Keras keeps the rate as a float32.
            if pattern and not math.isclose(lr, expected[pattern], rel_tol=1e-6):
                text = f"has the learning rate {lr:.7g}, not {expected[pattern]:.7g}."
                yield _about("expected_lr", parameter, text)


def _unused_patterns(views: list[OptimizerView], patterns: Iterable[str]) -> Iterator[Finding]:
    if any(view.holds_copies for view in views):
        return
    names = [parameter.name for view in views for parameter, _ in view.members()]
    for pattern in patterns:
        if find_pattern([pattern], *names) is None:
            text = f"`{printable(pattern)}` matches no parameter in an optimizer."
            yield Finding("expected_lr", None, text + did_you_mean(pattern, names))
