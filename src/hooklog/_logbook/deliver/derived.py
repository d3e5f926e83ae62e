"""Values that are worked out from other values of the same record."""

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from hooklog._core.text import did_you_mean, printable
from hooklog._logbook.errors import InvalidLogError
from hooklog._logbook.values import check_value

_SUFFIXES = ("", "_step", "_epoch")
_MOST_TOLD = 10


class Derived(NamedTuple):
    """What `Logbook.derive` was given, and how many came before it."""

    position: int
    name: str
    function: Callable[..., object]
    keys: tuple[str, ...]

    def add_to(
        self, values: dict[str, float], level: str, earlier: Mapping[str, float]
    ) -> str | None:
        """Add its value if its keys are there, and return the key that it then has."""
        sources = []
        for source in self.keys:
            is_there = source in values or source in earlier
            sources.append(source if is_there else f"{source}_{level}")
        key = self.name if tuple(sources) == self.keys else f"{self.name}_{level}"
        lacking = set(sources).difference(values)
        if lacking and (key in earlier or not lacking <= earlier.keys()):
            return None
        if key in values:
            problem = "derive() has the name of a logged key.\nGive one of them another name."
            raise InvalidLogError(key, "name", problem)
        arguments = [earlier[source] if source in lacking else values[source] for source in sources]
        values[key] = self.compute(arguments)
        return key

    def compute(self, arguments: list[float]) -> float:
        """Return its value. A run whose loss explodes must not end here."""
        try:
            value = self.function(*arguments)
        except OverflowError:
            return self._overflow(arguments)
        except (ArithmeticError, ValueError):
            return math.nan
        if isinstance(value, int) and value.bit_length() > 1023:
            return math.inf if value > 0 else -math.inf
        return float(check_value(self.name, value))

    def _overflow(self, arguments: list[float]) -> float:
        """Return infinity, with the sign that the function has for smaller arguments."""
        factor = 0.5
        while factor:
            try:
                value = self.function(*(argument * factor for argument in arguments))
                return math.copysign(math.inf, float(check_value(self.name, value)))
            except OverflowError:
                factor *= factor
            except (ArithmeticError, ValueError):
                break
        return math.inf


class DerivedKeys:
    """A logbook's derived values, found by their names and by their keys."""

    def __init__(self) -> None:
        self.by_name: dict[str, Derived] = {}
        self._by_key: dict[str, list[Derived]] = {}

    def add(self, name: str, function: Callable[..., object], keys: tuple[str, ...]) -> None:
        self.by_name[name] = derived = Derived(len(self.by_name), name, function, keys)
        for key in keys:
            self._by_key.setdefault(key, []).append(derived)

    def find(self, key: str) -> tuple[Derived | None, list[str]]:
        """Return what gives `key`, if anything does, and the keys that it is worked out from."""
        for suffix in _SUFFIXES:
            derived = self.by_name.get(key.removesuffix(suffix))
            if derived is not None and key.endswith(suffix):
                return derived, [source + suffix for source in derived.keys]
        return None, []

    def add_to(
        self, values: dict[str, float], level: str, earlier: Mapping[str, float]
    ) -> list[Exception]:
        """Add those whose keys are there, some perhaps among `earlier`. Return what they raised."""
        # A heap in the order of the calls to derive(), since one may use an earlier one's value.
        due = sorted({user for key in values for user in self._users_of(key, level)})
        errors = []
        done = -1  # the position of the last that has been tried
        while due:
            derived = heapq.heappop(due)
            if derived.position > done:
                done = derived.position
                try:
                    if key := derived.add_to(values, level, earlier):
                        for user in self._users_of(key, level):
                            heapq.heappush(due, user)
                except Exception as error:
                    errors.append(error)
        return errors

    def never_given(self, delivered: Collection[str]) -> Iterator[str]:
        """Say why some never had a value, if the keys that the run `delivered` show a slip."""
        names = {key.removesuffix("_step").removesuffix("_epoch") for key in delivered}
        names.update(delivered)
        unused = names - self._by_key.keys() - self.by_name.keys()
        missing = [derived for derived in self.by_name.values() if derived.name not in names]
        for derived in missing[:_MOST_TOLD]:
            start = f"derive({derived.name!r}) never gave a value"
            absent = [key for key in derived.keys if key not in names]
            if not absent:
                yield printable(f"{start}: its keys never came in one record.") + (
                    "\nLog them at the same level, in the same stage and in the same epoch."
                )
            elif hint := did_you_mean(absent[0], unused or names - set(derived.keys)):
                yield printable(f"{start}: `{absent[0]}` was never delivered.") + hint

    def _users_of(self, key: str, level: str) -> list[Derived]:
        """Return those that are worked out from `key`, with its level's suffix or without."""
        users = self._by_key.get(key, [])
        name = key.removesuffix(f"_{level}")
        return users if name == key else users + self._by_key.get(name, [])
