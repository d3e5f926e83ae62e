"""One view of torch and Keras optimizers, for snapshots and for the audit."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hooklog.runs._errors import OptimizerError
from hooklog.runs._models import Parameter, identity
from hooklog.runs._values import class_name, instance_of


class Group(NamedTuple):
    """Parameters that share their options."""

    parameters: list[Parameter]
    options: dict[str, Any]
    lr: float | None
    decay: float


@dataclass
class OptimizerView:
    """A torch or Keras optimizer. `state` has each parameter's slots, and `shared` those of all."""

    name: str
    defaults: dict[str, Any]
    groups: list[Group] = field(default_factory=list)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    steps: int | None = None  # where it has one count for all parameters
    built: bool = True

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for group in self.groups for parameter in group.parameters]

    @property
    def members(self) -> list[tuple[Parameter, Group]]:
        return [(parameter, group) for group in self.groups for parameter in group.parameters]


def as_list(things: Any) -> list[Any]:
    """Return one optimizer or scheduler, or any collection of them, as a list."""
    if hasattr(things, "__iter__"):
        return list(things.values() if isinstance(things, Mapping) else things)
    return [] if things is None else [things]


def view_optimizers(optimizers: Any, known: dict[int, Parameter]) -> list[OptimizerView]:
    """Return their views. A parameter that `known` lacks is added to it, with a name like `#7`."""
    views: list[OptimizerView] = []
    for optimizer in as_list(optimizers):
        if instance_of(optimizer, "keras.optimizers", "Optimizer"):
            trainable = [parameter.value for parameter in known.values() if parameter.trainable]
            views += _view_keras(optimizer, known, trainable)
        elif hasattr(optimizer, "param_groups") and hasattr(optimizer, "state"):
            views.append(_view_torch(optimizer, known))
        else:
            name = type(optimizer).__name__
            raise OptimizerError(f"expected a torch or Keras optimizer, got {name}.", name)
    return views


def _named(value: Any, known: dict[int, Parameter]) -> Parameter:
    """Return the parameter that a tensor or variable is, and add it to `known` if it is new."""
    trainable = getattr(value, "trainable", getattr(value, "requires_grad", True))
    return known.setdefault(identity(value), Parameter(f"#{len(known)}", value, trainable))


def _view_torch(optimizer: Any, known: dict[int, Parameter]) -> OptimizerView:
    # Lightning, Fabric and Accelerate hand out proxies, which have no state of their own.
    while getattr(getattr(optimizer, "optimizer", None), "state", None) is optimizer.state:
        optimizer = optimizer.optimizer
    state = optimizer.state
    if instance_of(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        state = optimizer.optim.state
    # Loading a state adds this default where it is missing, and a resume is no difference.
    defaults = {"differentiable": False, **getattr(optimizer, "defaults", {})}
    view = OptimizerView(class_name(type(optimizer)), defaults)
    for group in optimizer.param_groups:
        parameters = [_named(value, known) for value in group["params"]]
        # Loading a state overwrites `param_names`, so they cannot be trusted.
        options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        lr = None if group.get("lr") is None else float(group["lr"])
        decay = float(group.get("weight_decay") or 0)
        view.groups.append(Group(parameters, options, lr, decay))
    # Between steps, DeepSpeed's ZeRO-3 has its tensors in the state and not in the groups.
    tensors = [each for group in optimizer.param_groups for each in group["params"]] or list(state)
    for tensor in filter(state.get, tensors):  # indexing would add to the user's defaultdict
        slots = view.state[_named(tensor, known).name] = dict(state[tensor])
        step: Any = slots.get("step")
        is_number = isinstance(step, float) or getattr(step, "shape", None) in ((), (1,))
        if is_number and float(step).is_integer():
            slots["step"] = int(step)  # as a float, a tolerance would blur large ones
    return view


def _view_keras(
    optimizer: Any, known: dict[int, Parameter], planned: list[Any]
) -> Iterator[OptimizerView]:
    """Yield its view, and those of optimizers inside it. If not built, it will train `planned`."""
    variables = optimizer._trainable_variables if optimizer.built else planned
    hidden = ("name", "inner_optimizer", "optimizer_map")
    config = {k: v for k, v in optimizer.get_config().items() if k not in hidden}
    view = OptimizerView(class_name(type(optimizer)), config, built=optimizer.built)
    parameters = [_named(value, known) for value in variables]
    _add_keras_slots(view, optimizer, parameters)
    yield view
    if instance_of(optimizer, "keras.optimizers", "LossScaleOptimizer"):
        yield from _view_keras(optimizer.inner_optimizer, known, variables)
    elif instance_of(optimizer, "keras.optimizers", "MultiOptimizer"):
        shares: dict[Any, list[Any]] = {}
        for value in variables:
            shares.setdefault(optimizer._optimizer_map(value), []).append(value)
        for inner, share in shares.items():
            yield from _view_keras(inner, known, share)
    else:
        view.steps = int(_number(optimizer.iterations))
        _add_keras_groups(view, optimizer, parameters)


def _number(value: Any) -> float:
    """Return a scalar as a float. TensorFlow's mirrored variables refuse a plain `float()`."""
    return float(value.numpy() if instance_of(value, "keras", "Variable") else value)


def _add_keras_groups(view: OptimizerView, optimizer: Any, parameters: list[Parameter]) -> None:
    """Keras has no groups, so parameters with the same learning rate and decay form one."""
    is_muon = instance_of(optimizer, "keras.optimizers", "Muon")
    rate = _number(optimizer.learning_rate)
    # Keras's own method for exclusions has changed between releases, and these have not.
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    excluded = getattr(optimizer, "_exclude_from_weight_decay", ())
    groups: dict[tuple[float, float], list[Parameter]] = {}
    for parameter in parameters:
        value = parameter.value
        lr, decay = rate, optimizer.weight_decay
        if is_muon and optimizer._should_use_adamw(value):
            lr *= optimizer.adam_lr_ratio
            decay = getattr(optimizer, "adam_weight_decay", decay)
        if optimizer._var_key(value) in excluded or (pattern and re.search(pattern, value.name)):
            decay = 0
        groups.setdefault((lr, float(decay or 0)), []).append(parameter)
    for (lr, decay), members in groups.items():
        options = view.defaults | {"learning_rate": lr, "weight_decay": decay}
        view.groups.append(Group(members, options, lr, decay))


def _add_keras_slots(view: OptimizerView, optimizer: Any, parameters: list[Parameter]) -> None:
    """Sort the optimizer's variables into `view.state` and `view.shared`."""
    # A slot's name starts with the path of its parameter.
    prefixes = {it.name: getattr(it.value, "path", "").replace("/", "_") + "_" for it in parameters}
    others = {id(slot): slot for slot in optimizer._variables}
    # Paths need not be unique. Keras's own optimizers keep lists, in the parameters' order.
    for attribute, held in vars(optimizer).items():
        if instance_of(held, "keras", "Variable"):
            view.shared[attribute if held.name.startswith("variable") else held.name] = held
            others.pop(id(held), None)
        elif isinstance(held, list) and attribute not in ("_variables", "_trainable_variables"):
            for parameter, slot in zip(parameters, held, strict=False):
                if instance_of(slot, "keras", "Variable"):
                    prefix = prefixes[parameter.name]
                    name = slot.name[len(prefix) :] if slot.name.startswith(prefix) else attribute
                    view.state.setdefault(parameter.name, {})[name] = slot
                    others.pop(id(slot), None)
    # A user's optimizer may keep slots in another way. Then only their names tell whose they are.
    listed_names = {name for state in view.state.values() for name in state}
    for slot in others.values():
        owners = [owner for owner, prefix in prefixes.items() if slot.name.startswith(prefix)]
        owner = max(owners, key=lambda owner: len(prefixes[owner]), default=None)
        if owner is None:
            view.shared[slot.name] = slot
        elif (name := slot.name.removeprefix(prefixes[owner])) not in listed_names:
            view.state.setdefault(owner, {})[name] = slot
