"""hooklog's rules for `self.log`, in `lightning.pytorch` and in `pytorch_lightning`."""

import typing as _typing

from hooklog.adapters.lightning._errors import MixinError
from hooklog.adapters.lightning._mixin import HookLogMixin

__all__ = ["HookLogMixin", "MixinError", "Preflight"]

if _typing.TYPE_CHECKING:
    from hooklog.adapters.lightning._preflight import Preflight
else:

    def __getattr__(name):
        # At each look-up, since LightningCLI wants a subclass of its own package's Callback, and
        # that package may be imported after this one.
        if name != "Preflight":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from hooklog.adapters.lightning import _preflight

        _preflight.become_callback_of(_preflight.imported_packages())
        return _preflight.Preflight

    def __dir__():
        return sorted({*globals(), *__all__})
