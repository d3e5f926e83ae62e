"""Finds the faults in a set of optimizers that torch and Keras accept in silence."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import multimode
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
        text = f"{copier} seems to train copies of the parameters, as DeepSpeed's ZeRO does."
        findings += [Finding("unchecked", None, f"{text} Which it trains, and how, is unchecked.")]
    else:
        text = "is trainable, but in no optimizer. Add it to one, or freeze it."
        findings += [_about("no_optimizer", parameter, text) for parameter in left_out]
    for view in views:
        findings += _slot_faults(view, table)
        findings += _step_faults(view, table.get(view.name, ()), steps)
        findings += _decay_faults(view, decay)
    if not copier or list(rates) == ["*"]:  # a copy has no name by which to pick a pattern
        findings += _lr_faults(views, rates)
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


def _inspect(model: Any, optimizers: Any) -> tuple[list[OptimizerView], list[Parameter], str]:
    """Return the views, the trainable parameters in none, and who seems to train their copies."""
    known = parameters_of(model)
    views = view_optimizers(optimizers, known)
    held = {parameter.name for view in views for parameter in view.parameters}
    left_out = [each for each in known.values() if each.trainable and each.name not in held]
    copiers = (view.name for view in views if left_out and _trains_copies(view, left_out))
    return views, left_out, next(copiers, "")


def _trains_copies(view: OptimizerView, left_out: list[Parameter]) -> bool:
    """Whether the optimizer seems to hold copies of the parameters that are `left_out`."""
    if not view.parameters:  # as DeepSpeed's ZeRO-3 between steps; it marks what it has taken
        return hasattr(left_out[0].value, "ds_id")
    copies = list(filter(_may_be_a_copy, view.parameters))
    # Copies alone may be one rank's shard. Beside real parameters, they must stand for all.
    needed = 0 if len(copies) == len(view.parameters) else _size(left_out)
    return _size(copies) >= max(needed, 2)  # one number is rather a temperature or the like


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
    is_lazy = instance_of(value, "torch.nn.parameter", "UninitializedTensorMixin")
    return () if is_lazy else tuple(getattr(value, "shape", ()))


def _about(kind: Kind, parameter: Parameter, text: str) -> Finding:
    return Finding(kind, parameter.name, f"`{printable(parameter.name)}` {text}")


def _in_two_optimizers(views: list[OptimizerView]) -> Iterator[Finding]:
    holders: dict[str, OptimizerView] = {}
    for view in views:
        for parameter in view.parameters:
            other = holders.get(parameter.name)
            if other is None or not parameter.trainable:
                holders[parameter.name] = view
            elif other.built and view.built:
                text = f"is updated by {other.name} and by {view.name}. Keep it in one."
                yield _about("two_optimizers", parameter, text)
            else:
                text = "Of several Keras optimizers, one is not built, so its variables are unknown"
                yield Finding("unchecked", None, f"{text}. Call its build(variables) first.")


def _slot_faults(view: OptimizerView, table: OptimizerTable) -> Iterator[Finding]:
    if view.name not in table:
        text = f"{view.name} is not in the table, so its slots are unchecked."
        yield Finding("unchecked", None, f"{text} Register it in an OptimizerTable.")
        return
    # torch makes its state in the first step, and Keras when the optimizer is built.
    if not (view.built and (view.state or view.shared)):
        return
    slots = table[view.name]
    present = set(view.shared).union(*view.state.values())
    for name, slot in slots.items():
        if slot.shared and name not in present and slot.required(view.defaults):
            text = f"{view.name} has no `{name}`. Load its state again."
            yield Finding("missing_slot", None, text)

    # torch rightly makes no state for a parameter that the loss does not reach. That shows only
    # while the others hold gradients.
    reached = {it.name for it in view.parameters if getattr(it.value, "grad", None) is not None}
    own_slots = {name: slot for name, slot in slots.items() if not slot.shared}
    for parameter, group in view.members:
        if reached and parameter.name not in reached and parameter.name not in view.state:
            continue
        state = view.state.get(parameter.name, {})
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
    """Say how the shape of the slot's `value`, or of its shard, does not fit `parameter`."""
    shard, parameter_shard = local_shard(value), local_shard(parameter)
    pairs = []
    if shard is not value or parameter_shard is parameter:
        pairs.append(("shape", value, parameter))
    # A sharded tensor reports its whole shape, so its shard needs a look too. A factored slot may
    # be replicated, though, while its parameter is sharded.
    if shard is value or slot.shape == "parameter":
        pairs.append(("local shape", shard, parameter_shard))
    for what, tensor, reference in pairs:
        wanted = slot.shape_for(_shape(reference))
        one_number = slot.shape == "scalar" and _shape(tensor) == (1,)
        if _shape(tensor) != wanted and not one_number:
            return f"{what} {_shape(tensor)}, not {wanted}"
    return None


def _step_faults(view: OptimizerView, slots: Iterable[str], steps: int | None) -> Iterator[Finding]:
    counts = []
    for parameter in view.parameters:
        count = view.state.get(parameter.name, {}).get("step")
        if type(count) is int and (parameter.trainable or _may_be_a_copy(parameter)):
            counts.append((parameter, count))
    usual = max(multimode(count for _, count in counts), default=view.steps)
    for parameter, count in counts:
        if count != usual:
            text = f"is at step {count} in {view.name}, and the others are at {usual}."
            yield _about("step_count", parameter, f"{text} Did it miss gradients, or join late?")
    if not view.state and "step" in slots:  # it has yet to make its counts
        usual = usual or 0
    if steps in (None, usual) or not view.groups:
        return
    if usual is None:
        text = f"{view.name} shows no step count, so `steps` is unchecked."
        yield Finding("unchecked", None, text)
    else:
        text = f"{view.name} is at step {usual}, not {steps}. Was its state restored?"
        yield Finding("expected_steps", None, text)


def _decay_faults(view: OptimizerView, expected: bool) -> Iterator[Finding]:
    for parameter, group in view.members:
        role = _role(parameter) if parameter.trainable else None
        if group.decay and role in ("a bias", "part of a normalisation layer"):
            text = f"is {role}, and {view.name} decays it by {group.decay:g}."
            yield _about("weight_decay", parameter, f"{text} Exclude it from weight decay.")
        elif expected and not group.decay and role == "a weight":
            text = f"is a weight, and {view.name} does not decay it. Set its `weight_decay`."
            yield _about("expected_decay", parameter, text)


def _role(parameter: Parameter) -> str | None:
    """Say what a parameter is. Recipes differ on embeddings and lone vectors, which get None."""
    classes = [cls.__name__ for cls in type(parameter.layer).__mro__]
    # A class such as WeightNormLinear has matrices, and is not a normalisation layer.
    if any(map(_NORM.search, classes)) and (_is_flat(parameter) or "LayerNorm" in classes):
        return "part of a normalisation layer"
    if _BIAS.search(parameter.name):
        return "a bias"
    # FSDP flattens a weight, and then only its name tells.
    is_weight = len(_shape(parameter.value)) > 1 or parameter.name.endswith("weight")
    return "a weight" if is_weight and "Embedding" not in " ".join(classes) else None


def _lr_faults(views: list[OptimizerView], expected: dict[str, float]) -> Iterator[Finding]:
    members = [member for view in views for member in view.members]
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
