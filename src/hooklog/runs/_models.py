"""The parameters of a torch or Keras model, under the model's names."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hooklog.runs._errors import OptimizerError
from hooklog.runs._values import instance_of

# Attributes under which compilation, checkpointing, FSDP and Fabric keep the user's module.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}


class Parameter(NamedTuple):
    """A parameter or a buffer."""

    name: str
    value: Any
    trainable: bool
    layer: Any = None


def identity(value: Any) -> int:
    """Return the same number for a Keras variable and for the torch parameter inside it."""
    inner = value.value if instance_of(value, "keras", "Variable") else value
    return id(inner if instance_of(inner, "torch.nn", "Parameter") else value)


def parameters_of(model: Any, *, renumber: bool = False) -> dict[int, Parameter]:
    """Return each parameter by `identity`. `renumber` makes Keras's names the same in any run."""
    parameters: dict[int, Parameter] = {}
    uses: Counter[str] = Counter()
    for parameter in _walk(model, prefix="", renumber=renumber, shards={}):
        if identity(parameter.value) not in parameters:
            uses[parameter.name] += 1
            if uses[parameter.name] > 1:
                parameter = parameter._replace(name=f"{parameter.name}#{uses[parameter.name]}")
            parameters[identity(parameter.value)] = parameter
    return parameters


def _walk(model: Any, prefix: str, renumber: bool, shards: dict[int, Any]) -> Iterator[Parameter]:
    """Yield the parameters and buffers in `model`. `shards` gathers FSDP2's on the way down."""
    if instance_of(model, "keras", "Layer"):  # first: on the torch back end it is a Module too
        yield from _walk_keras(model, prefix, renumber)
    elif instance_of(model, "torch.nn", "Module"):
        # After a forward pass with no backward pass, FSDP2 shows gathered copies of its shards.
        if hasattr(type(model), "_get_fsdp_state"):
            state = model._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for each in (each for group in filter(None, groups) for each in group.fsdp_params):
                owner = each._module_info
                shards[id(getattr(owner.module, owner.param_name))] = each.sharded_param
        for name, value in model.named_parameters(recurse=False):
            value = shards.get(id(value), value)
            yield Parameter(prefix + name, value, value.requires_grad, model)
        for name, value in model.named_buffers(recurse=False):
            yield Parameter(prefix + name, value, trainable=False, layer=model)
        parallel = sys.modules["torch"].nn.parallel
        wraps = isinstance(model, parallel.DataParallel | parallel.DistributedDataParallel)
        for name, child in model.named_children():
            inner = prefix if wraps or name in _WRAPPED else f"{prefix}{name}."
            yield from _walk(child, inner, renumber, shards)
    elif isinstance(model, Mapping | list | tuple):
        for name, part in model.items() if isinstance(model, Mapping) else enumerate(model):
            yield from _walk(part, f"{prefix}{name}.", renumber, shards)
    elif prefix and hasattr(model, "shape"):
        trainable = getattr(model, "trainable", getattr(model, "requires_grad", False))
        yield Parameter(prefix[:-1], model, trainable)
    else:
        wanted = "a torch module, a Keras model, or a dict of modules and parameters by name"
        raise OptimizerError(f"model must be {wanted}, got {type(model).__name__}.")


def _walk_keras(model: Any, prefix: str, renumber: bool) -> Iterator[Parameter]:
    layers = model._flatten_layers()  # each before its sublayers, so the innermost owner stands
    owners = {id(value): layer for layer in layers for value in layer.trainable_weights}
    trainable = set(map(id, model.trainable_weights))
    seeds = [value for value in model.variables if value.name == "seed_generator_state"]
    variables = [*model.weights, *seeds]
    new_names = _renumbered(layers, variables) if renumber else {}
    for value in variables:
        name = "/".join(new_names.get(part, part) for part in value.path.split("/"))
        yield Parameter(prefix + name, value, id(value) in trainable, owners.get(id(value)))


def _renumbered(layers: list[Any], variables: list[Any]) -> dict[str, str]:
    """Keras counts `dense`, `dense_1`, ... through the process. Count through the model instead."""
    automatic = {type(layer).__name__.lower().replace("_", "") for layer in layers}
    automatic |= {"seedgenerator", "variable"}
    names = {part for value in variables for part in value.path.split("/")}
    counts: Counter[str] = Counter()
    new_names = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        stem = re.sub(r"_\d+$", "", name)
        # Bidirectional puts these words before the name of the layer that it wraps.
        if re.sub("^(forward|backward)_|_", "", stem) in automatic:
            new_names[name] = f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
    return new_names
