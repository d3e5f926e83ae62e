"""hooklog's rules for `self.log`, in `lightning.pytorch` and in `pytorch_lightning`."""

from hooklog.adapters.lightning._mixin import HookLogMixin

__all__ = ["HookLogMixin"]
