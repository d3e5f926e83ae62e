"""One call to `self.log`."""

import sys
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

from hooklog import InvalidLogError
from hooklog.adapters.lightning._signatures import DEFAULTS
from hooklog.integration import check_value, printable


class Call:
    """`given` holds the options that were passed, and `options` the defaults too."""

    def __init__(self, name: str, value: Any, given: Mapping[str, Any]) -> None:
        self.name, self.value, self.given = name, value, given
        self.options = {**DEFAULTS, **given}

    def replace(self, name: str, **options: Any) -> "Call":
        return Call(name, self.value, {**self.given, **options})

    def leaves(self) -> Sequence["Call"]:
        """The call itself, or one for each item of a dict, which Lightning took before 2.0."""
        if not isinstance(self.value, dict):
            return (self,)
        return [Call(f"{self.name}/{key}", it, self.given) for key, it in self.value.items()]

    def check(self, takes_dicts: bool) -> None:
        """Raise `InvalidLogError` unless Lightning takes this name and this value."""
        if not isinstance(self.name, str) or not self.name.strip():
            problem = f"A logged name must be a non-empty string, got {self.name!r:.60}."
            raise InvalidLogError(None, "name", printable(problem))
        for leaf in self.leaves() if takes_dicts else (self,):
            value = leaf.value
            is_number = value.numel() == 1 if is_tensor(value) else isinstance(value, Number)
            if not is_number and not is_metric(value):
                check_value(leaf.name, value)
                problem = f"Lightning cannot log a {type(value).__name__}.\nPass float(value)."
                raise InvalidLogError(leaf.name, "value", problem)


def is_metric(value: object) -> bool:
    return isinstance(value, sys.modules["torchmetrics"].Metric)


def is_tensor(value: object) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def reduction(reduce_fx: object) -> str:
    """The name of a `reduce_fx`, which may be a function."""
    name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    return "mean" if name == "avg" else name
