"""hooklog's rules for `self.log`, in `lightning.pytorch` and in `pytorch_lightning`."""

from hooklog.adapters.lightning._mixin import HookLogMixin
from hooklog.adapters.lightning._preflight import Preflight

__all__ = ["HookLogMixin", "Preflight"]
