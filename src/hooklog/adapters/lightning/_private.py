"""Lightning's private names, where they differ between its versions or need a reason."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from hooklog.adapters.lightning._installed import PACKAGES

_STAGES = {"validate": "val", "sanity_check": "val", "test": "test", "predict": "predict"}


def trainer_of(module: Any) -> Any:
    """The module's Trainer, or None. The public property raises instead."""
    try:
        return module.__dict__.get("_trainer") or None
    except ReferenceError:  # before 2.0, the module holds it weakly
        return None


def status_of(trainer: Any) -> str | None:
    """Lightning compares its enums in Python, which is slow for a check at each call."""
    try:
        return trainer and trainer.state.status._value_  # type: ignore[no-any-return]
    except ReferenceError:
        return None


def stage_of(trainer: Any) -> str:
    """Between its loops a trainer has no stage, but still knows which of its methods runs."""
    where = trainer.state.stage or trainer.state.fn
    return _STAGES.get(getattr(where, "_value_", ""), "train")


def native_table(package: ModuleType) -> Mapping[str, Any]:
    """Lightning's own rule of each hook; None where it forbids logging."""
    home = import_module(f"{package.__name__}.trainer.connectors.logger_connector.fx_validator")
    table: Mapping[str, Any] = home._FxValidator.functions
    return table


def logger_step(trainer: Any) -> int:
    """The loggers' axis. Unlike `global_step`, it does not count each of several optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


@contextmanager
def at_step(trainer: Any, step: int) -> Iterator[None]:
    """Set the loggers' axis back for a late row, as Lightning itself does for an epoch's row."""
    loop, now = trainer.fit_loop.epoch_loop, logger_step(trainer)
    loop._batches_that_stepped = step
    try:
        yield
    finally:
        loop._batches_that_stepped = now


def batch_number(trainer: Any) -> int:
    """The number of the running batch in its epoch, from 1."""
    loop = trainer._active_loop
    return int(getattr(loop, "epoch_loop", loop).batch_progress.current.ready)


def is_accumulating(trainer: Any) -> bool:
    """Whether the running training batch ends without an optimizer step."""
    if trainer.accumulate_grad_batches == 1 or not trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer.fit_loop._should_accumulate())


def is_after_batches(connector: Any) -> bool:
    """Whether Lightning would now read the epoch values, and not the step values."""
    if hasattr(connector, "_first_loop_iter"):
        return connector._first_loop_iter is None
    return bool(connector._epoch_end_reached)  # before 2.0


def is_tuning() -> bool:
    """Whether the Tuner or a finder is making trial runs, which it hides from the loggers."""
    return is_called_from("tuner.tuning", "tuner.lr_finder", "tuner.batch_size_scaling")


def is_called_from(*modules: str) -> bool:
    """Whether one of these modules of Lightning's is on the stack."""
    names = {f"{package}.{module}" for package in PACKAGES for module in modules}
    return any(frame.f_globals.get("__name__") in names for frame, _ in traceback.walk_stack(None))


def as_tensor(value: Any, is_double: bool = False) -> Any:
    """A number as monitors expect it. It is float32 by default, since MPS has no float64."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if is_double else torch.float32, device="cpu")
