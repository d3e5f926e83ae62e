"""The table of the state that each optimizer keeps."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from pydantic import BaseModel, StrictInt
from typing_extensions import Self

from hooklog._core.errors import RuleError
from hooklog._core.rule_files.document import read_document
from hooklog._core.rule_files.schema import validate
from hooklog._core.text import did_you_mean
from hooklog.runs._errors import OptimizerError
from hooklog.runs._values import class_name

FORMAT = 1
Shape = tuple[int, ...]


class Slot(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """One piece of an optimizer's state. docs/optimizers.md explains the fields."""

    shape: Literal["parameter", "row", "column", "scalar", "global", "opaque"]
    when: str | None = None
    optional: bool = False
    keepdim: bool = False
    ranks: Literal["all", "below-2", "2", "not-2"] = "all"
    vector: Literal["absent", "scalar"] = "absent"

    @property
    def shared(self) -> bool:
        """Whether the optimizer keeps it once, and not for each parameter."""
        return self.shape in ("global", "opaque")

    def required(self, options: Mapping[str, Any]) -> bool:
        """Whether an optimizer with these options must have this slot."""
        return not self.optional and (self.when is None or bool(options.get(self.when)))

    def kept_for(self, parameter: Shape) -> bool:
        """Whether a parameter of that shape has this slot."""
        axes = len(parameter)
        if self.shape in ("row", "column") and axes < 2:
            return self.vector == "scalar"
        return {"all": True, "below-2": axes < 2, "2": axes == 2, "not-2": axes != 2}[self.ranks]

    def shape_for(self, parameter: Shape) -> Shape | None:
        """Return its shape beside a parameter of that shape, or None if that does not tell."""
        if self.shape == "opaque":
            return None
        if self.shape == "parameter":
            return parameter
        if self.shape in ("scalar", "global") or len(parameter) < 2:
            return ()
        axis = len(parameter) - {"row": 1, "column": 2}[self.shape]  # the one that is averaged
        remains = (1,) if self.keepdim else ()
        return parameter[:axis] + remains + parameter[axis + 1 :]


class _TableFile(BaseModel, extra="forbid", defer_build=True):
    format: StrictInt = FORMAT
    optimizers: dict[str, dict[str, Any]] = {}


class OptimizerTable(Mapping[str, Mapping[str, Slot]]):
    """A mapping from each optimizer's name, such as "torch.Adam", to the slots of its state.

    A new table holds the optimizers of torch and Keras.
    """

    def __init__(self) -> None:
        self._slots = dict(_built_in())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the built-in table with the optimizers of the TOML or JSON file `path` added.

        Raises:
            RuleError: If the file cannot be read or is not a valid table.
        """
        table = cls()
        table._slots |= _read(Path(path))
        return table

    def register(
        self, optimizer: str | type, slots: Mapping[str, Any], *, replace: bool = False
    ) -> None:
        """Add an optimizer.

        Args:
            optimizer: Its class, or the name of its class.
            slots: Each slot by name, written as in a file: `{"exp_avg": "parameter"}`.
            replace: Whether it may take the place of an optimizer of the same name.

        Raises:
            RuleError: If a slot is not valid, or the name is taken and `replace` is false.
        """
        name = class_name(optimizer) if isinstance(optimizer, type) else optimizer
        if not isinstance(name, str) or not name.strip():
            raise RuleError(f"optimizer must be a class or the name of one, got {name!r:.100}.")
        if not isinstance(slots, Mapping):
            raise RuleError('pass its slots as a dict, such as {"exp_avg": "parameter"}.', key=name)
        if name in self._slots and not replace:
            raise RuleError("already registered. Pass replace=True to change its slots.", key=name)
        self._slots[name] = _parse(name, slots, path=None)

    def __getitem__(self, name: str) -> Mapping[str, Slot]:
        return MappingProxyType(self._slots[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)


def state_shape(
    optimizer: str,
    slot: str,
    parameter_shape: Iterable[int],
    *,
    table: OptimizerTable | None = None,
) -> Shape | None:
    """Work out the shape of one slot of an optimizer's state.

    Args:
        optimizer: Its name in the table, such as "torch.Adam".
        slot: The slot's name, such as "exp_avg".
        parameter_shape: The shape of the parameter, or of one shard of it.
        table: A table with your own optimizers. The default is the built-in one.

    Returns:
        The shape, or None if it does not follow from any one parameter, as in L-BFGS.

    Raises:
        OptimizerError: If a name is unknown, or such a parameter does not have that slot.
    """
    known = table_or_default(table)
    if not isinstance(optimizer, str) or optimizer not in known:
        hint = did_you_mean(str(optimizer), known)
        fix = "If it is your own, register it in an OptimizerTable and pass that as `table`."
        raise OptimizerError(f"unknown optimizer `{optimizer}`.{hint} {fix}", str(optimizer))
    slots = known[optimizer]
    try:
        shape = tuple(map(operator.index, parameter_shape))
    except TypeError:
        shape = None
    if shape is None or any(size < 0 for size in shape):
        given = f"{parameter_shape!r:.100}"
        raise OptimizerError(f"parameter_shape must be sizes such as (64, 32), got {given}.")
    kept = [name for name in slots if slots[name].kept_for(shape)]
    if slot not in kept:
        problem = f"{optimizer} keeps no `{slot}` for a parameter of shape {shape}."
        names = ", ".join(kept) or "none"
        raise OptimizerError(f"{problem} Its slots for that shape: {names}.", slot)
    return slots[slot].shape_for(shape)


def table_or_default(table: OptimizerTable | None) -> OptimizerTable:
    if not isinstance(table, OptimizerTable | None):
        raise OptimizerError(f"table must be an OptimizerTable, got {type(table).__name__}.")
    return OptimizerTable() if table is None else table


@cache
def _built_in() -> dict[str, dict[str, Slot]]:
    table = _read(Path(__file__).with_name("optimizers.toml"))
    common = table.pop("keras.*")
    return table | {name: common | table[name] for name in table if name.startswith("keras.")}


def _read(path: Path) -> dict[str, dict[str, Slot]]:
    data = read_document(path)
    if type(version := data.get("format")) is int and version != FORMAT:
        fix = "Upgrade hooklog." if version > FORMAT else f"Write `format = {FORMAT}`."
        raise RuleError(f"this hooklog reads format {FORMAT}, not {version}. {fix}", path, "format")
    file = validate(_TableFile, data, path, "")
    return {name: _parse(name, slots, path) for name, slots in file.optimizers.items()}


def _parse(optimizer: str, slots: Mapping[str, Any], path: Any) -> dict[str, Slot]:
    parsed = {}
    for name, entry in slots.items():
        fields = dict(entry) if isinstance(entry, dict | Slot) else {"shape": entry}
        parsed[name] = validate(Slot, fields, path, f"{optimizer}.{name}.")
    return parsed
