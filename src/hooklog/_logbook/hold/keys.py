"""How each key of a stage is logged, and which calls conflict with that."""

from typing import NamedTuple

from hooklog._core.levels import Levels, key_names
from hooklog._core.text import printable
from hooklog._logbook.errors import KeyConflictError
from hooklog._logbook.hold.exact import Reduce

LEVELS = ("step", "epoch")
# What stands for the hook of the keys that hooklog times itself.
TIMES = TIMER, STEPS_TIMING = "timer()", "steps(timing=True)"


class Spec(NamedTuple):
    """What every call that logs one name in one stage has to agree on."""

    name: str
    hook: str
    on_step: bool
    on_epoch: bool
    reduce: Reduce
    sync: bool = True
    is_metric: bool = False

    def keys(self) -> dict[str, str]:
        """Return its key at each level at which it is logged."""
        names = key_names(self.name, Levels(self.on_step, self.on_epoch))
        return {level: key for level, key in (("step", names[0]), ("epoch", names[1])) if key}

    def key(self, level: str) -> str | None:
        return key_names(self.name, Levels(self.on_step, self.on_epoch))[level == "epoch"]


class KeyTable:
    """A stage's names and keys, each with its spec and the line that first logged it."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self._by_name: dict[str, tuple[Spec, str]] = {}
        self.by_key: dict[str, tuple[Spec, str]] = {}
        self.order: dict[str, int] = {}  # of the keys, as they were first logged

    def find(self, name_or_key: str) -> Spec | None:
        found = self.by_key.get(name_or_key) or self._by_name.get(name_or_key)
        return found[0] if found else None

    def check(self, spec: Spec, site: str) -> None:
        """Raise KeyConflictError if an earlier call writes to one of the keys in another way."""
        firsts = [self.by_key.get(key) for key in spec.keys().values()]
        for first in (self._by_name.get(spec.name), *firsts):
            if first is not None and first[0] != spec:
                raise self._conflict(*first, spec, site)

    def add(self, spec: Spec, site: str) -> None:
        """Check `spec`, and note it if it is new."""
        self.check(spec, site)
        if spec.name not in self._by_name:
            self._by_name[spec.name] = spec, site
            for key in spec.keys().values():
                self.by_key[key] = spec, site
                self.order[key] = len(self.order)

    def _conflict(self, old: Spec, old_site: str, new: Spec, new_site: str) -> KeyConflictError:
        option = next(field for field in Spec._fields if getattr(old, field) != getattr(new, field))
        key, fix = new.name, "Give one of them another name."
        if old.name == new.name and old.is_metric != new.is_metric:
            option, problem = "value", "is logged as a metric object and as a number"
        elif option == "name":
            key = max(old.name, new.name, key=len)
            problem = f"is also what `{min(old.name, new.name, key=len)}` becomes at both levels"
        elif option == "hook":
            problem = "is logged from two hooks"
        else:
            problem = f"is logged with two values of {option}"
            fix = f"Pass the same {option} in both, or give one of them another name."
        places = (f"`{old.hook}` ({old_site})", f"`{new.hook}` ({new_site})")
        lines = [
            f"`{key}` {problem} in stage `{self.stage}`:",
            *(
                f"  {spec.name!r}, on_step={spec.on_step}, on_epoch={spec.on_epoch}, "
                f"reduce={spec.reduce!r} in {place}"
                for spec, place in zip((old, new), places, strict=True)
            ),
            fix,
        ]
        return KeyConflictError(key, option, places, "\n".join(map(printable, lines)))
