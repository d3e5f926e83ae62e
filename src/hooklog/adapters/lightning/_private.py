"""Every private name of Lightning's and of torchmetrics' that the adapter uses."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hooklog.adapters.lightning._run import Run

    LightningsConnector = Any
else:
    LightningsConnector = object  # the real base depends on the package: see `connect`

HOOK = "_current_fx_name"
OUTER_RUNS = "_hooklog_outer_runs"
STATE_KEY = "hooklog"

# The hooks that can run while a trainer stands interrupted.
_AFTER_A_FAILURE = ("on_exception", "on_save_checkpoint", "state_dict")
_STAGES = {"validate": "val", "sanity_check": "val", "test": "test", "predict": "predict"}
_UNCHANGED = nullcontext()


# The module


def trainer_of(module: Any) -> Any:
    """The module's Trainer, or None. The public property raises instead."""
    try:
        return module.__dict__.get("_trainer") or None
    except ReferenceError:  # before 2.0, the module holds it weakly
        return None


def fabric_of(module: Any) -> Any:
    """The module's Fabric, or None. Lightning 1.9 lacks the public property."""
    return module.__dict__.get("_fabric")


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


def current_hook(module: Any) -> str | None:
    """The hook that Lightning is running. An exception leaves the name itself stale."""
    status = status_of(module.__dict__.get("_trainer"))
    hook: str | None = module.__dict__.get(HOOK)
    is_stale = status is None or (status == "interrupted" and hook not in _AFTER_A_FAILURE)
    return None if is_stale else hook


def note_outer_runs(module: Any, trainer: Any) -> None:
    """Remember the runs that are still going on as `trainer` takes the module."""
    if trainer is None or vars(module).get("_trainer") is None:
        return  # a callback may take the trainer off for a moment, in a hook that still runs
    with in_running_trainer(module):
        runs = [*vars(module).get(OUTER_RUNS, ()), (trainer_of(module), current_hook(module))]
    vars(module)[HOOK] = None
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
    kept = {name: attributes[name] for name in ("_trainer", HOOK)}
    attributes.update({"_trainer": trainer, HOOK: kept[HOOK] or hook})
    try:
        yield
    finally:
        attributes.update(kept)


def drop_hyperparameter(module: Any, name: str) -> None:
    del module.hparams[name]
    module._hparams_initial.pop(name, None)


def native_table(package: ModuleType) -> Mapping[str, Any]:
    """Lightning's own rule of each hook; None where it forbids logging."""
    home = import_module(f"{package.__name__}.trainer.connectors.logger_connector.fx_validator")
    table: Mapping[str, Any] = home._FxValidator.functions
    return table


# The loops


def logger_step(trainer: Any) -> int:
    """The loggers' axis. Unlike `global_step`, it does not count each of several optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def ended_epochs(trainer: Any) -> int:
    """Before 2.0, `current_epoch` counts an epoch only after its last hook."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def batch_number(trainer: Any) -> int:
    """The number of the latest batch in its epoch, from 1."""
    loop = trainer._active_loop
    return int(getattr(loop, "epoch_loop", loop).batch_progress.current.ready)


def is_accumulating(trainer: Any) -> bool:
    """Whether the latest training batch ends without an optimizer step."""
    if trainer.accumulate_grad_batches == 1 or not trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer.fit_loop._should_accumulate())


def is_last_batch(trainer: Any) -> bool:
    """Before 2.0, the public property does not know of `limit_train_batches`."""
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def is_validation_due(trainer: Any) -> bool:
    """Whether a validation follows the latest training batch."""
    is_due = trainer.fit_loop.epoch_loop._should_check_val_fx
    fetcher = [trainer.fit_loop._data_fetcher] if inspect.signature(is_due).parameters else []
    return bool(is_due(*fetcher))


def completed_batches(trainer: Any) -> int:
    """How many training batches of this epoch a resumed run takes as done."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.completed)


def forget_validation(trainer: Any) -> None:
    """Until a validation has run, `ModelCheckpoint` only warns of a missing key."""
    trainer.fit_loop.epoch_loop.val_loop._has_run = False


@contextmanager
def discarding_results(trainer: Any) -> Iterator[None]:
    """Return a context in which Lightning's own `log` warns as usual, and keeps no new key."""
    known = set(trainer._results)
    try:
        yield
    finally:
        for key in trainer._results.keys() - known:
            del trainer._results[key]


# Metric objects


def batch_value(metric: Any) -> Any:
    """What the Metric returned when it was last called with a batch, or None."""
    return metric._forward_cache


def metric_state(metric: Any) -> dict[str, Any]:
    """The running state, which `state_dict` leaves out and `metric_state` has only since 1.1."""
    return {name: getattr(metric, name) for name in metric._defaults}


def metric_updates(metric: Any) -> int:
    return int(metric._update_count)


def restore_metric(metric: Any, state: Mapping[str, Any], updates: int) -> None:
    metric._update_count, metric._computed = updates, None
    for name, value in state.items():
        setattr(metric, name, value)
    metric.to(metric.device)


# The logger connector


def shown_metrics(trainer: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dicts behind `callback_metrics`, `progress_bar_metrics` and `logged_metrics`."""
    connector = trainer._logger_connector
    return connector._callback_metrics, connector._progress_bar_metrics, connector._logged_metrics


def give_to_loggers(trainer: Any, row: Mapping[str, Any], step: int | None) -> None:
    """Write a row as Lightning does, but leave `logged_metrics` its newer values, as tensors."""
    connector = trainer._logger_connector
    lightnings = type(connector.replaced if isinstance(connector, Connector) else connector)
    logged, connector._logged_metrics = connector._logged_metrics, {}
    try:
        lightnings.log_metrics(connector, row, step)
    finally:
        connector._logged_metrics = logged


def run_of(trainer: Any) -> "Run | None":
    connector = trainer and trainer._logger_connector
    return connector.run if isinstance(connector, Connector) else None


def connect(trainer: Any, run: "Run") -> None:
    """Tell `run` where the trainer's loops stand, until they are torn down."""
    if isinstance(trainer._logger_connector, Connector):
        trainer._logger_connector.disconnect()
    replaced = trainer._logger_connector
    trainer._logger_connector = _connector_class(type(replaced))(replaced, run)  # type: ignore[arg-type]
    if run.resume:
        trainer.fit_loop.state_dict = partial(_save_fit_loop, trainer, None)
        trainer.fit_loop.load_state_dict = partial(_load_fit_loop, trainer)


@cache
def _connector_class(lightnings: type) -> type:
    return type("Connector", (Connector, lightnings), {})


def _save_fit_loop(trainer: Any, after_run: str | None, *args: Any, **kwargs: Any) -> Any:
    """The loop's state is saved whichever hooks a module overrides, and the Tuner restores it."""
    state = type(trainer.fit_loop).state_dict(trainer.fit_loop, *args, **kwargs)
    run = run_of(trainer)
    text = run.resume.save() if run and run.resume else after_run
    if text:
        state[STATE_KEY] = text
    return state


def _load_fit_loop(trainer: Any, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
    type(trainer.fit_loop).load_state_dict(trainer.fit_loop, state, *args, **kwargs)
    run = run_of(trainer)
    if run and run.resume:
        run.resume.load(state.get(STATE_KEY))


class Connector(LightningsConnector):  # type: ignore[misc]
    """Stands in for the Trainer's logger connector, whose methods the loops call.

    Lightning's own methods run too. They have nothing to do, unless a call was passed on.
    """

    def __init__(self, replaced: Any, run: "Run") -> None:
        self.__dict__.update(vars(replaced))
        self.replaced, self.run = replaced, run

    def disconnect(self) -> None:
        vars(self.replaced).update(self._lightnings_state())
        self.trainer._logger_connector = self.replaced

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the trainer is not running, so it gets a plain connector."""
        return type(self.replaced), (None,), self._lightnings_state()

    def _lightnings_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in vars(self.replaced)}

    def on_batch_start(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        super().on_batch_start(batch, *args, **kwargs)
        self.run.start_batch(batch, self.trainer._results.dataloader_idx)

    def on_batch_end(self) -> None:
        super().on_batch_end()
        self.run.end_batch()

    def update_train_step_metrics(self) -> None:
        super().update_train_step_metrics()
        if not is_accumulating(self.trainer):
            self.run.end_training_step(self.should_update_logs or self.trainer.fast_dev_run)

    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self.run.end_batches()

    def _evaluation_epoch_end(self) -> None:
        super()._evaluation_epoch_end()
        self.run.end_loaders()

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        self.run.end_epoch()

    def update_eval_epoch_metrics(self) -> dict[str, Any]:
        return {**super().update_eval_epoch_metrics(), **self.run.epoch_row()}

    def update_train_epoch_metrics(self) -> None:
        self.run.write_training_epoch(logger_step(self.trainer))
        super().update_train_epoch_metrics()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.run.rows.write("step" if self.run.is_in_batches else "epoch", metrics, batch=step)

    def reset_results(self) -> None:
        super().reset_results()
        self.run.reset()

    def teardown(self) -> None:
        try:
            if self.run.resume:  # for a checkpoint after the run, or after its exception
                text = self.run.resume.save_at_the_end()
                self.trainer.fit_loop.state_dict = partial(_save_fit_loop, self.trainer, text)
            self.run.close()
        finally:
            super().teardown()
            self.disconnect()

    @property
    def callback_metrics(self) -> Any:
        self.run.shown.update()
        return super().callback_metrics

    @property
    def logged_metrics(self) -> Any:
        self.run.shown.update()
        return super().logged_metrics

    @property
    def progress_bar_metrics(self) -> Any:
        self.run.shown.update_progress_bar()
        return super().progress_bar_metrics
