"""Which hook of which Trainer a module is in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from hooklog.adapters.lightning._private import status_of, trainer_of

OUTER_RUNS = "_hooklog_outer_runs"
_UNCHANGED = nullcontext()

# The hooks that can run while a trainer stands interrupted.
_AFTER_A_FAILURE = ("on_exception", "on_save_checkpoint", "state_dict")


def current_hook(module: Any) -> str | None:
    """The hook that Lightning is running. An exception leaves the name itself stale."""
    status = status_of(module.__dict__.get("_trainer"))
    hook: str | None = module.__dict__.get("_current_fx_name")
    is_stale = status is None or (status == "interrupted" and hook not in _AFTER_A_FAILURE)
    return None if is_stale else hook


def before_run(module: Any, trainer: Any) -> None:
    """Remember the runs that are still going on as `trainer` takes the module."""
    with in_running_trainer(module):
        runs = [*vars(module).get(OUTER_RUNS, ()), (trainer_of(module), current_hook(module))]
    vars(module)["_current_fx_name"] = None
    vars(module)[OUTER_RUNS] = [
        (outer, hook)
        for outer, hook in runs
        if status_of(outer) == "running" and outer.state is not trainer.state
    ]


def in_running_trainer(module: Any) -> AbstractContextManager[None]:
    """Attach the module to the outer Trainer, if one that ran inside its hook has ended.

    Lightning leaves the module with the inner one. That is put back afterwards, so that a
    program sees the same `self.trainer` whether it logs or not.
    """
    attributes = module.__dict__
    for trainer, hook in reversed(attributes.get(OUTER_RUNS, ())):
        if status_of(trainer) == "running" and status_of(attributes["_trainer"]) != "running":
            return _attached(attributes, trainer, hook)
    return _UNCHANGED


@contextmanager
def _attached(attributes: dict[str, Any], trainer: Any, hook: str | None) -> Iterator[None]:
    kept = {name: attributes[name] for name in ("_trainer", "_current_fx_name")}
    attributes.update(_trainer=trainer, _current_fx_name=kept["_current_fx_name"] or hook)
    try:
        yield
    finally:
        attributes.update(kept)
