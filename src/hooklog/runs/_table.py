"""The table of the state that each optimizer keeps."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, StrictInt
from typing_extensions import Self

from hooklog._core.document import read_document
from hooklog._core.errors import RuleError
from hooklog._core.fileformat import validate
from hooklog._core.text import did_you_mean
from hooklog.runs._errors import OptimizerError
from hooklog.runs._values import class_name

FORMAT = 1
Shape = tuple[int, ...]


class Slot(BaseModel):
    """One piece of an optimizer's state. docs/optimizers.md explains the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    shape: Literal["parameter", "row", "column", "scalar", "global", "opaque"]
    when: str | None = None
    optional: bool = False
    keepdim: bool = False
    ranks: Literal["all", "below-2", "2", "not-2"] = "all"
    vector: Literal["absent", "scalar"] = "absent"

    @property
    def shared(self) -> bool:
        return self.shape in ("global", "opaque")

    def kept_for(self, rank: int) -> bool:
        """Whether a parameter with that many axes has this slot."""
        if self.shape in ("row", "column") and rank < 2:
            return self.vector == "scalar"
        return {"all": True, "below-2": rank < 2, "2": rank == 2, "not-2": rank != 2}[self.ranks]

    def shape_for(self, parameter: Shape) -> Shape | None:
        if self.shape == "opaque":
            return None
        if self.shape == "parameter":
            return parameter
        if self.shape in ("scalar", "global") or len(parameter) < 2:
            return ()
        axis = len(parameter) - (1 if self.shape == "row" else 2)
        return parameter[:axis] + (1,) * self.keepdim + parameter[axis + 1 :]


class _TableFile(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    format: StrictInt = FORMAT
    optimizers: dict[str, dict[str, Any]] = {}


class OptimizerTable(Mapping[str, Mapping[str, Slot]]):
    """The slots of each optimizer, by name. A new table holds those of torch and Keras."""

    def __init__(self) -> None:
        self._slots = {name: dict(slots) for name, slots in _built_in().items()}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The built-in table, with the optimizers of a TOML or JSON file laid over it."""
        table = cls()
        table._slots |= _read(Path(path))
        return table

    def register(
        self, optimizer: str | type, slots: Mapping[str, Any], *, replace: bool = False
    ) -> None:
        """Add an optimizer, by its class or the class's name. A slot is written as in a file."""
        name = class_name(optimizer) if isinstance(optimizer, type) else optimizer
        if not isinstance(name, str) or not name.strip():
            raise RuleError(f"{name!r:.100} names no optimizer. Pass its class, or the name of it.")
        if not isinstance(slots, Mapping):
            raise RuleError('pass its slots as a dict, such as {"exp_avg": "parameter"}.', key=name)
        if name in self._slots and not replace:
            raise RuleError("already registered. Pass replace=True to change its slots.", key=name)
        self._slots[name] = _parse(name, slots, None)

    def __getitem__(self, name: str) -> Mapping[str, Slot]:
        return MappingProxyType(self._slots[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return f"<OptimizerTable of {len(self)} optimizers>"


def state_shape(
    optimizer: str,
    slot: str,
    parameter_shape: Iterable[int],
    *,
    table: OptimizerTable | None = None,
) -> Shape | None:
    """The shape of a state slot for a parameter, or for a shard of one, of `parameter_shape`.

    It is None for a slot whose shape does not follow from any one parameter, as in L-BFGS.
    """
    known = table_or_default(table)
    if not isinstance(optimizer, str) or optimizer not in known:
        hint = did_you_mean(str(optimizer), known)
        fix = "If it is your own, register it in an OptimizerTable and pass that as `table`."
        raise OptimizerError(f"there is no optimizer `{optimizer}`.{hint} {fix}", str(optimizer))
    slots = known[optimizer]
    if slot not in slots:
        names = ", ".join(slots) or "none"
        raise OptimizerError(f"{optimizer} has no slot `{slot}`. Its slots: {names}.", slot)
    try:
        shape = tuple(map(operator.index, parameter_shape))
    except TypeError:
        shape = (-1,)
    if any(size < 0 for size in shape):
        raise OptimizerError(f"{parameter_shape!r:.100} is no shape. Pass one such as (64, 32).")
    if not slots[slot].kept_for(len(shape)):
        names = ", ".join(name for name in slots if slots[name].kept_for(len(shape))) or "none"
        problem = f"{optimizer} keeps no `{slot}` for a parameter of shape {shape}."
        raise OptimizerError(f"{problem} Its slots for that shape: {names}.", slot)
    return slots[slot].shape_for(shape)


def table_or_default(table: OptimizerTable | None) -> Mapping[str, Mapping[str, Slot]]:
    if table is None:
        return _built_in()
    if not isinstance(table, OptimizerTable):
        raise OptimizerError(f"a {type(table).__name__} is no table. Pass an OptimizerTable.")
    return table


@cache
def _built_in() -> dict[str, dict[str, Slot]]:
    table = _read(Path(__file__).with_name("optimizers.toml"))
    common = table.pop("keras.*")
    return {
        name: common | slots if name.startswith("keras.") else slots
        for name, slots in table.items()
    }


def _read(path: Path) -> dict[str, dict[str, Slot]]:
    data = read_document(path)
    if type(version := data.get("format")) is int and version != FORMAT:
        problem = f"this hooklog reads format {FORMAT}, not {version}. Upgrade hooklog."
        raise RuleError(problem, path, "format")
    file = validate(_TableFile, data, path, "")
    return {name: _parse(name, slots, path) for name, slots in file.optimizers.items()}


def _parse(optimizer: str, slots: Mapping[str, Any], path: Any) -> dict[str, Slot]:
    def parse(name: str, entry: Any) -> Slot:
        if isinstance(entry, Slot):
            return entry
        fields = entry if isinstance(entry, dict) else {"shape": entry}
        return validate(Slot, fields, path, f"{optimizer}.{name}.")

    return {name: parse(name, entry) for name, entry in slots.items()}
