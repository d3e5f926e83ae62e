"""What one hook may log."""

from collections.abc import Callable
from enum import Enum
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, StrictBool, model_validator
from typing_extensions import Self

from hooklog._core.errors import RuleError
from hooklog._core.text import did_you_mean

Hook = str | Enum
Allowed = Annotated[tuple[StrictBool, ...], AfterValidator(lambda bools: tuple(sorted(set(bools))))]


def hook_name(hook: Hook) -> str:
    """Return a hook's name. An enum member stands for its value if that is a string."""
    if isinstance(hook, Enum):
        return hook.value if isinstance(hook.value, str) else hook.name
    return hook


class Rule(BaseModel):
    """The values that a hook allows for `on_step` and `on_epoch`, and their defaults.

    The class methods give the four usual shapes. For any other, pass the first four fields.

    Attributes:
        allowed_on_step: The values that `on_step` may have. Empty if the hook may not log.
        allowed_on_epoch: The same for `on_epoch`.
        default_on_step: What `on_step` is if a call leaves it out. None if the hook may not log.
        default_on_epoch: The same for `on_epoch`.
        reason: Why the hook may not log.
        instead: A hook that may.

    Raises:
        pydantic.ValidationError: A default is not among its allowed values. It is a ValueError.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    allowed_on_step: Allowed
    allowed_on_epoch: Allowed
    default_on_step: StrictBool | None
    default_on_epoch: StrictBool | None
    reason: str = ""
    instead: str | None = None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        options = {
            "on_step": (self.allowed_on_step, self.default_on_step),
            "on_epoch": (self.allowed_on_epoch, self.default_on_epoch),
        }
        if all(option == ((), None) for option in options.values()):
            return self
        for option, (allowed, default) in options.items():
            if default not in allowed:
                raise ValueError(
                    f"default_{option} is {default}, but allowed_{option} is {list(allowed)}. "
                    "Allow that value, change the default, or forbid the hook."
                )
        if self.reason or self.instead:
            raise ValueError("only a forbidden hook has `reason` and `instead`. Leave them out.")
        return self

    @classmethod
    def step_default(cls) -> Self:
        """Return a rule that allows anything, and by default delivers the value at each step."""
        return cls(
            allowed_on_step=(False, True),
            allowed_on_epoch=(False, True),
            default_on_step=True,
            default_on_epoch=False,
        )

    @classmethod
    def epoch_default(cls) -> Self:
        """Return a rule that allows anything, and by default reduces the value over the epoch."""
        return cls(
            allowed_on_step=(False, True),
            allowed_on_epoch=(False, True),
            default_on_step=False,
            default_on_epoch=True,
        )

    @classmethod
    def epoch_only(cls) -> Self:
        """Return a rule under which the value is always reduced over the epoch."""
        return cls(
            allowed_on_step=(False,),
            allowed_on_epoch=(True,),
            default_on_step=False,
            default_on_epoch=True,
        )

    @classmethod
    def forbidden(cls, reason: str = "", instead: Hook | None = None) -> Self:
        """Return the rule of a hook that may not log.

        Args:
            reason: Why not, for the error message.
            instead: A hook that may log, which the message then suggests.
        """
        return cls(
            allowed_on_step=(),
            allowed_on_epoch=(),
            default_on_step=None,
            default_on_epoch=None,
            reason=reason,
            instead=None if instead is None else hook_name(instead),
        )

    def fill(
        self, on_step: bool | None = None, on_epoch: bool | None = None
    ) -> tuple[bool | None, bool | None]:
        """Return both options with the defaults in place of None, without checking them."""
        return (
            self.default_on_step if on_step is None else on_step,
            self.default_on_epoch if on_epoch is None else on_epoch,
        )


SHAPES: dict[str, Callable[[], Rule]] = {
    "step-default": Rule.step_default,
    "epoch-default": Rule.epoch_default,
    "epoch-only": Rule.epoch_only,
    "forbidden": Rule.forbidden,
}


def normal_name(name: str) -> str:
    """Return a shape's or a preset's name in lower case, and with `-` for `_`."""
    return name.strip().lower().replace("_", "-")


def rule_of_shape(shape: object, *, key: str, or_else: str, path: object = None) -> Rule:
    """Return the rule that `shape` names. `or_else` is the other way to give one at `key`."""
    if isinstance(shape, str) and normal_name(shape) in SHAPES:
        return SHAPES[normal_name(shape)]()
    problem = f"{shape!r:.100} is not a shape.{did_you_mean(str(shape), SHAPES)}"
    raise RuleError(f"{problem} Write one of {', '.join(SHAPES)}, or {or_else}.", path, key)
