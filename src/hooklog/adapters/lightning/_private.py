"""The one place that touches Lightning's private names. They are the same from 1.9.5 on."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any

from hooklog.adapters.lightning._installed import PACKAGES

# The hooks that can run while a trainer stands interrupted.
_AFTER_A_FAILURE = ("on_exception", "on_save_checkpoint", "state_dict")
_TRIALS = {
    f"{top}.tuner.{name}" for top in PACKAGES for name in ("lr_finder", "batch_size_scaling")
}


def trainer_of(module: Any) -> Any:
    """The module's Trainer, or None. The public property raises instead."""
    trainer = getattr(module, "_trainer", None)
    try:
        return trainer or None
    except ReferenceError:  # before 2.0, the module holds it weakly
        return None


def fabric_of(module: Any) -> Any:
    """The Fabric that set the module up, or None; also before LightningModule.__init__."""
    return getattr(module, "_fabric", None)


def current_hook(module: Any) -> str | None:
    """The hook that Lightning is running. An exception leaves the name itself stale."""
    trainer = trainer_of(module)
    if trainer is None:
        return None
    hook: str | None = module._current_fx_name
    # trainer.interrupted compares enums in Python, which is slow for a check at each call.
    interrupted = trainer.state.status._value_ == "interrupted"
    return None if interrupted and hook not in _AFTER_A_FAILURE else hook


def clearing_stale_hook(trainer_property: property) -> property:
    """`LightningModule.trainer`, except that each run forgets the hook in which the last failed."""

    def set_trainer(module: Any, trainer: Any) -> None:
        # A callback may take the trainer off for a moment, in a hook that is still running.
        if trainer is not None and getattr(module, "_trainer", None) is not None:
            module._current_fx_name = None
        trainer_property.__set__(module, trainer)

    return trainer_property.setter(set_trainer)


def outside_any_hook(state: Mapping[str, Any]) -> dict[str, Any]:
    """A module's state for a copy, which is in no hook even if the original is."""
    return {**state, "_current_fx_name": None}


def native_table(package: ModuleType) -> Mapping[str, Any]:
    """Lightning's own rule of each hook; None where it forbids logging."""
    home = import_module(f"{package.__name__}.trainer.connectors.logger_connector.fx_validator")
    table: Mapping[str, Any] = home._FxValidator.functions
    return table


def earlier_options(module: Any, name: str, add_dataloader_idx: bool) -> dict[str, object]:
    """The options with which the current hook has logged `name` before, if it has."""
    results = module._trainer._results
    if results is None:
        return {}
    key = f"{module._current_fx_name}.{name}"
    if add_dataloader_idx and results.dataloader_idx is not None:
        key += f".{results.dataloader_idx}"
    if key not in results:
        return {}
    meta = results[key].meta
    plain = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph")
    options = {option: getattr(meta, option) for option in plain}
    options["rank_zero_only"] = meta.sync.rank_zero_only
    if module._trainer.world_size > 1:
        options["sync_dist"] = meta.sync.should
    return options


def logger_step(trainer: Any) -> int:
    """The loggers' axis. Unlike `global_step`, it does not count each of several optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_in_batch(trainer: Any) -> bool:
    """Whether Lightning is now delivering step values, not epoch values."""
    connector = trainer._logger_connector
    if hasattr(connector, "_epoch_end_reached"):  # before 2.0
        return not connector._epoch_end_reached
    return connector._first_loop_iter is not None


def is_tuning() -> bool:
    """Whether the Tuner is making a trial run, which it hides from the loggers."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in _TRIALS:
        frame = frame.f_back
    return frame is not None


def listen(trainer: Any, make_listener: Callable[[Any], Callable[..., None]]) -> None:
    """Once for each trainer: have a listener hear what it sends to its loggers, if it has any."""
    connector = trainer._logger_connector
    if "log_metrics" not in vars(connector):
        connector.log_metrics = partial(_tell, connector, make_listener(connector.trainer))


def _tell(connector: Any, listener: Callable[..., None], metrics: Any, step: Any = None) -> None:
    type(connector).log_metrics(connector, metrics, step)
    listener(metrics, step)


def write(trainer: Any, metrics: Mapping[str, Any]) -> None:
    """Send a row to the loggers now, unheard by the listener."""
    connector = trainer._logger_connector
    type(connector).log_metrics(connector, metrics)


def show(trainer: Any, *, monitors: Mapping[str, Any], progress_bar: Mapping[str, float]) -> None:
    """The public properties would reduce the open epoch first, which is a collective."""
    trainer._logger_connector._callback_metrics.update(monitors)
    trainer._logger_connector._progress_bar_metrics.update(progress_bar)


def batch_value(metric: Any) -> Any:
    """What a torchmetrics Metric computed for its last batch, or None."""
    return metric._forward_cache


def forget_hyperparameters(module: Any, names: Iterable[str]) -> None:
    for name in names:
        del module.hparams[name]
        module._hparams_initial.pop(name, None)


def monitored_keys(trainer: Any) -> list[str]:
    """The keys that monitors can see now. The public property would reduce the open epoch."""
    return list(trainer._logger_connector._callback_metrics)


def validation_loaders(trainer: Any) -> int | None:
    """How many loaders a validation tells apart by a suffix; None if that is not settled."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if trainer.reload_dataloaders_every_n_epochs:
        return None
    if not hasattr(loop, "_combined_loader"):  # before 2.0
        return len(trainer.val_dataloaders or ()) or None
    loader = loop._combined_loader
    if loader is None:
        given = loop._data_source.instance
        is_flat = isinstance(given, list) and all(hasattr(it, "dataset") for it in given)
        return len(given) if is_flat else 1 if hasattr(given, "batch_sampler") else None
    return len(loader.flattened) if loader._mode == "sequential" else None


def batches_between_validations(trainer: Any) -> float:
    """0 before the training loader is set up, and where validation goes by the clock."""
    by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
    return 0 if by_clock else getattr(trainer, "val_check_batch", None) or 0


def decides_at_epoch_end(early_stopping: Any) -> bool:
    """Whether it decides when a training epoch ends, and not when a validation does."""
    return bool(getattr(early_stopping, "_check_on_train_epoch_end", False))
