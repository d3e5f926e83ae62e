"""How each key of a stage is logged, and which calls conflict with that."""

from typing import NamedTuple

from hooklog._core.levels import Levels, key_names
from hooklog._core.text import printable
from hooklog._logbook.errors import KeyConflictError
from hooklog._logbook.hold.exact import Reduce

LEVELS = ("step", "epoch")
# What stands for the hook of the keys that hooklog times itself.
TIMER = "timer()"
STEPS_TIMING = "steps(timing=True)"
TIMES = (TIMER, STEPS_TIMING)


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
        step_key, epoch_key = key_names(self.name, Levels(self.on_step, self.on_epoch))
        return {level: key for level, key in (("step", step_key), ("epoch", epoch_key)) if key}

    def key(self, level: str) -> str | None:
        """Return its key at `level`, or None if it is not logged there."""
        step_key, epoch_key = key_names(self.name, Levels(self.on_step, self.on_epoch))
        return epoch_key if level == "epoch" else step_key


class KeyTable:
    """How each name and key of a stage is logged.

    Attributes:
        order: The position of each key, in the order in which they were first logged.
    """

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.by_key: dict[str, Spec] = {}
        self.order: dict[str, int] = {}
        self._by_name: dict[str, Spec] = {}
        self._sites: dict[str, str] = {}  # the line that first logged each name

    def find(self, name_or_key: str) -> Spec | None:
        return self.by_key.get(name_or_key) or self._by_name.get(name_or_key)

    def check(self, spec: Spec, site: str) -> None:
        """Raise KeyConflictError if an earlier call writes to one of the keys in another way."""
        of_same_key = [self.by_key.get(key) for key in spec.keys().values()]
        for earlier in (self._by_name.get(spec.name), *of_same_key):
            if earlier is not None and earlier != spec:
                raise self._conflict(earlier, self._sites[earlier.name], spec, site)

    def add(self, spec: Spec, site: str) -> None:
        """Check `spec`, and note it if it is new. `site` is the line that logs it."""
        if self._by_name.get(spec.name) == spec:
            return
        self.check(spec, site)
        self._by_name[spec.name] = spec
        self._sites[spec.name] = site
        for key in spec.keys().values():
            self.by_key[key] = spec
            self.order[key] = len(self.order)

    def _conflict(self, old: Spec, old_site: str, new: Spec, new_site: str) -> KeyConflictError:
        option = next(field for field in Spec._fields if getattr(old, field) != getattr(new, field))
        key = new.name
        fix = "Give one of them another name."
        if old.name == new.name and old.is_metric != new.is_metric:
            option = "value"
            problem = "is logged as a metric object and as a number"
        elif option == "name":
            key = max(old.name, new.name, key=len)
            problem = f"is also what `{min(old.name, new.name, key=len)}` becomes at both levels"
        elif option == "hook":
            problem = "is logged from two hooks"
        else:
            problem = f"is logged with two values of {option}"
            fix = f"Pass the same {option} in both, or give one of them another name."
        places = (f"`{old.hook}` ({old_site})", f"`{new.hook}` ({new_site})")
        lines = [f"`{key}` {problem} in stage `{self.stage}`:"]
        for spec, place in zip((old, new), places, strict=True):
            lines.append(
                f"  {spec.name!r}, on_step={spec.on_step}, on_epoch={spec.on_epoch}, "
                f"reduce={spec.reduce!r} in {place}"
            )
        lines.append(fix)
        return KeyConflictError(key, option, places, "\n".join(map(printable, lines)))
