"""Lightning's options for each logged name. The logbook has the values, and finds other clashes."""

import sys
from typing import Any, NamedTuple

from hooklog import InvalidLogError, KeyConflictError, Levels
from hooklog.adapters.lightning._call import Call, is_torchmetric
from hooklog.integration import Reporter, key_names, printable


class LoggedKey(NamedTuple):
    """One name in one stage, with what all its calls must agree on. `is_double` may differ."""

    name: str
    hook: str
    on_step: bool
    on_epoch: bool
    reduce_fx: Any = "mean"
    prog_bar: bool = False
    logger: bool = True
    sync_dist: bool | None = None
    add_dataloader_idx: bool = True
    loader: int | None = None
    metric_attribute: str | None = None
    is_double: bool = False

    @property
    def keys(self) -> tuple[Any, Any]:
        """The logbook's keys of the step value and of the epoch value. One may be None."""
        return key_names(self.name, Levels(self.on_step, self.on_epoch))

    @property
    def suffix(self) -> str:
        """What Lightning adds to the name and the keys."""
        has_suffix = self.add_dataloader_idx and self.loader is not None
        return f"/dataloader_idx_{self.loader}" if has_suffix else ""


class SeriesTable:
    """The series of one run of `module`. On one rank, `sync_dist=True` is as good as none."""

    def __init__(self, module: Any, reporter: Reporter, is_distributed: bool) -> None:
        self._module, self._reporter, self._is_distributed = module, reporter, is_distributed
        self._by_name: dict[tuple[str, str], LoggedKey] = {}
        self._by_key: dict[tuple[str, int | None, str], LoggedKey] = {}
        self._by_metric: dict[str | None, tuple[str, LoggedKey]] = {}
        self._attributes: dict[int, str] = {}

    def find(self, stage: str, loader: int | None, key: str) -> LoggedKey:
        """A step key that only another rank has logged gets Lightning's defaults."""
        found = self._by_key.get((stage, loader, key))
        return found or LoggedKey(key, "", True, False, loader=loader)

    def learn(self, stage: str, series: LoggedKey) -> None:
        """Note a series that another rank has logged, or the run before a resume."""
        for key in series.keys:
            self._by_key.setdefault((stage, series.loader, key), series)

    def add(self, stage: str, series: LoggedKey) -> bool:
        """Note a series that this rank has logged, and return whether it is new."""
        if self._by_name.setdefault((stage, series.name + series.suffix), series) is not series:
            return False
        self._by_key.update({(stage, series.loader, key): series for key in series.keys})
        self._by_metric[series.metric_attribute] = stage, series
        return True

    def series_of(
        self, call: Call, stage: str, hook: str, loader: int | None, levels: Levels
    ) -> list[LoggedKey]:
        """Return the series of each of the call's values, or raise. Nothing is noted."""
        torch, found = sys.modules["torch"], []
        options = (
            levels.on_step,
            levels.on_epoch,
            call.reduction,
            bool(call.option("prog_bar")),
            call.option("logger") is None or bool(call.option("logger")),
            None if call.sync_dist and not self._is_distributed else call.sync_dist,
            bool(call.option("add_dataloader_idx")),
        )
        for name, value in call.items:
            attribute = self._attribute_of(name, value, call) if is_torchmetric(value) else None
            dtypes = getattr(value, "dtype", None), torch.get_default_dtype()
            is_double = dtypes[0] is torch.float64 or dtypes[1] is torch.float64
            name = str.__str__(name)  # a member of a string enum would format as its name
            series = LoggedKey(name, hook, *options, loader, attribute, is_double)
            known = self._by_name.get((stage, name + series.suffix))
            if known is None:
                self._check_new(stage, series)
            elif known[:-1] != series[:-1]:
                raise _conflict(known, series)
            found.append(series)
        return found

    def _check_new(self, stage: str, series: LoggedKey) -> None:
        if series.add_dataloader_idx and "/dataloader_idx_" in series.name:
            problem = "Lightning adds `/dataloader_idx_N` itself.\nLeave it out of the name."
            raise InvalidLogError(series.name, "name", problem)
        if series.reduce_fx not in ("mean", "sum", "min", "max"):
            problem = f"reduce_fx must be mean, sum, min or max, got {series.reduce_fx!r}."
            fix = "For any other reduction, log a torchmetrics Metric."
            raise InvalidLogError(series.name, "reduce_fx", f"{problem}\n{fix}")
        if series.metric_attribute is None:
            return
        other_stage, other = self._by_metric.get(series.metric_attribute, (stage, series))
        subject = printable(f"The Metric `{series.metric_attribute}` is logged")
        if other_stage != stage:
            places = f"`{other.hook}`", f"`{series.hook}`"
            problem = f"{subject} in both {' and '.join(places)}.\nGive each stage its own Metric."
            error = KeyConflictError(series.name, "value", places, problem)
            self._reporter.report(error, "Training batches count in the validation's value.")
        elif series.on_epoch and len({other.loader, series.loader} - {None}) == 2:
            self._reporter.warn(
                f"{subject} for several data loaders, and is not reset between them.\n"
                "Give each loader its own Metric."
            )

    def _attribute_of(self, name: str, metric: Any, call: Call) -> str:
        if call.option("metric_attribute"):
            return str(call.option("metric_attribute"))
        if id(metric) not in self._attributes:
            self._attributes = {id(part): path for path, part in self._module.named_modules()}
        if id(metric) not in self._attributes:
            problem = "this Metric is not part of the module.\nKeep it in one of its attributes."
            raise InvalidLogError(name, "value", problem)
        return self._attributes[id(metric)]


def place_of(name: str) -> tuple[str, int | None]:
    """The stage and the data loader for which the logbook has a stage of this name."""
    stage, _, loader = name.partition("/")
    return stage, int(loader) if loader else None


def _conflict(old: LoggedKey, new: LoggedKey) -> KeyConflictError:
    option = next(it for it in LoggedKey._fields if getattr(old, it) != getattr(new, it))
    places = f"`{old.hook}`", f"`{new.hook}`"
    if option == "hook":
        problem, fix = f"in both {places[0]} and {places[1]}", "Give one of them another name."
    elif option == "loader":
        option, problem = "add_dataloader_idx", "for two data loaders with add_dataloader_idx=False"
        fix = "Leave that option out, or give each loader's value a name of its own."
    else:
        values = " and ".join(f"{option}={getattr(it, option)}" for it in (old, new))
        problem = f"in {places[0]} with {values}"
        fix = f"Pass the same {option} in both calls, or give one of them another name."
    message = printable(f"`{new.name}` is logged {problem}.")
    return KeyConflictError(new.name, option, places, f"{message}\n{fix}")
