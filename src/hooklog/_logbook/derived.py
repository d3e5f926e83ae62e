"""Values that are worked out from other values of the same record."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from hooklog._core.text import did_you_mean, nearest, printable
from hooklog._logbook.errors import InvalidLogError
from hooklog._logbook.values import check_value


class Derived(NamedTuple):
    """What `Logbook.derive` was given."""

    name: str
    function: Callable[..., object]
    keys: tuple[str, ...]

    def sources(self, level: str, values: Collection[str]) -> tuple[str, list[str]] | None:
        """Return its key among `values` of `level`, and the keys of its arguments; or None."""
        found = [key if key in values else f"{key}_{level}" for key in self.keys]
        if not all(key in values for key in found):
            return None
        return self.name if tuple(found) == self.keys else f"{self.name}_{level}", found

    def sources_of(self, key: str) -> list[str]:
        """Return the keys that `key` is worked out from, or none if it is not one of its own."""
        suffix = key.removeprefix(self.name)
        is_own = key.startswith(self.name) and suffix in ("", "_step", "_epoch")
        return [source + suffix for source in self.keys] if is_own else []

    def add_to(self, values: dict[str, float], level: str) -> None:
        """Add its value, if its keys are there. It may be infinite or NaN."""
        if (sources := self.sources(level, values)) is None:
            return
        key, arguments = sources
        if key in values:
            problem = "derive() has the name of a logged key.\nGive one of them another name."
            raise InvalidLogError(key, "name", problem)
        try:
            value = self.function(*(values[argument] for argument in arguments))
        except OverflowError:  # a run whose loss explodes must not end here
            value = math.inf
        except (ArithmeticError, ValueError):
            value = math.nan
        values[key] = float(check_value(key, value))

    def why_missing(self, delivered: Mapping[str, object]) -> str | None:
        """Say why it never had a value, if the keys that the run `delivered` show a slip."""
        names = {key.removesuffix("_step").removesuffix("_epoch") for key in delivered}
        names |= set(delivered)
        if self.name in names:
            return None
        start = f"derive({self.name!r}) never gave a value"
        absent = [key for key in self.keys if key not in names]
        if not absent:
            return printable(f"{start}: its keys never came in one record.") + (
                "\nLog them at the same level, in the same stage, and before the epoch is reduced."
            )
        if nearest(absent[0], names - set(self.keys)):
            hint = did_you_mean(absent[0], names - set(self.keys))
            return printable(f"{start}: `{absent[0]}` was never delivered.") + hint
        return None
