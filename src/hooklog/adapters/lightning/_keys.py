"""Lightning's options for each logged name. The values are in the logbook.

A name is what `self.log` gets, and a key is what a value is delivered under. They are the same,
unless `x` is logged at both levels: then its keys are `x_step` and `x_epoch`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from hooklog import InvalidLogError, KeyConflictError, Levels
from hooklog.adapters.lightning._call import Call, is_torchmetric
from hooklog.adapters.lightning._installed import torch
from hooklog.integration import Reporter, key_names, printable

_Value = TypeVar("_Value")


class LoggedName(NamedTuple):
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

    @property
    def step_key(self) -> str:
        """The key of the step value, if it has one."""
        return key_names(self.name, Levels(on_step=True, on_epoch=self.on_epoch))[0] or self.name

    @property
    def epoch_key(self) -> str:
        """The key of the epoch value, if it has one."""
        return key_names(self.name, Levels(on_step=self.on_step, on_epoch=True))[1] or self.name

    @property
    def keys(self) -> list[str]:
        """The keys of the values that it has."""
        return [key for key in key_names(self.name, Levels(self.on_step, self.on_epoch)) if key]

    @property
    def suffix(self) -> str:
        """What Lightning adds to the name and to the keys."""
        if self.add_dataloader_idx and self.loader is not None:
            return f"/dataloader_idx_{self.loader}"
        return ""


class LoggedNames:
    """The names that one run has logged.

    It finds their conflicts before the logbook could, which never sees most of the options, gets
    a Metric's value only when the epoch ends, and gets the values of `log_dict` one at a time.

    Attributes:
        on_this_rank: The names that this rank has logged, in any stage.
    """

    def __init__(self, reporter: Reporter, *, is_distributed: bool) -> None:
        self._reporter = reporter
        self._is_distributed = is_distributed
        self.on_this_rank: set[LoggedName] = set()
        # The names of all ranks, by stage, loader and key.
        self._by_key: dict[tuple[str, int | None, str], LoggedName] = {}
        # This rank's, by stage and by name or key with its suffix. None may be taken twice.
        self._taken_names: dict[tuple[str, str], LoggedName] = {}
        self._taken_keys: dict[tuple[str, str], LoggedName] = {}
        # The stage and the name under which each Metric was logged, by its path in the module.
        self._by_metric: dict[str, tuple[str, LoggedName]] = {}
        self._paths_by_id: dict[int, str] = {}
        # What the latest call looked like and what it gave, by stage, loader and name.
        self._latest_calls: dict[tuple[str, int | None, str], tuple[object, LoggedName]] = {}

    def find(self, stage: str, loader: int | None, key: str) -> LoggedName:
        """Return the name of a key. A step key of another rank alone gets Lightning's defaults."""
        logged = self._by_key.get((stage, loader, key))
        return logged or LoggedName(key, hook="", on_step=True, on_epoch=False, loader=loader)

    def row(
        self, stage: str, loader: int | None, values: Mapping[str, _Value]
    ) -> dict[str, _Value]:
        """Return those of the logbook's `values` that the loggers get, under Lightning's keys."""
        row = {}
        for key, value in values.items():
            logged = self.find(stage, loader, key)
            if logged.logger:
                row[key + logged.suffix] = value
        return row

    def learn(self, stage: str, logged: LoggedName) -> None:
        """Note a name that another rank has logged, or the run before a resume."""
        for key in logged.keys:
            self._by_key.setdefault((stage, logged.loader, key), logged)

    def add(self, stage: str, logged: LoggedName) -> None:
        """Note a name that this rank has logged."""
        self.on_this_rank.add(logged)
        self._taken_names[stage, logged.name + logged.suffix] = logged
        for key in logged.keys:
            self._by_key[stage, logged.loader, key] = logged
            self._taken_keys[stage, key + logged.suffix] = logged
        if logged.metric_attribute:
            self._by_metric[logged.metric_attribute] = stage, logged

    def check(self, call: Call, stage: str, loader: int | None, levels: Levels) -> LoggedName:
        """Return how the call's value is logged, or raise. A repeated call takes one look-up."""
        options = call.given
        if "batch_size" in options:  # which may change from call to call
            options = {**options, "batch_size": None}
        place = stage, loader, call.name
        appearance = call.hook, levels, type(call.value), options
        if place in self._latest_calls:
            latest_appearance, logged = self._latest_calls[place]
            if appearance == latest_appearance and not logged.metric_attribute:
                return logged

        logged = self._describe(call, loader, levels)
        earlier = [self._taken_names.get((stage, logged.name + logged.suffix))]
        earlier += [self._taken_keys.get((stage, key + logged.suffix)) for key in logged.keys]
        for other in earlier:
            if other and other._replace(is_double=logged.is_double) != logged:
                raise _conflict(other, logged)
        if logged.metric_attribute in self._by_metric:
            self._check_reused_metric(stage, logged, *self._by_metric[logged.metric_attribute])
        self._latest_calls[place] = appearance, logged
        return logged

    def _describe(self, call: Call, loader: int | None, levels: Levels) -> LoggedName:
        """Return the call's name with its options, or raise if Lightning would refuse these."""
        call.check_reduction()
        if call.option("add_dataloader_idx") and "/dataloader_idx_" in call.name:
            problem = "Lightning adds `/dataloader_idx_N` itself.\nLeave it out of the name."
            raise InvalidLogError(call.name, "name", problem)
        reduction = call.reduction
        if call.name == "step" and not levels.on_epoch:  # Lightning's name for the loggers' axis
            reduction = "last"
        sync_dist = call.sync_dist
        if sync_dist and not self._is_distributed:  # so that True and None are no conflict
            sync_dist = None
        dtypes = getattr(call.value, "dtype", None), torch.get_default_dtype()
        return LoggedName(
            str.__str__(call.name),  # a member of a string enum would format as its name
            call.hook,
            on_step=levels.on_step,
            on_epoch=levels.on_epoch,
            reduce_fx=reduction,
            prog_bar=bool(call.option("prog_bar")),
            logger=call.option("logger") is None or bool(call.option("logger")),
            sync_dist=sync_dist,
            add_dataloader_idx=bool(call.option("add_dataloader_idx")),
            loader=loader,
            metric_attribute=self._metric_path(call),
            is_double=any(dtype is torch.float64 for dtype in dtypes),
        )

    def _check_reused_metric(
        self, stage: str, logged: LoggedName, earlier_stage: str, earlier: LoggedName
    ) -> None:
        """Report a Metric that would mix the data of two stages, or of two loaders."""
        subject = printable(f"The Metric `{logged.metric_attribute}` is logged")
        loaders = {earlier.loader, logged.loader} - {None}
        if earlier_stage != stage:
            places = f"`{earlier.hook}`", f"`{logged.hook}`"
            problem = f"{subject} in both {' and '.join(places)}.\nGive each stage its own Metric."
            error = KeyConflictError(logged.name, "value", places, problem)
            self._reporter.report(error, "Training batches count in the validation's value.")
        elif logged.on_epoch and len(loaders) == 2:
            self._reporter.warn(
                f"{subject} for several data loaders, and is not reset between them.\n"
                "Give each loader its own Metric."
            )

    def _metric_path(self, call: Call) -> str | None:
        """Return where the module keeps the logged Metric, or None for a number."""
        if not is_torchmetric(call.value):
            return None
        if call.option("metric_attribute"):
            return str(call.option("metric_attribute"))
        if id(call.value) not in self._paths_by_id:
            self._paths_by_id = {id(part): path for path, part in call.module.named_modules()}
        if id(call.value) not in self._paths_by_id:
            problem = "this Metric is not part of the module.\nKeep it in one of its attributes."
            raise InvalidLogError(call.name, "value", problem)
        return self._paths_by_id[id(call.value)]


def stage_and_loader(name: str) -> tuple[str, int | None]:
    """Split the logbook's name for a stage, or for one of its several loaders, as in `val/0`."""
    stage, _, loader = name.partition("/")
    return stage, int(loader) if loader else None


def _conflict(old: LoggedName, new: LoggedName) -> KeyConflictError:
    """Return the error that names the first option in which two calls differ."""
    option = next(field for field in old._fields if getattr(old, field) != getattr(new, field))
    fix = "Give one of them another name."
    if option == "name":
        problem = f"beside `{old.name}`, and a name at both levels gets `_step` and `_epoch`"
    elif option == "hook":
        problem = f"in both `{old.hook}` and `{new.hook}`"
    elif option == "loader":
        option = "add_dataloader_idx"
        problem = "for two data loaders with add_dataloader_idx=False"
    else:
        values = f"{option}={getattr(old, option)} and {option}={getattr(new, option)}"
        problem = f"in `{old.hook}` with {values}"
        fix = f"Pass the same {option} in both calls, or give one of them another name."
    message = printable(f"`{new.name}` is logged {problem}.")
    places = f"`{old.hook}`", f"`{new.hook}`"
    return KeyConflictError(new.name, option, places, f"{message}\n{fix}")
