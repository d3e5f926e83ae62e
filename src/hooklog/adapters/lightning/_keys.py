"""Lightning's options for each logged name. The values are in the logbook."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hooklog import InvalidLogError, KeyConflictError, Levels
from hooklog.adapters.lightning._call import Call, is_torchmetric
from hooklog.adapters.lightning._installed import torch
from hooklog.integration import Reporter, key_names, printable


class LoggedKey(NamedTuple):
    """One name in one stage, with what all its calls must agree on. Only `is_double` may differ.

    Checkpoints hold these fields, in this order.
    """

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

    def key(self, level: str) -> Any:
        """The logbook's key of the `"step"` or the `"epoch"` value, or None if there is none."""
        return key_names(self.name, Levels(self.on_step, self.on_epoch))[level == "epoch"]

    @property
    def names(self) -> set[str]:
        """Its name and its keys. Monitors know a value by either."""
        return {self.name, self.key("step"), self.key("epoch")} - {None}

    @property
    def suffix(self) -> str:
        """What Lightning adds to the name and to the keys."""
        has_suffix = self.add_dataloader_idx and self.loader is not None
        return f"/dataloader_idx_{self.loader}" if has_suffix else ""


class LoggedKeys:
    """The names that one run has logged.

    It finds their conflicts before the logbook could, which never sees most of the options, gets
    a Metric's value only when the epoch ends, and gets the values of `log_dict` one at a time.
    """

    def __init__(self, reporter: Reporter, is_distributed: bool) -> None:
        self._reporter, self._is_distributed = reporter, is_distributed
        self.own: set[LoggedKey] = set()
        self._by_key: dict[tuple[str, int | None, str], LoggedKey] = {}
        # This rank's own, by stage and by each name under which Lightning shows them.
        self._by_name: dict[tuple[str, str], LoggedKey] = {}
        self._by_metric: dict[str | None, tuple[str, LoggedKey]] = {}
        self._attributes: dict[int, str] = {}
        self._checked: dict[tuple[str, int | None, str], tuple[object, LoggedKey]] = {}

    def find(self, stage: str, loader: int | None, key: str) -> LoggedKey:
        """A step key that only another rank has logged gets Lightning's defaults."""
        found = self._by_key.get((stage, loader, key))
        return found or LoggedKey(key, "", True, False, loader=loader)

    def row(self, stage: str, loader: int | None, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the logbook's `values` that the loggers get, under Lightning's keys."""
        found = {key: self.find(stage, loader, key) for key in values}
        return {key + it.suffix: values[key] for key, it in found.items() if it.logger}

    def learn(self, stage: str, logged: LoggedKey) -> None:
        """Note a name that another rank has logged, or the run before a resume."""
        for key in logged.names:
            self._by_key.setdefault((stage, logged.loader, key), logged)

    def add(self, stage: str, logged: LoggedKey) -> None:
        """Note a name that this rank has logged."""
        self.own.add(logged)
        for key in logged.names:
            self._by_key[stage, logged.loader, key] = logged
            self._by_name[stage, key + logged.suffix] = logged
        self._by_metric[logged.metric_attribute] = stage, logged

    def check(self, call: Call, stage: str, loader: int | None, levels: Levels) -> LoggedKey:
        """Return how the call's value is logged, or raise. A repeated call takes one look-up."""
        place = stage, loader, call.name
        kind = call.hook, levels, type(call.value), {**call.given, "batch_size": None}
        known = self._checked.get(place)
        if known and known[0] == kind and not known[1].metric_attribute:
            return known[1]
        logged = self._key_of(call, loader, levels)
        for key in logged.names:
            other = self._by_name.get((stage, key + logged.suffix), logged)
            if other[:-1] != logged[:-1]:
                raise _conflict(other, logged)
        if logged.metric_attribute:
            self._check_metric(stage, logged)
        self._checked[place] = kind, logged
        return logged

    def _key_of(self, call: Call, loader: int | None, levels: Levels) -> LoggedKey:
        if call.reduction not in ("mean", "sum", "min", "max"):
            problem = f"reduce_fx must be mean, sum, min or max, got {call.reduction!r}."
            fix = "For any other reduction, log a torchmetrics Metric."
            raise InvalidLogError(call.name, "reduce_fx", f"{problem}\n{fix}")
        if call.option("add_dataloader_idx") and "/dataloader_idx_" in call.name:
            problem = "Lightning adds `/dataloader_idx_N` itself.\nLeave it out of the name."
            raise InvalidLogError(call.name, "name", problem)
        dtypes = getattr(call.value, "dtype", None), torch.get_default_dtype()
        # Lightning takes the name `step` as the position on the loggers' axis.
        is_axis = call.name == "step" and not levels.on_epoch
        return LoggedKey(
            str.__str__(call.name),  # a member of a string enum would format as its name
            call.hook,
            *levels,
            reduce_fx="last" if is_axis else call.reduction,
            prog_bar=bool(call.option("prog_bar")),
            logger=call.option("logger") is None or bool(call.option("logger")),
            sync_dist=None if call.sync_dist and not self._is_distributed else call.sync_dist,
            add_dataloader_idx=bool(call.option("add_dataloader_idx")),
            loader=loader,
            metric_attribute=self._attribute_of(call) if is_torchmetric(call.value) else None,
            is_double=any(it is torch.float64 for it in dtypes),
        )

    def _check_metric(self, stage: str, logged: LoggedKey) -> None:
        other_stage, other = self._by_metric.get(logged.metric_attribute, (stage, logged))
        subject = printable(f"The Metric `{logged.metric_attribute}` is logged")
        if other_stage != stage:
            places = f"`{other.hook}`", f"`{logged.hook}`"
            problem = f"{subject} in both {' and '.join(places)}.\nGive each stage its own Metric."
            error = KeyConflictError(logged.name, "value", places, problem)
            self._reporter.report(error, "Training batches count in the validation's value.")
        elif logged.on_epoch and len({other.loader, logged.loader} - {None}) == 2:
            self._reporter.warn(
                f"{subject} for several data loaders, and is not reset between them.\n"
                "Give each loader its own Metric."
            )

    def _attribute_of(self, call: Call) -> str:
        if call.option("metric_attribute"):
            return str(call.option("metric_attribute"))
        if id(call.value) not in self._attributes:
            self._attributes = {id(part): path for path, part in call.module.named_modules()}
        if id(call.value) not in self._attributes:
            problem = "this Metric is not part of the module.\nKeep it in one of its attributes."
            raise InvalidLogError(call.name, "value", problem)
        return self._attributes[id(call.value)]


def place_of(name: str) -> tuple[str, int | None]:
    """The stage and the loader for which the logbook has a stage of this name."""
    stage, _, loader = name.partition("/")
    return stage, int(loader) if loader else None


def _conflict(old: LoggedKey, new: LoggedKey) -> KeyConflictError:
    option = next(it for it in LoggedKey._fields if getattr(old, it) != getattr(new, it))
    places, fix = (f"`{old.hook}`", f"`{new.hook}`"), "Give one of them another name."
    if option == "name":
        problem = f"beside `{old.name}`, and a name at both levels gets `_step` and `_epoch`"
    elif option == "hook":
        problem = f"in both {places[0]} and {places[1]}"
    elif option == "loader":
        option, problem = "add_dataloader_idx", "for two data loaders with add_dataloader_idx=False"
    else:
        values = " and ".join(f"{option}={getattr(it, option)}" for it in (old, new))
        problem = f"in {places[0]} with {values}"
        fix = f"Pass the same {option} in both calls, or give one of them another name."
    message = printable(f"`{new.name}` is logged {problem}.")
    return KeyConflictError(new.name, option, places, f"{message}\n{fix}")
