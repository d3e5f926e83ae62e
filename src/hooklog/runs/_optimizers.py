"""One view of torch and Keras optimizers, for snapshots and for the audit."""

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
class Optimizer:
    """`state` holds each parameter's slots by its name, and `shared` the slots of them all."""

    cls: type
    defaults: dict[str, Any]
    groups: list[Group] = field(default_factory=list)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    steps: int | None = None  # where it has one count for all parameters
    built: bool = True

    @property
    def name(self) -> str:
        return class_name(self.cls)

    def members(self) -> list[tuple[Parameter, Group]]:
        return [(parameter, group) for group in self.groups for parameter in group.parameters]


def as_list(things: Any) -> list[Any]:
    """One optimizer or scheduler, or any collection of them."""
    if isinstance(things, Mapping):
        return list(things.values())
    if hasattr(things, "__iter__"):
        return list(things)
    return [] if things is None else [things]


def view_optimizers(optimizers: Any, known: dict[int, Parameter]) -> list[Optimizer]:
    """A parameter that `known` lacks is added to it, under a number in place of a name."""
    views: list[Optimizer] = []
    for optimizer in as_list(optimizers):
        if instance_of(optimizer, "keras.optimizers", "Optimizer"):
            trainable = [parameter.value for parameter in known.values() if parameter.trainable]
            views += _view_keras(optimizer, known, trainable)
        elif hasattr(optimizer, "param_groups") and hasattr(optimizer, "state"):
            views.append(_view_torch(optimizer, known))
        else:
            name = type(optimizer).__name__
            raise OptimizerError(f"a {name} is no optimizer. Pass torch or Keras optimizers.", name)
    return views


def _named(value: Any, known: dict[int, Parameter]) -> Parameter:
    trainable = getattr(value, "trainable", getattr(value, "requires_grad", True))
    return known.setdefault(identity(value), Parameter(f"#{len(known)}", value, trainable))


def _view_torch(optimizer: Any, known: dict[int, Parameter]) -> Optimizer:
    # Lightning, Fabric and Accelerate hand out proxies, which have no state of their own.
    while getattr(getattr(optimizer, "optimizer", None), "state", None) is optimizer.state:
        optimizer = optimizer.optimizer
    state = optimizer.state
    if instance_of(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        state = optimizer.optim.state
    # Loading a state adds this default where it is missing, and a resume is no difference.
    defaults = {"differentiable": False, **getattr(optimizer, "defaults", {})}
    view = Optimizer(type(optimizer), defaults)
    for group in optimizer.param_groups:
        parameters = [_named(value, known) for value in group["params"]]
        # Loading a state overwrites `param_names`, so they cannot be trusted.
        options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        lr = None if group.get("lr") is None else float(group["lr"])
        view.groups.append(Group(parameters, options, lr, float(group.get("weight_decay") or 0)))
        for parameter, value in zip(parameters, group["params"], strict=True):
            if state.get(value):  # indexing would add an entry to the user's defaultdict
                view.state[parameter.name] = slots = dict(state[value])
                # torch counts in a float, on which a tolerance would take 100000 for 100001.
                step: Any = slots.get("step")
                number = isinstance(step, float) or getattr(step, "shape", None) in ((), (1,))
                if number and float(step).is_integer():
                    slots["step"] = int(step)
    return view


def _view_keras(optimizer: Any, known: dict[int, Parameter], due: list[Any]) -> Iterator[Optimizer]:
    """`due` are the variables that `fit` will build it for, if it is not built yet."""
    variables = optimizer._trainable_variables if optimizer.built else due
    hidden = ("name", "inner_optimizer", "optimizer_map")
    config = {k: v for k, v in optimizer.get_config().items() if k not in hidden}
    view = Optimizer(type(optimizer), config, built=optimizer.built)
    parameters = [_named(value, known) for value in variables]
    _find_keras_slots(optimizer, parameters, view)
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
        rate = _number(optimizer.learning_rate)
        groups: dict[tuple[float, float], list[Parameter]] = {}
        for parameter in parameters:
            factor, decay = _keras_options(optimizer, parameter.value)
            groups.setdefault((rate * factor, decay), []).append(parameter)
        for (lr, decay), members in groups.items():
            options = config | {"learning_rate": lr, "weight_decay": decay}
            view.groups.append(Group(members, options, lr, decay))


def _number(value: Any) -> float:
    return float(value.numpy() if instance_of(value, "keras", "Variable") else value)


def _keras_options(optimizer: Any, variable: Any) -> tuple[float, float]:
    """The factor on the learning rate, and the decay."""
    factor, decay = 1.0, optimizer.weight_decay
    if instance_of(optimizer, "keras.optimizers", "Muon") and optimizer._should_use_adamw(variable):
        factor, decay = optimizer.adam_lr_ratio, optimizer.adam_weight_decay
    excluded = optimizer._is_excluded_from_weight_decay(variable)
    return factor, 0.0 if excluded else float(decay or 0)


def _find_keras_slots(optimizer: Any, parameters: list[Parameter], view: Optimizer) -> None:
    """Keras has no table of state: a slot is a list in some attribute, in the variables' order."""
    prefixes = [getattr(each.value, "path", "").replace("/", "_") + "_" for each in parameters]
    placed = set()
    for attribute, held in vars(optimizer).items():
        if instance_of(held, "keras", "Variable"):
            numbered = held.name.startswith("variable")
            view.shared[attribute if numbered else held.name] = held
            placed.add(id(held))
        elif isinstance(held, list) and attribute not in ("_variables", "_trainable_variables"):
            for parameter, prefix, slot in zip(parameters, prefixes, held, strict=False):
                if instance_of(slot, "keras", "Variable"):
                    name = slot.name[len(prefix) :] if slot.name.startswith(prefix) else attribute
                    view.state.setdefault(parameter.name, {})[name] = slot
                    placed.add(id(slot))
    listed = {name for slots in view.state.values() for name in slots}
    # A user's optimizer may keep them in another way. Then their names tell whose they are.
    for slot in optimizer._variables:
        if id(slot) not in placed:
            owners = [i for i, prefix in enumerate(prefixes) if slot.name.startswith(prefix)]
            if not owners:
                view.shared[slot.name] = slot
                continue
            owner = max(owners, key=lambda i: len(prefixes[i]))
            if (name := slot.name[len(prefixes[owner]) :]) not in listed:
                view.state.setdefault(parameters[owner].name, {})[name] = slot
