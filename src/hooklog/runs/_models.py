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
_NORM = re.compile(r"Norm(?![a-z])|Normali[sz]ation")
_BIAS = re.compile(r"(^|[./_])bias(_[^./]*)?$")


class Parameter(NamedTuple):
    """A parameter or a buffer."""

    name: str
    value: Any
    trainable: bool
    layer: Any = None

    @property
    def undecayed_kind(self) -> str | None:
        """What it is, if it is of a kind that is not usually decayed."""
        classes = [cls.__name__ for cls in type(self.layer).__mro__]
        # A class such as WeightNormLinear has matrices, and is not a normalisation layer.
        if (is_flat(self.value) or "LayerNorm" in classes) and any(map(_NORM.search, classes)):
            return "part of a normalisation layer"
        return "a bias" if _BIAS.search(self.name) else None

    @property
    def usually_decayed(self) -> bool:
        """Recipes differ on embeddings, and on lone vectors such as a layer's scale."""
        weight = len(shape_of(self.value)) > 1 or self.name.endswith("weight")  # FSDP flattens it
        embedding = any("Embedding" in cls.__name__ for cls in type(self.layer).__mro__)
        return weight and not (embedding or self.undecayed_kind)


def identity(value: Any) -> int:
    """Return the same number for a Keras variable and for the torch parameter inside it."""
    inner = value.value if instance_of(value, "keras", "Variable") else None
    return id(inner if instance_of(inner, "torch.nn", "Parameter") else value)


def shape_of(value: Any) -> tuple[int, ...]:
    if instance_of(value, "torch.nn.parameter", "UninitializedTensorMixin"):
        return ()
    return tuple(getattr(value, "shape", ()))


def is_flat(value: Any) -> bool:
    return sum(size > 1 for size in shape_of(value)) <= 1


def parameters_of(model: Any, *, renumber: bool = False) -> dict[int, Parameter]:
    """Return each parameter by `identity`. `renumber` makes Keras's names the same in any run."""
    found: dict[int, Parameter] = {}
    uses: Counter[str] = Counter()
    for parameter in _walk(model, "", renumber, {}):
        if identity(parameter.value) not in found:
            uses[name := parameter.name] += 1
            name += f"#{uses[name]}" if uses[name] > 1 else ""
            found[identity(parameter.value)] = parameter._replace(name=name)
    return found


def _walk(model: Any, prefix: str, renumber: bool, shards: dict[int, Any]) -> Iterator[Parameter]:
    if instance_of(model, "keras", "Layer"):  # first: on the torch back end it is a Module too
        yield from _walk_keras(model, prefix, renumber)
    elif instance_of(model, "torch.nn", "Module"):
        yield from _walk_torch(model, prefix, renumber, shards)
    elif isinstance(model, Mapping | list | tuple):
        for name, part in model.items() if isinstance(model, Mapping) else enumerate(model):
            yield from _walk(part, f"{prefix}{name}.", renumber, shards)
    elif prefix and hasattr(model, "shape"):
        trainable = getattr(model, "trainable", getattr(model, "requires_grad", False))
        yield Parameter(prefix[:-1], model, trainable)
    else:
        raise OptimizerError(
            "model must be a torch module, a Keras model, or a dict of modules and parameters by "
            f"name, got {type(model).__name__}."
        )


def _walk_torch(
    module: Any, prefix: str, renumber: bool, shards: dict[int, Any]
) -> Iterator[Parameter]:
    shards.update(_fsdp_shards(module))
    for name, value in module.named_parameters(recurse=False):
        value = shards.get(id(value), value)
        yield Parameter(prefix + name, value, value.requires_grad, module)
    for name, value in module.named_buffers(recurse=False):
        yield Parameter(prefix + name, value, False, module)
    parallel = sys.modules["torch"].nn.parallel
    wraps = isinstance(module, parallel.DataParallel | parallel.DistributedDataParallel)
    for name, child in module.named_children():
        inner = prefix if wraps or name in _WRAPPED else f"{prefix}{name}."
        yield from _walk(child, inner, renumber, shards)


def _fsdp_shards(module: Any) -> Iterator[tuple[int, Any]]:
    """Yield the id of each tensor that an FSDP2 module shows, with the shard that is trained.

    After a forward pass with no backward pass, as in a validation, it shows gathered copies.
    """
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            for parameter in group.fsdp_params:
                owner = parameter._module_info
                yield id(getattr(owner.module, owner.param_name)), parameter.sharded_param


def _walk_keras(model: Any, prefix: str, renumber: bool) -> Iterator[Parameter]:
    layers = model._flatten_layers()
    owners = {id(value): layer for layer in layers for value in layer._trainable_variables}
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
