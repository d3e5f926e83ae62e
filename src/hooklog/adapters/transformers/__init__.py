"""A logbook for the Trainer of Hugging Face Transformers."""

from hooklog.integration import MonitorError
from hooklog.integration import require as _require

_require("transformers", "transformers", "4.57.1")
_require("accelerate", "transformers")

from hooklog.adapters.transformers._mixin import HookLogMixin  # noqa: E402

__all__ = ["HookLogMixin", "MonitorError"]
