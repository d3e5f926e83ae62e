"""The two levels at which a value is logged, and the key names that they imply."""

from typing import NamedTuple


class Levels(NamedTuple):
    """The levels at which a value is logged.

    Attributes:
        on_step: Whether it is delivered at each step.
        on_epoch: Whether it is reduced over the epoch.
    """

    on_step: bool
    on_epoch: bool


NOWHERE = Levels(False, False)


def key_names(name: str, levels: Levels) -> tuple[str | None, str | None]:
    """Return the step key and the epoch key of `name`, or None where `levels` is off."""
    if levels.on_step and levels.on_epoch:
        return f"{name}_step", f"{name}_epoch"
    return name if levels.on_step else None, name if levels.on_epoch else None
