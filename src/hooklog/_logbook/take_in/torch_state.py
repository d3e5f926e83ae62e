"""What torch is doing with the code that logs: compiling it, or running it for the second time."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from hooklog._logbook.values import is_compiling


def probes() -> tuple[Callable[[], bool], Callable[[], int], Any]:
    """Return torch's own functions for the quick path, which cannot afford to look them up.

    Returns:
        Whether the code may be compiling; the running backward pass, or -1; and the tensor class.
    """
    if "torch" not in sys.modules:
        return _torch_is_loaded, _no_backward_pass, None
    torch = sys.modules["torch"]
    return (
        getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", is_compiling),
        getattr(sys.modules.get("torch._C"), "_current_graph_task_id", _no_backward_pass),
        getattr(torch, "Tensor", None),
    )


def _torch_is_loaded() -> bool:
    return "torch" in sys.modules


def _no_backward_pass() -> int:
    return -1


def is_recomputing() -> bool:
    """Return whether activation checkpointing is repeating a forward pass.

    That happens inside the backward pass, as gradient hooks do, whose values count.
    """
    if probes()[1]() < 0:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module in ("torch.autograd", "torch.autograd.graph"):  # the innermost backward pass
            return False
        if function == "recompute_fn" and module == "torch.utils.checkpoint":
            return True
        # The reentrant kind is an autograd function: torch's, Megatron's, DeepSpeed's.
        if function == "backward" and "Checkpoint" in type(frame.f_locals.get("ctx")).__name__:
            return True
        frame = frame.f_back
    return False
