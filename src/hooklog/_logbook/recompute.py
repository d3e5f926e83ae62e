"""Recognising a forward pass that activation checkpointing runs for the second time."""

import sys
from types import FrameType


def is_recomputing() -> bool:
    """Return whether the caller runs inside such a pass. A gradient hook does not."""
    core = sys.modules.get("torch._C")
    if getattr(core, "_current_graph_task_id", lambda: -1)() == -1:  # no backward pass is running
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
