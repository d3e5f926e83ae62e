"""What stands in for a Trainer's logger connector while it runs a module with the mixin."""

from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from hooklog import HookLogError, InvalidLogError, KeyConflictError, Levels
from hooklog.adapters.lightning import _batch_size, _peers, _private, _rows
from hooklog.adapters.lightning._call import Call, is_metric, is_tensor
from hooklog.adapters.lightning._series import Series, Settings
from hooklog.integration import Reporter, printable

if TYPE_CHECKING:
    _LoggerConnector = Any
else:
    _LoggerConnector = object  # the real base depends on the package: see `install`

_PASS_THE_SIZE = "Pass batch_size= to self.log()."


class Connector(_LoggerConnector):  # type: ignore[misc]
    """Follows one run in either mode. Lightning's loops call the methods that use `super()`.

    Attributes:
        replaced: Lightning's own connector, which comes back when the run ends.
        peers: The other ranks, if there are any.
        batch: The number of the running batch in its epoch, from 1; None between batches.
        loader: The index of the running data loader, if there are several.
        series_by_key: What has been logged, by stage and key.
        incomplete: The stages whose epoch was resumed without its earlier values.
    """

    def __init__(self, replaced: Any, module: Any, reporter: Reporter) -> None:
        self.__dict__.update(vars(replaced))
        self.replaced, self.module, self.reporter = replaced, module, reporter
        self.is_distributed: bool = self.trainer.world_size > 1
        self.peers = _peers.connect(self.trainer, module.hooklog_group, self.own_values)
        self.batch: int | None = None
        self.loader: int | None = None
        self.series_by_key: dict[tuple[str, str], Series] = {}
        self.incomplete: set[str] = set()
        self._series_by_call: dict[tuple[str, str, str, int | None], Series] = {}
        self._series_by_metric: dict[str | None, tuple[str, Series]] = {}
        self._attributes: dict[int, str] = {}
        self._started: set[str] = set()
        self._results: Any = None
        self._evaluation_steps: dict[str, int] = {}
        if self.trainer.state.fn == "fit":
            vars(self.trainer.fit_loop).pop("state_dict", None)  # that of an earlier, exact fit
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
        if self.peers:
            self.peers.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the trainer is not running, so it gets a plain connector."""
        state = {name: getattr(self, name) for name in vars(self.replaced)}
        return type(self.replaced), (None,), state

    @property
    def stage(self) -> str:
        return _private.stage_of(self.trainer)

    # What the two modes do differently

    def collect(self, call: Call, hook: str, levels: Levels) -> None:
        """Take a call that the rules allow."""
        raise NotImplementedError

    def on_wrong_value(self, error: HookLogError, outcome: str) -> None:
        """React to a call that Lightning accepts, but gives a wrong value for."""
        raise NotImplementedError

    def own_values(self) -> Any:
        """What a checkpoint needs from this rank."""

    # Checking a call

    def check(self, call: Call, hook: str, levels: Levels) -> tuple[Series, Any]:
        """Return the call's series and weight, or raise. Nothing is logged."""
        settings = Settings.of(call, levels, self.is_distributed, self._metric_attribute(call))
        site = self.stage, hook, call.name, self.loader if settings.add_dataloader_idx else None
        series = self._series_by_call.get(site)
        if series is None:
            series = Series.of(call, hook, self.loader, settings)
            self.add_series(self.stage, series)
            self._series_by_call[site] = series
        elif series.settings != settings or series.loader != self.loader:
            raise series.option_conflict(call.name, settings)
        weight = call.options["batch_size"]
        if weight is not None:
            return series, weight
        is_mean = (
            settings.on_epoch and settings.reduce_fx == "mean" and not settings.metric_attribute
        )
        return series, self._infer_batch_size(series) if is_mean and self.batch else 1

    def check_all(self, calls: list[Call], hook: str, levels: Levels) -> None:
        """Check several calls. If one is refused, none of them leaves a trace."""
        known = dict(self.series_by_key), dict(self._series_by_call), dict(self._series_by_metric)
        try:
            for call in calls:
                for leaf in call.leaves():
                    self.check(leaf, hook, levels)
        except HookLogError:
            self.series_by_key, self._series_by_call, self._series_by_metric = known
            raise

    def add_series(self, stage: str, series: Series) -> None:
        """Compare a new series with the known ones, and remember it."""
        for key in series.keys:
            if other := self.series_by_key.get((stage, key)):
                outcome = "Lightning overwrites one value with the other."
                self.on_wrong_value(other.key_conflict(key, series), outcome)
                break
        if series.settings.metric_attribute:
            self._add_metric(stage, series)
        if stage in self.incomplete and series.epoch_key and self.batch:
            self.reporter.warn(
                "This run resumed in the middle of an epoch, and the checkpoint lacks some of the "
                "values logged before it. That epoch's results leave them out.\nSave at the end of "
                "an epoch, or set hooklog_exact = True on the module and save with ModelCheckpoint."
            )
        self.series_by_key.update({(stage, key): series for key in series.keys})

    def _add_metric(self, stage: str, series: Series) -> None:
        attribute = series.settings.metric_attribute
        other_stage, other = self._series_by_metric.get(attribute, (stage, series))
        subject = printable(f"The Metric `{attribute}` is logged")
        if other_stage != stage:
            places = f"`{other.hook}`", f"`{series.hook}`"
            problem = f"{subject} in both {' and '.join(places)}.\nGive each stage its own Metric."
            error = KeyConflictError(series.key, "value", places, problem)
            self.on_wrong_value(error, "Lightning counts training batches in the validation value.")
        elif series.epoch_key and len({other.loader, series.loader} - {None}) == 2:
            self.reporter.warn(
                f"{subject} for several data loaders, and is not reset between them.\n"
                "Give each loader its own Metric."
            )
        self._series_by_metric[attribute] = stage, series

    def _metric_attribute(self, call: Call) -> str | None:
        if is_tensor(call.value) or not is_metric(call.value):  # the first test is quicker
            return None
        if call.options["metric_attribute"]:
            return str(call.options["metric_attribute"])
        if id(call.value) not in self._attributes:
            self._attributes = {id(part): name for name, part in self.module.named_modules()}
        if id(call.value) not in self._attributes:
            problem = "this Metric is not part of the module.\nKeep it in one of its attributes."
            raise InvalidLogError(call.name, "value", problem)
        return self._attributes[id(call.value)]

    def _infer_batch_size(self, series: Series) -> Any:
        results = self._results
        if results.batch_size is not None:
            return results.batch_size
        sizes = list(dict.fromkeys(_batch_size.lengths_in(results.batch)))
        if len(sizes) != 1:
            found = f"tensors of lengths {sizes[:2]}" if sizes else "no tensor"
            problem = f"its mean needs the batch's size, and the batch holds {found}."
            error = InvalidLogError(series.key, "batch_size", f"{problem}\n{_PASS_THE_SIZE}")
            self.on_wrong_value(error, "The size is a guess, so the mean may be wrong.")
            return sizes[0] if sizes else 1
        # Only the first batch is compared with its loader, since the last one may be short.
        declared = self.batch == 1 and _batch_size.declared_size(
            self.trainer, self.stage, self.loader
        )
        if declared and declared != sizes[0]:
            self.reporter.warn(
                f"This mean is weighted by {sizes[0]}, the length of the batch's tensors, but the "
                f"data loader has batch_size={declared}.\n{_PASS_THE_SIZE}"
            )
        results.batch_size = sizes[0]  # Lightning then need not look through the batch again
        return sizes[0]

    # Following the run

    def on_loop_loaded(self, state: Mapping[str, Any]) -> None:
        """The fit loop has loaded `state`: from a checkpoint, or around a trial of the Tuner."""
        epochs = self.trainer.fit_loop.epoch_progress.current
        self.incomplete = {"train"} if epochs.started > epochs.processed else set()
        self.batch, self._started = None, {"train"}

    def on_batch_start(self, *args: Any, **kwargs: Any) -> None:
        super().on_batch_start(*args, **kwargs)
        self.batch = _private.batch_number(self.trainer)
        self._results = self.trainer._results
        self.loader = self._results.dataloader_idx
        if self.stage not in self._started:
            self._started.add(self.stage)
            if self.batch > 1:
                self.incomplete.add(self.stage)

    def on_batch_end(self) -> None:
        super().on_batch_end()
        self.batch = None

    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self.batch = None

    def _evaluation_epoch_end(self) -> None:
        super()._evaluation_epoch_end()
        self.loader = None

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.write(metrics, "epoch" if _private.is_after_batches(self) else "step", step)

    def write(self, row: Mapping[str, Any], level: _rows.Level, step: int | None = None) -> None:
        """Give a row to the loggers and the sinks. Only an evaluation's batch has a `step`."""
        super().log_metrics(row, step)
        if step is not None and self.stage != "train":
            self._evaluation_steps[self.stage] = step
        if row:
            _rows.send(
                self.module, self.trainer, level, row, self._evaluation_steps.get(self.stage)
            )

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
