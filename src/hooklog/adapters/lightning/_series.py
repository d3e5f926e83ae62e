"""How each name is logged in one run, and which calls clash with that."""

import sys
from typing import Any, NamedTuple

from hooklog import InvalidLogError, KeyConflictError, Levels
from hooklog.adapters.lightning._call import Call, is_metric, reduction
from hooklog.integration import key_names, printable

_REDUCTIONS = ("mean", "sum", "min", "max")


class Settings(NamedTuple):
    """The arguments on which all calls for one name in one hook must agree."""

    on_step: bool
    on_epoch: bool
    reduce_fx: Any
    prog_bar: bool
    logger: bool
    sync_dist: bool
    rank_zero_only: bool
    enable_graph: bool
    add_dataloader_idx: bool
    metric_attribute: str | None


class Series(NamedTuple):
    """One name in one hook for one data loader. The keys have Lightning's suffixes."""

    hook: str
    loader: int | None
    key: str
    step_key: str | None
    epoch_key: str | None
    settings: Settings
    is_double: bool

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Series":
        series = cls(*fields)
        return series._replace(settings=Settings(*series.settings))

    @property
    def is_synced(self) -> bool:
        return self.settings.sync_dist and not self.settings.rank_zero_only

    @property
    def keys(self) -> set[str]:
        return {key for key in (self.key, self.step_key, self.epoch_key) if key is not None}


class SeriesTable:
    """The series that a module has logged in one run, by stage."""

    def __init__(self, module: Any, is_distributed: bool) -> None:
        self._module, self._is_distributed = module, is_distributed
        self._by_call: dict[tuple[str, str, str, int | None], Series] = {}
        self._by_key: dict[tuple[str, str], Series] = {}
        self._by_metric: dict[str, tuple[str, Series]] = {}
        self._attributes: dict[int, str] = {}

    def find(
        self, stage: str, hook: str, loader: int | None, call: Call, levels: Levels
    ) -> tuple[Series, bool]:
        """Return the series of `call`, and whether it is new. Raise where Lightning would."""
        settings = self._settings_of(call, levels)
        suffixed = loader if settings.add_dataloader_idx else None
        known = self._by_call.get((stage, hook, call.name, suffixed))
        if known is None:
            return _new_series(hook, loader, call, settings), True
        if known.settings != settings or known.loader != loader:
            raise _option_conflict(call.name, known, settings)
        return known, False

    def add(self, stage: str, name: str, series: Series) -> None:
        suffixed = series.loader if series.settings.add_dataloader_idx else None
        self._by_call[stage, series.hook, name, suffixed] = series
        self._by_key.update({(stage, key): series for key in series.keys})
        if series.settings.metric_attribute:
            self._by_metric[series.settings.metric_attribute] = stage, series

    @property
    def stages(self) -> set[str]:
        return {stage for stage, _ in self._by_key}

    def key_clash(self, stage: str, series: Series) -> KeyConflictError | None:
        """The error for a new series that would overwrite the values of another one."""
        for key in sorted(series.keys):
            if other := self._by_key.get((stage, key)):
                places = f"`{other.key}` in `{other.hook}`", f"`{series.key}` in `{series.hook}`"
                problem = printable(f"{places[0]} and {places[1]} both write to `{key}`.")
                option = "hook" if other.key == series.key else "name"
                fix = "Give one of them another name."
                return KeyConflictError(key, option, places, f"{problem}\n{fix}")
        return None

    def metric_user(self, series: Series) -> tuple[str, Series] | None:
        """The stage and the series that logged the same Metric object before, if any did."""
        return self._by_metric.get(series.settings.metric_attribute or "")

    def _settings_of(self, call: Call, levels: Levels) -> Settings:
        options = call.options
        return Settings(
            levels.on_step,
            levels.on_epoch,
            reduction(options["reduce_fx"]),
            bool(options["prog_bar"]),
            options["logger"] is None or bool(options["logger"]),
            bool(options["sync_dist"]) and self._is_distributed,
            bool(options["rank_zero_only"]),
            bool(options["enable_graph"]),
            bool(options["add_dataloader_idx"]),
            self._attribute_of(call) if is_metric(call.value) else None,
        )

    def _attribute_of(self, call: Call) -> str:
        if call.options["metric_attribute"]:
            return str(call.options["metric_attribute"])
        if id(call.value) not in self._attributes:
            self._attributes = {id(part): name for name, part in self._module.named_modules()}
        if id(call.value) not in self._attributes:
            problem = "this Metric is not part of the module.\nKeep it in one of its attributes."
            raise InvalidLogError(call.name, "value", problem)
        return self._attributes[id(call.value)]


def _new_series(hook: str, loader: int | None, call: Call, settings: Settings) -> Series:
    name = str.__str__(call.name)  # a member of a string enum would format as its name
    if settings.add_dataloader_idx and "/dataloader_idx_" in name:
        problem = "Lightning adds `/dataloader_idx_N` itself.\nLeave it out of the name."
        raise InvalidLogError(name, "name", problem)
    if settings.reduce_fx not in _REDUCTIONS:
        problem = f"reduce_fx must be one of {', '.join(_REDUCTIONS)}, got {settings.reduce_fx!r}."
        fix = "For any other reduction, log a torchmetrics Metric."
        raise InvalidLogError(name, "reduce_fx", f"{problem}\n{fix}")
    has_suffix = settings.add_dataloader_idx and loader is not None
    suffix = f"/dataloader_idx_{loader}" if has_suffix else ""
    keys = key_names(name, Levels(settings.on_step, settings.on_epoch))
    step_key, epoch_key = (key and key + suffix for key in keys)
    torch = sys.modules["torch"]
    dtypes = getattr(call.value, "dtype", None), torch.get_default_dtype()
    is_double = any(dtype is torch.float64 for dtype in dtypes)
    return Series(hook, loader, name + suffix, step_key, epoch_key, settings, is_double)


def _option_conflict(name: str, known: Series, settings: Settings) -> KeyConflictError:
    places = (f"`{known.hook}`",) * 2
    for option, old, new in zip(Settings._fields, known.settings, settings, strict=True):
        if old != new:
            problem = f"`{name}` is logged in {places[0]} with {option}={old} and {option}={new}."
            fix = f"Pass the same {option} in both calls, or give one of them another name."
            return KeyConflictError(name, option, places, f"{printable(problem)}\n{fix}")
    problem = f"`{name}` is logged for two data loaders with add_dataloader_idx=False."
    fix = "Leave that option out, or give each loader's value a name of its own."
    return KeyConflictError(name, "add_dataloader_idx", places, f"{printable(problem)}\n{fix}")
