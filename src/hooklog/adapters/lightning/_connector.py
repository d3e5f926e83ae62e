"""What stands in for a Trainer's logger connector while it runs a module with the mixin."""

import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from hooklog import HookLogError, InvalidLogError, KeyConflictError, Levels
from hooklog.adapters.lightning import _batch_size, _private, _rows
from hooklog.adapters.lightning._call import Call
from hooklog.adapters.lightning._ranks import Ranks
from hooklog.adapters.lightning._series import Series, SeriesTable
from hooklog.integration import Reporter, printable

if TYPE_CHECKING:
    _LoggerConnector = Any
else:
    _LoggerConnector = object  # the real base depends on the package: see `install`

EPOCH_END_HOOKS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")
_AFTER_ALL_LOADERS = sys.maxsize
_PASS_THE_SIZE = "Pass batch_size= to self.log()."


class Connector(_LoggerConnector):  # type: ignore[misc]
    """Follows one run for either mode. Lightning's loops call the methods that use `super()`.

    Attributes:
        replaced: Lightning's own connector, which comes back when the run ends.
        batch: The number of the running batch in its epoch, from 1; None between batches.
        loader: The index of the running data loader, if there are several.
        incomplete: The stages whose epoch was resumed without its earlier values.
    """

    def __init__(self, replaced: Any, module: Any, reporter: Reporter) -> None:
        self.__dict__.update(vars(replaced))
        self.replaced, self.module, self.reporter = replaced, module, reporter
        self.ranks = Ranks(self.trainer, module.hooklog_group)
        self.table = SeriesTable(module, self.ranks.are_several)
        self.batch: int | None = None
        self.loader: int | None = None
        self.incomplete: set[str] = set()
        self._started: set[str] = set()
        self._sizes: list[int] | None = None
        self._is_in_epoch = False
        self._evaluation_steps: dict[str, int] = {}
        self.trainer.fit_loop.load_state_dict = partial(_load_loop_state, self.trainer)

    @classmethod
    def install(cls, trainer: Any, module: Any, reporter: Reporter) -> "Connector":
        if isinstance(trainer._logger_connector, Connector):
            trainer._logger_connector.uninstall()
        plain = trainer._logger_connector
        connector: Connector = _on_top_of(cls, type(plain))(plain, module, reporter)  # type: ignore[arg-type]
        trainer._logger_connector = connector
        return connector

    def uninstall(self) -> None:
        vars(self.replaced).update({name: getattr(self, name) for name in vars(self.replaced)})
        self.trainer._logger_connector = self.replaced

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the trainer is not running, so it gets a plain connector."""
        state = {name: getattr(self, name) for name in vars(self.replaced)}
        return type(self.replaced), (None,), state

    @property
    def stage(self) -> str:
        return _private.stage_of(self.trainer)

    @property
    def position(self) -> int:
        """Where a batch's exchanges between ranks stand. Its loader's end is at one more."""
        return 2 * (self.loader or 0)

    def collect(
        self, call: Call, hook: str, levels: Levels, native_log: Callable[[], None]
    ) -> None:
        """Take a call that the rules allow. `native_log` leaves it to Lightning."""
        raise NotImplementedError

    def on_wrong_value(self, error: HookLogError, outcome: str) -> None:
        """React to a call that Lightning accepts, but gives a wrong value for."""
        raise NotImplementedError

    def on_epoch_values_due(self, position: int) -> None:
        """Called on all ranks before each point at which Lightning may read epoch values."""
        raise NotImplementedError

    def on_hook_change(self, previous: str | None, hook: str | None) -> None:
        if previous is None and hook in EPOCH_END_HOOKS:
            self.on_epoch_values_due(_AFTER_ALL_LOADERS)

    def check(self, call: Call, hook: str, levels: Levels) -> tuple[Series, bool, Any]:
        """Return the call's series, whether that is new, and its weight. Nothing is logged."""
        stage = self.stage
        series, is_new = self.table.find(stage, hook, self.loader, call, levels)
        if is_new:
            self.check_new(stage, series)
        weight = call.options["batch_size"]
        if weight is None:
            weight = self._inferred_weight(series, is_new)
        return series, is_new, weight

    def check_new(self, stage: str, series: Series) -> None:
        if clash := self.table.key_clash(stage, series):
            self.on_wrong_value(clash, "Lightning overwrites one value with the other.")
        other_stage, other = self.table.metric_user(series) or (stage, series)
        metric = printable(f"The Metric `{series.settings.metric_attribute}` is logged")
        if other_stage != stage:
            places = f"`{other.hook}`", f"`{series.hook}`"
            problem = (
                f"{metric} in both {places[0]} and {places[1]}.\nGive each stage its own Metric."
            )
            error = KeyConflictError(series.key, "value", places, problem)
            self.on_wrong_value(error, "Lightning counts training batches in the validation value.")
        elif (
            other.loader != series.loader
            and series.epoch_key
            and None not in (other.loader, series.loader)
        ):
            self.reporter.warn(
                f"{metric} for several data loaders, and is not reset between them.\n"
                "Give each loader its own Metric."
            )
        if stage in self.incomplete and series.epoch_key and self.batch is not None:
            self.reporter.warn(
                "This run resumed in the middle of an epoch, and the checkpoint lacks some of the "
                "values logged before it. That epoch's results leave them out.\nSave at the end of "
                "an epoch, or set hooklog_exact = True on the module and save with ModelCheckpoint."
            )

    def _inferred_weight(self, series: Series, is_new: bool) -> int:
        settings = series.settings
        is_mean = settings.on_epoch and settings.reduce_fx == "mean"
        if not is_mean or settings.metric_attribute or self.batch is None:
            return 1
        if self._sizes is None:
            self._sizes = _batch_size.sizes_of(self.trainer._results.batch)
        if len(self._sizes) != 1:
            found = f"tensors of lengths {self._sizes}" if self._sizes else "no tensor"
            problem = f"its mean needs the batch's size, and the batch holds {found}."
            error = InvalidLogError(series.key, "batch_size", f"{problem}\n{_PASS_THE_SIZE}")
            self.on_wrong_value(error, "The size is a guess, so the mean may be wrong.")
        elif is_new:
            self._compare_with_loader(self._sizes[0])
        return next(iter(self._sizes), 1)

    def _compare_with_loader(self, size: int) -> None:
        """Only in the first batch, since the last one may be short."""
        if self.batch != 1:
            return
        declared = _batch_size.declared_size(self.trainer, self.stage, self.loader)
        if declared not in (None, size):
            self.reporter.warn(
                f"This mean is weighted by {size}, the length of the batch's tensors, but the "
                f"data loader has batch_size={declared}.\n{_PASS_THE_SIZE}"
            )

    def on_loop_loaded(self, state: Mapping[str, Any]) -> None:
        """The fit loop has loaded `state`: from a checkpoint, or around a trial of the Tuner."""
        epochs = self.trainer.fit_loop.epoch_progress.current
        self.incomplete = {"train"} if epochs.started > epochs.processed else set()
        self.batch, self._started = None, set()

    def on_batch_start(self, *args: Any, **kwargs: Any) -> None:
        super().on_batch_start(*args, **kwargs)
        self.batch = _private.batch_number(self.trainer)
        self.loader = self.trainer._results.dataloader_idx
        self._sizes, self._is_in_epoch = None, True
        if self.stage not in self._started and self.batch > 1:
            self.incomplete.add(self.stage)
        self._started.add(self.stage)

    def on_batch_end(self) -> None:
        super().on_batch_end()
        self.batch = None

    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self.batch, self._is_in_epoch = None, False
        # Lightning never computes what the sanity check logged for one of several loaders.
        if self.loader is None or not self.trainer.sanity_checking:
            self.on_epoch_values_due(self.position + 1)

    def _evaluation_epoch_end(self) -> None:
        super()._evaluation_epoch_end()
        self.loader = None

    def on_epoch_end(self) -> None:
        self.on_epoch_values_due(_AFTER_ALL_LOADERS)
        super().on_epoch_end()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        if step is not None and not self.trainer.training:
            self._evaluation_steps[self.stage] = step
        level: _rows.Level = "step" if self._is_in_epoch else "epoch"
        stage_step = self._evaluation_steps.get(self.stage)
        _rows.send(self.module, self.trainer, level, metrics, stage_step)

    def teardown(self) -> None:
        super().teardown()
        self.uninstall()


def _load_loop_state(trainer: Any, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
    type(trainer.fit_loop).load_state_dict(trainer.fit_loop, state, *args, **kwargs)
    if isinstance(trainer._logger_connector, Connector):
        trainer._logger_connector.on_loop_loaded(state)


@cache
def _on_top_of(ours: type, lightnings: type) -> type:
    return type(ours.__name__, (ours, lightnings), {})
