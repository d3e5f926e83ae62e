"""What one hook may log."""

from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, StrictBool, model_validator
from typing_extensions import Self

Hook = str | Enum
Allowed = Annotated[tuple[StrictBool, ...], AfterValidator(lambda bools: tuple(sorted(set(bools))))]


def hook_name(hook: Hook) -> str:
    """An enum member stands for its value if that is a string, else for its name."""
    if isinstance(hook, Enum):
        return hook.value if isinstance(hook.value, str) else hook.name
    return hook


class Rule(BaseModel):
    """The values that a hook allows for `on_step` and `on_epoch`, and their defaults."""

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
        """Anything is allowed; by default the value is delivered at each step."""
        return cls._of((False, True), (False, True), True, False)

    @classmethod
    def epoch_default(cls) -> Self:
        """Anything is allowed; by default the value is reduced over the epoch."""
        return cls._of((False, True), (False, True), False, True)

    @classmethod
    def epoch_only(cls) -> Self:
        """The value is always reduced over the epoch."""
        return cls._of((False,), (True,), False, True)

    @classmethod
    def forbidden(cls, reason: str = "", instead: Hook | None = None) -> Self:
        """The hook may not log, because of `reason`; `instead` names a hook that may."""
        return cls._of((), (), None, None, reason, None if instead is None else hook_name(instead))

    @classmethod
    def _of(cls, *fields: Any) -> Self:
        return cls(**dict(zip(cls.model_fields, fields, strict=False)))

    def fill(
        self, on_step: bool | None = None, on_epoch: bool | None = None
    ) -> tuple[bool | None, bool | None]:
        """Put the defaults in place of None. Checks nothing; a forbidden hook has no defaults."""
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
