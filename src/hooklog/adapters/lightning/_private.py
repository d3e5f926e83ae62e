"""Every private name of Lightning's and of torchmetrics' that the adapter uses."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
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


# The module


def position_of(module: Any) -> tuple[Any, str | None]:
    """The Trainer that `self.log` goes to and the hook that it runs. Either may be None.

    Lightning leaves a module with the inner of two trainers, also when that one has ended and the
    outer goes on. And an exception leaves the name of the hook stale.
    """
    attributes = module.__dict__
    trainer = attributes.get("_trainer")
    hook = attributes.get(HOOK)
    status = status_of(trainer)
    if status == "running":
        return trainer, hook
    for outer, outer_hook in reversed(attributes.get(OUTER_RUNS, ())):
        if status_of(outer) == "running":
            return outer, hook or outer_hook
    if status is None:
        return None, None
    if status == "interrupted" and hook not in _AFTER_A_FAILURE:
        return trainer, None
    return trainer, hook


def note_outer_runs(module: Any, trainer: Any) -> None:
    """Remember the runs that are still going on as `trainer` takes the module."""
    attributes = module.__dict__
    if trainer is None or attributes.get("_trainer") is None:
        return  # a callback may take the trainer off for a moment, in a hook that still runs
    runs = [*attributes.get(OUTER_RUNS, ()), position_of(module)]
    attributes[HOOK] = None
    attributes[OUTER_RUNS] = [
        (outer, hook)
        for outer, hook in runs
        if status_of(outer) == "running" and outer.state is not trainer.state
    ]


@contextmanager
def attached(module: Any, trainer: Any, hook: str | None) -> Iterator[None]:
    """Return a context in which Lightning's own `log` finds the module at this position."""
    kept = {name: vars(module).get(name) for name in ("_trainer", HOOK)}
    vars(module).update({"_trainer": trainer, HOOK: hook})
    try:
        yield
    finally:
        vars(module).update(kept)


def fabric_of(module: Any) -> Any:
    """The module's Fabric, or None. Lightning 1.9 lacks the public property."""
    return module.__dict__.get("_fabric")


def drop_hyperparameter(module: Any, name: str) -> None:
    del module.hparams[name]
    module._hparams_initial.pop(name, None)


def native_table(package: ModuleType) -> Any:
    """Lightning's own rule of each hook; None where it forbids logging."""
    home = import_module(f"{package.__name__}.trainer.connectors.logger_connector.fx_validator")
    return home._FxValidator.functions


# The loops


def status_of(trainer: Any) -> str | None:
    """The trainer's status as a plain string, since Lightning's enums are slow to compare."""
    try:
        return trainer and trainer.state.status._value_  # type: ignore[no-any-return]
    except ReferenceError:  # before 2.0, a module holds its trainer weakly
        return None


def stage_of(trainer: Any) -> str:
    """The running stage or, between the loops, that of the trainer's running method."""
    where = trainer.state.stage or trainer.state.fn
    return _STAGES.get(where and where._value_, "train")


def logger_step(trainer: Any) -> int:
    """The loggers' axis. Unlike `global_step`, it does not count each of several optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def ended_epochs(trainer: Any) -> int:
    """How many epochs are over. Before 2.0, `current_epoch` waits for an epoch's last hook."""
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


def is_row_due(trainer: Any) -> bool:
    """Whether the loggers get a row when the running training step ends."""
    return bool(trainer._logger_connector.should_update_logs or trainer.fast_dev_run)


def is_last_batch(trainer: Any) -> bool:
    """Whether the epoch has had its last batch. Before 2.0, the public one ignores a limit."""
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def is_validation_due(trainer: Any) -> bool:
    """Whether a validation follows the latest training batch."""
    is_due = trainer.fit_loop.epoch_loop._should_check_val_fx
    if inspect.signature(is_due).parameters:  # which depends on the version
        return bool(is_due(trainer.fit_loop._data_fetcher))
    return bool(is_due())


def completed_batches(trainer: Any) -> int:
    """How many training batches of this epoch a resumed run takes as done."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.completed)


def forget_validation(trainer: Any) -> None:
    """Make `ModelCheckpoint` only warn of a missing key, as before the first validation."""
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
    metric._update_count = updates
    metric._computed = None
    for name, value in state.items():
        setattr(metric, name, value)
    metric.to(metric.device)


# The logger connector


def metric_dicts(trainer: Any) -> SimpleNamespace:
    """The dicts behind `callback_metrics`, `progress_bar_metrics` and `logged_metrics`."""
    connector = trainer._logger_connector
    return SimpleNamespace(
        callback=connector._callback_metrics,
        progress_bar=connector._progress_bar_metrics,
        logged=connector._logged_metrics,
    )


def run_of(trainer: Any) -> "Run | None":
    """The run that follows the trainer now, if there is one."""
    connector = trainer and trainer._logger_connector
    return connector.run if isinstance(connector, Connector) else None


def connect(trainer: Any, run: "Run") -> None:
    """Tell `run` where the trainer's loops stand, until they are torn down."""
    connector = trainer._logger_connector
    if not isinstance(connector, Connector):
        connector.__class__ = _connector_class(type(connector))  # type: ignore[arg-type]
    connector.run = run
    if run.resume:
        trainer.fit_loop.state_dict = partial(_save_fit_loop, trainer, None)
        trainer.fit_loop.load_state_dict = partial(_load_fit_loop, trainer)


@cache
def _connector_class(plain_class: type) -> type:
    return type("Connector", (Connector, plain_class), {"plain_class": plain_class})


def _save_fit_loop(trainer: Any, after_run: str | None, *args: Any, **kwargs: Any) -> Any:
    """Return the fit loop's state with hooklog's, which is `after_run` once the run is over.

    No hook would do: a module may override those, and the Tuner restores only the loop's state.
    """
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
    """Extends the Trainer's logger connector during a run. The loops call these methods.

    Lightning's own methods run too. They have nothing to do, unless a call was passed on.
    """

    run: "Run"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the trainer is not running, so it gets a plain connector."""
        state = {name: value for name, value in vars(self).items() if name != "run"}
        return self.plain_class, (None,), state

    def on_batch_start(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        super().on_batch_start(batch, *args, **kwargs)
        self.run.start_batch(batch, self.trainer._results.dataloader_idx)

    def on_batch_end(self) -> None:
        super().on_batch_end()
        self.run.end_batch()

    def update_train_step_metrics(self) -> None:
        if is_accumulating(self.trainer):
            return
        is_due = is_row_due(self.trainer)
        if is_due:
            super().update_train_step_metrics()
        self.run.end_training_step(is_row_due=is_due)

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
        return {**super().update_eval_epoch_metrics(), **self.run.evaluation_row()}

    def update_train_epoch_metrics(self) -> None:
        self.run.write_training_epoch(logger_step(self.trainer))
        super().update_train_epoch_metrics()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        level: Any = "step" if self.run.epoch.is_in_batches else "epoch"
        self.run.rows.write(level, metrics, batch=step)

    def reset_results(self) -> None:
        super().reset_results()
        self.run.reset()

    def teardown(self) -> None:
        try:
            if self.run.resume:  # for a checkpoint after the run, or after its exception
                text = self.run.resume.finish()
                self.trainer.fit_loop.state_dict = partial(_save_fit_loop, self.trainer, text)
            self.run.close()
        finally:
            super().teardown()
            del self.run
            self.__class__ = self.plain_class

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
