"""Finds the faults in a set of optimizers that torch and Keras accept in silence."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from hooklog._core.text import did_you_mean, printable
from hooklog.runs._errors import OptimizerError
from hooklog.runs._models import Parameter, parameters_of
from hooklog.runs._optimizers import OptimizerView, view_optimizers
from hooklog.runs._patterns import ByPattern, by_pattern, find_pattern
from hooklog.runs._table import OptimizerTable, Slot, table_or_default
from hooklog.runs._values import instance_of, local_shard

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
_NORM = re.compile(r"Norm(?![a-z])|Normali[sz]ation")
_BIAS = re.compile(r"(^|[./_])bias(_[^./]*)?$")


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
    lr: ByPattern | None = None,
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
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    kinds = get_args(Kind)
    for kind in ignored.difference(kinds):
        hint = did_you_mean(str(kind), kinds) or f" The kinds are {', '.join(kinds)}."
        raise OptimizerError(f"unknown kind of finding `{kind}`.{hint}", kind)
    table = table_or_default(table)
    rates = {} if lr is None else by_pattern("lr", lr, OptimizerError)
    views, left_out, copier = _inspect(model, optimizers)

    findings = list(_in_two_optimizers(views))
    if copier:
        text = (
            f"{copier.name} seems to train copies of the model's parameters, as DeepSpeed's "
            "ZeRO does. Which parameters it trains, and how, is unchecked."
        )
        findings.append(Finding("unchecked", None, text))
    else:
        text = "is trainable, but in no optimizer. Add it to one, or freeze it."
        findings += [_about("no_optimizer", parameter, text) for parameter in left_out]
    for view in views:
        findings += _slots(view, table.get(view.name))
        findings += _step_counts(view, table.get(view.name, {}), steps)
        findings += _decay(view, decay)
    if not copier or list(rates) == ["*"]:  # a copy has no name by which to pick a pattern
        findings += _rates(views, rates)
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
    views, left_out, copier = _inspect(model, optimizers)
    lines = []
    for view in views:
        lines.append(view.name)
        for number, group in enumerate(view.groups):
            rate = "not set" if group.lr is None else f"{group.lr:g}"
            size = f"{_size(group.parameters):,} elements"
            lines.append(f"  group {number}: lr {rate}, decay {group.decay:g}, {size}")
            lines += map(_listed, group.parameters)
    if left_out:
        lines.append("Trained through copies, or in no optimizer" if copier else "In no optimizer")
        lines += map(_listed, left_out)
    return "\n".join(map(printable, lines))


def _listed(parameter: Parameter) -> str:
    frozen = "" if parameter.trainable else " frozen"
    return f"    {parameter.name} {_shape(parameter.value)}{frozen}"


def _inspect(
    model: Any, optimizers: Any
) -> tuple[list[OptimizerView], list[Parameter], OptimizerView | None]:
    """Return the optimizers, the trainable parameters in none, and one that trains their copies."""
    known = parameters_of(model)
    views = view_optimizers(optimizers, known)
    names = {parameter.name for view in views for parameter, _ in view.members()}
    left_out = [each for each in known.values() if each.trainable and each.name not in names]
    if not left_out:
        return views, left_out, None
    for view in views:
        held = [parameter for parameter, _ in view.members()]
        copies = list(filter(_may_be_a_copy, held))
        if not held:  # between steps, DeepSpeed's ZeRO-3 holds nothing; it marks what it has taken
            trains_copies = hasattr(left_out[0].value, "ds_id")
        elif len(copies) == len(held):  # a rank's shard, unless it is one number, as a temperature
            trains_copies = _size(copies) >= 2
        else:  # beside real parameters, the copies must be enough to stand for all that is left out
            trains_copies = _size(copies) >= max(_size(left_out), 2)
        if trains_copies:
            return views, left_out, view
    return views, left_out, None


def _may_be_a_copy(parameter: Parameter) -> bool:
    """A copy is from outside the model, and flat or a plain tensor, unlike another's weights."""
    if not (parameter.name.startswith("#") and instance_of(parameter.value, "torch", "Tensor")):
        return False
    return _is_flat(parameter) or not instance_of(parameter.value, "torch.nn", "Parameter")


def _is_flat(parameter: Parameter) -> bool:
    return sum(size > 1 for size in _shape(parameter.value)) <= 1


def _size(parameters: list[Parameter]) -> int:
    return sum(math.prod(_shape(parameter.value)) for parameter in parameters)


def _shape(value: Any) -> tuple[int, ...]:
    if instance_of(value, "torch.nn.parameter", "UninitializedTensorMixin"):
        return ()
    return tuple(getattr(value, "shape", ()))


def _about(kind: Kind, parameter: Parameter, text: str) -> Finding:
    return Finding(kind, parameter.name, f"`{printable(parameter.name)}` {text}")


def _in_two_optimizers(views: list[OptimizerView]) -> Iterator[Finding]:
    owners: dict[str, list[OptimizerView]] = {}
    for view in views:
        for parameter, _ in view.members():
            if parameter.trainable:
                owners.setdefault(parameter.name, []).append(view)
    for name, holders in owners.items():
        if len(holders) == 1:
            continue
        if all(view.built for view in holders):
            names = " and by ".join(view.name for view in holders)
            text = f"`{printable(name)}` is updated by {names}. Keep it in one."
            yield Finding("two_optimizers", name, text)
        else:
            text = "Of several Keras optimizers, one is not built, so its variables are unknown."
            yield Finding("unchecked", None, f"{text} Call its build(variables) first.")


def _slots(view: OptimizerView, slots: Mapping[str, Slot] | None) -> Iterator[Finding]:
    if slots is None:
        text = f"{view.name} is not in the table, so its slots are unchecked."
        yield Finding("unchecked", None, f"{text} Register it in an OptimizerTable.")
        return
    # torch makes its state in the first step, and Keras when the optimizer is built.
    if not (view.built and (view.state or view.shared)):
        return
    present = set(view.shared).union(*view.state.values())
    for name, slot in slots.items():
        if slot.shared and name not in present and slot.required(view.defaults):
            text = f"{view.name} has no `{name}`. Load its state again."
            yield Finding("missing_slot", None, text)

    # torch rightly makes no state for a parameter that the loss does not reach. That shows only
    # while the others hold gradients.
    members = view.members()
    reached = {each.name for each, _ in members if getattr(each.value, "grad", None) is not None}
    own_slots = {name: slot for name, slot in slots.items() if not slot.shared}
    for parameter, group in members:
        state = view.state.get(parameter.name, {})
        if reached and not state and parameter.name not in reached:
            continue
        missing = []
        for name, slot in own_slots.items():
            if state.get(name) is None:
                if slot.kept_for(_shape(parameter.value)) and slot.required(group.options):
                    missing.append(f"`{name}`")
            elif wrong := _wrong_shape(slot, state[name], parameter.value):
                text = f"has `{name}` of {wrong}, in {view.name}."
                fix = "Was its state saved for other parameters, another order or another sharding?"
                yield _about("misshapen_slot", parameter, f"{text} {fix}")
        if missing and parameter.trainable:
            why = "Its state is incomplete." if state else "Load its state, or freeze it if unused."
            text = f"has no {', '.join(missing)} in {view.name}. {why}"
            yield _about("missing_slot", parameter, text)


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
        wanted = slot.shape_for(_shape(reference))
        one_number = slot.shape == "scalar" and _shape(found) == (1,)
        if _shape(found) != wanted and not one_number:
            return f"{what} {_shape(found)}, not {wanted}"
    return None


def _step_counts(
    view: OptimizerView, slots: Mapping[str, Slot], expected: int | None
) -> Iterator[Finding]:
    counts = []
    for parameter, _ in view.members():
        count = view.state.get(parameter.name, {}).get("step")
        if type(count) is int and (parameter.trainable or _may_be_a_copy(parameter)):
            counts.append((parameter, count))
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
        text = f"{view.name} shows no step count, so `steps` is unchecked."
        yield Finding("unchecked", None, text)
    elif usual != expected:
        text = f"{view.name} is at step {usual}, not {expected}. Was its state restored?"
        yield Finding("expected_steps", None, text)


def _decay(view: OptimizerView, expected: bool) -> Iterator[Finding]:
    for parameter, group in view.members():
        if not parameter.trainable:
            continue
        classes = [cls.__name__ for cls in type(parameter.layer).__mro__]
        # A class such as WeightNormLinear has matrices, and is not a normalisation layer.
        is_norm = any(map(_NORM.search, classes)) and (
            _is_flat(parameter) or "LayerNorm" in classes
        )
        if is_norm or _BIAS.search(parameter.name):
            if group.decay:
                what = "part of a normalisation layer" if is_norm else "a bias"
                text = f"is {what}, and {view.name} decays it by {group.decay:g}."
                yield _about("weight_decay", parameter, f"{text} Exclude it from weight decay.")
        elif expected and not group.decay:
            # Recipes differ on embeddings, and on lone vectors such as a layer's scale. FSDP
            # flattens a weight, though, and then only its name tells.
            is_weight = len(_shape(parameter.value)) > 1 or parameter.name.endswith("weight")
            if is_weight and not any("Embedding" in name for name in classes):
                text = f"is a weight, and {view.name} does not decay it. Set its `weight_decay`."
                yield _about("expected_decay", parameter, text)


def _rates(views: list[OptimizerView], expected: dict[str, float]) -> Iterator[Finding]:
    members = [member for view in views for member in view.members()]
    for parameter, group in members:
        pattern = find_pattern(expected, parameter.name)
        lr = group.lr or 0
        # Keras keeps the rate as a float32.
        if pattern and not math.isclose(lr, expected[pattern], rel_tol=1e-6):
            text = f"has the learning rate {lr:.7g}, not {expected[pattern]:.7g}."
            yield _about("expected_lr", parameter, text)
    names = [parameter.name for parameter, _ in members]
    for pattern in expected:
        if find_pattern([pattern], *names) is None:
            text = f"`{printable(pattern)}` matches no parameter in an optimizer."
            yield Finding("expected_lr", None, text + did_you_mean(pattern, names))
