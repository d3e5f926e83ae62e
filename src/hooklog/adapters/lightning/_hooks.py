"""Which hook of which Trainer a module is in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from hooklog.adapters.lightning import _private

OUTER_RUNS = "_hooklog_outer_runs"
_AS_IT_IS = nullcontext()

# The hooks that can run while a trainer stands interrupted.
_AFTER_A_FAILURE = ("on_exception", "on_save_checkpoint", "state_dict")


def current_hook(module: Any) -> str | None:
    """The hook that Lightning is running. An exception leaves the name itself stale."""
    trainer = _private.trainer_of(module)
    if trainer is None:
        return None
    hook: str | None = module._current_fx_name
    is_stale = _private.status_of(trainer) == "interrupted" and hook not in _AFTER_A_FAILURE
    return None if is_stale else hook


def tracking_runs(trainer_property: property) -> property:
    """`LightningModule.trainer`, whose setter also notes that a run is starting."""

    def set_trainer(module: Any, trainer: Any) -> None:
        # A callback may take the trainer off for a moment, in a hook that is still running.
        if trainer is not None and vars(module).get("_trainer") is not None:
            with in_running_trainer(module):
                outer = _private.trainer_of(module), current_hook(module)
            runs = [*vars(module).get(OUTER_RUNS, ()), outer]
            vars(module)[OUTER_RUNS] = [
                run for run in runs if is_running(run[0]) and run[0].state is not trainer.state
            ]
            vars(module)["_current_fx_name"] = None
        trainer_property.__set__(module, trainer)

    return trainer_property.setter(set_trainer)


def in_running_trainer(module: Any) -> AbstractContextManager[None]:
    """Attach the module to the outer Trainer, if one that ran inside its hook has ended.

    Lightning leaves the module with the inner one. That is put back afterwards, so that a
    program sees the same `self.trainer` whether it logs or not.
    """
    attributes = vars(module)
    for trainer, hook in reversed(attributes.get(OUTER_RUNS, ())):
        if is_running(trainer) and not is_running(attributes["_trainer"]):
            return _attached(attributes, trainer, hook)
    return _AS_IT_IS


@contextmanager
def _attached(attributes: dict[str, Any], trainer: Any, hook: str | None) -> Iterator[None]:
    kept = {name: attributes[name] for name in ("_trainer", "_current_fx_name")}
    attributes.update(_trainer=trainer, _current_fx_name=kept["_current_fx_name"] or hook)
    try:
        yield
    finally:
        attributes.update(kept)


def is_running(trainer: Any) -> bool:
    try:
        return trainer is not None and _private.status_of(trainer) == "running"
    except ReferenceError:  # before 2.0, the module holds it weakly
        return False
