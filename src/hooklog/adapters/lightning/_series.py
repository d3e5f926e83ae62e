"""How one name is logged, and which calls clash with that."""

import sys
from typing import Any, NamedTuple

from hooklog import InvalidLogError, KeyConflictError, Levels
from hooklog.adapters.lightning._call import Call, reduction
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

    @classmethod
    def of(cls, call: Call, levels: Levels, can_sync: bool, attribute: str | None) -> "Settings":
        options = call.options
        return cls(
            levels.on_step,
            levels.on_epoch,
            reduction(options["reduce_fx"]),
            bool(options["prog_bar"]),
            options["logger"] is None or bool(options["logger"]),
            bool(options["sync_dist"]) and can_sync,
            bool(options["rank_zero_only"]),
            bool(options["enable_graph"]),
            bool(options["add_dataloader_idx"]),
            attribute,
        )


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
    def of(cls, call: Call, hook: str, loader: int | None, settings: Settings) -> "Series":
        """The series that `call` starts. Raises `InvalidLogError` where Lightning would refuse."""
        name = str.__str__(call.name)  # a member of a string enum would format as its name
        if settings.add_dataloader_idx and "/dataloader_idx_" in name:
            problem = "Lightning adds `/dataloader_idx_N` itself.\nLeave it out of the name."
            raise InvalidLogError(name, "name", problem)
        if settings.reduce_fx not in _REDUCTIONS:
            problem = f"reduce_fx must be mean, sum, min or max, got {settings.reduce_fx!r}."
            fix = "For any other reduction, log a torchmetrics Metric."
            raise InvalidLogError(name, "reduce_fx", f"{problem}\n{fix}")
        has_suffix = settings.add_dataloader_idx and loader is not None
        suffix = f"/dataloader_idx_{loader}" if has_suffix else ""
        keys = key_names(name, Levels(settings.on_step, settings.on_epoch))
        step_key, epoch_key = (key and key + suffix for key in keys)
        torch = sys.modules["torch"]
        dtypes = getattr(call.value, "dtype", None), torch.get_default_dtype()
        is_double = any(dtype is torch.float64 for dtype in dtypes)
        return cls(hook, loader, name + suffix, step_key, epoch_key, settings, is_double)

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Series":
        series = cls(*fields)
        return series._replace(settings=Settings(*series.settings))

    @property
    def is_synced(self) -> bool:
        return self.settings.sync_dist and not self.settings.rank_zero_only

    @property
    def keys(self) -> list[str]:
        return [key for key in (self.key, self.step_key, self.epoch_key) if key is not None]

    def key_conflict(self, key: str, new: "Series") -> KeyConflictError:
        """The error for a new series that would overwrite the values of this one."""
        places = f"`{self.key}` in `{self.hook}`", f"`{new.key}` in `{new.hook}`"
        problem = printable(f"{places[0]} and {places[1]} both write to `{key}`.")
        option = "hook" if self.key == new.key else "name"
        return KeyConflictError(key, option, places, f"{problem}\nGive one of them another name.")

    def option_conflict(self, name: str, settings: Settings) -> KeyConflictError:
        """The error for a call of this series with other settings, or for another loader."""
        places = (f"`{self.hook}`",) * 2
        for option, old, new in zip(Settings._fields, self.settings, settings, strict=True):
            if old != new:
                problem = (
                    f"`{name}` is logged in {places[0]} with {option}={old} and {option}={new}."
                )
                fix = f"Pass the same {option} in both calls, or give one of them another name."
                return KeyConflictError(name, option, places, f"{printable(problem)}\n{fix}")
        problem = f"`{name}` is logged for two data loaders with add_dataloader_idx=False."
        fix = "Leave that option out, or give each loader's value a name of its own."
        return KeyConflictError(name, "add_dataloader_idx", places, f"{printable(problem)}\n{fix}")
