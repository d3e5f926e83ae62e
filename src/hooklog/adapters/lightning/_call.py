"""One call to `self.log`."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

from hooklog import InvalidLogError
from hooklog.adapters.lightning._signatures import DEFAULTS
from hooklog.integration import check_value, printable


class Call(NamedTuple):
    """`given` holds the options that were passed, and `options` the defaults too."""

    name: str
    value: Any
    given: Mapping[str, Any]
    options: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, value: Any, given: Mapping[str, Any]) -> "Call":
        return cls(name, value, given, {**DEFAULTS, **given})

    def with_options(self, **options: Any) -> "Call":
        return Call.of(self.name, self.value, {**self.given, **options})

    def leaves(self) -> Sequence["Call"]:
        """The call itself, or one for each item of a dict, which Lightning took before 2.0."""
        if not isinstance(self.value, Mapping):
            return (self,)
        return [
            self._replace(name=f"{self.name}/{key}", value=it) for key, it in self.value.items()
        ]


def is_metric(value: object) -> bool:
    return isinstance(value, sys.modules["torchmetrics"].Metric)


def is_tensor(value: object) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def reduction(reduce_fx: object) -> str:
    """The name of a `reduce_fx`, which may be a function."""
    name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    return "mean" if name == "avg" else name


def check_name_and_value(call: Call, takes_dicts: bool) -> None:
    """Raise `InvalidLogError` unless Lightning takes this name and this value."""
    if not isinstance(call.name, str) or not call.name.strip():
        problem = f"A logged name must be a non-empty string, got {call.name!r:.60}."
        raise InvalidLogError(None, "name", printable(problem))
    for name, value, _, _ in call.leaves() if takes_dicts else (call,):
        if value.numel() == 1 if is_tensor(value) else isinstance(value, Number):
            continue
        if not is_metric(value):
            check_value(name, value)
            problem = (
                f"Lightning cannot log a {type(value).__name__}.\nPass float(value) or a tensor."
            )
            raise InvalidLogError(name, "value", problem)
