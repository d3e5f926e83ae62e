"""Lightning's private names, where they differ between its versions or need a reason."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any

from hooklog.adapters.lightning._installed import PACKAGES, package_of

_STAGES = {"validate": "val", "sanity_check": "val", "test": "test", "predict": "predict"}
_TUNER = {f"{top}.tuner.{name}" for top in PACKAGES for name in ("lr_finder", "batch_size_scaling")}
_SIGNAL_HANDLERS = {f"{top}.trainer.connectors.signal_connector" for top in PACKAGES}


def trainer_of(module: Any) -> Any:
    """The module's Trainer, or None. The public property raises instead."""
    try:
        return vars(module).get("_trainer") or None
    except ReferenceError:  # before 2.0, the module holds it weakly
        return None


def status_of(trainer: Any) -> str:
    """Lightning compares its enums in Python, which is slow for a check at each call."""
    return str(trainer.state.status._value_)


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
def moved_to(trainer: Any, step: int, epoch: int) -> Iterator[None]:
    """Set the counters back for a late row, as Lightning itself does for an epoch's row."""
    loop, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress.current
    now = loop._batches_that_stepped, epochs.completed
    loop._batches_that_stepped, epochs.completed = step, epoch
    try:
        yield
    finally:
        loop._batches_that_stepped, epochs.completed = now


def batch_number(trainer: Any) -> int:
    """The number of the running batch in its epoch, from 1."""
    loop = trainer._active_loop
    return int(getattr(loop, "epoch_loop", loop).batch_progress.current.ready)


def is_accumulating(trainer: Any) -> bool:
    """Whether the running training batch ends without an optimizer step."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return bool(is_automatic and trainer.fit_loop._should_accumulate())


def rewind_validation(trainer: Any, is_unfinished: bool) -> None:
    """Have a resumed validation cover all batches. Lightning would run a few, or skip it."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if hasattr(loop, "batch_progress"):
        loop.batch_progress.reset_on_run()
        if is_unfinished:
            loop._restart_stage = "restarted_mid_evaluation"
    elif is_unfinished:  # before 2.0
        loop.dataloader_progress.reset_on_run()
        loop.epoch_loop.batch_progress.reset_on_run()


def is_tuning() -> bool:
    """Whether the Tuner is making a trial run, which it hides from the loggers."""
    return _is_called_from(_TUNER)


def is_aborting(trainer: Any) -> bool:
    """Whether an exception or a signal is being handled, so the other ranks may be anywhere."""
    return status_of(trainer) == "interrupted" or _is_called_from(_SIGNAL_HANDLERS)


def _is_called_from(modules: Collection[str]) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame is not None


def as_tensor(value: Any, is_double: bool = False) -> Any:
    """A number as monitors expect it. It is float32 by default, since MPS has no float64."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return value
    dtype = torch.float64 if is_double else torch.float32
    return torch.tensor(value, dtype=dtype, device="cpu")


def write(trainer: Any, row: Mapping[str, Any]) -> None:
    """Send a row to the loggers, and not to the sinks. The loggers get all of a float's digits."""
    connector = trainer._logger_connector
    plain = getattr(connector, "replaced", connector)
    type(plain).log_metrics(connector, row)
    connector._logged_metrics.update({key: as_tensor(value) for key, value in row.items()})
    if trainer.state.finished:  # nothing else will flush the loggers again
        for logger in trainer.loggers:
            logger.finalize("success")


def show(trainer: Any, *, monitors: Mapping[str, Any], progress_bar: Mapping[str, float]) -> None:
    """The public properties would reduce the open epoch first, which is a collective."""
    trainer._logger_connector._callback_metrics.update(monitors)
    trainer._logger_connector._progress_bar_metrics.update(progress_bar)


def advise(module: Any, message: str) -> None:
    """Give the advice that Lightning would give, in the category that its users filter."""
    package: Any = package_of(type(module))
    package.utilities.rank_zero_warn(
        message, category=package.utilities.warnings.PossibleUserWarning
    )


def forget_hyperparameters(module: Any, names: Iterable[str]) -> None:
    for name in names:
        del module.hparams[name]
        module._hparams_initial.pop(name, None)
