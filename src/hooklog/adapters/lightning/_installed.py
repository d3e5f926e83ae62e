"""Which of Lightning's two packages a class uses. The other one is never imported."""

import sys
from functools import cache
from importlib.util import find_spec
from types import ModuleType

from packaging.version import Version

from hooklog import Registry, RuleError
from hooklog.integration import require

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
ROOTS = tuple(name.partition(".")[0] for name in PACKAGES)
OLDEST = "1.9.5"

if not any(sys.modules.get(root) or find_spec(root) for root in ROOTS):
    require(PACKAGES[0], "lightning", OLDEST)
torch = require("torch", "lightning")


def package_of(cls: type) -> ModuleType | None:
    """The package whose LightningModule, Trainer or Callback `cls` derives from."""
    for base in reversed(cls.__mro__):
        for name in PACKAGES:
            if base.__module__.startswith(f"{name}."):
                return require(name, "lightning", OLDEST)
    return None


@cache
def preset_of(version: str) -> str:
    """The preset of a Lightning version; the newest one for a version that has none yet."""
    name = f"lightning-{Version(version).major}.{Version(version).minor}"
    try:
        Registry.preset(name)
    except RuleError:
        return "lightning"
    return name
