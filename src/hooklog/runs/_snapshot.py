"""What a snapshot holds, section by section."""

import random
import sys
from typing import Any

import numpy as np

from hooklog.runs._models import parameters_of
from hooklog.runs._optimizers import OptimizerView, as_list, view_optimizers
from hooklog.runs._values import class_name, instance_of, state_bytes


def take_snapshot(model: Any, optimizers: Any, schedulers: Any, config: Any) -> dict[str, Any]:
    """Return each section by name. The arguments are those of `RunRecorder.snapshot`."""
    known = {} if model is None else parameters_of(model, renumber=True)
    views = view_optimizers(optimizers, known)
    # Sorted by name, so that the order in which they were passed makes no difference.
    views.sort(key=lambda view: min((each.name for each in view.parameters), default=""))
    state: dict[str | int, Any] = {i: view.shared for i, view in enumerate(views) if view.shared}
    for index, view in enumerate(views):
        for name, slots in view.state.items():
            state[f"{name} in optimizer {index}" if name in state else name] = slots

    generators: dict[str, Any] = {
        "python": state_bytes(random.getstate()),
        "numpy": state_bytes(np.random.get_state(legacy=False)),
    }
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            generators["cuda"] = torch.cuda.get_rng_state()
    parameters: dict[str, Any] = {}
    for parameter in known.values():
        section = generators if "seed_generator_state" in parameter.name else parameters
        section[parameter.name] = parameter.value
    return {
        "config": {} if config is None else config,
        "random": generators,
        "optimizers": [_settings(view) for view in views],
        "schedulers": [_scheduler(scheduler) for scheduler in as_list(schedulers)],
        "parameters": parameters,
        "state": state,
    }


def _settings(view: OptimizerView) -> dict[str, Any]:
    """Return an optimizer's options. A group is named after its alphabetically first parameter."""
    groups = {}
    group_of: dict[str, str] = {}
    for group in view.groups:
        names = [parameter.name for parameter in group.parameters]
        first = min(names, default="")
        groups[first] = group.options
        group_of |= dict.fromkeys(names, first)
    return {"class": view.name, "defaults": view.defaults, "groups": groups, "group_of": group_of}


def _scheduler(scheduler: Any) -> Any:
    if instance_of(scheduler, "accelerate.scheduler", "AcceleratedScheduler"):
        scheduler = scheduler.scheduler
    if not hasattr(scheduler, "state_dict"):
        return scheduler
    state = {"class": class_name(type(scheduler)), **scheduler.state_dict()}
    if "_schedulers" in state:  # a chain's own state leaves out the classes of its links
        state["_schedulers"] = [_scheduler(link) for link in scheduler._schedulers]
    return state
