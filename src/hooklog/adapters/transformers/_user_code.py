"""What a user's code could do to an evaluation's metrics. Any doubt counts as "it can"."""

import dis
import inspect
from collections.abc import Iterator
from typing import Any

from transformers import Trainer

_LIBRARIES = ("transformers", "torch", "accelerate", "peft", "contextlib", "hooklog")
# Overrides of these never hold an evaluation's metrics after the prefix has been put on.
_STEPS = ("compute_loss", "training_step", "prediction_step", "_prepare_input")
_HARMLESS = (*_STEPS, "__", "create_", "get_", "_get_", "save_model", "_save")


def can_edit_metrics(trainer: Any) -> bool:
    """Whether a key could come about without the prefix of its evaluation set."""
    if any(hasattr(Trainer, n) and not n.startswith(_HARMLESS) for n in _own_methods(trainer)):
        return True
    # The Trainer hands on_log the very dictionary that it goes on to decide on.
    return any(
        _touches(getattr(callback, event, None), argument)
        for callback in trainer.callback_handler.callbacks
        for event, argument in (("on_evaluate", "metrics"), ("on_log", "logs"))
    )


def can_log(trainer: Any) -> bool:
    """Whether any code but the libraries' own runs in a hook."""
    parts = [trainer.compute_metrics, trainer.compute_loss_func, trainer.data_collator]
    parts += [trainer.preprocess_logits_for_metrics, *trainer.callback_handler.callbacks]
    for module in trainer.model.modules():
        parts += [module, module.forward]
        parts += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(not name.startswith("__") for name in _own_methods(trainer)) or any(
        part is not None and not _is_library(part) for part in parts
    )


def _own_methods(trainer: Any) -> Iterator[str]:
    """The names of the methods that the user wrote, in a subclass or as a patch."""
    for cls in type(trainer).__mro__[:-1]:
        for name, it in vars(cls).items():
            patched = inspect.isfunction(it) and not _is_library(it)
            if patched or (hasattr(it, "__get__") and not _is_library(cls)):
                yield name
    for name, value in vars(trainer).items():
        if callable(getattr(Trainer, name, None)) and not _is_library(
            getattr(value, "func", value)
        ):
            yield name


def _touches(method: Any, argument: str) -> bool:
    """Whether a callback's method uses `argument`, or the **kwargs in which it would arrive."""
    if method is None or _is_library(method):
        return False
    if not inspect.isfunction(getattr(method, "__func__", method)):
        return True
    parameters = inspect.getargs(method.__code__)
    name = argument if argument in parameters.args else parameters.varkw
    return any(
        name in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
        for step in dis.get_instructions(method)
        if "FAST" in step.opname or "CELL" in step.opname or "CLOSURE" in step.opname
    )


def _is_library(thing: Any) -> bool:
    # A function's globals tell where it was written, whatever functools.wraps has copied onto it.
    home = getattr(thing, "__globals__", {}).get("__name__", getattr(thing, "__module__", None))
    return str(home).partition(".")[0] in _LIBRARIES
